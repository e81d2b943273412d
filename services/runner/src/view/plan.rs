//! From a profile's paths to a view, and the paths that are refused.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use redoubt_model::profile::{Filesystem, is_working_directory};
use redoubt_workspace::Rules;

use super::{Place, SYSTEM, View, resolve::resolve};

/// Granting these would hand over the host's processes, devices or cgroups.
pub const NEVER_GRANTED: [&str; 3] = ["/proc", "/sys", "/dev"];
/// Working in one of these does not mean wanting it rewritten.
const NEVER_A_PROJECT: [&str; 13] = [
    "/boot",
    "/etc",
    "/opt",
    "/root",
    "/run",
    "/usr",
    "/usr/bin",
    "/usr/lib",
    "/usr/local",
    "/usr/local/bin",
    "/usr/sbin",
    "/var",
    "/var/lib",
];

/// Nor does working in one of these, from the home.
const IN_HOME: [&str; 7] =
    [".cache", ".cargo", ".config", ".local", ".local/share", ".local/state", "bin"];
const IN_HOME_WITH_ALL_BENEATH: [&str; 18] = [
    ".aws",
    ".azure",
    ".cargo/bin",
    ".config/autostart",
    ".config/environment.d",
    ".config/gcloud",
    ".config/gh",
    ".config/git",
    ".config/systemd",
    ".docker",
    ".gnupg",
    ".kube",
    ".local/bin",
    ".local/share/applications",
    ".local/share/keyrings",
    ".password-store",
    ".ssh",
    "go/bin",
];

impl View {
    /// Without `system` it has none of the host's programs: an image brings its own.
    pub fn plan(
        files: &Filesystem,
        working_directory: &str,
        home: &str,
        masked: &[PathBuf],
        system: bool,
    ) -> Result<Self> {
        ensure!(
            working_directory.starts_with('/'),
            "the working directory must be an absolute path"
        );
        let working_directory =
            resolve(working_directory.as_ref()).context("the working directory is gone")?.path;
        let home = Path::new(home);
        let usable = home.is_absolute()
            && home.parent().is_some()
            && !NEVER_GRANTED.iter().any(|it| home.starts_with(it));
        let home = if usable { home } else { Path::new("/home/workload") };
        let (home, links) =
            resolve(home).map_or_else(|_| (home.to_owned(), Vec::new()), |it| (it.path, it.links));
        let mut view = Self {
            places: BTreeMap::from([
                ("/tmp".into(), Place::Private),
                ("/var/tmp".into(), Place::Private),
                (home.clone(), Place::Private),
            ]),
            links,
            masked: masked.iter().filter_map(|path| path.canonicalize().ok()).collect(),
            no_execute: Vec::new(),
            copies: Vec::new(),
            tools: Default::default(),
            guard: Default::default(),
            can_guard: false,
            system_settings: None,
            widened_to: Vec::new(),
            workspace: working_directory.clone(),
            working_directory,
            start_in: None,
            scratch_bytes: None,
            devices: Vec::new(),
            home,
        };
        for path in SYSTEM.map(Path::new).into_iter().filter(|_| system) {
            match fs::read_link(path) {
                Ok(target) => drop(view.places.insert(path.into(), Place::Link(target))),
                Err(_) if path.exists() => view.show(path, false, false)?,
                Err(_) => {}
            }
        }
        let here = &view.working_directory;
        let is_here = |path: &str| resolve(&view.absolute(path)).is_ok_and(|it| it.path == *here);
        let writable = files.writable(is_here);
        if writable.iter().any(|path| is_working_directory(path)) && view.is_too_wide(here) {
            bail!(
                "a run may write to its working directory, and {} holds too much for that. \
                 Change to the project's folder, or to an empty one",
                view.working_directory.display()
            );
        }
        let names_it = |path: &String| !is_working_directory(path) && is_here(path);
        if writable.iter().any(|path| is_working_directory(path))
            && !writable.iter().any(names_it)
            && view.holds_keys_or_programs(here)
        {
            bail!(
                "a run may write to its working directory, and {0} has your keys, your settings or programs \
                 that you run. Change to a project's folder, or grant this one by its name: --write {0}",
                here.display()
            );
        }
        // Naming one lifts its protection, so that the run can make it.
        let is_to_be_made = |path: &String| {
            let path = view.absolute(path);
            path.symlink_metadata().is_err() && Rules::default().protects(&path)
        };
        let (to_be_made, writable): (Vec<_>, Vec<_>) =
            writable.into_iter().partition(is_to_be_made);
        let grants = files
            .read
            .iter()
            .map(|path| (path, false))
            .chain(writable.iter().map(|path| (path, true)));
        view.grant(grants)?;
        if files.repository {
            view.grant_repository(files.review)?;
        }
        view.plan_guard(files, &to_be_made)?;
        view.stand_in_for_other_worktrees();
        for path in &files.no_execute {
            view.forbid_execution(path)?;
        }
        view.finish()
    }

    /// Whether a folder holds too much to be taken for a project.
    pub(super) fn is_too_wide(&self, folder: &Path) -> bool {
        // Under sudo, HOME is not the home that the person is standing in.
        self.home.starts_with(folder)
            || folder == Path::new("/home")
            || folder.parent() == Some("/home".as_ref())
            || NEVER_A_PROJECT.iter().any(|it| folder == Path::new(it))
    }

