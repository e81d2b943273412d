//! The paths that only the caller knows to need protection: those that the user's own git obeys, and
//! those that the run's grants came from.
//!
//! Git's files are read here and not by git, which would cost every launch a process for each.

use std::{
    env, fs,
    iter::Peekable,
    path::{Path, PathBuf},
    str::Chars,
};

use redoubt_chassis::files;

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
        for (section, key, value) in entries(&String::from_utf8_lossy(&bytes)) {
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

/// Each setting's section (less its subsection) and key, both in lower case, and its value.
fn entries(text: &str) -> Vec<(String, String, String)> {
    let text = text.replace("\r\n", "\n");
    let (mut rest, mut section, mut all) = (text.chars().peekable(), String::new(), Vec::new());
    while let Some(&next) = rest.peek() {
        match next {
            '[' => {
                rest.next();
                section = name(&mut rest);
                value(&mut rest, ']');
            }
            '#' | ';' => while rest.next_if(|c| *c != '\n').is_some() {},
            _ if next.is_ascii_alphabetic() => {
                let key = name(&mut rest);
                while rest.next_if(|c| matches!(c, ' ' | '\t')).is_some() {}
                if rest.next_if_eq(&'=').is_some() {
                    all.push((section.clone(), key, value(&mut rest, '\n')));
                }
            }
            _ => _ = rest.next(),
        }
    }
    all
}

fn name(rest: &mut Peekable<Chars<'_>>) -> String {
    let letters = std::iter::from_fn(|| rest.next_if(|c| c.is_ascii_alphanumeric() || *c == '-'));
    String::from_iter(letters).to_ascii_lowercase()
}

/// Up to a comment or `end`, outside quotes.
fn value(rest: &mut Peekable<Chars<'_>>, end: char) -> String {
    // `kept` is its length without the spaces at its end.
    let (mut value, mut kept, mut is_quoted) = (String::new(), 0, false);
    while let Some(next) = rest.next_if(|c| is_quoted || !matches!(c, '#' | ';')) {
        match next {
            _ if next == '\n' || next == end && !is_quoted => break,
            ' ' | '\t' if !is_quoted => {
                value.extend((!value.is_empty()).then_some(next));
                continue;
            }
            '"' => is_quoted = !is_quoted,
            '\\' => match rest.next() {
                Some('\n') | None => {}
                Some('n') => value.push('\n'),
                Some('t') => value.push('\t'),
                Some(other) => value.push(other),
            },
            _ => value.push(next),
        }
        kept = value.len();
    }
    value.truncate(kept);
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_git_reads_them() {
        let text = "\u{feff}# [x] y = z\r\n[Core] bare\n\thooksPath = \"my #\" ho\\\r\noks ; no\n\
                    [includeIf \"gitdir:a]\\\"b\"] path=c\n";
        let all = entries(text);
        let all = Vec::from_iter(all.iter().map(|it| [&*it.0, &*it.1, &*it.2]));
        assert_eq!(all, [["core", "hookspath", "my # hooks"], ["includeif", "path", "c"]]);
    }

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
