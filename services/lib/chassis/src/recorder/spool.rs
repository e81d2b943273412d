//! The bounded queue of records that the ledger does not have yet, and its copy on disk.

use std::{collections::VecDeque, fs::File, io, path::Path};

use anyhow::Result;
use redoubt_model::record::Record;

use crate::journal::Journal;

/// Past half of this, records are kept without their content. Past all of it, they are counted.
const MAX_BYTES: usize = 64 << 20;
/// Delivered records stay in the file up to about this size. Resending them does no harm.
const SLACK_BYTES: u64 = 1 << 20;

pub(super) struct Spool {
    journal: Journal<Record>,
    /// Each with its size.
    waiting: VecDeque<(Record, usize)>,
    bytes: usize,
    limit: usize,
    pushed: u64,
    lost: u64,
}

impl Spool {
    /// Also gives the number of damaged lines.
    pub fn open(path: &Path) -> Result<(Self, usize)> {
        let (journal, contents) = Journal::open(path)?;
        let mut spool = Self {
            journal,
            waiting: VecDeque::new(),
            bytes: 0,
            limit: MAX_BYTES,
            pushed: 0,
            lost: 0,
        };
        contents.entries.into_iter().for_each(|record| spool.enqueue(record, None));
        if !contents.damaged.is_empty() {
            spool.compact();
        }
        Ok((spool, contents.damaged.len()))
    }

    fn enqueue(&mut self, record: Record, size: Option<usize>) {
        let size = size.unwrap_or_else(|| serde_json::to_vec(&record).map_or(0, |json| json.len()));
        self.waiting.push_back((record, size));
        self.bytes += size;
        self.pushed += 1;
    }

    /// The number of records pushed so far. The first loss puts `gap` in the queue, so that the
    /// ledger shows it even if the count is lost in a crash.
    pub fn push(&mut self, mut record: Record, gap: impl FnOnce() -> Record) -> u64 {
        if self.bytes >= self.limit {
            self.lost += 1;
            if self.lost > 1 {
                return self.pushed;
            }
            tracing::error!("the queue for the ledger is full; further records are only counted");
            record = gap();
        } else if self.bytes >= self.limit / 2
            && let Some(content) = record.content.take()
        {
            record = record.with("content_dropped_bytes", content.len());
        }
        let written = self.journal.write(&record);
        let size =
            written.inspect_err(|error| tracing::error!("a record waits in memory only: {error}"));
        self.enqueue(record, size.ok());
        self.pushed
    }

    pub fn pushed(&self) -> u64 {
        self.pushed
    }

    pub fn waiting(&self) -> impl ExactSizeIterator<Item = &Record> {
        self.waiting.iter().map(|(record, _)| record)
    }

    /// Forgets the first `count`. Once there is room again, gives the number that were lost.
    pub fn delivered(&mut self, count: usize) -> u64 {
        self.bytes -= self.waiting.drain(..count).map(|(_, size)| size).sum::<usize>();
        if self.journal.bytes() > SLACK_BYTES + 4 * self.bytes as u64 {
            self.compact();
        }
        if self.bytes < self.limit / 2 { std::mem::take(&mut self.lost) } else { 0 }
    }

    pub fn compact(&mut self) {
        if let Err(error) = self.journal.rewrite(self.waiting.iter().map(|(record, _)| record)) {
            tracing::error!("{error:#}");
        }
    }

    pub fn handle(&self) -> io::Result<File> {
        self.journal.handle()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_sheds_content_then_counts_and_says_so() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("spool");
        let record = |kind| Record::new("id".into(), jiff::Timestamp::UNIX_EPOCH, kind, "target");
        let mut spool = Spool { limit: 4000, ..Spool::open(&path).unwrap().0 };
        for _ in 0..100 {
            spool.push(record("tool").with_content(&"argument".into()), || record("gap"));
        }
        let kept: Vec<Record> = Spool::open(&path).unwrap().0.waiting().cloned().collect();
        let [first, .., bare, gap] = &kept[..] else { panic!("too few were kept") };
        assert!(first.content.is_some() && bare.content.is_none() && gap.kind == "gap");
        assert_eq!(spool.delivered(kept.len()) as usize, 100 - (kept.len() - 1));
    }
}
