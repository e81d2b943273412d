//! Group commit: what has queued goes into one transaction as soon as the last one ends.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use redoubt_chassis::{Node, keys::SigningKey};
use redoubt_model::{identity::Service, record::Record};

use redoubt_store::Database;
use sqlx::{Connection, PgConnection};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tonic::Status;

use crate::{
    HISTORY_CHECK, POSTGRES_CHECK,
    checkpoint::Checkpoint,
    extension::Extension,
    history::{self, Contradiction, KeptCheckpoint},
    resent,
    tree::Edge,
};

const MAX_WAITING_REQUESTS: usize = 256;
const BATCH_RECORDS: usize = 1024;
const BATCH_LIMIT: Duration = Duration::from_secs(5);

/// For each record, its index or why it can never be stored.
type Results = Vec<Result<u64, String>>;

struct Waiting {
    sender: Service,
    records: Vec<Result<Record, String>>,
    reply: oneshot::Sender<Result<Results, Status>>,
}

#[derive(Clone)]
pub struct Writer(mpsc::Sender<Waiting>);

impl Writer {
    /// A record that is already an error keeps its place in the results.
    pub async fn append(
        &self,
        sender: Service,
        records: Vec<Result<Record, String>>,
    ) -> Result<Results, Status> {
        let (reply, answer) = oneshot::channel();
        let overloaded = || Status::resource_exhausted("the ledger is overloaded");
        self.0.try_send(Waiting { sender, records, reply }).map_err(|_| overloaded())?;
        answer.await.map_err(|_| overloaded())?
    }
}

pub fn start(
    node: Arc<Node>,
    database: Arc<Database>,
    key: Arc<SigningKey>,
    kept: Arc<KeptCheckpoint>,
) -> Writer {
    let (queue, waiting) = mpsc::channel(MAX_WAITING_REQUESTS);
    tokio::spawn(Sequencer { node, database, key, kept, session: None }.run(waiting));
    Writer(queue)
}

/// The tree, and the version of the head's row that goes with it.
struct Head {
    edge: Edge,
    version: String,
}

struct Sequencer {
    node: Arc<Node>,
    database: Arc<Database>,
    key: Arc<SigningKey>,
    kept: Arc<KeptCheckpoint>,
    /// A connection of its own, and the tree as it last saw it. Both go after any failure, so
    /// nothing is ever built on a transaction whose fate is unknown.
    session: Option<(PgConnection, Head)>,
}

impl Sequencer {
    async fn run(mut self, mut queue: mpsc::Receiver<Waiting>) {
        let mut last_fault = None;
        loop {
            let idle = Duration::from_millis(if self.session.is_some() { 1000 } else { 50 });
            let first = timeout(idle, queue.recv()).await.ok().flatten();
            let (mut batch, mut count) = (Vec::new(), 0);
            let queued = first.into_iter().chain(std::iter::from_fn(|| queue.try_recv().ok()));
            for waiting in queued.filter(|waiting| !waiting.reply.is_closed()) {
                count += waiting.records.len();
                batch.push(waiting);
                if count >= BATCH_RECORDS {
                    break;
                }
            }
            // A connection from before a restart of Postgres fails once. Trying again is safe,
            // since a resent record is stored once.
            let had_session = self.session.is_some();
            let mut committed = self.attempt(&batch).await;
            if committed.is_err() && had_session {
                batch.retain(|waiting| !waiting.reply.is_closed());
                committed = self.attempt(&batch).await;
            }
            let fault = committed.as_ref().err().map(|error| format!("{error:#}"));
            if last_fault.as_ref() != Some(&fault) {
                self.report(committed.as_ref().err()).await;
                last_fault = Some(fault.clone());
            }
            let mut results = committed.into_iter().flatten();
            for waiting in batch {
                let own = results
                    .next()
                    .ok_or_else(|| Status::unavailable(fault.clone().unwrap_or_default()));
                let _ = waiting.reply.send(own);
            }
        }
    }

    async fn report(&self, fault: Option<&anyhow::Error>) {
        match fault {
            Some(error) => tracing::error!("{error:#}"),
            None => tracing::info!("records are being stored"),
        }
        let refusing = fault.is_some_and(anyhow::Error::is::<Contradiction>);
        self.kept.refusing.store(refusing, Relaxed);
        self.node.set_health(HISTORY_CHECK, !refusing).await;
        self.node.set_health(POSTGRES_CHECK, refusing || fault.is_none()).await;
        self.node.set_ready(fault.is_none()).await;
    }

    async fn attempt(&mut self, batch: &[Waiting]) -> Result<Vec<Results>> {
        let session = self.session.take();
        let work = async {
            let (mut db, head) = match session {
                Some((mut db, head)) if batch.is_empty() => {
                    db.ping().await?;
                    return Ok((db, head, Vec::new()));
                }
                Some((db, head)) => (db, Some(head)),
                None => (
                    self.database
                        .connect()
                        .await
                        .map_err(redoubt_store::explain)
                        .context("Postgres cannot be reached")?,
                    None,
                ),
            };
            let (head, results) = match self.commit_at_once(&mut db, head.as_ref(), batch).await? {
                Some(committed) => committed,
                None => self.commit(&mut db, head.map(|it| it.edge), batch).await?,
            };
            anyhow::Ok((db, head, results))
        };
        let (db, head, results) =
            timeout(BATCH_LIMIT, work).await.context("Postgres does not answer")??;
        self.session = Some((db, head));
        Ok(results)
    }

