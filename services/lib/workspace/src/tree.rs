//! Reads and writes files by their absolute paths without ever following a link, since an agent may
//! have made anything on the way.

use std::{
    ffi::{OsStr, OsString},
    fmt,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Context, Result};
use rustix::{
    fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Statx, Uid},
    io::Errno,
    thread::CapabilitySet,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    journal::{Stamp, look_at},
    mask::MAX_BYTES,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    File { mode: u32, size: u64, digest: String },
    Link(OsString),
    Folder,
}

/// A name as text. One that is not UTF-8 is escaped.
pub fn spelt(name: impl AsRef<OsStr>) -> String {
    let name = name.as_ref();
    name.to_str().map_or_else(|| name.as_bytes().escape_ascii().to_string(), str::to_owned)
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { mode, size, digest } => {
                write!(f, "file, mode {mode:o}, {size} bytes, sha256 {digest}")
            }
            Self::Link(target) => write!(f, "link to {}", spelt(target)),
            Self::Folder => f.write_str("folder"),
        }
    }
}

pub fn open(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let waits_not = if flags.contains(OFlags::PATH) { OFlags::empty() } else { OFlags::NONBLOCK };
    let flags = flags | waits_not | OFlags::CLOEXEC;
    fs::openat2(fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

pub fn parent_of(path: &Path) -> rustix::io::Result<(OwnedFd, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
}

pub fn stamp(path: &Path) -> io::Result<Option<Stamp>> {
    match parent_of(path).and_then(|(parent, name)| look_at(parent, name)) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        found => Ok(found?.as_ref().map(Stamp::of)),
    }
}

/// Where the bytes of a file, or of a link's target, are to be had.
#[derive(Clone, Debug)]
pub enum Content {
    Bytes(Vec<u8>),
    Part { file: PathBuf, offset: u64, size: u64 },
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Part { size, .. } => *size,
        }
    }

    /// No more than its size, however the file has grown.
    pub fn copy_to(&self, to: &mut impl io::Write) -> io::Result<()> {
        match self {
            Self::Bytes(bytes) => to.write_all(bytes),
            Self::Part { file, offset, size } => {
                let mut file = File::from(open(file, OFlags::RDONLY)?);
                file.seek(SeekFrom::Start(*offset))?;
                let is_whole = io::copy(&mut file.take(*size), to)? == *size;
                is_whole.then_some(()).ok_or(io::ErrorKind::UnexpectedEof.into())
            }
        }
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy_to(&mut bytes).map(|()| bytes)
    }
}

/// A file, a link or a folder, as it is or was.
#[derive(Clone, Debug)]
pub struct Version {
    /// With its type.
    pub mode: u32,
    pub content: Content,
}

impl Version {
    pub fn folder(mode: u32) -> Self {
        Self { mode: FileType::Directory.as_raw_mode() | mode, content: Content::Bytes(Vec::new()) }
    }

    /// What is at `path`, which has `stamp`.
    pub fn at(path: &Path, stamp: Stamp) -> io::Result<Self> {
        let content = match stamp.kind() {
            FileType::RegularFile => {
                Content::Part { file: path.into(), offset: 0, size: stamp.size }
            }
            FileType::Symlink => {
                let (parent, name) = parent_of(path)?;
                Content::Bytes(fs::readlinkat(parent, name, Vec::new())?.into_bytes())
            }
            _ => Content::Bytes(Vec::new()),
        };
        Ok(Self { mode: stamp.mode, content })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn with(&self, bytes: Vec<u8>) -> Self {
        Self { mode: self.mode, content: Content::Bytes(bytes) }
    }

    /// The content of a file that is small enough to mask and to show.
    pub fn small(&self) -> Option<Vec<u8>> {
        (self.kind().is_file() && self.content.size() <= MAX_BYTES)
            .then(|| self.content.read().ok())?
    }

    /// Sockets, pipes and devices count as nothing.
    pub fn entry(&self) -> io::Result<Option<Entry>> {
        Ok(match self.kind() {
            FileType::Directory => Some(Entry::Folder),
            FileType::Symlink => Some(Entry::Link(OsStr::from_bytes(&self.content.read()?).into())),
            FileType::RegularFile => {
                let mut hash = Sha256::new();
                self.content.copy_to(&mut hash)?;
                let digest = format!("{:x}", hash.finalize());
                Some(Entry::File { mode: self.mode & 0o777, size: self.content.size(), digest })
            }
            _ => None,
        })
    }
}

/// One write to a workspace.
#[derive(Clone, Debug)]
pub struct Write {
    pub path: PathBuf,
    /// It is made only while this is still there.
    pub expected: Option<Stamp>,
    /// `None` removes.
    pub new: Option<Version>,
}

impl Write {
    /// False if someone else has been there first, and nothing was written.
    pub fn make(&self) -> Result<bool> {
        self.make_at(&self.path).with_context(|| format!("cannot write {}", spelt(&self.path)))
    }

