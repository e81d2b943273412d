//! What a run did to the host's files, from the journals of its guards.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{BufRead, BufReader},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use redoubt_workspace::{
    git_index,
    journal::{
        Event, JOURNAL, KEPT, Line, MAX_KEPT_FILE_BYTES, Name, Stamp, as_name, look_at, nanoseconds,
    },
    tree::{self, Content, Entry, Version},
};
use serde::{Deserialize, Serialize};

use super::{
    masks::Masks,
    store::{HELD, HISTORY, Pack, Piece, Store},
};

/// A guard marks its journal every 50 ms while a file is open. What changed this much later is not the run's.
const AFTER_LAST_MARK: i64 = 500_000_000;
/// So that a run's end does not wait long.
const MAX_DIGESTED_BYTES: u64 = 4 << 30;
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// What was at a path before the run changed it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Found {
    pub stamp: Option<Stamp>,
    pub kept: Option<Piece>,
}

/// One path that has changed on the host.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Made {
    #[serde(with = "as_name")]
    pub path: PathBuf,
    pub before: Found,
    /// What someone else last saved there, between two of the run's changes.
    pub between: Option<Found>,
    pub left: Option<Stamp>,
    /// Of what was left, to know it by if it is written anew.
    pub identity: Option<Entry>,
    /// Before and after, with their credentials masked.
    pub entries: [Option<Entry>; 2],
    /// What was left, masked, if it is small.
    pub text: Option<Piece>,
    /// It was held back, until a person applied it.
    #[serde(default)]
    pub is_applied: bool,
}

/// One path at which the run saw a stand-in.
#[derive(Clone, Serialize, Deserialize)]
pub struct Held {
    #[serde(with = "as_name")]
    pub path: PathBuf,
    /// From the store's folder, as is `shown`. `None` for a removal.
    pub stand_in: Option<String>,
    pub base: Option<Stamp>,
    pub shown: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct History {
    /// A folder comes before what is in it.
    pub made: Vec<Made>,
    #[serde(skip)]
    pub held: Vec<Held>,
    pub outputs: Vec<Name>,
    /// Git's folders that the run took apart, a worktree's and a submodule's included.
    pub destroyed: Vec<Name>,
    /// Those that the run read with placeholders in them.
    pub masked: Vec<Name>,
    /// Those that it saw a stand-in for, whether or not that then arrived.
    pub stood_in: Vec<Name>,
    pub notes: Vec<String>,
}

/// The `.git` that `path` is or lies in.
pub fn git_folder(path: &Path) -> Option<&Path> {
    path.ancestors().filter(|it| it.ends_with(".git")).last()
}

/// One of git's objects, or a folder of them. Its name says what is in it.
pub fn is_an_object(path: &Path) -> bool {
    let inside = git_folder(path).and_then(|git| path.strip_prefix(git).ok());
    inside.is_some_and(|it| {
        !it.starts_with("refs")
            && !it.starts_with("logs")
            && it.iter().any(|name| name == "objects")
    })
}

pub fn is_an_index(path: &Path) -> bool {
    path.ends_with("index") && git_folder(path).is_some()
}

/// Equal for two versions that mean the same. `git status` rewrites an index and changes nothing in it.
pub fn identity(path: &Path, version: &Version) -> Option<Entry> {
    let index = (is_an_index(path) && version.content.size() <= MAX_KEPT_FILE_BYTES)
        .then(|| version.content.read().ok());
    match index.flatten().and_then(|it| git_index::staged(&it)) {
        Some(digest) => Some(Entry::File { mode: 0, size: 0, digest }),
        None => version.entry().ok()?,
    }
}

impl Found {
    /// `None` if there was nothing, or it is not kept.
    pub fn version(&self, store: &Store) -> Option<Version> {
        let stamp = self.stamp?;
        match &self.kept {
            Some(piece) => Some(store.version(stamp.mode, piece)),
            None => stamp.kind().is_dir().then(|| Version::folder(stamp.mode)),
        }
    }

    pub fn is_lost(&self) -> bool {
        self.kept.is_none() && self.stamp.is_some_and(|it| !it.kind().is_dir())
    }
}

impl Made {
    pub fn change(&self) -> &'static str {
        super::describe::word_for(self.before.stamp.is_some(), self.left.is_some())
    }

    /// Whether there was or is a file or a link here.
    pub fn is_of_a_file(&self) -> bool {
        [self.before.stamp, self.left].into_iter().flatten().any(|it| !it.kind().is_dir())
    }

    /// What is there, if it is still as the run left it.
    pub fn as_left(&self) -> Option<Version> {
        let left =
            self.left.filter(|left| tree::stamp(&self.path).is_ok_and(|it| it == Some(*left)))?;
        Version::at(&self.path, left).ok()
    }

