//! The user's own settings, as the files that a run is to get.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
};

use redoubt_chassis::{files, home::Home};
use redoubt_model::{
    credentials,
    preset::{Cleaned, Setting, Variables},
    profile::Profile,
    text::inert,
};
use redoubt_proto::{Launch, SettingsFile};
use redoubt_runner::UsersFile;
use walkdir::WalkDir;

use super::{
    Agent, git,
    scripts::{self, Script},
};
use crate::print;

/// What tells the user's toolchains which version and which mirror to use.
const TOOL_SETTINGS: [&str; 8] = [
    ".cargo/config.toml",
    ".config/go/env",
    ".config/mise/config.toml",
    ".config/pip/pip.conf",
    ".config/uv/uv.toml",
    ".inputrc",
    ".npmrc",
    ".tool-versions",
];
const MAX_FILES: usize = 4096;
const MAX_NAMED: usize = 256;
const MAX_LISTED: usize = 8;
const MAX_BYTES: usize = 8 << 20;
/// Of a file of which only some keys are copied.
const MAX_READ_BYTES: usize = 64 << 20;

/// Where the user has it.
fn source(setting: &Setting) -> PathBuf {
    if setting.path.starts_with('/') {
        return setting.path.clone().into();
    }
    let (first, rest) = setting.path.split_once('/').unwrap_or(("", &setting.path));
    let usual = || match first {
        ".config" => config_folder(),
        _ => env::home_dir().unwrap_or_default().join(first),
    };
    setting.moved_by.as_deref().and_then(folder_in).unwrap_or_else(usual).join(rest)
}

fn folder_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

pub fn config_folder() -> PathBuf {
    folder_in("XDG_CONFIG_HOME").unwrap_or(env::home_dir().unwrap_or_default().join(".config"))
}

/// Instructions are named after their subjects, and only other files after what they hold.
fn has_private_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    !name.ends_with(".md") && credentials::is_their_file_name(&name)
}

fn in_home(path: &Path) -> Option<PathBuf> {
    Some(path.strip_prefix(env::home_dir()?).ok()?.to_owned())
}

/// `None` if it is not there, is Redoubt's own, or is reached by a link that a run could have made.
pub(super) fn locate(path: &Path) -> Option<UsersFile> {
    let (home, here) = (env::home_dir()?, env::current_dir().ok()?);
    let states = [Home::from_env().ok().map(|own| own.path().to_owned()), Home::default_path()];
    let found = redoubt_runner::users_file(path, &home, &here)?;
    states.iter().flatten().all(|state| !found.path.starts_with(state)).then_some(found)
}

/// `None` for anything but a regular file of text.
pub(super) fn read_text(path: &Path) -> Option<String> {
    let path = locate(path)?.path;
    fs::metadata(&path)
        .ok()
        .filter(|found| found.is_file() && found.len() <= MAX_READ_BYTES as u64)?;
    String::from_utf8(files::read_bounded(&path, MAX_READ_BYTES).ok()?).ok()
}

/// A base URL says where a key is sent, so none is taken from a file that a run here can change.
pub(super) fn variables(setting: &Setting) -> BTreeMap<String, String> {
    let has_some = setting.variables_in.is_some() || !setting.variables.is_empty();
    let found =
        has_some.then(|| locate(&source(setting))).flatten().filter(|found| !found.is_in_workspace);
    let text = found.and_then(|found| read_text(&found.path));
    text.map(|text| setting.variables_from(&text)).unwrap_or_default()
}

struct Gathered<'a> {
    profile: &'a Profile,
    files: Vec<SettingsFile>,
    bytes: usize,
    /// The files that others have named, so that each is copied once.
    named: BTreeSet<String>,
    /// The scripts that have been copied or named, so that two which source each other come to an end.
    scripts: BTreeSet<PathBuf>,
    /// The run's own variables.
    inside: Variables<'a>,
    /// The values of the run's secrets, which may have no shape that tells.
    secrets: Vec<&'a str>,
}

/// Git's name for the user is there in any run, since a commit under another is a wrong result.
pub fn gather(profile: &Profile, agent: Option<&Agent>, launch: &Launch) -> Vec<SettingsFile> {
    let inside =
        |name: &str| profile.known_variable(name).or_else(|| launch.env.get(name).cloned());
    let secrets = launch.secrets.values().map(String::as_str).collect();
    let has_tools = profile.filesystem.user_tools && profile.image.is_none();
    let git::Settings { files, hooks } = git::settings(has_tools);
    let mut gathered = Gathered {
        profile,
        files,
        bytes: 0,
        named: BTreeSet::new(),
        scripts: BTreeSet::new(),
        inside: &inside,
        secrets,
    };
    hooks.iter().for_each(|folder| gathered.add_named(folder, &Setting::default()));
    for setting in agent.iter().flat_map(|agent| &agent.preset.settings) {
        gathered.add(setting, false);
    }
    if has_tools {
        TOOL_SETTINGS.iter().for_each(|path| gathered.add(&Setting::at(path), true));
    }
    gathered.files
}

