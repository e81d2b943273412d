//! Which paths are protected or hidden. A path is read one name at a time, and case is ignored, since
//! some filesystems ignore it.

use std::{
    borrow::Cow,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use wildmatch::WildMatch;

use crate::defaults::{DEPENDENCIES, IN_GIT_FOLDER, PROJECT_SETTINGS, REPOSITORY_FILES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It and all beneath it.
    Protect,
    /// It alone, if it is no folder.
    ProtectFile,
    /// It and all beneath it, whole.
    Hide,
    /// Its credentials, as in a `.env`.
    Mask,
}

#[derive(Clone, PartialEq)]
enum Part {
    Name(String),
    /// With the text after its last wildcard, which rules out most names more quickly.
    Wild(WildMatch, String),
    AnyFolders,
}

#[derive(Clone, Copy, PartialEq)]
enum Start {
    Root,
    Anywhere,
    OutsideDependencies,
    GitFolder,
}

#[derive(Clone, PartialEq)]
struct Pattern {
    start: Start,
    parts: Vec<Part>,
    effect: Effect,
    is_users: bool,
}

/// Which names a pattern can begin at.
#[derive(Clone, Copy, PartialEq)]
enum Initial {
    OnlyAtRoot,
    Byte(u8),
    Any,
}

#[derive(Clone)]
pub struct Rules {
    patterns: Vec<Pattern>,
    /// Each pattern's `initial`, so that a name need not be tried against them all.
    initials: Vec<Initial>,
    hides_any: bool,
    /// Named in `write`: protected neither by their own names nor by the folders above them.
    pub lifted: Vec<PathBuf>,
    /// Named in `read`.
    pub unmasked: Vec<PathBuf>,
}

/// What the rules say of a path. Two folders of the same class treat all that is in them alike.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Class {
    /// The patterns that are matched in part, each with the position of its next name.
    open: Vec<(usize, usize)>,
    beneath_protected: bool,
    protected_file: bool,
    leads_to_protected: bool,
    /// The profile protects it, so not even a harmless change to it is let through.
    pub is_named_by_user: bool,
    pub hidden: bool,
    pub masked: bool,
    pub in_git: bool,
    pub in_dependencies: bool,
}

impl Class {
    /// For anything but a folder, which does nothing by itself.
    pub fn protects_file(&self) -> bool {
        self.beneath_protected || self.protected_file
    }

    /// A link can stand for a folder above a protected path, and git writes through those in its own.
    pub fn protects_link(&self) -> bool {
        self.protects_file() || self.leads_to_protected || self.in_git
    }

    pub fn protects_beneath(&self) -> bool {
        self.beneath_protected
    }
}

/// As git decides, give or take what it is strict about.
pub fn is_git_folder(folder: &Path) -> bool {
    folder.file_name().is_some_and(|name| name.eq_ignore_ascii_case(".git"))
        || ["HEAD", "objects"].iter().all(|name| folder.join(name).symlink_metadata().is_ok())
}

impl Part {
    fn of(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        match name.rsplit_once(['*', '?']) {
            _ if name == "**" => Self::AnyFolders,
            Some((_, ending)) => Self::Wild(WildMatch::new(&name), ending.into()),
            None => Self::Name(name),
        }
    }

    fn matches(&self, lower_case: &str) -> bool {
        match self {
            Self::Name(own) => own == lower_case,
            Self::Wild(own, ending) => lower_case.ends_with(ending) && own.matches(lower_case),
            Self::AnyFolders => true,
        }
    }
}

impl Pattern {
    fn initial(&self) -> Initial {
        let first = match &self.parts[0] {
            _ if self.start == Start::Root => return Initial::OnlyAtRoot,
            Part::Name(name) => name.bytes().next(),
            Part::Wild(glob, _) => glob.pattern().bytes().next().filter(|it| !b"*?".contains(it)),
            Part::AnyFolders => None,
        };
        first.map_or(Initial::Any, Initial::Byte)
    }
}

/// Most names are in lower case already.
pub(crate) fn lower_case(name: &OsStr) -> Cow<'_, str> {
    match name.to_str() {
        Some(text) if !text.bytes().any(|it| it.is_ascii_uppercase()) => text.into(),
        _ => name.to_string_lossy().to_ascii_lowercase().into(),
    }
}

impl Default for Rules {
    fn default() -> Self {
        let lists = [
            (PROJECT_SETTINGS, Start::OutsideDependencies, Effect::Protect),
            (IN_GIT_FOLDER, Start::GitFolder, Effect::Protect),
            (REPOSITORY_FILES, Start::Anywhere, Effect::ProtectFile),
        ];
        let patterns = lists.into_iter().flat_map(|(globs, start, effect)| {
            globs.iter().map(move |glob| Pattern {
                start,
                parts: glob.split('/').map(Part::of).collect(),
                effect,
                is_users: false,
            })
        });
        let patterns = Vec::from_iter(patterns);
        let initials = patterns.iter().map(Pattern::initial).collect();
        Self { patterns, initials, hides_any: false, lifted: Vec::new(), unmasked: Vec::new() }
    }
}

impl Rules {
    /// The defaults and `protect`, for the paths beneath `workspace`.
    pub fn within(workspace: &Path, protect: &[String]) -> Self {
        let mut rules = Self { lifted: vec![workspace.into()], ..Self::default() };
        protect.iter().for_each(|glob| rules.add_glob(glob, Effect::Protect));
        rules
    }

