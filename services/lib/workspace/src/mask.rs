//! Placeholders in place of a file's credentials, and the way back.

use std::{borrow::Cow, ops::Range};

use redoubt_credentials as credentials;
use serde::de::IgnoredAny;

pub const PLACEHOLDER: &str = "masked-by-redoubt";
/// What a run reads in place of a file that is masked whole.
pub const WHOLE: &str = "masked-by-redoubt: to let a run read this file, name it in --read\n";
/// A larger file is masked whole.
pub const MAX_BYTES: u64 = 1 << 20;

/// A name that ends in one of these has a credential, whatever its value looks like.
const SURE_WORDS: [&str; 5] = ["pass", "passphrase", "passwd", "password", "secret"];
/// Anywhere in a name, one of these marks a value that is no word, number or address.
const LIKELY_WORDS: [&str; 9] =
    ["auth", "credential", "key", "pass", "pepper", "private", "salt", "secret", "token"];

/// A name that ends in one of these is about a credential, and does not have it.
const PLAIN_ENDINGS: [&str; 14] = [
    "algorithm",
    "audience",
    "domain",
    "email",
    "expiry",
    "file",
    "host",
    "issuer",
    "method",
    "name",
    "path",
    "provider",
    "type",
    "user",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Settings, one to a line, of which only the credentials are masked.
    Lines,
    Whole,
}

/// A setting's name, and where its value is. `text` is the rest of the file, from the start of a line.
fn setting(text: &str) -> Option<(&str, Range<usize>)> {
    let line = text.split('\n').next()?;
    let separator = line.find('=').into_iter().chain(line.find(": ")).min()?;
    let name = line[..separator].trim_end().trim_end_matches(['"', '\'']);
    let name = name.rsplit([' ', '\t', '#', '"', '\'', '\u{feff}', ':']).next()?;
    let value = line[separator + 1..].trim_start_matches([' ', '\t']);
    let start = line.len() - value.len();
    let is_comment = line.trim_start_matches([' ', '\t', '\u{feff}']).starts_with('#');
    let quote = value.chars().next().filter(|c| ['"', '\'', '`'].contains(c));
    let closed = quote.and_then(|quote| {
        let inside = &(if is_comment { line } else { text })[start + 1..];
        let mut ends = inside.match_indices(quote).map(|(at, _)| at);
        ends.find(|at| !inside[..*at].ends_with('\\'))
    });
    let range = match closed {
        Some(length) => start + 1..start + 1 + length,
        None => start..start + value.split(" #").next()?.trim_end().len(),
    };
    Some((name, range))
}

fn is_credential(name: &str, value: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let has = |kind: fn(&u8) -> bool| value.as_bytes().iter().any(kind);
    let is_a_token = value.bytes().all(|it| it.is_ascii_alphanumeric() || b"+/=_-".contains(&it))
        && !value.starts_with('/')
        && has(u8::is_ascii_digit)
        && has(u8::is_ascii_alphabetic);
    let is_no_value = ["", "true", "false", "null", PLACEHOLDER].contains(&value)
        || value.starts_with("${") && value.ends_with('}') && !value.contains(":-")
        || value.starts_with("$(");
    let last_word = name.rsplit(['_', '-', '.']).next().unwrap_or_default();
    // As in `MAX_TOKEN=4096`.
    let is_a_count = value.len() < 7 && value.bytes().all(|it| it.is_ascii_digit());
    let is_random = value.len() >= 32
        && has(u8::is_ascii_uppercase)
        && has(u8::is_ascii_lowercase)
        && !value.contains('/')
        && last_word != "id";
    let is_a_path = ["./", "../", "~/"].iter().any(|start| value.starts_with(start));
    let is_opaque = value.len() >= 8
        && !value.starts_with('/')
        && !value.contains("://")
        && (has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic)
            || has(u8::is_ascii_uppercase) && has(u8::is_ascii_lowercase));
    let is_likely = LIKELY_WORDS.iter().any(|it| name.contains(it));
    let has_likely_word =
        name.split(['_', '-', '.']).any(|word| LIKELY_WORDS.contains(&word.trim_end_matches('s')));
    !is_no_value
        && (SURE_WORDS
            .iter()
            .any(|it| last_word.strip_prefix(it).is_some_and(|rest| ["", "s"].contains(&rest)))
            || !is_a_path
                && (!is_a_count && credentials::is_given_by(&name, value)
                    || is_a_token && (value.len() >= 12 && is_likely || is_random)
                    || is_opaque && has_likely_word && !PLAIN_ENDINGS.contains(&last_word)))
}

