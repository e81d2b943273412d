//! What a sandbox sees of the host's files: planned once, when its run starts.

mod command;
mod given;
mod guard;
mod installation;
mod kept_home;
mod mounts;
mod plan;
mod provenance;
mod repository;
mod resolve;
mod sockets;
mod system_settings;
mod user_tools;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use redoubt_init::protocol::GuardPlan;

use self::resolve::Link;

pub use self::{
    command::Found,
    given::{BUNDLE, MCP_CONFIG, account_name},
    kept_home::{homes_of, kept_home},
    provenance::{UsersFile, users_file},
    repository::may_widen,
    sockets::SearchedTools,
    system_settings::{Snapshot, SystemSettings},
    user_tools::TOOL_VARIABLES,
};

/// The system's programs. Where one of these is a link, it is made again.
const SYSTEM: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
#[derive(Clone, Debug, PartialEq, Eq)]
enum Place {
    /// The host's file or folder of the same path.
    Host {
        writable: bool,
        granted: bool,
        device: u64,
        inode: u64,
    },
    /// Empty, in memory, and gone with the sandbox.
    Private,
    /// A home that outlasts the run, from this folder.
    Kept(PathBuf),
    /// A release's files, read-only, from this folder.
    Package(PathBuf),
    /// Empty and read-only, over something that must not be seen.
    Masked,
    /// A read-only file of the runner's own making.
    Given(std::sync::Arc<str>),
    Link(PathBuf),
}

#[derive(Clone)]
pub struct View {
    /// A folder sorts before what is in it, which is the order to mount them in.
    places: BTreeMap<PathBuf, Place>,
    /// The links that the grants' own names pass through.
    links: Vec<Link>,
    masked: Vec<PathBuf>,
    no_execute: Vec<PathBuf>,
    /// For a reviewed run or a shadow: writable folders, each with the one that stands in for it.
    copies: Vec<(PathBuf, PathBuf)>,
    /// The grants that `user_tools` has made.
    tools: BTreeSet<PathBuf>,
    /// All of its guard's plan but the places.
    guard: GuardPlan,
    /// Whether this host can have a guard.
    pub can_guard: bool,
    /// The settings of the system's programs, for `/etc`.
    pub system_settings: Option<std::sync::Arc<Snapshot>>,
    pub working_directory: PathBuf,
    /// The top of its repository if the run is granted that, and otherwise the working directory.
    pub workspace: PathBuf,
    /// What `repository` has made writable beyond the working directory.
    pub widened_to: Vec<PathBuf>,
    /// Where the workload starts, if that is not the working directory.
    pub start_in: Option<PathBuf>,
    pub home: PathBuf,
    /// For all of its private places together.
    pub scratch_bytes: Option<u64>,
    /// Files to show in `/dev`, by their own names.
    pub devices: Vec<PathBuf>,
}

