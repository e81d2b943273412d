//! The bounded queue of records that the ledger does not have yet.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use redoubt_model::record::{Decision, Record};

/// Past half of this, records are kept without their content. Past all of it, no crossing starts, and
/// whatever is not an outcome is only counted.
const MAX_BYTES: usize = 64 << 20;
/// Past its share of a quarter, a run's records are kept without their content.
const SHARES: usize = 4;
/// Refusals take a quarter at most, and one run's a sixteenth of that.
const REFUSAL_SHARES: [usize; 2] = [4, 64];
/// How many of a run's outcomes may wait for a ledger that is away, before it is refused unasked.
const MAX_OUTCOMES: usize = 1024;

pub(super) struct Spool {
    /// Each with its size.
    waiting: VecDeque<(Arc<Record>, usize)>,
    all: Taken,
    /// The records of no run are under the empty name.
    by_run: HashMap<String, Taken>,
    limit: usize,
    pushed: u64,
    lost: u64,
}

#[derive(Clone, Copy, Default)]
struct Taken {
    bytes: usize,
    refused_bytes: usize,
    outcomes: usize,
}

impl Taken {
    fn change(&mut self, record: &Record, size: usize, by: fn(usize, usize) -> usize) {
        let refused = if record.decision == Some(Decision::Deny) { size } else { 0 };
        self.bytes = by(self.bytes, size);
        self.refused_bytes = by(self.refused_bytes, refused);
        self.outcomes = by(self.outcomes, record.of.is_some().into());
    }
}

pub(super) fn run_of(record: &Record) -> &str {
    record.run.as_deref().unwrap_or_default()
}

/// About what it takes in memory.
fn size(record: &Record) -> usize {
    let detail = record.detail.iter().map(|(key, it)| key.len() + redoubt_model::json::length(it));
    512 + record.target.len()
        + record.content.as_ref().map_or(0, String::len)
        + detail.sum::<usize>()
}

impl Spool {
    pub fn new(inherited: Vec<Record>) -> Self {
        let (waiting, all, by_run) = Default::default();
        let mut spool = Self { waiting, all, by_run, limit: MAX_BYTES, pushed: 0, lost: 0 };
        inherited.into_iter().for_each(|record| spool.enqueue(record));
        spool
    }

    fn enqueue(&mut self, record: Record) {
        let size = size(&record);
        for taken in [&mut self.all, self.by_run.entry(run_of(&record).into()).or_default()] {
            taken.change(&record, size, usize::saturating_add);
        }
        self.waiting.push_back((Arc::new(record), size));
        self.pushed += 1;
    }

    fn taken_by(&self, run: &str) -> Taken {
        self.by_run.get(run).copied().unwrap_or_default()
    }

    /// The number of records pushed so far. The first loss puts `gap` in the queue, so that the
    /// ledger shows it even if the count is lost in a crash. An outcome is never lost: its crossing
    /// began only when there was room.
    pub fn push(&mut self, mut record: Record, gap: impl FnOnce() -> Record) -> u64 {
        let is_tight = self.all.bytes >= self.limit / 2
            || self.taken_by(run_of(&record)).bytes >= self.limit / SHARES;
        if self.all.bytes >= self.limit && record.of.is_none() {
            self.lost += 1;
            if self.lost > 1 {
                return self.pushed;
            }
            tracing::error!("the queue for the ledger is full; further records are only counted");
            record = gap();
        } else if let Some(content) = record.content.take_if(|_| is_tight) {
            record = record.with("content_dropped_bytes", content.len());
        }
        self.enqueue(record);
        self.pushed
    }

    pub fn has_room_for_refusal(&self, run: &str) -> bool {
        let [of_all, of_one] = REFUSAL_SHARES.map(|shares| self.limit / shares);
        self.all.bytes < self.limit
            && self.all.refused_bytes < of_all
            && self.taken_by(run).refused_bytes < of_one
    }

    pub fn has_room_for_outcome(&self, run: &str, is_ledger_there: bool) -> bool {
        self.all.bytes < self.limit
            && (is_ledger_there || self.taken_by(run).outcomes < MAX_OUTCOMES)
    }

    pub fn pushed(&self) -> u64 {
        self.pushed
    }

    pub fn bytes(&self) -> usize {
        self.all.bytes
    }

    pub fn waiting(&self) -> impl ExactSizeIterator<Item = &Arc<Record>> {
        self.waiting.iter().map(|(record, _)| record)
    }

    /// Those that still wait, of the ones that came after the first `pushed`.
    pub fn after(&self, pushed: u64) -> Vec<Arc<Record>> {
        let first = self.waiting.len().saturating_sub((self.pushed - pushed) as usize);
        self.waiting.range(first..).map(|(record, _)| record.clone()).collect()
    }

    /// Forgets the first `count`. Once there is room again, gives the number that were lost.
    pub fn delivered(&mut self, count: usize) -> u64 {
        for (record, size) in self.waiting.drain(..count) {
            self.all.change(&record, size, usize::saturating_sub);
            if let Some(taken) = self.by_run.get_mut(run_of(&record)) {
                taken.change(&record, size, usize::saturating_sub);
                if taken.bytes == 0 {
                    self.by_run.remove(run_of(&record));
                }
            }
        }
        if self.all.bytes < self.limit / 2 { std::mem::take(&mut self.lost) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: &str, run: &str) -> Record {
        let record = Record::new("id".into(), jiff::Timestamp::UNIX_EPOCH, kind, "target");
        Record { run: Some(run.into()), ..record }
    }

    #[test]
    fn a_full_queue_sheds_content_then_counts_and_says_so() {
        let mut spool = Spool { limit: 8000, ..Spool::new(Vec::new()) };
        for _ in 0..100 {
            spool.push(record("tool", "a").with_content(&"argument".into()), || record("gap", ""));
        }
        let kept = Vec::from_iter(spool.waiting().cloned());
        let [first, .., bare, gap] = &kept[..] else { panic!("too few were kept") };
        assert!(first.content.is_some() && bare.content.is_none() && gap.kind == "gap");
        assert_eq!(spool.delivered(kept.len()) as usize, 100 - (kept.len() - 1));
    }

    #[test]
    fn c3_a_full_queue_starts_no_crossing_and_still_takes_the_outcome_of_one_that_is_open() {
        let mut spool = Spool { limit: 8000, ..Spool::new(Vec::new()) };
        while spool.has_room_for_outcome("b", true) {
            spool.push(record("tool", "a"), || record("gap", ""));
        }
        let before = spool.pushed();
        let outcome = record("tool", "b").outcome(jiff::Timestamp::UNIX_EPOCH, "completed");
        spool.push(outcome.clone(), || record("gap", ""));
        assert_eq!(spool.after(before), [Arc::new(outcome)]);
    }
}
