//! Reads rows in pages, so that a slow reader holds neither memory nor a connection.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use futures::TryStreamExt;
use redoubt_model::{identity::Service, record::OUTCOME_SUFFIX, scope::Scope};
use redoubt_proto::{
    Columns, Content, QueryRequest, RecoverRequest, Row, SinceRequest, SinceResponse,
    export_response::Head,
};
use redoubt_store::Pool;
use sqlx::{Postgres, QueryBuilder, Row as _, postgres::PgRow};
use tokio::{sync::mpsc, time::timeout};
use tonic::Status;

use crate::{history::KeptCheckpoint, leaf::column};

const PAGE_ROWS: i64 = 256;
const PAGE_BYTES: usize = 8 << 20;
const NEWEST_ROWS: i64 = 10_000;
const FEW_ROWS: i64 = 250_000;
const READ_LIMIT: Duration = Duration::from_secs(60);
/// Another replica's commits are not announced here, so a follower also looks by itself.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Reader {
    pub pool: Pool,
    pub kept: Arc<KeptCheckpoint>,
}

/// Which rows to read.
#[derive(Default)]
pub struct Selection {
    pub query: QueryRequest,
    /// A row must lie within one scope of each list.
    pub within: Vec<Vec<Scope>>,
    /// With none, any.
    pub kinds: Vec<String>,
    /// It is to be verified.
    pub is_whole: bool,
}

pub async fn bounded<T>(read: impl Future<Output = sqlx::Result<T>>) -> Result<T, Status> {
    let late = |_| Status::unavailable("Postgres does not answer");
    let failed = |error| {
        Status::unavailable(format!("Postgres cannot be read ({error}); `redoubt up` starts it"))
    };
    timeout(READ_LIMIT, read).await.map_err(late)?.map_err(failed)
}

impl Reader {
    pub fn new(pool: Pool, kept: Arc<KeptCheckpoint>) -> Self {
        Self { pool, kept }
    }

    /// The head, and the last index, at one moment. The checkpoint is read first, so it is never
    /// ahead of an honest database.
    pub async fn pin(&self) -> Result<(Head, i64), Status> {
        let kept_checkpoint = self.kept.get().map(|kept| kept.note);
        let sql = "SELECT coalesce((SELECT size FROM ledger.head), 0),
                          coalesce((SELECT max(index) FROM ledger.records), -1)";
        let (size, last): (i64, i64) = bounded(sqlx::query_as(sql).fetch_one(&self.pool)).await?;
        // Paging goes on from one past the last row, so it could never show a row at this index.
        if last == i64::MAX {
            return Err(Status::data_loss(
                "the ledger was tampered with: it has a row at an impossible index",
            ));
        }
        Ok((Head { size: size as u64, kept_checkpoint, ..Head::default() }, last))
    }

    /// Sends the selected rows up to `last`, and when following, each later one.
    pub async fn send<T>(
        &self,
        selection: &Selection,
        mut last: i64,
        to: &mpsc::Sender<Result<T, Status>>,
        wrap: impl Fn(Row) -> T,
    ) -> Result<(), Status> {
        let (mut from, mut commits) = (i64::MIN, self.kept.latest.subscribe());
        while !to.is_closed() {
            let page = match bounded(self.page(selection, from, last)).await {
                // A follower outlasts a Postgres that is away, and goes on from where it was.
                Err(_) if selection.query.follow => {
                    tokio::time::sleep(FOLLOW_INTERVAL).await;
                    continue;
                }
                page => page?,
            };
            if page.is_empty() {
                if !selection.query.follow {
                    break;
                }
                let _ = timeout(FOLLOW_INTERVAL, commits.changed()).await;
                match self.pin().await {
                    Err(status) if status.code() == tonic::Code::Unavailable => {}
                    pinned => (from, last) = (last + 1, pinned?.1),
                }
            }
            for row in page {
                // A copy with this row, and without the record of its erasure, would read as tampered with.
                if let Some(by) = row.erased_by.filter(|by| selection.is_whole && *by as i64 > last)
                    && by as i64 <= self.pin().await?.1
                {
                    return Err(Status::aborted(
                        "content was erased while the ledger was being read; give the command again",
                    ));
                }
                from = row.index + 1;
                let _ = to.send(Ok(wrap(row))).await;
            }
        }
        Ok(())
    }

