//! Keeps freeze orders and leases. It needs nothing but its own disk: no database, and no other
//! service, except the ledger for a thaw.

mod fan_out;
mod keeper;
mod service;
mod term;

use std::sync::Arc;

use anyhow::Result;
use redoubt_chassis::Node;
use redoubt_proto::{LARGE_MESSAGE_BYTES, freeze_server::FreezeServer};
use tonic::service::Routes;

pub async fn serve(node: Arc<Node>) -> Result<()> {
    let service = FreezeServer::new(service::Freeze(Arc::new(keeper::Keeper::open(node.clone())?)));
    node.set_ready(true).await;
    node.serve(Routes::new(service.max_decoding_message_size(LARGE_MESSAGE_BYTES)), async {}).await
}
