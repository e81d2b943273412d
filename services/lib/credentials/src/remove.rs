//! Takes credentials out of a text, and leaves the rest working. An agent ignores all of a file that is
//! no longer valid, the user's restrictions included.

use std::{collections::BTreeSet, ops::Range};

use serde_json::Value;

use super::{
    MASK, MYSQL_CLIENTS, continues_a_value, given_values, is_in_name, is_literal, is_opaque,
    is_telling, line_holds_one, offset, opens_a_value, private_keys, shaped_keys, text_holds_one,
    url_credentials, webhook_credentials, words,
};
use crate::shapes::{ends_with_any, looks_like_a_key};

const REMOVED: &str = "[removed by Redoubt]";
/// Lists of what an agent may not do unasked. They often name credentials, and must lose nothing.
const RESTRICTIONS: [&str; 2] = ["deny", "ask"];
/// How the name of a setting ends when it is of use without a credential that is in it.
const COMMAND_ENDINGS: [&str; 3] = ["command", "cmd", "prompt"];
const QUOTES: [char; 2] = ['"', '\''];

/// The host stays, or a program would turn to its public default in place of a private mirror.
fn without_logins(line: &str) -> String {
    url_credentials(line)
        .fold(line.into(), |line, login| line.replace(&format!("://{login}@"), "://"))
}

/// For settings that are written one to a line: INI, `.env`, and YAML that does not parse.
pub fn remove_from_lines(text: &str) -> String {
    let mut open = None;
    let kept = |line: &str| {
        if open.is_some_and(|column| continues_a_value(line, column)) {
            return None;
        }
        open = opens_a_value(line).map(|(_, column)| column);
        Some(without_logins(line)).filter(|line| open.is_none() && !line_holds_one(line))
    };
    private_keys::remove(text).split_inclusive('\n').filter_map(kept).collect()
}

/// All of the credential that starts as `value` does, as a shell would read `line`.
fn extent(line: &str, value: &str) -> Range<usize> {
    let start = offset(line, value);
    let (before, rest) = line.trim_end().split_at(start);
    let ends_it = |c: char| match before.chars().next_back() {
        Some(quote) if QUOTES.contains(&quote) => c == quote,
        _ if before.ends_with(":-") => c == '}',
        _ if c == '&' && before.rsplit(' ').next().is_some_and(|word| word.contains('?')) => true,
        // A header's value may have spaces in it.
        _ => QUOTES.contains(&c) || c.is_whitespace() && !before.ends_with(": "),
    };
    let mut ends = rest.match_indices(ends_it).map(|(at, _)| &rest[..at]);
    let whole = ends.find(|text| !text.ends_with('\\')).unwrap_or(rest);
    start..start + whole.trim_end_matches([';', ')']).len()
}

fn masked(line: &str) -> String {
    let line = &without_logins(line);
    let keys = shaped_keys(line).chain(webhook_credentials(line));
    let keys = keys.map(|key| offset(line, key)..offset(line, key) + key.len());
    let mut ranges = Vec::from_iter(given_values(line).map(|it| extent(line, it)).chain(keys));
    ranges.sort_by_key(|range| range.start);
    let (mut text, mut done) = (String::new(), 0);
    for range in ranges {
        if range.start >= done {
            text.extend([&line[done..range.start], MASK]);
        }
        done = done.max(range.end);
    }
    text + &line[done..]
}

/// For a shell's commands, which would not run as they did with a line missing.
pub fn remove_from_script(text: &str) -> String {
    let text = private_keys::remove(text);
    text.split_inclusive('\n').map(masked).filter(|line| !line_holds_one(line)).collect()
}

