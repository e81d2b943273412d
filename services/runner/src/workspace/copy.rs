//! A private copy of a workspace, with its credentials masked, and how that differs from what it began with.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::{self, File},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use redoubt_chassis::files;
use redoubt_chassis::files::remove_all;
use redoubt_init::protocol::{GuardPlan, disk_floor};
use redoubt_model::amount::Size;
use redoubt_workspace::{
    Class,
    journal::{Name, Stamp, look_at, nanoseconds},
    survey::Survey,
    tree::{self, Entry, Version, Write, spelt},
};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{
    history::{identity, is_an_index},
    masks::Masks,
    step::Step,
};

const STATE: &str = "review.json";
const TREE: &str = "tree";
const MAX_ENTRIES: usize = 500_000;
const MAX_BYTES: u64 = 8 << 30;

/// A file's inode, and when anything about it last changed, which no run can set.
type Mark = (u64, i64);

#[derive(Serialize, Deserialize)]
pub struct PrivateCopy {
    #[serde(skip)]
    folder: PathBuf,
    pub workspace: PathBuf,
    pub token: String,
    pub profile: String,
    base: Vec<(OsString, Entry)>,
    /// One for each of `base`, so that only the files which have changed are read again.
    #[serde(default)]
    marks: Vec<Mark>,
    #[serde(default)]
    pub masked: Vec<Name>,
}

/// A copy that is yet to be made.
pub struct Order<'a> {
    pub folder: &'a Path,
    pub workspace: &'a Path,
    /// Folders whose content is left out.
    pub skipped: &'a [PathBuf],
    pub plan: &'a GuardPlan,
    pub token: &'a str,
    pub profile: &'a str,
}

pub fn tree_in(folder: &Path) -> PathBuf {
    folder.join(TREE)
}

/// By their paths from `root`. A folder sorts before what is in it.
pub fn list(
    root: &Path,
    skipped: &[PathBuf],
    over: &CancellationToken,
) -> Result<BTreeMap<PathBuf, (Stamp, Mark)>> {
    let (mut entries, mut folders, mut bytes) = (BTreeMap::new(), vec![PathBuf::new()], 0);
    while let Some(inside) = folders.pop() {
        ensure!(!over.is_cancelled(), "the run has ended");
        let whole = root.join(&inside);
        let (folder, names) = tree::names_in(&whole)
            .with_context(|| format!("cannot read the folder {}", spelt(&whole)))?;
        for name in names {
            let path = inside.join(&name);
            let found =
                look_at(&folder, &name).with_context(|| format!("cannot read {}", spelt(&path)))?;
            let Some((stamp, found)) = found.map(|it| (Stamp::of(&it), it)) else { continue };
            let kind = stamp.kind();
            folders.extend(
                (kind.is_dir() && !skipped.contains(&whole.join(&name))).then(|| path.clone()),
            );
            if kind.is_dir() || kind.is_file() || kind.is_symlink() {
                bytes += stamp.size;
                entries.insert(path, (stamp, (found.stx_ino, nanoseconds(found.stx_ctime))));
            }
            ensure!(
                entries.len() <= MAX_ENTRIES && bytes <= MAX_BYTES,
                "a reviewed workspace holds at most {MAX_ENTRIES} files and {} GiB",
                MAX_BYTES >> 30
            );
        }
    }
    Ok(entries)
}

/// The masks for `root`, with what its links and hard links add to them.
pub fn surveyed(plan: &GuardPlan, root: &Path) -> Masks {
    let mut masks = Masks::new(plan, []);
    Survey { rules: &mut masks.rules, home: &plan.home, named: &[] }.look_through(root, usize::MAX);
    masks
}

fn require_room(folder: &Path, bytes: u64) -> Result<()> {
    let disk = rustix::fs::statvfs(folder)?;
    let free = disk.f_bavail * disk.f_frsize;
    let room = free - disk_floor(disk.f_blocks * disk.f_frsize).min(free / 2);
    ensure!(
        bytes <= room,
        "it takes {}, and the disk has room for {}",
        Size(bytes).roughly(),
        Size(room).roughly()
    );
    Ok(())
}

impl Order<'_> {
    pub fn make(&self, over: &CancellationToken) -> Result<()> {
        self.fill(over)
            .inspect_err(|_| drop(remove_all(self.folder)))
            .context("the workspace cannot be copied")
    }

    fn fill(&self, over: &CancellationToken) -> Result<()> {
        let (root, original) = (tree_in(self.folder), fs::metadata(self.workspace)?);
        files::make_private_dir(&root)?;
        fs::set_permissions(&root, fs::Permissions::from_mode(original.mode() & 0o777 | 0o700))?;
        if tree::serves_others() {
            std::os::unix::fs::chown(&root, Some(original.uid()), Some(original.gid()))?;
        }
        let (entries, masks) =
            (list(self.workspace, self.skipped, over)?, surveyed(self.plan, self.workspace));
        require_room(&root, entries.values().map(|it| it.0.size).sum())?;
        let mut copy = PrivateCopy {
            folder: self.folder.into(),
            workspace: self.workspace.into(),
            token: self.token.into(),
            profile: self.profile.into(),
            base: Vec::new(),
            marks: Vec::new(),
            masked: Vec::new(),
        };
        // Of the folders above the entry, the innermost last.
        let mut classes = vec![masks.rules.classify(self.workspace)];
        for (inside, (stamp, _)) in entries {
            ensure!(!over.is_cancelled(), "the run has ended");
            classes.truncate(inside.components().count());
            let class = masks
                .rules
                .step(classes.last().unwrap_or(&Class::default()), &self.workspace.join(&inside));
            match copy.add(&inside, stamp, &masks, &class) {
                // It has been removed since it was listed.
                Err(_)
                    if tree::stamp(&self.workspace.join(&inside)).is_ok_and(|it| it.is_none()) => {}
                added => added.with_context(|| format!("cannot copy {}", spelt(&inside)))?,
            }
            classes.push(class);
        }
        copy.save()
    }
}

