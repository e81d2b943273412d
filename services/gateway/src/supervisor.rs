//! The life of one tool server, as the gateway sees it. The runner starts any process.

use std::{convert::Infallible, sync::Arc, time::Duration};

use redoubt_chassis::link::{Link, Sideband};
use redoubt_gate::{Allowed, Outcome, Settled, unheld_timeout};
use redoubt_model::{
    policy::{Advice, Denial, Ruling, guardrails::Subject, rule},
    record::kind,
    text::clip,
};
use redoubt_proto::{ToolServerState, notice};
use rmcp::{
    RoleClient,
    model::ProtocolVersion,
    service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt},
    transport::{IntoTransport, Transport},
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::{
    catalog::{Catalog, Listing},
    remote,
    stdio::{self, Closed},
    toolbox::{Server, State, Toolbox},
    upstream::{Client, Tap, Upstream},
};

const START_LIMIT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A server that has lasted this long starts its back-off afresh.
const STEADY: Duration = Duration::from_secs(60);
/// Between listings, and between looks at the pins while a tool is withheld.
const RELIST_PAUSE: Duration = Duration::from_millis(250);
const PIN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct History {
    was_ready: bool,
    failures: u32,
}

enum Ended {
    WithItsRun,
    Failed(String),
    /// It answered the handshake with an error, so it may speak another revision.
    RefusedHandshake(String),
    /// It will never serve this run.
    TurnedAway(String),
}

struct Supervisor<'a> {
    toolbox: &'a Arc<Toolbox>,
    name: &'a str,
    server: &'a Server,
}

pub async fn supervise(toolbox: Arc<Toolbox>, name: String, at: Instant) {
    let (Some(server), caller) = (toolbox.servers.get(&name), toolbox.caller()) else { return };
    sleep_until(at).await;
    let subject = Subject { tool: Some((name.clone(), String::new())), ..Subject::default() };
    let allowed = Allowed {
        ruling: Ruling::plain(format!("tool_servers[{name}]")),
        subject,
        detail: Vec::new(),
    };
    let (record, span) = (
        caller.record(kind::TOOL_SERVER, &name),
        caller.span(&format!("tool server {name}"), None),
    );
    let mut permit = match caller.cross(record, span, Settled::new(Ok(allowed), None)).await {
        Ok((permit, ())) => permit,
        Err(denial) => return drop(server.state.send_replace(State::Idle(Some(denial)))),
    };
    let (supervisor, mut link) = (Supervisor { toolbox: &toolbox, name: &name, server }, None);
    let lived =
        permit.run(toolbox.over.run_until_cancelled(Box::pin(supervisor.live(&mut link)))).await;
    let idle = match lived {
        Ok(None | Some(Ended::WithItsRun)) => {
            permit.settle(Outcome::Completed);
            Denial::new(
                rule::TOOL_SERVER_DOWN,
                Advice::Wait,
                "the runner does not have this tool server",
            )
        }
        Ok(Some(Ended::TurnedAway(cause))) => {
            let cause = clip(&cause, 512).into_owned();
            permit.fail(Outcome::Failed, &cause);
            drop(permit);
            server.state.send_replace(State::Failed(cause.clone()));
            return supervisor.report(None, "failed", cause, Vec::new()).await;
        }
        Ok(Some(Ended::Failed(cause) | Ended::RefusedHandshake(cause))) => {
            let cause = clip(&cause, 512).into_owned();
            permit.fail(Outcome::Failed, &cause);
            drop(permit);
            return supervisor.fail(cause, at.elapsed(), link).await;
        }
        Err(stopped) => stopped,
    };
    server.state.send_replace(State::Idle(Some(idle)));
    toolbox.changed.send_replace(());
}

