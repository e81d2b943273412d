//! Finds the paths that are protected or masked because of what is in a folder now: where links lead,
//! what git's config names, and the other names of a file.

use std::{
    collections::{HashMap, VecDeque},
    fs,
    os::unix::fs::{DirEntryExt, MetadataExt},
    path::{Component, Path, PathBuf},
    time::{Duration, Instant},
};

use crate::{
    Class, Effect, Rules, detect, git_config,
    git_index::git_folder_of,
    is_git_folder, is_output_folder,
    mask::{Format, MAX_BYTES},
    may_be_output_folder,
    tree::read_start,
};

pub const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_LINKS: usize = 40;
/// As in git.
const MAX_INCLUDE_DEPTH: usize = 10;
/// Git's own folders, which are large and hold nothing that it runs.
const GIT_DATA: [&str; 4] = ["objects", "refs", "logs", "lfs"];

/// The links on the way to `path`, and where it ends. That need not exist.
fn trace(path: &Path) -> (Vec<PathBuf>, PathBuf) {
    let (mut links, mut done, mut left) = (Vec::new(), PathBuf::from("/"), path.to_owned());
    loop {
        let mut parts = left.components();
        let Some(part) = parts.next() else { return (links, done) };
        let mut rest = parts.as_path().to_owned();
        match part {
            Component::RootDir => done = "/".into(),
            Component::ParentDir => drop(done.pop()),
            Component::Normal(name) => match fs::read_link(done.join(name)) {
                Ok(target) if links.len() < MAX_LINKS => {
                    links.push(done.join(name));
                    rest = target.join(rest);
                }
                _ => done.push(name),
            },
            Component::CurDir | Component::Prefix(_) => {}
        }
        left = rest;
    }
}

pub struct Survey<'a> {
    pub rules: &'a mut Rules,
    /// What `~` stands for in git's config.
    pub home: &'a Path,
    /// Paths that the user's own git obeys, from the top of each repository unless they are absolute.
    pub named: &'a [PathBuf],
}

