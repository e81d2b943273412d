//! Reads a profile file, and says where it is wrong.

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};

use super::{MAX_BYTES, Profile, check::Problem, compose::EXTENDS, too_large};
use crate::{
    secret::looks_like_a_key,
    text::{clip, inert, near},
};

/// Shown as `FILE:LINE: KEY: what is wrong and the fix`, above the line itself.
#[derive(Debug, thiserror::Error)]
#[error("{file}:{line}: {}{message}\n  {line} | {text}", if key.is_empty() { String::new() } else { format!("{key}: ") })]
pub struct ProfileError {
    pub file: String,
    pub line: usize,
    pub key: String,
    pub message: String,
    text: String,
}

/// One file, whose keys and values are of the right kinds.
pub(super) struct Layer {
    file: String,
    text: String,
    pub table: toml::Table,
    /// What it would mean if it extended nothing.
    pub alone: Profile,
}

fn fail(file: &str, text: &str, offset: usize, problem: Problem) -> ProfileError {
    let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    let shown = text.lines().nth(line).unwrap_or_default().trim();
    let is_secret = problem.message.contains("looks like")
        && problem.message.contains("secret set")
        || looks_like_a_key("", shown);
    ProfileError {
        file: file.to_owned(),
        line: line + 1,
        key: inert(&problem.key()),
        message: inert(&clip(&problem.message, 600)),
        text: if is_secret { "(not shown)".into() } else { inert(&clip(shown, 160)) },
    }
}

/// As `parse_keys`, for a file no larger than a profile.
fn read_keys<T: DeserializeOwned>(
    file: &str,
    bytes: &[u8],
    skipped: Option<&str>,
) -> Result<(String, toml::Table, T), ProfileError> {
    if bytes.len() > MAX_BYTES {
        return Err(fail(file, "", 0, Problem { path: Vec::new(), message: too_large() }));
    }
    parse_keys(file, bytes, skipped)
}

/// A file of keys, read with a profile's care: its text, its table, and what that means without
/// the key `skipped`.
fn parse_keys<T: DeserializeOwned>(
    file: &str,
    bytes: &[u8],
    skipped: Option<&str>,
) -> Result<(String, toml::Table, T), ProfileError> {
    let keyless = |message: String| Problem { path: Vec::new(), message };
    let text = decode(bytes).map_err(|offset| {
        let message = "this is not UTF-8 text; save the file as UTF-8".into();
        fail(file, &String::from_utf8_lossy(bytes), offset, keyless(message))
    })?;
    let offset_of = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
    let unreadable =
        |error| fail(file, &text, offset_of(&error), keyless(explain_syntax(&text, &error)));
    let mut own = DeTable::parse(&text).map_err(unreadable)?;
    skipped.map(|key| own.get_mut().remove(key));
    let meaning = serde_path_to_error::deserialize(toml::Deserializer::from(own))
        .map_err(|error| fail(file, &text, offset_of(error.inner()), explain_value(&error)))?;
    let table = text.parse().map_err(unreadable)?;
    Ok((text, table, meaning))
}

/// For the other policy files that people write.
pub fn read_toml<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T, ProfileError> {
    read_keys(file, bytes, None).map(|(_, _, meaning)| meaning)
}

/// For a file whose size the caller has bounded.
pub fn read_large_toml<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T, ProfileError> {
    parse_keys(file, bytes, None).map(|(_, _, meaning)| meaning)
}

impl Layer {
    pub fn read(file: &str, bytes: &[u8]) -> Result<Self, ProfileError> {
        let (text, table, alone) = read_keys(file, bytes, Some(EXTENDS))?;
        Ok(Self { file: file.to_owned(), text, table, alone })
    }

    pub fn blame(&self, problem: Problem) -> ProfileError {
        let offset =
            DeTable::parse(&self.text).map_or(0, |table| locate(table.into_inner(), &problem.path));
        fail(&self.file, &self.text, offset, problem)
    }
}

