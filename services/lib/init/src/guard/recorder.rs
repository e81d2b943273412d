//! Writes the journal, and keeps what the run is about to change.

use std::{
    collections::{HashMap, HashSet},
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use redoubt_workspace::{
    is_output_folder,
    journal::{Event, JOURNAL, KEPT, Line, MAX_KEPT_FILE_BYTES, Stamp, look_at},
    may_be_output_folder, tree,
};
use rustix::fs::{FileType, Mode, OFlags};

use super::{
    chores::{Chore, Chores},
    locate::Spot,
};
use crate::sys;

/// Small files have room of their own, so that large ones cannot crowd out the source.
const SMALL_FILE_BYTES: u64 = 1 << 20;
const ROOM_FOR_SMALL_FILES: u64 = 1 << 30;
const ROOM_FOR_LARGE_FILES: u64 = 2 << 30;
const MAX_JOURNAL_BYTES: u64 = 512 << 20;
const MAX_PATHS: usize = 1_000_000;
const HEARTBEAT: Duration = Duration::from_millis(40);
const FULL: &str = "the run changed more files than its journal holds, and its later changes are neither listed nor kept";

#[derive(Clone, Copy)]
struct Touched {
    /// There was nothing here before.
    is_made: bool,
    /// All that is in it was written by the run.
    is_own: bool,
    /// The run may still have it open.
    is_open: bool,
    left: Option<Stamp>,
}

/// A file or a folder as it was before it was renamed.
pub struct Moved {
    pub path: PathBuf,
    stamp: Option<Stamp>,
    was: Option<Touched>,
}

pub struct Recorder {
    journal: File,
    unwritten: Vec<u8>,
    has_flush_due: bool,
    journal_bytes: u64,
    last_written: Instant,
    kept: File,
    kept_bytes: u64,
    /// For small files, and for large.
    room: [u64; 2],
    touched: HashMap<OsString, Touched>,
    outputs: HashSet<OsString>,
    told_of_masks: HashSet<OsString>,
    is_full: bool,
}

pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as i64)
}

impl Touched {
    fn accounts_for(&self, stamp: Option<Stamp>) -> bool {
        self.left == stamp
            || self.is_open && self.left.map(|it| it.inode) == stamp.map(|it| it.inode)
    }
}

