//! The paths that a person names after a run.

use std::path::{Component, Path, PathBuf};

use super::history::git_folder;

/// With no paths, everything.
#[derive(Clone, Default)]
pub struct Selection(Vec<PathBuf>);

/// Without `.` and `..`, and whether or not it exists.
pub fn plain(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::ParentDir => drop(plain.pop()),
            part => plain.push(part),
        }
        plain
    })
}

impl Selection {
    /// A relative path is from `here` if that is in the workspace, and otherwise may be from either.
    pub fn new(paths: &[String], here: &str, workspace: &Path) -> Self {
        let here = Path::new(here);
        let starts = [
            here.is_absolute().then_some(here),
            (!here.starts_with(workspace)).then_some(workspace),
        ];
        let whole = paths
            .iter()
            .flat_map(|path| starts.into_iter().flatten().map(move |it| plain(&it.join(path))));
        // The way to the workspace may pass through a link.
        let real = |path: &PathBuf| {
            let above =
                path.ancestors().find(|it| it.canonicalize().is_ok_and(|it| it == workspace))?;
            Some(plain(&workspace.join(path.strip_prefix(above).ok()?)))
        };
        Self(whole.map(|path| real(&path).unwrap_or(path)).collect())
    }

    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, path: &Path) -> bool {
        self.is_everything() || self.0.iter().any(|named| path.starts_with(named))
    }

    /// Whether something beneath `folder` is named.
    pub fn needs(&self, folder: &Path) -> bool {
        self.0.iter().any(|named| named.starts_with(folder))
    }

    /// Git's own files count only where one of its folders is named.
    pub fn names_git_for(&self, path: &Path) -> bool {
        self.0.iter().any(|named| path.starts_with(named) && git_folder(named).is_some())
    }
}
