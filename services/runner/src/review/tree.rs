//! A folder that is read and written without ever following a link, since an agent may have made
//! anything in it.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt,
    fs::File,
    io::{self, Read},
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Uid},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const MAX_ENTRIES: usize = 500_000;
const MAX_BYTES: u64 = 8 << 30;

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

pub struct Tree {
    root: OwnedFd,
    /// Whom a runner that is root gives what it makes here.
    owner: Option<(Uid, Gid)>,
}

impl Tree {
    pub fn open(path: &Path) -> Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = fs::openat2(fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
        let root = File::from(root.with_context(|| format!("cannot open {}", path.display()))?);
        let own = root.metadata()?;
        let owner = rustix::process::geteuid()
            .is_root()
            .then(|| (Uid::from_raw(own.uid()), Gid::from_raw(own.gid())));
        Ok(Self { root: root.into(), owner })
    }

    fn at(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        fs::openat2(
            &self.root,
            Path::new(".").join(path),
            flags | OFlags::CLOEXEC | OFlags::NONBLOCK,
            Mode::empty(),
            within,
        )
    }

    fn parent_of<'a>(&self, path: &'a Path) -> rustix::io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.at(parent, OFlags::DIRECTORY)?, name))
    }

    /// No more than `size` of it, however it has grown.
    pub fn read(&self, path: &Path, size: u64) -> io::Result<io::Take<File>> {
        let file = File::from(self.at(path, OFlags::RDONLY)?);
        if file.metadata()?.is_file() {
            Ok(file.take(size))
        } else {
            Err(io::ErrorKind::InvalidInput.into())
        }
    }

    /// A file's digest is left empty. Sockets, pipes and devices count as nothing.
    fn glance(&self, path: &Path) -> Result<Option<Entry>> {
        let found = self.parent_of(path).and_then(|(parent, name)| {
            let stat = fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
            Ok(match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => Some(Entry::Folder),
                FileType::Symlink => Some(Entry::Link(
                    OsStr::from_bytes(fs::readlinkat(&parent, name, Vec::new())?.as_bytes()).into(),
                )),
                FileType::RegularFile => Some(Entry::File {
                    mode: stat.st_mode & 0o777,
                    size: stat.st_size as u64,
                    digest: String::new(),
                }),
                _ => None,
            })
        });
        match found {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            found => found.with_context(|| format!("cannot read {}", spelt(path))),
        }
    }

    fn digested(&self, path: &Path, mut entry: Entry) -> Result<Entry> {
        if let Entry::File { size, digest, .. } = &mut entry {
            let mut hash = Sha256::new();
            let read = self.read(path, *size).and_then(|mut file| io::copy(&mut file, &mut hash));
            read.with_context(|| format!("cannot read {}", spelt(path)))?;
            *digest = format!("{:x}", hash.finalize());
        }
        Ok(entry)
    }

    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        self.glance(path)?.map(|entry| self.digested(path, entry)).transpose()
    }

    /// Without digests, and without looking into `skipped`. A folder sorts before what is in it.
    pub fn list(&self, skipped: &[PathBuf]) -> Result<BTreeMap<PathBuf, Entry>> {
        let (mut entries, mut folders, mut bytes) = (BTreeMap::new(), vec![PathBuf::new()], 0);
        while let Some(folder) = folders.pop() {
            let names = self.at(&folder, OFlags::DIRECTORY).and_then(Dir::new);
            for name in
                names.with_context(|| format!("cannot read the folder {}", spelt(&folder)))?
            {
                let name = name?;
                let name = OsStr::from_bytes(name.file_name().to_bytes());
                let path = folder.join(name);
                let Some(entry) = (name != "." && name != "..")
                    .then(|| self.glance(&path))
                    .transpose()?
                    .flatten()
                else {
                    continue;
                };
                match &entry {
                    Entry::Folder if !skipped.contains(&path) => folders.push(path.clone()),
                    Entry::File { size, .. } => bytes += size,
                    _ => {}
                }
                entries.insert(path, entry);
                ensure!(
                    entries.len() <= MAX_ENTRIES && bytes <= MAX_BYTES,
                    "a reviewed workspace holds at most {MAX_ENTRIES} files and {} GiB",
                    MAX_BYTES >> 30
                );
            }
        }
        Ok(entries)
    }

    pub fn scan(&self) -> Result<BTreeMap<PathBuf, Entry>> {
        self.list(&[])?
            .into_iter()
            .map(|(path, entry)| self.digested(&path, entry).map(|entry| (path, entry)))
            .collect()
    }

    /// Makes `path` here what it is in `source`. A file or a link appears whole, in place of any other.
    pub fn put(&self, path: &Path, entry: &Entry, source: &Self, keeps_time: bool) -> Result<()> {
        let put = || -> io::Result<()> {
            let ((parent, name), aside) =
                (self.parent_of(path)?, format!(".redoubt-{}", redoubt_chassis::random_hex(6)));
            let made = if *entry == Entry::Folder { name } else { aside.as_ref() };
            match entry {
                Entry::Folder => {
                    let mode =
                        fs::fstat(source.at(path, OFlags::DIRECTORY)?)?.st_mode & 0o777 | 0o700;
                    fs::mkdirat(&parent, made, Mode::from_raw_mode(mode))?;
                }
                Entry::Link(target) => fs::symlinkat(target, &parent, made)?,
                Entry::File { mode, size, .. } => {
                    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                    let (mut from, mut to) = (
                        source.read(path, *size)?,
                        File::from(fs::openat(&parent, made, flags, Mode::RUSR)?),
                    );
                    io::copy(&mut from, &mut to)
                        .inspect_err(|_| _ = fs::unlinkat(&parent, made, AtFlags::empty()))?;
                    fs::fchmod(&to, Mode::from_raw_mode(*mode))?;
                    if keeps_time {
                        to.set_modified(from.get_ref().metadata()?.modified()?)?
                    } else {
                        to.sync_all()?
                    }
                }
            }
            if let Some((user, group)) = self.owner {
                fs::chownat(&parent, made, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
            }
            if made != name {
                fs::renameat(&parent, made, &parent, name)?;
            }
            Ok(())
        };
        put().with_context(|| format!("cannot write {}", spelt(path)))
    }

    pub fn remove(&self, path: &Path, entry: &Entry) -> Result<()> {
        let flags = if *entry == Entry::Folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let removed =
            self.parent_of(path).and_then(|(parent, name)| fs::unlinkat(parent, name, flags));
        removed.with_context(|| format!("cannot remove {}", spelt(path)))
    }

    pub fn names_in(&self, folder: &Path) -> Result<usize> {
        Ok(Dir::new(self.at(folder, OFlags::DIRECTORY)?)?.count().saturating_sub(2))
    }
}
