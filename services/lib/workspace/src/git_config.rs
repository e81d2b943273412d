//! Git's config as a list of settings, so that a run's changes to it can be taken one at a time.
//! What is added to a file is written here, from the setting alone: none of a run's own text gets in.

use std::ops::Range;

use crate::mask::PLACEHOLDER;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Setting {
    /// In lower case, as is `key`.
    pub section: String,
    pub subsection: Option<String>,
    pub key: String,
    pub value: String,
}

/// Each with the bytes that it takes up, and its section's heading too.
struct Located {
    setting: Setting,
    range: Range<usize>,
    heading: Range<usize>,
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-'
}

/// `text` follows a `[`. Gives what follows the `]`.
fn heading(text: &str) -> Option<(String, Option<String>, &str)> {
    let (name, rest) = text.split_at(text.find(|c| !is_in_name(c) && c != '.')?);
    let name = name.to_ascii_lowercase();
    if let Some(rest) = rest.strip_prefix(']') {
        let parts = name.split_once('.').map(|(a, b)| (a.to_owned(), Some(b.to_owned())));
        let (section, subsection) = parts.unwrap_or((name, None));
        return Some((section, subsection, rest));
    }
    let (mut chars, mut subsection) = (rest.trim_start().strip_prefix('"')?.chars(), String::new());
    loop {
        match chars.next().filter(|c| *c != '\n')? {
            '"' => return Some((name, Some(subsection), chars.as_str().strip_prefix(']')?)),
            '\\' => subsection.push(chars.next()?),
            c => subsection.push(c),
        }
    }
}

/// `text` follows a `=`. Gives what follows the value's last line.
fn value(text: &str) -> Option<(String, &str)> {
    let (mut chars, mut value) = (text.trim_start_matches([' ', '\t']).chars(), String::new());
    let (mut is_quoted, mut is_comment, mut kept) = (false, false, 0);
    loop {
        match chars.next() {
            None | Some('\n') if is_quoted => return None,
            None | Some('\n') => return Some((value[..kept].to_owned(), chars.as_str())),
            Some(_) if is_comment => continue,
            Some('#' | ';') if !is_quoted => is_comment = true,
            Some('"') => is_quoted = !is_quoted,
            Some(c @ (' ' | '\t' | '\r')) if !is_quoted => {
                value.push(c);
                continue;
            }
            Some('\\') => match chars.next()? {
                '\n' => continue,
                '\r' => _ = chars.next().filter(|c| *c == '\n')?,
                'n' => value.push('\n'),
                't' => value.push('\t'),
                'b' => value.push('\u{8}'),
                c @ ('"' | '\\') => value.push(c),
                _ => return None,
            },
            Some(c) => value.push(c),
        }
        kept = if is_comment { kept } else { value.len() };
    }
}

fn locate(text: &str) -> Option<Vec<Located>> {
    let (mut rest, mut section, mut found) =
        (text.trim_start_matches('\u{feff}'), None, Vec::new());
    loop {
        rest = rest.trim_start_matches([' ', '\t', '\r', '\n']);
        let start = text[..text.len() - rest.len()].trim_end_matches([' ', '\t']).len();
        if rest.is_empty() {
            return Some(found);
        } else if rest.starts_with(['#', ';']) {
            rest = rest.split_once('\n').map_or("", |(_, rest)| rest);
        } else if let Some(inside) = rest.strip_prefix('[') {
            let (name, subsection, after) = heading(inside)?;
            rest = after.strip_prefix('\n').unwrap_or(after);
            section = Some((name, subsection, start..text.len() - rest.len()));
        } else {
            let (key, after) = rest.split_at(rest.find(|c| !is_in_name(c)).unwrap_or(rest.len()));
            let own;
            (own, rest) = match after.trim_start_matches([' ', '\t']).strip_prefix('=') {
                Some(after) => value(after)?,
                None => {
                    value(after).filter(|it| it.0.is_empty()).map(|it| ("true".into(), it.1))?
                }
            };
            let (section, subsection, heading) = section.clone().filter(|_| !key.is_empty())?;
            found.push(Located {
                setting: Setting { section, subsection, key: key.to_ascii_lowercase(), value: own },
                range: start..text.len() - rest.len(),
                heading,
            });
        }
    }
}

/// `None` for what git would not read either, and for what is not UTF-8.
pub fn parse(bytes: &[u8]) -> Option<Vec<Setting>> {
    Some(locate(str::from_utf8(bytes).ok()?)?.into_iter().map(|it| it.setting).collect())
}

impl Setting {
    fn is_beside(&self, other: &Self) -> bool {
        (&self.section, &self.subsection) == (&other.section, &other.subsection)
    }

    pub fn is(&self, section: &str, key: &str) -> bool {
        self.section == section && self.key == key
    }