impl Supervisor<'_> {
    fn is_remote(&self) -> bool {
        self.toolbox.caller().profile.tool_servers.get(self.name).is_some_and(|it| !it.is_program())
    }

    /// `initialize` goes first: most servers need it, and some die of a request that they do not
    /// know. One that refuses it is started again for the stateless revision.
    async fn live(&self, link: &mut Option<(Link, Sideband)>) -> Ended {
        match self.session(ClientLifecycleMode::Initialize, link).await {
            Ended::RefusedHandshake(_) => {
                self.session(
                    ClientLifecycleMode::Discover {
                        preferred_versions: vec![ProtocolVersion::LATEST],
                    },
                    link,
                )
                .await
            }
            ended => ended,
        }
    }

    async fn session(
        &self,
        lifecycle: ClientLifecycleMode,
        link: &mut Option<(Link, Sideband)>,
    ) -> Ended {
        let forgotten = tokio_util::sync::CancellationToken::new();
        if let Some(transport) = remote::transport(self.toolbox, self.name, &forgotten) {
            let conversed =
                forgotten.run_until_cancelled(self.converse(transport, lifecycle, None)).await;
            let Some(Err(ended)) = conversed else {
                return Ended::Failed("it has forgotten its session".into());
            };
            return ended;
        }
        if let Some(address) = self
            .toolbox
            .caller()
            .profile
            .tool_servers
            .get(self.name)
            .and_then(|it| it.device.as_ref())
        {
            return self.with_device(address, lifecycle).await;
        }
        let Ok(opened) = self.toolbox.link_to_runner(self.name).await else {
            return Ended::WithItsRun;
        };
        let (link, sideband) = link.insert(opened);
        let label = format!("tool server {} of {}", self.name, self.toolbox.caller().token().run);
        let (transport, traffic) = stdio::connect(link, &label);
        let transport = IntoTransport::<RoleClient, _, _>::into_transport(transport);
        tokio::select! {
            biased;
            closed = traffic => match closed {
                Closed::ByRunner => Ended::WithItsRun,
                Closed::ByServer(cause) => Ended::Failed(cause),
            },
            Err(ended) = self.converse(transport, lifecycle, Some(sideband)) => ended,
        }
    }

    async fn with_device(&self, address: &str, lifecycle: ClientLifecycleMode) -> Ended {
        let (mut link, sideband) = match self.toolbox.link_to_device(address).await {
            Ok(opened) => opened,
            Err(status) if status.code() == tonic::Code::PermissionDenied => {
                return Ended::TurnedAway(status.message().to_owned());
            }
            Err(status) => return Ended::Failed(status.message().to_owned()),
        };
        let (transport, traffic) = stdio::connect(&mut link, address);
        let transport = IntoTransport::<RoleClient, _, _>::into_transport(transport);
        // The device takes silence for the end of the run.
        let beat = async {
            loop {
                sideband.notify(notice::Kind::News(String::new())).await;
                sleep(self.toolbox.caller().node.config.lease.0 / 8).await;
            }
        };
        tokio::select! {
            biased;
            () = self.server.hang_up.notified() => Ended::Failed("it was hung up on, so that it stops".into()),
            ended = beat => ended,
            _ = traffic => Ended::Failed("its connection ended".into()),
            Err(ended) = self.converse(transport, lifecycle, None) => ended,
        }
    }

    async fn converse(
        &self,
        transport: impl Transport<RoleClient> + 'static,
        lifecycle: ClientLifecycleMode,
        runner: Option<&Sideband>,
    ) -> Result<Infallible, Ended> {
        let (is_legacy, tap) = (lifecycle == ClientLifecycleMode::Initialize, Tap::new(transport));
        let (calls, late) = (tap.calls.clone(), || {
            Ended::Failed(format!("it did not answer within {START_LIMIT:?}"))
        });
        let client = Client {
            toolbox: self.toolbox.clone(),
            server: self.name.into(),
            calls: calls.clone(),
            is_legacy,
        };
        let started =
            unheld_timeout(START_LIMIT, Box::pin(client.serve_with_lifecycle(tap, lifecycle)))
                .await;
        let client = started.ok_or_else(late)?.map_err(|error| match error {
            ClientInitializeError::JsonRpcError(_) => Ended::RefusedHandshake(error.to_string()),
            _ => Ended::Failed(format!("its handshake failed: {error}")),
        })?;
        let upstream = Upstream { peer: client.peer().clone(), calls };
        let serve = async {
            loop {
                let caller = self.toolbox.caller();
                let listing = unheld_timeout(
                    START_LIMIT,
                    Listing::fetch(&upstream, self.name, &caller.profile.tools),
                )
                .await;
                let listing = listing.ok_or_else(late)?.map_err(Ended::Failed)?;
                tokio::select! {
                    () = self.offer(&upstream, &listing, runner) => {}
                    () = upstream.calls.lists_changed.notified() => {}
                }
                // No call goes by a definition that is known to be out of date.
                self.server.state.send_replace(State::Starting(Instant::now()));
                sleep(RELIST_PAUSE).await;
            }
        };
        tokio::select! {
            ended = serve => ended,
            () = upstream.follow_lists(), if !is_legacy => Err(Ended::WithItsRun),
            _ = client.waiting(), if runner.is_none() => Err(Ended::Failed("its connection ended".into())),
        }
    }

    /// Offers what is listed, less what differs from its pin. Never returns.
    async fn offer(&self, upstream: &Upstream, listing: &Listing, runner: Option<&Sideband>) {
        let mut offered = None;
        loop {
            match listing.withheld(&self.toolbox.caller(), self.name).await {
                Ok(withheld) if offered.as_ref() == Some(&withheld) => {}
                Ok(withheld) => {
                    let catalog = Catalog::new(upstream.clone(), self.name, listing, &withheld);
                    self.report(
                        runner,
                        "ready",
                        format!("{} tools granted", catalog.tools().count()),
                        listing.unmatched.clone(),
                    )
                    .await;
                    for tool in withheld.keys() {
                        self.toolbox.caller().tell_launcher(format!(
                            "the tool {} of {} has changed, and is withheld until an owner accepts that: redoubt tools changes",
                            clip(tool, 128), self.name
                        ));
                    }
                    self.server.history.lock().was_ready = true;
                    self.server.state.send_replace(State::Ready(Arc::new(catalog)));
                    self.toolbox.changed.send_replace(());
                    offered = Some(withheld);
                }
                Err(denial) if offered.is_none() => {
                    drop(self.server.state.send_replace(State::Waiting(denial)))
                }
                Err(_) => {}
            }
            match &offered {
                Some(withheld) if withheld.is_empty() => std::future::pending().await,
                _ => sleep(PIN_INTERVAL).await,
            }
        }
    }

    async fn report(
        &self,
        runner: Option<&Sideband>,
        state: &str,
        detail: String,
        unmatched: Vec<String>,
    ) {
        if let Some(runner) = runner.or(self.toolbox.anchor.get()) {
            let state =
                ToolServerState { name: self.name.into(), state: state.into(), unmatched, detail };
            runner.notify(notice::Kind::ToolServer(state)).await;
        }
    }

    /// Has the runner end any process. No call that was under way is made again.
    async fn fail(&self, cause: String, lasted: Duration, link: Option<(Link, Sideband)>) {
        let state = {
            let mut history = self.server.history.lock();
            history.failures = if lasted > STEADY { 1 } else { history.failures.saturating_add(1) };
            let pause = LONGEST_PAUSE.min(FIRST_PAUSE * 2_u32.pow(history.failures.min(10) - 1));
            match history.was_ready || self.is_remote() {
                true => State::Resting { cause: cause.clone(), until: Instant::now() + pause },
                false => State::Failed(cause.clone()),
            }
        };
        self.server.state.send_replace(state);
        let Some((mut link, sideband)) = link else {
            return self.report(None, "failed", cause, Vec::new()).await;
        };
        let tell = async {
            self.report(Some(&sideband), "failed", cause, Vec::new()).await;
            sideband.end().await;
            link.drain().await;
        };
        let _ = timeout(Duration::from_secs(5), tell).await;
    }
}
