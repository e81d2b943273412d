//! Admits runs, and issues their tokens and the services' certificates. It also keeps what the doors
//! must not lose: approvals, secrets and pinned tools.

mod admission;
mod approvals;
mod certificates;
mod database;
mod decisions;
mod inspection;
mod pins;
mod sealing;
mod secrets;
mod service;
mod webhooks;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::{Node, certificate::Issuing, keys::SigningKey};
use redoubt_enforcer::Enforcer;
use redoubt_proto::{
    LARGE_MESSAGE_BYTES, approvals_server::ApprovalsServer, pins_server::PinsServer,
    release_server::ReleaseServer, secrets_server::SecretsServer,
};
use redoubt_store::Database;

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let (enforcer, database) = (Enforcer::open(&node)?, Database::of(&node)?);
    let key = SigningKey::load(&node.home.signing_key(node.service))?;
    let routes = enforcer.start(None);
    let (issuing, pool, sealing) =
        (Issuing::load(&node.home)?, database.pool(8), sealing::Sealing::new(&key)?);
    let release =
        Arc::new(admission::Release { node: node.clone(), enforcer, key, issuing, sealing, pool });
    webhooks::start(&release)?;
    tokio::spawn(release.clone().sweep_for_ever());
    let routes = (routes.add_service(ReleaseServer::from_arc(release.clone())))
        .add_service(
            ApprovalsServer::from_arc(release.clone())
                .max_decoding_message_size(LARGE_MESSAGE_BYTES),
        )
        .add_service(
            PinsServer::from_arc(release.clone()).max_decoding_message_size(LARGE_MESSAGE_BYTES),
        )
        .add_service(SecretsServer::from_arc(release));
    database.unless_pooled(&node, node.serve(routes, async {})).await
}
