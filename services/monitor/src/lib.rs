//! Watches the ledger and the runners' telemetry, and trips a freeze. It believes nothing that a
//! workload says of itself, stores only how far it has read, and never thaws.

mod alerts;
mod bookmark;
mod check;

mod judge;
mod notices;
mod prediction;
mod rules;
mod service;
mod trip;
mod watcher;
mod world;

use std::{
    collections::HashSet,
    sync::{Arc, atomic::AtomicU64},
};

use anyhow::Result;
use parking_lot::Mutex;
use redoubt_chassis::{Node, feed, keys::SigningKey, webhook::Sender};
use redoubt_enforcer::Enforcer;
use redoubt_model::scope::Scope;
use redoubt_proto::monitor_server::MonitorServer;
use tokio::{sync::Semaphore, time::Instant};

struct Monitor {
    node: Arc<Node>,
    enforcer: Arc<Enforcer>,
    key: SigningKey,
    feed: feed::Feed,
    rules: Mutex<Arc<rules::Rules>>,
    /// The index of the next record that tripwires are to see.
    read_to: AtomicU64,
    /// The freezes that are on their way, by scope and tripwire.
    freezing: Mutex<HashSet<(Scope, String)>>,
    /// When it last had nothing left to read.
    caught_up: Mutex<Option<Instant>>,
    sender: Sender,
    /// Room for the questions that checks and judges have yet to answer.
    questions: Arc<Semaphore>,
    /// The predictions that have fired, each of which does so once for a token.
    predicted: Mutex<HashSet<String>>,
}

impl Monitor {
    /// What its key may freeze.
    fn scopes(&self) -> Vec<Scope> {
        self.node.trust.monitor(&self.key.public().id()).map(|it| it.1).unwrap_or_default()
    }
}

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let enforcer = Enforcer::open(&node)?;
    let routes = enforcer.follow();
    let monitor = Arc::new(Monitor {
        key: SigningKey::load(&node.home.signing_key(node.service))?,
        feed: feed::Feed::new(&node),
        sender: Sender::new(&node.config)?,
        questions: Arc::new(Semaphore::new(judge::MAX_QUESTIONS)),
        rules: Mutex::default(),
        read_to: AtomicU64::new(0),
        freezing: Mutex::default(),
        caught_up: Mutex::default(),
        predicted: Mutex::default(),
        node: node.clone(),
        enforcer,
    });
    let own = monitor.clone();
    node.metrics.gauge("monitor_live", "1 while it has kept up with the ledger", move || {
        own.is_live().into()
    });
    let routes = routes.add_service(MonitorServer::new(service::Service(monitor.clone())));
    let watching = tokio::spawn(async move {
        // First, so that nothing which happens once it is ready comes before a webhook's start.
        notices::start(&monitor).await;
        watcher::watch_for_ever(monitor).await
    });
    tokio::select! {
    served = node.serve(routes, async {}) => served,
    // A monitor that answers and no longer watches would be the worst kind.
    ended = watching => Ok(ended?),
    }
}