impl Gathered<'_> {
    fn add(&mut self, setting: &Setting, keeps_edits: bool) {
        let source = source(setting);
        if !source.is_dir() {
            let is_wanted = setting.only.as_ref().is_none_or(|only| !only.is_empty());
            let text = is_wanted.then(|| read_text(&source)).flatten().unwrap_or_default();
            let keeps_edits = keeps_edits || Setting::has_tables(&setting.path) && !setting.always;
            self.push(setting, setting.path.clone(), &source, &text, keeps_edits);
            // What a run here can change must not choose which of the user's files the next one gets.
            if locate(&source).is_some_and(|found| !found.is_in_workspace) {
                for named in setting.files_named_in(&text) {
                    self.add_named(&named, setting);
                }
                let commands = setting.commands_named_in(&text);
                let variables = setting
                    .variables_in
                    .as_ref()
                    .map(|_| setting.variables_from(&text))
                    .unwrap_or_default();
                for script in commands.iter().flat_map(|it| scripts::named_in(it, &variables)) {
                    self.add_script(&script);
                }
            }
            return;
        }
        let is_copied = |entry: &walkdir::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            // A skill can be a stranger's, and a link in it could lead to any file of the user's.
            let is_a_strangers_link = entry.depth() > 1 && entry.path_is_symlink();
            let is_private = entry.file_type().is_file() && has_private_name(entry.path());
            entry.depth() == 0
                || !(is_a_strangers_link
                    || is_private
                    || name.starts_with('.')
                    || name == "node_modules")
        };
        let walk = WalkDir::new(&source).follow_links(true).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(is_copied).flatten().take(4 * MAX_FILES) {
            let name = entry.path().strip_prefix(&source).ok().and_then(Path::to_str);
            if let Some((name, text)) = name.zip(read_text(entry.path()))
                && !self.push(
                    setting,
                    format!("{}/{name}", setting.path),
                    entry.path(),
                    &text,
                    false,
                )
            {
                return;
            }
        }
    }

    /// For a file in the user's home that `by` names, by its whole path or from its own folder.
    fn add_named(&mut self, named: &str, by: &Setting) {
        let path = crate::policy::expand(&named.replace("$HOME", "~"));
        let beside = by.imports.is_some().then(|| Path::new(&by.path).with_file_name(&path));
        let inside = in_home(&path).or(beside.filter(|_| path.is_relative()));
        if let Some(inside) = inside.filter(|_| !has_private_name(&path)) {
            self.add_once(&inside, by);
        }
    }

    /// An agent goes on when a hook's script is missing, so a guard would be off with no word.
    fn add_script(&mut self, script: &Script) {
        if script.is_granted(self.profile) || !self.scripts.insert(script.path.clone()) {
            return;
        }
        // A guard is often named after what it guards, as in `check-secrets.sh`.
        let inside =
            in_home(&script.path).filter(|it| !(script.is_sourced && has_private_name(it)));
        inside.iter().for_each(|inside| self.add_once(inside, &Setting::default()));
        if inside.is_some_and(|it| self.files.iter().any(|file| it == file.path)) {
            script.helpers().iter().for_each(|helper| self.add_script(helper));
        } else {
            let path = inert(&script.path.to_string_lossy());
            print::note(&format!(
                "your settings run {path}, which the run lacks, so that hook or command will fail. To show it, add: --read {path}"
            ));
        }
    }

    fn add_once(&mut self, inside: &Path, by: &Setting) {
        let inside = PathBuf::from_iter(inside.components());
        let Some(path) = inside.to_str().filter(|path| files::is_below(path)) else { return };
        if self.named.len() < MAX_NAMED && self.named.insert(path.into()) {
            let moved_by =
                by.moved_by.clone().filter(|_| path.split('/').next() == by.path.split('/').next());
            self.add(
                &Setting { imports: by.imports.clone(), moved_by, ..Setting::at(path) },
                false,
            );
        }
    }

    /// Whether there is room for more.
    fn push(
        &mut self,
        setting: &Setting,
        path: String,
        source: &Path,
        text: &str,
        keeps_edits: bool,
    ) -> bool {
        let copy = setting.copy(&path, text, self.inside).or_else(|fault| {
            if path != setting.path {
                // A skill may hold a template, or JSON with comments.
                return Ok(credentials::remove_from_prose(text).into());
            }
            print::note(&format!("{} is not copied in, since its {fault}", source.display()));
            setting.copy(&path, "", self.inside)
        });
        let Ok(Cleaned { text, changed }) = copy else { return true };
        // A skill's own data is none of the agent's settings.
        if !changed.is_empty() && path == setting.path {
            let names = Vec::from_iter(changed.iter().take(MAX_LISTED).map(|name| inert(name)));
            print::note(&format!(
                "credentials are left out of the run's copy of {}: {}",
                source.display(),
                names.join(", ")
            ));
        }
        if !keeps_edits && text.is_empty() {
            return true;
        }
        let text = self.secrets.iter().fold(text, |text, secret| text.replace(secret, ""));
        if self.files.len() == MAX_FILES || self.bytes + text.len() > MAX_BYTES {
            print::note(&format!(
                "your settings pass {MAX_FILES} files or {} MiB, so {} is not copied in whole; --read shows it as it is",
                MAX_BYTES >> 20,
                self::source(setting).display()
            ));
            return false;
        }
        self.bytes += text.len();
        let executable = scripts::is_executable(source);
        self.files.push(SettingsFile { path, text, executable, keeps_edits });
        true
    }
}
