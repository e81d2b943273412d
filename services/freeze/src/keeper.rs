//! The orders and the roster, in memory and on disk.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use redoubt_chassis::{Node, journal::Journal, order_journal::OrderJournal, orders::Enrolment};
use redoubt_model::{
    freeze::{Action, Order, OrderSet},
    record::{Record, kind},
};

use crate::term::Term;

pub struct Keeper {
    pub node: Arc<Node>,
    /// From the moment that an order is here, no lease is granted without it.
    pub orders: RwLock<OrderSet>,
    pub journal: OrderJournal,
    pub term: Term,
    roster: RwLock<BTreeMap<String, Enrolment>>,
    roster_journal: Mutex<Journal<Enrolment>>,
}

impl Keeper {
    pub fn open(node: Arc<Node>) -> Result<Self> {
        let (journal, orders) = OrderJournal::open(&node)?;
        // A crash may have come between journalling a freeze and recording it. The ledger stores a
        // resent record once.
        for freeze in orders.iter().filter(|order| order.is_freeze()) {
            node.recorder.keep(record_of(freeze));
        }
        let (roster_journal, enrolments) =
            Journal::open_whole(&node.state().join("roster.journal"))?;
        let keeper = Self {
            term: Term::open(&node)?,
            node,
            orders: RwLock::new(orders),
            journal,
            roster: RwLock::default(),
            roster_journal: Mutex::new(roster_journal),
        };
        enrolments.into_iter().for_each(|enrolment| keeper.list(enrolment));
        Ok(keeper)
    }

    pub fn roster(&self) -> Vec<Enrolment> {
        self.roster.read().values().cloned().collect()
    }

    /// An enforcer is on the roster, durably, before its first lease.
    pub async fn enrol(self: &Arc<Self>, enrolment: Enrolment) -> Result<()> {
        if self.roster.read().get(&enrolment.id) == Some(&enrolment) {
            return Ok(());
        }
        let keeper = self.clone();
        let write = move || {
            let mut journal = keeper.roster_journal.lock();
            journal.commit([&enrolment])?;
            keeper.list(enrolment);
            Ok(())
        };
        tokio::task::spawn_blocking(write).await?
    }

    /// An enforcer that lost its state comes back under a new id, and replaces its old self.
    fn list(&self, enrolment: Enrolment) {
        let mut roster = self.roster.write();
        roster.retain(|_, old| {
            (old.service, &old.address) != (enrolment.service, &enrolment.address)
        });
        roster.insert(enrolment.id.clone(), enrolment);
    }
}

/// Its id is the order's, so the ledger holds it once however the order came. It carries the signed
/// order, so an auditor need not take this service's word for who gave it.
pub fn record_of(order: &Order) -> Record {
    let terms = &order.terms;
    let record = match &terms.action {
        Action::Freeze => Record::new(
            order.id.clone(),
            terms.time,
            kind::EMERGENCY_FREEZE,
            &terms.scope.to_string(),
        ),
        Action::Thaw { lifts } => {
            Record::new(order.id.clone(), terms.time, kind::THAW, lifts).opening()
        }
    };
    let record = record.by(&order.by, &terms.scope).allowed("role[emergency]");
    record.with("reason", &*terms.reason).with("order", &*order.jwt)
}