/// The user's name stays where there is a password, and so does the host.
fn without_logins(text: &str) -> String {
    credentials::url_credentials(text).fold(text.to_owned(), |text, login| {
        let user = login.split_once(':').map(|(user, _)| user);
        let user = user.filter(|user| !credentials::looks_like_a_key("token", user));
        let masked = user.map_or(PLACEHOLDER.into(), |user| format!("{user}:{PLACEHOLDER}"));
        text.replace(&format!("://{login}@"), &format!("://{masked}@"))
    })
}

/// For what is no setting's value: a comment, a heading, a command.
fn masked_words(text: &str) -> String {
    let with_logins = without_logins(text);
    if with_logins != text || text.contains(PLACEHOLDER) || !credentials::is_in(text) {
        return with_logins;
    }
    let (body, ending) = text.split_at(text.trim_end().len());
    match credentials::remove_from_script(body) {
        left if left.is_empty() || left == body => format!("# {PLACEHOLDER}{ending}"),
        left => left + ending,
    }
}

/// How long the entry is that `text` starts with, and that entry masked.
fn next_entry(text: &str) -> (usize, String) {
    let end_of_line = |from: usize| text[from..].find('\n').map_or(text.len(), |at| from + at + 1);
    let first = &text[..end_of_line(0)];
    let key_end = (first.contains("PRIVATE KEY-----") && !first.contains("-----END"))
        .then(|| text.find("-----END").map_or(text.len(), end_of_line));
    let Some((name, mut value)) = setting(text) else {
        let whole = key_end.map(|end| (end, format!("# {PLACEHOLDER}\n")));
        return whole.unwrap_or_else(|| (first.len(), masked_words(first)));
    };
    if let Some(end) = key_end.filter(|_| value.end <= first.len()) {
        value.end = text[..end].trim_end().len().max(value.start);
    }
    let (before, own) = (masked_words(&text[..value.start]), &text[value.clone()]);
    // A key that is a URL's password takes only the login with it.
    let is_whole = is_credential(name, &without_logins(own));
    // After a quote that was never closed, the next lines are settings of their own.
    if !is_whole && value.end > first.len() {
        return (first.len(), masked_words(first));
    }
    let end = end_of_line(value.end);
    let masked = if is_whole { PLACEHOLDER.into() } else { without_logins(own) };
    (end, [before, masked, masked_words(&text[value.end..end])].concat())
}

/// Each byte as one character, so that any encoding that extends ASCII comes back as it was.
fn as_text(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

fn as_bytes(text: &str) -> Vec<u8> {
    text.chars().map(|c| c as u8).collect()
}

/// One line of JSON, which stays JSON. `name` is the string before, on this line or an earlier one.
fn masked_json<'a>(mut line: &'a str, name: &mut &'a str) -> String {
    let mut masked = String::new();
    while let Some((before, rest)) = line.split_once('"') {
        let mut is_escaped = false;
        let ends = |c: char| {
            !std::mem::replace(&mut is_escaped, false) && {
                is_escaped = c == '\\';
                c == '"'
            }
        };
        let (own, after) = rest.split_at(rest.find(ends).unwrap_or(rest.len()));
        line = after.get(1..).unwrap_or_default();
        let (is_a_name, shown) = (line.trim_start().starts_with(':'), without_logins(own));
        let shown = if !is_a_name && is_credential(name, &shown) { PLACEHOLDER } else { &shown };
        masked.extend([before, "\"", shown, "\""]);
        *name = own;
    }
    masked + line
}

