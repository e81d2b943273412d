//! The user's git identity and habits, without what holds a credential or needs one.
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

use super::settings::{config_folder, locate, read_text};

/// Git reads this before `~/.gitconfig`, which is left to the run.
const FOLDER: &str = ".config/git";
/// Whole sections end in a dot. Without its filters, git would commit what LFS should hold.
const COPIED: [&str; 24] = [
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
    "diff.",
    "fetch.prune",
    "filter.",
    "init.defaultbranch",
    "merge.",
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
/// These open a window, or draw for a person.
const NOT_COPIED: [&str; 3] = ["diff.external", "diff.tool", "merge.tool"];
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

/// Each git that the user has, the system's first. The workspace may have put itself on the PATH.
pub fn programs() -> impl Iterator<Item = PathBuf> {
    let mut folders = vec![PathBuf::from("/usr/bin")];
    folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    folders
        .into_iter()
        .filter(|folder| folder.is_absolute())
        .filter_map(|folder| locate(&folder.join("git")))
        .filter(|program| !program.is_in_workspace)
        .map(|program| program.path)
}

/// Each key of one file, with its value.
fn read(path: &Path) -> Vec<(String, String)> {
    let Some(file) = locate(path).filter(|file| file.path.is_file()) else { return Vec::new() };
    let Some(program) = programs().next() else { return Vec::new() };
    let mut git = Command::new(program);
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
pub struct Settings {
    pub files: Vec<SettingsFile>,
    /// The folders that `core.hooksPath` names.
    pub hooks: Vec<String>,
}

#[derive(Default)]
struct Copies {
    settings: Settings,
    has_tools: bool,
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
                (_, "core.excludesfile" | "core.attributesfile") => {
                    let copy = self.keep(read_patterns(&named()).unwrap_or_default());
                    text += &format!("[core]\n\t{name} = ~/{FOLDER}/{copy}\n");
                }
                (_, "core.hookspath") if self.has_tools => {
                    text += &format!("[core]\n\t{name} = {}\n", quoted(&value));
                    self.settings.hooks.push(value);
                }
                _ if is_copied
                    && !NOT_COPIED.contains(&&*key)
                    && (key.starts_with("user.") || !credentials::is_in(&value)) =>
                {
                    let heading =
                        section.split_once('.').map_or(section.into(), |(section, own)| {
                            format!("{section} {}", quoted(own))
                        });
                    text += &format!("[{heading}]\n\t{name} = {}\n", quoted(&value));
                }
                _ => {}
            }
        }
        text
    }

    fn keep(&mut self, text: String) -> String {
        let name = format!("redoubt-{}", self.settings.files.len());
        self.settings.files.push(file(&name, text));
        name
    }
}

/// The user's own hooks are for a run that `has_tools`, since they call on those.
pub fn settings(has_tools: bool) -> Settings {
    let home = env::home_dir().unwrap_or_default();
    let folder = config_folder().join("git");
    let usual = vec![folder.join("config"), home.join(".gitconfig")];
    let own = env::var_os("GIT_CONFIG_GLOBAL").map_or(usual, |path| vec![path.into()]);
    let mut copies = Copies { has_tools, ..Copies::default() };
    let text = String::from_iter(own.iter().map(|path| copies.copy(path)));
    for name in ["ignore", "attributes"] {
        let text = read_patterns(&folder.join(name)).unwrap_or_default();
        copies.settings.files.push(SettingsFile { keeps_edits: true, ..file(name, text) });
    }
    if !text.is_empty() {
        let including = SettingsFile {
            keeps_edits: true,
            ..file("config", "[include]\n\tpath = redoubt\n".into())
        };
        copies.settings.files.extend([file("redoubt", text), including]);
    }
    copies.settings
}