    fn heading(&self) -> String {
        let own = self.subsection.as_ref().map(|it| format!(" \"{}\"", escaped(it)));
        format!("[{}{}]\n", self.section, own.unwrap_or_default())
    }

    fn line(&self) -> String {
        let is_plain = self.value.trim() == self.value && !self.value.contains(['#', ';', '\r']);
        let quote = if is_plain { "" } else { "\"" };
        format!("\t{} = {quote}{}{quote}\n", self.key, escaped(&self.value).replace('\n', "\\n"))
    }
}

fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"")
}

#[derive(Debug, Default, PartialEq)]
pub struct Edits {
    pub removed: Vec<Setting>,
    pub added: Vec<Setting>,
}

impl Edits {
    pub fn between(old: &[u8], new: &[u8]) -> Option<Self> {
        let mut edits = Self { removed: parse(old)?, added: Vec::new() };
        for setting in parse(new)? {
            match edits.removed.iter().position(|it| *it == setting) {
                Some(at) => drop(edits.removed.remove(at)),
                None => edits.added.push(setting),
            }
        }
        Some(edits)
    }

    pub fn is_empty(&self) -> bool {
        self.removed.is_empty() && self.added.is_empty()
    }

    /// All else in the file stays as it is written.
    pub fn applied_to(&self, config: &[u8]) -> Option<Vec<u8>> {
        let mut text = str::from_utf8(config).ok()?.to_owned();
        if !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        for setting in &self.added {
            let all = locate(&text)?;
            match all.iter().rfind(|it| it.setting.is_beside(setting)) {
                _ if all.iter().any(|it| it.setting == *setting) => {}
                Some(last) => text.insert_str(last.range.end, &setting.line()),
                None => text.extend([setting.heading(), setting.line()]),
            }
        }
        for setting in &self.removed {
            let all = locate(&text)?;
            let Some(own) = all.iter().find(|it| it.setting == *setting) else { continue };
            text.replace_range(own.range.clone(), "");
            if all.iter().filter(|it| it.heading == own.heading).count() == 1 {
                text.replace_range(own.heading.clone(), "");
            }
        }
        Some(text.into_bytes())
    }

    /// Those that run nothing and redirect nothing, and the rest. `users` are the settings that the run
    /// did not make, with any of them that it has removed.
    pub fn split(self, users: &[Setting]) -> (Self, Self) {
        // Git never drops this, so the file was written anew, and the repository may not open without the rest.
        let has_format =
            |all: &[Setting]| all.iter().any(|it| it.is("core", "repositoryformatversion"));
        if has_format(&self.removed) && !has_format(&self.added) {
            return (Self::default(), self);
        }
        let is_harmless = |setting: &Setting, is_added| setting.is_harmless(is_added, users);
        // Of a value that is replaced, both halves arrive or neither.
        let stays = Vec::from_iter(self.added.iter().filter(|it| !is_harmless(it, true)).cloned());
        let goes = |setting: &Setting, is_added| {
            is_harmless(setting, is_added)
                && !stays.iter().any(|it| {
                    it.is_beside(setting) && (it.key == setting.key || it.is("remote", "url"))
                })
        };
        let (removed, held_removed) = self.removed.into_iter().partition(|it| goes(it, false));
        let (added, held_added) = self.added.into_iter().partition(|it| goes(it, true));
        (Self { removed, added }, Self { removed: held_removed, added: held_added })
    }
}

/// Those that take no command, path or address.
const INERT: [(&str, &[&str]); 15] = [
    ("branch", &["autosetupmerge", "autosetuprebase", "description", "merge", "rebase", "sort"]),
    (
        "core",
        &[
            "autocrlf",
            "bare",
            "eol",
            "filemode",
            "ignorecase",
            "logallrefupdates",
            "precomposeunicode",
            "quotepath",
            "repositoryformatversion",
            "safecrlf",
            "sharedrepository",
            "sparsecheckout",
            "sparsecheckoutcone",
            "symlinks",
        ],
    ),
    ("color", &["branch", "diff", "status", "ui"]),
    ("extensions", &["objectformat", "refstorage", "worktreeconfig"]),
    ("fetch", &["prune"]),
    ("gc", &["auto"]),
    ("init", &["defaultbranch"]),
    ("merge", &["conflictstyle", "ff"]),
    ("pull", &["ff", "rebase"]),
    ("push", &["autosetupremote"]),
    ("rebase", &["autosquash", "autostash"]),
    ("receive", &["denynonfastforwards"]),
    ("rerere", &["enabled"]),
    ("submodule", &["active"]),
    ("user", &["email", "name"]),
];

