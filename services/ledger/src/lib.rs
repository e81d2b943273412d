//! The ledger: an RFC 6962 Merkle tree in Postgres, and the means to check it with no server.

pub mod bundle;
mod erasure;
pub mod excerpt;
mod extension;
mod history;
pub mod leaf;
mod proofs;
mod pruning;
mod reader;
mod resent;
mod service;
pub mod tree;
pub mod verify;
mod witnesses;
mod writer;

use std::sync::Arc;

use anyhow::Result;
pub use redoubt_chassis::checkpoint;
use redoubt_chassis::{Node, keys::SigningKey};
use redoubt_enforcer::Enforcer;
use redoubt_proto::{LARGE_MESSAGE_BYTES, ledger_server::LedgerServer};
use redoubt_store::Database;

/// The health check that fails while the database contradicts a checkpoint.
pub const HISTORY_CHECK: &str = "history";
/// The one that fails while Postgres takes no records for any other reason.
pub const POSTGRES_CHECK: &str = "postgres";
/// In the ledger's state folder: its last checkpoint, and a mark that `restore` leaves where there is
/// none, since nothing then shows whether records came after the backup.
pub const CHECKPOINT_FILE: &str = "checkpoint";
pub const RESTORED_FILE: &str = "restored";

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let key = Arc::new(SigningKey::load(&node.home.signing_key(node.service))?);
    let database = Arc::new(Database::of(&node)?);
    let kept = Arc::new(history::KeptCheckpoint::open(&node)?);
    let ledger = Arc::new(service::Ledger {
        witnesses: witnesses::Witnesses::default(),
        writer: writer::start(node.clone(), database.clone(), key.clone(), kept.clone()),
        reader: reader::Reader::new(database.pool(8), kept.clone()),
        node: node.clone(),
        kept: kept.clone(),
        key: key.clone(),
    });
    redoubt_store::share_requests(&node, ledger.reader.pool.clone());
    witnesses::start(&ledger)?;
    tokio::spawn(ledger.clone().retain_for_ever());
    tokio::spawn(kept.clone().save_for_ever());
    let ledger = LedgerServer::from_arc(ledger).max_decoding_message_size(LARGE_MESSAGE_BYTES);
    let enforcer = Enforcer::open(&node)?;
    let routes = enforcer.follow().add_service(ledger);
    tokio::spawn(pruning::prune_for_ever(node.clone(), key, enforcer));
    node.serve(routes, async {}).await.and(kept.save())
}
