//! Group commit: what has queued goes into one transaction as soon as the last one ends.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use redoubt_chassis::{Node, keys::SigningKey};
use redoubt_model::{identity::Service, record::Record};
use redoubt_proto::{Columns, Row};
use redoubt_store::Database;
use sqlx::{Connection, PgConnection};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tonic::Status;

use crate::{
    HISTORY_CHECK, POSTGRES_CHECK,
    history::{Contradiction, KeptCheckpoint},
    leaf::{self, Leaf},
    resent::{self, Stored},
    tree::Edge,
};

const MAX_WAITING_REQUESTS: usize = 256;
const BATCH_RECORDS: usize = 1024;
const BATCH_LIMIT: Duration = Duration::from_secs(5);
const MAX_ID_BYTES: usize = 128;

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

struct Sequencer {
    node: Arc<Node>,
    database: Arc<Database>,
    key: Arc<SigningKey>,
    kept: Arc<KeptCheckpoint>,
    /// A connection of its own, and the tree as it last saw it. Both go after any failure, so
    /// nothing is ever built on a transaction whose fate is unknown.
    session: Option<(PgConnection, Edge)>,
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
            let (mut db, edge) = match session {
                Some((mut db, edge)) if batch.is_empty() => {
                    db.ping().await?;
                    return Ok((db, edge, Vec::new()));
                }
                Some((db, edge)) => (db, Some(edge)),
                None => {
                    (self.database.connect().await.context("Postgres cannot be reached")?, None)
                }
            };
            let (edge, results) = self.commit(&mut db, edge, batch).await?;
            anyhow::Ok((db, edge, results))
        };
        let (db, edge, results) =
            timeout(BATCH_LIMIT, work).await.context("Postgres does not answer")??;
        self.session = Some((db, edge));
        Ok(results)
    }

    async fn commit(
        &self,
        db: &mut PgConnection,
        edge: Option<Edge>,
        batch: &[Waiting],
    ) -> Result<(Edge, Vec<Results>)> {
        let mut transaction = db.begin().await?;
        let (size, last_note): (i64, Option<String>) = sqlx::query_as(
            "SELECT size, (SELECT checkpoint FROM ledger.records WHERE index = size - 1) FROM ledger.head FOR UPDATE",
        )
        .fetch_one(&mut *transaction)
        .await?;
        let size = u64::try_from(size).unwrap_or_default();
        let unchanged =
            |edge: &Edge| edge.size() == size && last_note == self.kept.get().map(|kept| kept.note);
        // It goes first, in the same commit, so nothing is added to a restored history without it.
        let decision = self.kept.decision.lock().clone();
        let edge = match edge.filter(unchanged) {
            Some(edge) => edge,
            None => self.kept.adopt(&mut transaction, size, decision.is_some()).await?,
        };

        let mut records = Vec::from_iter(decision.iter().map(|record| (Service::Ledger, record)));
        for waiting in batch {
            records.extend(waiting.records.iter().flatten().map(|record| (waiting.sender, record)));
        }
        let stored = resent::find(&mut transaction, &edge, records).await?;
        let mut numbering = Numbering { edge, stored, rows: Vec::new() };
        if let Some(decision) = decision.clone() {
            numbering.add(Service::Ledger, decision).map_err(anyhow::Error::msg)?;
        }
        let number = |waiting: &Waiting| {
            waiting.records.iter().map(|r| numbering.add(waiting.sender, r.clone()?)).collect()
        };
        let results = batch.iter().map(number).collect();
        let Numbering { edge, mut rows, .. } = numbering;
        let Some(last) = rows.last_mut() else {
            if decision.is_some() {
                // An earlier try stored it, and then lost its connection.
                self.kept.latest.send_replace(None);
                self.kept.conclude_restore()?;
            }
            transaction.commit().await?;
            return Ok((edge, results));
        };
        let checkpoint = self.kept.key.sign(&self.key, edge.size(), edge.root()?)?;
        last.checkpoint = Some(checkpoint.note.clone());
        insert(&mut transaction, &rows, edge.size()).await?;
        transaction.commit().await?;
        self.kept.latest.send_replace(Some(checkpoint));
        if decision.is_some() {
            self.kept.conclude_restore()?;
        }
        Ok((edge, results))
    }
}

