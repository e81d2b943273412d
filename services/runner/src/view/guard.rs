//! What a sandbox's guard is told of its view.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use redoubt_init::protocol::{Access, GuardPlan};
use redoubt_model::profile::Filesystem;

use super::{Place, View};
use crate::workspace::{copy::first_masked, selection::plain};

impl View {
    /// One with a `/` in it is from the working directory and from the workspace.
    fn anchored(&self, globs: &[String]) -> Vec<String> {
        let forms = |glob: &String| {
            let glob = glob.trim_end_matches('/');
            if !glob.contains('/') || glob.starts_with("**/") {
                return vec![glob.to_owned()];
            }
            let mut paths = vec![self.absolute(glob)];
            paths.extend((!glob.starts_with("~/")).then(|| self.workspace.join(glob)));
            Vec::from_iter(paths.iter().map(|it| plain(it).to_string_lossy().into_owned()))
        };
        globs.iter().flat_map(forms).collect()
    }

    /// Once the grants are made, and before anything else gets a mount of its own.
    pub(super) fn plan_guard(&mut self, files: &Filesystem, to_be_made: &[String]) -> Result<()> {
        self.guard.home.clone_from(&self.home);
        (self.guard.protect, self.guard.hide) =
            (self.anchored(&files.protect), self.anchored(&files.hide));
        self.guard.lifted = self.grants().filter(|it| it.1).map(|it| it.0.to_owned()).collect();
        // With a mount of its own, a file could not be saved by rename.
        for file in self.guard.lifted.clone() {
            if !file.is_dir() && file.parent().is_some_and(|folder| self.may_write(folder)) {
                self.places.remove(&file);
            }
        }
        for path in Vec::from_iter(to_be_made.iter().map(|it| plain(&self.absolute(it)))) {
            ensure!(
                self.may_write(&path),
                "cannot grant {}; check the path, or make it first",
                path.display()
            );
            self.guard.lifted.push(path);
        }
        Ok(())
    }

    /// The paths that `write` names or stands for.
    pub fn named_for_writing(&self) -> &[PathBuf] {
        &self.guard.lifted
    }

    pub fn protect(&mut self, paths: &[String]) {
        self.guard.protected_paths.extend(paths.iter().map(PathBuf::from));
    }

    /// The grants that have the user's own files, and not their tools.
    fn users_grants(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.grants().filter(|(path, _)| !self.tools.contains(*path))
    }

    pub fn needs_guard(&self) -> bool {
        self.users_grants().next().is_some()
    }

    pub fn has_guard(&self) -> bool {
        self.can_guard && self.needs_guard()
    }

    pub fn guard_plan(&self) -> GuardPlan {
        let mut places: Vec<(PathBuf, Access)> = Vec::new();
        for (path, place) in &self.places {
            let access = match place {
                Place::Link(_) => continue,
                Place::Host { .. } if self.tools.contains(path) || self.in_copy(path).is_some() => {
                    Access::Own
                }
                Place::Host { granted: true, writable: true, .. } => Access::Write,
                Place::Host { granted: true, .. } => Access::Read,
                Place::Masked => Access::Withheld,
                _ => Access::Own,
            };
            if access != Access::Own || places.iter().any(|(above, _)| path.starts_with(above)) {
                places.push((path.clone(), access));
            }
        }
        GuardPlan { places, ..self.guard.clone() }
    }

    /// With no guard, a sandbox may have only copies, files that are named, and read-only folders in which there is nothing to mask.
    pub fn refuse_what_needs_a_guard(&self, cause: &str) -> Result<()> {
        let plan = self.guard_plan();
        let inner = Vec::from_iter(plan.places.iter().map(|it| it.0.clone()));
        for (path, access) in &plan.places {
            let skipped = Vec::from_iter(inner.iter().filter(|it| *it != path).cloned());
            match access {
                Access::Write if path.is_dir() => bail!(
                    "{} cannot be protected here, since {cause}. Only the workspace can be written, as a private copy",
                    path.display()
                ),
                Access::Read | Access::Write
                    if let Some(file) = first_masked(&plan, path, &skipped) =>
                {
                    bail!(
                        "{} cannot be masked here, since {cause}. Grant less, or name it in --read to show it as it is",
                        file.display()
                    )
                }
                _ => {}
            }
        }
        Ok(())
    }
}
