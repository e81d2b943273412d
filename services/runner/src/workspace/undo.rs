//! Puts back what a run changed, wherever nobody has changed it since.

use std::{
    collections::{BTreeSet, HashMap},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use redoubt_proto::UndoResponse;
use redoubt_workspace::{
    Rules,
    journal::Stamp,
    tree::{self, Version, Write, spelt},
};

use super::{
    describe::output_folders,
    history::{Found, History, Made, git_folder, identity, is_an_object},
    selection::Selection,
    store::Store,
};

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// As the run left it, with this stamp by now.
    AsLeft(Option<Stamp>),
    Undone,
    Conflict,
}

pub struct Plan<'a> {
    store: &'a Store,
    history: &'a History,
    rules: Rules,
    /// Git's folders that the run took apart.
    destroyed: BTreeSet<PathBuf>,
    /// For a file that is not kept, where the run moved it to.
    moved: HashMap<&'a Path, &'a Made>,
}

/// What goes back: the last that someone else saved there.
fn target(made: &Made) -> &Found {
    made.between.as_ref().unwrap_or(&made.before)
}

/// Someone else saved it after one of the run's changes, which therefore cannot be taken out of it.
pub fn is_mingled(made: &Made) -> bool {
    made.between.is_some() && git_folder(&made.path).is_none() && made.is_of_a_file()
}

fn is_folder(stamp: Option<Stamp>) -> bool {
    stamp.is_some_and(|it| it.kind().is_dir())
}

impl<'a> Plan<'a> {
    pub fn new(store: &'a Store, history: &'a History) -> Self {
        let all = || history.made.iter();
        let links = all().filter(|it| {
            it.path.ends_with(".git") && it.is_of_a_file() && it.before.stamp.is_some()
        });
        let destroyed = history
            .destroyed
            .iter()
            .cloned()
            .map(PathBuf::from)
            .chain(links.map(|it| it.path.clone()))
            .collect();
        let lost = all()
            .filter(|it| target(it).is_lost())
            .filter_map(|it| Some((target(it).stamp?, &*it.path)));
        let lost = HashMap::<Stamp, &Path>::from_iter(lost);
        let moved = all()
            .filter_map(|it| Some((*lost.get(&it.left?).filter(|from| **from != it.path)?, it)))
            .collect();
        Self { store, history, rules: store.plan.rules(), destroyed, moved }
    }

    pub fn includes(&self, selection: &Selection, made: &Made) -> bool {
        let is_wanted = selection.has(&made.path)
            || is_folder(made.before.stamp) && !is_folder(made.left) && selection.needs(&made.path);
        // With the folder that git keeps its worktrees in.
        let is_destroyed = |it: &PathBuf| made.path.starts_with(it) || it.starts_with(&made.path);
        is_wanted
            && (git_folder(&made.path).is_none()
                || made.is_applied && self.rules.protects(&made.path)
                || self.destroyed.iter().any(is_destroyed)
                || selection.names_git_for(&made.path))
    }

    pub fn leaves_git(&self, selection: &Selection) -> bool {
        self.history.made.iter().any(|it| selection.has(&it.path) && !self.includes(selection, it))
    }

    pub fn is_lost(&self, made: &Made) -> bool {
        target(made).is_lost() && !self.moved.contains_key(&*made.path)
    }

    pub fn state(&self, made: &Made) -> State {
        let (path, wanted) = (&made.path, target(made));
        // The run may have closed the folder above it.
        let present = tree::stamp(path).unwrap_or(made.left);
        if present == made.left {
            return State::AsLeft(present);
        }
        if present == wanted.stamp
            || is_an_object(path) && present.is_some() && wanted.stamp.is_some()
        {
            return State::Undone;
        }
        // Whoever put a folder there has lost nothing if it stays.
        if is_folder(present) && !made.is_of_a_file() {
            return if made.left.is_none() { State::Undone } else { State::Conflict };
        }
        let has = present.and_then(|it| identity(path, &Version::at(path, it).ok()?));
        match has {
            None => State::Conflict,
            has if has == wanted.version(self.store).and_then(|it| identity(path, &it)) => {
                State::Undone
            }
            has if has == made.identity => State::AsLeft(present),
            Some(_) => State::Conflict,
        }
    }