    /// Writes into the file itself if it has other names, which a new file would not. Otherwise false.
    pub fn make_for_all_its_names(&self) -> Result<bool> {
        let is_for_files = self.expected.is_some_and(|it| it.kind().is_file());
        let new = self.new.as_ref().filter(|it| is_for_files && it.kind().is_file());
        let is_shared = |it: &Statx| it.stx_nlink > 1 && Some(Stamp::of(it)) == self.expected;
        let found = parent_of(&self.path).and_then(|(parent, name)| look_at(parent, name));
        let Some(new) = new.filter(|_| found.is_ok_and(|it| it.as_ref().is_some_and(is_shared)))
        else {
            return Ok(false);
        };
        let Ok(mut file) = open(&self.path, OFlags::WRONLY).map(File::from) else {
            return Ok(false);
        };
        if !look_at(&file, "")?.as_ref().is_some_and(is_shared) {
            return Ok(false);
        }
        new.content.copy_to(&mut file).and_then(|()| file.set_len(new.content.size()))?;
        Ok(fs::fchmod(file, Mode::from_raw_mode(new.mode & 0o777)).map(|()| true)?)
    }

    fn make_at(&self, path: &Path) -> io::Result<bool> {
        let (parent, name) = match parent_of(path) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(self.new.is_none()),
            found => found?,
        };
        let is_as_expected =
            || look_at(&parent, name).map(|it| it.as_ref().map(Stamp::of) == self.expected);
        if !is_as_expected()? {
            return Ok(false);
        }
        let is_a_folder = self.expected.is_some_and(|it| it.kind().is_dir());
        let Some(new) = &self.new else {
            let flags = if is_a_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            return match fs::unlinkat(&parent, name, flags) {
                Err(Errno::NOTEMPTY) => Ok(false),
                removed => Ok(removed.map(|()| true)?),
            };
        };
        if new.kind().is_dir() {
            if !is_a_folder {
                fs::mkdirat(&parent, name, Mode::RWXU)?;
                give_to_owner_of(&parent, name)?;
            }
            let pinned = open(path, OFlags::PATH | OFlags::DIRECTORY)?;
            fs::chmod(by_descriptor(&pinned), Mode::from_raw_mode(new.mode & 0o3777))?;
            return Ok(true);
        }
        // So that it appears whole. By this name it is masked meanwhile, whatever it holds.
        let aside = format!(".env.redoubt-{}", rustix::thread::gettid().as_raw_nonzero());
        let made = make_file(&parent, aside.as_ref(), new).and_then(|file| {
            // What it replaces is lost once it is renamed.
            file.filter(|_| self.expected.is_some()).map(|it| it.sync_all()).transpose()?;
            let is_unchanged = is_as_expected()?;
            is_unchanged.then(|| fs::renameat(&parent, &aside, &parent, name)).transpose()?;
            Ok(is_unchanged)
        });
        if !matches!(made, Ok(true)) {
            let _ = fs::unlinkat(&parent, &aside, AtFlags::empty());
        }
        made
    }
}

/// A name that leads to the very file that is open.
pub fn by_descriptor(file: &impl std::os::fd::AsRawFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Whether this process writes on behalf of other users, as root does.
pub fn serves_others() -> bool {
    static SERVES: LazyLock<bool> = LazyLock::new(|| {
        rustix::thread::capabilities(None)
            .is_ok_and(|it| it.effective.contains(CapabilitySet::CHOWN))
    });
    *SERVES
}

fn give_to_owner_of(folder: &OwnedFd, name: &OsStr) -> io::Result<()> {
    if serves_others() {
        let owner = fs::fstat(folder)?;
        let (user, group) = (Uid::from_raw(owner.st_uid), Gid::from_raw(owner.st_gid));
        fs::chownat(folder, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}

/// Makes a link, or a file, where there is nothing.
pub fn make_file(folder: &OwnedFd, name: &OsStr, new: &Version) -> io::Result<Option<File>> {
    let Version { mode, content } = new;
    if new.kind().is_symlink() {
        fs::symlinkat(content.read()?, folder, name)?;
        return give_to_owner_of(folder, name).map(|()| None);
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(folder, name, flags, Mode::RUSR)?);
    content.copy_to(&mut file).inspect_err(|_| _ = fs::unlinkat(folder, name, AtFlags::empty()))?;
    fs::fchmod(&file, Mode::from_raw_mode(mode & 0o777))?;
    give_to_owner_of(folder, name).map(|()| Some(file))
}

/// False if `to` is taken.
pub fn rename(from: &Path, to: &Path) -> Result<bool> {
    let renamed = parent_of(from).and_then(|(from, old)| {
        parent_of(to)
            .and_then(|(to, new)| fs::renameat_with(from, old, to, new, RenameFlags::NOREPLACE))
    });
    match renamed {
        Err(Errno::EXIST | Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(false),
        renamed => renamed.map(|()| true).with_context(|| format!("cannot write {}", spelt(to))),
    }
}

/// The names in a folder, with a descriptor from which to look at them.
pub fn names_in(folder: &Path) -> io::Result<(OwnedFd, Vec<OsString>)> {
    let folder = open(folder, OFlags::DIRECTORY)?;
    let names = Dir::read_from(&folder)?
        .map(|it| Ok(OsStr::from_bytes(it?.file_name().to_bytes()).to_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| name != "." && name != "..");
    Ok((folder, names))
}

/// Up to `limit` bytes of a file, through any link. It does not wait on a pipe that a run has left there.
pub fn read_start(path: &Path, limit: u64) -> Option<Vec<u8>> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let (file, mut bytes) = (File::from(fs::open(path, flags, Mode::empty()).ok()?), Vec::new());
    bytes.reserve(file.metadata().ok().filter(|it| it.is_file())?.len().min(limit) as usize);
    file.take(limit).read_to_end(&mut bytes).ok().map(|_| bytes)
}