    /// Narrows a selection to its `latest` rows, if it asks for that.
    pub async fn narrow(&self, selection: &mut Selection, last: i64) -> Result<(), Status> {
        let Some(count) = selection.query.latest else { return Ok(()) };
        // The newest rows usually have them. Failing that, a scope's or a period's own index is quick
        // if few rows match. Otherwise matches are common, and so are soon met going back.
        let (count, query) = (i64::from(count), &selection.query);
        let has_index =
            query.scope.is_some() || query.since_micros.or(query.until_micros).is_some();
        let mut found = self.latest(selection, last - NEWEST_ROWS..=last, count, None).await?;
        if found.0 < count && has_index {
            found = self.latest(selection, 0..=last, count, Some(FEW_ROWS)).await?;
        }
        if found.0 < count && !has_index || found.0 >= FEW_ROWS {
            found = self.latest(selection, 0..=last, count, None).await?;
        }
        let (_, first, newest) = found;
        selection.query.first = Some(first.unwrap_or(last + 1).max(0) as u64);
        if !selection.query.follow {
            selection.query.last = newest.map(|it| it as u64).or(selection.query.last);
        }
        Ok(())
    }

    /// How many matches it looked at, and the first and last index of the latest `count` of those. It looks from
    /// the newest back, or else at up to `unordered` in any order.
    async fn latest(
        &self,
        selection: &Selection,
        among: RangeInclusive<i64>,
        count: i64,
        unordered: Option<i64>,
    ) -> Result<(i64, Option<i64>, Option<i64>), Status> {
        let mut sql = QueryBuilder::new(
            "WITH found AS (SELECT index FROM ledger.records WHERE index BETWEEN ",
        );
        filter(sql.push_bind(*among.start()).push(" AND ").push_bind(*among.end()), selection);
        match unordered {
            Some(most) => sql.push(format_args!(" LIMIT {most})")),
            None => sql.push(format_args!(" ORDER BY index DESC LIMIT {count})")),
        };
        sql.push(format_args!(" SELECT (SELECT count(*) FROM found), min(index), max(index) FROM (TABLE found ORDER BY index DESC LIMIT {count}) AS latest"));
        bounded(sql.build_query_as().persistent(false).fetch_one(&self.pool)).await
    }

    pub async fn since(
        &self,
        SinceRequest { from, kinds }: SinceRequest,
    ) -> Result<SinceResponse, Status> {
        let mut commits = self.kept.latest.subscribe();
        let mut size = self.pin().await?.1 + 1;
        if from == Some(size as u64)
            && timeout(FOLLOW_INTERVAL / 2, commits.changed()).await.is_ok()
        {
            size = self.pin().await?.1 + 1;
        }
        let selection = Selection { kinds, ..Selection::default() };
        let rows = match from.filter(|from| *from < size as u64) {
            Some(from) => bounded(self.page(&selection, from as i64, size - 1)).await?,
            None => Vec::new(),
        };
        Ok(SinceResponse {
            next: rows.last().map_or(size, |it| it.index + 1) as u64,
            size: size as u64,
            rows,
        })
    }

    pub async fn page(
        &self,
        selection: &Selection,
        from: i64,
        last: i64,
    ) -> sqlx::Result<Vec<Row>> {
        let mut sql = QueryBuilder::new(
            "SELECT * FROM ledger.records LEFT JOIN ledger.contents USING (index) LEFT JOIN ledger.erasures USING (index)",
        );
        sql.push(" WHERE index >= ").push_bind(from).push(" AND index <= ").push_bind(last);
        filter(&mut sql, selection);
        // A page never ends between rows of one index, which only tampering can make: the next page
        // would skip the second, and verification would never see it.
        sql.push(format_args!(" ORDER BY index FETCH FIRST {PAGE_ROWS} ROWS WITH TIES"));
        // A plan that is kept suits neither every scope nor every period.
        let is_plain = selection.is_whole || !selection.kinds.is_empty();
        let (mut rows, mut page, mut bytes) =
            (sql.build().persistent(is_plain).fetch(&self.pool), Vec::new(), 0);
        while let Some(row) = rows.try_next().await? {
            let row = decode(&row)?;
            if bytes >= PAGE_BYTES && page.last().is_some_and(|last: &Row| last.index != row.index)
            {
                break;
            }
            bytes += row.content.as_ref().map_or(0, |content| content.body.len());
            page.push(row);
        }
        Ok(page)
    }

    pub async fn index_of(&self, sender: Service, id: &str) -> Result<Option<i64>, Status> {
        let query =
            sqlx::query_scalar("SELECT index FROM ledger.records WHERE sender = $1 AND id = $2");
        bounded(query.bind(sender.name()).bind(column(id)).fetch_optional(&self.pool)).await
    }

