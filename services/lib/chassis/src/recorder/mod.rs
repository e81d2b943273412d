//! How a service's records reach the ledger.
//!
//! `commit` is for a record that an effect waits on: it fails within a deadline. `keep` is for
//! what has already happened, such as a refusal, an outcome or a stop: it cannot fail, and is
//! held, and copied to disk, until the ledger has it.

mod refusals;
mod saving;
mod sending;
mod spool;

use std::{
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::Thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use parking_lot::Mutex;
use redoubt_model::{
    policy::rule,
    record::{Record, kind},
};
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::timeout,
};

use self::{refusals::Refusals, spool::Spool};
use crate::{
    journal::Journal,
    metrics::{Metrics, Timer},
    random_hex,
    replicas::Replicas,
};

const COMMIT_DEADLINE: Duration = Duration::from_secs(3);
const DENIAL_SETTLING: Duration = Duration::from_secs(1);
/// A refusal that is only counted waits for no ledger, so this is what paces a flood of them.
const COUNTED_PAUSE: Duration = Duration::from_millis(2);
const COUNT_INTERVAL: Duration = Duration::from_millis(500);
const CLOSING_LIMIT: Duration = Duration::from_secs(3);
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
    /// Locked before `spool`, where both are.
    refusals: Mutex<Refusals>,
    saver: OnceLock<Thread>,
    is_closing: AtomicBool,
    spooled: Notify,
    /// Someone waits for a kept record.
    awaited: Notify,
    progress: watch::Sender<Progress>,
    reachable: AtomicBool,
}