    /// Signs the tree as it would be, unless nothing is to be added.
    fn sign(&self, extension: &mut Extension) -> Result<Option<Checkpoint>> {
        let Extension { edge, rows, .. } = extension;
        let Some(last) = rows.last_mut() else { return Ok(None) };
        let checkpoint = self.kept.key.sign(&self.key, edge.size(), edge.root()?)?;
        last.checkpoint = Some(checkpoint.note.clone());
        Ok(Some(checkpoint))
    }

    /// One round trip, for the usual batch: nobody else has written, nothing is resent, and every outcome's
    /// opening is stored. Postgres checks all three, and with `None` nothing has changed.
    async fn commit_at_once(
        &self,
        db: &mut PgConnection,
        head: Option<&Head>,
        batch: &[Waiting],
    ) -> Result<Option<(Head, Vec<Results>)>> {
        let is_usual = |(head, last): &(&Head, Checkpoint)| {
            !self.database.is_pooled()
                && head.edge.size() == last.size
                && self.kept.decision.lock().is_none()
        };
        let Some((Head { edge, version }, last)) = head.zip(self.kept.get()).filter(is_usual)
        else {
            return Ok(None);
        };
        let presumed = resent::earlier_openings(records(batch));
        // Their indexes are never asked for, since none is the id of a record in the batch.
        let mut extension =
            Extension::new(edge.clone(), presumed.iter().map(|key| (key.clone(), 0)).collect());
        let results = number(&mut extension, batch);
        let is_whole = results.iter().flatten().all(Result::is_ok);
        let Some(checkpoint) = self.sign(&mut extension)?.filter(|_| is_whole) else {
            return Ok(None);
        };
        let Some(version) = extension.store(db, version, Some(&last.note), &presumed).await? else {
            return Ok(None);
        };
        self.kept.latest.send_replace(Some(checkpoint));
        Ok(Some((Head { edge: extension.edge, version }, results)))
    }

    /// Locks the head first, and presumes nothing.
    async fn commit(
        &self,
        db: &mut PgConnection,
        edge: Option<Edge>,
        batch: &[Waiting],
    ) -> Result<(Head, Vec<Results>)> {
        let mut transaction = redoubt_store::begin(db).await?;
        // A new version, so that a statement still on its way from a lost connection cannot store
        // an opening after this has turned its outcome away.
        let (size, version): (i64, String) =
            sqlx::query_as("UPDATE ledger.head SET size = size RETURNING size, xmin::text")
                .fetch_one(&mut *transaction)
                .await?;
        // Apart, since a statement that has waited for the lock does not see the other writer's rows.
        let last_note = history::note_of(&mut transaction, size - 1).await?;
        let size = u64::try_from(size).unwrap_or_default();
        let unchanged =
            |edge: &Edge| edge.size() == size && last_note == self.kept.get().map(|kept| kept.note);
        // It goes first, in the same commit, so nothing is added to a restored history without it.
        let decision = self.kept.decision.lock().clone();
        let edge = match edge.filter(unchanged) {
            Some(edge) => edge,
            None => self.kept.adopt(&mut transaction, size, decision.is_some()).await?,
        };

        let own = decision.iter().map(|record| (Service::Ledger, record));
        let stored =
            resent::find(&mut transaction, &edge, own.chain(records(batch)).collect()).await?;
        let mut extension = Extension::new(edge, stored);
        if let Some(decision) = decision.clone() {
            extension.add(Service::Ledger, decision).map_err(anyhow::Error::msg)?;
        }
        let results = number(&mut extension, batch);
        let Some(checkpoint) = self.sign(&mut extension)? else {
            if decision.is_some() {
                // An earlier try stored it, and then lost its connection.
                self.kept.latest.send_replace(None);
                self.kept.conclude_restore()?;
            }
            transaction.commit().await?;
            return Ok((Head { edge: extension.edge, version }, results));
        };
        ensure!(
            extension.store(&mut transaction, &version, last_note.as_deref(), &[]).await?.is_some(),
            "the database has a row in the place of a new record; run `redoubt audit verify`"
        );
        transaction.commit().await?;
        self.kept.latest.send_replace(Some(checkpoint));
        if decision.is_some() {
            self.kept.conclude_restore()?;
        }
        Ok((Head { edge: extension.edge, version }, results))
    }
}

fn records(batch: &[Waiting]) -> impl Iterator<Item = (Service, &Record)> + Clone {
    batch.iter().flat_map(|it| it.records.iter().flatten().map(|record| (it.sender, record)))
}

fn number(extension: &mut Extension, batch: &[Waiting]) -> Vec<Results> {
    let each = |it: &Waiting| {
        it.records.iter().map(|record| extension.add(it.sender, record.clone()?)).collect()
    };
    batch.iter().map(each).collect()
}
