//! How a service's records reach the ledger.
//!
//! `commit` is for a record that an effect waits on: it fails within a deadline. `keep` is for
//! what has already happened, such as a refusal, an outcome or a stop: it cannot fail, and is
//! held on disk until the ledger has it.

mod sending;
mod spool;

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use parking_lot::Mutex;
use redoubt_model::record::{Record, kind};
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::timeout,
};

use self::spool::Spool;
use crate::{
    metrics::{Metrics, Timer},
    random_hex,
    replicas::Replicas,
};

const COMMIT_DEADLINE: Duration = Duration::from_secs(3);
const DENIAL_SETTLING: Duration = Duration::from_secs(1);
const MAX_WAITING_COMMITS: usize = 4096;

type Waiting = (Record, oneshot::Sender<Result<u64, String>>);

#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    ledger: Replicas,
    metrics: Arc<Metrics>,
    commit_time: Timer,
    /// How the ids of this process's records start.
    prefix: String,
    next_id: AtomicU64,
    commits: mpsc::Sender<Waiting>,
    spool: Mutex<Spool>,
    spooled: Notify,
    /// Someone waits for a kept record.
    awaited: Notify,
    /// How many kept records the ledger has taken.
    delivered: watch::Sender<u64>,
    reachable: AtomicBool,
}

/// A kept record's place in the queue.
#[derive(Clone, Copy)]
pub struct Kept(u64);

impl Recorder {
    pub(crate) fn start(
        state: &Path,
        instance: &str,
        ledger: Replicas,
        metrics: &Arc<Metrics>,
    ) -> Result<Self> {
        let (commits, waiting) = mpsc::channel(MAX_WAITING_COMMITS);
        let (spool, damaged) = Spool::open(&state.join("unrecorded.journal"))?;
        let recorder = Self(Arc::new(Shared {
            ledger,
            metrics: metrics.clone(),
            commit_time: metrics
                .timer("commit_seconds", "How long effects waited for their records"),
            prefix: format!("{instance}-{}-", random_hex(4)),
            next_id: AtomicU64::new(0),
            commits,
            spool: Mutex::new(spool),
            spooled: Notify::new(),
            awaited: Notify::new(),
            delivered: watch::Sender::new(0),
            reachable: AtomicBool::new(true),
        }));
        let own = recorder.clone();
        metrics.gauge("unrecorded_records", "Records kept until the ledger has them", move || {
            own.0.spool.lock().waiting().len() as i64
        });
        if damaged > 0 {
            recorder.keep(recorder.record(kind::GAP, "damaged journal").with("lost", damaged));
        }
        tokio::spawn(recorder.clone().send_for_ever(waiting));
        tokio::spawn(recorder.clone().recover(format!("{instance}-")));
        Ok(recorder)
    }

    fn new_id(&self) -> String {
        format!("{}{}", self.0.prefix, self.0.next_id.fetch_add(1, Relaxed))
    }

    /// A record of something happening now.
    pub fn record(&self, kind: &str, target: &str) -> Record {
        Record::new(self.new_id(), Timestamp::now(), kind, target)
    }

    /// The record's index, once it is committed. After an error it may yet be stored.
    pub async fn commit(&self, record: Record) -> Result<u64> {
        let ((reply, answer), start) = (oneshot::channel(), std::time::Instant::now());
        self.0.metrics.count(&record);
        if self.0.commits.try_send((record, reply)).is_err() {
            bail!("too many records are waiting for the ledger");
        }
        let late = |_| anyhow!("the ledger did not answer within {COMMIT_DEADLINE:?}");
        let answer = timeout(COMMIT_DEADLINE, answer).await;
        self.0.commit_time.since(start);
        answer.map_err(late)??.map_err(|cause| anyhow!(cause))
    }

    pub fn keep(&self, record: Record) -> Kept {
        self.0.metrics.count(&record);
        let place = self.0.spool.lock().push(record, || self.record(kind::GAP, "queue full"));
        self.0.spooled.notify_one();
        Kept(place)
    }

    /// Gives a kept record a moment to reach the ledger, so that whoever is told of it can look it
    /// up at once. There is no wait while the ledger is known to be away.
    pub async fn settle(&self, kept: Kept, limit: Duration) -> bool {
        self.0.awaited.notify_one();
        let mut delivered = self.0.delivered.subscribe();
        let settled =
            delivered.wait_for(|count| *count >= kept.0 || !self.0.reachable.load(Relaxed));
        timeout(limit, settled).await.is_ok_and(|count| count.is_ok_and(|count| *count >= kept.0))
    }

    /// Keeps the refusal of `attempt`, and lets it settle. It gets a new id, since the attempt's own
    /// may belong to an `allow` that was committed too late.
    pub async fn refuse(&self, attempt: Record, rule: &str, reason: &str) {
        let denial = Record { id: self.new_id(), ..attempt }.denied(rule, reason);
        self.settle(self.keep(denial), DENIAL_SETTLING).await;
    }

    /// Before the process exits: the ledger gets what it can take, and the disk the rest.
    pub(crate) async fn close(&self) {
        let last = Kept(self.0.spool.lock().pushed());
        self.settle(last, Duration::from_secs(1)).await;
        self.0.spool.lock().compact();
    }
}
