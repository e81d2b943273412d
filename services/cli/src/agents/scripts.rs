//! The scripts that the commands in an agent's settings run, such as the user's hooks.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use redoubt_model::profile::Profile;

use super::settings::locate;
use crate::policy::expand;

const ENDINGS: [&str; 10] = ["bash", "cjs", "js", "mjs", "pl", "py", "rb", "sh", "ts", "zsh"];
/// Every run has the system's programs.
const SYSTEM: [&str; 3] = ["/bin", "/sbin", "/usr"];

pub struct Script {
    pub path: PathBuf,
    /// A shell reads it for its variables, which may be credentials.
    pub is_sourced: bool,
}

pub fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.permissions().mode() & 0o100 != 0)
}

/// Only programs count, since a command may also name the user's logs and documents.
pub fn named_in(command: &str) -> Vec<Script> {
    let words = shlex::split(command).unwrap_or_default();
    let words = words.iter().flat_map(|word| word.split([';', '|', '&', '(', ')']));
    let mut previous = "";
    let script = |word| {
        let is_sourced = ["source", "."].contains(&std::mem::replace(&mut previous, word));
        let path = expand(&word.replace("${HOME}", "~").replace("$HOME", "~"));
        let has_ending = path.extension().is_some_and(|own| ENDINGS.iter().any(|it| own == *it));
        (path.is_absolute() && path.is_file() && (has_ending || is_executable(&path)))
            .then_some(Script { path, is_sourced })
    };
    words.filter_map(script).collect()
}

impl Script {
    /// Whether the run has it with no copy.
    pub fn is_granted(&self, profile: &Profile) -> bool {
        let (files, search) = (&profile.filesystem, env::var_os("PATH").unwrap_or_default());
        let is_a_tool = files.user_tools
            && profile.image.is_none()
            && is_executable(&self.path)
            && env::split_paths(&search).any(|folder| self.path.parent() == Some(&folder));
        let granted = files.read.iter().chain(files.write.iter().flatten()).map(|it| expand(it));
        is_a_tool
            || granted.chain(SYSTEM.map(PathBuf::from)).any(|it| self.path.starts_with(it))
            || locate(&self.path).is_some_and(|found| found.is_in_workspace)
    }
}
