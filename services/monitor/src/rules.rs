//! The tripwires that stand, as the orders have them.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{keys, orders::Receipt};
use redoubt_model::{
    freeze::{Order, OrderId},
    scope::Scope,
    tripwire::{self, Tripwire},
};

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
    pub tripwire: Tripwire,
}

#[derive(Default)]
pub struct Rules {
    pub version: usize,
    pub all: Vec<Rule>,
    /// Some were set by a newer Redoubt.
    has_unreadable: bool,
}

fn read((order, value): &(Order, serde_json::Value)) -> Option<Vec<Rule>> {
    let since = order
        .receipt
        .as_ref()
        .and_then(|it| keys::unverified::<Receipt>(it).ok())
        .map_or(0, |it| it.index);
    let all = Tripwire::read_all(value)
        .inspect_err(|fault| {
            tracing::error!("the tripwires of {} cannot be read: {fault}", order.id)
        })
        .ok()?;
    Some(
        all.into_iter()
            .map(|tripwire| Rule {
                order: order.id.clone(),
                scope: order.terms.scope.clone(),
                since,
                tripwire,
            })
            .collect(),
    )
}

impl Monitor {
    pub(crate) fn rules(&self) -> Arc<Rules> {
        let (mut known, version) = (self.rules.lock(), self.enforcer.orders(|it| it.version()));
        if known.version != version {
            let set = self.enforcer.orders(|orders| {
                Vec::from_iter(
                    orders
                        .settings()
                        .filter(|it| it.1 == tripwire::SETTING)
                        .map(|it| (it.0.clone(), it.2.clone())),
                )
            });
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
