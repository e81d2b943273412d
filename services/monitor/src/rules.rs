//! The tripwires that stand, as the orders have them.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use redoubt_chassis::{keys, orders::Receipt};
use redoubt_model::{
    freeze::{Action, Order, OrderId, OrderSet},
    scope::Scope,
    tripwire::{self, Tripwire},
};

use tokio::sync::Semaphore;

use crate::Monitor;

/// With no word from the ledger for this long, it is not live.
const LONGEST_LAG: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Rule {
    /// That set it. Empty for the default prediction.
    pub order: OrderId,
    pub scope: Scope,
    /// The index of that order's record.
    pub since: u64,
    /// That of the order which replaced it, while records before that have yet to be read.
    pub until: Option<u64>,
    pub tripwire: Tripwire,
    /// A check takes one thread at most, however long it takes.
    pub turn: Arc<Semaphore>,
}

impl Rule {
    pub fn new(
        order: OrderId,
        scope: Scope,
        (since, until): (u64, Option<u64>),
        tripwire: Tripwire,
    ) -> Self {
        Self { order, scope, since, until, tripwire, turn: Arc::new(Semaphore::new(1)) }
    }

    /// Whether it stood when a record was made. An order whose index lies beyond the ledger's `size` is
    /// from before a restore, and so from before the record.
    pub fn stood_at(&self, index: u64, size: u64) -> bool {
        let came_later = |order: u64| (index..size).contains(&order);
        !came_later(self.since) && self.until.is_none_or(came_later)
    }
}

#[derive(Default)]
pub struct Rules {
    pub version: usize,
    pub all: Vec<Rule>,
    /// Some were set by a newer Redoubt.
    has_unreadable: bool,
}

fn index_of(order: &Order) -> u64 {
    order
        .receipt
        .as_ref()
        .and_then(|it| keys::unverified::<Receipt>(it).ok())
        .map_or(0, |it| it.index)
}

/// The lists that stood at the record `from` or later, each with when it was replaced.
fn lists(orders: &OrderSet, from: u64) -> Vec<(Order, serde_json::Value, Option<u64>)> {
    let all = orders.history_of(tripwire::SETTING).filter_map(|order| match &order.terms.action {
        Action::Set { value, replaces, .. } => Some((order, value, replaces)),
        _ => None,
    });
    let all = Vec::from_iter(all);
    let until = |own: &Order| {
        all.iter()
            .filter(|it| it.2.contains(&own.id) && it.0.terms.scope == own.terms.scope)
            .map(|it| index_of(it.0))
            .min()
    };
    let timed = all.iter().filter(|it| !it.1.is_null()).map(|it| (it.0, it.1, until(it.0)));
    timed
        .filter(|it| it.2.is_none_or(|until| until > from))
        .map(|it| (it.0.clone(), it.1.clone(), it.2))
        .collect()
}

fn read((order, value, until): &(Order, serde_json::Value, Option<u64>)) -> Option<Vec<Rule>> {
    let all = Tripwire::read_all(value).inspect_err(|fault| {
        tracing::error!("the tripwires of {} cannot be read: {fault}", order.id)
    });
    let rule = |tripwire| {
        Rule::new(order.id.clone(), order.terms.scope.clone(), (index_of(order), *until), tripwire)
    };
    all.ok().or(until.map(|_| Vec::new())).map(|all| all.into_iter().map(rule).collect())
}

impl Monitor {
    pub(crate) fn rules(&self) -> Arc<Rules> {
        let (mut known, version) = (self.rules.lock(), self.enforcer.orders(|it| it.version()));
        if known.version != version {
            let set = self.enforcer.orders(|orders| lists(orders, self.read_to.load(Relaxed)));
            let lists = Vec::from_iter(set.iter().map(read));
            *known = Arc::new(Rules {
                version,
                has_unreadable: lists.iter().any(Option::is_none),
                all: lists.into_iter().flatten().flatten().collect(),
            });
        }
        known.clone()
    }

    pub(crate) fn is_live(&self) -> bool {
        let is_current = self.caught_up.lock().is_some_and(|it| it.elapsed() < LONGEST_LAG);
        is_current && self.enforcer.is_leased() && !self.rules().has_unreadable
    }
}
