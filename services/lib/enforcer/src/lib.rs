//! The part of a service that obeys freezes.
//!
//! An enforcer starts held. On an order it enforces first, journals second and confirms last.
//! Whatever acts for a run does so under a [`Pass`].

mod delivery;
mod lease;
mod pass;
mod pulse;

use std::{
    collections::HashMap,
    sync::{Arc, Once, OnceLock},
    time::Duration,
};

use anyhow::Result;
use futures::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
pub use redoubt_chassis::standing::LEASE_PATIENCE;
use redoubt_chassis::{Node, order_journal::OrderJournal, orders};
use redoubt_model::{
    freeze::{Enforcement, FreezesSoFar, Order, OrderSet, Verdict},
    identity::Service,
    record::kind,
    scope::Scope,
};
use redoubt_proto::enforcer_server::EnforcerServer;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use tonic::{service::Routes, transport::Channel};

pub use self::pass::{Frozen, Pass};

/// What an enforcer must stop besides the work under its passes: a runner's sandboxes.
pub trait Workloads: Send + Sync + 'static {
    /// Brings every workload into line with its verdict, without waiting.
    fn enforce(&self);

    /// Tells the workloads that the loop which would hold them is alive.
    fn beat(&self);

    /// The runs that a freeze has stopped, once they are seen to have.
    fn stopped<'a>(&'a self, freeze: &'a Order) -> BoxFuture<'a, Result<Vec<String>, String>>;

    /// What whoever gave the order should know of how it was carried out.
    fn notes_on(&self, _order: &Order) -> Vec<String> {
        Vec::new()
    }

    /// The names whose releases an order has made read-only.
    fn releases_under(&self, _order: &Order) -> Vec<String> {
        Vec::new()
    }
}

pub struct Enforcer {
    node: Arc<Node>,
    state: RwLock<Enforcement>,
    /// Fires when a verdict may have changed.
    changed: watch::Sender<()>,
    journal: OrderJournal,
    pulse: RwLock<pulse::Pulse>,
    /// The monitor is asked only once a run requires it.
    takes_pulse: Once,
    guarded: Mutex<HashMap<u64, pass::Guarded>>,
    workloads: OnceLock<Arc<dyn Workloads>>,
    /// To each replica of `freeze`.
    keepers: Vec<Channel>,
    /// For a door, where agents with a token reach it. The roster says so.
    pub door: OnceLock<String>,
    /// For an interlock, the scope of its rig, which the roster has too.
    pub scope: OnceLock<Scope>,
}

/// Counts time spent suspended, so that a lease cannot outlast a sleep.
fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or(Duration::MAX)
}

impl Enforcer {
    pub fn open(node: &Arc<Node>) -> Result<Arc<Self>> {
        let (journal, orders) = OrderJournal::open(node)?;
        let keepers = node.channels(Service::Freeze);
        Ok(Arc::new(Self {
            node: node.clone(),
            journal,
            state: RwLock::new(Enforcement::start(orders, keepers.len())),
            keepers,
            door: OnceLock::new(),
            scope: OnceLock::new(),
            changed: watch::Sender::new(()),
            guarded: Mutex::default(),
            pulse: RwLock::default(),
            takes_pulse: Once::new(),
            workloads: OnceLock::new(),
        }))
    }

    /// Starts asking for a lease, and gives the routes by which orders arrive.
    pub fn start(self: &Arc<Self>, workloads: Option<Arc<dyn Workloads>>) -> Routes {
        if let Some(workloads) = workloads {
            self.workloads.get_or_init(|| workloads);
        }
        let own = self.clone();
        self.node.metrics.gauge("leased", "1 while the freeze lease is held", move || {
            own.state.read().leased(now()).into()
        });
        tokio::spawn(lease::follow_trust_file(self.clone()));
        tokio::spawn(lease::watch_for_ever(self.clone()));
        self.follow()
    }

    /// Only keeps up with the orders, for a service that must know which keys are trusted.
    pub fn follow(self: &Arc<Self>) -> Routes {
        let own = self.clone();
        self.node.is_leased.get_or_init(|| Box::new(move || own.is_leased()));
        for (replica, channel) in self.keepers.iter().enumerate() {
            tokio::spawn(lease::renew_for_ever(self.clone(), replica, channel.clone()));
        }
        Routes::new(EnforcerServer::new(delivery::Delivery(self.clone())))
    }

    /// The freezes that a new token must list. Waits up to `patience` for a lease.
    pub async fn issue(&self, scope: &Scope, patience: Duration) -> Result<FreezesSoFar, Verdict> {
        let issue = || self.state.read().issue(scope, now());
        self.wait_until(patience, || issue() != Err(Verdict::Hold)).await;
        issue()
    }

    pub fn order(&self, id: &str) -> Option<Order> {
        self.state.read().orders.get(id).cloned()
    }

    /// `read` must be quick: no order is taken in meanwhile.
    pub fn orders<T>(&self, read: impl FnOnce(&OrderSet) -> T) -> T {
        read(&self.state.read().orders)
    }

    pub fn has_ended(&self, order: &Order, token: &redoubt_model::token::RunToken) -> bool {
        self.state.read().has_ended(order, token)
    }

    /// For an order of this service's own, which `freeze` has taken.
    pub fn take_in(&self, signed: &redoubt_proto::SignedOrder) {
        if let Ok(order) = orders::accept(&self.node.trust, signed, orders::Source::Stranger) {
            self.update(|state| _ = state.orders.insert(order));
        }
    }

    pub fn is_leased(&self) -> bool {
        self.state.read().leased(now())
    }

    fn record_hold(&self, awaited: Service, is_held: bool) {
        let (recorder, id) = (&self.node.recorder, self.node.id());
        let record = recorder.record(kind::HOLD, &id).by(&id, &Scope::ALL);
        recorder.keep(record.with("awaits", awaited.name()).with("held", is_held));
    }

    pub async fn wait_until(&self, patience: Duration, done: impl Fn() -> bool) {
        let mut changed = self.changed.subscribe();
        let waiting = async { while !done() && changed.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(patience, waiting).await;
    }

    /// The one way that the state changes, so that all who depend on it hear.
    fn update(&self, change: impl FnOnce(&mut Enforcement)) {
        let mut state = self.state.write();
        let (version, leased) = (state.version(), state.leased(now()));
        change(&mut state);
        let matters = !leased && state.leased(now()) || version != state.version();
        drop(state);
        if matters {
            self.announce();
        }
    }

    fn announce(&self) {
        if let Some(workloads) = self.workloads.get() {
            workloads.enforce();
        }
        self.changed.send_replace(());
    }
}
