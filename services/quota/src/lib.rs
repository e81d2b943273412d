//! Reserves and settles budgets. It hears only from the doors and the runners, never from a workload.

mod clerk;
mod service;
mod tables;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::Node;
use redoubt_enforcer::Enforcer;
use redoubt_proto::quota_server::QuotaServer;
use redoubt_store::Database;

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let database = Arc::new(Database::of(&node)?);
    let quota = service::Quota {
        clerk: clerk::start(node.clone(), database.clone()),
        pool: database.pool(2),
    };
    let routes = Enforcer::open(&node)?.follow().add_service(QuotaServer::new(quota));
    node.serve(routes, async {}).await
}
