//! Removes the files of releases that will not run again. Their signed manifests stay, and so does the
//! ledger, so what each was can still be proved.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use redoubt_model::{
    record::kind,
    release::{Alias, File, Stage},
    scope::Scope,
};
use tonic::Status;

use crate::{admission::Release, database::bounded};

/// So many rollbacks in a row always find their files.
const KEPT_STABLES: usize = 11;
const LONGEST_INTERVAL: Duration = Duration::from_secs(3600);
const BATCH: i64 = 64;

/// The digests of those that may yet run.
fn needed(alias: &Alias) -> impl Iterator<Item = &String> {
    let is_needed = |version: &String, stage| match stage {
        Stage::RolledBack => false,
        Stage::Superseded => {
            alias.safe.as_ref() == Some(version)
                || alias.stables.iter().rev().take(KEPT_STABLES).any(|it| it == version)
        }
        _ => true,
    };
    alias.releases.iter().filter(move |it| is_needed(it.0, it.1.stage)).map(|it| &it.1.digest)
}

impl Release {
    /// Removes nothing unless every release could be read.
    async fn prune(&self, retention: Duration) -> Result<(), Status> {
        let names = sqlx::query_scalar("SELECT name FROM release.aliases");
        let (names, mut kept): (Vec<String>, _) =
            (bounded(names.fetch_all(&self.pool)).await?, BTreeSet::new());
        for name in names {
            for digest in needed(&self.alias(&name).await?.alias) {
                kept.extend(self.manifest(digest).await?.files.into_values().filter_map(|file| {
                    match file {
                        File::Plain { sha256, .. } => Some(sha256),
                        File::Link { .. } => None,
                    }
                }));
            }
        }
        let kept = Vec::from_iter(kept);
        for some in kept.chunks(1000) {
            let update =
                sqlx::query("UPDATE release.pieces SET needed = now() WHERE sha256 = ANY($1)");
            bounded(update.bind(some).execute(&self.pool)).await?;
        }
        loop {
            let delete = sqlx::query_scalar(
                "DELETE FROM release.pieces WHERE (sha256, position) IN (
                    SELECT sha256, position FROM release.pieces
                    WHERE needed < now() - $1 * interval '1 second' AND sha256 <> ALL($2) ORDER BY 1, 2 LIMIT $3
                 ) AND needed < now() - $1 * interval '1 second' RETURNING sha256",
            );
            let delete = delete.bind(retention.as_secs_f64()).bind(&kept).bind(BATCH);
            let files = BTreeSet::<String>::from_iter(bounded(delete.fetch_all(&self.pool)).await?);
            if files.is_empty() {
                return Ok(());
            }
            let record =
                self.node.recorder.record(kind::PRUNE, "packages").by("retention", &Scope::ALL);
            self.node.recorder.keep(record.with("files", Vec::from_iter(files)));
        }
    }

    pub async fn prune_for_ever(self: Arc<Self>) {
        let retention = self.node.config.retain_packages.0;
        let interval = (retention / 4).clamp(Duration::from_secs(1), LONGEST_INTERVAL);
        loop {
            // Soon after a start too, since a laptop's services seldom run for long.
            tokio::time::sleep(interval.min(Duration::from_secs(60))).await;
            if let Err(status) = self.prune(retention).await {
                tracing::warn!("no package is pruned: {}", status.message());
            }
            tokio::time::sleep(interval).await;
        }
    }
}
