//! The life of one tool server, as the gateway sees it. The runner starts the process.

use std::{pin::pin, sync::Arc, time::Duration};

use redoubt_chassis::link::{Link, Sideband};
use redoubt_gate::{Allowed, Outcome, unheld_timeout};
use redoubt_model::{
    policy::{Advice, Denial, rule},
    record::kind,
    text::clip,
};
use redoubt_proto::{Open, ToolServerState, notice, runner_client::RunnerClient};
use rmcp::{
    model::{ClientCapabilities, ClientConfig, Implementation, ProtocolVersion},
    service::{ClientInitializeError, ClientLifecycleMode, ClientServiceExt},
};
use tokio::sync::watch;

use crate::{
    catalog::Catalog,
    stdio::{self, Closed},
    toolbox::{State, Toolbox},
};

const START_LIMIT: Duration = Duration::from_secs(30);

enum Ended {
    WithItsRun,
    Failed(String),
    /// It answered the handshake with an error, so it may speak another revision.
    RefusedHandshake(String),
}

struct Supervisor {
    toolbox: Arc<Toolbox>,
    name: String,
    state: watch::Sender<State>,
    link: Option<(Link, Sideband)>,
}

pub async fn supervise(toolbox: Arc<Toolbox>, name: String, state: watch::Sender<State>) {
    let allowed = Allowed { rule: format!("tool_servers[{name}]"), detail: Vec::new(), grant: () };
    let (caller, span) =
        (&toolbox.caller, toolbox.caller.span(&format!("tool server {name}"), None));
    let crossing =
        caller.cross(caller.record(kind::TOOL_SERVER, &name), span, async { Ok(allowed) });
    let mut permit = match crossing.await {
        Ok((permit, ())) => permit,
        Err(denial) => return drop(state.send_replace(State::Idle(Some(denial)))),
    };
    let mut supervisor = Supervisor { toolbox, name, state, link: None };
    let idle = match permit.run(supervisor.live()).await {
        Ok(Ended::WithItsRun) => {
            permit.settle(Outcome::Completed);
            Denial::new(
                rule::TOOL_SERVER_DOWN,
                Advice::Wait,
                "the runner does not have this tool server",
            )
        }
        Ok(Ended::Failed(cause) | Ended::RefusedHandshake(cause)) => {
            let cause = clip(&cause, 512).into_owned();
            permit.fail(Outcome::Failed, &cause);
            drop(permit);
            return supervisor.stay_failed(cause).await;
        }
        Err(frozen) => frozen,
    };
    supervisor.state.send_replace(State::Idle(Some(idle)));
}

impl Supervisor {
    /// `initialize` goes first: most servers need it, and some die of a request that they do not
    /// know. One that refuses it is started again for the stateless revision.
    async fn live(&mut self) -> Ended {
        match self.session(ClientLifecycleMode::Initialize).await {
            Ended::RefusedHandshake(_) => {
                self.session(ClientLifecycleMode::Discover {
                    preferred_versions: vec![ProtocolVersion::LATEST],
                })
                .await
            }
            ended => ended,
        }
    }

    async fn session(&mut self, lifecycle: ClientLifecycleMode) -> Ended {
        let Self { toolbox, name, state, link } = self;
        let open = Open {
            token: toolbox.token.clone(),
            profile: toolbox.caller.profile_json.to_string(),
            tool_server: name.clone(),
            ..Open::default()
        };
        let mut runner = RunnerClient::new(toolbox.runner.clone());
        let Ok(opened) = Link::open(open, |frames| runner.open_tool_server(frames)).await else {
            return Ended::WithItsRun;
        };
        let (link, sideband) = link.insert(opened);

        let label = format!("tool server {name} of {}", toolbox.caller.token().run);
        let (transport, traffic) = stdio::connect(link, &label);
        let start = async {
            let mut config = ClientConfig::new(
                ClientCapabilities::default(),
                Implementation::new("redoubt", env!("CARGO_PKG_VERSION")),
            );
            if lifecycle == ClientLifecycleMode::Initialize {
                config.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
            }
            let client = config.serve_with_lifecycle(transport, lifecycle).await.map_err(
                |error| match error {
                    ClientInitializeError::JsonRpcError(_) => {
                        Ended::RefusedHandshake(error.to_string())
                    }
                    _ => Ended::Failed(format!("its handshake failed: {error}")),
                },
            )?;
            let catalog =
                Catalog::fetch(client.peer().clone(), name, &toolbox.caller.profile.tools).await;
            Ok((client, catalog.map_err(Ended::Failed)?))
        };
        let serve = async {
            let late = Ended::Failed(format!("it did not answer within {START_LIMIT:?}"));
            let (_client, catalog) = unheld_timeout(START_LIMIT, start).await.ok_or(late)??;
            let detail = format!("{} tools granted", catalog.tools().len());
            report(sideband, name, "ready", detail, catalog.unmatched.clone()).await;
            state.send_replace(State::Ready(Arc::new(catalog)));
            std::future::pending().await
        };
        let traffic = pin!(traffic);
        let ended: Result<Closed, Ended> =
            tokio::select! { biased; closed = traffic => Ok(closed), failed = serve => failed };
        match ended {
            Ok(Closed::ByRunner) => Ended::WithItsRun,
            Ok(Closed::ByServer(cause)) => Ended::Failed(cause),
            Err(ended) => ended,
        }
    }

    /// Has the runner end the process, and remembers the failure until the run is over.
    async fn stay_failed(mut self, cause: String) {
        self.state.send_replace(State::Failed(cause.clone()));
        if let Some((link, sideband)) = &mut self.link {
            let tell = async {
                report(sideband, &self.name, "failed", cause, Vec::new()).await;
                sideband.end().await;
                std::future::pending().await
            };
            tokio::select! { () = link.drain() => {}, () = tell => {} }
        }
    }
}

async fn report(
    sideband: &Sideband,
    name: &str,
    state: &str,
    detail: String,
    unmatched: Vec<String>,
) {
    sideband
        .notify(notice::Kind::ToolServer(ToolServerState {
            name: name.into(),
            state: state.into(),
            unmatched,
            detail,
        }))
        .await;
}
