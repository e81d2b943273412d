//! The one writer of the books. It commits what has queued as soon as the last commit ends.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use redoubt_chassis::Node;
use redoubt_model::{
    budget::{Ask, Books, Measure, Usage},
    record::{Record, kind},
    scope::Scope,
};
use redoubt_proto::{ReserveResponse, SettleResponse};
use redoubt_store::Database;
use serde_json::json;
use sqlx::PgConnection;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout, timeout_at},
};
use tonic::Status;

use crate::tables::{self, Hold};

const MAX_WAITING: usize = 8192;
const BATCH: usize = 256;
const BATCH_LIMIT: Duration = Duration::from_secs(5);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const SWEEPS_TO_A_CLEARING: u64 = 600;

pub enum Task {
    Reserve { id: String, scope: Scope, ask: Ask },
    Settle { settlements: Vec<(String, Usage, bool)>, renew: Vec<String> },
}

/// The half that the task asked for is filled in.
pub type Answer = (ReserveResponse, SettleResponse);
type Waiting = (Task, oneshot::Sender<Result<Answer, Status>>);

pub struct Clerk(mpsc::Sender<Waiting>);

impl Clerk {
    /// Answers once it is committed. After an error it may yet have been.
    pub async fn ask(&self, task: Task) -> Result<Answer, Status> {
        let (reply, answer) = oneshot::channel();
        self.0
            .try_send((task, reply))
            .map_err(|_| Status::unavailable("too many requests are waiting"))?;
        answer.await.map_err(|_| Status::unavailable("quota is stopping"))?
    }
}

pub fn start(node: Arc<Node>, database: Arc<Database>) -> Clerk {
    let (tasks, waiting) = mpsc::channel(MAX_WAITING);
    tokio::spawn(work(node, database, waiting));
    Clerk(tasks)
}

async fn work(node: Arc<Node>, database: Arc<Database>, mut waiting: mpsc::Receiver<Waiting>) {
    let (life, mut next_sweep, mut sweeps) = (node.config.hold_life.0, Instant::now(), 0);
    // With the time since which it has worked.
    let mut link: Option<(PgConnection, Instant)> = None;
    loop {
        let mut batch = Vec::new();
        let _ = timeout_at(next_sweep, waiting.recv_many(&mut batch, BATCH)).await;
        let (tasks, replies): (Vec<_>, Vec<_>) =
            batch.into_iter().filter(|(_, reply)| !reply.is_closed()).unzip();
        let is_due = Instant::now() >= next_sweep;
        if is_due {
            (next_sweep, sweeps) = (Instant::now() + SWEEP_INTERVAL, sweeps + 1);
        }
        let was_working = link.is_some();
        let commit = async {
            let (mut db, since) = match link.take() {
                Some(link) => link,
                None => (database.connect().await?, Instant::now()),
            };
            // After an outage, the doors first get the time to renew and settle what they could not.
            let done = transact(&mut db, &tasks, is_due && since.elapsed() >= life, life).await?;
            if is_due && sweeps % SWEEPS_TO_A_CLEARING == 0 {
                tables::forget_old_rates(&mut db).await?;
            }
            link = Some((db, since));
            anyhow::Ok(done)
        };
        match timeout(BATCH_LIMIT, commit).await.unwrap_or_else(|late| Err(late.into())) {
            Ok((answers, expired)) => {
                expired.into_iter().for_each(|record| _ = node.recorder.keep(record));
                replies
                    .into_iter()
                    .zip(answers)
                    .for_each(|(reply, answer)| drop(reply.send(Ok(answer))));
            }
            Err(error) => {
                if was_working {
                    tracing::warn!("the books cannot be kept: {error:#}");
                }
                let status = Status::unavailable(format!("Postgres failed: {error}"));
                replies.into_iter().for_each(|reply| drop(reply.send(Err(status.clone()))));
                next_sweep = Instant::now() + RETRY_PAUSE;
            }
        }
        if was_working != link.is_some() {
            node.set_ready(link.is_some()).await;
        }
    }
}

