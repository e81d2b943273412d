//! A file's mode, times and extended attributes.

use std::{io, os::fd::OwnedFd};

use redoubt_workspace::{
    journal::{Stamp, look_at},
    tree::by_descriptor,
};
use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, XattrFlags},
    io::Errno,
};

use super::{
    Answer, DONE, Guard,
    caller::Caller,
    fail,
    filter::{At, Attribute},
    locate::Target,
    workspace::Seen,
};

const MAX_VALUE_BYTES: u64 = 64 << 10;
const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;

/// With its arguments out of the caller's memory.
enum Change {
    Mode(u32),
    Times(Timestamps),
    Extended(Vec<u8>, Option<(Vec<u8>, XattrFlags)>),
}

impl Change {
    fn read(caller: &Caller, attribute: Attribute) -> io::Result<Self> {
        Ok(match attribute {
            Attribute::Mode(mode) => Self::Mode(mode & 0o7777),
            Attribute::Times(0) => {
                let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
                Self::Times(Timestamps { last_access: now, last_modification: now })
            }
            Attribute::Times(address) => {
                let bytes = caller.read(address, 4 * size_of::<i64>())?;
                let numbers =
                    Vec::from_iter(bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes));
                let time = |at: usize| Timespec { tv_sec: numbers[at], tv_nsec: numbers[at + 1] };
                Self::Times(Timestamps { last_access: time(0), last_modification: time(2) })
            }
            Attribute::Extended { size, .. } if size > MAX_VALUE_BYTES => {
                return fail(Errno::TOOBIG);
            }
            Attribute::Extended { name, value, size, flags } => {
                let value =
                    (caller.read(value, size as usize)?, XattrFlags::from_bits_retain(flags));
                Self::Extended(caller.text(name)?, Some(value))
            }
            Attribute::NoExtended { name } => Self::Extended(caller.text(name)?, None),
        })
    }

    fn make(&self, pinned: &OwnedFd) -> rustix::io::Result<()> {
        let path = by_descriptor(pinned);
        match self {
            Self::Mode(mode) => {
                match look_at(pinned, "")?.as_ref().map(|it| Stamp::of(it).kind()) {
                    Some(FileType::Symlink) => Err(Errno::OPNOTSUPP),
                    // A file written into a grant belongs to the grant's owner, who may be root.
                    Some(kind) if !kind.is_dir() && mode & SET_ID != 0 => Err(Errno::PERM),
                    _ => rustix::fs::chmod(path, Mode::from_raw_mode(*mode)),
                }
            }
            Self::Times(times) => rustix::fs::utimensat(CWD, path, times, AtFlags::empty()),
            Self::Extended(name, Some((value, flags))) => {
                rustix::fs::setxattr(path, &name[..], value, *flags)
            }
            Self::Extended(name, None) => rustix::fs::removexattr(path, &name[..]),
        }
    }
}

impl Guard {
    pub(super) fn set(
        &mut self,
        caller: &Caller,
        at: At,
        attribute: Attribute,
    ) -> io::Result<Answer> {
        let (workspace, mut change) = (&mut self.workspace, Change::read(caller, attribute)?);
        let spot = match workspace.locate(caller, at)? {
            Target::Named(spot) => spot,
            Target::Nameless { file, was_granted } => {
                let has_a_name = look_at(&file, "")?.is_some_and(|it| it.stx_nlink > 0);
                return if was_granted && has_a_name {
                    fail(Errno::PERM)
                } else {
                    change.make(&file).map_or_else(fail, |()| DONE)
                };
            }
        };
        if spot.has_slash && spot.kind().is_some_and(|it| !it.is_dir()) {
            return fail(Errno::NOTDIR);
        }
        let Some(class) = workspace.class_for_changing(&spot.path)? else {
            return change.make(&spot.open(OFlags::PATH)?).map_or_else(fail, |()| DONE);
        };
        let (seen, kind) = (workspace.see(&spot, &class, false)?, spot.kind());
        let is_held = kind == Some(FileType::RegularFile) && workspace.holds(&spot, &class, false);
        let is_users_folder = kind == Some(FileType::Directory)
            && class.protects_link()
            && !workspace.recorder.is_made(&spot);
        let number = match (seen, &mut change) {
            (Seen::Absent, _) => return fail(Errno::NOENT),
            // An access list is a mode by another name. Programs do without, as on other filesystems.
            (Seen::StandIn(_), Change::Extended(..)) => return fail(Errno::OPNOTSUPP),
            (_, Change::Extended(..)) if is_held || is_users_folder => {
                return fail(Errno::OPNOTSUPP);
            }
            (Seen::StandIn(number), _) => number,
            (_, Change::Mode(_)) if is_held => workspace.copy_of_real(&spot)?,
            (_, change) => {
                // Git passes over hooks that it cannot reach.
                if let Change::Mode(mode) = change
                    && is_users_folder
                {
                    *mode |= 0o500;
                }
                let pinned = spot.open(OFlags::PATH)?;
                // A time alone is nothing to undo.
                match matches!(change, Change::Times(_)) && !workspace.recorder.is_runs(&spot) {
                    true => change.make(&pinned)?,
                    false => workspace.record(&spot, || change.make(&pinned))?,
                }
                return DONE;
            }
        };
        change.make(&workspace.stand_ins.open(number, OFlags::PATH)?.into())?;
        if matches!(change, Change::Mode(_)) {
            workspace.hold(&spot, Some(number), None)?;
        }
        DONE
    }
}
