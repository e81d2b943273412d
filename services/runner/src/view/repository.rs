//! The git repository around the working directory. Its files may be an earlier run's or a stranger's,
//! so a folder outside counts as the repository's only if that folder itself says so.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use redoubt_chassis::files;

use super::{Place, View, installation::entries, provenance::is_hidden_in, resolve::start_of};

const MAX_WORKTREES: usize = 512;

impl View {
    /// The top of the checkout that the working directory lies in.
    fn checkout(&self) -> Option<PathBuf> {
        let owner = |folder: &Path| fs::metadata(folder).map(|found| found.uid()).ok();
        let top = (self.working_directory.ancestors())
            .take_while(|folder| !self.is_too_wide(folder))
            .find(|folder| is_checkout(folder))?;
        (owner(top) == owner(&self.working_directory)).then(|| top.to_owned())
    }

    /// Gives the repository the rights that the working directory has, unless a grant already says what
    /// they are. A reviewed run changes nothing but its copy, and so only reads the rest.
    pub(super) fn grant_repository(&mut self, is_reviewed: bool) -> Result<()> {
        let here = self.working_directory.clone();
        let Some(top) = self.checkout().filter(|_| self.shows(&here)) else { return Ok(()) };
        let writable = self.may_write(&here) && !is_reviewed;
        // People keep ~/.config and its kin under git, and a run in one corner is not meant to have it all.
        let holds_settings = is_hidden_in(&top, &self.home);
        if !self.shows(&top) {
            if holds_settings || top == Path::new("/tmp") || top == Path::new("/var/tmp") {
                return Ok(());
            }
            if writable {
                // Nothing can be renamed across the edge of a mount.
                self.places.remove(&here);
            }
            self.show(&top, writable, true)?;
            self.widened_to.extend(writable.then(|| top.clone()));
        }
        if let Some(folder) = git_folder_outside(&top)
            && !self.shows(&folder)
            && !self.is_masked(&folder)
        {
            self.show(&folder, writable, true)?;
            self.widened_to.extend(writable.then_some(folder));
        }
        self.workspace = top;
        Ok(())
    }

    /// A copy cannot have git's folder if that lies outside it, so the run only reads that.
    pub fn narrow_to_the_workspace(&mut self) {
        for folder in self.widened_to.iter().filter(|it| **it != self.workspace) {
            if let Some(Place::Host { writable, .. }) = self.places.get_mut(folder) {
                *writable = false;
            }
        }
    }

    /// Git takes a worktree whose `.git` it cannot see for deleted, and `git gc` then deletes its index
    /// and its HEAD. An empty file in that place keeps it, and lets git do nothing there.
    pub(super) fn stand_in_for_other_worktrees(&mut self) {
        let Some(top) = self.checkout() else { return };
        let all = git_folder_outside(&top).unwrap_or(top.join(".git")).join("worktrees");
        if !self.may_write(&all) {
            return;
        }
        for own in entries(&all).take(MAX_WORKTREES).map(|entry| entry.path()) {
            let is_its_own = |file: &PathBuf| {
                file.ends_with(".git") && path_in(file, "gitdir: ").as_ref() == Some(&own)
            };
            if let Some(file) = path_in(&own.join("gitdir"), "").filter(is_its_own)
                && !self.shows(&file)
                && !self.is_masked(&file)
            {
                self.places.insert(file, Place::Given("".into()));
            }
        }
    }

    /// What git would write to from the working directory, if the run cannot see it.
    pub fn missing_repository(&self) -> Option<PathBuf> {
        let top = self.checkout()?;
        if !self.shows(&top) {
            return self.may_write(&self.working_directory).then_some(top);
        }
        git_folder_outside(&top).filter(|folder| !self.shows(folder))
    }
}

/// Whether a run in `here` may be given more of its repository than it was granted.
///
/// A run in a checkout that lies in another could delete its own `.git`, so that the next run got the
/// outer one. Such checkouts are therefore marked in `marks`. And git's folder would give away a holdout
/// that is committed.
pub fn may_widen(here: &Path, marks: &Path, holdouts: &[String]) -> bool {
    let here = here.canonicalize().unwrap_or_else(|_| here.into());
    let mark =
        |folder: &Path| marks.join(redoubt_model::digest(folder.as_os_str().as_encoded_bytes()));
    let mut checkouts = here.ancestors().filter(|folder| is_checkout(folder));
    let Some(top) = checkouts.next() else { return true };
    let is_marked =
        checkouts.next().is_none() || mark(top).exists() || files::replace(&mark(top), "").is_ok();
    let main = git_folder_outside(top).and_then(|folder| Some(folder.parent()?.to_owned()));
    let is_in_repository =
        |holdout: &Path| holdout.starts_with(top) || main.iter().any(|it| holdout.starts_with(it));
    is_marked
        && !here.ancestors().take_while(|folder| *folder != top).any(|folder| mark(folder).exists())
        && !holdouts.iter().any(|holdout| is_in_repository(holdout.as_ref()))
}

fn is_checkout(folder: &Path) -> bool {
    let git = folder.join(".git");
    git.join("HEAD").exists() || git.is_file()
}

fn path_in(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = start_of(file);
    let named = text.lines().find_map(|line| line.trim().strip_prefix(prefix))?;
    file.parent()?.join(named.trim_matches('"')).canonicalize().ok()
}

/// For a linked worktree or a submodule, the folder that holds its objects.
fn git_folder_outside(top: &Path) -> Option<PathBuf> {
    let own = path_in(&top.join(".git"), "gitdir: ").filter(|own| !own.starts_with(top))?;
    let folder = if path_in(&own.join("gitdir"), "") == Some(top.join(".git")) {
        own.parent().filter(|all| all.ends_with("worktrees"))?.parent()?
    } else {
        // A checkout can hold a folder that looks like git's, but none beneath `.git`.
        let is_a_module = own.ancestors().any(|folder| folder.ends_with(".git"));
        (is_a_module && path_in(&own.join("config"), "worktree = ")? == top).then_some(&*own)?
    };
    folder.join("objects").is_dir().then(|| folder.to_owned())
}
