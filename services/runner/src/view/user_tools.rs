//! `user_tools`: shows the command's installation, and the toolchains on the launcher's `PATH`.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use redoubt_model::text::inert;

use super::{
    Place, View,
    command::{interpreters, is_program},
    installation::{self, Sorted, entries},
    plan::NEVER_GRANTED,
    provenance::leaves_a_project,
    resolve::{Link, Resolved, resolve, start_of},
};

/// Variables that say where a toolchain is, or which to use.
pub const TOOL_VARIABLES: [&str; 21] = [
    "ASDF_DATA_DIR",
    "ASDF_DIR",
    "BUN_INSTALL",
    "CONDA_DEFAULT_ENV",
    "CONDA_PREFIX",
    "DOTNET_ROOT",
    "GOROOT",
    "GOTOOLCHAIN",
    "JAVA_HOME",
    "MISE_DATA_DIR",
    "PNPM_HOME",
    "PYENV_ROOT",
    "PYENV_VERSION",
    "RBENV_ROOT",
    "RBENV_VERSION",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "TERMINFO",
    "UV_PYTHON_INSTALL_DIR",
    "VIRTUAL_ENV",
    "VOLTA_HOME",
];
/// What programs keep apart from their own folders: a variable that moves it, its usual place in the
/// home, and its parts. No `PATH` leads to these.
const KEPT_APART: [(&str, &str, &[&str]); 3] = [
    ("RUSTUP_HOME", ".rustup", &["toolchains", "update-hashes", "settings.toml"]),
    ("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python", &[""]),
    ("TERMINFO", ".terminfo", &[""]),
];
/// Where the system's own programs are too many to follow, and are in `/usr` anyway.
const PACKAGED: [&str; 2] = ["/usr/bin", "/usr/sbin"];
const MAX_FOLDERS: usize = 128;
const MAX_FOLLOWED: usize = 512;
const MAX_MOUNTS: usize = 128;

struct Finder<'a> {
    view: &'a mut View,
    path: &'a str,
    withheld: Vec<PathBuf>,
    /// Files that each need a mount. They get what the folders leave, since they can be very many.
    loose: Vec<PathBuf>,
    is_full: bool,
}

impl View {
    /// Gives what the person launching should be told.
    pub fn show_user_tools(
        &mut self,
        program: &str,
        env: &HashMap<String, String>,
    ) -> Result<Vec<String>> {
        let path = env.get("PATH").map_or("", String::as_str);
        let mut finder =
            Finder { view: self, path, withheld: Vec::new(), loose: Vec::new(), is_full: false };
        for (variable, usual, parts) in KEPT_APART {
            let folder = env.get(variable).map_or(finder.view.home.join(usual), PathBuf::from);
            // A variable could name any folder, so only parts with telling names are taken on trust.
            let is_known = !env.contains_key(variable) || parts != [""];
            parts.iter().for_each(|part| {
                finder
                    .add(&folder.join(part), if is_known { Sorted::whole } else { Sorted::of_part })
            });
        }
        // Before the rest, so that it is never the one that there is no room for.
        finder.add_program(program);
        finder.show_loose_files();
        let homes = ["JAVA_HOME", "GOROOT"].iter().filter_map(|name| env.get(*name));
        let folders =
            path.split(':').map(PathBuf::from).chain(homes.map(|it| Path::new(it).join("bin")));
        let mut seen = HashSet::new();
        let folders = folders.filter(|folder| seen.insert(folder.clone()));
        folders.take(MAX_FOLDERS).for_each(|folder| finder.add_folder(&folder));
        finder.show_loose_files();
        let notes = finder.notes();
        *self = self.clone().finish()?;
        Ok(notes)
    }

    /// Whether a run, or whoever wrote the repository, chose what is at `path`.
    fn is_in_workspace(&self, path: &Path) -> bool {
        self.may_write(path) || path.starts_with(&self.workspace) && self.shows(&self.workspace)
    }

    fn is_the_users(&self, found: &Resolved) -> bool {
        let is_barred = |path| NEVER_GRANTED.iter().any(|never| Path::starts_with(path, never));
        found.locations().all(|path| !self.is_in_workspace(path) && !is_barred(path))
            && !self.is_masked(&found.path)
            && !leaves_a_project(found, &self.home)
    }
}

