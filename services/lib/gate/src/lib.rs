//! The one path of a crossing. The doors, the router and the runner use it, and only it
//! can make a [`Permit`].

mod approval;
mod budget;
pub mod framing;
mod path;
mod patience;
mod permit;
mod port;
pub mod relay;
mod runs;
pub mod token_door;
mod usage;

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use redoubt_chassis::{
    Node,
    link::Sideband,
    telemetry::{Span, SpanKind},
};
use redoubt_enforcer::{Enforcer, Pass, Workloads};
use redoubt_model::{
    freeze::{Order, Verdict},
    policy::{Advice, Denial, rule},
    profile::Profile,
    record::Record,
};
use redoubt_proto::{Open, RunUsage, UsageRequest, notice};
use tokio::sync::Semaphore;
use tonic::Status;

use self::{
    budget::Till,
    runs::{Run, Runs},
    usage::Tallies,
};
pub use self::{
    budget::{Charge, Draw, Flow, Hold, Seat, Tab},
    path::{Allowed, Crossing, Detail, Settled},
    patience::unheld_timeout,
    permit::{Outcome, Permit},
    port::{Greeted, Port},
};

pub struct Gate {
    node: Arc<Node>,
    enforcer: Arc<Enforcer>,
    till: Arc<Till>,
    tallies: Arc<Tallies>,
    runs: Mutex<Runs>,
}

/// The run behind a connection.
#[derive(Clone)]
pub struct Caller {
    pub node: Arc<Node>,
    pub pass: Pass,
    pub profile: Arc<Profile>,
    /// The same, as the text that the token holds the digest of.
    pub profile_json: Arc<str>,
    jwt: Arc<str>,
    run: Arc<Run>,
    tallies: Arc<Tallies>,
    /// Where news for whoever launched the run goes.
    launcher: Option<Sideband>,
}

impl Gate {
    pub fn new(node: Arc<Node>, enforcer: Arc<Enforcer>) -> Arc<Self> {
        Arc::new(Self {
            till: Till::start(&node),
            tallies: Arc::new(Tallies::new()),
            node,
            enforcer,
            runs: Mutex::default(),
        })
    }

    /// Before the process exits, so that what it holds is settled and does not expire.
    pub async fn close(&self) {
        self.till.close().await;
    }

    pub async fn take_usage(&self, request: &UsageRequest) -> Result<RunUsage, Status> {
        let token = self.node.trust.run_token(&request.token);
        let token = token.map_err(|error| Status::invalid_argument(format!("{error:#}")))?;
        let usage = self.tallies.take(&token.run, Duration::from_millis(request.since_ms)).await;
        self.node.recorder.conclude(&token.run).await;
        Ok(usage)
    }

    /// The first step of every crossing on a connection. The profile travels with the token, which
    /// holds its digest, so a door needs no other service to learn what a run may do.
    pub fn identify(&self, open: &Open) -> Result<Caller, Status> {
        let caller = self.recall(open)?;
        if caller.token().has_expired(Timestamp::now()) {
            return Err(Status::unauthenticated("the token has expired"));
        }
        Ok(caller)
    }

    fn recall(&self, open: &Open) -> Result<Caller, Status> {
        if let Some(caller) = self.runs.lock().recall(&open.token) {
            return Ok(caller);
        }
        let token = self.node.trust.run_token(&open.token);
        let token = token.map_err(|error| Status::unauthenticated(format!("{error:#}")))?;
        if redoubt_model::digest(&open.profile) != token.profile {
            return Err(Status::permission_denied(
                "this is not the profile that the run was admitted with",
            ));
        }
        let profile =
            Arc::new(Profile::from_json(&open.profile).map_err(Status::invalid_argument)?);
        let (pass, profile_json) = (self.enforcer.pass(token), open.profile.as_str().into());
        let (jwt, mut runs) = (open.token.as_str().into(), self.runs.lock());
        let caller = Caller {
            node: self.node.clone(),
            run: runs.of(pass.token(), &jwt, &self.till),
            pass,
            profile,
            profile_json,
            jwt,
            tallies: self.tallies.clone(),
            launcher: None,
        };
        runs.remember(&caller);
        Ok(caller)
    }
}

/// No runner answers for an agent outside a sandbox, so a door names those that a freeze cut off.
impl Workloads for Gate {
    fn enforce(&self) {}

    fn beat(&self) {}

    fn stopped<'a>(&'a self, freeze: &'a Order) -> BoxFuture<'a, Result<Vec<String>, String>> {
        let cut_off = |caller: &&Caller| {
            let token = caller.token();
            token.unsandboxed.is_some()
                && !token.has_expired(Timestamp::now())
                && self.enforcer.has_ended(freeze, token)
        };
        let runs =
            self.runs.lock().callers().filter(cut_off).map(|it| it.token().run.clone()).collect();
        Box::pin(std::future::ready(Ok(runs)))
    }
}

impl Caller {
    /// The token as last renewed, for the services that this one calls on the run's behalf.
    pub fn jwt(&self) -> String {
        self.run.renewal_of(self.token()).as_deref().unwrap_or(&self.jwt).into()
    }

    /// The run's room for bodies that are read whole, in bytes.
    pub fn bodies(&self) -> Arc<Semaphore> {
        self.run.bodies.clone()
    }

    /// The span of a crossing: in the agent's trace if it names one, and otherwise in its run's.
    pub fn span(&self, name: &str, traceparent: Option<&str>) -> Span {
        let token = self.token();
        let parent = traceparent.or(token.traceparent.as_deref());
        let mut span = self.node.traces.span(name, SpanKind::Server, parent);
        span.set("redoubt.run", token.run.clone());
        span.set("redoubt.scope", token.scope.to_string());
        span
    }

    pub fn token(&self) -> &redoubt_model::token::RunToken {
        self.pass.token()
    }

    /// For a request that is open: resolves when its run has ended.
    pub async fn run_ended(&self) {
        self.tallies.ended(self.token()).await
    }

    pub fn launched_from(self, runner: Sideband) -> Self {
        Self { launcher: Some(runner), ..self }
    }

    /// Shows a line in the terminal that the run is attached to, if there is one.
    pub fn tell_launcher(&self, news: String) {
        if let Some(runner) = &self.launcher {
            runner.try_notify(notice::Kind::News(news));
        }
    }

    /// Does work whose cost grows with the agent's arguments, where it cannot stall the lease.
    pub async fn evaluate<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Denial> + Send + 'static,
    ) -> Result<T, Denial> {
        let turn = self.run.evaluating.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        let failed =
            |_| Err(Denial::new(rule::CONDITION, Advice::Ask, "the call could not be evaluated"));
        done.await.unwrap_or_else(failed)
    }

    /// Serves one of the run's connections, until it ends, the runner hangs up or a freeze cuts it.
    pub async fn attend(&self, kind: &str, connection: impl Future<Output = ()>, runner: Sideband) {
        if let Verdict::Frozen(freeze) = self.pass.verdict() {
            self.refuse(self.record(kind, "unread request"), path::frozen(&self.pass, &freeze))
                .await;
        }
        let served = tokio::select! {
            biased;
            served = self.pass.guard(connection) => served,
            () = runner.closed() => Ok(()),
        };
        // The outside is cut off already. The workload's side is left for the runner to cut, so
        // that the workload is stopped before it can react.
        if served.is_err() {
            let _ = tokio::time::timeout(self.node.config.lease.0, runner.closed()).await;
        }
    }

    /// The start of a record about this run.
    pub fn record(&self, kind: &str, target: &str) -> Record {
        self.node.recorder.record(kind, target).in_run(self.token())
    }
}