/// For a command that is to be recorded or shown. Each word stays in its place.
pub fn remove_from_command(command: &[String]) -> Vec<String> {
    let before = [""].into_iter().chain(command.iter().map(String::as_str));
    let clean = |(before, word): (&str, &String)| {
        let is_option = before.starts_with('-') && before.chars().all(is_in_name);
        let is_login =
            matches!(before, "-u" | "--user") && word.contains(':') && command[0].ends_with("curl");
        if is_option
            && !word.starts_with('-')
            && (is_login || is_telling(before) && is_literal(before, word))
        {
            return MASK.to_owned();
        }
        if let Some(program) =
            MYSQL_CLIENTS.iter().find(|it| command[0].ends_with(**it) && word.starts_with("-p"))
        {
            return masked(&format!("{program} {word}"))[program.len() + 1..].to_owned();
        }
        private_keys::remove(word).split_inclusive('\n').map(masked).collect()
    };
    before.zip(command).map(clean).collect()
}

/// For JSON, TOML and YAML. Gives the names of the settings that lost more than a bare credential.
pub fn remove_from_value(value: &mut Value) -> BTreeSet<String> {
    let mut changed = BTreeSet::new();
    clean(value, "", &mut changed);
    changed
}

/// Whether `value`, which is the setting `path` or an item of it, is still worth keeping.
fn clean(value: &mut Value, path: &str, changed: &mut BTreeSet<String>) -> bool {
    match value {
        Value::String(text) if text_holds_one(text) => {
            let is_bare = !text.contains([' ', '\n']) && !text.contains("://");
            changed.extend((!is_bare).then(|| path.to_owned()));
            let is_command = ends_with_any(path, &COMMAND_ENDINGS);
            *text = if is_command { remove_from_script(text) } else { remove_from_lines(text) };
            !text.trim().is_empty()
        }
        Value::Object(entries) => {
            let mut is_whole = true;
            entries.retain(|name, inner| match &*inner {
                Value::String(text) if is_telling(name) && is_literal(name, text) => false,
                Value::Number(it) if is_telling(name) => !is_literal(name, &it.to_string()),
                Value::Object(_) | Value::Array(_) if is_telling(name) => false,
                Value::Object(_) | Value::Array(_) if RESTRICTIONS.contains(&name.as_str()) => true,
                _ => {
                    let is_kept =
                        clean(inner, format!("{path}.{name}").trim_start_matches('.'), changed);
                    is_whole &= is_kept || !inner.is_string();
                    is_kept
                }
            });
            // A record of some type, such as a hook, is not valid without the field that it has lost.
            let is_broken = !is_whole && entries.contains_key("type");
            changed.extend(is_broken.then(|| path.to_owned()));
            !is_broken
        }
        Value::Array(items) => {
            let mut follows_flag = false;
            items.retain_mut(|item| {
                let is_flag =
                    item.as_str().is_some_and(|word| word.starts_with('-') && is_telling(word));
                !(std::mem::replace(&mut follows_flag, is_flag) || is_flag)
                    && clean(item, path, changed)
            });
            true
        }
        _ => true,
    }
}

/// For instructions and programs, whose ordinary words must stay. Only what looks like a key goes.
pub fn remove_from_prose(text: &str) -> String {
    let clean = |line: &str| {
        let is_told = words(line).any(|(word, _)| is_telling(word));
        let has_digits = |word: &str| word.chars().filter(char::is_ascii_digit).count() > 2;
        let keys = words(line).map(|(word, _)| word).filter(|word| {
            looks_like_a_key(if is_told && has_digits(word) { "token" } else { "" }, word)
        });
        // In code, a text that follows a telling name on its line, as in `get("API_TOKEN", "abc12345")`.
        let told =
            words(line).find(|(word, _)| is_telling(word) && !word.eq_ignore_ascii_case("key"));
        let quoted = told.into_iter().flat_map(|(_, rest)| rest.split(QUOTES).skip(1));
        keys.chain(quoted.filter(|text| is_opaque(text)))
            .chain(url_credentials(line))
            .chain(webhook_credentials(line))
            .fold(line.to_owned(), |line, key| line.replace(key, REMOVED))
    };
    private_keys::remove(text).split_inclusive('\n').map(clean).collect()
}