    /// Some of the leaves past `after` that opened an effect in an earlier life of one instance,
    /// and have no outcome.
    pub async fn unclosed(
        &self,
        sender: Service,
        life: &RecoverRequest,
        after: i64,
    ) -> Result<Vec<(i64, Vec<u8>)>, Status> {
        let query = sqlx::query_as(
            "SELECT index, leaf FROM ledger.records AS opening
             WHERE sender = $1 AND opens AND starts_with(id, $2) AND NOT starts_with(id, $3) AND index > $4
               AND NOT EXISTS (SELECT FROM ledger.records WHERE sender = $1 AND id = opening.id || $5)
             ORDER BY index LIMIT $6",
        );
        let query = query
            .bind(sender.name())
            .bind(column(&life.instance_prefix))
            .bind(column(&life.current_prefix));
        bounded(query.bind(after).bind(OUTCOME_SUFFIX).bind(PAGE_ROWS).fetch_all(&self.pool)).await
    }
}

pub fn filter(
    sql: &mut QueryBuilder<Postgres>,
    Selection { query, within, kinds, .. }: &Selection,
) {
    if !kinds.is_empty() {
        sql.push(" AND kind = ANY(")
            .push_bind(Vec::from_iter(kinds.iter().map(|it| column(it))))
            .push(")");
    }
    let exact = [
        ("run", &query.run),
        ("kind", &query.kind),
        ("decision", &query.decision),
        ("actor", &query.actor),
    ];
    for (name, value) in exact {
        if let Some(value) = value {
            sql.push(format_args!(" AND {name} = ")).push_bind(column(value));
        }
    }
    if let Some(id) = query.id.as_deref().map(column) {
        sql.push(" AND sender = ANY(")
            .push_bind(Vec::from_iter(Service::SENDERS.map(Service::name)));
        sql.push(") AND id = ANY(").push_bind(vec![format!("{id}{OUTCOME_SUFFIX}"), id]).push(")");
    }
    for (comparison, index) in [(">=", query.first), ("<=", query.last)] {
        index.inspect(|it| {
            _ = sql
                .push(format_args!(" AND index {comparison} "))
                .push_bind((*it).min(i64::MAX as u64) as i64)
        });
    }
    if let Some(target) = query.target.as_deref().map(column) {
        // Hosts are stored in lower case, with their port.
        let host = target.to_lowercase();
        sql.push(" AND (target = ")
            .push_bind(target)
            .push(" OR kind IN ('egress', 'outcome') AND starts_with(target || ':', ");
        sql.push_bind(format!("{host}:")).push("))");
    }
    for (comparison, bound) in [(">=", query.since_micros), ("<", query.until_micros)] {
        if let Some(micros) = bound {
            sql.push(format_args!(" AND time_micros {comparison} ")).push_bind(micros);
        }
    }
    for scopes in within.iter().filter(|scopes| !scopes.contains(&Scope::ALL)) {
        sql.push(" AND (false");
        for scope in scopes {
            // As a range, which the index serves. `0` is the character after `/`.
            sql.push(" OR scope = ")
                .push_bind(scope.to_string())
                .push(" OR scope > ")
                .push_bind(format!("{scope}/"))
                .push(" AND scope < ")
                .push_bind(format!("{scope}0"));
        }
        sql.push(")");
    }
}

fn decode(row: &PgRow) -> sqlx::Result<Row> {
    let bytes = |name| row.try_get::<Option<Vec<u8>>, _>(name);
    Ok(Row {
        index: row.try_get("index")?,
        leaf: bytes("leaf")?.unwrap_or_default().into(),
        nodes: bytes("nodes")?.unwrap_or_default().into(),
        checkpoint: row.try_get("checkpoint")?,
        erased_by: row.try_get::<Option<i64>, _>("erased_by")?.map(|it| it as u64),
        proof: Default::default(),
        columns: Some(Columns {
            sender: row.try_get("sender")?,
            id: row.try_get("id")?,
            time_micros: row.try_get("time_micros")?,
            kind: row.try_get("kind")?,
            scope: row.try_get("scope")?,
            run: row.try_get("run")?,
            actor: row.try_get("actor")?,
            target: row.try_get("target")?,
            decision: row.try_get("decision")?,
            opens: row.try_get("opens")?,
        }),
        content: bytes("salt")?
            .zip(bytes("body")?)
            .map(|(salt, body)| Content { salt: salt.into(), body: body.into() }),
    })
}
