//! The scripts that the commands in an agent's settings run, such as the user's hooks.

use std::{
    collections::{BTreeMap, HashSet},
    env,
    ffi::OsStr,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use redoubt_model::profile::Profile;

use super::settings::{locate, read_text};
use crate::policy::expand;

const ENDINGS: [&str; 10] = ["bash", "cjs", "js", "mjs", "pl", "py", "rb", "sh", "ts", "zsh"];
/// Every run has the system's programs.
const SYSTEM: [&str; 3] = ["/bin", "/sbin", "/usr"];
const MAX_BESIDE: usize = 1024;

pub struct Script {
    pub path: PathBuf,
    /// Another reads it for its variables, which may be credentials.
    pub is_sourced: bool,
}

pub fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.permissions().mode() & 0o100 != 0)
}

/// Only programs count, since a command may also name the user's logs and documents.
fn is_script(path: &Path) -> bool {
    let has_ending = path.extension().is_some_and(|own| ENDINGS.iter().any(|it| own == *it));
    path.is_file() && (has_ending || is_executable(path))
}

/// `word` as a path, with the variable that it starts with filled in.
fn path_of(word: &str, variables: &BTreeMap<String, String>) -> PathBuf {
    let (first, rest) = word.split_once('/').unwrap_or((word, ""));
    let name = first.strip_prefix('$').map(|name| name.trim_matches(['{', '}']));
    let value = name.and_then(|name| variables.get(name).cloned().or(env::var(name).ok()));
    value.map_or_else(|| expand(word), |value| Path::new(&value).join(rest))
}

/// `variables` are those that the settings give to their commands.
pub fn named_in(command: &str, variables: &BTreeMap<String, String>) -> Vec<Script> {
    let words = shlex::split(command).unwrap_or_default();
    let words = words.iter().flat_map(|word| word.split([';', '|', '&', '(', ')']));
    let (mut previous, mut folder) = ("", PathBuf::new());
    let script = |word| {
        let path = PathBuf::from_iter(folder.join(path_of(word, variables)).components());
        let previous = std::mem::replace(&mut previous, word);
        if previous == "cd" {
            folder.clone_from(&path);
        }
        let is_sourced = ["source", "."].contains(&previous);
        (path.is_absolute() && is_script(&path)).then_some(Script { path, is_sourced })
    };
    words.filter_map(script).collect()
}

impl Script {
    /// The scripts in its folder that it names, as it does those that it sources or imports.
    pub fn helpers(&self) -> Vec<Self> {
        let text = read_text(&self.path).unwrap_or_default();
        let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let words = |line| str::split(line, |c: char| !c.is_alphanumeric() && !"-_.".contains(c));
        let imports =
            code.clone().filter(|line| line.contains("import") || line.contains("require("));
        let (files, modules): (HashSet<_>, HashSet<_>) =
            (code.flat_map(words).collect(), imports.flat_map(words).collect());
        let is_named = |path: &Path| {
            let is_in = |names: &HashSet<&str>, part: Option<&OsStr>| {
                part.and_then(OsStr::to_str).is_some_and(|name| names.contains(name))
            };
            is_in(&files, path.file_name()) || is_in(&modules, path.file_stem())
        };
        let beside = fs::read_dir(self.path.with_file_name("")).into_iter().flatten().flatten();
        let paths = beside.take(MAX_BESIDE).map(|entry| entry.path());
        let helpers = paths.filter(|path| *path != self.path && is_named(path) && is_script(path));
        helpers.map(|path| Self { path, is_sourced: true }).collect()
    }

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
