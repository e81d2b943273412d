//! One change that is held back, set against what the workspace has by now.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use redoubt_workspace::{
    git_config::Edits,
    journal::Stamp,
    tree::{self, Entry, Version, spelt},
};

use super::{
    history::{Held, History, identity},
    masks::{Masked, Masks},
    store::Store,
};

pub struct Step {
    pub path: PathBuf,
    pub existed: bool,
    pub present: Option<Stamp>,
    /// What the workspace has, as the run would be shown it.
    pub seen: Option<Version>,
    /// What the run has.
    pub after: Option<Version>,
    pub entry: Option<Entry>,
    /// That, with the credentials of what it replaces put back.
    pub new: Option<Version>,
    /// The workspace has it already.
    pub is_done: bool,
    pub conflict: bool,
    pub drops_credentials: bool,
    /// One that cannot be given its value again, so the step cannot be made.
    pub has_placeholder: bool,
}

/// What the workspace has at a path.
struct Present {
    stamp: Stamp,
    real: Version,
    masked: Option<Masked>,
}

impl Present {
    fn at(masks: &Masks, path: &Path) -> io::Result<Option<Self>> {
        let Some(stamp) = tree::stamp(path)? else { return Ok(None) };
        let masked =
            stamp.kind().is_file().then(|| masks.for_a_run(path, &masks.rules.classify(path)));
        Ok(Some(Self {
            stamp,
            real: Version::at(path, stamp)?,
            masked: masked.transpose()?.flatten(),
        }))
    }

    fn seen(&self) -> Version {
        self.masked.as_ref().map_or_else(|| self.real.clone(), |it| self.real.with(it.text.clone()))
    }
}

impl Step {
    /// `is_base` says whether what the workspace has is what the run began from.
    pub fn new(
        masks: &Masks,
        path: PathBuf,
        existed: bool,
        after: Option<Version>,
        is_base: impl Fn(Option<Stamp>, Option<&Version>) -> bool,
    ) -> io::Result<Self> {
        let present = Present::at(masks, &path)?;
        let (stamp, seen) =
            (present.as_ref().map(|it| it.stamp), present.as_ref().map(Present::seen));
        let entry = after.as_ref().map(Version::entry).transpose()?.flatten();
        let [has, wanted] = [&seen, &after].map(|it| identity(&path, it.as_ref()?));
        let is_base =
            is_base(stamp, seen.as_ref()) || is_base(stamp, present.as_ref().map(|it| &it.real));
        let restored = match (&after, &present) {
            (Some(after), Some(Present { real, masked: Some(masked), .. })) => {
                masked.restored(after, real).map(Some)
            }
            _ => Some(after.clone()),
        };
        let (is_done, conflict) = (has == wanted, has != wanted && !is_base);
        let masked = present.as_ref().and_then(|it| it.masked.as_ref());
        Ok(Self {
            drops_credentials: masked.is_some_and(|it| !it.is_kept_by(after.as_ref())),
            has_placeholder: restored.is_none(),
            path,
            existed,
            present: stamp,
            seen,
            after,
            entry,
            new: restored.flatten(),
            is_done,
            conflict,
        })
    }

    fn of_held(store: &Store, masks: &Masks, held: &Held) -> io::Result<Self> {
        let read = |name: &Option<String>| {
            let path = name.as_ref().map(|it| store.folder.join(it));
            let found = path.map(|path| {
                Version::at(&path, tree::stamp(&path)?.ok_or(io::ErrorKind::NotFound)?)
            });
            found.transpose()
        };
        let (after, shown) = (read(&held.stand_in)?, read(&held.shown)?);
        // The run's edits to git's config go beside those that others have made since.
        let merge = || {
            let edits = Edits::between(&shown?.small()?, &after.as_ref()?.small()?)?;
            let seen = Present::at(masks, &held.path).ok()??.seen();
            Some(seen.with(edits.applied_to(&seen.small()?)?))
        };
        let merged = merge();
        let is_merged = merged.is_some();
        Self::new(masks, held.path.clone(), held.base.is_some(), merged.or(after), |stamp, _| {
            is_merged || stamp == held.base
        })
    }

    pub fn is_a_folder(&self) -> bool {
        self.entry == Some(Entry::Folder)
    }
}

/// All that is held back from a run's workspace. A folder comes before what is in it.
pub fn held_back(store: &Store, history: &History) -> Result<Vec<Step>> {
    let mut steps = store.copy()?.map(|it| it.steps(&store.plan)).transpose()?.unwrap_or_default();
    let masks = history.masks(store);
    for held in &history.held {
        match Step::of_held(store, &masks, held) {
            // The run has just done with it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            step => steps.extend(
                Some(step.with_context(|| format!("cannot read {}", spelt(&held.path)))?)
                    .filter(|it| !it.is_done),
            ),
        }
    }
    steps.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(steps)
}

/// Marks the steps that have no folder to go in, and those that would remove a folder with more in it.
pub fn find_conflicts_among(steps: &mut [Step]) -> Result<()> {
    let folders =
        BTreeSet::from_iter(steps.iter().filter(|it| it.is_a_folder()).map(|it| it.path.clone()));
    let mut removed_from: BTreeMap<PathBuf, usize> = BTreeMap::new();
    for step in steps.iter().filter(|it| it.after.is_none() && it.present.is_some()) {
        *removed_from.entry(step.path.parent().unwrap_or(&step.path).into()).or_default() += 1;
    }
    for step in steps.iter_mut().filter(|it| !it.is_done) {
        // A folder that is missing is made.
        let mut above = step.path.ancestors().skip(1).take_while(|it| !folders.contains(*it));
        let nearest = above.find_map(|folder| tree::stamp(folder).ok()?);
        step.conflict |= step.after.is_some() && nearest.is_some_and(|it| !it.kind().is_dir());
        if step.present.is_some_and(|it| it.kind().is_dir()) {
            step.conflict |= tree::names_in(&step.path)?.1.len()
                > removed_from.get(&step.path).copied().unwrap_or_default();
        }
    }
    Ok(())
}
