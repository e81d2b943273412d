//! Which files are masked, by their names and their first bytes.

use std::{ffi::OsStr, fs::File, io, os::unix::fs::FileExt, path::Path};

use crate::{
    Class, Rules, git_index, is_git_folder,
    mask::{Format, MAX_BYTES},
    rules::lower_case,
};

const SETTINGS: [&str; 10] = [
    ".dev.vars",
    ".flaskenv",
    ".git-credentials",
    ".mcp.json",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".secrets",
    ".yarnrc.yml",
    "secrets.toml",
];
/// A file with one of these in its name shows what to fill in, and is meant to be committed.
const EXAMPLES: [&str; 5] = ["example", "sample", "template", ".dist", ".schema"];
const KEY_STORES: [&str; 6] = [".jks", ".keystore", ".p12", ".pfx", ".pgpass", ".ppk"];
/// These hold certificates or other data as often as keys.
const MAY_HOLD_A_KEY: [&str; 3] = [".json", ".key", ".pem"];
const FIRST_BYTES: usize = 512;
const KEY_FILE_BYTES: u64 = 32 << 10;

pub fn is_example(name: &OsStr) -> bool {
    let name = lower_case(name);
    EXAMPLES.iter().any(|word| name.contains(word))
}

/// With the names under which editors keep a copy, such as `.env~`, `#.env#` and `.env.swp`.
pub fn by_name(name: &OsStr) -> Option<Format> {
    let lower = lower_case(name);
    let is_env = lower.split('.').skip(1).filter_map(|it| it.strip_prefix("env")).any(|rest| {
        !rest.strip_prefix("rc").unwrap_or(rest).starts_with(|c: char| c.is_ascii_alphabetic())
    });
    let is_code = [".js", ".ts", ".mjs", ".cjs", ".py", ".md", ".rs", ".go"];
    let is_env = is_env && !is_code.iter().any(|ending| lower.ends_with(ending));
    if is_env || SETTINGS.iter().any(|own| lower.starts_with(own)) {
        return (!is_example(name)).then_some(Format::Lines);
    }
    // Android's tools make that one, with a password that everybody knows.
    let is_a_store = KEY_STORES.iter().any(|it| lower.ends_with(it)) && lower != "debug.keystore";
    (is_a_store || lower == "master.key").then_some(Format::Whole)
}

/// Whether a file of this name is masked often enough to look into it for a mere `stat`.
pub fn is_suspect(name: &OsStr) -> bool {
    let lower = lower_case(name);
    ["id_", "config"].iter().any(|it| lower.starts_with(it))
        || [".pem", ".tar", ".p8"].iter().any(|it| lower.ends_with(it))
        || ["key", "credential", "account", "backup"].iter().any(|it| lower.contains(it))
        || by_name(name).is_some()
}

pub fn is_git_config(path: &Path) -> bool {
    let name = lower_case(path.file_name().unwrap_or_default());
    name == "config.worktree" || name == "config" && path.parent().is_some_and(is_git_folder)
}

/// At most `limit` bytes from `offset`. The file's position stays where it is.
pub fn read_at(file: &File, offset: u64, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len().saturating_sub(offset).min(limit) as usize];
    let length = file.read_at(&mut bytes, offset)?;
    bytes.truncate(length);
    Ok(bytes)
}

fn has(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

/// How the key to a backup starts.
const AGE_KEY: &str = "AGE-SECRET-KEY-";

/// Whether it is a private key, or one of Redoubt's backups.
fn by_content(name: &OsStr, file: &File) -> io::Result<bool> {
    let mut first = [0; FIRST_BYTES];
    let length = file.read_at(&mut first, 0)?;
    let first = &first[..length];
    if first.starts_with(b"files/") && first.get(257..262) == Some(b"ustar") {
        let last = read_at(file, file.metadata()?.len().saturating_sub(MAX_BYTES), MAX_BYTES)?;
        return Ok(has(&last, "{\"redoubt_backup\":"));
    }
    Ok(may_hold_a_key(name, first) && is_a_key(name, &read_at(file, 0, KEY_FILE_BYTES)?))
}

fn may_hold_a_key(name: &OsStr, first: &[u8]) -> bool {
    let lower = lower_case(name);
    first.trim_ascii_start().starts_with(b"-----BEGIN")
        || first.starts_with(AGE_KEY.as_bytes())
        || first.starts_with(b"# created: ")
        || MAY_HOLD_A_KEY.iter().any(|it| lower.ends_with(it))
            && (!lower.ends_with(".json") || has(first, "\"private_key"))
}

pub fn is_a_key(name: &OsStr, content: &[u8]) -> bool {
    may_hold_a_key(name, &content[..content.len().min(FIRST_BYTES)])
        && (has(content, "PRIVATE KEY") || has(content, AGE_KEY))
}

/// How a file is masked by its path alone, whether or not it exists.
pub fn by_path(rules: &Rules, path: &Path, class: &Class) -> Option<Format> {
    let name = path.file_name()?;
    let is_gits = || {
        name.as_encoded_bytes().starts_with(b"config") && path.parent().is_some_and(is_git_folder)
    };
    match () {
        () if class.hidden => Some(Format::Whole),
        () if rules.unmasked.iter().any(|named| named == path) => None,
        () if class.masked || is_gits() => Some(Format::Lines),
        // A branch may be called anything.
        () if class.in_dependencies || class.in_git => None,
        () => by_name(name),
    }
}

/// How the regular file at `path` is masked, unless git tracks it.
pub fn format_of(
    rules: &Rules,
    path: &Path,
    class: &Class,
    file: &File,
) -> io::Result<Option<Format>> {
    let is_exempt = class.in_dependencies || rules.unmasked.iter().any(|named| named == path);
    Ok(match by_path(rules, path, class) {
        None if !is_exempt && by_content(path.file_name().unwrap_or_default(), file)? => {
            Some(Format::Whole)
        }
        format => format,
    })
}

/// What a run reads in place of `file`, or `None` if that is the file itself.
pub fn masked(format: Format, path: &Path, class: &Class, real: &[u8]) -> Option<Vec<u8>> {
    let masked = format.mask(real);
    let is_open = masked == real || !class.hidden && git_index::tracks_content(path, real);
    (!is_open).then(|| masked.into_owned())
}
