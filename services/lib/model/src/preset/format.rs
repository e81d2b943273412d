//! The formats that settings are written in, and how a value is found in each.

use std::{cell::OnceCell, path::Path};

use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

pub enum Format {
    Json,
    Toml,
    Yaml,
    Shell,
    /// INI and `.env`.
    Lines,
    Prose,
}

impl Format {
    pub fn of(path: &str) -> Self {
        match Path::new(path).extension().and_then(|ending| ending.to_str()) {
            Some("json") => Self::Json,
            Some("toml") => Self::Toml,
            Some("yml" | "yaml") => Self::Yaml,
            Some("sh" | "bash" | "zsh") => Self::Shell,
            None | Some("conf" | "ini" | "env") => Self::Lines,
            Some(_) => Self::Prose,
        }
    }

    pub fn has_tables(&self) -> bool {
        matches!(self, Self::Json | Self::Toml)
    }

    /// `None` for a format that a preset cannot edit. The error does not quote the text, which may hold a key.
    pub fn parse(&self, text: &str) -> Option<Result<Value, String>> {
        let text = text.trim_start_matches('\u{feff}');
        match self {
            Self::Yaml | Self::Shell | Self::Lines | Self::Prose => None,
            _ if text.trim().is_empty() => Some(Ok(Map::new().into())),
            Self::Json => Some(
                serde_json::from_str(text)
                    .map_err(|error| format!("line {} is not JSON", error.line())),
            ),
            Self::Toml => Some(toml::from_str(text).map_err(|error| {
                let start = error.span().map_or(0, |span| span.start);
                format!(
                    "line {} is not TOML",
                    text.bytes().take(start).filter(|byte| *byte == b'\n').count() + 1
                )
            })),
        }
    }
}

/// A file of settings, which is parsed once, when a value is first wanted.
pub struct Document<'a> {
    format: Format,
    text: &'a str,
    parsed: OnceCell<Value>,
}

impl<'a> Document<'a> {
    pub fn new(path: &str, text: &'a str) -> Self {
        Self { format: Format::of(path), text, parsed: OnceCell::new() }
    }

    /// Null if it does not parse.
    pub fn whole(&self) -> &Value {
        self.parsed.get_or_init(|| {
            let parsed = self.format.parse(self.text);
            parsed.map_or_else(|| parse_yaml(self.text), Result::ok).unwrap_or_default()
        })
    }

    /// `a.b` is the key `b` of the table `a`, or in YAML the entry `b=…` of the list `a`.
    pub fn texts_of(&self, key: &str) -> Vec<String> {
        match self.format.has_tables() {
            true => texts_at(self.whole(), &Vec::from_iter(key.split('.'))),
            false => entries_at(self.whole(), key),
        }
    }
}

/// The texts that `keys` lead to, through any lists on the way. `*` is every key of a table.
fn texts_at(value: &Value, keys: &[&str]) -> Vec<String> {
    match (value, keys) {
        (Value::String(text), []) => vec![text.clone()],
        (Value::Array(items), _) => items.iter().flat_map(|item| texts_at(item, keys)).collect(),
        (Value::Object(entries), [key, rest @ ..]) => {
            let wanted = entries.iter().filter(|(name, _)| *key == "*" || name == key);
            wanted.flat_map(|(_, inner)| texts_at(inner, rest)).collect()
        }
        _ => Vec::new(),
    }
}

fn entries_at(yaml: &Value, key: &str) -> Vec<String> {
    let (key, start) = key
        .split_once('.')
        .map_or((key, String::new()), |(list, entry)| (list, format!("{entry}=")));
    let items = texts_at(yaml, &[key]);
    let values = items.iter().filter_map(|item| item.strip_prefix(&start));
    values.filter(|value| !value.is_empty()).map(Into::into).collect()
}

pub fn parse_yaml(text: &str) -> Option<Value> {
    // As Python's reader does, which the agents use.
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    serde_saphyr::from_str_with_options(text, options).ok()
}