/// How many kept records the ledger has taken, and how many the disk has.
#[derive(Default)]
struct Progress {
    delivered: u64,
    saved: u64,
    is_closed: bool,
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
        let (journal, inherited) = Journal::open(&state.join("unrecorded.journal"))?;
        let (spool, damaged) = (Spool::new(inherited.entries), inherited.damaged.len());
        let saved = spool.pushed();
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
            progress: watch::Sender::new(Progress { saved, ..Progress::default() }),
            refusals: Mutex::default(),
            saver: OnceLock::new(),
            is_closing: AtomicBool::new(false),
            reachable: AtomicBool::new(true),
        }));
        let shared = Arc::downgrade(&recorder.0);
        let save = move || saving::save_for_ever(shared, journal, saved, damaged > 0);
        let saver = std::thread::Builder::new().name("recorder".into()).spawn(save)?;
        recorder.0.saver.get_or_init(|| saver.thread().clone());
        let own = recorder.clone();
        metrics.gauge("unrecorded_records", "Records kept until the ledger has them", move || {
            own.0.spool.lock().waiting().len() as i64
        });
        if damaged > 0 {
            recorder.keep(recorder.record(kind::GAP, "damaged journal").with("lost", damaged));
        }
        tokio::spawn(recorder.clone().count_for_ever());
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
        let ((reply, answer), start) = (oneshot::channel(), Instant::now());
        self.0.metrics.count(&record);
        if self.0.commits.try_send((record, reply)).is_err() {
            bail!("too many records are waiting for the ledger");
        }
        let late = |_| anyhow!("the ledger did not answer within {COMMIT_DEADLINE:?}");
        let answer = timeout(COMMIT_DEADLINE, answer).await;
        self.0.commit_time.since(start);
        answer.map_err(late)??.map_err(|cause| anyhow!(cause))
    }

    /// Asked before a crossing is committed, so that its outcome is sure of a place in the queue.
    pub fn has_room_for_outcome(&self, run: &str) -> bool {
        self.0.spool.lock().has_room_for_outcome(run, self.0.reachable.load(Relaxed))
    }

    pub fn keep(&self, record: Record) -> Kept {
        self.0.metrics.count(&record);
        self.push(record)
    }

    /// As `keep`, for a record that the ledger most likely has, and that was counted then.
    pub fn resend(&self, record: Record) -> Kept {
        self.push(record)
    }

    fn push(&self, record: Record) -> Kept {
        let place = self.0.spool.lock().push(record, || self.record(kind::GAP, "queue full"));
        self.0.spooled.notify_one();
        self.save();
        Kept(place)
    }

    fn save(&self) {
        self.0.saver.get().inspect(|saver| saver.unpark());
    }

    /// As `keep`, for what its sender can repeat at will.
    pub fn keep_refusal(&self, refusal: Record) -> Kept {
        self.keep_or_count(refusal, "").unwrap_or(Kept(0))
    }

    fn keep_or_count(&self, refusal: Record, mark: &str) -> Option<Kept> {
        self.0.metrics.count(&refusal);
        let mut refusals = self.0.refusals.lock();
        let has_room = self.0.spool.lock().has_room_for_refusal(spool::run_of(&refusal));
        // A shadow's refusals are its writes, which are what it is judged by.
        if has_room && refusal.rule.as_deref() == Some(rule::SHADOW) {
            return Some(self.push(refusal));
        }
        refusals.take(refusal, mark, has_room, Instant::now()).map(|whole| self.push(whole))
    }

    fn keep_counts(&self, counts: Vec<Record>) -> Option<Kept> {
        counts
            .into_iter()
            .fold(None, |_, count| Some(self.push(Record { id: self.new_id(), ..count })))
    }

    async fn count_for_ever(self) {
        loop {
            tokio::time::sleep(COUNT_INTERVAL).await;
            let has_room = |run: &str| self.0.spool.lock().has_room_for_refusal(run);
            let due = self.0.refusals.lock().due(Instant::now(), has_room);
            self.keep_counts(due);
        }
    }

    /// When a run has ended: records what has been counted of its refusals.
    pub async fn conclude(&self, run: &str) {
        let owed = self.0.refusals.lock().conclude(Some(run));
        if let Some(last) = self.keep_counts(owed) {
            self.settle(last, DENIAL_SETTLING).await;
        }
    }

    /// Gives a kept record a moment to reach the ledger, so that whoever is told of it can look it
    /// up at once. While the ledger is known to be away, the wait is only for the disk.
    pub async fn settle(&self, kept: Kept, limit: Duration) -> bool {
        self.0.awaited.notify_one();
        let mut progress = self.0.progress.subscribe();
        let settled = progress.wait_for(|it| {
            it.delivered >= kept.0 || it.saved >= kept.0 && !self.0.reachable.load(Relaxed)
        });
        timeout(limit, settled).await.is_ok_and(|it| it.is_ok_and(|it| it.delivered >= kept.0))
    }

    /// Keeps the refusal of `attempt`, and lets it settle. It gets a new id, since the attempt's own
    /// may belong to an `allow` that was committed too late.
    pub async fn refuse(&self, attempt: Record, rule: &str, reason: &str) {
        self.refuse_marked(attempt, rule, reason, "").await
    }

    /// The first refusal with each `mark` is recorded whole, however many others came before.
    pub async fn refuse_marked(&self, attempt: Record, rule: &str, reason: &str, mark: &str) {
        let denial = Record { id: self.new_id(), ..attempt }.denied(rule, reason);
        match self.keep_or_count(denial, mark) {
            Some(kept) => _ = self.settle(kept, DENIAL_SETTLING).await,
            None => tokio::time::sleep(COUNTED_PAUSE).await,
        }
    }

    /// Before the process exits: the ledger gets what it can take, and the disk the rest.
    pub(crate) async fn close(&self) {
        let owed = self.0.refusals.lock().conclude(None);
        self.keep_counts(owed);
        let last = Kept(self.0.spool.lock().pushed());
        self.settle(last, Duration::from_secs(1)).await;
        self.0.is_closing.store(true, Relaxed);
        self.save();
        let _ =
            timeout(CLOSING_LIMIT, self.0.progress.subscribe().wait_for(|it| it.is_closed)).await;
    }
}
