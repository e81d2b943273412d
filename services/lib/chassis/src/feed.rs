//! The ledger's records in order, for the services that go by them.

use std::time::Duration;

use jiff::Timestamp;
use redoubt_model::{identity::Service, record::Record};
use redoubt_proto::{LARGE_MESSAGE_BYTES, Row, SinceRequest, ledger_client::LedgerClient};
use serde::Deserialize;
use tonic::Status;

use crate::{Node, replicas::Replicas};

const CALL_LIMIT: Duration = Duration::from_secs(6);
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
pub struct Entry {
    pub index: u64,
    pub recorded: Timestamp,
    #[serde(flatten)]
    pub record: Record,
}

pub struct Page {
    pub entries: Vec<Entry>,
    /// Where to go on from. After a restore, this can be before where it started.
    pub next: u64,
    pub size: u64,
}

pub struct Feed(Replicas);

fn read(row: Row) -> Option<Entry> {
    let read = serde_json::from_slice::<Entry>(&row.leaf);
    let mut entry = read
        .inspect_err(|error| tracing::error!("record {} cannot be read: {error}", row.index))
        .ok()?;
    entry.record.content = row.content.map(|it| String::from_utf8_lossy(&it.body).into_owned());
    Some(entry)
}

impl Feed {
    pub fn new(node: &Node) -> Self {
        Self(node.replicas(Service::Ledger))
    }

    /// With no `from` it is empty, and ends where the ledger does.
    pub async fn page(&self, from: Option<u64>, kinds: &[&str]) -> Result<Page, Status> {
        let request = SinceRequest { from, kinds: kinds.iter().map(|it| (*it).into()).collect() };
        let since = |channel, request| async {
            LedgerClient::new(channel)
                .max_decoding_message_size(LARGE_MESSAGE_BYTES)
                .since(request)
                .await
        };
        let page = self.0.send(CALL_LIMIT, &request, since).await?;
        Ok(Page {
            entries: page.rows.into_iter().filter_map(read).collect(),
            next: page.next,
            size: page.size,
        })
    }
}
