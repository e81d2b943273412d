//! The requests that any replica of a service has taken, in its own schema's table.

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use redoubt_chassis::{Node, taken::Register};

use crate::Pool;

struct Requests {
    pool: Pool,
    insert: String,
}

pub fn share_requests(node: &Node, pool: Pool) {
    let table = format!("{}.requests", node.service);
    let insert = format!(
        "WITH old AS (DELETE FROM {table} WHERE taken < now() - interval '1 hour')
         INSERT INTO {table} (id) VALUES ($1) ON CONFLICT DO NOTHING"
    );
    node.taken_requests.share(Requests { pool, insert });
}

impl Register for Requests {
    fn place(&self) -> &'static str {
        "Postgres"
    }

    fn add(&self, id: String, _: u64) -> BoxFuture<'_, Result<bool>> {
        let insert = sqlx::query(sqlx::AssertSqlSafe(&*self.insert)).bind(id).execute(&self.pool);
        Box::pin(async { Ok(insert.await.context("Postgres failed")?.rows_affected() > 0) })
    }
}
