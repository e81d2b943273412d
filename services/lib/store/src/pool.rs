//! A service's connections. Behind a pooler, it gives each lone statement a transaction of its own.

use std::{fmt, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt, TryFutureExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use sqlx::{
    Either, Execute, Executor, PgPool, PgTransaction, Postgres, Result, SqlStr,
    postgres::{PgPoolOptions, PgQueryResult, PgRow, PgStatement, PgTypeInfo},
};
use tokio::sync::OnceCell;

use crate::{BEGIN, Database};

const ACQUIRE_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Pool(Arc<(Database, u32, OnceCell<PgPool>)>);

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pool")
    }
}

impl Pool {
    pub(crate) fn new(database: Database, size: u32) -> Self {
        Self(Arc::new((database, size, OnceCell::new())))
    }

    async fn connections(&self) -> Result<&PgPool> {
        let (database, size, connections) = &*self.0;
        let open = async || {
            let first = tokio::time::timeout(ACQUIRE_LIMIT, database.connect()).await;
            sqlx::Connection::close(first.map_err(|_| sqlx::Error::PoolTimedOut)??).await?;
            let pool = PgPoolOptions::new().max_connections(*size).acquire_timeout(ACQUIRE_LIMIT);
            Ok(pool.connect_lazy_with(database.options(database.is_pooled())))
        };
        connections.get_or_try_init(open).await
    }

    pub async fn begin(&self) -> Result<PgTransaction<'static>> {
        self.connections().await?.begin_with(BEGIN).await
    }
}

impl<'p> Executor<'p> for &'p Pool {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Postgres>>(
        self,
        query: E,
    ) -> BoxStream<'e, Result<Either<PgQueryResult, PgRow>>>
    where
        'p: 'e,
    {
        let rows = async move {
            let connections = self.connections().await?;
            if !self.0.0.is_pooled() {
                return Ok(connections.fetch_many(query));
            }
            let mut change = self.begin().await?;
            let all: Vec<_> = change.fetch_many(query).try_collect().await?;
            change.commit().await.map(|()| stream::iter(all).map(Ok).boxed())
        };
        rows.try_flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Postgres>>(
        self,
        query: E,
    ) -> BoxFuture<'e, Result<Option<PgRow>>>
    where
        'p: 'e,
    {
        // To its end, where a change is committed.
        self.fetch(query).try_fold(None, async |first, row| Ok(first.or(Some(row)))).boxed()
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [PgTypeInfo],
    ) -> BoxFuture<'e, Result<PgStatement>>
    where
        'p: 'e,
    {
        async move { self.connections().await?.prepare_with(sql, parameters).await }.boxed()
    }
}
