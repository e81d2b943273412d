//! Records that are numbered and hashed onto the tree, and the one statement that stores them.

use redoubt_model::{identity::Service, record::Record};
use redoubt_proto::{Columns, Row};
use sqlx::PgConnection;

use crate::{
    leaf::{self, Leaf},
    resent::{Key, Stored},
    tree::Edge,
};

const MAX_ID_BYTES: usize = 128;

pub struct Extension {
    pub edge: Edge,
    stored: Stored,
    pub rows: Vec<Row>,
}

impl Extension {
    pub fn new(edge: Edge, stored: Stored) -> Self {
        Self { edge, stored, rows: Vec::new() }
    }

    /// The record's index, or why it can never be stored.
    pub fn add(&mut self, sender: Service, record: Record) -> Result<u64, String> {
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

    /// The head's new version, if it was stored. It is not, unless the head is still at `version`, and the
    /// database ends with `last_note`, just before these rows, and has all of `presumed` and none of their ids.
    pub async fn store(
        &self,
        db: &mut PgConnection,
        version: &str,
        last_note: Option<&str>,
        presumed: &[Key],
    ) -> sqlx::Result<Option<String>> {
        fn each<'a, R, T>(rows: &'a [R], field: impl Fn(&'a R) -> T) -> Vec<T> {
            rows.iter().map(field).collect()
        }
        let (rows, size) = (&self.rows, self.edge.size() as i64);
        let columns: Vec<&Columns> = rows.iter().filter_map(|row| row.columns.as_ref()).collect();
        let contents: Vec<_> =
            rows.iter().filter_map(|row| Some((row.index, row.content.as_ref()?))).collect();
        // The update takes the head's lock, and looks at its size again after any wait for that.
        let stored = sqlx::query_scalar(
            "WITH head AS (
                UPDATE ledger.head SET size = $18 WHERE size = $19 AND xmin::text = $23
                AND (SELECT checkpoint FROM ledger.records WHERE index = $19 - 1) IS NOT DISTINCT FROM $20
                AND cardinality($21::text[]) = (
                    SELECT count(*) FROM unnest($21, $22::text[]) AS wanted (sender, id), LATERAL (
                        SELECT FROM ledger.records WHERE sender = wanted.sender AND id = wanted.id LIMIT 1
                    ) AS found)
                AND NOT EXISTS (
                    SELECT FROM unnest($5::text[], $6::text[]) AS added (sender, id), LATERAL (
                        SELECT FROM ledger.records WHERE sender = added.sender AND id = added.id LIMIT 1
                    ) AS resent)
                RETURNING xmin::text AS version
            ), records AS (
                INSERT INTO ledger.records (index, leaf, nodes, checkpoint,
                    sender, id, time_micros, kind, scope, run, actor, target, decision, opens)
                SELECT * FROM unnest(
                    $1::bigint[], $2::bytea[], $3::bytea[], $4::text[], $5::text[], $6::text[], $7::bigint[],
                    $8::text[], $9::text[], $10::text[], $11::text[], $12::text[], $13::text[], $14::boolean[])
                WHERE EXISTS (SELECT FROM head)
            ), contents AS (
                INSERT INTO ledger.contents (index, salt, body)
                SELECT * FROM unnest($15::bigint[], $16::bytea[], $17::bytea[])
                WHERE EXISTS (SELECT FROM head)
            )
            SELECT version FROM head",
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
    .bind(size)
    .bind(size - rows.len() as i64)
    .bind(last_note)
    .bind(each(presumed, |(sender, _)| &**sender))
    .bind(each(presumed, |(_, id)| &**id))
    .bind(version);
        match stored.fetch_optional(db).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(None),
            stored => stored,
        }
    }
}
