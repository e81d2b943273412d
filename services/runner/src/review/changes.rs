//! A reviewed run's private copy of its workspace, and how that differs from what it began with.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs,
    io::Read,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use redoubt_chassis::files;
use redoubt_proto::{Change, Changes};
use serde::{Deserialize, Serialize};
use similar::TextDiff;

use super::tree::{Entry, Tree, spelt};
use crate::view::View;

const STATE: &str = "review.json";
const COPY: &str = "tree";
const MAX_PATCHED_FILE_BYTES: u64 = 1 << 20;
const MAX_PATCH_BYTES: usize = 4 << 20;
/// After this, patches are correct but no longer the shortest.
const DIFF_LIMIT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub struct Review {
    #[serde(skip)]
    folder: PathBuf,
    pub workspace: PathBuf,
    pub token: String,
    pub profile: String,
    base: Vec<(OsString, Entry)>,
}

/// One path that the run changed.
pub struct Step {
    pub path: PathBuf,
    before: Option<Entry>,
    pub after: Option<Entry>,
    /// What the workspace has there by now.
    pub present: Option<Entry>,
}

impl Review {
    /// `container_user` is whom a container runs as, since its mounts cannot map ids.
    pub fn begin(
        folder: PathBuf,
        workspace: PathBuf,
        view: &mut View,
        container_user: Option<u32>,
        (token, profile): (&str, &str),
    ) -> Result<()> {
        let own = rustix::process::geteuid();
        ensure!(
            own.is_root() || container_user.is_none_or(|user| user == own.as_raw()),
            "a review in a container needs a runner that is root, or that owns the workspace"
        );
        let (copy, skipped) = (folder.join(COPY), view.review_in(&workspace, folder.join(COPY))?);
        let make = || {
            files::make_private_dir(&copy)?;
            let original = fs::metadata(&workspace)?;
            fs::set_permissions(
                &copy,
                fs::Permissions::from_mode(original.mode() & 0o777 | 0o700),
            )?;
            if own.is_root() {
                std::os::unix::fs::chown(&copy, Some(original.uid()), Some(original.gid()))?;
            }
            let (from, to) = (Tree::open(&workspace)?, Tree::open(&copy)?);
            from.list(&skipped)?
                .iter()
                .try_for_each(|(path, entry)| to.put(path, entry, &from, true))?;
            let base = to.scan()?.into_iter().map(|(path, entry)| (path.into(), entry)).collect();
            Self {
                folder: folder.clone(),
                workspace,
                token: token.into(),
                profile: profile.into(),
                base,
            }
            .save()
        };
        make().inspect_err(|_| drop(remove_all(&folder))).context("the workspace cannot be copied")
    }

    pub fn save(&self) -> Result<()> {
        files::replace(&self.folder.join(STATE), serde_json::to_vec(self)?)
    }

    pub fn load(reviews: &Path, run: &str) -> Result<Option<Self>> {
        let folder = reviews.join(run);
        let is_an_id = run.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let Some(json) =
            is_an_id.then(|| files::read_if_present(&folder.join(STATE))).transpose()?.flatten()
        else {
            return Ok(None);
        };
        Ok(Some(Self { folder, ..serde_json::from_str(&json)? }))
    }

    pub fn remove(&self) -> Result<()> {
        remove_all(&self.folder)
    }

    /// The workspace, and the copy.
    pub fn trees(&self) -> Result<[Tree; 2]> {
        Ok([Tree::open(&self.workspace)?, Tree::open(&self.folder.join(COPY))?])
    }

    /// A folder comes before what is in it.
    pub fn steps(&self) -> Result<Vec<Step>> {
        let [workspace, copy] = self.trees()?;
        let (base, now) = (
            BTreeMap::from_iter(self.base.iter().map(|(path, entry)| (Path::new(path), entry))),
            copy.scan()?,
        );
        let paths =
            BTreeSet::from_iter(base.keys().copied().chain(now.keys().map(PathBuf::as_path)));
        let changed = paths.into_iter().filter(|path| base.get(path).copied() != now.get(*path));
        let step = |path: &Path| {
            Ok(Step {
                path: path.into(),
                before: base.get(path).copied().cloned(),
                after: now.get(path).cloned(),
                present: workspace.entry(path)?,
            })
        };
        changed.map(step).collect()
    }

    pub fn describe(&self, steps: &[Step]) -> Result<Changes> {
        let ([workspace, copy], deadline) = (self.trees()?, Instant::now() + DIFF_LIMIT);
        let folders = BTreeSet::from_iter(
            steps.iter().filter(|it| it.after == Some(Entry::Folder)).map(|it| &*it.path),
        );
        let mut removed_from: BTreeMap<&Path, usize> = BTreeMap::new();
        for parent in steps
            .iter()
            .filter(|it| it.after.is_none() && it.present.is_some())
            .filter_map(|it| it.path.parent())
        {
            *removed_from.entry(parent).or_default() += 1;
        }
        let (mut changes, mut room) = (Vec::new(), MAX_PATCH_BYTES);
        for Step { path, before, after, present } in steps {
            let parent = path.parent().filter(|it| {
                after.is_some() && !it.as_os_str().is_empty() && !folders.contains(it)
            });
            let has_no_place = parent
                .map(|it| workspace.entry(it))
                .transpose()?
                .is_some_and(|it| it != Some(Entry::Folder));
            let holds_more = present != after
                && *present == Some(Entry::Folder)
                && workspace.names_in(path)?
                    > removed_from.get(&**path).copied().unwrap_or_default();
            let patch = text_of(&workspace, path, present).zip(text_of(&copy, path, after)).map(
                |(old, new)| {
                    TextDiff::configure()
                        .deadline(deadline)
                        .diff_lines(&old, &new)
                        .unified_diff()
                        .to_string()
                },
            );
            let patch = patch.filter(|it| it.len() <= room).inspect(|it| room -= it.len());
            changes.push(Change {
                path: spelt(path),
                change: match (before, after) {
                    (None, _) => "added",
                    (_, None) => "deleted",
                    _ => "modified",
                }
                .into(),
                entry: after.as_ref().map(ToString::to_string).unwrap_or_default(),
                patch,
                conflict: present != before && present != after || has_no_place || holds_more,
            });
        }
        let written =
            Vec::from_iter(steps.iter().map(|it| (it.path.as_os_str(), &it.before, &it.after)));
        Ok(Changes {
            workspace: spelt(&self.workspace),
            digest: redoubt_model::digest(serde_json::to_vec(&written)?),
            changes,
        })
    }
}

/// Empty for what is not a file, and `None` for a file that cannot be shown as text.
fn text_of(tree: &Tree, path: &Path, entry: &Option<Entry>) -> Option<String> {
    let mut text = String::new();
    if let Some(Entry::File { size, .. }) = entry {
        tree.read(path, *size)
            .ok()
            .filter(|_| *size <= MAX_PATCHED_FILE_BYTES)?
            .read_to_string(&mut text)
            .ok()?;
    }
    Some(text)
}

/// Some tools leave folders that even their owner may not write to.
pub fn remove_all(folder: &Path) -> Result<()> {
    for entry in
        walkdir::WalkDir::new(folder).into_iter().flatten().filter(|it| it.file_type().is_dir())
    {
        let _ = fs::set_permissions(entry.path(), fs::Permissions::from_mode(0o700));
    }
    fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))
}