    /// The changes that can be undone, each with what is there now. It notes the others in `answer`.
    fn choose(
        &self,
        selection: &Selection,
        answer: &mut UndoResponse,
    ) -> Vec<(&'a Made, Option<Stamp>)> {
        let (mut chosen, mut in_use) = (Vec::new(), BTreeSet::new());
        for made in self.history.made.iter().filter(|it| self.includes(selection, it)) {
            let (state, name) = (self.state(made), self.store.name(&made.path));
            if state == State::Conflict || is_mingled(made) {
                in_use.extend(git_folder(&made.path));
                answer.conflicts.push(name);
            } else if state != State::Undone && self.is_lost(made) {
                answer.not_kept.push(name);
            }
            if let (State::AsLeft(present), false) = (state, self.is_lost(made)) {
                chosen.push((made, present));
            }
        }
        // Commits that others have made since may need the run's objects.
        let is_made = |git: &Path| {
            self.history.made.iter().any(|it| it.path == git && it.before.stamp.is_none())
        };
        let folders = BTreeSet::from_iter(chosen.iter().filter_map(|it| git_folder(&it.0.path)));
        let unused =
            BTreeSet::from_iter(folders.into_iter().filter(|it| {
                !in_use.contains(it) && (self.destroyed.contains(*it) || is_made(it))
            }));
        let stays = |it: &Made| {
            is_an_object(&it.path)
                && target(it).stamp.is_none()
                && !git_folder(&it.path).is_some_and(|it| unused.contains(it))
        };
        chosen.retain(|(made, _)| !stays(made));
        chosen
    }

    pub fn carry_out(&self, selection: &Selection) -> Result<UndoResponse> {
        let mut answer = UndoResponse {
            workspace: spelt(&self.store.workspace),
            output_folders: output_folders(self.store, self.history, selection),
            left_git: self.leaves_git(selection),
            ..UndoResponse::default()
        };
        let is_known = self.history.made.iter().any(|it| selection.has(&it.path))
            || !answer.output_folders.is_empty();
        ensure!(
            is_known || selection.is_everything(),
            "the run changed nothing at those paths; `redoubt diff` lists what it did"
        );
        let chosen = self.choose(selection, &mut answer);
        let mut jobs = Vec::from_iter(chosen.into_iter().map(|(made, present)| Job {
            made,
            present,
            is_blocked: false,
        }));
        // A large file that the run only moved is the one copy there is.
        let only_copies = HashMap::<&Path, Stamp>::from_iter(
            self.moved.values().filter_map(|it| Some((&*it.path, it.left?))),
        );
        let is_only_copy = |job: &Job| {
            only_copies
                .get(&*job.made.path)
                .is_some_and(|it| tree::stamp(&job.made.path).ok() == Some(Some(*it)))
        };

        for job in jobs.iter_mut().filter(|it| is_folder(it.present)) {
            job.write(job.present.map(|it| Version::folder(it.mode | 0o700)))?;
        }
        for job in jobs.iter_mut().rev().filter(|it| it.is_in_the_way() && !is_only_copy(it)) {
            job.write(None)?;
            // It is tried again once what the run moved into it has gone back.
            job.is_blocked &= !(is_folder(job.present) && target(job.made).stamp.is_none());
        }
        for job in
            jobs.iter_mut().filter(|it| is_folder(target(it.made).stamp) && it.present.is_none())
        {
            job.write(Some(Version::folder(0o700)))?;
        }
        for job in jobs.iter_mut().filter(|it| target(it.made).is_lost()) {
            let from = self.moved.get(&*job.made.path).filter(|it| it.as_left().is_some());
            job.is_blocked |= from.is_none() || is_only_copy(job);
            job.write(None)?;
            job.is_blocked = job.is_blocked
                || !from.map_or(Ok(false), |it| tree::rename(&it.path, &job.made.path))?;
        }
        // The innermost first, so that a folder is empty by its turn, and is closed only once it is filled.
        for job in jobs.iter_mut().rev().filter(|it| !target(it.made).is_lost()) {
            if only_copies.contains_key(&*job.made.path) {
                job.is_blocked |= is_only_copy(job);
                job.present =
                    job.present.filter(|_| tree::stamp(&job.made.path).ok() != Some(None));
            }
            job.write(target(job.made).version(self.store))?;
        }
        for Job { made, is_blocked, .. } in jobs {
            let name = self.store.name(&made.path);
            match is_blocked {
                false => answer.undone.push(name),
                // It holds something that stays.
                true if is_folder(made.left) && made.before.stamp.is_none() => {}
                true => answer.conflicts.extend((!is_mingled(made)).then_some(name)),
            }
        }
        Ok(answer)
    }
}

struct Job<'a> {
    made: &'a Made,
    present: Option<Stamp>,
    is_blocked: bool,
}

impl Job<'_> {
    /// It is to go, or to give way to another kind of thing.
    fn is_in_the_way(&self) -> bool {
        let wanted = target(self.made).stamp;
        self.present.is_some() && (wanted.is_none() || is_folder(self.present) != is_folder(wanted))
    }

    fn write(&mut self, new: Option<Version>) -> Result<()> {
        if self.is_blocked || self.present.is_none() && new.is_none() {
            return Ok(());
        }
        let path = &self.made.path;
        let write = Write { path: path.clone(), expected: self.present, new };
        let is_the_same_file =
            self.present.zip(target(self.made).stamp).is_some_and(|(a, b)| a.inode == b.inode);
        self.is_blocked = !(is_the_same_file && write.make_for_all_its_names()? || write.make()?);
        self.present = tree::stamp(path).unwrap_or(self.present);
        Ok(())
    }
}
