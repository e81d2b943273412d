//! One replica's orders, in memory and on disk.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::RwLock;
use redoubt_chassis::{
    Node, files, keys,
    metrics::Timer,
    order_journal::OrderJournal,
    orders::{self, Refusal, Source},
};
use redoubt_model::{
    freeze::{Action, Difference, Inventory, Order, OrderSet, Terms},
    identity::Service,
    policy::rule,
    record::kind,
    scope::Scope,
};
use redoubt_proto::SignedOrder;
use tonic::Status;

use crate::{
    amend::leaves_a_holder, cosign::Signatures, peers::Peers, records::record_of, roster::Roster,
    term::Term,
};

/// How long an answer, never a stop, waits for the ledger to have the record.
pub const LEDGER_GRACE: Duration = Duration::from_millis(100);
const PUSHED_AT_ONCE: usize = 32;

pub struct Keeper {
    pub node: Arc<Node>,
    /// From the moment that an order is here, no lease is granted without it.
    pub orders: RwLock<OrderSet>,
    pub journal: OrderJournal,
    pub term: Term,
    pub roster: Arc<Roster>,
    pub peers: Peers,
    pub signatures: Signatures,
    /// One amendment at a time, so that each is checked against those before it.
    pub amending: tokio::sync::Mutex<()>,
    /// Apart from the others, so that none waits for it.
    pub pruning: tokio::sync::Mutex<()>,
    pub freeze_time: Timer,
}

/// The setting is outside the orders, so a change of it would otherwise leave no trace.
fn record_thaw_keys(node: &Node) -> Result<()> {
    let (path, now) = (node.state().join("thaw_keys"), node.config.thaw_keys.to_string());
    let before = files::read_if_present(&path)?.unwrap_or_else(|| "1".into());
    if before != now {
        let record = node.recorder.record(kind::KEY, "thaw_keys").by(&node.id(), &Scope::ALL);
        node.recorder.keep(record.with("change", "setting").with("from", before).with("to", &*now));
        files::replace(&path, now)?;
    }
    Ok(())
}

impl Keeper {
    pub fn open(node: Arc<Node>) -> Result<Arc<Self>> {
        // First, since it looks at the journal as the last life left it.
        let peers = Peers::open(&node)?;
        let (journal, orders) = OrderJournal::open(&node)?;
        record_thaw_keys(&node)?;
        let keeper = Arc::new(Self {
            term: Term::open(&node)?,
            roster: Roster::open(&node)?,
            orders: RwLock::new(orders),
            journal,
            peers,
            signatures: Signatures::default(),
            amending: Default::default(),
            pruning: Default::default(),
            freeze_time: node.metrics.timer("freeze_seconds", "From a freeze to its last answer"),
            node,
        });
        let own = keeper.clone();
        keeper.node.metrics.gauge("freezes_standing", "Freezes that are not thawed", move || {
            own.orders.read().standing().count() as i64
        });
        Ok(keeper)
    }

    pub async fn refuse(&self, kind: &str, Refusal { actor, scope, reason }: Refusal) -> Status {
        let recorder = &self.node.recorder;
        let record = recorder
            .record(kind, &scope.to_string())
            .by(&actor, &scope)
            .denied(rule::ROLE, &reason);
        recorder.settle(recorder.keep_refusal(record), LEDGER_GRACE * 5).await;
        Status::permission_denied(reason)
    }

