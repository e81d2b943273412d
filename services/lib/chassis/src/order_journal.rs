//! The orders that a service has on its own disk.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use redoubt_model::{
    freeze::{Action, Order, OrderId, OrderSet, number_of},
    identity::Service,
};

use crate::{Node, home::Home, journal::Journal, orders::complete};

const FILE: &str = "orders.journal";
const RETRY_INTERVAL: std::time::Duration = std::time::Duration::from_secs(1);

pub struct OrderJournal(Arc<Mutex<Inner>>);

struct Inner {
    file: Journal<Order>,
    path: PathBuf,
    /// Where each order that is synced lies in the file.
    places: BTreeMap<u128, u64>,
    /// Stops whose write failed. They go with the next one, and are tried again meanwhile.
    owed: BTreeMap<OrderId, Order>,
}

fn place_of(places: &BTreeMap<u128, u64>, id: &str) -> Option<u64> {
    places.get(&number_of(id)?).copied()
}

impl OrderJournal {
    pub fn open(node: &Node) -> Result<(Self, OrderSet)> {
        let (path, trust) = (node.state().join(FILE), &node.trust);
        let (mut orders, mut places, mut revocations) =
            (OrderSet::default(), BTreeMap::new(), Vec::new());
        let file = Journal::open_whole_with(&path, |place, order: Order| {
            trust.learn(&order);
            places.extend(number_of(&order.id).map(|it| (it, place)));
            match order.terms.action {
                // Whose keys it names is known only after every enrolment.
                Action::Revoke { .. } => revocations.push(order),
                _ => _ = orders.insert(complete(trust, order)),
            }
            orders.archive(|_| true);
        })?;
        revocations.into_iter().for_each(|it| _ = orders.insert(complete(trust, it)));
        let inner = Inner { file, path, places, owed: BTreeMap::new() };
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
        Journal::<Order>::scan(&node.state().join(FILE), |_, _| ())
            .is_ok_and(|(damaged, _)| damaged.is_empty())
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

    /// Frees the memory of old orders that are safely here. It does nothing while the disk is busy.
    pub fn archive(&self, orders: &mut OrderSet) {
        if let Some(inner) = self.0.try_lock() {
            orders.archive(|id| place_of(&inner.places, id).is_some());
        }
    }

    /// For orders that are archived.
    pub async fn read(&self, ids: Vec<OrderId>) -> Result<Vec<Order>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let inner = self.0.clone();
        let read = move || {
            let (path, places) = {
                let inner = inner.lock();
                (
                    inner.path.clone(),
                    ids.iter().map(|id| place_of(&inner.places, id)).collect::<Option<Vec<_>>>(),
                )
            };
            let orders = Journal::<Order>::read_at(
                &path,
                &places.context("an order is not in the journal")?,
            )?;
            anyhow::ensure!(
                orders.iter().map(|it| &it.id).eq(&ids),
                "{} has changed",
                path.display()
            );
            Ok(orders)
        };
        tokio::task::spawn_blocking(read).await?
    }

    /// Resolves once the orders would survive a power cut. Once polled, it cannot be cancelled.
    pub async fn keep(&self, orders: Vec<Order>) -> Result<()> {
        let inner = self.0.clone();
        let write = move || {
            let Inner { file, places, owed, .. } = &mut *inner.lock();
            let new = orders.into_iter().filter(|order| place_of(places, &order.id).is_none());
            owed.extend(new.map(|order| (order.id.clone(), order)));
            let written = if owed.is_empty() { Ok(Vec::new()) } else { file.commit(owed.values()) };
            match &written {
                Ok(new) => {
                    let ids = std::mem::take(owed).into_keys().zip(new);
                    places.extend(ids.filter_map(|(id, place)| Some((number_of(&id)?, *place))));
                }
                // A thaw that was reported as failed must not take effect later.
                Err(_) => owed.retain(|_, order| order.terms.action.only_stops()),
            }
            Ok(written.map(drop)?)
        };
        tokio::task::spawn_blocking(write).await?
    }
}
