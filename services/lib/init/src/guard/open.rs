//! Opening a file, and truncating one by its name.

use std::{
    fs::File,
    io::{self, Seek, Write},
    os::fd::OwnedFd,
};

use redoubt_init::protocol::Access;
use redoubt_workspace::{
    Class, detect,
    journal::{MAX_KEPT_FILE_BYTES, Stamp, look_at},
    mask::{self, Format},
    tree::by_descriptor,
};
use rustix::{
    fs::{FileType, MemfdFlags, Mode, OFlags},
    io::Errno,
};

use super::{
    Answer, DONE, Guard,
    caller::Caller,
    fail,
    filter::At,
    locate::{Spot, Target},
    script,
    stand_ins::Hides,
    workspace::{Seen, Workspace},
};

/// The device that `/dev/tty` is.
const TERMINAL: (u32, u32) = (5, 0);
/// What the guard adds to each of its opens, so that none waits or gives it a terminal.
const OWN: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
/// Those that are acted on once, and are no property of the open file.
const MOMENTARY: OFlags =
    OFlags::CREATE.union(OFlags::EXCL).union(OFlags::TRUNC).union(OFlags::NOFOLLOW);

/// `file` was opened with the guard's own flags too.
pub fn as_asked(file: OwnedFd, flags: OFlags) -> io::Result<Answer> {
    if !flags.contains(OFlags::NONBLOCK) {
        rustix::fs::fcntl_setfl(&file, flags)?;
    }
    Ok(Answer::File(file, flags.contains(OFlags::CLOEXEC)))
}

pub fn in_memory(content: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(rustix::fs::memfd_create("redoubt", MemfdFlags::CLOEXEC)?);
    file.write_all(content).and_then(|()| file.rewind()).map(|()| file.into())
}

fn writes(flags: OFlags) -> bool {
    flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
}

fn create(spot: &Spot, flags: OFlags, mode: u32) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OWN | OFlags::NOFOLLOW;
    rustix::fs::openat(&spot.folder, &spot.name, flags, Mode::from_raw_mode(mode & 0o1777))
}

impl Guard {
    pub(super) fn open(
        &mut self,
        caller: &Caller,
        at: At,
        flags: OFlags,
        mode: u32,
    ) -> io::Result<Answer> {
        let path = caller.text(at.path.unwrap_or_default())?;
        if path == script::QUESTION.as_bytes() {
            return as_asked(in_memory(&self.scripts.take(caller)?)?, flags);
        }
        let spot = match self.workspace.locate_text(caller, at, Some(path))? {
            Target::Named(spot) => spot,
            Target::Nameless { was_granted: true, .. } => return fail(Errno::NOENT),
            Target::Nameless { file, .. } => {
                let file = rustix::fs::open(
                    by_descriptor(&file),
                    (flags | OWN) - OFlags::NOFOLLOW,
                    Mode::empty(),
                );
                return as_asked(file?, flags);
            }
        };
        let is_waiting = !flags.intersects(OFlags::NONBLOCK | OFlags::RDWR);
        let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        let device = spot.found.as_ref().map(|it| (it.stx_rdev_major, it.stx_rdev_minor));
        match spot.kind() {
            _ if spot.has_slash && flags.contains(OFlags::CREATE) => fail(Errno::ISDIR),
            Some(kind) if spot.has_slash && !kind.is_dir() => fail(Errno::NOTDIR),
            Some(FileType::CharacterDevice) if device == Some(TERMINAL) && !is_exclusive => {
                as_asked(
                    rustix::fs::open(caller.terminal()?, (flags | OWN) - MOMENTARY, Mode::empty())?,
                    flags,
                )
            }
            Some(FileType::Fifo) if !is_exclusive => {
                self.workspace.refuse_masked_pipe(&spot)?;
                match is_waiting {
                    true => self.open_pipe(caller, spot.open(OFlags::PATH)?, flags),
                    false => as_asked(spot.open(flags - MOMENTARY)?, flags),
                }
            }
            _ => as_asked(self.open_file(caller, &spot, flags, mode)?, flags),
        }
    }

