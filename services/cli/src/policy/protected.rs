//! The paths that only the caller knows to need protection: those that the user's own git obeys, and
//! those that the run's grants came from.
//!
//! Git's files are read here and not by git, which would cost every launch a process for each.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use redoubt_chassis::files;
use redoubt_workspace::git_config::{self, Setting};

use super::expand;

const MAX_FILES: usize = 64;
const MAX_BYTES: usize = 1 << 20;

/// Links are left for the runner to follow, since it protects them too. `None` for a pipe.
pub fn as_given(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    // For the runner, these would lead to its own descriptors.
    match ["/dev/fd", "/dev/stdin", "/proc"].iter().any(|own| path.starts_with(own)) {
        true => path.canonicalize().ok().filter(|real| real.is_file()),
        false => Some(path),
    }
}

/// Git's global and system settings, the files that they include, and the folders of hooks that they name.
pub fn obeyed_by_git() -> Vec<PathBuf> {
    let home = env::home_dir().unwrap_or_default();
    // The usual ones too, since the user's other shells may lack these variables.
    let mut settings = vec![
        PathBuf::from("/etc/gitconfig"),
        crate::agents::settings::config_folder().join("git/config"),
        home.join(".gitconfig"),
    ];
    let moved = ["GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"].into_iter().filter_map(env::var_os);
    settings.extend(moved.filter_map(|path| as_given(Path::new(&path))));
    with_what_they_name(settings)
}

fn with_what_they_name(mut unread: Vec<PathBuf>) -> Vec<PathBuf> {
    let (mut settings, mut hooks) = (Vec::<PathBuf>::new(), Vec::new());
    while let Some(file) = unread.pop().filter(|_| settings.len() < MAX_FILES) {
        // One that is absent counts, since the run could make it.
        let is_special = fs::metadata(&file).is_ok_and(|found| !found.is_file());
        if is_special || file.is_relative() || settings.contains(&file) {
            continue;
        }
        let bytes = files::read_bounded(&file, MAX_BYTES).unwrap_or_default();
        let all = git_config::parse(String::from_utf8_lossy(&bytes).as_bytes());
        for Setting { section, key, value, .. } in all.into_iter().flatten() {
            match (section.as_str(), key.as_str()) {
                _ if value.is_empty() || value == "/dev/null" => {}
                ("core", "hookspath") => hooks.push(expand(&value)),
                // Whatever its condition, which may hold for some repository in the workspace.
                ("include" | "includeif", "path") => {
                    unread.push(file.with_file_name("").join(expand(&value)))
                }
                _ => {}
            }
        }
        settings.push(file);
    }
    hooks.extend(settings);
    hooks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn includes_are_followed_once_and_a_relative_folder_of_hooks_stays_relative() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second, absent] = ["a", "b", "c"].map(|name| folder.path().join(name));
        fs::write(&first, "[include]\npath = b\n").unwrap();
        fs::write(&second, "[include]\npath = a\npath = c\n[core]\nhooksPath = .hooks\n").unwrap();
        let found = with_what_they_name(vec![first.clone(), PathBuf::from("/dev/null")]);
        assert_eq!(found, [PathBuf::from(".hooks"), first, second, absent]);
    }
}
