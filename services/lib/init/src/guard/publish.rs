//! Gives the host what it may have of a stand-in: git's harmless settings and files, and edits to a
//! masked file that lose none of its credentials. What arrives is always a new file of the guard's writing.

use std::{
    fs::File,
    io::{self, Write},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Component, Path},
};

use redoubt_init::protocol::Access;
use redoubt_workspace::{
    Class,
    detect::{self, read_at},
    git_config::{self, Edits, Setting},
    is_git_folder,
    journal::Event,
    mask::{self, Format},
};
use rustix::{
    fs::{AtFlags, FileType, Mode, OFlags},
    io::Errno,
};

use super::{
    locate::Spot,
    stand_ins::{Hides, StandIn},
    workspace::Workspace,
};
use crate::sys;

/// A larger stand-in stays held back.
const MAX_BYTES: u64 = 16 << 20;
const MAX_REMEMBERED_SETTINGS: usize = 10_000;
/// All that a to-do list can say, but for `exec`.
const REBASE_STEPS: [&str; 21] = [
    "b", "break", "d", "drop", "e", "edit", "f", "fixup", "l", "label", "m", "merge", "noop", "p",
    "pick", "r", "reset", "reword", "s", "squash", "t",
];

/// What the run has done to one config on the host.
#[derive(Default)]
pub struct Settings {
    added: Vec<Setting>,
    removed: Vec<Setting>,
}

pub fn is_to_do_list(path: &Path) -> bool {
    path.ends_with("rebase-merge/git-rebase-todo")
}

/// Empty if the host has no file there. `None` if it has one that is too large, or something else.
fn content_of(spot: &Spot) -> io::Result<Option<Vec<u8>>> {
    match spot.stamp() {
        None => Ok(Some(Vec::new())),
        Some(it) if it.kind() == FileType::RegularFile && it.size <= MAX_BYTES => {
            read_at(&spot.open(OFlags::RDONLY)?.into(), 0, MAX_BYTES).map(Some)
        }
        Some(_) => Ok(None),
    }
}

impl Workspace {
    /// Replaces the host's file by what `edit` makes of it, under the lock that git would take. False if
    /// someone else has that lock.
    pub fn replace_real(
        &mut self,
        spot: &Spot,
        mode: u32,
        edit: impl FnOnce(Vec<u8>) -> Option<Vec<u8>>,
    ) -> io::Result<bool> {
        let mut lock = spot.name.clone();
        lock.push(".lock");
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = match rustix::fs::openat(&spot.folder, &lock, flags, Mode::RUSR) {
            Err(Errno::EXIST) => return Ok(false),
            opened => File::from(opened?),
        };
        let write = || {
            let spot = Spot::at(&spot.path)?;
            let Some(text) = content_of(&spot)?.and_then(edit) else { return Ok(false) };
            file.write_all(&text)?;
            rustix::fs::fchmod(&file, Mode::from_raw_mode(mode & 0o777))?;
            self.record(&spot, || {
                rustix::fs::renameat(&spot.folder, &lock, &spot.folder, &spot.name)
            })
            .map(|()| true)
        };
        let written: io::Result<bool> = { write }();
        if !matches!(written, Ok(true)) {
            let _ = rustix::fs::unlinkat(&spot.folder, &lock, AtFlags::empty());
        }
        written.map(|_| true)
    }

    /// False if it must be tried again. `is_over` says that the workload is dead.
    pub fn publish(&mut self, path: &Path, is_over: bool) -> io::Result<bool> {
        let known = self.stand_ins.get(path).filter(|it| it.is_changed).cloned();
        let Some((number, known)) = known.and_then(|it| Some((it.number?, it))) else {
            return Ok(true);
        };
        let spot = Spot::at(path)?;
        if let Some(target) = &known.link {
            let is_same = std::fs::read_link(path).is_ok_and(|own| own == *target);
            return if is_same { self.release(path).map(|()| true) } else { Ok(true) };
        }
        let file = self.stand_ins.open(number, OFlags::RDONLY)?;
        if !is_over && sys::has_writers(file.as_fd()) != Some(false) {
            return Ok(false);
        }
        let (own, class) = (file.metadata()?, self.class_for_changing(path)?.unwrap_or_default());
        let is_a_lock = class.protects_file() && path.extension().is_some_and(|it| it == "lock");
        let Some(real) = content_of(&spot)?.filter(|_| own.len() <= MAX_BYTES && !is_a_lock) else {
            return Ok(true);
        };
        let (text, mode) = (read_at(&file, 0, MAX_BYTES)?, own.mode());
        if known.shown.is_some() && !class.is_named_by_user {
            return self.publish_config(&spot, &class, known, &text, mode);
        }
        // The user may have changed only credentials since, or nothing.
        let hides = match known.hides {
            hides if known.base == spot.stamp() => hides,
            Hides::Lines(was) if Format::Lines.mask(&was) == Format::Lines.mask(&real) => {
                Hides::Lines(real.clone())
            }
            Hides::Nothing if text == real => Hides::Nothing,
            _ => return Ok(true),
        };
        let new = match &hides {
            Hides::Nothing => Some(text),
            Hides::Lines(was) => {
                Some(mask::restore(&text, was)).filter(|it| it.has_all).map(|it| it.bytes)
            }
            Hides::All => (text == mask::WHOLE.as_bytes()).then(|| real.clone()),
        };
        let Some(new) = new else { return Ok(true) };
        let is_masked = detect::by_path(&self.rules, path, &class) == Some(Format::Lines);
        if new != real || spot.stamp().is_none_or(|it| it.mode != mode) {
            let may_arrive = match class.protects_file() {
                true => !class.is_named_by_user && self.is_harmless(&spot, &new),
                false => is_masked || hides != Hides::Nothing,
            };
            if !may_arrive {
                return Ok(true);
            }
            let mut is_current = false;
            let edit = |now| {
                is_current = now == real;
                is_current.then_some(new)
            };
            if !self.replace_real(&spot, mode, edit)? || !is_current {
                return Ok(false);
            }
        }
        // The run goes on seeing what it wrote, its own credentials included, until the host changes it.
        self.recorder.write(path, Event::Released)?;
        let copy = StandIn { is_changed: false, base: Spot::at(path)?.stamp(), hides, ..known };
        let stays = is_masked || copy.hides != Hides::Nothing || copy.base == spot.stamp();
        self.stand_ins.put(path, stays.then_some(copy));
        Ok(true)
    }