    /// Reads what the run left, while that is still there. False if it is what was there before.
    pub fn settle(
        &mut self,
        store: &Store,
        masks: &Masks,
        room: &mut Room,
        pack: Option<&mut Pack>,
    ) -> bool {
        // A run can give a file its old time back, so a file that is kept is compared all the same.
        let looks_the_same = self.before.stamp == self.left;
        if looks_the_same && (self.before.kept.is_none() || self.as_left().is_none()) {
            return false;
        }
        if is_an_object(&self.path) {
            return self.before.stamp.is_none() || self.left.is_none();
        }
        let [before, after] =
            [self.before.version(store), self.as_left()].map(|it| it.filter(|it| room.admits(it)));
        let [before, after] = [before, after]
            .map(|it| it.map(|it| it.small().map_or(it.clone(), |text| it.with(text))));
        let real = [&before, &after].map(|it| identity(&self.path, it.as_ref()?));
        let is_a_folder = real[0] == Some(Entry::Folder);
        let is_the_same = if real.contains(&None) { looks_the_same } else { real[0] == real[1] };
        if is_the_same && !is_a_folder && self.between.is_none() {
            return false;
        }
        let shown = masks.for_people(&self.path, [before.clone(), after.clone()]);
        let entry = |side: usize, own: &Option<Version>| match (
            &shown[side].as_ref()?.content,
            &own.as_ref()?.content,
        ) {
            (Content::Bytes(masked), Content::Bytes(own)) if masked != own => {
                shown[side].as_ref()?.entry().ok()?
            }
            _ => real[side].clone(),
        };
        self.entries = [entry(0, &before), entry(1, &after)];
        let text = shown[1]
            .as_ref()
            .and_then(Version::small)
            .filter(|it| !it.contains(&0) && room.keeps(it));
        self.text = text.zip(pack).and_then(|(text, pack)| pack.add(&Content::Bytes(text)).ok());
        [_, self.identity] = real;
        true
    }
}

/// How much more is read for its digest, and kept for a diff.
pub struct Room {
    digested: u64,
    text: u64,
}

impl Default for Room {
    fn default() -> Self {
        Self { digested: MAX_DIGESTED_BYTES, text: MAX_TEXT_BYTES }
    }
}

impl Room {
    fn admits(&mut self, version: &Version) -> bool {
        let size = Some(version.content.size()).filter(|it| *it <= MAX_KEPT_FILE_BYTES);
        size.and_then(|it| self.digested.checked_sub(it)).map(|left| self.digested = left).is_some()
    }

    fn keeps(&mut self, text: &[u8]) -> bool {
        self.text.checked_sub(text.len() as u64).map(|left| self.text = left).is_some()
    }
}

#[derive(Default)]
struct Replay {
    /// Each with the time of its journal's last mark, if the run had not done with it.
    made: BTreeMap<PathBuf, (Made, Option<i64>)>,
    held: BTreeMap<PathBuf, Held>,
    outputs: BTreeSet<PathBuf>,
    destroyed: BTreeSet<PathBuf>,
    masked: BTreeSet<PathBuf>,
    stood_in: BTreeSet<PathBuf>,
    notes: Vec<String>,
}

impl Replay {
    fn of(store: &Store) -> Result<Self> {
        let (guards, mut lines) = (store.guards(), Vec::new());
        for guard in &guards {
            let Ok(journal) = File::open(store.folder.join(guard).join(JOURNAL)) else { continue };
            let last_mark =
                journal.metadata().map(|it| it.mtime() * 1_000_000_000 + it.mtime_nsec())?;
            // A guard that was killed may have left half a line.
            let own = BufReader::new(journal)
                .split(b'\n')
                .map_while(|it| serde_json::from_slice::<Line>(&it.ok()?).ok());
            let own = Vec::from_iter(own);
            let kept_bytes =
                store.folder.join(guard).join(KEPT).metadata().map_or(0, |it| it.len());
            // The clock may be set back.
            let mut time = 0;
            lines.extend(own.into_iter().map(|mut line| {
                // A power cut can leave a line without its content.
                if let Event::Found { stamp: Some(stamp), kept } = &mut line.event {
                    kept.take_if(|offset| offset.saturating_add(stamp.size) > kept_bytes);
                }
                time = line.time.max(time);
                (time, line, guard, last_mark)
            }));
        }
        lines.sort_by_key(|it| it.0);
        let mut replay = Self::default();
        lines
            .into_iter()
            .for_each(|(_, line, guard, last_mark)| replay.take(line, guard, last_mark));
        Ok(replay)
    }

