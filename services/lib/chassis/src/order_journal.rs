//! The orders that a service has on its own disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use parking_lot::Mutex;
use redoubt_model::{
    freeze::{Action, Order, OrderId, OrderSet},
    identity::Service,
};

use crate::{Node, home::Home, journal::Journal, orders::complete};

const FILE: &str = "orders.journal";
const RETRY_INTERVAL: std::time::Duration = std::time::Duration::from_secs(1);

pub struct OrderJournal(Arc<Mutex<Inner>>);

struct Inner {
    file: Journal<Order>,
    synced: BTreeSet<OrderId>,
    /// Stops whose write failed. They go with the next one, and are tried again meanwhile.
    owed: BTreeMap<OrderId, Order>,
}

impl OrderJournal {
    pub fn open(node: &Node) -> Result<(Self, OrderSet)> {
        let (file, orders) = Journal::<Order>::open_whole(&node.state().join(FILE))?;
        orders.iter().for_each(|order| node.trust.learn(order));
        let orders: OrderSet = orders.into_iter().map(|it| complete(&node.trust, it)).collect();
        let inner = Inner { file, synced: orders.ids(), owed: BTreeMap::new() };
        let journal = Self(Arc::new(Mutex::new(inner)));
        let retrying = Self(journal.0.clone());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RETRY_INTERVAL).await;
                if retrying.0.try_lock().is_some_and(|inner| !inner.owed.is_empty()) {
                    let _ = retrying.keep(Vec::new()).await;
                }
            }
        });
        Ok((journal, orders))
    }

    /// Whether the service's journal is there, with every whole line readable.
    pub fn is_whole(node: &Node) -> bool {
        Journal::<Order>::read(&node.state().join(FILE)).is_ok_and(|(it, _)| it.damaged.is_empty())
    }

    /// Sets a damaged journal aside, and starts a new one with what can be read of it.
    pub fn salvage(node: &Node) -> Result<()> {
        let path = node.state().join(FILE);
        if !path.exists() {
            return Ok(());
        }
        let readable = Journal::<Order>::read(&path).map(|(it, _)| it.entries).unwrap_or_default();
        std::fs::rename(&path, path.with_extension("damaged"))?;
        Journal::open(&path)?.0.rewrite(readable.iter())
    }

    /// Every order in the journals under a home, for when `freeze` cannot be asked.
    pub fn read_all(home: &Home) -> OrderSet {
        let read = |service: Service| Journal::read(&home.state(service.name()).join(FILE)).ok();
        Service::ALL
            .into_iter()
            .filter_map(read)
            .flat_map(|(contents, _)| contents.entries)
            .collect()
    }

    /// Reads no other line, since a launch may be waiting for this.
    pub(crate) fn revocations_of_certificates(home: &Home) -> Vec<(Service, OrderId)> {
        let read = |service: Service| {
            let path = home.state(service.name()).join(FILE);
            Journal::<Order>::search(&path, "\"revoke_certificates\"").unwrap_or_default()
        };
        let revocation = |order: Order| match order.terms.action {
            Action::RevokeCertificates { service } => Some((service, order.id)),
            _ => None,
        };
        Service::ALL.into_iter().flat_map(read).filter_map(revocation).collect()
    }

    /// Resolves once the orders would survive a power cut. Once polled, it cannot be cancelled.
    pub async fn keep(&self, orders: Vec<Order>) -> Result<()> {
        let inner = self.0.clone();
        let write = move || {
            let Inner { file, synced, owed } = &mut *inner.lock();
            let new = orders.into_iter().filter(|order| !synced.contains(&order.id));
            owed.extend(new.map(|order| (order.id.clone(), order)));
            let written = if owed.is_empty() { Ok(()) } else { file.commit(owed.values()) };
            match written {
                Ok(()) => synced.extend(std::mem::take(owed).into_keys()),
                // A thaw that was reported as failed must not take effect later.
                Err(_) => owed.retain(|_, order| order.terms.action.only_stops()),
            }
            Ok(written?)
        };
        tokio::task::spawn_blocking(write).await?
    }
}