    /// One that is not absolute holds in every folder.
    pub fn add_glob(&mut self, glob: &str, effect: Effect) {
        let names = glob.split('/').filter(|name| !name.is_empty());
        let start = if glob.starts_with('/') { Start::Root } else { Start::Anywhere };
        let names = names.skip_while(|name| start == Start::Anywhere && *name == "**");
        let mut parts = Vec::from_iter(names.map(Part::of));
        if parts.is_empty() {
            parts.push(Part::AnyFolders);
        }
        self.add(Pattern { start, parts, effect, is_users: true });
    }

    pub fn add_path(&mut self, absolute: &Path, effect: Effect) {
        let name = |name| Part::Name(lower_case(name).into());
        self.add(Pattern {
            start: Start::Root,
            parts: absolute.iter().skip(1).map(name).collect(),
            effect,
            is_users: false,
        });
    }

    fn add(&mut self, pattern: Pattern) {
        if !pattern.parts.is_empty() && !self.patterns.contains(&pattern) {
            self.hides_any |= matches!(pattern.effect, Effect::Hide | Effect::Mask);
            self.initials.push(pattern.initial());
            self.patterns.push(pattern);
        }
    }

    pub fn hides_any(&self) -> bool {
        self.hides_any
    }

    pub fn protects(&self, path: &Path) -> bool {
        self.classify(path).protects_file()
    }

    /// `path` is absolute, with no link on its way.
    pub fn classify(&self, path: &Path) -> Class {
        let anchored = self.initials.iter().enumerate().filter(|it| *it.1 == Initial::OnlyAtRoot);
        let mut class = Class { open: anchored.map(|it| (it.0, 0)).collect(), ..Class::default() };
        let (bytes, mut start) = (path.as_os_str().as_bytes(), 0);
        let up_to = |end| Path::new(OsStr::from_bytes(&bytes[..end]));
        for name in bytes.split(|byte| *byte == b'/') {
            if !matches!(name, b"" | b"." | b"..") {
                let (folder, path) = (up_to(start), up_to(start + name.len()));
                class = self.step_to(&class, folder, OsStr::from_bytes(name), path);
            }
            start += name.len() + 1;
        }
        class
    }

    /// The class of `path`, given that of its folder.
    pub fn step(&self, above: &Class, path: &Path) -> Class {
        let (folder, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
        self.step_to(above, folder, name, path)
    }

    fn step_to(&self, above: &Class, folder: &Path, name: &OsStr, path: &Path) -> Class {
        let name = lower_case(name);
        let mut class = Class {
            open: Vec::new(),
            beneath_protected: above.beneath_protected,
            is_named_by_user: above.is_named_by_user,
            hidden: above.hidden,
            in_git: above.in_git || name == ".git",
            in_dependencies: above.in_dependencies || DEPENDENCIES.contains(&&*name),
            ..Class::default()
        };
        let starts_here = |pattern: &Pattern| {
            pattern.parts[0].matches(&name)
                && match pattern.start {
                    Start::OutsideDependencies => !above.in_dependencies,
                    Start::GitFolder => is_git_folder(folder),
                    _ => true,
                }
        };
        let own = Initial::Byte(name.bytes().next().unwrap_or_default());
        let new = self.initials.iter().zip(&self.patterns).enumerate();
        let new = new
            .filter(|(_, (it, pattern))| {
                (**it == own || **it == Initial::Any) && starts_here(pattern)
            })
            .map(|it| (it.0, 0));
        for (index, position) in above.open.iter().copied().chain(new) {
            self.advance(&mut class, index, position, &name);
        }
        class.open.sort_unstable();
        class.open.dedup();
        let is_named = |named: &PathBuf| named.as_os_str() == path.as_os_str();
        // Git makes these in every new repository, and never runs them.
        let is_a_sample = name.ends_with(".sample")
            && folder.ends_with("hooks")
            && folder.parent().is_some_and(is_git_folder);
        if is_a_sample || self.lifted.iter().any(is_named) {
            (class.beneath_protected, class.protected_file) = (false, false);
            class.is_named_by_user = false;
            class.in_dependencies &= is_a_sample;
        }
        if self.unmasked.iter().any(is_named) {
            (class.hidden, class.masked) = (false, false);
        }
        class
    }

    fn advance(&self, class: &mut Class, index: usize, position: usize, name: &str) {
        let Pattern { parts, effect, is_users, .. } = &self.patterns[index];
        if !parts[position].matches(name) {
            return;
        }
        let is_last = position + 1 == parts.len();
        if parts[position] == Part::AnyFolders && !is_last {
            class.open.push((index, position));
            return self.advance(class, index, position + 1, name);
        }
        match effect {
            _ if !is_last => {
                class.open.push((index, position + 1));
                class.leads_to_protected |= matches!(effect, Effect::Protect | Effect::ProtectFile);
            }
            Effect::Protect => {
                class.beneath_protected = true;
                class.is_named_by_user |= is_users;
            }
            Effect::ProtectFile => class.protected_file = true,
            Effect::Hide => class.hidden = true,
            Effect::Mask => class.masked = true,
        }
    }
}
