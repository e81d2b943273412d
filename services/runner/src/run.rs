//! One run's state, and what a verdict does to it.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use redoubt_chassis::replicas::Replicas;
use redoubt_enforcer::Pass;
use redoubt_init::protocol::Order;
use redoubt_model::{
    freeze::{OrderId, Verdict},
    profile::{Profile, Risk},
    scope::Scope,
    secret::remove_from_command,
    text::{clip, inert},
};
use redoubt_proto::{
    self as proto, Ending, Launch, LimitReached, RefusedHost, SettingsFile, ToolServerState, notice,
};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    enclosure::Enclosure,
    output::Output,
    sampling::Gauges,
    sandbox::Handle,
    usage::UsedProxies,
    view::View,
    workspace::{Store, copy::tree_in},
};

const MAX_NOTICES: usize = 64;
/// So that one host's telemetry leaves room for the refusal that matters.
const MAX_REFUSALS_FOR_A_RULE: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Starting,
    Running,
    /// Paused until the lease returns.
    Held,
    /// Paused by a freeze, until someone resumes it.
    Paused,
    Ended,
}

/// Why a run ended.
#[derive(Clone)]
pub enum Cause {
    Exited(i32),
    NotStarted {
        exit_code: i32,
        reason: String,
    },
    Freeze(OrderId),
    Memory,
    WallTime,
    /// One of those that are sampled.
    Limit {
        key: &'static str,
        reason: String,
    },
    Stopped {
        by: String,
    },
    Disconnected,
    Shutdown,
    /// Docker did not confirm a pause.
    Unpaused,
    /// The sandbox ended, and not by the workload's exit or the runner's hand.
    Lost,
}

pub struct Run {
    pub id: String,
    pub scope: Scope,
    pub launched_by: String,
    pub started: Timestamp,
    pub launch: Launch,
    /// Enough to know it by. The ledger has the whole command.
    shown_command: Vec<String>,
    pub profile: Profile,
    pub view: View,
    pub store: Option<Store>,
    pub group: Enclosure,
    pub gauges: Gauges,
    pub output: Output,
    pub entrance: OnceLock<crate::ingress::Entrance>,
    /// The gateway replica that has its tool servers, and the egress replica that it uses.
    pub doors: OnceLock<[Replicas; 2]>,
    pub used_proxies: UsedProxies,
    /// Cancelled when the run is to end, and once its processes are gone.
    pub over: CancellationToken,
    pub gone: CancellationToken,
    pub ending: watch::Sender<Option<Ending>>,
    inner: Mutex<Inner>,
}

struct Inner {
    state: State,
    token: String,
    pass: Pass,
    cause: Option<Cause>,
    /// The workload's comes first. Each stays until it is seen to be gone.
    sandboxes: Vec<Arc<Handle>>,
    home_files: Vec<SettingsFile>,
    refused_hosts: Vec<RefusedHost>,
    has_more_refusals: bool,
    had_busy_gpu: bool,
    limits_reached: Vec<LimitReached>,
    tool_servers: BTreeMap<String, ToolServerState>,
}

impl Inner {
    fn sandboxes(&self) -> impl Iterator<Item = Arc<Handle>> + '_ {
        self.sandboxes.iter().cloned()
    }
}

impl Run {
    pub fn new(
        mut launch: Launch,
        profile: Profile,
        (token, pass): (String, Pass),
        (view, store): (View, Option<Store>),
        group: Enclosure,
        output: Output,
    ) -> Self {
        let claims = pass.token().clone();
        let (sandboxes, refused_hosts, tool_servers) = Default::default();
        // The names stay, for the record.
        let take = |file: &mut SettingsFile| SettingsFile {
            text: std::mem::take(&mut file.text),
            ..file.clone()
        };
        let (mut home_files, named): (Vec<_>, Vec<_>) =
            std::mem::take(&mut launch.settings).into_iter().partition(|file| file.text.is_empty());
        launch.settings = named;
        home_files.extend(launch.settings.iter_mut().map(take));
        let shown = remove_from_command(&launch.command[..launch.command.len().min(16)]);
        Self {
            shown_command: shown.iter().map(|word| clip(word, 128).into_owned()).collect(),
            id: claims.run,
            scope: claims.scope,
            launched_by: claims.launched_by,
            started: Timestamp::now(),
            gauges: Gauges::default(),
            launch,
            profile,
            view,
            store,
            group,
            output,
            entrance: OnceLock::new(),
            doors: OnceLock::new(),
            used_proxies: UsedProxies::default(),
            over: CancellationToken::new(),
            gone: CancellationToken::new(),
            ending: watch::Sender::new(None),
            inner: Mutex::new(Inner {
                state: State::Starting,
                token,
                pass,
                cause: None,
                sandboxes,
                home_files,
                refused_hosts,
                has_more_refusals: false,
                had_busy_gpu: false,
                limits_reached: Vec::new(),
                tool_servers,
            }),
        }
    }