    /// Judges orders from another service's journal. Also says whether one that restricts is refused.
    pub fn accept_from(&self, from: Service, offered: &[SignedOrder]) -> (Vec<Order>, bool) {
        let trust = &self.node.trust;
        let source = match from {
            Service::Freeze => Source::Keeper,
            // Or the monitor could freeze beyond its scopes, by saying that it had journalled the order.
            Service::Monitor | Service::Quota => Source::Stranger,
            _ => Source::Journal,
        };
        let (mut accepted, refused) = orders::accept_all(trust, offered, source);
        for (_, refusal) in &refused {
            tracing::error!("{from} holds an order that is refused here: {}", refusal.reason);
        }
        accepted.retain(|order| match (&order.terms.action, from) {
            // It could lift a freeze by itself, through a replica that has yet to hear of that.
            (Action::Prune { .. }, Service::Ledger) => false,
            // `release` can pass for a replica anyway. It brings one up to date whose journal was put back.
            (_, Service::Freeze | Service::Release) => true,
            (Action::Prune { orders }, _) => self.orders.read().agrees_with(orders),
            _ => true,
        });
        // Where the signature no longer shows authority, the record says whose word it is.
        for freeze in accepted.iter_mut().filter(|order| order.is_freeze()) {
            if orders::judge(trust, &(&*freeze).into(), Source::Stranger).is_err() {
                freeze.by = format!("{} (vouched for by {from})", freeze.by);
            }
        }
        (accepted, refused.iter().any(|(order, _)| orders::may_restrict(trust, order)))
    }

    /// Takes orders in. A stop is in force even if the disk fails; anything else only once it is
    /// journalled.
    pub async fn store(&self, orders: Vec<Order>) -> Result<()> {
        let enforce = |order: &Order| {
            self.node.trust.learn(order);
            self.orders.write().insert(order.clone())
        };
        for stop in orders.iter().filter(|order| order.terms.action.only_stops()) {
            if enforce(stop) {
                self.node.recorder.keep(record_of(stop));
            }
        }
        self.journal.keep(orders.clone()).await?;
        orders.iter().for_each(|order| _ = enforce(order));
        Ok(())
    }

    pub async fn archive_for_ever(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.term.granted / 4).await;
            self.journal.archive(&mut self.orders.write());
        }
    }

    /// What the holder of another set lacks, all of it in `missing`.
    pub async fn compare(&self, digest: &str, inventory: Option<Inventory>) -> Result<Difference> {
        let mut difference = self.orders.read().compare(digest, inventory.as_ref());
        difference
            .missing
            .extend(self.journal.read(std::mem::take(&mut difference.archived)).await?);
        Ok(difference)
    }

    /// A revocation has no receipt to show that it was once judged here, and whoever has a runner's
    /// certificate can offer one. So it must pass now, as a new one would.
    fn without_forbidden_revocations(&self, offered: &[SignedOrder]) -> Vec<SignedOrder> {
        let (trust, mut going) = (&self.node.trust, Vec::new());
        let passes = |order: &&SignedOrder| {
            let Ok(Terms { action: Action::Revoke { keys }, .. }) = keys::unverified(&order.jwt)
            else {
                return true;
            };
            going.extend(keys);
            !trust.signer::<Terms>(&order.jwt).is_ok_and(|(signer, _)| signer.revoked)
                && trust.keys().is_ok_and(|known| leaves_a_holder(&going, &known).is_ok())
        };
        offered.iter().filter(passes).cloned().collect()
    }

    /// Takes in the orders that an enforcer has and this replica lacks.
    pub fn take_over(self: &Arc<Self>, from: Service, offered: &[SignedOrder]) {
        let is_new = |it: &&SignedOrder| !self.orders.read().has(&orders::id_of(&it.jwt));
        let offered = Vec::from_iter(offered.iter().filter(is_new).cloned());
        let accept = || self.accept_from(from, &self.without_forbidden_revocations(&offered)).0;
        if offered.len() > PUSHED_AT_ONCE {
            // Pushing a whole history would swamp the enforcers, whose leases bring it anyway.
            let (keeper, orders) = (self.clone(), tokio::task::block_in_place(accept));
            tokio::spawn(async move {
                keeper.store(orders).await.inspect_err(|error| tracing::error!("{error:#}"))
            });
            return;
        }
        for order in accept() {
            let keeper = self.clone();
            if !order.is_freeze() {
                tokio::spawn(async move { keeper.put_in_force(order).await });
            } else if self.orders.write().insert(order.clone()) {
                tokio::spawn(keeper.freeze(order));
            }
        }
    }
}
