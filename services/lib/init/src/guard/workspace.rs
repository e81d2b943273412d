//! What the run sees at a path: the host's file, a stand-in, or nothing.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::{self, File},
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant, SystemTime},
};

use redoubt_init::protocol::{Access, GuardPlan};
use redoubt_workspace::{
    Class, Rules, detect, git_index,
    journal::{Event, MAX_KEPT_FILE_BYTES, Stamp, look_at, nanoseconds},
    mask::{self, Format},
    survey::{Survey, TIME_LIMIT},
};
use rustix::{
    fs::{CWD, OFlags},
    io::Errno,
};

use super::{
    Answer,
    caller::Caller,
    chores::{Chore, Chores},
    fail,
    locate::Spot,
    publish::Settings,
    recorder::{Recorder, now},
    repositories::Lock,
    stand_ins::{Hides, StandIn, StandIns},
};
use crate::sys;

/// How old the knowledge of a grant's own links and git config may be, at a change.
const SURVEY_AGE: Duration = Duration::from_millis(200);
/// A grant that cannot be changed is looked through only for links to masked files.
const READ_ONLY_DEPTH: usize = 1;
/// An editor is done with its temporary file well within this.
const NEWBORN: Duration = Duration::from_secs(10);
const WRITER_PATIENCE: Duration = Duration::from_millis(100);
const MAX_BESIDE: usize = 16;
const MAX_SNIFFED_BYTES: u64 = 64 << 10;

pub enum Seen {
    Absent,
    /// With the file, open for reading, if it had to be looked into.
    Real(Option<File>),
    StandIn(u64),
    /// Someone outside is still writing it, and it may become a copy of a masked file.
    Unfinished(File),
}

pub struct Workspace {
    pub plan: GuardPlan,
    pub rules: Rules,
    pub stand_ins: StandIns,
    pub recorder: Recorder,
    pub chores: Chores,
    pub lock: Lock,
    pub settings: HashMap<PathBuf, Settings>,
    /// The names that the run has linked to a file from, by its inode.
    pub twins: HashMap<u64, Vec<PathBuf>>,
    /// The thread whose call is being made.
    pub caller: i32,
    granted_mounts: HashSet<u64>,
    beside: BTreeSet<PathBuf>,
    /// The hidden files that were found to be as git has them.
    tracked: HashSet<Stamp>,
    /// By their places in the plan.
    surveyed: HashMap<usize, Instant>,
    started: i64,
    waited_for: u64,
    /// The stand-in with the plan's `shown` text.
    shown: Option<u64>,
}

fn lies_in(path: &Path, folder: &Path) -> bool {
    let rest =
        path.as_os_str().as_encoded_bytes().strip_prefix(folder.as_os_str().as_encoded_bytes());
    rest.is_some_and(|rest| rest.first().is_none_or(|byte| *byte == b'/'))
}

impl Workspace {
    pub fn new(plan: GuardPlan, store: OwnedFd, lock: OwnedFd) -> io::Result<Self> {
        let granted = plan.places.iter().filter(|it| matches!(it.1, Access::Write | Access::Read));
        let granted_mounts =
            granted.filter_map(|it| Some(look_at(CWD, &it.0).ok()??.stx_mnt_id)).collect();
        let (recorder, mut stand_ins) = (Recorder::new(&store)?, StandIns::new(store));
        let shown =
            plan.shown.as_ref().map(|(_, text)| stand_ins.make_with(0o444, text.as_bytes()));
        Ok(Self {
            rules: plan.rules(),
            shown: shown.transpose()?.map(|(number, _)| number),
            plan,
            stand_ins,
            recorder,
            chores: Chores::default(),
            lock: Lock::new(lock),
            settings: HashMap::new(),
            twins: HashMap::new(),
            caller: 0,
            granted_mounts,
            beside: BTreeSet::new(),
            tracked: HashSet::new(),
            surveyed: HashMap::new(),
            started: now(),
            waited_for: 0,
        })
    }

    /// The innermost place that `path` lies in.
    fn place_of(&self, path: &Path) -> Option<usize> {
        self.plan.places.iter().rposition(|(place, _)| lies_in(path, place))
    }