struct Numbering {
    edge: Edge,
    stored: Stored,
    rows: Vec<Row>,
}

impl Numbering {
    fn add(&mut self, sender: Service, record: Record) -> Result<u64, String> {
        let key = |id: &str| (sender.to_string(), id.to_owned());
        if record.id.len() > MAX_ID_BYTES || !record.id.bytes().all(|byte| byte.is_ascii_graphic())
        {
            return Err(format!("an id is up to {MAX_ID_BYTES} printable ASCII characters"));
        }
        if let Some(index) = self.stored.get(&key(&record.id)) {
            return Ok(*index);
        }
        if record.of.as_ref().is_some_and(|of| !self.stored.contains_key(&key(of))) {
            return Err("this is the outcome of a record that was never stored".into());
        }
        let (index, id) = (self.edge.size(), key(&record.id));
        let (leaf, content) = Leaf::new(index, sender.name(), record);
        let bytes = serde_json::to_vec(&leaf).map_err(|error| error.to_string())?;
        if bytes.len() > leaf::MAX_BYTES {
            return Err(format!(
                "a record is at most {} bytes, its content aside",
                leaf::MAX_BYTES
            ));
        }
        let nodes = self.edge.append(&bytes).map_err(|error| error.to_string())?.into();
        let columns = Some(leaf.columns());
        self.rows.push(Row {
            erased_by: None,
            proof: Default::default(),
            index: index as i64,
            leaf: bytes.into(),
            nodes,
            checkpoint: None,
            columns,
            content,
        });
        self.stored.insert(id, index);
        Ok(index)
    }
}

async fn insert(db: &mut PgConnection, rows: &[Row], size: u64) -> Result<()> {
    fn each<'a, R, T>(rows: &'a [R], field: impl Fn(&'a R) -> T) -> Vec<T> {
        rows.iter().map(field).collect()
    }
    let columns: Vec<&Columns> = rows.iter().filter_map(|row| row.columns.as_ref()).collect();
    let contents: Vec<_> =
        rows.iter().filter_map(|row| Some((row.index, row.content.as_ref()?))).collect();
    sqlx::query(
        "WITH records AS (
             INSERT INTO ledger.records
                 (index, leaf, nodes, checkpoint, sender, id, time_micros,
                  kind, scope, run, actor, target, decision, opens)
             SELECT * FROM unnest(
                 $1::bigint[], $2::bytea[], $3::bytea[], $4::text[], $5::text[], $6::text[],
                 $7::bigint[], $8::text[], $9::text[], $10::text[], $11::text[], $12::text[],
                 $13::text[], $14::boolean[])
         ), contents AS (
             INSERT INTO ledger.contents (index, salt, body)
             SELECT * FROM unnest($15::bigint[], $16::bytea[], $17::bytea[])
         )
         UPDATE ledger.head SET size = $18",
    )
    .bind(each(rows, |row| row.index))
    .bind(each(rows, |row| &*row.leaf))
    .bind(each(rows, |row| &*row.nodes))
    .bind(each(rows, |row| row.checkpoint.as_deref()))
    .bind(each(&columns, |row| &*row.sender))
    .bind(each(&columns, |row| &*row.id))
    .bind(each(&columns, |row| row.time_micros))
    .bind(each(&columns, |row| &*row.kind))
    .bind(each(&columns, |row| &*row.scope))
    .bind(each(&columns, |row| row.run.as_deref()))
    .bind(each(&columns, |row| &*row.actor))
    .bind(each(&columns, |row| &*row.target))
    .bind(each(&columns, |row| row.decision.as_deref()))
    .bind(each(&columns, |row| row.opens))
    .bind(each(&contents, |(index, _)| *index))
    .bind(each(&contents, |(_, content)| &*content.salt))
    .bind(each(&contents, |(_, content)| &*content.body))
    .bind(size as i64)
    .execute(db)
    .await?;
    Ok(())
}