impl Finder<'_> {
    fn notes(mut self) -> Vec<String> {
        self.withheld.retain(|path| {
            is_program(path) && start_of(path).starts_with("#!") && !self.view.shows(path)
        });
        self.withheld.sort();
        self.withheld.dedup();
        let names =
            Vec::from_iter(self.withheld.iter().take(8).map(|it| inert(&it.to_string_lossy())));
        let withheld = (!names.is_empty()).then(|| {
            format!(
                "these programs seem to hold credentials, so the run lacks them unless you add --read: {}",
                names.join(", ")
            )
        });
        let full = self.is_full.then(|| {
            format!("your PATH needs over {MAX_MOUNTS} mounts, so the run lacks its last tools; add --read for one")
        });
        withheld.into_iter().chain(full).collect()
    }

    fn add_folder(&mut self, folder: &Path) {
        let found = folder.is_absolute().then(|| resolve(folder).ok()).flatten();
        let Some(found) = found.filter(|found| self.view.is_the_users(found)) else { return };
        if PACKAGED.iter().any(|packaged| found.path == Path::new(packaged)) {
            return;
        }
        let home = self.view.home.clone();
        let prefix = installation::prefix_of(&found.path, &home).map(Path::to_owned);
        for part in prefix.iter().flat_map(|prefix| installation::parts_of_prefix(prefix, &home)) {
            self.add(&part, Sorted::of_part);
        }
        // The rest of ~/.local holds the user's data.
        if found.path.ends_with(".local/bin") {
            for name in ["lib", "lib64", "libexec", "include"] {
                self.add(&found.path.with_file_name(name), Sorted::of_part);
            }
        }
        self.add(folder, Sorted::of_programs);
        // A toolchain's programs stay within it, but for a virtual environment's Python.
        if let Some(prefix) = prefix.filter(|prefix| installation::is_toolchain(prefix)) {
            return self.add_program(&prefix.join("bin/python").to_string_lossy());
        }
        if found.path.ends_with("shims") {
            return;
        }
        // Of the files that are shown already, those with the same interpreters need the same things.
        let mut followed = HashSet::new();
        for entry in entries(&found.path).take(MAX_FOLLOWED) {
            let path = entry.path();
            let is_shown =
                entry.file_type().is_ok_and(|kind| kind.is_file()) && self.view.shows(&path);
            if is_program(&path) && (!is_shown || followed.insert(interpreters(&path))) {
                self.add_program(&path.to_string_lossy());
            }
        }
    }

    /// Nothing in a workspace grants anything, so a link or a `#!` line that lies there is not followed.
    fn add_program(&mut self, program: &str) {
        let Some(mut steps) = self.view.follow(program, self.path, |_| true) else { return };
        let is_followed = |step: &Resolved| is_program(&step.path) && self.view.is_the_users(step);
        steps.truncate(steps.iter().take_while(|step| is_followed(step)).count());
        for grant in self.view.grants_for(&steps) {
            self.add(&grant, Sorted::of_part);
        }
    }

    fn add(&mut self, path: &Path, sort: fn(&Path) -> Sorted) {
        let found = path.is_absolute().then(|| resolve(path).ok()).flatten();
        let Some(found) = found.filter(|found| self.view.is_the_users(found)) else { return };
        self.view.links.extend(found.links);
        let is_sorted = self.withheld.iter().any(|it| it.parent() == Some(&found.path));
        if self.view.shows(&found.path) || is_sorted {
            return;
        }
        let Sorted { shown, withheld } = sort(&found.path);
        self.withheld.extend(withheld);
        for path in shown {
            if path.symlink_metadata().is_ok_and(|found| found.is_file()) {
                self.loose.push(path);
            } else {
                self.show(path);
            }
        }
        for (hook, text) in installation::hooks_to_cover(&found.path) {
            if self.view.shows(&hook) {
                self.view.places.insert(hook, Place::Given(text.into()));
            }
        }
    }

    fn show_loose_files(&mut self) {
        std::mem::take(&mut self.loose).into_iter().for_each(|path| self.show(path));
    }

    fn show(&mut self, path: PathBuf) {
        let view = &mut *self.view;
        if let Ok(target) = fs::read_link(&path) {
            return view.links.push(Link { onward: path.clone(), path, target });
        }
        // The home and /tmp stay private, even if all that the user has in them is programs.
        if view.shows(&path) || view.places.contains_key(&path) || view.home.starts_with(&path) {
            return;
        }
        for inner in view.tools.extract_if(.., |inner| inner.starts_with(&path)) {
            view.places.remove(&inner);
        }
        if view.tools.len() == MAX_MOUNTS {
            self.is_full = true;
        } else if path.to_str().is_some() && view.show(&path, false, true).is_ok() {
            view.tools.insert(path);
        }
    }
}
