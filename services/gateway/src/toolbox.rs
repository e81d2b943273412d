//! One run's tool servers.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use redoubt_chassis::{Node, net::Address};
use redoubt_gate::Caller;
use redoubt_model::{
    identity::Service,
    policy::{Advice, Denial, rule},
};
use rmcp::model::Tool;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};
use tonic::transport::Channel;

use crate::{catalog::Catalog, intake::Intake, supervisor};

/// How long a first listing waits for slow servers. Some agents give up after five seconds.
const LISTING_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub enum State {
    /// Not started, or not allowed to start for this reason. The next request tries again.
    Idle(Option<Denial>),
    Starting,
    Ready(Arc<Catalog>),
    Failed(String),
}

pub struct Toolbox {
    pub caller: Caller,
    pub runner: Channel,
    pub token: String,
    pub intake: Intake,
    /// One condition at a time for a run, so that its calls cannot take every core.
    pub evaluating: Arc<tokio::sync::Mutex<()>>,
    /// Only the servers that some grant names: no other is started.
    servers: BTreeMap<String, watch::Sender<State>>,
    listing_deadline: OnceLock<Instant>,
}

/// By token. A toolbox lives as long as a connection or a tool server's stream holds it, and the
/// runner ends those with the run.
pub struct Toolboxes {
    node: Arc<Node>,
    live: Mutex<HashMap<String, Weak<Toolbox>>>,
}

impl Toolboxes {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, live: Mutex::default() }
    }

    pub fn of(&self, caller: Caller, token: String, runner: Address) -> Arc<Toolbox> {
        let (mut live, key) = (self.live.lock(), caller.token().jti.clone());
        if let Some(toolbox) = live.get(&key).and_then(Weak::upgrade) {
            return toolbox;
        }
        let idle = |server: &String| (server.clone(), watch::Sender::new(State::Idle(None)));
        let toolbox = Arc::new(Toolbox {
            servers: caller.profile.tools.iter().map(|grant| idle(&grant.server)).collect(),
            runner: self.node.channel_at(Service::Runner, runner),
            token,
            intake: Intake::new(),
            evaluating: Arc::default(),
            listing_deadline: OnceLock::new(),
            caller,
        });
        live.retain(|_, toolbox| toolbox.strong_count() > 0);
        live.insert(key, Arc::downgrade(&toolbox));
        toolbox
    }
}

impl Toolbox {
    pub fn start_all(self: &Arc<Self>) {
        for (name, state) in &self.servers {
            self.start(name, state);
        }
    }

    fn start(self: &Arc<Self>, name: &str, state: &watch::Sender<State>) {
        let claim = |state: &mut State| {
            let idle = matches!(state, State::Idle(_));
            if idle {
                *state = State::Starting;
            }
            idle
        };
        if state.send_if_modified(claim) {
            tokio::spawn(supervisor::supervise(self.clone(), name.to_owned(), state.clone()));
        }
    }

    /// The granted tools of the servers that are up. One that is broken or slow costs only its own.
    pub async fn granted_tools(self: &Arc<Self>) -> Vec<Tool> {
        self.start_all();
        let deadline = *self.listing_deadline.get_or_init(|| Instant::now() + LISTING_PATIENCE);
        let mut tools = Vec::new();
        for state in self.servers.values() {
            if let Ok(State::Ready(catalog)) = timeout_at(deadline, settled(state)).await {
                tools.extend(catalog.tools().cloned());
            }
        }
        tools
    }

    /// `None` if no grant names such a server.
    pub async fn catalog(self: &Arc<Self>, server: &str) -> Result<Option<Arc<Catalog>>, Denial> {
        let Some(state) = self.servers.get(server) else { return Ok(None) };
        self.start(server, state);
        let down = |advice, cause: &str| {
            Denial::new(rule::TOOL_SERVER_DOWN, advice, format!("the tool server {server} {cause}"))
        };
        match settled(state).await {
            State::Ready(catalog) => Ok(Some(catalog)),
            State::Failed(cause) => Err(down(Advice::GiveUp, &format!("has failed: {cause}"))),
            State::Idle(Some(denial)) => Err(denial),
            State::Idle(None) | State::Starting => Err(down(Advice::Wait, "has not started")),
        }
    }
}

async fn settled(state: &watch::Sender<State>) -> State {
    let mut state = state.subscribe();
    state
        .wait_for(|state| !matches!(state, State::Starting))
        .await
        .map_or(State::Starting, |state| state.clone())
}
