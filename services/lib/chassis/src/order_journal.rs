//! The orders that a service has on its own disk.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use redoubt_model::{
    freeze::{Action, Order, OrderId, OrderSet, number_of},
    identity::Service,
};
use tokio::task::spawn_blocking;

use crate::{Node, home::Home, journal::Journal, orders::complete};

const FILE: &str = "orders.journal";
const TEND_INTERVAL: std::time::Duration = std::time::Duration::from_secs(1);

pub struct OrderJournal(Arc<Mutex<Inner>>);

struct Inner {
    file: Journal<Order>,
    path: PathBuf,
    /// Where each order that is synced lies in the file.
    places: Places,
    /// How many other lines there are. A `Prune` in the file stands for each.
    superseded: usize,
    /// The id and the subject of each new line. It may have come late, of an order that is pruned.
    unchecked: Vec<[OrderId; 2]>,
    /// Stops whose write failed. They go with the next one, and are tried again meanwhile.
    owed: BTreeMap<OrderId, Order>,
}

type Places = BTreeMap<u128, u64>;

fn place_of(places: &Places, id: &str) -> Option<u64> {
    places.get(&number_of(id)?).copied()
}

/// Frees the memory of each `Prune` that is in the file. Gives how many lines that supersedes.
fn archive(places: &mut Places, orders: &mut OrderSet) -> usize {
    let gone = orders.archive(|id| place_of(places, id).is_some());
    gone.iter().filter_map(|id| places.remove(&number_of(id)?)).count()
}

impl Inner {
    fn is_worth_compacting(&self) -> bool {
        self.superseded * 4 > self.places.len()
    }

    /// After a failure it is next tried when more has been pruned.
    fn compact(&mut self) -> Result<()> {
        self.superseded = 0;
        let mut kept = Vec::from_iter(self.places.values_mut());
        kept.sort();
        let moved = self.file.retain(&Vec::from_iter(kept.iter().map(|it| **it)))?;
        kept.into_iter().zip(moved).for_each(|(place, new)| *place = new);
        Ok(())
    }
}

impl OrderJournal {
    pub fn open(node: &Node) -> Result<(Self, OrderSet)> {
        let (path, trust) = (node.state().join(FILE), &node.trust);
        let (mut orders, mut places) = (OrderSet::default(), Places::new());
        let (mut revocations, mut lines) = (Vec::new(), 0);
        let file = Journal::open_whole_with(&path, |place, order: Order| {
            trust.learn(&order);
            let entry = number_of(&order.id).map(|it| (it, place));
            // Whose keys a revocation names is known only after every enrolment.
            if matches!(order.terms.action, Action::Revoke { .. }) {
                revocations.push(order);
                places.extend(entry);
            } else if orders.insert(complete(trust, order)) {
                places.extend(entry);
            }
            archive(&mut places, &mut orders);
            lines += 1;
        })?;
        revocations.into_iter().for_each(|it| _ = orders.insert(complete(trust, it)));
        let superseded = lines - places.len();
        let (unchecked, owed) = Default::default();
        let inner = Inner { file, path, places, superseded, unchecked, owed };
        let journal = Self(Arc::new(Mutex::new(inner)));
        tokio::spawn(Self(journal.0.clone()).tend_for_ever());
        Ok((journal, orders))
    }

    async fn tend_for_ever(self) {
        loop {
            tokio::time::sleep(TEND_INTERVAL).await;
            if self.0.try_lock().is_some_and(|inner| !inner.owed.is_empty()) {
                let _ = self.keep(Vec::new()).await;
            }
            if self.0.try_lock().is_some_and(|inner| inner.is_worth_compacting()) {
                let inner = self.0.clone();
                if let Ok(Err(error)) = spawn_blocking(move || inner.lock().compact()).await {
                    tracing::error!("pruned orders stay in the journal: {error:#}");
                }
            }
        }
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

    /// Finishes the pruning that is safely here. It does nothing while the disk is busy.
    pub fn archive(&self, orders: &mut OrderSet) {
        let Some(mut inner) = self.0.try_lock() else { return };
        let Inner { places, superseded, unchecked, .. } = &mut *inner;
        *superseded += archive(places, orders);
        unchecked.retain(|[id, subject]| {
            let is_pruned = orders.is_safely_pruned(subject);
            if is_pruned == Some(true) && number_of(id).and_then(|it| places.remove(&it)).is_some()
            {
                *superseded += 1;
            }
            is_pruned.is_none()
        });
    }

    /// For orders that are archived.
    pub async fn read(&self, ids: Vec<OrderId>) -> Result<Vec<Order>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let inner = self.0.clone();
        let read = move || {
            let Inner { path, places, .. } = &*inner.lock();
            let places = ids.iter().map(|id| place_of(places, id)).collect::<Option<Vec<_>>>();
            let orders = Journal::<Order>::read_at(
                path,
                &places.context("an order is not in the journal")?,
            )?;
            anyhow::ensure!(
                orders.iter().map(|it| &it.id).eq(&ids),
                "{} has changed",
                path.display()
            );
            Ok(orders)
        };
        spawn_blocking(read).await?
    }

    /// Resolves once the orders would survive a power cut. Once polled, it cannot be cancelled.
    pub async fn keep(&self, orders: Vec<Order>) -> Result<()> {
        let inner = self.0.clone();
        let write = move || {
            let Inner { file, places, unchecked, owed, .. } = &mut *inner.lock();
            let new = orders.into_iter().filter(|order| place_of(places, &order.id).is_none());
            owed.extend(new.map(|order| (order.id.clone(), order)));
            let written = if owed.is_empty() { Ok(Vec::new()) } else { file.commit(owed.values()) };
            match &written {
                Ok(new) => {
                    for ((id, order), place) in std::mem::take(owed).into_iter().zip(new) {
                        places.extend(number_of(&id).map(|it| (it, *place)));
                        unchecked.push([id, order.subject().clone()]);
                    }
                }
                // A thaw that was reported as failed must not take effect later.
                Err(_) => owed.retain(|_, order| order.terms.action.only_stops()),
            }
            Ok(written.map(drop)?)
        };
        spawn_blocking(write).await?
    }
}