/// Over https or ssh, to a host that ssh cannot take for an option.
fn is_remote_url(url: &str) -> bool {
    let after_scheme = ["https://", "ssh://"].iter().find_map(|scheme| url.strip_prefix(scheme));
    let host = match after_scheme {
        Some(rest) => rest.split('/').next(),
        None => url.split_once(':').filter(|it| !it.1.starts_with([':', '/'])).map(|it| it.0),
    };
    let is_plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| is_in_name(c) || "._:".contains(c))
    };
    host.is_some_and(|it| it.split('@').all(is_plain)) && url.chars().all(|c| c.is_ascii_graphic())
}

fn is_remote_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| is_in_name(c) || c == '_')
}

impl Setting {
    fn is_inert(&self) -> bool {
        self.section == "advice"
            || INERT
                .iter()
                .any(|(section, keys)| self.section == *section && keys.contains(&&*self.key))
            || self.section == "branch" && self.key.ends_with("-merge-base")
    }

    /// For a repository that the run is making, all of whose remotes are its own.
    pub fn runs_nothing(&self) -> bool {
        self.is_inert()
            || self.is("branch", "remote")
            || self.section == "remote"
                && ["fetch", "mirror", "url"].contains(&&*self.key)
                && !self.value.contains("::")
    }

    fn is_harmless(&self, is_added: bool, users: &[Setting]) -> bool {
        let name = self.subsection.as_deref().unwrap_or_default();
        let is_new = !users.iter().any(|it| it.is_beside(self));
        let is_legible = !name.contains(char::is_control)
            && !self.value.contains(|c: char| c.is_control() && c != '\n')
            && !self.value.contains(PLACEHOLDER)
            // On the host it would be masked, and the run could not use its own login.
            && redoubt_credentials::url_credentials(&self.value).next().is_none();
        is_legible
            && match (&*self.section, &*self.key) {
                ("branch", "remote") => {
                    let had_another = (users.iter()).any(|it| {
                        it.is_beside(self) && it.key == self.key && it.value != self.value
                    });
                    !is_added || !had_another && (is_remote_name(&self.value) || self.value == ".")
                }
                ("remote", "url") => is_new && is_remote_name(name) && is_remote_url(&self.value),
                ("submodule", "url") => is_new && is_remote_url(&self.value),
                ("remote", "fetch") => {
                    let target = self.value.split_once(':').map(|(_, target)| target);
                    is_new
                        && target.is_some_and(|it| it.starts_with(&format!("refs/remotes/{name}/")))
                }
                _ => self.is_inert(),
            }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rand::{SeedableRng, seq::IndexedRandom};

    use super::*;

    /// As `git config --list -z` has them, or `None` if git refuses the text.
    fn by_git(text: &[u8]) -> Option<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let ran = Command::new("git")
            .args(["config", "--list", "-z", "--file"])
            .arg(file.path())
            .output()
            .unwrap();
        let whole =
            |it: &str| if it.contains('\n') { format!("{it}\0") } else { format!("{it}\ntrue\0") };
        ran.status.success().then(|| {
            String::from_utf8(ran.stdout).unwrap().split_terminator('\0').map(whole).collect()
        })
    }

    fn listed(settings: &[Setting]) -> String {
        let line = |it: &Setting| {
            let middle = it.subsection.as_ref().map(|it| format!("{it}.")).unwrap_or_default();
            format!("{}.{middle}{}\n{}\0", it.section, it.key, it.value)
        };
        settings.iter().map(line).collect()
    }

    #[test]
    fn git_reads_what_is_written_here_as_the_settings_that_were_judged() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(15);
        let parts = [
            "[core]",
            "[a \"b\\\"]\"]",
            "[A.b]",
            "\n",
            "\n",
            "\r\n",
            "key",
            "name = ",
            "x",
            "\"",
            "\\",
            "\\n",
            "#",
            ";",
            " y",
        ];
        let mut compared = 0;
        for _ in 0..2000 {
            let text = format!(
                "[user]\nname = {}\n",
                String::from_iter((0..7).map(|_| *parts.choose(&mut random).unwrap()))
            );
            let Some(edits) = Edits::between(b"", text.as_bytes()).filter(|_| compared < 150)
            else {
                continue;
            };
            let written = edits.applied_to(b"").unwrap();
            let read = parse(&written).unwrap();
            assert_eq!(by_git(&written), Some(listed(&read)), "{text:?}");
            assert!(read.iter().all(|it| edits.added.contains(it)), "{text:?}");
            compared += 1;
        }
        assert_eq!(compared, 150);
    }

    #[test]
    fn nothing_arrives_from_a_config_that_was_written_anew() {
        let old = b"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n";
        let edits = Edits::between(old, b"[user]\nname = a\n").unwrap();
        assert!(edits.split(&parse(old).unwrap()).0.is_empty());
    }
}