impl PrivateCopy {
    fn add(&mut self, inside: &Path, stamp: Stamp, masks: &Masks, class: &Class) -> Result<()> {
        let (from, to) = (self.workspace.join(inside), tree_in(&self.folder).join(inside));
        let (mut version, mut mark) = (Version::at(&from, stamp)?, Mark::default());
        if stamp.kind().is_dir() {
            Write { path: to, expected: None, new: Some(Version::folder(stamp.mode | 0o700)) }
                .make()?;
        } else {
            if let Some(masked) =
                stamp.kind().is_file().then(|| masks.for_a_run(&from, class)).transpose()?.flatten()
            {
                version = version.with(masked.text);
                self.masked.push((&*from).into());
            } else if let Some(text) = version.small() {
                version = version.with(text);
            }
            let (parent, name) = tree::parent_of(&to)?;
            let modified =
                SystemTime::UNIX_EPOCH + Duration::from_nanos(stamp.modified.max(0) as u64);
            tree::make_file(&parent, name, &version)?
                .map(|file: File| file.set_modified(modified))
                .transpose()?;
            mark =
                look_at(&parent, name)?.map_or(mark, |it| (it.stx_ino, nanoseconds(it.stx_ctime)));
            if let tree::Content::Part { file, .. } = &mut version.content {
                *file = to;
            }
        }
        self.base.push((inside.into(), identity(&from, &version).context("it cannot be read")?));
        self.marks.push(mark);
        Ok(())
    }

    fn save(&self) -> Result<()> {
        files::replace(&self.folder.join(STATE), serde_json::to_vec(self)?)
    }

    pub fn load(folder: &Path) -> Result<Option<Self>> {
        let Some(json) = files::read_if_present(&folder.join(STATE))? else { return Ok(None) };
        Ok(Some(Self { folder: folder.into(), ..serde_json::from_str(&json)? }))
    }

    /// A folder comes before what is in it.
    pub fn steps(&self, plan: &GuardPlan) -> Result<Vec<Step>> {
        let (root, masks) =
            (tree_in(&self.folder), Masks::new(plan, self.masked.iter().cloned().map(Into::into)));
        let mut now = list(&root, &[], &CancellationToken::new())?;
        let mut pairs = Vec::new();
        for (position, (inside, before)) in self.base.iter().enumerate() {
            let (inside, own) = (Path::new(inside), now.remove(Path::new(inside)));
            let is_untouched = |(stamp, mark): (Stamp, Mark)| match before {
                Entry::Folder => stamp.kind().is_dir(),
                _ => self.marks.get(position) == Some(&mark),
            };
            pairs.extend(
                (!own.is_some_and(is_untouched)).then(|| (inside.to_owned(), Some(before), own)),
            );
        }
        pairs.extend(now.into_iter().map(|(inside, own)| (inside, None, Some(own))));
        pairs.sort_by(|a, b| a.0.cmp(&b.0));
        let mut steps = Vec::new();
        for (inside, before, own) in pairs {
            let (path, in_copy) = (self.workspace.join(&inside), root.join(&inside));
            let unreadable = || format!("cannot read {}", spelt(&inside));
            let after = own
                .map(|(stamp, _)| Version::at(&in_copy, stamp))
                .transpose()
                .with_context(unreadable)?;
            // An index is known by what it stages, or by its bytes.
            let is_before = |it: Option<&Version>| {
                it.and_then(|it| identity(&path, it)).as_ref() == before
                    || is_an_index(&path) && it.and_then(|it| it.entry().ok()?).as_ref() == before
            };
            if after.is_some() && before.is_some() && is_before(after.as_ref()) {
                continue;
            }
            let step =
                Step::new(&masks, path.clone(), before.is_some(), after, |_, seen| is_before(seen));
            steps.push(step.with_context(unreadable)?);
        }
        Ok(steps)
    }

    /// From here on, those paths count as unchanged.
    pub fn note_applied(&mut self, steps: &[Step]) -> Result<()> {
        let applied = BTreeSet::from_iter(steps.iter().map(|it| &*it.path));
        let marks =
            std::mem::take(&mut self.marks).into_iter().chain(std::iter::repeat(Mark::default()));
        let mut rows = Vec::from_iter(std::mem::take(&mut self.base).into_iter().zip(marks));
        rows.retain(|((inside, _), _)| !applied.contains(&*self.workspace.join(inside)));
        for step in steps {
            let entry = step.after.as_ref().and_then(|it| identity(&step.path, it));
            let inside = step.path.strip_prefix(&self.workspace)?;
            rows.extend(entry.map(|entry| ((inside.into(), entry), Mark::default())));
        }
        (self.base, self.marks) = rows.into_iter().unzip();
        self.save()
    }
}

/// The first file beneath `root` that a run would be shown with placeholders.
pub fn first_masked(plan: &GuardPlan, root: &Path, skipped: &[PathBuf]) -> Option<PathBuf> {
    let masks = surveyed(plan, root);
    let entries = walkdir::WalkDir::new(root)
        .into_iter()
        .filter_entry(|it| !skipped.iter().any(|own| own == it.path()));
    let is_masked = |path: &PathBuf| {
        masks.for_a_run(path, &masks.rules.classify(path)).is_ok_and(|it| it.is_some())
    };
    entries
        .flatten()
        .filter(|it| it.file_type().is_file())
        .map(walkdir::DirEntry::into_path)
        .find(is_masked)
}
