//! What the runner keeps after runs have ended, and its bounds.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use redoubt_chassis::access::Caller;
use redoubt_chassis::files::remove_all;
use redoubt_model::identity::Role;
use redoubt_proto::Kept;
use redoubt_workspace::tree::spelt;
use tonic::Status;

use super::{
    blocking, open_ended, record_removal,
    store::{HELD, HISTORY, Store},
};
use crate::{Runner, view::homes_of};

const HOME: &str = "home:";

/// For all the stores together.
struct Bounds {
    runs: usize,
    bytes: u64,
    age: Duration,
}

const BOUNDS: Bounds =
    Bounds { runs: 1000, bytes: 10 << 30, age: Duration::from_secs(30 * 24 * 3600) };

pub fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_type().is_ok_and(|it| it.is_dir()))
        .filter_map(|it| it.file_name().into_string().ok())
}

/// The bytes that they take, and when any of them last changed.
fn measure(folders: &[&Path]) -> (u64, SystemTime) {
    let all = folders
        .iter()
        .flat_map(walkdir::WalkDir::new)
        .flatten()
        .filter_map(|it| it.metadata().ok());
    all.fold((0, SystemTime::UNIX_EPOCH), |(bytes, time), it| {
        (
            bytes + it.blocks() * 512,
            time.max(SystemTime::UNIX_EPOCH + Duration::from_secs(it.ctime().max(0) as u64)),
        )
    })
}

fn row(id: String, kind: &str, folders: &[&Path], in_use: bool) -> Kept {
    let (bytes, changed) = measure(folders);
    let changed = jiff::Timestamp::try_from(changed).unwrap_or_default().to_string();
    Kept { id, kind: kind.into(), workspace: String::new(), bytes, changed, in_use }
}

fn is_in_use(runner: &Runner, home: &Path) -> bool {
    runner.runs.live().iter().any(|run| run.view.keeps_home_in(home))
}

pub async fn list(runner: Arc<Runner>, caller: Caller) -> Result<Vec<Kept>, Status> {
    blocking(move || {
        let (host, mut rows) = (&runner.host, Vec::new());
        for run in BTreeSet::from_iter(names_in(&host.workspaces).chain(names_in(&host.reviews))) {
            let Ok(Some(store)) = Store::load(host, &run) else { continue };
            if runner
                .node
                .trust
                .run_token(&store.token)
                .is_ok_and(|it| caller.person.sees(&it.scope))
            {
                let kind = if store.copy_folder.exists() {
                    "copy"
                } else if store.has(HELD) {
                    "held"
                } else {
                    "undo"
                };
                let in_use = runner.runs.get_live(&run).is_some();
                let own = row(run, kind, &[&store.folder, &store.copy_folder], in_use);
                rows.push(Kept { workspace: spelt(&store.workspace), ..own });
            }
        }
        let homes = homes_of(&host.homes, &caller.person.name);
        for (home, name) in names_in(&homes).map(|name| (homes.join(&name), name)) {
            rows.push(row(format!("{HOME}{name}"), "home", &[&home], is_in_use(&runner, &home)));
        }
        rows.sort_by(|a, b| a.changed.cmp(&b.changed));
        Ok(rows)
    })
    .await
}

pub async fn remove(runner: &Runner, caller: &Caller, id: &str) -> Result<(), Status> {
    let Some(name) = id.strip_prefix(HOME) else {
        let (store, claims, _turn) = open_ended(runner, caller, id, Role::Operator).await?;
        let own = store.clone();
        blocking(move || own.remove()).await?;
        record_removal(runner, caller, (&store, &claims), "what was kept of it was removed").await;
        return Ok(());
    };
    let homes = homes_of(&runner.host.homes, &caller.person.name);
    let home = names_in(&homes).find(|own| own == name).map(|own| homes.join(own));
    let home = home.ok_or_else(|| {
        Status::not_found("you have no kept home of that name; see `redoubt kept list`")
    })?;
    if is_in_use(runner, &home) {
        return Err(Status::failed_precondition("a run has this home; wait for it, or end it"));
    }
    blocking(move || remove_all(&home)).await
}

/// Removes the stores of ended runs that are past the bounds.
pub fn prune(runner: &Runner) {
    for folder in past(&BOUNDS, &runner.host.workspaces, &runner.host.reviews, SystemTime::now()) {
        let _ = remove_all(&folder);
    }
}

/// The oldest, and those with held changes last. The newest stays, and so does each that has a copy.
fn past(bounds: &Bounds, stores: &Path, copies: &Path, now: SystemTime) -> Vec<PathBuf> {
    let ended =
        names_in(stores).filter(|run| !copies.join(run).exists()).map(|run| stores.join(run));
    let dated =
        ended.filter_map(|it| Some((fs::metadata(it.join(HISTORY)).ok()?.modified().ok()?, it)));
    let mut all =
        Vec::from_iter(dated.map(|(time, folder)| (folder.join(HELD).exists(), time, folder)));
    let newest = all.iter().map(|it| it.1).max();
    all.sort_by_key(|(has_held, time, _)| {
        std::cmp::Reverse((Some(*time) == newest, *has_held, *time))
    });
    let (mut runs, mut bytes) = (0, 0);
    let is_past = |(_, time, folder): &(bool, SystemTime, PathBuf)| {
        (runs, bytes) = (runs + 1, bytes + measure(&[folder]).0);
        now.duration_since(*time).is_ok_and(|age| age > bounds.age)
            || runs > 1 && (runs > bounds.runs || bytes > bounds.bytes)
    };
    all.into_iter().filter(is_past).map(|it| it.2).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_first_and_held_changes_last_and_a_live_run_or_a_copy_never() {
        let (folder, now, day) =
            (tempfile::tempdir().unwrap(), SystemTime::now(), Duration::from_secs(24 * 3600));
        let (stores, copies) = (folder.path().join("stores"), folder.path().join("copies"));
        for (days, run) in ["new", "middle", "old", "held", "copy"].into_iter().enumerate() {
            fs::create_dir_all(stores.join(run)).unwrap();
            fs::write(stores.join(run).join("pack"), vec![1; 1 << 20]).unwrap();
            fs::File::create(stores.join(run).join(HISTORY))
                .unwrap()
                .set_modified(now - day * days as u32)
                .unwrap();
        }
        fs::write(stores.join("held").join(HELD), "").unwrap();
        [stores.join("live"), copies.join("copy")]
            .iter()
            .for_each(|it| fs::create_dir_all(it).unwrap());
        let removed = |bounds| {
            Vec::from_iter(
                past(&bounds, &stores, &copies, now)
                    .iter()
                    .map(|it| spelt(it.file_name().unwrap())),
            )
        };
        assert_eq!(removed(BOUNDS), [""; 0]);
        assert_eq!(removed(Bounds { runs: 3, ..BOUNDS }), ["old"]);
        assert_eq!(removed(Bounds { bytes: 5 << 19, ..BOUNDS }), ["middle", "old"]);
        assert_eq!(removed(Bounds { bytes: 0, ..BOUNDS }), ["held", "middle", "old"]);
        assert_eq!(removed(Bounds { age: day * 3 / 2, ..BOUNDS }), ["held", "old"]);
    }
}
