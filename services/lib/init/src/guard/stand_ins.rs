//! The files that the run sees in place of the host's. Each is a numbered file in the store.

use std::{
    collections::{BTreeMap, HashSet},
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Write},
    ops::Bound,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use redoubt_workspace::journal::Stamp;
use rustix::{
    fs::{AtFlags, Mode, OFlags},
    io::Errno,
};

use super::fail;

const MAX_STAND_INS: usize = 100_000;

/// What the host's file has and its stand-in lacks.
#[derive(Clone, Default, PartialEq)]
pub enum Hides {
    #[default]
    Nothing,
    /// The credentials of this text.
    Lines(Vec<u8>),
    All,
}

#[derive(Clone, Default)]
pub struct StandIn {
    /// `None` if the run has removed what the host has.
    pub number: Option<u64>,
    pub link: Option<PathBuf>,
    /// Otherwise it is only a masked copy, and is made again when the host's file changes.
    pub is_changed: bool,
    /// The run has written it, so git's index may have its inode and times.
    pub was_changed: bool,
    /// What the host had when it was made.
    pub base: Option<Stamp>,
    pub hides: Hides,
    /// For git's config, the text from which the run's edits count.
    pub shown: Option<Vec<u8>>,
    /// A copy of that in the store, for the runner.
    pub shown_number: Option<u64>,
}

pub struct StandIns {
    pub store: OwnedFd,
    by_path: BTreeMap<PathBuf, StandIn>,
    /// The last names of those paths, and of some that were.
    names: HashSet<OsString>,
    changed: usize,
    links: usize,
    made: u64,
}

impl StandIns {
    pub fn new(store: OwnedFd) -> Self {
        let (by_path, names) = Default::default();
        Self { store, by_path, names, changed: 0, links: 0, made: 0 }
    }

    pub fn get(&self, path: &Path) -> Option<&StandIn> {
        self.may_be_called(path.file_name()?).then(|| self.by_path.get(path))?
    }

    pub fn may_be_called(&self, name: &OsStr) -> bool {
        !self.names.is_empty() && self.names.contains(name)
    }

    pub fn has_changed(&self) -> bool {
        self.changed > 0
    }

    pub fn has_links(&self) -> bool {
        self.links > 0
    }

    /// If the run has changed what is at `path`, where that leads.
    pub fn link_at(&self, path: &Path) -> Option<Option<&Path>> {
        self.has_changed()
            .then(|| self.get(path))?
            .filter(|it| it.is_changed)
            .map(|it| it.link.as_deref())
    }

    pub fn beneath<'a>(
        &'a self,
        folder: &'a Path,
    ) -> impl Iterator<Item = (&'a PathBuf, &'a StandIn)> {
        let after = self.by_path.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        after.take_while(move |(path, _)| path.starts_with(folder))
    }

    /// Those that the run has changed, directly in `folder`.
    pub fn changed_in<'a>(
        &'a self,
        folder: &'a Path,
    ) -> impl Iterator<Item = (&'a OsStr, &'a StandIn)> {
        let own = self
            .beneath(folder)
            .filter(move |(path, it)| it.is_changed && path.parent() == Some(folder));
        own.filter_map(|(path, it)| Some((path.file_name()?, it)))
    }

    /// Leaves its files in the store.
    pub fn take(&mut self, path: &Path) -> Option<StandIn> {
        let old = self.by_path.remove(path)?;
        self.changed -= usize::from(old.is_changed);
        self.links -= usize::from(old.link.is_some());
        Some(old)
    }

    pub fn put(&mut self, path: &Path, new: Option<StandIn>) {
        let old = self.take(path).map(|old| [old.number, old.shown_number]).unwrap_or_default();
        let kept = new.as_ref().map(|new| [new.number, new.shown_number]).unwrap_or_default();
        for number in old.into_iter().filter(|it| !kept.contains(it)).flatten() {
            let _ = rustix::fs::unlinkat(&self.store, number.to_string(), AtFlags::empty());
        }
        if self.names.len() > 2 * MAX_STAND_INS {
            self.names =
                self.by_path.keys().filter_map(|it| it.file_name()).map(Into::into).collect();
        }
        if let Some(new) = new {
            self.changed += usize::from(new.is_changed);
            self.links += usize::from(new.link.is_some());
            self.names.extend(path.file_name().map(Into::into));
            self.by_path.insert(path.into(), new);
        }
    }

    pub fn require_room(&self) -> io::Result<()> {
        if self.by_path.len() < MAX_STAND_INS { Ok(()) } else { fail(Errno::NOSPC) }
    }

    fn next_number(&mut self) -> io::Result<u64> {
        self.made += 1;
        self.require_room().map(|()| self.made)
    }

    /// An empty file, open as `flags` ask whatever its mode.
    pub fn make(&mut self, mode: u32, flags: OFlags) -> io::Result<(u64, File)> {
        let (number, flags) =
            (self.next_number()?, flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC);
        let file = rustix::fs::openat(&self.store, number.to_string(), flags, Mode::RUSR)?;
        rustix::fs::fchmod(&file, Mode::from_raw_mode(mode & 0o777))?;
        Ok((number, file.into()))
    }

    pub fn make_with(&mut self, mode: u32, content: &[u8]) -> io::Result<(u64, File)> {
        let (number, mut file) = self.make(mode, OFlags::WRONLY)?;
        file.write_all(content).map(|()| (number, file))
    }

    pub fn make_link(&mut self, target: &Path) -> io::Result<u64> {
        let number = self.next_number()?;
        Ok(rustix::fs::symlinkat(target, &self.store, number.to_string()).map(|()| number)?)
    }

    pub fn open(&self, number: u64, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
        Ok(rustix::fs::openat(&self.store, number.to_string(), flags, Mode::empty())?.into())
    }
}
