//! Which files make up a program's installation, and which of those may be shown.

use std::{
    fs,
    path::{Path, PathBuf},
};

use redoubt_model::credentials;

use redoubt_workspace::tree::read_start;

use super::provenance::project_of;

/// A folder that has one of these is a toolchain, whatever else it holds.
const MARKS: [&str; 6] =
    ["pyvenv.cfg", "codex-package.json", "conda-meta", "Cellar", "pkg/tool", "lib/jvm.cfg"];
/// What is shown of any other folder that has a `bin`. Such a folder may be anything of the user's.
const BESIDE_BIN: [&str; 22] = [
    "boot",
    "conf",
    "etc",
    "include",
    "install/global",
    "installs",
    "lib",
    "lib64",
    "libexec",
    "plugins",
    "share",
    "shims",
    "tools",
    "versions",
    "version",
    "bin",
    "asdf.sh",
    "defaults",
    "pyenv.d",
    "rbenv.d",
    "nodenv.d",
    "package.json",
];
/// What is shown of one that is a project of the user's, or a Node package outside `node_modules`.
const CODE: [&str; 8] =
    ["bin", "build", "dist", "lib", "libexec", "node_modules", "package.json", "src"];
/// Where people set a toolchain's variables, keys among them. Each is covered if it holds one.
const HOOKS: [&str; 6] = [
    "bin/activate",
    "bin/activate.csh",
    "bin/activate.fish",
    "bin/postactivate",
    "bin/preactivate",
    "conda-meta/state",
];
/// Folders of settings, in which every file is read.
const SETTINGS: [&str; 3] = ["etc", "conf", "config"];
/// Folders of installations, with how far below them those lie.
const COLLECTIONS: [(&str, usize); 4] =
    [("versions", 1), ("toolchains", 1), ("envs", 1), ("installs", 2)];
/// What a program has gathered since it was installed.
const DATA: [&str; 6] = ["var", "log", "logs", "cache", "pkgs", "tmp"];
const MAX_SETTINGS_DEPTH: usize = 4;
const MAX_ENTRIES: usize = 4096;
const MAX_TEXT_BYTES: u64 = 256 << 10;

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The folder of packages that `path` lies in. Only their makers write what is in one.
fn package_folder(path: &Path) -> Option<&Path> {
    let is_one = |folder: &&Path| {
        ["node_modules", "site-packages", "pnpm"].contains(&name_of(folder))
            || *folder == Path::new("/nix/store")
    };
    path.ancestors().filter(is_one).last()
}

pub fn is_toolchain(folder: &Path) -> bool {
    MARKS.iter().any(|mark| folder.join(mark).exists())
}

fn has_code(prefix: &Path) -> bool {
    is_toolchain(prefix) || ["lib", "libexec"].iter().any(|name| prefix.join(name).is_dir())
}

/// The folder that `programs` is the `bin` of, unless that one holds the user's own things.
pub fn prefix_of<'a>(programs: &'a Path, home: &Path) -> Option<&'a Path> {
    let is_personal = |prefix: &&Path| home.starts_with(prefix) || prefix.ends_with(".local");
    let is_bin = ["bin", "sbin", "shims", "condabin"].contains(&name_of(programs));
    programs.parent().filter(|prefix| is_bin && !is_personal(prefix))
}

/// Those of `names` that are in `folder`, and are no links that lead out of it.
fn within(folder: &Path, names: &[&str]) -> Vec<PathBuf> {
    let stays = |part: &PathBuf| part.canonicalize().is_ok_and(|real| real.starts_with(folder));
    names.iter().map(|name| folder.join(name)).filter(stays).collect()
}

/// What the programs of `prefix` need of it.
pub fn parts_of_prefix(prefix: &Path, home: &Path) -> Vec<PathBuf> {
    if is_toolchain(prefix) {
        return vec![prefix.into()];
    }
    let is_a_project = project_of(prefix, home) == Some(prefix);
    within(prefix, if is_a_project { &["lib", "libexec"] } else { &BESIDE_BIN })
}

/// The hooks of a toolchain that hold a credential, each with what is left of it without.
pub fn hooks_to_cover(toolchain: &Path) -> impl Iterator<Item = (PathBuf, String)> {
    HOOKS.iter().map(|name| toolchain.join(name)).filter_map(|hook| {
        let is_in_place = hook.canonicalize().ok()? == hook;
        let text = String::from_utf8(read_start(&hook, MAX_TEXT_BYTES)?).ok()?;
        (is_in_place && credentials::is_in(&text))
            .then(|| (hook, credentials::remove_from_lines(&text)))
    })
}

/// The files and folders that a program was installed with. `program` has no link in it.
pub fn parts(program: &Path, home: &Path) -> Vec<PathBuf> {
    if let Some(packages) = package_folder(program) {
        return vec![packages.into()];
    }
    let folder = program.parent().unwrap_or(program);
    let below_home = |folder: &&Path| !home.starts_with(folder);
    let is_node_script = [".js", ".mjs", ".cjs"].iter().any(|it| name_of(program).ends_with(it));
    let mut packages = folder.ancestors().take_while(below_home).filter(|_| is_node_script);
    if let Some(package) = packages.find(|folder| folder.join("package.json").is_file()) {
        return within(package, &CODE).into_iter().chain([program.into()]).collect();
    }
    let is_installed = |prefix: &&Path| has_code(prefix) || folder.ends_with("shims");
    let Some(prefix) = prefix_of(folder, home).filter(is_installed) else {
        return vec![program.into()];
    };
    parts_of_prefix(prefix, home).into_iter().chain([folder.into()]).collect()
}