/// Takes UTF-8 with or without a byte-order mark, and the UTF-16 that Windows tools write.
/// The error is the offset of the first bad byte.
pub fn decode(bytes: &[u8]) -> Result<String, usize> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty()).ok_or(0)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => str::from_utf8(bytes)
            .map(|text| text.trim_start_matches('\u{feff}').to_owned())
            .map_err(|error| error.valid_up_to()),
    }
}

fn explain_syntax(text: &str, error: &toml::de::Error) -> String {
    let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
    let start = before.rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let hint = if line.contains(['“', '”', '‘', '’']) {
        r#"use straight quotes (")"#
    } else if line.contains('\u{a0}') {
        "this line holds a no-break space; type an ordinary one"
    } else if line.starts_with("```") {
        "remove this Markdown fence"
    } else if line.trim_end().contains('\r') {
        "save the file with LF or CRLF line ends"
    } else if error.message().contains("duplicate") {
        "a key stands once in a table, and each grant starts with its own [[egress]] or [[tools]]"
    } else {
        r#"a line reads key = "text", key = 123 or key = ["a", "b"]"#
    };
    format!("{}; {hint}", error.message())
}

fn explain_value(error: &serde_path_to_error::Error<toml::de::Error>) -> Problem {
    let part = |segment: &Segment| match segment {
        Segment::Seq { index } => index.to_string(),
        other => other.to_string(),
    };
    let path: Vec<String> = error.path().iter().map(part).collect();
    let said = error.inner().message();
    // serde quotes the wrong word first, and then each right one.
    let mut quoted = said.split('`').skip(1).step_by(2);
    let mut suggest = |what: &str| {
        let word = quoted.next().unwrap_or_default();
        let known: Vec<_> = quoted.by_ref().collect();
        match near(word, known.iter().copied()).first() {
            Some(near) => format!("unknown {what} `{word}`; did you mean `{near}`?"),
            None => format!("unknown {what} `{word}`; here it can be {}", known.join(", ")),
        }
    };
    let key = path.last().map(String::as_str).unwrap_or_default();
    let message = if said.starts_with("unknown field") {
        let misplaced = [
            "version",
            "scope",
            "risk",
            "oversight",
            "env",
            "pass_env",
            "home",
            "agent",
            "image",
            "jurisdictions",
            "builtin_tools",
            "require_monitor",
            "gpus",
            EXTENDS,
        ]
        .contains(&key);
        let misplaced = misplaced
            .then(|| format!("`{key}` belongs at the top of the file, above the first [table]"));
        misplaced.unwrap_or_else(|| suggest("key"))
    } else if said.starts_with("unknown variant") {
        suggest("value")
    } else if said.contains("map, expected a sequence") {
        format!("this is a list of grants: start each with [[{key}]], in double brackets")
    } else if said.contains("expected a sequence") {
        format!("this takes a list: write {key} = [ … ], even for one entry")
    } else if said.contains("expected a nonzero u16") {
        "a port is a number from 1 to 65535, without quotes".into()
    } else if said.contains("expected a nonzero u32") {
        "this takes a whole number above 0, without quotes".into()
    } else if said.contains("expected a string") {
        format!("{said}; put it in quotes")
    } else if said.contains("expected a boolean") {
        "this takes true or false, without quotes".into()
    } else if said.contains("IP address") {
        "this takes an IP address alone, as in \"10.0.0.5\"; the port goes in `ports`".into()
    } else if said.contains("expected struct") || said.contains("expected a map") {
        "this takes a table of keys; docs/profile.md shows its form".into()
    } else {
        said.to_owned()
    };
    Problem { path, message }
}

/// The offset of the value at `path`, or of the nearest table that the file does spell out.
fn locate(table: DeTable<'_>, path: &[String]) -> usize {
    let root = DeValue::Table(table);
    let (mut value, mut offset) = (&root, 0);
    for part in path {
        let by_position = || value.get(part.parse::<usize>().ok()?);
        let Some(next) = value.get(part.as_str()).or_else(by_position) else { break };
        (value, offset) = (next.get_ref(), next.span().start);
    }
    offset
}
