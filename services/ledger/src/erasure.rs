//! Erases content, on request or by its age. A leaf holds only a salted digest of it, so every proof
//! still holds.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use redoubt_model::{
    identity::Service,
    record::{Record, kind},
    scope::Scope,
};
use redoubt_proto::QueryRequest;
use sqlx::QueryBuilder;
use tonic::Status;

use crate::{
    reader::{Selection, bounded, filter},
    service::Ledger,
};

/// So many indexes fit in one record.
const BATCH: i64 = 1000;
/// Postgres's advisory lock, by which replicas erase one at a time.
const LOCK: i64 = 0x65_7261_7365;
const LOOK_INTERVAL: Duration = Duration::from_secs(3600);

fn select(what: &str, selection: &Selection) -> QueryBuilder<sqlx::Postgres> {
    let mut sql = QueryBuilder::new(format!(
        "SELECT {what} FROM ledger.records JOIN ledger.contents USING (index) WHERE true"
    ));
    filter(&mut sql, selection);
    sql
}

impl Ledger {
    pub async fn count_erasable(&self, selection: &Selection) -> Result<u64, Status> {
        bounded(
            select("count(*)", selection).build_query_scalar::<i64>().fetch_one(&self.reader.pool),
        )
        .await
        .map(i64::unsigned_abs)
    }

    /// `record` gives the start of each batch's record. Gives how many lost their content.
    pub async fn erase_all(
        &self,
        mut selection: Selection,
        record: impl Fn() -> Record + Sync,
    ) -> Result<u64, Status> {
        let (mut erased, last) = (0, self.reader.pin().await?.1.max(0) as u64);
        selection.query.last = Some(selection.query.last.map_or(last, |it| it.min(last)));
        loop {
            let mut change = bounded(self.reader.pool.begin()).await?;
            bounded(
                sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(LOCK).execute(&mut *change),
            )
            .await?;
            let mut sql = select("index", &selection);
            sql.push(format_args!(" ORDER BY index LIMIT {BATCH}"));
            let indexes: Vec<i64> =
                bounded(sql.build_query_scalar().fetch_all(&mut *change)).await?;
            let Some(highest) = indexes.last() else { return Ok(erased) };
            selection.query.first = Some(highest.unsigned_abs() + 1);
            let stored = self
                .writer
                .append(Service::Ledger, vec![Ok(record().with("indexes", indexes.clone()))])
                .await?
                .pop();
            let by = stored.and_then(Result::ok).ok_or_else(|| {
                Status::internal("the erasure was not recorded, so nothing more is erased")
            })?;
            bounded(
                sqlx::query("SELECT ledger.erase($1, $2)")
                    .bind(&indexes)
                    .bind(by as i64)
                    .execute(&mut *change),
            )
            .await?;
            bounded(change.commit()).await?;
            erased += indexes.len() as u64;
        }
    }

    pub async fn retain_for_ever(self: Arc<Self>) {
        let Some(period) = self.node.config.retain_content else { return };
        loop {
            tokio::time::sleep(LOOK_INTERVAL.min(period.0 / 2).max(Duration::from_secs(1))).await;
            let Ok(until) = Timestamp::now().checked_sub(period.0) else { return };
            let query = QueryRequest {
                until_micros: Some(until.as_microsecond()),
                ..QueryRequest::default()
            };
            let record = || {
                self.node
                    .recorder
                    .record(kind::ERASURE, "content")
                    .by("ledger", &Scope::ALL)
                    .allowed("retain_content")
                    .with("reason", format!("it is older than {period}"))
            };
            if let Err(status) =
                self.erase_all(Selection { query, ..Selection::default() }, record).await
            {
                tracing::error!("old content is not erased: {}", status.message());
            }
        }
    }
}
