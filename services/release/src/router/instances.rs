//! The runs that answer requests. Each is started by the first request for its release, and lasts as long
//! as this replica holds its call to the runner.

use std::{
    collections::HashMap,
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use redoubt_chassis::{link::Link, random_hex};
use redoubt_gate::{Caller, Gate};
use redoubt_model::{
    freeze::Verdict,
    identity::{Person, Role, Service},
    release::{Opening, Stage},
    scope::Scope,
    token::Mode,
};
use redoubt_proto::{
    AdmitRequest, Launch, Open, Route, ServeRequest, run_event::Kind, runner_client::RunnerClient,
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Status, transport::Channel};

use crate::{
    admission::Release,
    releases::{Choice, Stored},
};

/// A run that ends is not started again sooner than this after it was.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
const MAX_IDLE_CONNECTIONS: usize = 256;

pub type Connection = SendRequest<Full<Bytes>>;

#[derive(Clone)]
enum State {
    Starting,
    Running,
    Over(String),
}

pub struct Instance {
    pub caller: Caller,
    runner: Channel,
    since: Instant,
    state: watch::Receiver<State>,
    idle: Mutex<Vec<Connection>>,
    /// Ends the run, as dropping the last of these does.
    end: CancellationToken,
    _held: DropGuard,
}

impl Instance {
    fn is_live(&self) -> bool {
        !matches!(*self.state.borrow(), State::Over(_))
            && !matches!(self.caller.pass.verdict(), Verdict::Frozen(_))
    }

    pub fn idle_connection(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        std::iter::from_fn(|| idle.pop()).find(|it| !it.is_closed())
    }

    pub fn keep(&self, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS && !connection.is_closed() {
            idle.push(connection);
        }
    }

    pub async fn connect(&self) -> Result<Connection, String> {
        if let Ok(State::Over(why)) =
            self.state.clone().wait_for(|it| !matches!(it, State::Starting)).await.as_deref()
        {
            return Err(why.clone());
        }
        let (open, mut runner) = (
            Open { token: self.caller.jwt(), ..Open::default() },
            RunnerClient::new(self.runner.clone()),
        );
        let (link, _) = Link::open(open, |frames| runner.enter(frames))
            .await
            .map_err(|status| status.message().to_owned())?;
        let (connection, driver) =
            http1::handshake(TokioIo::new(link)).await.map_err(|error| error.to_string())?;
        let pass = self.caller.pass.clone();
        tokio::spawn(async move { pass.guard(driver).await });
        Ok(connection)
    }
}

/// Gives why the run is over.
async fn hold(
    runner: Channel,
    request: ServeRequest,
    state: &watch::Sender<State>,
) -> Result<String, Status> {
    let mut events = RunnerClient::new(runner).serve(request).await?.into_inner();
    while let Some(event) = events.message().await? {
        match event.kind {
            Some(Kind::Started(_)) => drop(state.send_replace(State::Running)),
            Some(Kind::Ending(ending)) => {
                return Ok(format!(
                    "its run ended with status {}. {}",
                    ending.exit_code, ending.detail
                )
                .trim_end()
                .into());
            }
            _ => {}
        }
    }
    Ok("its run is gone".into())
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    name: String,
    version: String,
    mode: Mode,
    opening: Opening,
}

type Slot = Arc<tokio::sync::Mutex<Option<Arc<Instance>>>>;

pub struct Instances {
    release: Arc<Release>,
    gate: Arc<Gate>,
    slots: Mutex<HashMap<Key, Slot>>,
}

impl Instances {
    pub fn new(release: Arc<Release>, gate: Arc<Gate>) -> Self {
        Self { release, gate, slots: Mutex::default() }
    }

    fn opener(&self, opening: &Opening, scope: &Scope) -> Result<Person, Status> {
        let keys = self
            .release
            .node
            .trust
            .keys()
            .map_err(|error| Status::unavailable(error.to_string()))?
            .into_iter();
        let opener = keys
            .filter(|it| !it.revoked)
            .map(|it| it.person)
            .find(|it| it.name == opening.by && it.may(Role::Operator, scope).is_ok());
        opener.ok_or_else(|| Status::permission_denied("whoever opened this is no longer an operator of it; `redoubt release open` opens it again"))
    }

    async fn start(
        &self,
        stored: &Stored,
        choice: &Choice,
        opening: Opening,
    ) -> Result<Instance, Status> {
        let (release, node) = (&self.release, &self.release.node);
        let opener = self.opener(&opening, &stored.alias.scope)?;
        let verified = release.runnable(stored, &choice.version).await?;
        let Opening { working_directory, user_home, caller_state, .. } = opening;
        let request = AdmitRequest {
            run: format!("run-{}", random_hex(6)),
            working_directory: working_directory.clone(),
            ..AdmitRequest::default()
        };
        let issued = release
            .admit_choice(&opener, request, (stored, &choice.for_any_task()), verified)
            .await?;
        let caller = self.gate.identify(&Open {
            token: issued.token.clone(),
            profile: issued.profile.clone(),
            ..Open::default()
        })?;
        let launch = Launch {
            working_directory,
            user_home,
            caller_state,
            route: Some(Route { alias: stored.name.clone(), ..Route::default() }),
            ..Launch::default()
        };
        let runner = node.channel_at(
            Service::Runner,
            node.config.addresses(&node.home, Service::Runner).remove(0),
        );
        let ((told, state), end) = (watch::channel(State::Starting), CancellationToken::new());
        let (request, own, pass, lease) = (
            ServeRequest { issued: Some(issued), launch: Some(launch) },
            (runner.clone(), end.clone()),
            caller.pass.clone(),
            node.config.lease.0,
        );
        tokio::spawn(async move {
            let mut held = std::pin::pin!(hold(own.0, request, &told));
            let ended = tokio::select! { biased; ended = &mut held => Some(ended), _ = pass.guard(pending::<()>()) => None, () = own.1.cancelled() => None };
            told.send_replace(State::Over(ended.as_ref().map_or("it was stopped".into(), |it| {
                it.clone().unwrap_or_else(|status| status.message().into())
            })));
            // The runner ends it for a freeze, and says so, if this does not hang up first.
            if ended.is_none() && matches!(pass.verdict(), Verdict::Frozen(_)) {
                let _ = timeout(lease, held).await;
            }
        });
        Ok(Instance {
            caller,
            runner,
            since: Instant::now(),
            state,
            idle: Mutex::default(),
            _held: end.clone().drop_guard(),
            end,
        })
    }

    pub async fn get(&self, stored: &Stored, choice: &Choice) -> Result<Arc<Instance>, Status> {
        let opening = stored
            .alias
            .opening
            .clone()
            .ok_or_else(|| Status::failed_precondition("it is closed"))?;
        let key = Key {
            name: stored.name.clone(),
            version: choice.version.clone(),
            mode: choice.mode.clone(),
            opening: opening.clone(),
        };
        let slot = self.slots.lock().entry(key).or_default().clone();
        let mut slot = slot.lock().await;
        // Whoever froze this one run did not mean another to take its place.
        if let Some(pass) = slot.as_ref().map(|it| &it.caller.pass)
            && let Verdict::Frozen(id) = pass.verdict()
            && pass.orders(|orders| {
                orders
                    .get(&id)
                    .is_some_and(|it| it.terms.scope == pass.token().scope && orders.stands(it))
            })
        {
            return Err(Status::failed_precondition(format!(
                "the run that answered for it is frozen by {id}"
            )));
        }
        let is_resting = |it: &Instance| {
            it.since.elapsed() < RESTART_PAUSE
                && !matches!(it.caller.pass.verdict(), Verdict::Frozen(_))
        };
        if let Some(instance) = slot.as_ref().filter(|it| it.is_live() || is_resting(it)) {
            return Ok(instance.clone());
        }
        Ok(slot.insert(Arc::new(self.start(stored, choice, opening).await?)).clone())
    }

    /// Lets go of the runs that no request can come to. One that is only superseded finishes its requests.
    pub async fn sweep_for_ever(&self) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            let slots = self.slots.lock().clone();
            for (key, slot) in slots {
                let Ok(stored) = self.release.recent_alias(&key.name).await else { continue };
                let (alias, stage) =
                    (&stored.alias, stored.alias.releases.get(&key.version).map(|it| it.stage));
                let is_cut_off = alias.opening.as_ref() != Some(&key.opening)
                    || stage == Some(Stage::RolledBack)
                    || self.opener(&key.opening, &alias.scope).is_err();
                let is_wanted = match key.mode {
                    Mode::Safe => {
                        self.release.enforcer.orders(|orders| orders.is_frozen(&alias.scope))
                    }
                    Mode::Shadow => stage == Some(Stage::Shadow),
                    _ => matches!(stage, Some(Stage::Canary | Stage::Stable)),
                };
                if is_cut_off || !is_wanted {
                    self.slots.lock().remove(&key);
                    slot.lock().await.take().filter(|_| is_cut_off).inspect(|it| it.end.cancel());
                }
            }
        }
    }
}
