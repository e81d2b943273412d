//! Whether a path leads where the user made it lead. A run or a `git pull` can change the links in any
//! project, so a link there is believed only as far as it stays within that project.

use std::path::{Path, PathBuf};

use super::resolve::{Resolved, resolve};

/// The checkout that `path` is or lies in. Toolchains such as nvm and pyenv, and agents' own folders,
/// are checkouts hidden directly in the home, and are no projects.
pub fn project_of<'a>(path: &'a Path, home: &Path) -> Option<&'a Path> {
    let mut folders = path.ancestors().take_while(|folder| !home.starts_with(folder));
    folders.find(|folder| folder.join(".git").exists() && !is_hidden_in(folder, home))
}

pub fn is_hidden_in(folder: &Path, home: &Path) -> bool {
    folder.parent() == Some(home)
        && folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub(super) fn leaves_a_project(found: &Resolved, home: &Path) -> bool {
    let mut projects = found.links.iter().filter_map(|link| project_of(link.path.parent()?, home));
    projects.any(|project| !found.path.starts_with(project))
}

/// A file that the user's own links lead to.
pub struct UsersFile {
    pub path: PathBuf,
    /// A run in the working directory can change it.
    pub is_in_workspace: bool,
}

/// `here` is the working directory. `None` if `path` is not there, or a project's link leads it astray.
pub fn users_file(path: &Path, home: &Path, here: &Path) -> Option<UsersFile> {
    let (found, home) = (resolve(path).ok()?, &home.canonicalize().unwrap_or_else(|_| home.into()));
    let workspace = project_of(here, home).unwrap_or(here);
    let is_inside = |path: &Path| path.starts_with(workspace) && !home.starts_with(workspace);
    let is_in_workspace = is_inside(&found.path);
    let is_astray =
        leaves_a_project(&found, home) || !is_in_workspace && found.locations().any(is_inside);
    (!is_astray).then_some(UsersFile { path: found.path, is_in_workspace })
}
