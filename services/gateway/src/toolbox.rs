//! What the gateway keeps for one run: its tool servers, and its clients' sessions.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use redoubt_chassis::{
    Node,
    link::{Link, Sideband},
    net::Address,
};
use redoubt_gate::Caller;
use redoubt_model::{
    identity::Service,
    policy::{Advice, Denial, rule},
    record::kind,
};
use redoubt_proto::{Open, interlock_client::InterlockClient, runner_client::RunnerClient};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tonic::{Status, transport::Channel};

use crate::{
    catalog::Catalog,
    handler::Parked,
    intake::Intake,
    sessions::Sessions,
    supervisor::{self, History},
};

/// How long a listing waits for a slow server. Some agents give up after five seconds.
const LISTING_PATIENCE: Duration = Duration::from_secs(4);
/// A request waits out this much of a server's back-off, and is otherwise told to come again.
const RESTART_PATIENCE: Duration = Duration::from_secs(3);
const REFUSALS_REMEMBERED: usize = 20;
const MAX_ASKING: usize = 16;

#[derive(Clone)]
pub enum State {
    /// Not started, or not allowed to start for this reason. The next request tries again.
    Idle(Option<Denial>),
    /// Since then; or it is listing its tools anew.
    Starting(Instant),
    Ready(Arc<Catalog>),
    /// It is up, and cannot be used for now.
    Waiting(Denial),
    /// It failed, and the first request after its back-off starts it again.
    Resting {
        cause: String,
        until: Instant,
    },
    /// A program that never came up, or a device that is not for this run.
    Failed(String),
}

pub struct Server {
    pub state: watch::Sender<State>,
    pub history: Mutex<History>,
    /// For a device: drops its link, which ends whatever this run had started there.
    pub hang_up: tokio::sync::Notify,
}

pub struct Toolbox {
    /// With the newest token that a connection has shown.
    caller: Mutex<Caller>,
    runner: Channel,
    /// For news to the runner.
    pub anchor: OnceLock<Sideband>,
    pub over: CancellationToken,
    /// Fires when what is listed has changed.
    pub changed: watch::Sender<()>,
    pub intake: Intake,
    pub sessions: Sessions,
    pub parked: Parked,
    /// Turns at a server's requests back to the client.
    pub asking: tokio::sync::Semaphore,
    pub refusals: Mutex<VecDeque<Value>>,
    /// Only the servers that some grant names: no other is started.
    pub servers: BTreeMap<String, Server>,
}

/// By the id of the token.
pub struct Toolboxes {
    node: Arc<Node>,
    live: Mutex<HashMap<String, Arc<Toolbox>>>,
}

impl Toolboxes {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, live: Mutex::default() }
    }

    /// An agent outside a sandbox has no `runner` of its own, so the first hosts its tool servers.
    pub fn of(self: &Arc<Self>, caller: Caller, runner: Option<Address>) -> Arc<Toolbox> {
        let (mut live, key) = (self.live.lock(), caller.token().jti.clone());
        if let Some(toolbox) = live.get(&key).filter(|it| !it.over.is_cancelled()) {
            let mut known = toolbox.caller.lock();
            if caller.token().expires > known.token().expires {
                *known = caller;
            }
            return toolbox.clone();
        }
        let runner = runner.unwrap_or_else(|| {
            self.node.config.addresses(&self.node.home, Service::Runner).remove(0)
        });
        let idle = || Server {
            state: watch::Sender::new(State::Idle(None)),
            history: Mutex::default(),
            hang_up: Default::default(),
        };
        let toolbox = Arc::new(Toolbox {
            servers: caller
                .profile
                .tools
                .iter()
                .map(|grant| (grant.server.clone(), idle()))
                .collect(),
            runner: self.node.channel_at(Service::Runner, runner),
            anchor: OnceLock::new(),
            over: CancellationToken::new(),
            changed: watch::Sender::new(()),
            intake: Intake::new(),
            sessions: Sessions::new(),
            parked: Parked::default(),
            asking: tokio::sync::Semaphore::new(MAX_ASKING),
            refusals: Mutex::default(),
            caller: Mutex::new(caller),
        });
        live.insert(key, toolbox.clone());
        let (all, own) = (self.clone(), toolbox.clone());
        tokio::spawn(async move {
            let _ = own.caller().pass.guard(own.last()).await;
            own.over.cancel();
            own.sessions.close_all().await;
            all.live.lock().retain(|_, it| !it.over.is_cancelled());
            let caller = own.caller();
            caller.node.recorder.conclude(&caller.token().run).await;
        });
        toolbox
    }
}

impl Toolbox {
    pub fn caller(&self) -> Caller {
        let caller = self.caller.lock().clone();
        match self.anchor.get() {
            Some(runner) => caller.launched_from(runner.clone()),
            None => caller,
        }
    }

    /// The first frame of a link on this run's behalf.
    pub fn opening(&self, server: &str) -> Open {
        let caller = self.caller();
        Open {
            token: caller.jwt(),
            profile: caller.profile_json.to_string(),
            tool_server: server.into(),
            ..Open::default()
        }
    }