impl Recorder {
    pub fn new(store: &OwnedFd) -> io::Result<Self> {
        let make = |name| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = rustix::fs::openat(store, name, flags, Mode::empty())?;
            // The runner may be another user, and the folder above the store keeps all others out.
            rustix::fs::fchmod(&file, Mode::from_raw_mode(0o644)).map(|()| File::from(file))
        };
        Ok(Self {
            journal: make(JOURNAL)?,
            unwritten: Vec::new(),
            has_flush_due: false,
            journal_bytes: 0,
            last_written: Instant::now(),
            kept: make(KEPT)?,
            kept_bytes: 0,
            room: [ROOM_FOR_SMALL_FILES, ROOM_FOR_LARGE_FILES],
            touched: HashMap::new(),
            outputs: HashSet::new(),
            told_of_masks: HashSet::new(),
            is_full: false,
        })
    }

    fn add(&mut self, path: &Path, event: Event) {
        // A full journal still has room for what is held back.
        let is_over = self.journal_bytes > 2 * MAX_JOURNAL_BYTES;
        let line = Line { time: now(), path: path.into(), event };
        if !is_over && serde_json::to_writer(&mut self.unwritten, &line).is_ok() {
            self.unwritten.push(b'\n');
        }
    }

    /// It is in the journal when this returns, whatever then kills the sandbox.
    pub fn write(&mut self, path: &Path, event: Event) -> io::Result<()> {
        self.add(path, event);
        self.flush()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            let length = self.journal.write(&self.unwritten)?;
            self.unwritten.drain(..length);
            (self.journal_bytes, self.last_written) =
                (self.journal_bytes + length as u64, Instant::now());
        }
        Ok(())
    }

    pub fn flush_when_due(&mut self) {
        self.has_flush_due = false;
        let _ = self.flush();
    }

    pub fn flush_soon(&mut self, chores: &mut Chores) {
        if !self.unwritten.is_empty() && !std::mem::replace(&mut self.has_flush_due, true) {
            chores.add(Chore::Flush);
        }
    }

    /// The journal's time is the last at which the run is known to have been writing.
    pub fn beat(&mut self) {
        if self.last_written.elapsed() > HEARTBEAT {
            let _ = self.journal.set_modified(SystemTime::now());
            self.last_written = Instant::now();
        }
    }

    pub fn note_masked(&mut self, path: &Path) {
        if self.told_of_masks.len() < MAX_PATHS && self.told_of_masks.insert(path.into()) {
            self.add(path, Event::Masked);
        }
    }

    fn as_left(&self, path: &Path, stamp: Option<Stamp>) -> Option<&Touched> {
        self.touched.get(path.as_os_str()).filter(|it| it.accounts_for(stamp))
    }

    /// Whether it is as the run left it.
    pub fn is_runs(&self, spot: &Spot) -> bool {
        self.as_left(&spot.path, spot.stamp()).is_some()
    }

    pub fn is_made(&self, spot: &Spot) -> bool {
        self.as_left(&spot.path, spot.stamp()).is_some_and(|it| it.is_made)
    }

    pub fn is_own(&self, spot: &Spot) -> bool {
        self.as_left(&spot.path, spot.stamp()).is_some_and(|it| it.is_own)
    }

    /// The folder of build output that `path` is or lies in, beneath `grant`.
    pub fn output_folder<'a>(&self, grant: &Path, path: &'a Path) -> Option<&'a Path> {
        let is_marked = |folder: &Path, mark: &str| {
            let (own, mark) = (self.touched.get(folder.as_os_str()), folder.join(mark));
            // A run cannot make a folder of the user's into one that is not kept.
            self.outputs.contains(folder.as_os_str())
                || (own.is_some_and(|it| it.is_made)
                    || !self.touched.contains_key(mark.as_os_str()))
                    && mark.exists()
        };
        let (bytes, mut start) = (path.as_os_str().as_encoded_bytes(), grant.as_os_str().len() + 1);
        for name in bytes.get(start..)?.split(|byte| *byte == b'/') {
            let folder = Path::new(OsStr::from_bytes(&bytes[..start + name.len()]));
            start += name.len() + 1;
            if is_output_folder(OsStr::from_bytes(name))
                || may_be_output_folder(OsStr::from_bytes(name))
                    .is_some_and(|mark| is_marked(folder, mark))
            {
                return Some(folder);
            }
        }
        None
    }

    /// To be called before anything is done to `spot`, and `after` once it has been.
    pub fn before(&mut self, grant: &Path, spot: &Spot) -> io::Result<()> {
        let (path, stamp) = (&spot.path, spot.stamp());
        if let Some(folder) = self.output_folder(grant, path) {
            self.beat();
            let is_new =
                !self.outputs.contains(folder.as_os_str()) && self.outputs.len() < MAX_PATHS;
            if is_new && self.outputs.insert(folder.into()) {
                self.write(folder, Event::Output)?;
            }
            return Ok(());
        }
        let bytes = path.as_os_str().as_encoded_bytes();
        let is_a_git_lock = bytes.ends_with(b".lock") && path.iter().any(|name| name == ".git");
        if self.is_full || is_a_git_lock {
            return Ok(());
        }
        if self.journal_bytes > MAX_JOURNAL_BYTES || self.touched.len() >= MAX_PATHS {
            self.is_full = true;
            return self.write(grant, Event::Note(FULL.into()));
        }
        match self.as_left(path, stamp) {
            Some(it) if it.is_open => Ok(()),
            Some(_) => self.write(path, Event::Changing),
            None => {
                let kept = self.keep(spot);
                self.write(path, Event::Found { stamp, kept })?;
                let is_made = stamp.is_none();
                let touched = Touched { is_made, is_own: is_made, is_open: false, left: stamp };
                self.touched.insert(path.into(), touched);
                Ok(())
            }
        }
    }

    /// Where its content starts in the store, if there is any and it can be kept.
    fn keep(&mut self, spot: &Spot) -> Option<u64> {
        let Stamp { size, .. } = spot.stamp().filter(|it| it.size <= MAX_KEPT_FILE_BYTES)?;
        let room = &mut self.room[usize::from(size > SMALL_FILE_BYTES)];
        let left = room.checked_sub(size)?;
        let copied = match spot.kind()? {
            FileType::RegularFile => {
                let (mut file, mut small) =
                    (File::from(spot.open(OFlags::RDONLY).ok()?), [0; 16 << 10]);
                // The kernel's own copying takes longer to set up than these take to copy.
                match small.get_mut(..size as usize) {
                    Some(small) => {
                        file.read_exact(small).and_then(|()| self.kept.write_all(small)).is_ok()
                    }
                    None => {
                        io::copy(&mut file.take(size), &mut self.kept).is_ok_and(|it| it == size)
                    }
                }
            }
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(&spot.folder, &spot.name, Vec::new()).ok()?;
                target.count_bytes() as u64 == size
                    && self.kept.write_all(target.as_bytes()).is_ok()
            }
            _ => return None,
        };
        let start = self.kept_bytes;
        if !copied {
            let _ = self.kept.set_len(start).and_then(|()| self.kept.seek(SeekFrom::Start(start)));
            return None;
        }
        (*room, self.kept_bytes) = (left, start + size);
        Some(start)
    }

    pub fn leave(&mut self, path: &Path, stamp: Option<Stamp>) {
        let Some(touched) = self.touched.get_mut(path.as_os_str()) else { return };
        (touched.left, touched.is_open) = (stamp, false);
        touched.is_own |= stamp.is_none();
        if touched.is_made && stamp.is_none() {
            self.touched.remove(path.as_os_str());
        }
        self.add(path, Event::Left(stamp));
    }

    pub fn after(&mut self, spot: &Spot) {
        let Some(touched) = self.touched.get(spot.path.as_os_str()) else { return };
        let stamp = look_at(&spot.folder, &spot.name).ok().flatten().as_ref().map(Stamp::of);
        if !(touched.is_open && touched.accounts_for(stamp)) {
            self.leave(&spot.path, stamp);
        }
    }

    /// In place of `after`, for a file that the run now has open for writing.
    pub fn opened(&mut self, path: &Path, stamp: Option<Stamp>, chores: &mut Chores) {
        if let Some(touched) = self.touched.get_mut(path.as_os_str()) {
            touched.left = stamp;
            touched.is_own |= stamp.is_some_and(|it| it.size == 0);
            if !std::mem::replace(&mut touched.is_open, true) {
                chores.add(Chore::Stamp(path.into()));
            }
        }
    }

    /// In place of `after`, if nothing was done after all.
    pub fn undone(&mut self, path: &Path) {
        if let Some(touched) = self.touched.get(path.as_os_str()).filter(|it| !it.is_open) {
            self.leave(path, touched.left);
        }
    }

    pub fn about_to_move(&self, spot: &Spot) -> Moved {
        let was = self.as_left(&spot.path, spot.stamp()).copied();
        Moved { path: spot.path.clone(), stamp: spot.stamp(), was }
    }

    /// In place of `after`, for a name that `moved` now has.
    pub fn arrived(&mut self, moved: &Moved, to: &Path, chores: &mut Chores) {
        match moved.was.is_some_and(|it| it.is_open) {
            true => self.opened(to, moved.stamp, chores),
            false => self.leave(to, moved.stamp),
        }
        if let Some(touched) = self.touched.get_mut(to.as_os_str()) {
            touched.is_own = moved.was.is_some_and(|it| it.is_own);
        }
    }

    /// Notes how the run has left a file that it had open. False if it has it open still.
    pub fn stamp(&mut self, path: &Path, is_over: bool) -> bool {
        let Some(touched) = self.touched.get(path.as_os_str()).filter(|it| it.is_open).copied()
        else {
            return true;
        };
        let file = tree::open(path, OFlags::RDONLY).ok();
        let is_closed =
            is_over || file.as_ref().and_then(|it| sys::has_writers(it.as_fd())) == Some(false);
        let stamp = match &file {
            Some(file) => look_at(file, "").ok().flatten().as_ref().map(Stamp::of),
            None => tree::stamp(path).ok().flatten(),
        };
        if !touched.accounts_for(stamp) {
            // Someone else has put another file there.
            self.leave(path, touched.left);
        } else if is_closed {
            self.leave(path, stamp);
        } else {
            self.beat();
            return false;
        }
        true
    }
}