    pub fn access(&self, path: &Path) -> Access {
        self.place_of(path).map_or(Access::Own, |place| self.plan.places[place].1)
    }

    pub fn grant_of(&self, path: &Path) -> PathBuf {
        self.place_of(path).map(|place| self.plan.places[place].0.clone()).unwrap_or_default()
    }

    pub fn holds_a_place(&self, folder: &Path) -> bool {
        self.plan.places.iter().any(|(place, _)| lies_in(place, folder))
    }

    pub fn is_granted_mount(&self, mount: u64) -> bool {
        self.granted_mounts.contains(&mount)
    }

    /// The rules go by paths, so nothing may be reached by a path that is not its own.
    pub fn refuse_detours(&self, spot: &Spot) -> io::Result<()> {
        let may_be_procs =
            spot.found.as_ref().is_some_and(|it| it.stx_dev_major == 0 && it.stx_size == 0);
        let is_procs = || {
            rustix::fs::fstatfs(&spot.folder).map(|it| it.f_type == rustix::fs::PROC_SUPER_MAGIC)
        };
        if may_be_procs && !lies_in(&spot.path, "/proc".as_ref()) && is_procs()? {
            return fail(Errno::ACCESS);
        }
        // Another run that has the same kept home can rename the folders above a mount point.
        if lies_in(&spot.path, &self.plan.home) && self.access(&spot.path) == Access::Own {
            let found = if spot.found.is_some() { spot.found } else { look_at(&spot.folder, "")? };
            if found.is_some_and(|it| self.is_granted_mount(it.stx_mnt_id)) {
                return fail(Errno::ACCESS);
            }
        }
        Ok(())
    }

    /// Not before the run has need of it, so that a launch does not wait.
    fn survey(&mut self, is_for_a_change: bool) -> io::Result<()> {
        for (place, (root, access)) in self.plan.places.iter().enumerate() {
            let depth = match (self.surveyed.get(&place), access) {
                (None, Access::Write) => usize::MAX,
                (None, Access::Read) => READ_ONLY_DEPTH,
                (Some(last), Access::Write) if is_for_a_change && last.elapsed() > SURVEY_AGE => 0,
                _ => continue,
            };
            let (home, named) = (&self.plan.home, &self.plan.protected_paths);
            let mut survey = Survey { rules: &mut self.rules, home, named };
            named.iter().filter(|it| it.is_absolute()).for_each(|path| drop(survey.protect(path)));
            if !survey.look_through(root, depth) {
                let note = format!(
                    "{} is too large to look through in {TIME_LIMIT:?}, so the targets of links deep in it were not protected",
                    root.display()
                );
                self.recorder.write(root, Event::Note(note))?;
            }
            self.surveyed.insert(place, Instant::now());
        }
        Ok(())
    }

    /// `None` where the guard has nothing to watch.
    pub fn class_for_reading(&mut self, path: &Path) -> io::Result<Option<Class>> {
        if !matches!(self.access(path), Access::Write | Access::Read) {
            return Ok(None);
        }
        self.survey(false)?;
        Ok(Some(self.rules.classify(path)))
    }

    /// A mount that says read-only falls off when the user replaces what it covers, and this does not.
    pub fn class_for_changing(&mut self, path: &Path) -> io::Result<Option<Class>> {
        match self.access(path) {
            _ if self.shown_at(path).is_some() => fail(Errno::ROFS),
            Access::Read | Access::Withheld => fail(Errno::ROFS),
            Access::Own => {
                self.recorder.beat();
                if self.beside.len() < MAX_BESIDE && self.is_beside_a_grant(path) {
                    self.beside.insert(path.into());
                }
                Ok(None)
            }
            Access::Write => {
                self.survey(true)?;
                self.lock.take_for(path, &self.grant_of(path))?;
                Ok(Some(self.rules.classify(path)))
            }
        }
    }

