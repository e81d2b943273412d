//! Admits runs, and issues their tokens and the services' certificates.

mod admission;
mod certificates;
mod service;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::{Node, certificate::Issuing, keys::SigningKey};
use redoubt_enforcer::Enforcer;
use redoubt_proto::release_server::ReleaseServer;
use redoubt_store::Database;

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let (enforcer, database) = (Enforcer::open(&node)?, Database::of(&node)?);
    let key = SigningKey::load(&node.home.signing_key(node.service))?;
    let routes = enforcer.start(None);
    let (issuing, pool) = (Issuing::load(&node.home)?, database.pool(4));
    let release = admission::Release { node: node.clone(), enforcer, key, issuing, pool };
    let routes = routes.add_service(ReleaseServer::new(release));
    database.unless_pooled(&node, node.serve(routes, async {})).await
}
