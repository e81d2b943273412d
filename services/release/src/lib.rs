//! Admits runs, issues their tokens and the services' certificates, and rolls releases out. It also
//! keeps what the doors must not lose: approvals, secrets and pinned tools.

mod admission;
mod approvals;
mod certificates;
mod database;
mod decisions;
mod enforcing;
mod inspection;
mod pins;
mod releases;
mod resealing;
mod router;
mod runs;
mod sealing;
mod seals;
mod secrets;
mod service;
mod webhooks;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::{Node, certificate::Issuing, feed::Feed, keys::SigningKey};
use redoubt_enforcer::Enforcer;
use redoubt_proto::{
    LARGE_MESSAGE_BYTES, approvals_server::ApprovalsServer, pins_server::PinsServer,
    release_server::ReleaseServer, releases_server::ReleasesServer, secrets_server::SecretsServer,
};
use redoubt_store::Database;

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let (enforcer, database) = (Enforcer::open(&node)?, Database::of(&node)?);
    let key = SigningKey::load(&node.home.signing_key(node.service))?;
    let (issuing, pool, sealing) =
        (Issuing::load(&node.home)?, database.pool(8), sealing::Sealing::new(&key)?);
    let release = Arc::new(admission::Release {
        node: node.clone(),
        enforcer,
        seals: Arc::new(seals::Seals::open(&node, &key)?),
        adoption: Default::default(),
        key,
        issuing,
        sealing,
        pool,
        feed: Feed::new(&node),
        reports: Default::default(),
        known: Default::default(),
    });
    redoubt_store::share_requests(&node, release.pool.clone());
    // First, so that the roster has its port from the start.
    router::start(&release).await?;
    let routes = release.enforcer.start(Some(release.clone()));
    webhooks::start(&release)?;
    tokio::spawn(release.clone().sweep_for_ever());
    tokio::spawn(release.clone().prune_for_ever());
    tokio::spawn(release.clone().control_for_ever());
    let routes = (routes.add_service(
        ReleaseServer::from_arc(release.clone()).max_decoding_message_size(LARGE_MESSAGE_BYTES),
    ))
    .add_service(
        ApprovalsServer::from_arc(release.clone()).max_decoding_message_size(LARGE_MESSAGE_BYTES),
    )
    .add_service(
        PinsServer::from_arc(release.clone()).max_decoding_message_size(LARGE_MESSAGE_BYTES),
    )
    .add_service(
        ReleasesServer::from_arc(release.clone()).max_decoding_message_size(LARGE_MESSAGE_BYTES),
    )
    .add_service(SecretsServer::from_arc(release).max_decoding_message_size(LARGE_MESSAGE_BYTES));
    node.serve(routes, async {}).await
}
