//! Starts, pauses and ends sandboxes on one host, and carries their connections to the doors.
//! It decides no policy.

mod cgroup;
mod doors;
mod host;
pub mod inspect;
mod launch;
mod output;
mod run;
mod runs;
mod sandbox;
mod service;
mod tool_server;
mod view;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::{Node, live_runs};
use redoubt_enforcer::Enforcer;
use redoubt_proto::runner_server::RunnerServer;

pub use self::sandbox::is_ambient;

/// What every part of the runner shares.
struct Runner {
    node: Arc<Node>,
    enforcer: Arc<Enforcer>,
    host: host::Host,
    runs: Arc<runs::Runs>,
}

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let (enforcer, runs) = (Enforcer::open(&node)?, Arc::new(runs::Runs::default()));
    let host = host::Host::prepare(&node.home, &node.state())?;
    live_runs::reset(&node.home)?;
    let routes = enforcer.start(Some(runs.clone()));
    let runner = Arc::new(Runner { node: node.clone(), enforcer, host, runs: runs.clone() });
    let served = node
        .serve(
            routes.add_service(RunnerServer::new(service::Service(runner.clone()))),
            runs.end_all(),
        )
        .await;
    runner.host.cgroups.remove();
    served
}