    /// The token stays here, outside the sandbox.
    pub fn credentials(&self) -> (String, Pass) {
        let inner = self.inner.lock();
        (inner.token.clone(), inner.pass.clone())
    }

    /// They can be large, and a run is remembered after its end.
    pub fn take_home_files(&self) -> Vec<SettingsFile> {
        std::mem::take(&mut self.inner.lock().home_files)
    }

    pub fn has_private_copy(&self) -> bool {
        self.store.as_ref().is_some_and(|it| self.view.is_copied_to(&tree_in(&it.copy_folder)))
    }

    pub fn umask(&self) -> u32 {
        self.launch.umask.unwrap_or(0o022)
    }

    pub async fn ended(&self) -> Ending {
        let mut ending = self.ending.subscribe();
        ending
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|ending| ending.clone())
            .unwrap_or_default()
    }

    pub fn state(&self) -> State {
        self.inner.lock().state
    }

    pub fn cause(&self) -> Option<Cause> {
        self.inner.lock().cause.clone()
    }

    /// From here on the sandbox is held, and ended, with the run.
    pub fn adopt(&self, sandbox: &Arc<Handle>) {
        let mut inner = self.inner.lock();
        inner.sandboxes.retain(|known| !known.is_gone());
        inner.sandboxes.push(sandbox.clone());
        if inner.cause.is_some() {
            sandbox.kill();
        }
    }

    pub fn sandboxes(&self) -> Vec<Arc<Handle>> {
        self.inner.lock().sandboxes().collect()
    }

    pub fn forget_sandboxes(&self) {
        self.inner.lock().sandboxes.clear();
    }

    /// Called just before the workload is let go.
    pub fn mark_running(&self) {
        let mut inner = self.inner.lock();
        if inner.state == State::Starting {
            inner.state = State::Running;
        }
        drop(inner);
        self.enforce();
    }

    pub fn resume_with(&self, token: String, pass: Pass) {
        let mut inner = self.inner.lock();
        (inner.token, inner.pass) = (token, pass);
        drop(inner);
        self.enforce();
    }

    /// Unless the run was resumed meanwhile, with a token of another line.
    pub fn renew(&self, token: String, pass: Pass) {
        let mut inner = self.inner.lock();
        if inner.pass.token().jti == pass.token().jti {
            (inner.token, inner.pass) = (token, pass);
        }
    }

    /// Brings the processes into line with the verdict.
    pub fn enforce(&self) {
        let mut inner = self.inner.lock();
        let (state, note) = match (inner.pass.verdict(), inner.state) {
            (_, State::Ended) | (Verdict::Go | Verdict::Hold, State::Starting) => return,
            (Verdict::Frozen(id), _) if inner.pass.is_ended() => {
                return self.end_locked(&mut inner, Cause::Freeze(id));
            }
            (Verdict::Go, State::Running)
            | (Verdict::Hold, State::Held)
            | (Verdict::Frozen(_), State::Paused) => return,
            (Verdict::Go, _) => (State::Running, "the run goes on".to_owned()),
            (Verdict::Hold, _) if inner.pass.lacks_monitor() => {
                (State::Held, "the run is held until there is a live monitor".to_owned())
            }
            (Verdict::Hold, _) => {
                (State::Held, "the run is held until the freeze service answers".to_owned())
            }
            (Verdict::Frozen(id), state)
                if state == State::Starting || self.profile.risk == Risk::High =>
            {
                return self.end_locked(&mut inner, Cause::Freeze(id));
            }
            (Verdict::Frozen(id), _) => (
                State::Paused,
                format!(
                    "the run is paused by {id}; after a thaw, `redoubt resume {}` continues it. Ctrl-C ends it",
                    self.id
                ),
            ),
        };
        let paused = state != State::Running;
        if !self.group.set_paused(paused) {
            inner.sandboxes().for_each(|sandbox| {
                sandbox.send(if paused { Order::Hold } else { Order::Continue })
            });
        }
        inner.state = state;
        self.output.note(note);
    }

    pub fn beat(&self) {
        let inner = self.inner.lock();
        // A frozen init reads nothing, and beats that piled up would outlast a runner that hangs.
        if !(matches!(inner.state, State::Held | State::Paused)
            && self.group.cannot_pause().is_none())
        {
            inner.sandboxes().for_each(|sandbox| sandbox.send(Order::Beat));
        }
    }

    /// The first cause stands.
    pub fn end(&self, cause: Cause) {
        self.end_locked(&mut self.inner.lock(), cause);
    }

    /// A run that is not running cannot hear a request to end, so it is ended for whoever asks.
    pub fn end_if_suspended(&self, by: &str) {
        let mut inner = self.inner.lock();
        if matches!(inner.state, State::Held | State::Paused) {
            self.end_locked(&mut inner, Cause::Stopped { by: by.to_owned() });
        }
    }

    pub fn end_for_busy_gpu(&self, freeze: &OrderId) {
        let mut inner = self.inner.lock();
        if inner.state == State::Paused {
            inner.had_busy_gpu = true;
            self.end_locked(&mut inner, Cause::Freeze(freeze.clone()));
        }
    }

    /// Why a freeze ended it, if it was only to be paused.
    pub fn why_not_paused(&self) -> Option<&'static str> {
        let reason = "it was ended and not paused, since its GPU went on working after the pause";
        self.inner.lock().had_busy_gpu.then_some(reason)
    }

    fn end_locked(&self, inner: &mut Inner, cause: Cause) {
        if inner.cause.is_some() {
            return;
        }
        // A workload can see its streams cut, and exit, an instant before it is killed.
        let cause = match (cause, inner.pass.verdict()) {
            (Cause::Exited(_) | Cause::Unpaused, Verdict::Frozen(id)) => Cause::Freeze(id),
            (cause, _) => cause,
        };
        // After an exit there is nothing to hurry for, and bubblewrap should live to reap init.
        let exited = matches!(cause, Cause::Exited(_) | Cause::NotStarted { .. });
        if !exited || self.group.containers().is_some() {
            self.group.kill();
        }
        inner.sandboxes().for_each(|sandbox| sandbox.kill());
        (inner.state, inner.cause) = (State::Ended, Some(cause));
        self.over.cancel();
    }

    /// Resolves when the kernel says that nothing of the run is running.
    pub async fn at_rest(&self, freeze: &OrderId) {
        if self.state() == State::Paused {
            let paused = async {
                // A freeze ends the tool servers, and their containers are not among those paused.
                while !self.group.is_paused() || self.sandboxes().iter().any(|it| it.is_ending()) {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            };
            if timeout(self.group.pause_limit(), paused).await.is_ok() {
                crate::sampling::end_unless_gpus_rest(self, freeze).await;
                if self.state() != State::Ended {
                    return;
                }
            }
        }
        self.end(Cause::Freeze(freeze.clone()));
        self.gone.cancelled().await;
    }

    pub fn hear(&self, notice: notice::Kind) {
        let mut inner = self.inner.lock();
        match notice {
            notice::Kind::News(news) => self.output.note(inert(&clip(&news, 2048))),
            notice::Kind::LimitReached(limit) => {
                if inner.limits_reached.len() < MAX_NOTICES
                    && inner.limits_reached.iter().all(|it| it.key != limit.key)
                {
                    inner.limits_reached.push(limit);
                }
            }
            notice::Kind::RefusedHost(refused) => {
                let alike = Vec::from_iter(inner.refused_hosts.iter().filter(|known| {
                    (&known.destination, &known.rule, &known.tool_server)
                        == (&refused.destination, &refused.rule, &refused.tool_server)
                }));
                if alike
                    .iter()
                    .any(|known| (&known.method, &known.path) == (&refused.method, &refused.path))
                {
                    return;
                }
                if alike.len() < MAX_REFUSALS_FOR_A_RULE && inner.refused_hosts.len() < MAX_NOTICES
                {
                    inner.refused_hosts.push(refused);
                } else {
                    inner.has_more_refusals = true;
                }
            }
            notice::Kind::ToolServer(server) => {
                // The first word of a failure is the one that knows its cause.
                let failed = inner
                    .tool_servers
                    .get(&server.name)
                    .is_some_and(|known| known.state == "failed");
                if !(failed && server.state == "failed") && inner.cause.is_none() {
                    inner.tool_servers.insert(server.name.clone(), server);
                }
            }
        }
    }

    /// Those that are kept, and whether there were more.
    pub fn refused_hosts(&self) -> (Vec<RefusedHost>, bool) {
        let inner = self.inner.lock();
        (inner.refused_hosts.clone(), inner.has_more_refusals)
    }

    pub fn limits_reached(&self) -> Vec<LimitReached> {
        self.inner.lock().limits_reached.clone()
    }

    pub fn row(&self) -> proto::Run {
        let inner = self.inner.lock();
        let state = match inner.state {
            State::Starting => "starting",
            State::Running => "running",
            State::Held => "held",
            State::Paused => "paused",
            State::Ended => "ended",
        };
        proto::Run {
            id: self.id.clone(),
            scope: self.scope.to_string(),
            state: state.into(),
            risk: if self.profile.risk == Risk::High { "high" } else { "low" }.into(),
            launched_by: self.launched_by.clone(),
            started: self.started.to_string(),
            command: self.shown_command.clone(),
            tool_servers: inner.tool_servers.values().cloned().collect(),
            ending: self.ending.borrow().clone(),
            runner: String::new(),
        }
    }
}