    /// The host's own edits stay, and the run sees them beneath those of its own that are held back.
    fn publish_config(
        &mut self,
        spot: &Spot,
        class: &Class,
        known: StandIn,
        text: &[u8],
        mode: u32,
    ) -> io::Result<bool> {
        let path = &spot.path;
        let Some(edits) = Edits::between(known.shown.as_deref().unwrap_or_default(), text) else {
            return Ok(true);
        };
        let is_masked = detect::by_path(&self.rules, path, class).is_some();
        let shown = |real: &[u8]| {
            if is_masked { Format::Lines.mask(real).into_owned() } else { real.to_vec() }
        };
        let Some(mut users) = content_of(spot)?.and_then(|real| git_config::parse(&shown(&real)))
        else {
            return Ok(true);
        };
        let done = self.settings.entry(path.clone()).or_default();
        users.retain(|it| !done.added.contains(it));
        users.extend(done.removed.iter().cloned());
        let (arriving, held) =
            if class.protects_file() { edits.split(&users) } else { (edits, Edits::default()) };
        if done.added.len() + done.removed.len() > MAX_REMEMBERED_SETTINGS {
            return Ok(true);
        }
        if !arriving.is_empty() || spot.found.is_none() && held.is_empty() {
            let edit = |real: Vec<u8>| {
                Some(mask::restore(&arriving.applied_to(&shown(&real))?, &real).bytes)
            };
            if !self.replace_real(spot, spot.stamp().map_or(mode & 0o666, |it| it.mode), edit)? {
                return Ok(false);
            }
            let done = self.settings.entry(path.clone()).or_default();
            done.removed.extend(arriving.removed.iter().filter(|it| users.contains(it)).cloned());
            done.added.retain(|it| !arriving.removed.contains(it));
            done.added.extend(arriving.added.into_iter().filter(|it| !users.contains(it)));
        }
        let spot = Spot::at(path)?;
        let real = content_of(&spot)?.unwrap_or_default();
        let shown = shown(&real);
        let Some(text) = held.applied_to(&shown).filter(|text| !held.is_empty() && *text != shown)
        else {
            return self.release(path).map(|()| true);
        };
        let hides = if shown == real { Hides::Nothing } else { Hides::Lines(real) };
        let number = Some(self.stand_ins.make_with(mode, &text)?.0);
        let new =
            StandIn { number, base: spot.stamp(), hides, shown: Some(shown), ..StandIn::default() };
        self.put_changed(path, new).map(|()| true)
    }

    /// Whether git would run nothing, and turn to no other config, for this text at `spot`.
    fn is_harmless(&self, spot: &Spot, text: &[u8]) -> bool {
        if self.rules.classify(spot.path.parent().unwrap_or(&spot.path)).protects_beneath() {
            return false;
        }
        if is_to_do_list(&spot.path) {
            return String::from_utf8_lossy(text).split('\n').all(|line| {
                let step = line.split([' ', '\t', '\r']).find(|it| !it.is_empty());
                step.is_none_or(|it| {
                    it.starts_with('#') || it == "update-ref" || REBASE_STEPS.contains(&it)
                })
            });
        }
        let (Ok(text), true) =
            (str::from_utf8(text), spot.found.is_none() || self.recorder.is_made(spot))
        else {
            return false;
        };
        let line = text.strip_suffix('\n').unwrap_or(text);
        match spot.name.to_str() {
            Some("commondir") => {
                line == "../.."
                    && spot.path.ancestors().nth(2).is_some_and(|it| it.ends_with(".git/worktrees"))
            }
            Some(".git") => {
                line.strip_prefix("gitdir: ").is_some_and(|it| self.is_in_a_git_folder(it))
            }
            _ => false,
        }
    }

    /// No link can be made in such a folder, and none can take the place of a folder above it.
    fn is_in_a_git_folder(&self, named: &str) -> bool {
        let path = Path::new(named);
        let mut grants = self.plan.places.iter().filter(|it| it.1 == Access::Write).map(|it| &it.0);
        let inside = match path.is_absolute() {
            true => grants.find_map(|it| match it.ends_with(".git") && is_git_folder(it) {
                true => path.strip_prefix(it).ok(),
                false => path.strip_prefix(it.join(".git")).ok(),
            }),
            false => named.trim_start_matches("../").strip_prefix(".git/").map(Path::new),
        };
        !named.contains(char::is_control)
            && inside
                .is_some_and(|it| it.components().all(|part| matches!(part, Component::Normal(_))))
    }
}
