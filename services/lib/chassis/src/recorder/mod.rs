//! How a service's records reach the ledger.
//!
//! `commit` is for a record that an effect waits on: it fails within a deadline. `keep` is for
//! what has already happened, such as a refusal, an outcome or a stop: it cannot fail, and is
//! held on disk until the ledger has it.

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
use redoubt_model::record::{NOT_STARTED, Record, kind};
use redoubt_proto::{AppendRequest, RecoverRequest, appended, ledger_client::LedgerClient};
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::{sleep, timeout},
};
use tonic::Status;

use self::spool::Spool;
use crate::{
    metrics::{Metrics, Timer},
    random_hex,
    replicas::Replicas,
};

const COMMIT_DEADLINE: Duration = Duration::from_secs(3);
const RECOVER_DEADLINE: Duration = Duration::from_secs(300);
const DENIAL_SETTLING: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const MAX_WAITING_COMMITS: usize = 4096;
const BATCH_RECORDS: usize = 256;
const BATCH_BYTES: usize = 4 << 20;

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
            delivered: watch::Sender::new(0),
            reachable: AtomicBool::new(true),
        }));
        let own = recorder.clone();
        metrics.gauge("unrecorded_records", "Records kept until the ledger has them", move || {
            own.0.spool.lock().waiting().count() as i64
        });
        if damaged > 0 {
            recorder.keep(recorder.record(kind::GAP, "damaged journal").with("lost", damaged));
        }
        tokio::spawn(recorder.clone().send_commits(waiting));
        tokio::spawn(recorder.clone().send_kept());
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

    async fn append(&self, records: Vec<Record>) -> Result<Vec<Result<u64, String>>, Status> {
        let count = records.len();
        let request = AppendRequest { records: records.into_iter().map(Into::into).collect() };
        let append = |channel| {
            let request = request.clone();
            async { LedgerClient::new(channel).append(request).await }
        };
        let answer = self.0.ledger.call(COMMIT_DEADLINE, append).await;
        if self.0.reachable.swap(answer.is_ok(), Relaxed) != answer.is_ok() {
            match &answer {
                Ok(_) => tracing::info!("the ledger takes records again"),
                Err(status) => tracing::warn!("the ledger takes no records: {}", status.message()),
            }
            self.0.delivered.send_modify(|_| {});
        }
        let mut results = answer?.results.into_iter();
        let next = |_| match results.next().and_then(|appended| appended.result) {
            Some(appended::Result::Index(index)) => Ok(Ok(index)),
            Some(appended::Result::Rejected(reason)) => Ok(Err(reason)),
            None => Err(Status::internal("the ledger's answer is short")),
        };
        (0..count).map(next).collect()
    }

    /// Sends what has queued as soon as the last answer is in.
    async fn send_commits(self, mut waiting: mpsc::Receiver<Waiting>) {
        while let Some(first) = waiting.recv().await {
            let queued =
                std::iter::once(first).chain(std::iter::from_fn(|| waiting.try_recv().ok()));
            let wanted = queued.filter(|(_, reply)| !reply.is_closed());
            let (records, replies): (Vec<_>, Vec<_>) =
                batch(wanted, |(record, _)| record).into_iter().unzip();
            if records.is_empty() {
                continue;
            }
            let results = self.append(records).await;
            let results =
                results.unwrap_or_else(|status| vec![Err(status.message().into()); replies.len()]);
            for (reply, result) in replies.into_iter().zip(results) {
                let _ = reply.send(result);
            }
        }
    }

    async fn send_kept(self) {
        loop {
            let records = batch(self.0.spool.lock().waiting().cloned(), |record| record);
            if records.is_empty() {
                self.0.spooled.notified().await;
                continue;
            }
            // Such an outcome is offered in case its opening was stored late, and usually was not.
            let spare =
                |record: &Record| record.detail.get("result").is_some_and(|it| it == NOT_STARTED);
            let spare: Vec<bool> = records.iter().map(spare).collect();
            let Ok(results) = self.append(records).await else {
                let file = self.0.spool.lock().handle();
                let _ = tokio::task::spawn_blocking(|| file?.sync_data()).await;
                sleep(RETRY_PAUSE).await;
                continue;
            };
            for (result, spare) in results.iter().zip(spare) {
                if let (Err(reason), false) = (result, spare) {
                    tracing::error!("the ledger did not store a record: {reason}");
                    self.keep(self.record(kind::GAP, reason).with("lost", 1));
                }
            }
            let lost = self.0.spool.lock().delivered(results.len());
            self.0.delivered.send_modify(|count| *count += results.len() as u64);
            if lost > 0 {
                self.keep(self.record(kind::GAP, "queue full").with("lost", lost));
            }
        }
    }

    /// Once the outcomes that survived the last exit are in, the rest are known to be lost.
    async fn recover(self, instance_prefix: String) {
        let inherited = self.0.spool.lock().pushed();
        let _ = self.0.delivered.subscribe().wait_for(|count| *count >= inherited).await;
        let request = RecoverRequest { instance_prefix, current_prefix: self.0.prefix.clone() };
        let recover = |channel| {
            let request = request.clone();
            async { LedgerClient::new(channel).recover(request).await }
        };
        while self.0.ledger.call(RECOVER_DEADLINE, recover).await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
    }
}

/// As many items as make one request. It takes none that it does not return.
fn batch<T>(items: impl Iterator<Item = T>, record: impl Fn(&T) -> &Record) -> Vec<T> {
    let (mut taken, mut bytes) = (Vec::new(), 0);
    for item in items {
        bytes += record(&item).content.as_ref().map_or(0, String::len);
        taken.push(item);
        if taken.len() == BATCH_RECORDS || bytes >= BATCH_BYTES {
            break;
        }
    }
    taken
}
