//! The orders that a service has on its own disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use parking_lot::Mutex;
use redoubt_model::{
    freeze::{Order, OrderId, OrderSet},
    identity::Service,
};

use crate::{Node, home::Home, journal::Journal};

const FILE: &str = "orders.journal";

pub struct OrderJournal(Arc<Mutex<Inner>>);

struct Inner {
    file: Journal<Order>,
    synced: BTreeSet<OrderId>,
    /// Freezes whose write failed. They go with the next one.
    owed: BTreeMap<OrderId, Order>,
}

impl OrderJournal {
    pub fn open(node: &Node) -> Result<(Self, OrderSet)> {
        let (file, orders) = Journal::open_whole(&node.state().join(FILE))?;
        let orders: OrderSet = orders.into_iter().collect();
        let inner = Inner { file, synced: orders.ids(), owed: BTreeMap::new() };
        Ok((Self(Arc::new(Mutex::new(inner))), orders))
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
                Err(_) => owed.retain(|_, order| order.is_freeze()),
            }
            Ok(written?)
        };
        tokio::task::spawn_blocking(write).await?
    }
}
