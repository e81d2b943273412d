//! The user's git identity and habits, without what holds a credential or runs a program of the host's.
//!
//! Git reads the user's own files here, outside any repository. Includes that have a condition are copied
//! with it, and git in the sandbox decides them.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use redoubt_model::credentials;
use redoubt_proto::SettingsFile;

use super::settings::{locate, read_text};

/// Git reads this before `~/.gitconfig`, which is left to the run.
const FOLDER: &str = ".config/git";
/// Whole sections end in a dot.
const COPIED: [&str; 25] = [
    "alias.",
    "author.",
    "branch.autosetuprebase",
    "branch.sort",
    "commit.verbose",
    "committer.",
    "core.autocrlf",
    "core.eol",
    "core.quotepath",
    "core.whitespace",
    "diff.algorithm",
    "diff.renames",
    "fetch.prune",
    "init.defaultbranch",
    "merge.conflictstyle",
    "merge.ff",
    "pull.",
    "push.autosetupremote",
    "push.default",
    "rebase.",
    "rerere.",
    "safe.directory",
    "user.email",
    "user.name",
    "user.useconfigonly",
];
const MAX_FILES: usize = 32;

fn file(name: &str, text: String) -> SettingsFile {
    SettingsFile { path: format!("{FOLDER}/{name}"), text, ..SettingsFile::default() }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

fn read_patterns(path: &Path) -> Option<String> {
    read_text(path).map(|text| credentials::remove_from_prose(&text))
}

/// Each key of one file, with its value.
fn read(path: &Path) -> Vec<(String, String)> {
    let Some(file) = locate(path).filter(|file| file.path.is_file()) else { return Vec::new() };
    // The workspace may have put itself on the PATH.
    let folders = env::var_os("PATH").unwrap_or_default();
    let folders = [PathBuf::from("/usr/bin")].into_iter().chain(env::split_paths(&folders));
    let mut programs = folders
        .filter(|folder| folder.is_absolute())
        .filter_map(|folder| locate(&folder.join("git")));
    let Some(program) = programs.find(|program| !program.is_in_workspace) else {
        return Vec::new();
    };
    let mut git = Command::new(program.path);
    git.args(["config", "--null", "--list", "--no-includes", "--file"]).arg(file.path);
    git.env_clear().env("GIT_DIR", "/nonexistent");
    let listed = git
        .current_dir("/")
        .stdin(Stdio::null())
        .output()
        .map(|ran| ran.stdout)
        .unwrap_or_default();
    let entry = |entry: &str| {
        let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
        (key.to_owned(), value.to_owned())
    };
    String::from_utf8_lossy(&listed).split_terminator('\0').map(entry).collect()
}

#[derive(Default)]
struct Copies {
    files: Vec<SettingsFile>,
    read: usize,
}

impl Copies {
    /// What the sandbox gets in place of the file.
    fn copy(&mut self, path: &Path) -> String {
        self.read += 1;
        let (mut text, entries) =
            (String::new(), if self.read <= MAX_FILES { read(path) } else { Vec::new() });
        for (key, value) in entries {
            let Some((section, name)) = key.rsplit_once('.') else { continue };
            let named = || path.with_file_name("").join(crate::policy::expand(&value));
            let is_copied = COPIED
                .iter()
                .any(|own| if own.ends_with('.') { key.starts_with(own) } else { key == *own });
            match (section.strip_prefix("includeif."), &*key) {
                (_, "include.path") => text += &self.copy(&named()),
                (Some(condition), _) if name == "path" => {
                    let included = self.copy(&named());
                    let name = self.keep(included);
                    text += &format!("[includeIf {}]\n\tpath = {name}\n", quoted(condition));
                }
                // Without it, `git add -A` would take what the user never commits.
                (_, "core.excludesfile") => {
                    let name = self.keep(read_patterns(&named()).unwrap_or_default());
                    text += &format!("[core]\n\texcludesFile = ~/{FOLDER}/{name}\n");
                }
                _ if is_copied
                    && !section.contains('.')
                    && (section != "alias" || !credentials::is_in(&value)) =>
                {
                    text += &format!("[{section}]\n\t{name} = {}\n", quoted(&value));
                }
                _ => {}
            }
        }
        text
    }

    fn keep(&mut self, text: String) -> String {
        let name = format!("redoubt-{}", self.files.len());
        self.files.push(file(&name, text));
        name
    }
}

pub fn settings() -> Vec<SettingsFile> {
    let home = env::home_dir().unwrap_or_default();
    let folder =
        env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = folder.unwrap_or(home.join(".config")).join("git");
    let usual = vec![folder.join("config"), home.join(".gitconfig")];
    let own = env::var_os("GIT_CONFIG_GLOBAL").map_or(usual, |path| vec![path.into()]);
    let mut copies = Copies::default();
    let text = String::from_iter(own.iter().map(|path| copies.copy(path)));
    let ignored = read_patterns(&folder.join("ignore"))
        .map(|text| SettingsFile { keeps_edits: true, ..file("ignore", text) });
    if !text.is_empty() {
        let including = SettingsFile {
            keeps_edits: true,
            ..file("config", "[include]\n\tpath = redoubt\n".into())
        };
        copies.files.extend([file("redoubt", text), including]);
    }
    copies.files.into_iter().chain(ignored).collect()
}