    fn take(&mut self, Line { path, event, .. }: Line, guard: &str, last_mark: i64) {
        let (path, file) =
            (PathBuf::from(path), |name: &dyn std::fmt::Display| format!("{guard}/{name}"));
        match (event, self.made.get_mut(&path)) {
            (Event::Found { stamp, kept }, known) => {
                let piece = |(offset, stamp): (u64, Stamp)| Piece {
                    file: file(&KEPT),
                    offset,
                    size: stamp.size,
                };
                let found = Found { stamp, kept: kept.zip(stamp).map(piece) };
                let Some((made, open)) = known else {
                    let made =
                        Made { path: path.clone(), before: found, left: stamp, ..Made::default() };
                    return drop(self.made.insert(path, (made, Some(last_mark))));
                };
                match open {
                    // Another of the run's sandboxes left it so.
                    _ if made.left == stamp => {}
                    Some(_) => {}
                    None if made.left == made.before.stamp && made.between.is_none() => {
                        made.before = found
                    }
                    None => made.between = Some(found),
                }
                (made.left, *open) = (stamp, Some(last_mark));
            }
            (Event::Changing, Some((_, open))) => *open = Some(last_mark),
            (Event::Left(stamp), Some((made, open))) => {
                (made.left, *open) = (stamp, None);
                // Git replaces a repository's `HEAD`, and never removes it.
                let is_a_head = || {
                    path.ends_with("HEAD")
                        && git_folder(&path).is_some_and(|git| {
                            path.strip_prefix(git).is_ok_and(|it| {
                                !it.iter().any(|name| name == "refs" || name == "logs")
                            })
                        })
                };
                if stamp.is_none() && made.before.stamp.is_some() && is_a_head() {
                    self.destroyed.extend(path.parent().map(Into::into));
                }
            }
            (Event::Changing | Event::Left(_), None) => {}
            (Event::Held { stand_in, base, shown }, _) => {
                let [stand_in, shown] = [stand_in, shown].map(|it| it.map(|number| file(&number)));
                self.stood_in.insert(path.clone());
                self.held.insert(path.clone(), Held { path, stand_in, base, shown });
            }
            (Event::Released, _) => drop(self.held.remove(&path)),
            (Event::Output, _) => drop(self.outputs.insert(path)),
            (Event::Masked, _) => drop(self.masked.insert(path)),
            (Event::Note(note), _) => self.notes.push(note),
        }
    }
}

/// What a run that was cut short has left at a path that it had not done with.
fn left_unfinished(made: &Made, last_mark: i64) -> Option<Stamp> {
    let found = tree::parent_of(&made.path)
        .and_then(|(parent, name)| look_at(parent, name))
        .ok()
        .flatten()?;
    let stamp = Stamp::of(&found);
    let is_the_runs =
        stamp.kind().is_dir() || nanoseconds(found.stx_ctime) <= last_mark + AFTER_LAST_MARK;
    // Otherwise a stamp that no file has.
    Some(if is_the_runs { stamp } else { Stamp { modified: i64::MIN, ..stamp } })
}

impl History {
    /// As it was saved at the run's end, or else as the journals have it now.
    pub fn of(store: &Store) -> Result<Self> {
        match store.read::<Self>(HISTORY)? {
            Some(saved) => Ok(Self { held: store.read(HELD)?.unwrap_or_default(), ..saved }),
            None => Self::from_journals(store, false),
        }
    }

    /// `keeps_text` is for a run that is over, whose diff must not change with what happens later.
    pub fn from_journals(store: &Store, keeps_text: bool) -> Result<Self> {
        let Replay { made, held, outputs, destroyed, masked, mut stood_in, notes } =
            Replay::of(store)?;
        let rules = store.plan.rules();
        stood_in.retain(|path| made.contains_key(path) && !rules.protects(path));
        let names =
            |paths: &BTreeSet<PathBuf>| Vec::from_iter(paths.iter().map(|it| Name::from(&**it)));
        let (outputs_named, masked, stood_in) = (names(&outputs), names(&masked), names(&stood_in));
        let mut history = Self {
            made: Vec::new(),
            held: held.into_values().collect(),
            outputs: outputs_named,
            destroyed: names(&destroyed),
            masked,
            stood_in,
            notes,
        };
        let (masks, mut room) = (history.masks(store), Room::default());
        let mut pack = (keeps_text && !made.is_empty()).then(|| store.pack()).transpose()?;
        for (mut made, open) in made.into_values() {
            if let Some(last_mark) = open {
                made.left = left_unfinished(&made, last_mark);
            }
            let is_special =
                |it: &Stamp| !(it.kind().is_file() || it.kind().is_dir() || it.kind().is_symlink());
            if made.before.stamp.filter(is_special).is_some() {
                made.before.stamp = None;
            }
            if made.left.is_some_and(|it| is_special(&it)) && made.before.stamp.is_none() {
                continue;
            }
            // A tool marks its folder only once it has made it.
            let is_output =
                made.before.stamp.is_none() && made.path.ancestors().any(|it| outputs.contains(it));
            if !is_output && made.settle(store, &masks, &mut room, pack.as_mut()) {
                history.made.push(made);
            }
        }
        Ok(history)
    }

    pub fn masks(&self, store: &Store) -> Masks {
        Masks::new(&store.plan, self.masked.iter().chain(&self.stood_in).cloned().map(Into::into))
    }

    /// Removes the store if nothing is left to keep it for.
    pub fn save(&self, store: &Store) -> Result<()> {
        if self.made.is_empty() && self.held.is_empty() && !store.copy_folder.exists() {
            return store.remove();
        }
        store.sync(0);
        match self.held.is_empty() {
            true => _ = std::fs::remove_file(store.folder.join(HELD)),
            false => store.write(HELD, &self.held)?,
        }
        store.write(HISTORY, self)
    }
}