/// The answer to each task, and a record of each hold that has expired.
async fn transact(
    db: &mut PgConnection,
    tasks: &[Task],
    sweeps: bool,
    life: Duration,
) -> Result<(Vec<Answer>, Vec<Record>)> {
    let mut change = redoubt_store::begin(db).await?;
    let now = tables::lock(&mut change).await?;
    let (mut named, mut to_renew, mut accounts) = (Vec::new(), Vec::new(), BTreeSet::new());
    for task in tasks {
        match task {
            Task::Reserve { id, ask, .. } => {
                named.push(id.as_str());
                accounts.extend(ask.lines.iter().map(|it| it.account(now)));
            }
            Task::Settle { settlements, renew } => {
                named.extend(settlements.iter().map(|it| it.0.as_str()));
                to_renew.extend(renew.iter().map(String::as_str));
            }
        }
    }
    let renewed = match to_renew.is_empty() {
        true => BTreeSet::new(),
        false => tables::renew(&mut change, &to_renew, life).await?,
    };
    let expired = if sweeps { tables::take_expired(&mut change).await? } else { Vec::new() };
    if tasks.is_empty() && expired.is_empty() {
        return Ok(change.rollback().await.map(|()| Default::default())?);
    }
    let known = tables::holds(&mut change, &named).await?;
    let holding = known.values().chain(expired.iter().map(|it| &it.1));
    accounts.extend(holding.flat_map(|it| &it.held).map(|it| it.0.clone()));
    let before = tables::accounts(&mut change, &accounts).await?.0;

    let (mut books, mut holds) = (Books(before.clone()), known.clone());
    let records =
        expired.iter().filter_map(|(id, hold)| expire(&mut books, id, hold, now)).collect();
    let answers = tasks
        .iter()
        .map(|task| apply(task, &mut books, &mut holds, &renewed, (now, life)))
        .collect();

    let changed = Vec::from_iter(
        books.0.iter().filter(|(account, balance)| before.get(account) != Some(balance)),
    );
    let made = Vec::from_iter(holds.iter().filter(|(id, hold)| known.get(*id) != Some(hold)));
    if !changed.is_empty() {
        tables::store_accounts(&mut change, &changed).await?;
    }
    if !made.is_empty() {
        tables::store_holds(&mut change, &made, life).await?;
    }
    change.commit().await?;
    Ok((answers, records))
}

fn apply(
    task: &Task,
    books: &mut Books,
    holds: &mut BTreeMap<String, Hold>,
    renewed: &BTreeSet<String>,
    (now, life): (Timestamp, Duration),
) -> Answer {
    match task {
        Task::Reserve { id, scope, ask } => {
            let granted = holds
                .get(id)
                .map_or_else(|| books.reserve(ask, now), |it| Ok((it.units, it.held.clone())));
            let answer = match granted {
                Ok((units, held)) => {
                    let ends = held.iter().filter_map(|it| it.0.ends).min();
                    holds.insert(id.clone(), Hold { scope: scope.clone(), units, held });
                    let good_for_ms =
                        ends.map(|it| it.duration_since(now).as_millis().max(0) as u64);
                    ReserveResponse {
                        refusal: None,
                        units,
                        good_for_ms,
                        life_ms: life.as_millis() as u64,
                    }
                }
                Err(refusal) => {
                    ReserveResponse { refusal: Some(refusal.into()), ..Default::default() }
                }
            };
            (answer, SettleResponse::default())
        }
        Task::Settle { settlements, renew } => {
            for (id, used, is_estimate) in settlements {
                let hold = holds.entry(id.clone()).or_insert(Hold {
                    scope: Scope::ALL,
                    units: 0,
                    held: Vec::new(),
                });
                books.settle(&std::mem::take(&mut hold.held), used, *is_estimate);
            }
            (
                ReserveResponse::default(),
                SettleResponse {
                    gone: renew.iter().filter(|id| !renewed.contains(*id)).cloned().collect(),
                },
            )
        }
    }
}

/// A run's place is only given back, which needs no record.
fn expire(books: &mut Books, id: &str, hold: &Hold, now: Timestamp) -> Option<Record> {
    let spent = Some(books.expire(&hold.held))
        .filter(|it| it.keys().any(|measure| *measure != Measure::Runs))?;
    let record =
        Record::new(format!("{id}.expired"), now, kind::QUOTA, "expired").by("quota", &hold.scope);
    Some(
        Record { run: hold.scope.segments().last().cloned(), ..record }
            .with("hold", id)
            .with("spent", json!(spent))
            .with("estimated", true),
    )
}
