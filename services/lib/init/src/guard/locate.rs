//! Finds what a path means to the caller. The guard's own `/proc/self` is not the caller's, and what it
//! may open there the caller must not.

use std::{
    ffi::{OsStr, OsString},
    fs, io,
    os::{
        fd::OwnedFd,
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::{Component, Path, PathBuf},
};

use redoubt_workspace::{
    journal::{Stamp, look_at},
    tree::{self, by_descriptor},
};
use rustix::{
    fs::{CWD, FileType, Mode, OFlags, ResolveFlags, Statx},
    io::Errno,
};

use super::{caller::Caller, fail, filter::At, workspace::Workspace};

const MAX_LINKS: u32 = 40;
/// Of names that are resolved one at a time, as those after a link into `/proc` are.
const MAX_STEPS: u32 = 256;
/// What `ps` and its kin read of any process.
const PUBLIC: [&str; 10] = [
    "cgroup",
    "cmdline",
    "comm",
    "limits",
    "mountinfo",
    "mounts",
    "sched",
    "stat",
    "statm",
    "status",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Follow {
    Always,
    BeforeSlash,
    Never,
}

/// A name in a folder.
pub struct Spot {
    pub folder: OwnedFd,
    pub name: OsString,
    /// Absolute, with no link on its way.
    pub path: PathBuf,
    /// What the host has there.
    pub found: Option<Statx>,
    /// The caller wrote a slash after it.
    pub has_slash: bool,
}

#[expect(clippy::large_enum_variant, reason = "nearly all are named, and none is stored")]
pub enum Target {
    Named(Spot),
    /// What a descriptor leads to and no path does: a pipe, a stand-in, a file that was removed.
    Nameless {
        file: OwnedFd,
        /// It lay in a grant, so it may be a masked file that the user has since replaced.
        was_granted: bool,
    },
}

impl Spot {
    pub fn at(path: &Path) -> io::Result<Self> {
        let (folder, name) = tree::parent_of(path)?;
        let found = look_at(&folder, name)?;
        Ok(Self { folder, name: name.into(), path: path.into(), found, has_slash: false })
    }

    pub fn stamp(&self) -> Option<Stamp> {
        self.found.as_ref().map(Stamp::of)
    }

    pub fn kind(&self) -> Option<FileType> {
        self.stamp().map(Stamp::kind)
    }

    /// Opens the very thing that was found there, or has the call begun again.
    pub fn open(&self, flags: OFlags) -> io::Result<OwnedFd> {
        let own = OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = match rustix::fs::openat(&self.folder, &self.name, flags | own, Mode::empty()) {
            Err(Errno::NOENT) if self.found.is_some() => return fail(Errno::STALE),
            opened => opened?,
        };
        let identity = |it: &Statx| (it.stx_ino, Stamp::of(it).kind());
        match look_at(&file, "")?.as_ref().map(identity) == self.found.as_ref().map(identity) {
            true => Ok(file),
            false => fail(Errno::STALE),
        }
    }
}

pub fn is_init(thread: impl std::fmt::Display) -> bool {
    fs::symlink_metadata(format!("/proc/1/task/{thread}")).is_ok()
}

fn is_in_proc(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(b"/proc/") || path.as_os_str() == "/proc"
}

/// Right only where no link is on the way.
fn normalised(path: &Path) -> PathBuf {
    let bytes = path.as_os_str().as_bytes();
    if let [inner @ .., b'/'] = bytes
        && !inner.is_empty()
        && !bytes.windows(2).any(|it| it == b"/." || it == b"//")
    {
        return OsStr::from_bytes(inner).into();
    }
    let mut plain = PathBuf::with_capacity(path.as_os_str().len() + 64);
    for part in path.components() {
        match part {
            Component::ParentDir => drop(plain.pop()),
            part => plain.push(part),
        }
    }
    plain
}

/// The folder, the last name, and whether a slash follows that.
fn split(path: &[u8]) -> (&[u8], &[u8], bool) {
    let end = path.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1);
    let start = path[..end].iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
    match &path[start..end] {
        b"" => (b"/", b".", false),
        name => (&path[..start], name, end < path.len()),
    }
}

pub fn last_name(path: &[u8]) -> &OsStr {
    OsStr::from_bytes(split(path).1)
}

struct Search<'a> {
    workspace: &'a Workspace,
    caller: &'a Caller,
    links: u32,
    steps: u32,
}

impl Workspace {
    pub fn locate(&self, caller: &Caller, at: At) -> io::Result<Target> {
        self.locate_text(caller, at, at.path.map(|it| caller.text(it)).transpose()?)
    }

    pub fn locate_name(&self, caller: &Caller, at: At) -> io::Result<Spot> {
        match self.locate(caller, at)? {
            Target::Named(spot) => Ok(spot),
            Target::Nameless { .. } => fail(Errno::NOENT),
        }
    }

    /// `path` is what `at` points to.
    pub fn locate_text(
        &self,
        caller: &Caller,
        at: At,
        path: Option<Vec<u8>>,
    ) -> io::Result<Target> {
        let mut search = Search { workspace: self, caller, links: 0, steps: 0 };
        let no_descriptor = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => Errno::BADF.into(),
            _ => error,
        };
        let target = match path.filter(|path| !(path.is_empty() && at.may_be_empty)) {
            None => search.through(&caller.link_to(at.folder)).map_err(no_descriptor),
            Some(path) if path.is_empty() => fail(Errno::NOENT),
            Some(path) if path.starts_with(b"/") => search.find(path, at.follow),
            Some(path) => {
                let from = fs::read_link(caller.link_to(at.folder)).map_err(no_descriptor)?;
                if !from.is_absolute() {
                    return fail(Errno::NOTDIR);
                }
                search.find([from.as_os_str().as_bytes(), b"/", &path].concat(), at.follow)
            }
        }?;
        if let Target::Named(spot) = &target {
            self.refuse_detours(spot)?;
        }
        Ok(target)
    }
}