/// Each entry of `text` as it is, and masked.
fn entries(mut text: &str) -> impl Iterator<Item = (&str, String)> {
    let is_json =
        text.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok();
    let mut name = "";
    std::iter::from_fn(move || {
        let line = text.split_inclusive('\n').next()?;
        let (length, masked) =
            if is_json { (line.len(), masked_json(line, &mut name)) } else { next_entry(text) };
        let entry;
        (entry, text) = text.split_at(length);
        Some((entry, masked))
    })
}

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

fn without_mark(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(if bytes.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 })
}

impl Format {
    /// An editor's swap file, or UTF-16, has no lines to tell apart.
    pub fn for_content(self, real: &[u8]) -> Self {
        if real.len() as u64 > MAX_BYTES || real.contains(&0) { Self::Whole } else { self }
    }

    pub fn mask(self, real: &[u8]) -> Cow<'static, [u8]> {
        if self.for_content(real) == Self::Whole {
            return WHOLE.as_bytes().into();
        }
        let (mark, real) = without_mark(real);
        let masked = String::from_iter(entries(&as_text(real)).map(|(_, masked)| masked));
        [mark, &as_bytes(&masked)].concat().into()
    }
}

pub struct Restored {
    pub bytes: Vec<u8>,
    /// Whether every credential of the real file is in it again.
    pub has_all: bool,
    /// Whether a placeholder is left, on a line that the run has changed or made.
    pub has_placeholder: bool,
}

/// Puts the credentials of `real` back in `edited`. Each goes back only into the very line that it
/// came from, so that a run cannot have one sent to another host, or put under a name that is not masked.
pub fn restore(edited: &[u8], real: &[u8]) -> Restored {
    let ((mark, edited), real) = (without_mark(edited), as_text(without_mark(real).1));
    let mut masked = Vec::from_iter(entries(&real).filter(|(real, masked)| real != masked));
    let (mut text, mut has_placeholder) = (String::new(), false);
    for line in as_text(edited).split_inclusive('\n') {
        let (body, ending) = line.split_at(line.trim_end().len());
        match masked.iter().position(|(_, masked)| masked.trim_end() == body) {
            Some(at) => text.extend([masked.remove(at).0.trim_end(), ending]),
            None => {
                has_placeholder |= line.contains(PLACEHOLDER);
                text.push_str(line);
            }
        }
    }
    Restored {
        bytes: [mark, &as_bytes(&text)].concat(),
        has_all: masked.is_empty(),
        has_placeholder,
    }
}