/// What to show of a path, so that its credentials stay out.
#[derive(Default)]
pub struct Sorted {
    pub shown: Vec<PathBuf>,
    pub withheld: Vec<PathBuf>,
}

/// How closely the entries of a folder are looked at.
#[derive(Clone, Copy)]
enum Look {
    /// Its own files, and its settings. Its code is not read.
    Installation,
    /// Installations lie so far below it.
    Collection(usize),
    /// Every file, to this depth.
    Settings(usize),
    /// The user's own programs, among which anything may have been left.
    Programs,
}

impl Sorted {
    /// For what is known to hold nothing of the user's.
    pub fn whole(path: &Path) -> Self {
        Self { shown: vec![path.into()], withheld: Vec::new() }
    }

    /// For one of `parts`.
    pub fn of_part(path: &Path) -> Self {
        let mut sorted = Self::default();
        match look_into(path, Look::Installation) {
            _ if !path.is_dir() => sorted.file(path, Look::Installation),
            _ if package_folder(path).is_some() => sorted.shown.push(path.into()),
            // An installation's programs may need the other files that came with them.
            _ if name_of(path) == "bin" => {
                let is_installed = path
                    .parent()
                    .is_some_and(|prefix| has_code(prefix) && !prefix.join(".git").exists());
                sorted.folder(path, if is_installed { Look::Installation } else { Look::Programs })
            }
            Some(look) => sorted.folder(path, look),
            None if BESIDE_BIN.contains(&name_of(path)) || CODE.contains(&name_of(path)) => {
                sorted.shown.push(path.into())
            }
            None => sorted.folder(path, Look::Installation),
        }
        sorted
    }

    /// For a folder on the `PATH`.
    pub fn of_programs(folder: &Path) -> Self {
        let mut sorted = Self::default();
        if package_folder(folder).is_some() || name_of(folder) == "shims" {
            sorted.shown.push(folder.into());
        } else {
            sorted.folder(folder, Look::Programs);
        }
        sorted
    }

    /// The folder as one mount if all of it may be shown, and otherwise the parts that may.
    fn folder(&mut self, folder: &Path, look: Look) {
        let (mut inner, mut count) = (Self::default(), 0);
        for entry in entries(folder).take(MAX_ENTRIES + 1) {
            count += 1;
            let path = entry.path();
            match entry.file_type() {
                // A link shows nothing that is not shown anyway.
                Ok(kind) if kind.is_symlink() => inner.shown.push(path),
                Ok(kind) if kind.is_file() => inner.file(&path, look),
                Ok(kind) if kind.is_dir() && !is_private_folder(&path, look) => {
                    match look_into(&path, look) {
                        Some(look) => inner.folder(&path, look),
                        None => inner.shown.push(path),
                    }
                }
                _ => inner.withheld.push(path),
            }
        }
        if inner.withheld.is_empty() && count <= MAX_ENTRIES {
            return self.shown.push(folder.into());
        }
        self.shown.append(&mut inner.shown);
        self.withheld.append(&mut inner.withheld);
        self.withheld.extend((count > MAX_ENTRIES).then(|| folder.into()));
    }

    fn file(&mut self, path: &Path, look: Look) {
        let name = name_of(path);
        let is_prose =
            name.ends_with(".md") || !name.contains(char::is_lowercase) && !name.contains('.');
        // On some filesystems every file has the execute bit.
        let start =
            super::command::is_program(path).then(|| read_start(path, 4).unwrap_or_default());
        let is_private = if start.as_ref().is_some_and(|start| start == b"\x7fELF") {
            false
        } else if start.is_some_and(|start| start.starts_with(b"#!")) {
            holds_a_credential(path)
        } else {
            matches!(look, Look::Programs)
                || credentials::is_their_file_name(name)
                || !is_prose && holds_a_credential(path)
        };
        if is_private { &mut self.withheld } else { &mut self.shown }.push(path.into());
    }
}

fn is_private_folder(path: &Path, look: Look) -> bool {
    let name = name_of(path);
    match look {
        Look::Programs => name != "__pycache__",
        Look::Settings(0) => true,
        Look::Collection(_) => false,
        _ => name.starts_with('.') || DATA.contains(&name) || credentials::is_their_file_name(name),
    }
}

/// `None` for a folder of code, which is shown unread. `around` is the look at the folder above.
fn look_into(folder: &Path, around: Look) -> Option<Look> {
    let name = name_of(folder);
    match around {
        Look::Programs => None,
        Look::Settings(depth) => Some(Look::Settings(depth.saturating_sub(1))),
        Look::Collection(1) => Some(Look::Installation),
        Look::Collection(depth) => Some(Look::Collection(depth - 1)),
        Look::Installation if SETTINGS.contains(&name) => Some(Look::Settings(MAX_SETTINGS_DEPTH)),
        Look::Installation => COLLECTIONS
            .iter()
            .find(|(own, _)| *own == name)
            .map(|(_, depth)| Look::Collection(*depth)),
    }
}

fn holds_a_credential(file: &Path) -> bool {
    let text = read_start(file, MAX_TEXT_BYTES).unwrap_or_default();
    !text.contains(&0) && credentials::is_in(&String::from_utf8_lossy(&text))
}