    pub async fn link_to_runner(&self, server: &str) -> Result<(Link, Sideband), Status> {
        let mut runner = RunnerClient::new(self.runner.clone());
        Link::open(self.opening(server), |frames| runner.open_tool_server(frames)).await
    }

    /// Whoever answers there must hold an interlock's certificate. It is not shown the profile.
    pub async fn link_to_device(&self, address: &str) -> Result<(Link, Sideband), Status> {
        let caller = self.caller();
        let mut device = InterlockClient::new(
            caller.node.channel_at(Service::Interlock, Address::announced(address)),
        );
        Link::open(Open { token: caller.jwt(), ..Open::default() }, |frames| device.carry(frames))
            .await
    }

    /// For as long as the run does, which the runner shows by holding a link open; or the token.
    async fn last(&self) {
        let token = self.caller().token().clone();
        if token.unsandboxed.is_some() {
            while !token.has_expired(jiff::Timestamp::now()) {
                sleep(Duration::from_secs(1)).await;
            }
        } else if let Ok((mut link, sideband)) = self.link_to_runner("").await {
            self.anchor.get_or_init(|| sideband);
            link.drain().await;
        }
    }

    /// So that the agent can ask later why it was refused.
    pub fn remember(&self, target: &str, denial: &Denial) {
        let mut refusals = self.refusals.lock();
        refusals.truncate(REFUSALS_REMEMBERED - 1);
        refusals.push_front(json!({ "target": redoubt_model::text::clip(target, 128), "rule": denial.rule, "reason": denial.to_string() }));
    }

    /// Stopping never waits for a record or a budget. Only a device's supervisor listens.
    pub fn stop_anyway(&self, refused: &str) {
        if let Some((server, "fan_stop")) = redoubt_model::tool_name::split(refused) {
            self.servers.get(server).inspect(|it| it.hang_up.notify_waiters());
        }
    }

    /// Records an attempt to use this door that could not be read.
    pub async fn record_malformed(&self, tool: Option<&str>, reason: String) {
        let caller = self.caller();
        let attempt = caller.record(kind::TOOL, tool.unwrap_or("unreadable request"));
        caller.refuse(attempt, Denial::new(rule::MALFORMED, Advice::GiveUp, reason)).await;
    }

    pub fn start_all(self: &Arc<Self>) {
        self.servers.iter().for_each(|(name, server)| self.start(name, server));
    }

    fn start(self: &Arc<Self>, name: &str, server: &Server) {
        let mut at = Instant::now();
        let claim = |state: &mut State| {
            match state {
                State::Idle(_) => {}
                State::Resting { until, .. } if *until < at + RESTART_PATIENCE => {
                    at = at.max(*until)
                }
                _ => return false,
            }
            *state = State::Starting(Instant::now());
            true
        };
        if server.state.send_if_modified(claim) {
            tokio::spawn(supervisor::supervise(self.clone(), name.to_owned(), at));
        }
    }

    /// Those of the servers that are up. One that is broken or slow costs only its own.
    pub async fn catalogs(self: &Arc<Self>) -> Vec<Arc<Catalog>> {
        self.start_all();
        let mut catalogs = Vec::new();
        for Server { state, .. } in self.servers.values() {
            let since =
                if let State::Starting(since) = *state.borrow() { since } else { Instant::now() };
            if let Ok(State::Ready(catalog)) =
                timeout_at(since + LISTING_PATIENCE, settled(state)).await
            {
                catalogs.push(catalog);
            }
        }
        catalogs
    }

    /// `None` if no grant names such a server.
    pub async fn catalog(self: &Arc<Self>, name: &str) -> Result<Option<Arc<Catalog>>, Denial> {
        let Some(server) = self.servers.get(name) else { return Ok(None) };
        self.start(name, server);
        let down = |advice, cause: &str| {
            Denial::new(rule::TOOL_SERVER_DOWN, advice, format!("the tool server {name} {cause}"))
        };
        match settled(&server.state).await {
            State::Ready(catalog) => Ok(Some(catalog)),
            State::Failed(cause) => Err(down(Advice::GiveUp, &format!("has failed: {cause}"))),
            State::Resting { cause, until } => {
                let pause = until.saturating_duration_since(Instant::now()).as_secs() + 1;
                Err(down(
                    Advice::Wait,
                    &format!("has failed, and can be started again in {pause} s: {cause}"),
                ))
            }
            State::Idle(Some(denial)) | State::Waiting(denial) => Err(denial),
            State::Idle(None) | State::Starting(_) => Err(down(Advice::Wait, "has not started")),
        }
    }
}

async fn settled(state: &watch::Sender<State>) -> State {
    let mut state = state.subscribe();
    let settled = state.wait_for(|state| !matches!(state, State::Starting(_))).await;
    settled.map_or(State::Idle(None), |state| state.clone())
}