    fn open_file(
        &mut self,
        caller: &Caller,
        spot: &Spot,
        flags: OFlags,
        mode: u32,
    ) -> io::Result<OwnedFd> {
        let (creates, is_nameless) =
            (flags.contains(OFlags::CREATE), flags.contains(OFlags::TMPFILE));
        let is_exclusive = creates && flags.contains(OFlags::EXCL);
        let workspace = &mut self.workspace;
        let is_special = spot.kind().is_some_and(|it| !it.is_file() && !it.is_symlink());
        let may_change = writes(flags)
            && (creates || spot.found.is_some() || workspace.stand_ins.has_changed())
            || creates && spot.found.is_none();
        let class = match may_change
            && !is_special
            && !(is_exclusive
                && spot.found.is_some()
                && workspace.access(&spot.path) != Access::Write)
        {
            true => workspace.class_for_changing(&spot.path)?,
            false if workspace.access(&spot.path) == Access::Withheld && !is_special => {
                return fail(Errno::NOENT);
            }
            false => workspace.class_for_reading(&spot.path)?,
        };
        let Some(class) = class else {
            if let Some(number) = workspace.shown_at(&spot.path) {
                return Ok(workspace.stand_ins.open(number, OFlags::RDONLY)?.into());
            }
            if is_nameless || creates && spot.found.is_none() {
                self.umask.adopt(caller, mode)?;
            }
            return match create(spot, flags, mode) {
                // It has become a link since it was looked at.
                Err(Errno::LOOP) if spot.kind() != Some(FileType::Symlink) => fail(Errno::STALE),
                opened => Ok(opened?),
            };
        };
        // Programs do without, as on NFS. Such a file could not be told from a masked one that was removed.
        if is_nameless {
            return fail(Errno::OPNOTSUPP);
        }
        let lasting = flags - MOMENTARY;
        let number =
            match workspace.see(spot, &class, !flags.contains(OFlags::WRONLY) && !is_exclusive)? {
                Seen::Absent if !creates => return fail(Errno::NOENT),
                Seen::Absent => {
                    let final_mode = self.umask.adopt(caller, mode)?;
                    return workspace.create(spot, &class, flags, (mode, final_mode));
                }
                _ if is_exclusive => return fail(Errno::EXIST),
                Seen::Real(_)
                    if is_special && creates && spot.kind() == Some(FileType::Directory) =>
                {
                    return fail(Errno::ISDIR);
                }
                Seen::Real(Some(file))
                    if (lasting - OWN - OFlags::LARGEFILE).is_empty() && !writes(flags) =>
                {
                    return Ok(file.into());
                }
                Seen::Real(_) if !writes(flags) || spot.kind() != Some(FileType::RegularFile) => {
                    return spot.open(lasting);
                }
                Seen::Real(_) if !workspace.holds(spot, &class, false) => {
                    return workspace.open_to_write(spot, flags);
                }
                Seen::Real(_) => workspace.copy_of_real(spot)?,
                Seen::Unfinished(_) if writes(flags) => return fail(Errno::BUSY),
                Seen::Unfinished(file) => {
                    return in_memory(&Format::Lines.mask(&detect::read_at(
                        &file,
                        0,
                        mask::MAX_BYTES,
                    )?));
                }
                Seen::StandIn(number) => number,
            };
        let file = workspace.stand_ins.open(number, lasting | flags & OFlags::TRUNC)?;
        if writes(flags) {
            workspace.hold(spot, Some(number), None)?;
        } else if workspace.stand_ins.get(&spot.path).is_some_and(|it| it.hides != Hides::Nothing) {
            workspace.recorder.note_masked(&spot.path);
        }
        Ok(file.into())
    }

    pub(super) fn truncate(&mut self, caller: &Caller, at: At, length: u64) -> io::Result<Answer> {
        let Answer::File(file, _) = self.open(caller, at, OFlags::WRONLY | OFlags::NONBLOCK, 0)?
        else {
            return fail(Errno::INVAL);
        };
        rustix::fs::ftruncate(file, length)?;
        DONE
    }
}

impl Workspace {
    /// Password managers serve a `.env` through a pipe.
    fn refuse_masked_pipe(&mut self, spot: &Spot) -> io::Result<()> {
        let class = self.class_for_reading(&spot.path)?;
        let is_masked =
            class.is_some_and(|it| detect::by_path(&self.rules, &spot.path, &it).is_some());
        if is_masked && !self.recorder.is_made(spot) { fail(Errno::ACCESS) } else { Ok(()) }
    }

    /// `modes` are the one that was asked for, and that one after the umask.
    fn create(
        &mut self,
        spot: &Spot,
        class: &Class,
        flags: OFlags,
        modes: (u32, u32),
    ) -> io::Result<OwnedFd> {
        self.prepare_for_name(spot, class)?;
        if self.holds(spot, class, false) {
            let (number, file) = self.stand_ins.make(modes.1, flags - MOMENTARY)?;
            return self.hold(spot, Some(number), None).map(|()| file.into());
        }
        self.before(spot)?;
        match create(spot, flags | OFlags::EXCL, modes.0) {
            Ok(file) => self.note_open(spot, &file).map(|()| file),
            Err(errno) => {
                self.recorder.undone(&spot.path);
                fail(if errno == Errno::EXIST { Errno::STALE } else { errno })
            }
        }
    }

    fn open_to_write(&mut self, spot: &Spot, flags: OFlags) -> io::Result<OwnedFd> {
        let file = spot.open(flags - MOMENTARY)?;
        self.before(spot)?;
        let twins = self.before_twins(spot)?;
        if flags.contains(OFlags::TRUNC) {
            rustix::fs::ftruncate(&file, 0)
                .or_else(|_| spot.open(OFlags::WRONLY | OFlags::TRUNC).map(drop))?;
        }
        twins.iter().chain([spot]).try_for_each(|name| self.note_open(name, &file)).map(|()| file)
    }

    fn note_open(&mut self, spot: &Spot, file: &OwnedFd) -> io::Result<()> {
        self.recorder.opened(
            &spot.path,
            look_at(file, "")?.as_ref().map(Stamp::of),
            &mut self.chores,
        );
        Ok(())
    }

    /// A stand-in with the content, mode and time of `file`.
    pub fn copy_of(&mut self, mut file: File) -> io::Result<u64> {
        let own = file.metadata()?;
        if own.len() > MAX_KEPT_FILE_BYTES {
            return fail(Errno::FBIG);
        }
        let (number, mut copy) =
            self.stand_ins.make(std::os::unix::fs::MetadataExt::mode(&own), OFlags::WRONLY)?;
        io::copy(&mut file, &mut copy)?;
        copy.set_modified(own.modified()?).map(|()| number)
    }

    pub fn copy_of_real(&mut self, spot: &Spot) -> io::Result<u64> {
        self.copy_of(spot.open(OFlags::RDONLY)?.into())
    }
}
