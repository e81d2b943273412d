//! A job changes a copy of a release. What it leaves there is handed to `release` as a candidate.

use std::{
    fs,
    os::unix::fs::{lchown, symlink},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use redoubt_chassis::files::remove_all;
use redoubt_chassis::{
    package::{self, transfer},
    replicas::is_silence,
};
use redoubt_model::identity::Service;
use redoubt_proto::{Product, package_piece::Kind, releases_client::ReleasesClient};
use tokio::task::block_in_place;
use walkdir::WalkDir;

use crate::{Runner, package::shelf, run::Run};

const SHELF: &str = "jobs";
/// Hours of work are not lost to a restart of `release` or Postgres.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(600);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// `container_user` is whom a container runs as, since its mounts cannot map ids.
pub fn begin(
    runner: &Runner,
    run: &str,
    parent: &Path,
    container_user: Option<u32>,
) -> Result<PathBuf> {
    let (folder, own) = (shelf(runner, SHELF)?.join(run), rustix::process::geteuid());
    ensure!(
        own.is_root() || container_user.is_none_or(|it| it == own.as_raw()),
        "a job in a container needs a runner that is root"
    );
    for entry in WalkDir::new(parent) {
        let entry = entry?;
        let (from, to) = (entry.path(), folder.join(entry.path().strip_prefix(parent)?));
        match entry.file_type() {
            kind if kind.is_dir() => fs::create_dir(&to)?,
            kind if kind.is_symlink() => symlink(fs::read_link(from)?, &to)?,
            _ => drop(fs::copy(from, &to)?),
        }
        lchown(&to, container_user, None)?;
    }
    Ok(folder)
}

async fn deliver(runner: &Runner, token: String, folder: &Path) -> Result<String> {
    let manifest = block_in_place(|| package::describe(folder))?;
    let first = Kind::Product(Product { token, manifest: serde_json::to_string(&manifest)? });
    let send = |channel| {
        let pieces = transfer::send(first.clone(), folder, &manifest);
        async { ReleasesClient::new(channel).deliver(pieces).await }
    };
    let (release, deadline) =
        (runner.node.replicas(Service::Release), Instant::now() + DELIVERY_PATIENCE);
    let delivered = loop {
        match release.call(transfer::WHOLE_LIMIT, &send).await {
            Err(status) if is_silence(&status) && Instant::now() < deadline => {
                tokio::time::sleep(RETRY_PAUSE).await
            }
            answer => break answer,
        }
    };
    Ok(delivered.map_err(|status| anyhow::anyhow!("{}", status.message()))?.news)
}

/// Once nothing of the run is left. Gives the news for its launcher, or why its work was refused.
pub async fn conclude(
    runner: &Runner,
    run: &Run,
    has_succeeded: bool,
) -> Result<Option<String>, String> {
    let folder = runner.node.state().join(SHELF).join(&run.id);
    let news = if has_succeeded {
        Some(deliver(runner, run.credentials().0, &folder).await)
    } else {
        None
    };
    let news = news.transpose().map_err(|error| {
        format!(
            "the job's work is refused: {error:#}. The runner keeps it for a week in {}",
            folder.display()
        )
    })?;
    let _ = block_in_place(|| remove_all(&folder));
    Ok(news)
}
