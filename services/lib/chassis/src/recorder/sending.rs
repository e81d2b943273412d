//! One request to the ledger at a time, with whatever has queued meanwhile.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use redoubt_model::record::{NOT_STARTED, Record, kind};
use redoubt_proto::{AppendRequest, RecoverRequest, appended, ledger_client::LedgerClient};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};
use tonic::Status;

use super::{COMMIT_DEADLINE, Recorder, Waiting};

/// Each a second later than the last, so over about half an hour.
const RECOVERIES: u64 = 60;
const RECOVER_DEADLINE: Duration = Duration::from_secs(300);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A kept record that nobody waits for gives a commit this long to take it along. Otherwise an agent's
/// next call would queue behind its last one's outcome.
const LINGER: Duration = Duration::from_millis(2);
/// Of commits, and as many again of kept records, so that neither can crowd the other out.
const BATCH_RECORDS: usize = 256;
const BATCH_BYTES: usize = 4 << 20;

impl Recorder {
    async fn append(&self, records: Vec<Record>) -> Result<Vec<Result<u64, String>>, Status> {
        let count = records.len();
        let request = AppendRequest { records: records.into_iter().map(Into::into).collect() };
        let append = |channel, request| async { LedgerClient::new(channel).append(request).await };
        let answer = self.0.ledger.send(COMMIT_DEADLINE, &request, append).await;
        if self.0.reachable.swap(answer.is_ok(), Relaxed) != answer.is_ok() {
            match &answer {
                Ok(_) => tracing::info!("the ledger takes records again"),
                Err(status) => tracing::warn!("the ledger takes no records: {}", status.message()),
            }
            self.0.progress.send_modify(|_| {});
            // It syncs what waits, once the ledger is away.
            self.save();
        }
        let mut results = answer?.results.into_iter();
        let next = |_| match results.next().and_then(|appended| appended.result) {
            Some(appended::Result::Index(index)) => Ok(Ok(index)),
            Some(appended::Result::Rejected(reason)) => Ok(Err(reason)),
            None => Err(Status::internal("the ledger's answer is short")),
        };
        (0..count).map(next).collect()
    }

    pub(super) async fn send_for_ever(self, mut waiting: mpsc::Receiver<Waiting>) {
        // After a failure, kept records stay behind for as long as this has a task.
        let mut resting = JoinSet::new();
        loop {
            let first = tokio::select! {
                biased;
                Some(_) = resting.join_next() => None,
                Some(first) = waiting.recv() => Some(first),
                () = self.kept_are_due(), if resting.is_empty() => None,
            };
            let queued = first.into_iter().chain(std::iter::from_fn(|| waiting.try_recv().ok()));
            let wanted = queued.filter(|(_, reply)| !reply.is_closed());
            let (commits, replies): (Vec<_>, Vec<_>) =
                batch(wanted, |(record, _)| record).into_iter().unzip();
            let mut records = batch(
                self.0
                    .spool
                    .lock()
                    .waiting()
                    .take_while(|_| resting.is_empty())
                    .map(|it| Record::clone(it)),
                |record| record,
            );
            // Such an outcome is offered in case its opening was stored late, and usually was not.
            let is_spare =
                |record: &Record| record.detail.get("result").is_some_and(|it| it == NOT_STARTED);
            let spare: Vec<bool> = records.iter().map(is_spare).collect();
            records.extend(commits);
            if records.is_empty() {
                continue;
            }
            let results = match self.append(records).await {
                Ok(mut results) => {
                    self.forget_delivered(results.drain(..spare.len()).zip(spare));
                    results
                }
                Err(status) => {
                    if !spare.is_empty() {
                        resting.spawn(sleep(RETRY_PAUSE));
                    }
                    vec![Err(status.message().into()); replies.len()]
                }
            };
            for (reply, result) in replies.into_iter().zip(results) {
                let _ = reply.send(result);
            }
        }
    }

    async fn kept_are_due(&self) {
        while self.0.spool.lock().waiting().len() == 0 {
            self.0.spooled.notified().await;
        }
        if self.0.spool.lock().waiting().len() < BATCH_RECORDS {
            let _ = timeout(LINGER, self.0.awaited.notified()).await;
        }
    }

    /// Takes the ledger's answer to each of the oldest kept records, with whether it could be spared.
    fn forget_delivered(
        &self,
        answers: impl ExactSizeIterator<Item = (Result<u64, String>, bool)>,
    ) {
        let count = answers.len();
        for answer in answers {
            if let (Err(reason), false) = answer {
                tracing::error!("the ledger did not store a record: {reason}");
                self.keep(self.record(kind::GAP, &reason).with("lost", 1));
            }
        }
        let lost = self.0.spool.lock().delivered(count);
        self.0.progress.send_modify(|progress| progress.delivered += count as u64);
        if lost > 0 {
            self.keep(self.record(kind::GAP, "queue full").with("lost", lost));
        }
    }

    /// Once the outcomes that survived the last exit are in, the rest are known to be lost.
    pub(super) async fn recover(self, instance_prefix: String) {
        let inherited = self.0.spool.lock().pushed();
        let _ = self.0.progress.subscribe().wait_for(|it| it.delivered >= inherited).await;
        let mut request =
            RecoverRequest { instance_prefix, current_prefix: self.0.prefix.clone(), first: 0 };
        let recover =
            |channel, request| async { LedgerClient::new(channel).recover(request).await };
        // A replica of the ledger that was held up may yet store what the last life sent it.
        let mut looks = 0;
        while looks < RECOVERIES {
            let Ok(answer) = self.0.ledger.send(RECOVER_DEADLINE, &request, recover).await else {
                sleep(RETRY_PAUSE).await;
                continue;
            };
            (request.first, looks) = (answer.size, looks + 1);
            sleep(Duration::from_secs(looks)).await;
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