/// A place, for a backend that makes its own mounts.
pub enum Mounted<'a> {
    Host {
        writable: bool,
    },
    Private,
    /// Writable, from this folder of the runner's.
    Kept(PathBuf),
    Package(&'a Path),
    Masked,
    Given(&'a str),
}

impl View {
    /// The innermost place that `path` lies in.
    fn holder<'a>(&self, path: &'a Path) -> Option<(&'a Path, &Place)> {
        path.ancestors().find_map(|folder| Some((folder, self.places.get(folder)?)))
    }

    /// Whether the sandbox has, at `path`, what the host has there.
    pub fn shows(&self, path: &Path) -> bool {
        match self.holder(path) {
            Some((_, Place::Host { .. })) => true,
            Some((at, Place::Link(_))) => at == path,
            _ => path.starts_with("/etc/alternatives"),
        }
    }

    /// Whether the sandbox has what the host has at `path`, or some of what is in it.
    pub fn shows_part_of(&self, path: &Path) -> bool {
        self.shows(path) || self.places.keys().any(|place| place.starts_with(path))
    }

    /// Whether the home is the sandbox's own, and not a grant.
    pub fn has_own_home(&self) -> bool {
        matches!(self.places.get(&self.home), Some(Place::Private | Place::Kept(_)))
    }

    /// Where to put the user's file `inside`, from the home, so that it replaces no link of the view's.
    pub fn place_in_home(&self, inside: &str) -> Option<PathBuf> {
        let path = self.home.join(inside);
        let is_behind_a_link = matches!(self.holder(&path), Some((_, Place::Link(_))));
        let path = if is_behind_a_link { path.canonicalize().ok()? } else { path };
        Some(path.strip_prefix(&self.home).ok()?.to_owned())
    }

    pub fn keeps_home_in(&self, folder: &Path) -> bool {
        matches!(self.places.get(&self.home), Some(Place::Kept(own)) if own == folder)
    }

    fn is_masked(&self, path: &Path) -> bool {
        self.masked.iter().any(|masked| path.starts_with(masked))
    }

    pub fn may_write(&self, path: &Path) -> bool {
        matches!(self.holder(path), Some((_, Place::Host { writable: true, .. })))
    }

    pub fn writes_to_the_host(&self, path: &Path) -> bool {
        self.may_write(path) && self.in_copy(path).is_none()
    }

    pub fn is_copied_to(&self, copy: &Path) -> bool {
        self.copies.iter().any(|(_, own)| own == copy)
    }

    /// The folders that no copy may have.
    pub fn withheld(&self) -> &[PathBuf] {
        &self.masked
    }

    /// From here on, whatever is written under `here` goes to `copy`.
    pub fn review_in(&mut self, here: &Path, copy: PathBuf) -> Result<()> {
        ensure!(
            self.may_write(here),
            "a review is of the working directory, and this run may not write there; add \".\" to `write`"
        );
        self.split_off(here)?;
        self.copies.push((here.into(), copy));
        *self = self.clone().finish()?;
        Ok(())
    }

    /// What stands at a writable `path`, if a part of the copy does.
    fn in_copy(&self, path: &Path) -> Option<PathBuf> {
        let (inside, copy) = self
            .copies
            .iter()
            .find_map(|(root, copy)| Some((path.strip_prefix(root).ok()?, copy)))?;
        self.may_write(path).then(|| copy.components().chain(inside.components()).collect())
    }

    /// The writable grants that lie in no other.
    pub fn writable_roots(&self) -> Vec<PathBuf> {
        let all = || self.grants().filter(|it| it.1).map(|it| it.0);
        all()
            .filter(|path| !all().any(|other| other != *path && path.starts_with(other)))
            .map(Path::to_owned)
            .collect()
    }

    pub fn mounts(&self) -> impl Iterator<Item = (&Path, Mounted<'_>)> {
        self.places.iter().filter_map(|(path, place)| {
            let mounted = match place {
                Place::Host { writable, .. } => {
                    self.in_copy(path).map_or(Mounted::Host { writable: *writable }, Mounted::Kept)
                }
                Place::Given(text) => Mounted::Given(text),
                Place::Private => Mounted::Private,
                Place::Kept(folder) => Mounted::Kept(folder.clone()),
                Place::Package(folder) => Mounted::Package(folder),
                Place::Masked => Mounted::Masked,
                Place::Link(_) => return None,
            };
            Some((path.as_path(), mounted))
        })
    }

    pub fn limit_scratch(&mut self, bytes: u64) {
        self.scratch_bytes = Some(bytes.max(1));
        self.places.insert("/dev/shm".into(), Place::Private);
    }

    /// Where what it writes ends up, apart from its scratch space.
    pub fn written_on_the_host(&self) -> Vec<PathBuf> {
        let on_the_host = |(path, mounted): (&Path, _)| match mounted {
            Mounted::Host { writable: true } => Some(path.to_owned()),
            Mounted::Kept(folder) => Some(folder),
            _ => None,
        };
        self.mounts().filter_map(on_the_host).collect()
    }

    /// The granted paths, each with whether it is writable.
    pub fn grants(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.places.iter().filter_map(|(path, place)| match place {
            Place::Host { granted: true, writable, .. } => Some((path.as_path(), *writable)),
            _ => None,
        })
    }
}
