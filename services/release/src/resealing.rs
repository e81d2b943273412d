//! Takes rows as the database has them: those from before there were seals, at a replica's first start,
//! and all of them when an owner accepts a restore.

use std::{collections::BTreeSet, time::Instant};

use redoubt_model::{identity::Role, record::kind, scope::Scope};
use tonic::Status;

use crate::{
    admission::Release,
    database::{bounded, unquoted},
    seals::Sealed,
};

const PAGE: i64 = 200;

/// A row's key, name, two columns that are sealed, revision and seal.
type Row = (String, String, String, String, i64, Vec<u8>);

struct Table {
    name: &'static str,
    key: &'static str,
    columns: &'static str,
    sealed: fn(&Row) -> Sealed,
    /// For a person. Without one the row is not marked.
    label: fn(&Row) -> Option<String>,
}

const TABLES: [Table; 3] = [
    Table {
        name: "aliases",
        key: "name",
        columns: "name, state, '', revision",
        sealed: |it| Sealed::alias(&it.0, &it.2, it.4),
        label: |it| Some(format!("the release {}", it.1)),
    },
    Table {
        name: "pins",
        key: "key",
        columns: "tool, scope, pinned, revision",
        sealed: |it| Sealed::pin(&it.0, &it.2, &it.3, it.4),
        label: |it| Some(format!("the pin of {} in {}", unquoted(&it.1), it.2)),
    },
    Table {
        name: "approvals",
        key: "id",
        columns: "id, claims, digest, 0::bigint",
        sealed: |it| Sealed::approval(&it.0, &it.2, &it.3),
        label: |_| None,
    },
];

impl Release {
    async fn rows_of(&self, table: &Table) -> Result<Vec<Row>, Status> {
        let (Table { name, key, columns, .. }, mut rows) = (table, Vec::<Row>::new());
        loop {
            let select = sqlx::query_as(sqlx::AssertSqlSafe(format!(
                "SELECT {key} AS own, {columns}, seal FROM release.{name} WHERE {key} > $1 ORDER BY 1 LIMIT $2"
            )));
            let after = rows.last().map_or("", |it| &it.0);
            let page: Vec<Row> =
                bounded(select.bind(after).bind(PAGE).fetch_all(&self.pool)).await?;
            if page.is_empty() {
                return Ok(rows);
            }
            rows.extend(page);
        }
    }

    /// Unless its seal has changed since it was read.
    async fn reseal(&self, table: &Table, row: &Row) -> Result<(), Status> {
        let update = sqlx::query(sqlx::AssertSqlSafe(format!(
            "UPDATE release.{} SET seal = $3 WHERE {} = $1 AND seal = $2",
            table.name, table.key
        )));
        let update = update.bind(&row.0).bind(&row.5).bind(self.seals.of(&(table.sealed)(row)));
        bounded(update.execute(&self.pool)).await.map(drop)
    }

    /// Comes before any use of a seal, and does its work once in a replica's life.
    pub async fn adopt_rows(&self) -> Result<(), Status> {
        let adopt = async || {
            if self.seals.has_accepted() {
                return Ok(());
            }
            let mut adopted = 0;
            for table in &TABLES {
                for row in self.rows_of(table).await? {
                    if row.5.is_empty() {
                        self.reseal(table, &row).await?;
                        adopted += 1;
                    }
                }
            }
            if adopted > 0 {
                let record = self
                    .node
                    .recorder
                    .record(kind::RESTORE, "seals")
                    .by(&self.node.id(), &Scope::ALL);
                self.node.recorder.keep(record.with("adopted", adopted));
            }
            self.seals.forget_rows();
            Ok(())
        };
        self.adoption.get_or_try_init(adopt).await.copied()
    }

    /// Gives the names of those that were not as this replica knew them.
    pub async fn accept_rows(&self, by: &str, reason: &str) -> Result<Vec<String>, Status> {
        self.adopt_rows().await?;
        let (mut gone, asked) = (BTreeSet::from_iter(self.seals.marked_rows()), Instant::now());
        let (mut names, mut broken) = (Vec::new(), Vec::new());
        for table in &TABLES {
            for row in self.rows_of(table).await? {
                let (sealed, Some(label)) = ((table.sealed)(&row), (table.label)(&row)) else {
                    continue;
                };
                gone.remove(&sealed.row);
                if !self.seals.is_true(&sealed, &row.5, asked) {
                    names.push(label);
                    broken.push((table, row));
                }
            }
        }
        let (pins, others): (Vec<_>, Vec<_>) =
            gone.into_iter().partition(|it| it.starts_with("pin "));
        names.extend(others.into_iter().map(|it| format!("the {it}, which is gone")));
        names.extend((!pins.is_empty()).then(|| format!("pins that are gone ({})", pins.len())));
        let secrets =
            sqlx::query_as("SELECT name, scope, sealed FROM release.secrets WHERE expires IS NULL");
        let mut secrets: Vec<(String, String, Vec<u8>)> =
            bounded(secrets.fetch_all(&self.pool)).await?;
        secrets.retain(|it| self.seals.is_withdrawn(&it.2));
        names.extend(secrets.iter().map(|it| {
            format!(
                "the secret {} in {}, which is removed since it was withdrawn after the backup",
                it.0, it.1
            )
        }));
        if names.is_empty() {
            return Ok(names);
        }
        let record = self
            .node
            .recorder
            .record(kind::RESTORE, "seals")
            .by(by, &Scope::ALL)
            .allowed_as(Role::Owner);
        let record = record
            .with("reason", redoubt_model::text::clip(reason, 1024))
            .with_content(&serde_json::json!(names));
        let accept = async {
            for (table, row) in &broken {
                self.reseal(table, row).await?;
            }
            let delete = sqlx::query("DELETE FROM release.secrets WHERE sealed = ANY($1)");
            bounded(
                delete.bind(Vec::from_iter(secrets.into_iter().map(|it| it.2))).execute(&self.pool),
            )
            .await?;
            self.seals.forget_rows();
            Ok(names)
        };
        self.on_the_record(record, accept).await
    }
}
