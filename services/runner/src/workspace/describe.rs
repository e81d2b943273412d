//! Changes as `redoubt diff` shows them.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use redoubt_proto::{Change, Changes};
use redoubt_workspace::tree::{Entry, Version, spelt};
use serde_json::{Value, json};
use similar::TextDiff;

use super::{
    history::{History, Made, git_folder},
    selection::Selection,
    step::{Step, find_conflicts_among, held_back},
    store::Store,
    undo::{self, State},
};

const MAX_PATCH_BYTES: usize = 4 << 20;
/// After this, patches are correct but no longer the shortest.
const DIFF_LIMIT: Duration = Duration::from_secs(10);

pub fn word_for(existed: bool, exists: bool) -> &'static str {
    match (existed, exists) {
        (false, _) => "added",
        (_, false) => "deleted",
        _ => "modified",
    }
}

pub struct Patcher {
    deadline: Instant,
    room: usize,
}

impl Default for Patcher {
    fn default() -> Self {
        Self { deadline: Instant::now() + DIFF_LIMIT, room: MAX_PATCH_BYTES }
    }
}

/// Empty for what is not a file, and `None` for a file that cannot be shown as text.
fn text_of(version: &Option<Version>) -> Option<String> {
    match version.as_ref().filter(|it| it.kind().is_file()) {
        Some(file) => String::from_utf8(file.small()?).ok().filter(|it| !it.contains('\0')),
        None => Some(String::new()),
    }
}

impl Patcher {
    fn patch(&mut self, old: &Option<Version>, new: &Option<Version>) -> Option<String> {
        let (old, new) = (text_of(old)?, text_of(new)?);
        let patch = TextDiff::configure()
            .deadline(self.deadline)
            .diff_lines(&old, &new)
            .unified_diff()
            .to_string();
        self.room = self.room.checked_sub(patch.len())?;
        Some(patch)
    }

    /// What the run has is shown as it is, so that it can hide nothing from whoever approves it.
    pub fn held(&mut self, name: String, step: &Step) -> Change {
        Change {
            path: name,
            change: word_for(step.existed, step.after.is_some()).into(),
            entry: step.entry.as_ref().map(Entry::to_string).unwrap_or_default(),
            patch: self.patch(&step.seen, &step.after),
            conflict: step.conflict,
            drops_credentials: step.drops_credentials,
            has_placeholder: step.has_placeholder,
            ..Change::default()
        }
    }
}

/// For the ledger.
pub fn row(it: &Change) -> Value {
    json!({ "path": it.path, "change": it.change, "entry": it.entry, "patch": it.patch })
}

/// What is held back at those paths, with the folders that it needs, and how much else is.
pub fn selected_steps(
    store: &Store,
    history: &History,
    selection: &Selection,
) -> Result<(Vec<Step>, usize)> {
    let is_wanted =
        |it: &Step| selection.has(&it.path) || it.is_a_folder() && selection.needs(&it.path);
    let (mut steps, others): (Vec<_>, Vec<_>) =
        held_back(store, history)?.into_iter().partition(is_wanted);
    find_conflicts_among(&mut steps).map(|()| (steps, others.len()))
}

/// Only what is held back.
pub fn held(store: &Store, steps: &[Step], patcher: &mut Patcher) -> Result<Changes> {
    let written =
        Vec::from_iter(steps.iter().map(|it| (it.path.as_os_str(), it.existed, &it.entry)));
    let (git, source): (Vec<_>, Vec<_>) =
        steps.iter().partition(|it| git_folder(&it.path).is_some());
    Ok(Changes {
        workspace: spelt(&store.workspace),
        digest: redoubt_model::digest(serde_json::to_vec(&written)?),
        changes: source
            .into_iter()
            .chain(git)
            .map(|it| patcher.held(store.name(&it.path), it))
            .collect(),
        ..Changes::default()
    })
}

pub fn all(store: &Store, selection: &Selection) -> Result<Changes> {
    let (history, mut patcher) = (History::of(store)?, Patcher::default());
    let steps = selected_steps(store, &history, selection)?.0;
    let (held, masks, plan) = (
        held(store, &steps, &mut patcher)?,
        history.masks(store),
        undo::Plan::new(store, &history),
    );
    let paths = history.made.iter().map(|it| &it.path).chain(steps.iter().map(|it| &it.path));
    let parents = BTreeSet::<&Path>::from_iter(paths.filter_map(|it| it.parent()));
    // A folder that came or went is told by what is in it.
    let is_told =
        |it: &&Made| it.is_of_a_file() || it.change() == "modified" || !parents.contains(&*it.path);
    let change = |made: &Made| {
        let state = plan.state(made);
        let after = made.left.and_then(|left| {
            made.text.as_ref().map(|it| store.version(left.mode, it)).or_else(|| made.as_left())
        });
        let is_known = !made.before.is_lost()
            && (after.is_some() || made.left.is_none_or(|it| !it.kind().is_file()));
        let [before, after] = masks.for_people(&made.path, [made.before.version(store), after]);
        Change {
            path: store.name(&made.path),
            change: made.change().into(),
            entry: made.entries[1].as_ref().map(Entry::to_string).unwrap_or_default(),
            patch: is_known.then(|| patcher.patch(&before, &after)).flatten(),
            conflict: state == State::Conflict || undo::is_mingled(made),
            not_kept: plan.is_lost(made),
            undone: state == State::Undone && !undo::is_mingled(made),
            ..Change::default()
        }
    };
    let made = history
        .made
        .iter()
        .filter(|it| plan.includes(selection, it))
        .filter(is_told)
        .map(change)
        .collect();
    Ok(Changes {
        made,
        output_folders: output_folders(store, &history, selection),
        changed_git: plan.leaves_git(selection),
        ..held
    })
}

pub fn output_folders(store: &Store, history: &History, selection: &Selection) -> Vec<String> {
    let folders = history.outputs.iter().cloned().map(PathBuf::from);
    folders
        .filter(|it| selection.has(it) || selection.needs(it))
        .map(|it| store.name(&it))
        .collect()
}
