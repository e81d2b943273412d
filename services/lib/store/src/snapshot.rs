//! The whole database at one moment, as files in Postgres's own COPY format. It needs no `pg_dump`,
//! whose version would have to match the server's.

use std::{fs::File, io::Write, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use crate::{Database, MIGRATIONS};

const VERSIONS: &str = "_sqlx_migrations";
/// A large ledger takes a while to write out, and its transaction is idle meanwhile.
const PATIENT: &str = "SET LOCAL idle_in_transaction_session_timeout = 0";

#[derive(Serialize, Deserialize)]
pub struct Table {
    /// Also the name of its file.
    pub name: String,
    pub rows: u64,
}

async fn execute(db: &mut PgConnection, sql: &str) -> Result<()> {
    sqlx::raw_sql(AssertSqlSafe(sql.to_owned())).execute(db).await?;
    Ok(())
}

/// Redoubt's schemas are those on which one of its roles has rights.
async fn schemas(db: &mut PgConnection) -> Result<Vec<String>> {
    let sql = "SELECT DISTINCT nspname::text FROM pg_namespace, aclexplode(nspacl)
               WHERE grantee::regrole::text = 'redoubt_' || nspname";
    Ok(sqlx::query_scalar(sql).fetch_all(db).await?)
}

async fn tables(db: &mut PgConnection) -> Result<Vec<String>> {
    let sql = "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE schemaname = ANY($1) ORDER BY 1";
    let own: Vec<String> = sqlx::query_scalar(sql).bind(schemas(db).await?).fetch_all(db).await?;
    Ok(own.into_iter().chain([VERSIONS.to_owned()]).collect())
}

impl Database {
    /// Safe while the services write.
    pub async fn dump(&self, folder: &Path) -> Result<Vec<Table>> {
        let mut connection = self.wait(Duration::ZERO).await?;
        let mut snapshot =
            connection.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        execute(&mut snapshot, PATIENT).await?;
        let mut dumped = Vec::new();
        for name in tables(&mut snapshot).await? {
            let mut file = std::io::BufWriter::new(File::create(folder.join(&name))?);
            let (mut data, mut rows) =
                (snapshot.copy_out_raw(&format!("COPY {name} TO STDOUT")).await?, 0);
            while let Some(row) = data.try_next().await? {
                file.write_all(&row)?;
                rows += 1;
            }
            file.flush()?;
            dumped.push(Table { name, rows });
        }
        Ok(dumped)
    }

    pub async fn records(&self) -> Result<i64> {
        let count = sqlx::query_scalar("SELECT count(*) FROM ledger.records");
        Ok(count.fetch_one(&self.pool(1)).await?)
    }

    /// Replaces everything with what `dump` wrote, or nothing, and then migrates it.
    pub async fn load(&self, folder: &Path, dumped: &[Table]) -> Result<()> {
        let applied =
            dumped.iter().find(|table| table.name == VERSIONS).map_or(0, |table| table.rows);
        let migrations = MIGRATIONS.get(..applied as usize);
        let migrations =
            migrations.context("this backup is from a newer Redoubt; restore it with that")?;
        let mut connection = self.wait(Duration::ZERO).await?;
        let mut change = crate::begin(&mut connection).await?;
        execute(&mut change, &format!("{PATIENT}; SET LOCAL lock_timeout = '10s'")).await?;
        for schema in schemas(&mut change).await? {
            execute(&mut change, &format!("DROP SCHEMA {schema} CASCADE")).await?;
        }
        for (_, _, sql) in migrations {
            execute(&mut change, sql).await?;
        }
        for name in tables(&mut change).await? {
            let table = dumped.iter().find(|table| table.name == name);
            let expected =
                table.with_context(|| format!("the backup lacks the table {name}"))?.rows;
            // The triggers keep the ledger append-only. A table's owner may switch them off.
            execute(
                &mut change,
                &format!("ALTER TABLE {name} DISABLE TRIGGER USER; DELETE FROM {name}"),
            )
            .await?;
            let mut copy = change.copy_in_raw(&format!("COPY {name} FROM STDIN")).await?;
            copy.read_from(tokio::fs::File::open(folder.join(&name)).await?).await?;
            ensure!(copy.finish().await? == expected, "the backup's table {name} is cut short");
            execute(&mut change, &format!("ALTER TABLE {name} ENABLE TRIGGER USER")).await?;
        }
        change.commit().await?;
        self.migrate().await
    }
}
