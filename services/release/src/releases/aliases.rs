//! An alias in Postgres. Each change is made under its row's lock, so of two at once the second sees
//! the first.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redoubt_chassis::random_hex;
use redoubt_model::{
    freeze::OrderId,
    policy::rule,
    record::{Record, kind},
    release::{Alias, Change, Context, Rollout, check_name},
    scope::Scope,
};
use serde_json::json;
use tonic::Status;

use crate::{admission::Release, database::bounded, seals::Sealed};

const MAX_LISTED: i64 = 1000;
/// How long the router goes by what it last read. The canary's share is counted in Postgres each time.
const FRESH: Duration = Duration::from_millis(250);

pub struct Stored {
    pub name: String,
    pub alias: Alias,
    pub canary_tasks: u64,
}

/// Each name's scope, so that a freeze needs no Postgres to say what it covers; and what the router last read.
#[derive(Default)]
pub struct Known {
    scopes: Mutex<BTreeMap<String, Scope>>,
    recent: Mutex<BTreeMap<String, (Instant, Arc<Stored>)>>,
}

impl Known {
    pub fn scope_of(&self, name: &str) -> Option<Scope> {
        self.scopes.lock().get(name).cloned()
    }

    pub fn names_within(&self, scope: &Scope) -> Vec<String> {
        self.scopes.lock().iter().filter(|it| scope.covers(it.1)).map(|it| it.0.clone()).collect()
    }
}

/// The name, the state, the canary's tasks, the revision and the seal.
type Row = (String, String, i64, i64, Vec<u8>);

impl Release {
    fn read_alias(
        &self,
        (name, state, tasks, revision, seal): Row,
        asked: Instant,
    ) -> Result<Stored, Status> {
        if !self.seals.is_true(&Sealed::alias(&name, &state, revision), &seal, asked) {
            let reason = format!(
                "the release {name} was changed in the database, or restored, so nothing of it runs. \
                 Restore a backup, or take it as it is with `redoubt restore --accept`"
            );
            let record = self.node.recorder.record(kind::RELEASE, &name).by("unknown", &Scope::ALL);
            self.node.recorder.keep_refusal(record.denied(rule::SEAL, &reason));
            return Err(Status::data_loss(reason));
        }
        let alias = serde_json::from_str(&state)
            .map_err(|error| Status::data_loss(format!("the alias {name} is damaged: {error}")))?;
        Ok(Stored { name, alias, canary_tasks: tasks.unsigned_abs() })
    }