impl Survey<'_> {
    /// Gives where it leads.
    pub fn protect(&mut self, path: &Path) -> PathBuf {
        let (links, end) = trace(path);
        links.iter().for_each(|link| self.rules.add_path(link, Effect::ProtectFile));
        self.rules.add_path(&end, Effect::Protect);
        end
    }

    /// Adds what it finds in `root`, to `depth` folders down, and in whatever is protected there.
    /// Says whether that was done in time.
    pub fn look_through(&mut self, root: &Path, depth: usize) -> bool {
        let mut twins = HashMap::new();
        let is_whole = self.walk(root, depth, &mut twins, false);
        is_whole && (twins.is_empty() || self.walk(root, depth, &mut twins, true))
    }

    fn walk(
        &mut self,
        root: &Path,
        depth: usize,
        twins: &mut HashMap<u64, Vec<Effect>>,
        is_for_twins: bool,
    ) -> bool {
        let (deadline, mut folders) =
            (Instant::now() + TIME_LIMIT, VecDeque::from([(root.to_owned(), depth)]));
        let mut followed = Vec::new();
        while let Some((folder, depth)) = folders.pop_front() {
            if Instant::now() > deadline {
                return false;
            }
            let above = self.rules.classify(&folder);
            let mut targets = Vec::new();
            for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
                let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
                if is_for_twins && kind.is_file() {
                    let effects = twins.get(&entry.ino()).into_iter().flatten();
                    effects.for_each(|effect| self.rules.add_path(&entry.path(), *effect));
                }
                // Most files are passed over by their names alone.
                let may_matter = !kind.is_file()
                    || above.protects_link()
                    || name == "HEAD"
                    || name.as_encoded_bytes().starts_with(b".")
                    || name.as_encoded_bytes().ends_with(b".env");
                if !may_matter {
                    continue;
                }
                let path = entry.path();
                if name == ".git" || name == "HEAD" && is_git_folder(&folder) {
                    targets.extend(self.repository(&folder, name == ".git"));
                }
                let class = self.rules.step(&above, &path);
                let masking = detect::by_path(self.rules, &path, &class)
                    .map(|it| if it == Format::Whole { Effect::Hide } else { Effect::Mask });
                if kind.is_symlink() {
                    let end = trace(&path).1;
                    masking.into_iter().for_each(|effect| self.rules.add_path(&end, effect));
                    // The folder that a `.git` leads to is known by what is in it.
                    let is_obeyed =
                        class.protects_link() && name != ".git" && !root.starts_with(&end);
                    if is_obeyed && (!class.in_git || class.protects_file() || name == "info") {
                        targets.push(self.protect(&path));
                    }
                } else if kind.is_file() {
                    let effects =
                        class.protects_file().then_some(Effect::Protect).into_iter().chain(masking);
                    let effects = Vec::from_iter(effects);
                    if !effects.is_empty() && entry.metadata().is_ok_and(|it| it.nlink() > 1) {
                        twins.insert(entry.ino(), effects);
                    }
                } else if kind.is_dir() && is_worth_a_look(&path, &class) {
                    let left =
                        if class.protects_link() { Some(depth) } else { depth.checked_sub(1) };
                    folders.extend(left.map(|left| (path, left)));
                }
            }
            // They may have been looked at before they were known to be protected.
            for target in targets.into_iter().filter(|it| it.starts_with(root)) {
                if !followed.contains(&target) {
                    followed.push(target.clone());
                    folders.push_back((target, 0));
                }
            }
        }
        true
    }

    /// `folder` is the top of a checkout, or else git's own. Gives what it has protected.
    fn repository(&mut self, folder: &Path, is_checkout: bool) -> Vec<PathBuf> {
        let Some(own) = (if is_checkout { git_folder_of(folder) } else { Some(folder.into()) })
        else {
            return Vec::new();
        };
        let common =
            read_start(&own.join("commondir"), 4096).and_then(|it| String::from_utf8(it).ok());
        let common = common.map_or(own.clone(), |it| own.join(it.trim_end()));
        let mut paths = Vec::from_iter(self.named.iter().map(|path| folder.join(path)));
        if !trace(&common).1.ends_with(".git") {
            // Without its HEAD, it would not be known for a repository.
            paths.extend(["config", "hooks"].map(|name| common.join(name)));
        }
        for config in [common.join("config"), own.join("config.worktree")] {
            self.named_in(&config, folder, MAX_INCLUDE_DEPTH, &mut paths);
        }
        paths.retain(|path| !folder.starts_with(trace(path).1));
        paths.iter().map(|path| self.protect(path)).collect()
    }

    /// Adds the files that `config` includes, and those in `top` that it has git run.
    fn named_in(&self, config: &Path, top: &Path, depth: usize, paths: &mut Vec<PathBuf>) {
        let settings = read_start(config, MAX_BYTES)
            .and_then(|it| git_config::parse(String::from_utf8_lossy(&it).as_bytes()));
        let from = |folder: &Path, path: &str| match path.strip_prefix("~/") {
            Some(rest) => self.home.join(rest),
            None => folder.join(path),
        };
        for it in settings.into_iter().flatten().filter(|it| !it.value.is_empty()) {
            if it.is("include", "path") || it.is("includeif", "path") {
                let included = from(config.parent().unwrap_or(top), &it.value);
                if depth > 0 && !paths.contains(&included) {
                    paths.push(included.clone());
                    self.named_in(&included, top, depth - 1, paths);
                }
            } else if it.is("core", "hookspath") || it.is("core", "attributesfile") {
                paths.push(from(top, &it.value));
            } else if COMMANDS.contains(&&*it.key) {
                let words =
                    it.value.split_whitespace().map(|word| word.trim_matches(['"', '\'', '!']));
                paths.extend(words.map(|word| from(top, word)).filter(|path| path.is_file()));
            }
        }
    }
}

/// The keys whose values git runs in the course of ordinary commands.
const COMMANDS: [&str; 10] = [
    "clean",
    "command",
    "driver",
    "external",
    "fsmonitor",
    "helper",
    "process",
    "smudge",
    "sshcommand",
    "textconv",
];

fn is_worth_a_look(folder: &Path, class: &Class) -> bool {
    let name = folder.file_name().unwrap_or_default();
    let is_git_data =
        GIT_DATA.iter().any(|own| name == *own) && folder.parent().is_some_and(is_git_folder);
    let is_output = is_output_folder(name)
        || may_be_output_folder(name).is_some_and(|mark| folder.join(mark).exists());
    !is_git_data && (!is_output || class.protects_beneath() && !class.in_dependencies)
}
