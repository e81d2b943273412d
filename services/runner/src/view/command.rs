//! Follows a command through links and `#!` lines, to say what a sandbox needs to run it.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::{
    View, installation,
    resolve::{Resolved, resolve, start_of},
};

const MAX_INTERPRETERS: usize = 5;

pub enum Found {
    Runnable,
    /// Not on the host either.
    Missing,
    /// The caller's own command needs these read grants.
    Hidden {
        grants: Vec<PathBuf>,
        /// Whether the sandbox has another of the same name, further along `PATH`.
        stand_in: bool,
    },
}

impl View {
    pub fn find(&self, program: &str, path: &str) -> Found {
        let Some(own) = self.follow(program, path, |_| true) else { return Found::Missing };
        if own.iter().all(|step| self.can_run(step)) {
            return Found::Runnable;
        }
        let visible = self.follow(program, path, |step| self.reaches(step));
        Found::Hidden {
            grants: self.grants_for(&own),
            stand_in: visible.is_some_and(|it| it.iter().all(|step| self.can_run(step))),
        }
    }

    /// The program and each interpreter behind it. A search of `PATH` takes the first that `fits`.
    pub(super) fn follow(
        &self,
        program: &str,
        path: &str,
        fits: impl Fn(&Resolved) -> bool,
    ) -> Option<Vec<Resolved>> {
        let locate = |name: &str| {
            if name.contains('/') {
                return resolve(&self.working_directory.join(name)).ok();
            }
            let candidates =
                path.split(':').map(|folder| self.working_directory.join(folder).join(name));
            candidates.filter(|it| is_program(it)).filter_map(|it| resolve(&it).ok()).find(&fits)
        };
        let mut steps = vec![locate(program)?];
        for _ in 0..MAX_INTERPRETERS {
            let script = &steps.last()?.path;
            let mut next: Vec<_> =
                interpreters(script).iter().filter_map(|name| locate(name)).collect();
            // Where a path is long, Python's installers start a script through `sh` instead.
            if !next.is_empty() {
                next.extend(
                    virtual_environment(script)
                        .and_then(|root| resolve(&root.join("bin/python")).ok()),
                );
            }
            if script.parent().is_some_and(|folder| folder.ends_with("pnpm")) {
                next.extend(locate("node"));
            }
            if next.is_empty() {
                break;
            }
            steps.extend(next);
        }
        Some(steps)
    }

    fn reaches(&self, step: &Resolved) -> bool {
        step.locations().all(|path| self.shows(path))
    }

    fn can_run(&self, step: &Resolved) -> bool {
        self.reaches(step)
            && step.locations().filter_map(virtual_environment).all(|root| self.shows(root))
    }

    pub(super) fn grants_for(&self, steps: &[Resolved]) -> Vec<PathBuf> {
        let mut grants: Vec<PathBuf> = Vec::new();
        for step in steps {
            grants.extend(step.locations().filter_map(virtual_environment).map(Path::to_owned));
            if !self.shows(&step.path) {
                grants.extend(installation::parts(&step.path, &self.home));
            }
            grants.extend(user_site_packages(&step.path));
        }
        grants.retain(|grant| !self.shows(grant));
        grants.sort();
        grants.dedup_by(|inner, outer| inner.starts_with(outer));
        // A grant of a path through a link brings the link along, and not the folder around it.
        let covered =
            |path: &Path| self.shows(path) || grants.iter().any(|grant| path.starts_with(grant));
        let first_hidden_link = |step: &Resolved| {
            Some(step.links.iter().find(|link| !covered(&link.path))?.onward.clone())
        };
        let mut through_links: Vec<_> = steps.iter().filter_map(first_hidden_link).collect();
        through_links.dedup();
        [grants, through_links].concat()
    }
}

pub(super) fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn virtual_environment(program: &Path) -> Option<&Path> {
    program.parent()?.parent().filter(|root| root.join("pyvenv.cfg").is_file())
}

/// Where `pip install --user` put the modules of a script in `~/.local/bin`.
fn user_site_packages(script: &Path) -> Vec<PathBuf> {
    let from_pip =
        |folder: &&Path| folder.ends_with(".local/bin") && first_line(script).contains("python");
    let Some(folder) = script.parent().filter(from_pip) else { return Vec::new() };
    let pythons = fs::read_dir(folder.with_file_name("lib")).into_iter().flatten().flatten();
    pythons
        .map(|python| python.path().join("site-packages"))
        .filter(|packages| packages.is_dir())
        .collect()
}

fn first_line(path: &Path) -> String {
    start_of(path).lines().next().unwrap_or_default().to_owned()
}

/// The program on a script's `#!` line, the one that it names if it is `env`, and for a wrapper the one
/// that it hands over to.
pub(super) fn interpreters(script: &Path) -> Vec<String> {
    let start = start_of(script);
    let mut words = start
        .lines()
        .next()
        .and_then(|line| line.strip_prefix("#!"))
        .unwrap_or_default()
        .split_whitespace();
    let Some(first) = words.next() else { return Vec::new() };
    let named = words
        .find(|word| !word.starts_with('-') && !word.contains('='))
        .filter(|_| first.ends_with("/env"));
    let command = start.lines().find_map(|line| shlex::split(line.trim().strip_prefix("exec ")?));
    let wrapped =
        command.and_then(|words| words.into_iter().next()).filter(|word| word.starts_with('/'));
    [first].into_iter().chain(named).map(str::to_owned).chain(wrapped).collect()
}