impl Search<'_> {
    fn find(&mut self, mut path: Vec<u8>, follow: Follow) -> io::Result<Target> {
        let mut has_slash = false;
        loop {
            let (above, name, slash) = split(&path);
            let (above, name) = if name == b".." { (&path[..], &b"."[..]) } else { (above, name) };
            has_slash |= slash;
            let ((folder, above), name) = (self.folder(above)?, OsStr::from_bytes(name));
            let whole = if name == "." { above.clone() } else { above.join(name) };
            let process = whole.iter().nth(2).filter(|_| is_in_proc(&whole));
            let process = process.filter(|it| it.as_bytes().iter().all(u8::is_ascii_digit));
            if process.is_some_and(|it| is_init(it.display())) && !self.is_public(&whole) {
                return fail(Errno::ACCESS);
            }
            let found = look_at(&folder, name)?;
            let follows = follow == Follow::Always || follow == Follow::BeforeSlash && has_slash;
            let is_link = found.as_ref().is_some_and(|it| Stamp::of(it).kind().is_symlink());
            let target = match self.workspace.stand_ins.link_at(&whole) {
                _ if !follows => None,
                Some(held) => held.map(Path::to_owned),
                None if !is_link => None,
                None if process.is_some() => return self.through(&whole),
                None if whole == Path::new("/proc/self") => {
                    Some(self.caller.process()?.to_string().into())
                }
                None if whole == Path::new("/proc/thread-self") => {
                    Some(format!("{}/task/{}", self.caller.process()?, self.caller.thread).into())
                }
                None => {
                    let target = rustix::fs::readlinkat(&folder, name, Vec::new());
                    Some(OsString::from_vec(target.or(Err(Errno::STALE))?.into_bytes()).into())
                }
            };
            let Some(target) = target else {
                return Ok(Target::Named(Spot {
                    folder,
                    name: name.into(),
                    path: whole,
                    found,
                    has_slash,
                }));
            };
            self.links += 1;
            if self.links > MAX_LINKS {
                return fail(Errno::LOOP);
            }
            path = above.join(target).into_os_string().into_vec();
        }
    }

    /// `path` is beneath init's own folder in `/proc`.
    fn is_public(&self, path: &Path) -> bool {
        let inside = Vec::from_iter(path.iter().skip(3));
        let inside = if inside.first().is_some_and(|it| *it == "task") {
            inside.get(2..)
        } else {
            Some(&inside[..])
        };
        match inside.unwrap_or_default() {
            [] => true,
            [name] => PUBLIC.iter().any(|own| name == own),
            _ => false,
        }
    }

    fn folder(&mut self, path: &[u8]) -> io::Result<(OwnedFd, PathBuf)> {
        let (own, flags) = (Path::new(OsStr::from_bytes(path)), OFlags::PATH | OFlags::DIRECTORY);
        let has_held_links = self.workspace.stand_ins.has_links();
        match tree::open(own, flags) {
            Ok(folder) => return Ok((folder, normalised(own))),
            Err(Errno::LOOP) => {}
            Err(Errno::NOENT) if has_held_links => {}
            Err(errno) => return fail(errno),
        }
        if !has_held_links && !is_in_proc(own) && !own.starts_with("/dev") {
            let flags = flags | OFlags::CLOEXEC;
            match rustix::fs::openat2(CWD, own, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS) {
                Ok(folder) => {
                    let real = fs::read_link(by_descriptor(&folder))?;
                    if real.is_absolute() && !is_in_proc(&real) {
                        return Ok((folder, real));
                    }
                }
                Err(Errno::LOOP) => {}
                Err(errno) => return fail(errno),
            }
        }
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return fail(Errno::LOOP);
        }
        match self.find(path.to_vec(), Follow::Always)? {
            Target::Named(spot) => Ok((spot.open(flags)?, spot.path)),
            Target::Nameless { .. } => fail(Errno::NOTDIR),
        }
    }

    /// Follows one of the kernel's own links, which leads to a file and not to a path.
    fn through(&mut self, link: &Path) -> io::Result<Target> {
        let file = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let (path, own) = (fs::read_link(by_descriptor(&file))?, look_at(&file, "")?);
        let identity = |it: &Statx| (it.stx_dev_major, it.stx_dev_minor, it.stx_ino);
        self.steps += 1;
        if path.is_absolute() && self.steps <= MAX_STEPS {
            match self.find(path.as_os_str().as_bytes().to_vec(), Follow::Never) {
                Ok(Target::Named(spot))
                    if spot.found.as_ref().map(identity) == own.as_ref().map(identity) =>
                {
                    return Ok(Target::Named(spot));
                }
                _ => {}
            }
        }
        let is_a_file = own.as_ref().is_some_and(|it| Stamp::of(it).kind().is_file());
        let is_procs = rustix::fs::fstatfs(&file)?.f_type == rustix::fs::PROC_SUPER_MAGIC;
        let is_granted = own.is_some_and(|it| self.workspace.is_granted_mount(it.stx_mnt_id));
        Ok(Target::Nameless { file, was_granted: is_procs || is_a_file && is_granted })
    }
}
