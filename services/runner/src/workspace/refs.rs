//! Where a run has moved git's refs from and to, read from their files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use redoubt_proto::MovedRefs;
use redoubt_workspace::tree::read_start;

use super::{
    history::{Made, git_folder},
    store::Store,
};

const MAX_REPOSITORIES: usize = 20;
const MAX_IDS: usize = 2000;
const MAX_FILE_BYTES: u64 = 16 << 20;
const PACKED: &str = "packed-refs";

/// The ids in one ref's file or in `packed-refs`, each with whether it is a remote's.
fn ids(path: &Path, text: &[u8]) -> Vec<(String, bool)> {
    let is_remote = path.to_string_lossy().contains("/refs/remotes/");
    let own = |line: &str| {
        let (id, name) = line.split_once(' ').unwrap_or((line, ""));
        let is_an_id = [40, 64].contains(&id.len()) && id.bytes().all(|it| it.is_ascii_hexdigit());
        is_an_id.then(|| (id.to_owned(), is_remote || name.starts_with("refs/remotes/")))
    };
    String::from_utf8_lossy(text).lines().filter_map(own).collect()
}

fn ids_now(path: &Path) -> Vec<(String, bool)> {
    ids(path, &read_start(path, MAX_FILE_BYTES).unwrap_or_default())
}

/// The folder with the objects, if `path` is one of its refs.
fn repository_of(path: &Path) -> Option<&Path> {
    let inside = path.strip_prefix(git_folder(path)?).ok()?;
    let is_a_ref =
        inside.iter().any(|it| it == "refs") || path.ends_with("HEAD") || path.ends_with(PACKED);
    (is_a_ref && !inside.starts_with("logs"))
        .then(|| path.ancestors().find(|it| it.join("objects").is_dir()))?
}

pub fn moved(store: &Store, made: &[Made]) -> Vec<MovedRefs> {
    let mut changed: BTreeMap<&Path, Vec<&Made>> = BTreeMap::new();
    for it in made.iter().filter(|it| it.is_of_a_file()) {
        repository_of(&it.path)
            .into_iter()
            .for_each(|folder| changed.entry(folder).or_default().push(it));
    }
    let of_one = |(folder, changed): (&Path, Vec<&Made>)| {
        let paths = BTreeSet::from_iter(changed.iter().map(|it| &it.path));
        let before = changed
            .iter()
            .filter_map(|it| Some(ids(&it.path, &it.before.version(store)?.content.read().ok()?)));
        let loose = walkdir::WalkDir::new(folder.join("refs"))
            .into_iter()
            .flatten()
            .take(MAX_IDS)
            .map(|it| it.into_path());
        let unchanged = [folder.join("HEAD"), folder.join(PACKED)]
            .into_iter()
            .chain(loose)
            .filter(|it| !paths.contains(it));
        let mut old =
            Vec::from_iter(before.chain(unchanged.map(|it| ids_now(&it))).flatten().map(|it| it.0));
        let (remote, own): (Vec<_>, Vec<_>) =
            paths.iter().flat_map(|it| ids_now(it)).partition(|it| it.1);
        // What a clone brought is not the run's work.
        if old.is_empty() {
            old.extend(remote.into_iter().map(|it| it.0));
        }
        let new = &BTreeSet::from_iter(own.into_iter().map(|it| it.0))
            - &BTreeSet::from_iter(old.iter().cloned());
        old.truncate(MAX_IDS);
        let new = Vec::from_iter(new.into_iter().take(MAX_IDS));
        (!new.is_empty()).then(|| MovedRefs {
            git_folder: folder.to_string_lossy().into(),
            old,
            new,
        })
    };
    changed.into_iter().filter_map(of_one).take(MAX_REPOSITORIES).collect()
}

/// The branches, tags and stashes that the run has deleted, each with its repository.
pub fn deleted<'a>(store: &Store, made: &'a [Made]) -> BTreeSet<(&'a Path, String)> {
    let packed = |text: Vec<u8>| {
        let text = String::from_utf8_lossy(&text).into_owned();
        BTreeSet::from_iter(
            text.lines().filter_map(|line| Some(line.split_once(' ')?.1.to_owned())),
        )
    };
    let (mut deleted, mut packed_now) = (BTreeSet::new(), BTreeMap::new());
    for it in made.iter().filter(|it| it.is_of_a_file() && it.before.stamp.is_some()) {
        let Some(folder) = repository_of(&it.path) else { continue };
        let names = match it.path.ends_with(PACKED) {
            true => packed(
                it.before.version(store).and_then(|it| it.content.read().ok()).unwrap_or_default(),
            ),
            false => BTreeSet::from_iter(
                it.path.strip_prefix(folder).map(|it| it.to_string_lossy().into_owned()),
            ),
        };
        let now = packed_now.entry(folder).or_insert_with(|| {
            packed(read_start(&folder.join(PACKED), MAX_FILE_BYTES).unwrap_or_default())
        });
        let is_the_users = |name: &String| {
            ["refs/heads/", "refs/tags/", "refs/stash"].iter().any(|it| name.starts_with(it))
        };
        let is_gone = |name: &String| !now.contains(name) && !folder.join(name).exists();
        deleted.extend(
            names.into_iter().filter(is_the_users).filter(is_gone).map(|name| (folder, name)),
        );
    }
    deleted
}