    /// Such a place looks like the host's, and is the sandbox's own. Programs know `/tmp` for scratch
    /// space, and keep their own hidden files in a home.
    fn is_beside_a_grant(&self, path: &Path) -> bool {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else { return false };
        self.plan.lifted.iter().any(|grant| lies_in(grant, folder))
            && !self.plan.lifted.iter().any(|grant| lies_in(path, grant))
            && !name.as_encoded_bytes().starts_with(b".")
            && !folder.ends_with("tmp")
            && !self.holds_a_place(path)
    }

    /// Git is shown a tracked file as it is, or it would commit the other text.
    pub fn shown_at(&self, path: &Path) -> Option<u64> {
        self.plan.shown.as_ref().filter(|(own, _)| own.as_os_str() == path.as_os_str())?;
        self.shown.filter(|_| !(self.is_for_git() && git_index::tracks_path(path)))
    }

    /// Any program can take git's name, so nothing may depend on this that git would not give it anyway.
    pub fn is_for_git(&self) -> bool {
        let program = fs::read(format!("/proc/{}/comm", self.caller)).unwrap_or_default();
        program == b"git\n" || program.starts_with(b"git-")
    }

    /// Git has the content of a hidden file that it tracks, and would commit a placeholder as a change.
    fn is_hidden_from_all_but_git(&mut self, spot: &Spot) -> bool {
        let Some(stamp) =
            spot.stamp().filter(|it| it.kind().is_file() && it.size <= MAX_KEPT_FILE_BYTES)
        else {
            return false;
        };
        if self.stand_ins.link_at(&spot.path).is_some() || !self.is_for_git() {
            return false;
        }
        let is_tracked = self.tracked.contains(&stamp)
            || git_index::tracks_path(&spot.path)
                && (spot
                    .open(OFlags::RDONLY)
                    .and_then(|it| detect::read_at(&it.into(), 0, stamp.size)))
                .is_ok_and(|it| git_index::tracks_content(&spot.path, &it));
        self.tracked.extend(is_tracked.then_some(stamp));
        is_tracked
    }

    /// Whether the run may not have the host's own file at `spot`, or put its own there.
    pub fn holds(&self, spot: &Spot, class: &Class, is_link: bool) -> bool {
        (if is_link { class.protects_link() } else { class.protects_file() })
            || self.stand_ins.get(&spot.path).is_some()
            || !is_link && detect::by_path(&self.rules, &spot.path, class) == Some(Format::Lines)
    }

