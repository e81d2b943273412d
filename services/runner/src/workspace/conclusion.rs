//! At a run's end: the record of its files, and the summary of them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use redoubt_chassis::Node;
use redoubt_chassis::files::remove_all;
use redoubt_model::record::{Record, kind};
use redoubt_proto::FileSummary;
use redoubt_workspace::{
    is_build_script,
    tree::{Entry, spelt},
};
use serde_json::{Value, json};

use super::{
    describe::{output_folders, word_for},
    history::{History, git_folder, is_an_index, is_an_object},
    refs,
    selection::Selection,
    step::{Step, held_back},
    store::Store,
    undo::Plan,
};

const FILES_IN_A_RECORD: usize = 1000;
/// For one run, so that the queue for the ledger keeps room for others.
const MAX_RECORDED_BYTES: usize = 20 << 20;
/// Of the names in each list of a summary.
const MAX_NAMED: usize = 20;

#[derive(Default)]
pub struct Conclusion {
    pub records: Vec<Record>,
    pub summary: Option<FileSummary>,
    pub has_held: bool,
    pub notes: Vec<String>,
}

fn digest(entry: &Option<Entry>) -> Option<String> {
    match entry.as_ref()? {
        Entry::File { digest, .. } => Some(digest.clone()),
        Entry::Link(target) => Some(redoubt_model::digest(target.as_encoded_bytes())),
        Entry::Folder => None,
    }
}

fn is_of_a_file(step: &&Step) -> bool {
    [&step.seen, &step.after].into_iter().flatten().any(|it| !it.kind().is_dir())
}

/// Git's own come last. Its objects are named by their digests already, and its index follows from the rest.
fn rows(store: &Store, history: &History, steps: &[Step]) -> Vec<Value> {
    let row = |path: &Path, change: &str, entries: [&Option<Entry>; 2], held: bool| {
        let [before, after] = entries.map(digest);
        let row = json!({ "path": store.name(path), "change": change, "before": before, "after": after, "held": held });
        (!is_an_object(path) && !is_an_index(path)).then(|| (git_folder(path).is_some(), row))
    };
    let made = history.made.iter().filter(|it| it.is_of_a_file());
    let made = made.filter_map(|it| row(&it.path, it.change(), it.entries.each_ref(), false));
    let held = steps.iter().filter(is_of_a_file).filter_map(|it| {
        let before = it.seen.as_ref().and_then(|seen| seen.entry().ok()?);
        row(&it.path, word_for(it.existed, it.after.is_some()), [&before, &it.entry], true)
    });
    let mut rows = Vec::from_iter(made.chain(held));
    rows.sort_by_key(|(is_gits, _)| *is_gits);
    rows.into_iter().map(|(_, row)| row).collect()
}

fn records(node: &Node, store: &Store, history: &History, steps: &[Step]) -> Result<Vec<Record>> {
    let (mut rows, claims) = (rows(store, history, steps), node.trust.run_token(&store.token)?);
    let (all, mut room) = (rows.len(), MAX_RECORDED_BYTES);
    rows.retain(|row| room.checked_sub(row.to_string().len()).map(|left| room = left).is_some());
    let mut notes = history.notes.clone();
    notes.extend(
        (all > rows.len())
            .then(|| format!("{} more files changed than the record holds", all - rows.len())),
    );
    let mut outputs = output_folders(store, history, &Selection::default());
    outputs.truncate(FILES_IN_A_RECORD);
    let parts = rows
        .chunks(FILES_IN_A_RECORD)
        .chain((rows.is_empty() && !outputs.is_empty()).then_some(&[][..]));
    let record = |files: &[Value]| {
        let held = files.iter().filter(|it| it["held"] == true).count();
        let record = node.recorder.record(kind::FILES, &spelt(&store.workspace)).in_run(&claims);
        let record = record.with("changed", files.len() - held).with("held", held);
        let record = if notes.is_empty() {
            record
        } else {
            record.with("notes", std::mem::take(&mut notes))
        };
        record.with_content(
            &json!({ "files": files, "output_folders": std::mem::take(&mut outputs) }),
        )
    };
    Ok(parts.map(record).collect())
}

fn summary(store: &Store, history: &History, steps: &[Step]) -> FileSummary {
    let (plan, everything) = (Plan::new(store, history), Selection::default());
    let made = Vec::from_iter(
        history.made.iter().filter(|it| it.is_of_a_file() && plan.includes(&everything, it)),
    );
    let names = |paths: &mut dyn Iterator<Item = &PathBuf>| {
        Vec::from_iter(paths.take(MAX_NAMED).map(|it| store.name(it)))
    };
    let mut scripts = made
        .iter()
        .filter(|it| it.left.is_some())
        .map(|it| &it.path)
        .filter(|it| is_build_script(&store.name(it)));
    let is_copy = store.copy_folder.exists();
    let held =
        Vec::from_iter(steps.iter().filter(|it| is_copy || is_of_a_file(it)).map(|it| &it.path));
    // Every git command reads the config, and seldom for its credentials.
    let masked = Vec::from_iter(
        history.masked.iter().cloned().map(PathBuf::from).filter(|it| git_folder(it).is_none()),
    );
    let named = store.plan.protected_paths.iter().map(|it| it.to_string_lossy().into_owned());
    let destroyed = Vec::from_iter(history.destroyed.iter().cloned().map(PathBuf::from));
    let deleted_refs = refs::deleted(store, &history.made).into_iter();
    let deleted_refs =
        deleted_refs.filter(|(folder, _)| !destroyed.iter().any(|it| folder.starts_with(it)));
    FileSummary {
        workspace: spelt(&store.workspace),
        changed: made.len() as u64,
        not_kept: made.iter().filter(|it| plan.is_lost(it)).count() as u64,
        is_copy,
        held_count: held.len() as u64,
        held: names(&mut held.into_iter()),
        build_scripts: names(&mut scripts),
        masked: names(&mut masked.iter()),
        repositories: refs::moved(store, &history.made),
        deleted_repositories: names(&mut destroyed.iter().filter(|it| it.ends_with(".git"))),
        deleted_refs: Vec::from_iter(
            deleted_refs.take(MAX_NAMED).map(|(folder, name)| store.name(&folder.join(name))),
        ),
        protect: store.plan.protect.iter().cloned().chain(named).collect(),
    }
}

/// For a run none of whose processes is left. What is of no more use is removed.
pub fn conclude(node: &Node, store: &Store) -> Result<Conclusion> {
    let mut history = History::from_journals(store, true)?;
    let steps = match held_back(store, &history) {
        Ok(steps) => steps,
        // It is kept, and `diff` says what is wrong with it.
        Err(error) => {
            let records = records(node, store, &history, &[])?;
            history.save(store)?;
            return Ok(Conclusion {
                records,
                has_held: true,
                notes: vec![format!("{error:#}")],
                ..Conclusion::default()
            });
        }
    };
    if steps.is_empty() && store.copy_folder.exists() {
        remove_all(&store.copy_folder)?;
    }
    history.held.retain(|held| steps.binary_search_by(|it| it.path.cmp(&held.path)).is_ok());
    let has_news = !(history.made.is_empty() && steps.is_empty() && history.masked.is_empty());
    let (records, summary) = (
        records(node, store, &history, &steps)?,
        has_news.then(|| summary(store, &history, &steps)),
    );
    history.save(store)?;
    Ok(Conclusion { records, summary, has_held: !steps.is_empty(), notes: history.notes })
}