/// Whether a file with no telling name is a `.env` or git's config, as an editor's temporary copy is.
pub fn looks_like_settings(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(without_mark(bytes).1);
    if bytes.contains(&0) || text.starts_with("#!") {
        return false;
    }
    if text.starts_with('[') && text.contains("repositoryformatversion =") {
        return true;
    }
    let is_variable = |line: &&str| {
        let mut rest = line.trim_start_matches("export ");
        let name = rest.bytes().take_while(|it| it.is_ascii_alphanumeric() || *it == b'_').count();
        rest = rest[name..].trim_start();
        name > 0 && rest.starts_with('=') && !line.contains(" = ")
    };
    // A run's end asks this of every file that changed. Source code has few variables, and stops early.
    let at_most = text.lines().map(str::trim).filter(is_variable).count();
    let lines = entries(&text).map(|(entry, _)| entry.trim());
    let (mut variables, mut others) = (0, 0);
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        *(if is_variable(&line) { &mut variables } else { &mut others }) += 1;
        if others * 3 > at_most {
            return false;
        }
    }
    others * 3 <= variables
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, seq::IndexedRandom};

    use super::*;

    const KEY: &str = "sk-9f3c2a71b0d84e6fa5c19e27d3b8f604";

    fn masked(text: &str) -> String {
        String::from_utf8(Format::Lines.mask(text.as_bytes()).into_owned()).unwrap()
    }

    #[test]
    fn only_the_credential_goes_however_it_is_written() {
        for line in [
            "API_KEY=@",
            "export API_KEY=\"@\" # ours\r\n",
            "\u{feff}API_KEY = '@'\n",
            "# OLD_KEY=@\n",
            "DATABASE_URL=postgres://app:@@db.test/app\n",
            "//registry.test/:_authToken=@\n",
            "  \"TOKEN\": \"@\",\n",
            r#"{"a": {"command": "x\"", "env": {"TOKEN": "@", "PORT": "1"}}}"#,
            "{\"args\": [\n\"--token\",\n\"@\", \"more\"]}",
        ] {
            assert_eq!(masked(&line.replacen('@', KEY, 1)), line.replacen('@', PLACEHOLDER, 1));
        }
        let plain = "PORT=3000\nMAX_TOKENS=4096\nDEBUG=true\nURL=http://localhost:80/a\nKEY_FILE=/etc/a\nSECRET=\n";
        assert_eq!(masked(plain), plain);
        for line in [
            "SSL_KEY=./certs/dev.key",
            "AUTH_DOMAIN=shop1.auth.test",
            "TOKEN_TTL=15m",
            "AUTHOR=AdaLovelace",
        ] {
            assert_eq!(masked(line), line);
        }
        for line in [
            "API_KEYS=FAKE16abc,FAKE16def",
            "AUTH_HEADER=Bearer FAKE20abc",
            "JWT_SECRETS=FAKE",
            "ACCESS_TOKENS=FAKEabcdefgh",
            "PASSWORD_SALT=FAKE18abc",
        ] {
            assert!(!masked(line).contains("FAKE"), "{line}");
        }
    }

    #[test]
    fn a_credential_goes_back_only_into_its_own_line() {
        let real = format!("URL=https://app:{KEY}@db.test/\nAPI_KEY={KEY}\n");
        for (old, new) in [("db.test", "other.test"), ("API_KEY", "PUBLIC")] {
            let restored = restore(masked(&real).replace(old, new).as_bytes(), real.as_bytes());
            assert_eq!(String::from_utf8(restored.bytes).unwrap().matches(KEY).count(), 1);
            assert!(!restored.has_all && restored.has_placeholder);
        }
    }

    #[test]
    fn any_mix_of_lines_hides_its_keys_and_comes_back_whole() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(15);
        let lines = [
            "A_KEY=@",
            "B_TOKEN='@'",
            "PORT=1",
            "# é @",
            "",
            "TEXT=\"open",
            "x: y",
            "U=ftp://a:@@b",
            "=",
        ];
        for _ in 0..2000 {
            let ending = ["\n", "\r\n"].choose(&mut random).unwrap();
            let line =
                |_| format!("{}{ending}", lines.choose(&mut random).unwrap().replacen('@', KEY, 1));
            let real = String::from_iter((0..6).map(line));
            let real = if random.random() { real.trim_end() } else { &real };
            let shown = masked(real);
            assert!(!shown.contains(KEY), "{real:?}");
            let restored = restore(shown.as_bytes(), real.as_bytes());
            assert!(restored.has_all && restored.bytes == real.as_bytes(), "{real:?}");
        }
    }

    #[test]
    fn a_copy_of_settings_is_known_and_a_commits_id_is_not() {
        assert!(looks_like_settings(format!("# ours\nA=1\nB={KEY}\n").as_bytes()));
        for other in ["16421d0a9c3e5b7f8d2c4a6e0b1f3d5c7e9a2b4d\n", "#!/bin/sh\nA=1\n", "a = 1\n"] {
            assert!(!looks_like_settings(other.as_bytes()), "{other}");
        }
        // A value of many lines counts once, and one line in four may be something else.
        let key = format!("-----BEGIN {0}-----\na\nb\nc\n-----END {0}-----", "PRIVATE KEY");
        assert!(looks_like_settings(format!("set -a\nA=1\n export B=2\nC=\"{key}\"\n").as_bytes()));
        assert!(!looks_like_settings(b"set -a\nA=1\nB=2\n"));
    }
}
