//! Starts, pauses and ends sandboxes on one host, and carries their connections to the doors.
//! It decides no policy.

mod cgroup;
mod container;
mod doors;
mod enclosure;
mod host;
mod ingress;
pub mod inspect;
mod job;
mod launch;
mod output;
mod package;
mod renewal;
mod run;
mod runs;
mod sampling;
mod sandbox;
mod service;
mod shadow;
mod tool_server;
mod usage;
mod view;
mod workspace;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::{Node, files, live_runs};
use redoubt_enforcer::{Enforcer, Pass};
use redoubt_proto::{IssuedToken, runner_server::RunnerServer};
use tonic::Status;

pub use redoubt_init::protocol::CONTAINER_INIT as INIT;

pub use self::{
    sandbox::is_ambient,
    view::{TOOL_VARIABLES, UsersFile, users_file},
};

/// Room for a command, a profile and the files for a home, each at its bound.
const MAX_LAUNCH_BYTES: usize = 12 << 20;

/// What every part of the runner shares.
struct Runner {
    node: Arc<Node>,
    enforcer: Arc<Enforcer>,
    host: host::Host,
    runs: Arc<runs::Runs>,
    docker: tokio::sync::OnceCell<Arc<container::Daemon>>,
    /// Taken to make a run for a token's tool servers, so that it is made once. It holds those
    /// that have used up a limit, which starting again would reset.
    hosting: tokio::sync::Mutex<std::collections::HashSet<String>>,
    /// Taken to write to a workspace, or to the store of a run that has ended.
    workspace_turn: tokio::sync::Mutex<()>,
    /// For runs' places under their caps, and the one crossing that is the runner's own: applying a
    /// workspace.
    gate: Arc<redoubt_gate::Gate>,
}

impl Runner {
    /// Reached when first needed, so that a host without Docker needs no setting.
    async fn docker(&self) -> Result<Arc<container::Daemon>> {
        let connect = async || {
            files::make_private_dir(&self.host.sockets)?;
            let label = format!("{}-{}", self.node.trust.deployment, self.node.instance);
            container::Daemon::connect(&self.node.config.docker_socket, label).await.map(Arc::new)
        };
        self.docker.get_or_try_init(connect).await.cloned()
    }

    /// The token in an answer from `release`, and its pass here.
    fn take_token(&self, answer: Result<IssuedToken, Status>) -> Result<(String, Pass), Status> {
        let token = answer.map_err(|status| Status::new(status.code(), status.message()))?.token;
        let claims = self.node.trust.run_token(&token);
        let claims = claims.map_err(|error| Status::internal(format!("{error:#}")))?;
        Ok((token, self.enforcer.pass(claims)))
    }
}

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let (enforcer, runs) = (Enforcer::open(&node)?, Arc::new(runs::Runs::default()));
    let host = host::Host::prepare(&node.home, &node.state())?;
    live_runs::reset(&node.home)?;
    let routes = enforcer.start(Some(runs.clone()));
    let (docker, hosting, workspace_turn) = Default::default();
    let runner = Arc::new(Runner {
        gate: redoubt_gate::Gate::new(node.clone(), enforcer.clone()),
        node: node.clone(),
        enforcer,
        host,
        runs: runs.clone(),
        docker,
        hosting,
        workspace_turn,
    });
    workspace::recover(&runner);
    if runner.host.sockets.exists() {
        // An earlier life used Docker, and may have left a paused container.
        let runner = runner.clone();
        tokio::spawn(async move { runner.docker().await });
    }
    // So that the first run need not wait for these.
    let own = runner.clone();
    tokio::task::spawn_blocking(move || {
        own.host.cannot_guard();
        own.node.config.default_image.is_empty().then(|| own.host.system_settings.current())
    });
    tokio::spawn(renewal::renew_for_ever(runner.clone()));
    let synced = runs.clone();
    std::thread::Builder::new()
        .name("sync".into())
        .spawn(move || workspace::sync_for_ever(&synced))?;
    let counted = runs.clone();
    node.metrics.gauge("runs", "Runs that have not ended", move || counted.live().len() as i64);
    let served = node
        .serve(
            routes.add_service(
                RunnerServer::new(service::Service(runner.clone()))
                    .max_decoding_message_size(MAX_LAUNCH_BYTES),
            ),
            async {
                runs.end_all().await;
                runner.gate.close().await
            },
        )
        .await;
    runner.host.cgroups.remove();
    served
}
