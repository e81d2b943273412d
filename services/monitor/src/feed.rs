//! The ledger's records in order, and a reader's place among them.

use std::{path::PathBuf, time::Duration};

use jiff::Timestamp;
use redoubt_chassis::{Node, files, replicas::Replicas};
use redoubt_model::{identity::Service, record::Record};
use redoubt_proto::{LARGE_MESSAGE_BYTES, Row, SinceRequest, ledger_client::LedgerClient};
use serde::Deserialize;
use tonic::Status;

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

/// Indexes that outlast a restart.
pub struct Bookmark<const N: usize> {
    path: PathBuf,
    pub saved: [u64; N],
}

impl<const N: usize> Bookmark<N> {
    /// One that is new, or lost, starts at the ledger's end. Waits for the ledger if need be.
    pub async fn open(path: PathBuf, feed: &Feed) -> Self {
        let text = files::read(&path).unwrap_or_default();
        if let Ok(saved) = Vec::from_iter(text.split_whitespace().flat_map(str::parse)).try_into() {
            return Self { path, saved };
        }
        let mut bookmark = Self { path, saved: [u64::MAX; N] };
        loop {
            if let Ok(page) = feed.page(None, &[]).await {
                bookmark.save([page.size; N]).await;
                return bookmark;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// If it cannot be saved, some records are only read again after a restart.
    pub async fn save(&mut self, places: [u64; N]) {
        if std::mem::replace(&mut self.saved, places) == places {
            return;
        }
        let (path, text) = (self.path.clone(), places.map(|it| it.to_string()).join(" "));
        if let Ok(Err(error)) =
            tokio::task::spawn_blocking(move || files::replace(&path, text)).await
        {
            tracing::error!("{error:#}");
        }
    }
}
