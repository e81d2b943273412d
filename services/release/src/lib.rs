//! Admits runs and issues their tokens.

mod admission;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::{Node, keys::SigningKey};
use redoubt_enforcer::Enforcer;
use redoubt_proto::release_server::ReleaseServer;
use redoubt_store::Database;

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let (enforcer, database) = (Enforcer::open(&node)?, Database::of(&node)?);
    let key = SigningKey::load(&node.home.signing_key(node.service))?;
    let routes = enforcer.start(None);
    let release = admission::Release { node: node.clone(), enforcer, key, pool: database.pool(4) };
    node.serve(routes.add_service(ReleaseServer::new(release)), async {}).await
}