    fn holds_keys_or_programs(&self, folder: &Path) -> bool {
        let real = |name: &&str| self.home.join(name).canonicalize().ok();
        IN_HOME.iter().filter_map(real).any(|it| folder == it)
            || IN_HOME_WITH_ALL_BENEATH.iter().filter_map(real).any(|it| folder.starts_with(it))
    }

    /// A tool server's view: the run's mounts and its own, but not the workload's kept home or GPUs.
    pub fn with_read(&self, read: &[String]) -> Result<Self> {
        let mut view = Self { devices: Vec::new(), ..self.clone() };
        if let Some(home @ Place::Kept(_)) = view.places.get_mut(&self.home) {
            *home = Place::Private;
        }
        view.grant(read.iter().map(|path| (path, false)))?;
        // What the run could already see stays as it was, writable included.
        view.places.retain(|path, _| self.places.contains_key(path) || !self.shows(path));
        view.places.extend(
            self.places
                .iter()
                .filter(|(path, place)| {
                    self.shows(path) || matches!(place, Place::Given(_) | Place::Package(_))
                })
                .map(|(a, b)| (a.clone(), b.clone())),
        );
        view.finish()
    }

    pub(super) fn absolute(&self, path: &str) -> PathBuf {
        match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                self.home.join(rest.trim_start_matches('/'))
            }
            _ => self.working_directory.join(path),
        }
    }

    fn grant<'a>(&mut self, grants: impl Iterator<Item = (&'a String, bool)>) -> Result<()> {
        let mut through_links = Vec::new();
        for (name, writable) in grants {
            let absolute = self.absolute(name);
            let resolved = resolve(&absolute).with_context(|| {
                format!("cannot grant {}; check the path, or make it first", absolute.display())
            })?;
            let path = resolved.path;
            ensure!(
                path.parent().is_some()
                    && !NEVER_GRANTED.iter().any(|never| path.starts_with(never)),
                "{} cannot be granted: it would hand over the host itself. Grant the folders that the run needs",
                path.display()
            );
            ensure!(
                !self.is_masked(&path),
                "{} is in Redoubt's own state, or is holdout, which the run may not see",
                path.display()
            );
            ensure!(
                !fs::metadata(&path)?.file_type().is_socket(),
                "{} is a socket, which would be a third door",
                path.display()
            );
            self.show(&path, writable, true)?;
            self.guard.unmasked.extend((!writable).then(|| path.clone()));
            through_links.extend(
                resolved.links.iter().map(|link| (link.path.clone(), path.clone(), writable)),
            );
            self.links.extend(resolved.links);
        }
        // An earlier run could have put such a link there, to be given what it points at.
        for (link, path, writable) in through_links {
            let already = path.parent().is_some_and(|parent| {
                if writable { self.may_write(parent) } else { self.shows(parent) }
            });
            ensure!(
                !self.may_write(&link) || already,
                "{} is a link, in a folder that runs may write to, and leads to {}. \
                 If that is meant, grant it by that path",
                link.display(),
                path.display()
            );
        }
        Ok(())
    }

    pub(super) fn show(&mut self, path: &Path, writable: bool, granted: bool) -> Result<()> {
        let file = fs::symlink_metadata(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        self.places.insert(
            path.into(),
            Place::Host { writable, granted, device: file.dev(), inode: file.ino() },
        );
        Ok(())
    }

    /// Gives a path that is already seen a mount of its own, with the same rights.
    pub(super) fn split_off(&mut self, path: &Path) -> Result<()> {
        match self.holder(path) {
            Some((at, &Place::Host { writable, granted, .. })) if at != path => {
                self.show(path, writable, granted)
            }
            _ => Ok(()),
        }
    }

    fn forbid_execution(&mut self, name: &str) -> Result<()> {
        let path =
            resolve(&self.absolute(name)).with_context(|| format!("no_execute names {name}"))?.path;
        ensure!(
            self.shows_part_of(&path),
            "no_execute names {}, which the run is not granted; remove it, or grant it",
            path.display()
        );
        self.split_off(&path)?;
        // The sandbox's other scratch space goes with /tmp.
        if Path::new("/tmp").starts_with(&path) {
            self.places.insert("/dev/shm".into(), Place::Private);
            self.no_execute.extend(["/dev/shm", "/var/tmp"].map(PathBuf::from));
        }
        self.no_execute.push(path);
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<Self> {
        for masked in self.masked.clone() {
            if self.shows(&masked) {
                self.places.insert(masked, Place::Masked);
            }
        }
        for link in self.links.clone() {
            if !self.shows(&link.path) {
                self.places.entry(link.path).or_insert(Place::Link(link.target));
            }
        }
        // A mount cannot be renamed, but the folder above it can: a workload could move Redoubt's
        // state out from under its mask. Making each such folder a mount pins it.
        for path in self.places.keys().cloned().collect::<Vec<_>>() {
            for folder in path.ancestors().skip(1) {
                if self.may_write(folder) {
                    self.split_off(folder)?;
                }
            }
        }
        Ok(self)
    }
}
