//! What a sandbox's guard writes down, in a folder of its own: `journal`, with one event to a line;
//! `kept`, with the earlier content of what it changed; and the stand-ins, each under its number.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, FileType, Statx, StatxFlags};
use serde::{Deserialize, Serialize};

pub const JOURNAL: &str = "journal";
pub const KEPT: &str = "kept";
/// No larger file is kept for undo.
pub const MAX_KEPT_FILE_BYTES: u64 = 256 << 20;

/// A path in JSON: text if it is UTF-8, and otherwise its bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<&Path> for Name {
    fn from(path: &Path) -> Self {
        let bytes = || Self::Bytes(path.as_os_str().as_encoded_bytes().into());
        path.to_str().map_or_else(bytes, |text| Self::Text(text.into()))
    }
}

impl From<Name> for PathBuf {
    fn from(name: Name) -> Self {
        match name {
            Name::Text(text) => text.into(),
            Name::Bytes(bytes) => OsString::from_vec(bytes).into(),
        }
    }
}

/// For `#[serde(with)]`, on a path that is to be a `Name`.
pub mod as_name {
    use super::{Deserialize, Name, Path, PathBuf, Serialize};

    pub fn serialize<S: serde::Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        Name::from(path).serialize(to)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        Name::deserialize(from).map(Into::into)
    }
}

/// Enough to tell that a file has changed, without reading it. A folder has only its mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    /// With the file's type.
    pub mode: u32,
    pub inode: u64,
    pub size: u64,
    /// In nanoseconds since 1970, as all times here are.
    pub modified: i64,
}

pub fn nanoseconds(time: rustix::fs::StatxTimestamp) -> i64 {
    time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into())
}

/// What is at `name` itself, or `None` if nothing is.
pub fn look_at(
    folder: impl std::os::fd::AsFd,
    name: impl rustix::path::Arg,
) -> rustix::io::Result<Option<Statx>> {
    use rustix::io::Errno;
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
    match rustix::fs::statx(folder, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, wanted) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        found => found.map(Some),
    }
}

impl Stamp {
    pub fn of(found: &Statx) -> Self {
        let bare = Self { mode: found.stx_mode.into(), inode: 0, size: 0, modified: 0 };
        match bare.kind() {
            FileType::Directory => bare,
            _ => Self {
                inode: found.stx_ino,
                size: found.stx_size,
                modified: nanoseconds(found.stx_mtime),
                ..bare
            },
        }
    }

    pub fn kind(self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Line {
    pub time: i64,
    pub path: Name,
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// The run is about to change what it did not leave there itself.
    Found {
        stamp: Option<Stamp>,
        /// Where its content, or a link's target, starts in `kept`.
        kept: Option<u64>,
    },
    /// The run is about to change it again.
    Changing,
    /// The run has done with it.
    Left(Option<Stamp>),
    /// The run sees a stand-in here, which the host does not have.
    Held {
        /// `None` if it has removed what the host has.
        stand_in: Option<u64>,
        /// What the host had then.
        base: Option<Stamp>,
        /// For git's config, a copy of what the run was shown, from which its edits count.
        shown: Option<u64>,
    },
    /// The run sees the host's file again.
    Released,
    /// The run wrote in this folder of build output.
    Output,
    /// The run read this with placeholders in it.
    Masked,
    /// Something for a person to know.
    Note(String),
}