    /// `reads` says whether the run may come to read it by what it is doing.
    pub fn see(&mut self, spot: &Spot, class: &Class, reads: bool) -> io::Result<Seen> {
        let path = &spot.path;
        if let Some(number) = self.shown_at(path) {
            return Ok(Seen::StandIn(number));
        }
        if class.hidden && self.is_hidden_from_all_but_git(spot) {
            return Ok(Seen::Real(None));
        }
        if let Some(known) = self.stand_ins.get(path) {
            // Git is making its next config from what it has been shown.
            let is_in_use = known.shown.is_some()
                && self.stand_ins.link_at(&path.with_added_extension("lock")).is_some();
            match known.base == spot.stamp() || is_in_use {
                true => {}
                false if known.is_changed && known.shown.is_some() => {
                    _ = self.publish(path, false)?
                }
                false if known.is_changed && (known.number.is_some() || spot.found.is_some()) => {}
                false => self.release(path)?,
            }
        }
        if let Some(known) = self.stand_ins.get(path) {
            return Ok(known.number.map_or(Seen::Absent, Seen::StandIn));
        }
        let Some(stamp) = spot.stamp() else { return Ok(Seen::Absent) };
        let by_path = detect::by_path(&self.rules, path, class);
        let is_open = match by_path {
            Some(Format::Lines) => false,
            Some(Format::Whole) => self.recorder.is_own(spot),
            None => class.in_dependencies || self.recorder.is_own(spot),
        };
        if is_open || !stamp.kind().is_file() {
            return Ok(Seen::Real(None));
        }
        let file = match spot.open(OFlags::RDONLY) {
            Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
                return Ok(Seen::Real(None));
            }
            opened => File::from(opened?),
        };
        let is_new = by_path.is_none() && self.is_new_from_outside(spot, class);
        let is_unfinished = is_new && reads && self.is_still_being_made(spot, &file);
        let mut format = detect::format_of(&self.rules, path, class, &file)?;
        if is_new
            && format.is_none()
            && mask::looks_like_settings(&detect::read_at(&file, 0, MAX_SNIFFED_BYTES)?)
        {
            if is_unfinished {
                return Ok(Seen::Unfinished(file));
            }
            format = Some(Format::Lines).filter(|_| !git_index::tracks_path(path));
        }
        match format {
            Some(format) => self.mask(spot, class, file, format, by_path == Some(Format::Lines)),
            None => Ok(Seen::Real(Some(file))),
        }
    }

    /// Such a file may be the copy of a masked one that an editor is saving.
    fn is_new_from_outside(&self, spot: &Spot, class: &Class) -> bool {
        let is_beside_config = || spot.path.parent().is_some_and(|it| it.ends_with(".git"));
        spot.found.as_ref().is_some_and(|it| {
            nanoseconds(it.stx_ctime) > self.started - NEWBORN.as_nanos() as i64 / 100
                && it.stx_size <= MAX_SNIFFED_BYTES
        }) && (!class.in_git || is_beside_config())
            && !self.recorder.is_runs(spot)
            && !detect::is_example(&spot.name)
            && !self.rules.unmasked.contains(&spot.path)
            && self.recorder.output_folder(&self.grant_of(&spot.path), &spot.path).is_none()
            && !(class.in_git && spot.path.extension().is_some_and(|it| it == "lock"))
    }

    fn is_still_being_made(&mut self, spot: &Spot, file: &File) -> bool {
        let Some(found) = &spot.found else { return false };
        let born = Some(nanoseconds(found.stx_btime)).filter(|it| *it != 0);
        if now() - born.unwrap_or(nanoseconds(found.stx_ctime)) > NEWBORN.as_nanos() as i64 {
            return false;
        }
        let is_first = std::mem::replace(&mut self.waited_for, found.stx_ino) != found.stx_ino;
        let deadline = Instant::now() + if is_first { WRITER_PATIENCE } else { Duration::ZERO };
        while sys::has_writers(file.as_fd()) == Some(true) {
            if Instant::now() >= deadline {
                return true;
            }
            thread::sleep(Duration::from_micros(200));
        }
        false
    }

    /// `always` is for a file that may gain a credential while the run has it open.
    fn mask(
        &mut self,
        spot: &Spot,
        class: &Class,
        file: File,
        format: Format,
        always: bool,
    ) -> io::Result<Seen> {
        let real = detect::read_at(&file, 0, mask::MAX_BYTES + 1)?;
        let is_cut = real.len() as u64 > mask::MAX_BYTES;
        let (text, hides) = match detect::masked(format, &spot.path, class, &real) {
            None if !always || is_cut => return Ok(Seen::Real(Some(file))),
            None => (real, Hides::Nothing),
            Some(text) if format.for_content(&real) == Format::Lines => (text, Hides::Lines(real)),
            Some(text) => (text, Hides::All),
        };
        let base = spot.stamp();
        let (number, copy) = self.stand_ins.make_with(base.map_or(0, |it| it.mode), &text)?;
        copy.set_modified(file.metadata()?.modified().unwrap_or(SystemTime::UNIX_EPOCH))?;
        let shown = detect::is_git_config(&spot.path).then_some(text);
        let stand_in = StandIn { number: Some(number), base, hides, shown, ..StandIn::default() };
        self.stand_ins.put(&spot.path, Some(stand_in));
        Ok(Seen::StandIn(number))
    }

    /// From here on the run sees this number at `spot`, or nothing, and the host does not.
    pub fn hold(
        &mut self,
        spot: &Spot,
        number: Option<u64>,
        link: Option<PathBuf>,
    ) -> io::Result<()> {
        self.stand_ins.require_room()?;
        let known = self.stand_ins.get(&spot.path).cloned();
        let known = known.unwrap_or_else(|| StandIn { base: spot.stamp(), ..StandIn::default() });
        let shown =
            known.shown.clone().or_else(|| detect::is_git_config(&spot.path).then(Vec::new));
        self.chores.add(Chore::Publish(spot.path.clone()));
        match known.is_changed && known.number == number {
            true => Ok(()),
            false => self.put_changed(&spot.path, StandIn { number, link, shown, ..known }),
        }
    }

    pub fn put_changed(&mut self, path: &Path, mut new: StandIn) -> io::Result<()> {
        if let Some(shown) = new.shown.as_ref().filter(|_| new.shown_number.is_none()) {
            new.shown_number = Some(self.stand_ins.make_with(0o644, shown)?.0);
        }
        let event = Event::Held { stand_in: new.number, base: new.base, shown: new.shown_number };
        self.recorder.write(path, event)?;
        self.stand_ins.put(path, Some(StandIn { is_changed: true, was_changed: true, ..new }));
        Ok(())
    }

    pub fn release(&mut self, path: &Path) -> io::Result<()> {
        if self.stand_ins.link_at(path).is_some() {
            self.recorder.write(path, Event::Released)?;
        }
        self.stand_ins.put(path, None);
        Ok(())
    }

    /// Does `change` to the host's own `spot`, on the record.
    pub fn record<T>(
        &mut self,
        spot: &Spot,
        change: impl FnOnce() -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        self.before(spot)?;
        let done = change();
        self.recorder.after(spot);
        Ok(done?)
    }

    pub fn before(&mut self, spot: &Spot) -> io::Result<()> {
        self.recorder.before(&self.grant_of(&spot.path), spot)
    }

    /// The other names of a file whose content is about to change, with that on their record too.
    pub fn before_twins(&mut self, spot: &Spot) -> io::Result<Vec<Spot>> {
        let inode = spot.found.as_ref().filter(|it| it.stx_nlink > 1).map(|it| it.stx_ino);
        let paths = inode.and_then(|it| self.twins.get(&it)).into_iter().flatten();
        let twins = paths.filter(|it| **it != spot.path).filter_map(|it| Spot::at(it).ok());
        let twins =
            Vec::from_iter(twins.filter(|it| it.stamp().map(|it: Stamp| it.inode) == inode));
        twins.iter().try_for_each(|twin| self.before(twin)).map(|()| twins)
    }

    /// One call could otherwise fill a disk between two looks of the runner's.
    pub fn allocate(&self, caller: &Caller, file: i32, length: u64) -> io::Result<Answer> {
        let mode = caller.args[1] as i32;
        let frees = mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE) != 0;
        let link = caller.link_to(file);
        let has = look_at(CWD, fs::read_link(&link).unwrap_or_default())
            .ok()
            .flatten()
            .map(|it| it.stx_blocks * 512);
        let is_too_much = rustix::fs::statvfs(link).is_ok_and(|disk| {
            let (free, all) = (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize);
            let floor = redoubt_init::protocol::disk_floor(all).min(free / 2);
            all > 0 && length.saturating_sub(has.unwrap_or_default()) > free - floor
        });
        if is_too_much && !frees { fail(Errno::NOSPC) } else { Ok(Answer::Continue) }
    }

    pub fn end_call(&mut self) {
        self.lock.release();
        self.recorder.flush_soon(&mut self.chores);
    }

    /// Gives it back if it must be tried again. `is_over` says that the workload is dead.
    pub fn attend_to(&mut self, chore: Chore, is_over: bool) -> Option<Chore> {
        let is_done = match &chore {
            Chore::Stamp(path) => self.recorder.stamp(path, is_over),
            // If it cannot be written, it stays held back.
            Chore::Publish(path) => self.publish(path, is_over).unwrap_or(true),
            Chore::Flush | Chore::Pipe(_) => {
                self.recorder.flush_when_due();
                true
            }
        };
        self.end_call();
        (!is_done).then_some(chore)
    }

    pub fn finish(&mut self) {
        while let Some((chore, _)) = self.chores.take_next() {
            self.attend_to(chore, true);
        }
        for path in self.beside.iter().filter(|it| it.symlink_metadata().is_ok()) {
            let note = format!(
                "the run made {} outside its grants, so your machine does not have it. For such work, make a folder and name it in --write",
                path.display()
            );
            let _ = self.recorder.write(path, Event::Note(note));
        }
    }
}