    pub(super) async fn stored_aliases(
        &self,
        name: Option<&str>,
        only_rolling_out: bool,
    ) -> Result<Vec<Stored>, Status> {
        name.map(check_name).transpose().map_err(Status::invalid_argument)?;
        self.adopt_rows().await?;
        let asked = Instant::now();
        let select = sqlx::query_as("SELECT name, state, canary_tasks, revision, seal FROM release.aliases
             WHERE ($1::text IS NULL OR name = $1) AND (trial IS NOT NULL OR NOT $2) ORDER BY name LIMIT $3");
        bounded(select.bind(name).bind(only_rolling_out).bind(MAX_LISTED).fetch_all(&self.pool))
            .await?
            .into_iter()
            .map(|row| self.read_alias(row, asked))
            // The others' rollouts are still judged.
            .filter(|read| read.is_ok() || !only_rolling_out)
            .collect()
    }

    /// Those of the names that another replica, or an earlier life of this one, has made.
    pub(super) async fn learn_scopes(&self) -> Result<(), Status> {
        let known = Vec::from_iter(self.known.scopes.lock().keys().cloned());
        let select = sqlx::query_as(
            "SELECT name, state::json ->> 'scope' FROM release.aliases WHERE name <> ALL($1) LIMIT $2",
        );
        let new: Vec<(String, String)> =
            bounded(select.bind(known).bind(MAX_LISTED).fetch_all(&self.pool)).await?;
        self.known
            .scopes
            .lock()
            .extend(new.into_iter().filter_map(|(name, scope)| Some((name, scope.parse().ok()?))));
        Ok(())
    }

    pub async fn recent_alias(&self, name: &str) -> Result<Arc<Stored>, Status> {
        if let Some((_, stored)) =
            self.known.recent.lock().get(name).filter(|it| it.0.elapsed() < FRESH)
        {
            return Ok(stored.clone());
        }
        let (asked, stored) = (Instant::now(), Arc::new(self.alias(name).await?));
        self.known.recent.lock().insert(name.into(), (asked, stored.clone()));
        Ok(stored)
    }

    pub(super) async fn alias(&self, name: &str) -> Result<Stored, Status> {
        self.stored_aliases(Some(name), false).await?.pop().ok_or_else(|| {
            Status::not_found(format!(
                "no release is called {name}; `redoubt release list` shows them"
            ))
        })
    }

    /// The latest over a scope, thawed or not. Any new one changes them.
    pub fn freezes_over(&self, scope: &Scope) -> BTreeSet<OrderId> {
        self.enforcer.orders(|orders| orders.freezes_so_far(scope).latest)
    }

    pub(super) async fn require_writable(
        &self,
        scope: &Scope,
    ) -> Result<BTreeSet<OrderId>, Status> {
        self.freeze_check(scope).await.map(|it| it.latest).map_err(|refused| {
            Status::new(
                refused.1.code(),
                format!("releases are read-only: {}", refused.1.message()),
            )
        })
    }

    pub(super) fn release_record(
        &self,
        by: &str,
        name: &str,
        scope: &Scope,
        change: &str,
    ) -> Record {
        self.node.recorder.record(kind::RELEASE, name).by(by, scope).with("change", change)
    }

    /// `record` says who makes the change, and in which scope.
    pub(super) async fn change_alias(&self, record: Record, change: Change) -> Result<(), Status> {
        let (name, scope, is_a_stop) = (
            record.target.clone(),
            record.scope.clone(),
            matches!(change, Change::RollBack { .. }),
        );
        let freezes = self.require_writable(&scope).await?;
        // A rollback only takes away, so it waits for no ledger.
        let ledger_size = if is_a_stop { 0 } else { self.feed.page(None, &[]).await?.size };
        self.adopt_rows().await?;
        let (asked, mut locked) = (Instant::now(), bounded(self.pool.begin()).await?);
        let lock = sqlx::query_as(
            "INSERT INTO release.aliases (name, state, seal) VALUES ($1, $2, $3)
             ON CONFLICT (name) DO UPDATE SET name = $1 RETURNING name, state, canary_tasks, revision, seal",
        );
        let first = Sealed::alias(&name, &json!(Alias::new(scope.clone())).to_string(), 0);
        let lock = lock.bind(&name).bind(&first.content).bind(self.seals.of(&first));
        let row: Row = bounded(lock.fetch_one(&mut *locked)).await?;
        let revision = row.3.saturating_add(1);
        // A new name's row is not there for good yet, so it is not marked.
        let is_new = row.1 == first.content && self.seals.marked(&first.row).is_none();
        let mut alias =
            if is_new { Alias::new(scope.clone()) } else { self.read_alias(row, asked)?.alias };
        if alias.scope != scope {
            return Err(Status::failed_precondition(format!(
                "the name {name} belongs to another scope; choose another"
            )));
        }
        let context = Context {
            by: record.actor.clone(),
            now: record.time,
            ledger_size,
            freezes,
            nonce: random_hex(8),
        };
        // The cap is counted once for the shadow's steps, and once for the canary's.
        let counted = |alias: &Alias| alias.rollout.as_ref().map(Rollout::is_shadow);
        let before = counted(&alias);
        let version = alias
            .apply(change, context)
            .map_err(|fault| Status::failed_precondition(format!("{name}: {fault}")))?;
        let step = alias.rollout.as_ref().filter(|it| it.version == version).map(|it| it.step + 1);
        let record = match alias.releases.get(&version) {
            Some(entry) => record
                .with("release", &*entry.digest)
                .with("stage", json!(entry.stage))
                .with("step", step),
            None => record,
        };
        let record = if version.is_empty() { record } else { record.with("version", version) };
        let store = async {
            // Again, since a freeze may have come while the record was being committed.
            self.require_writable(&scope).await?;
            let sealed = Sealed::alias(&name, &json!(alias).to_string(), revision);
            let update = sqlx::query(
                "UPDATE release.aliases SET state = $2, trial = $3, canary_tasks = canary_tasks * $4, revision = $5, seal = $6 WHERE name = $1",
            );
            bounded(
                update
                    .bind(&name)
                    .bind(&sealed.content)
                    .bind(alias.rollout.as_ref().map(|it| &it.trial))
                    .bind(i64::from(before == counted(&alias)))
                    .bind(revision)
                    .bind(self.seals.of(&sealed))
                    .execute(&mut *locked),
            )
            .await?;
            bounded(locked.commit()).await?;
            self.seals.mark(&sealed, asked);
            self.known.scopes.lock().insert(name.clone(), scope.clone());
            self.known.recent.lock().remove(&name);
            Ok(())
        };
        if !is_a_stop {
            return self.on_the_record(record, store).await;
        }
        store.await?;
        self.keep_and_settle(record).await;
        Ok(())
    }
}
