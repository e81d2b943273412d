//! Keeps freeze orders and leases. It needs nothing but its own disk: no database, and no other
//! service, except the ledger for an order that permits.

mod amend;
mod cosign;
mod fan_out;
mod keeper;
mod peers;
mod records;
mod resend;
mod roster;
mod service;
mod stop;
mod term;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::Node;
use redoubt_proto::{LARGE_MESSAGE_BYTES, freeze_server::FreezeServer};
use tonic::service::Routes;

/// In the state folder of a replica that must merge its peers' journals before it grants a lease.
pub const UNMERGED_FILE: &str = "unmerged";

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let keeper = keeper::Keeper::open(node.clone())?;
    tokio::spawn(keeper.clone().record_all_again());
    tokio::spawn(keeper.clone().follow_peers());
    tokio::spawn(keeper.clone().archive_for_ever());
    let service = FreezeServer::new(service::Freeze(keeper));
    node.serve(Routes::new(service.max_decoding_message_size(LARGE_MESSAGE_BYTES)), async {}).await
}
