//! One of the user's files of settings, and the copy of it that a sandbox gets.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

use super::{Variables, fill_in};
use crate::{credentials, profile::check_variable};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Setting {
    /// A file or a folder, from the home; or a file beneath `/etc`.
    pub path: String,
    /// A variable that names another place for the first part of `path`.
    pub moved_by: Option<String>,
    /// Of JSON or TOML, the only keys to copy. With none of them, the user's file is not read.
    pub only: Option<Vec<String>>,
    /// Of JSON or TOML, keys to leave out.
    pub omit: Vec<String>,
    /// Laid over JSON or TOML. An entry whose `${NAME}` the run does not have is left out.
    pub set: Map<String, Value>,
    /// The same, for what the user's file does not say.
    pub defaults: Map<String, Value>,
    /// What the agent has written to it in a kept home is replaced at each run.
    pub always: bool,
    /// A key whose values name further files of the user's to copy.
    pub files_in: Option<String>,
    /// What stands before a word of the text that names a further file to copy.
    pub imports: Option<String>,
    /// Variables that the user can give in this file instead, each with the keys that may hold it.
    pub variables: BTreeMap<String, Vec<String>>,
    /// The table in which the agent keeps variables, or "" if the file is nothing else.
    pub variables_in: Option<String>,
}

enum Format {
    Json,
    Toml,
    /// YAML, INI, `.env` and shell scripts.
    Lines,
    Prose,
}

impl Format {
    fn of(path: &str) -> Self {
        match Path::new(path).extension().and_then(|ending| ending.to_str()) {
            Some("json") => Self::Json,
            Some("toml") => Self::Toml,
            None | Some("yml" | "yaml" | "conf" | "ini" | "env" | "sh" | "bash") => Self::Lines,
            Some(_) => Self::Prose,
        }
    }

    /// `None` for a format that has no tables. The error does not quote the text, which may hold a key.
    fn parse(&self, text: &str) -> Option<Result<Value, String>> {
        let text = text.trim_start_matches('\u{feff}');
        match self {
            Self::Lines | Self::Prose => None,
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

impl Setting {
    pub fn at(path: &str) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let path = &self.path;
        if path
            .strip_prefix("/etc/")
            .unwrap_or(path)
            .split('/')
            .any(|part| ["", ".", "..", "~"].contains(&part))
        {
            return Err(format!(
                r#"settings: {path:?} is not a path from the home, as in ".my-agent/settings.json""#
            ));
        }
        let edits = self.only.as_ref().is_some_and(|only| !only.is_empty())
            || !self.omit.is_empty()
            || self.is_made_anyway();
        if edits && !Self::has_tables(path) {
            return Err(format!(
                "settings: only, omit, set and defaults need JSON or TOML, and {path} is neither"
            ));
        }
        Ok(())
    }

    /// Whether the sandbox gets the file even if the user has none.
    fn is_made_anyway(&self) -> bool {
        !self.set.is_empty() || !self.defaults.is_empty()
    }

    /// Agents write to such files themselves.
    pub fn has_tables(path: &str) -> bool {
        matches!(Format::of(path), Format::Json | Format::Toml)
    }

    /// What the user's file gives to the agent in place of its environment.
    pub fn variables_from(&self, text: &str) -> BTreeMap<String, String> {
        let mut found = BTreeMap::new();
        match (&self.variables_in, Format::of(&self.path).parse(text)) {
            (None, _) | (_, Some(Err(_))) => {}
            (Some(_), None) => found.extend(
                dotenvy::from_read_iter(text.trim_start_matches('\u{feff}').as_bytes()).flatten(),
            ),
            (Some(table), Some(Ok(whole))) => {
                let entries = whole[table].as_object().into_iter().flatten();
                found.extend(
                    entries
                        .filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))),
                );
            }
        }
        let value = |keys: &[String]| keys.iter().find_map(|key| self.values_of(key, text).pop());
        found.extend(
            self.variables.iter().filter_map(|(name, keys)| Some((name.clone(), value(keys)?))),
        );
        found
    }

    /// What may be the paths of further files. A value can be one path, or a command that has some.
    pub fn files_named_in(&self, text: &str) -> Vec<String> {
        let values = Vec::from_iter(self.files_in.iter().flat_map(|key| self.values_of(key, text)));
        let arguments = values
            .iter()
            .flat_map(|value| value.split(' '))
            .map(|word| word.trim_matches(['"', '\'']));
        let imported = self.imports.iter().flat_map(|mark| {
            text.split_whitespace().filter_map(move |word| word.strip_prefix(mark.as_str()))
        });
        values.iter().map(String::as_str).chain(arguments).chain(imported).map(Into::into).collect()
    }

    /// The text, or the list of texts, of a key. `a.b` is the key `b` of the table `a`, or in YAML the
    /// entry `b=…` of the list `a`.
    fn values_of(&self, key: &str, text: &str) -> Vec<String> {
        let texts = |value: &Value| {
            let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            Vec::from_iter(all.iter().filter_map(|item| Some(item.as_str()?.to_owned())))
        };
        if let Some(parsed) = Format::of(&self.path).parse(text) {
            return texts(
                key.split('.').fold(&parsed.unwrap_or_default(), |table, part| &table[part]),
            );
        }
        // As Python's reader does, which the agents use.
        let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
        let whole: Value = serde_saphyr::from_str_with_options(text, options).unwrap_or_default();
        let (key, start) = key
            .split_once('.')
            .map_or((key, String::new()), |(list, entry)| (list, format!("{entry}=")));
        let items = texts(&whole[key]);
        let values = items.iter().filter_map(|item| item.strip_prefix(&start));
        values.filter(|value| !value.is_empty()).map(Into::into).collect()
    }

    /// `path` is this setting's own, or that of a file in its folder. `inside` are the run's variables.
    /// It is empty if nothing is left to copy.
    pub fn copy(&self, path: &str, text: &str, inside: Variables<'_>) -> Result<String, String> {
        let format = Format::of(path);
        let Some(parsed) = format.parse(text) else {
            // In another language, a line that merely names a password is often code that must stay.
            let is_code = text
                .lines()
                .next()
                .is_some_and(|first| first.starts_with("#!") && !first.trim_end().ends_with("sh"));
            let is_lines = matches!(format, Format::Lines) && !is_code;
            return Ok(if is_lines {
                credentials::remove_from_lines(text)
            } else {
                credentials::remove_from_prose(text)
            });
        };
        let mut value = parsed?;
        credentials::remove_from_value(&mut value);
        if let Some(keys) = value.as_object_mut() {
            keys.retain(|key, _| {
                self.only.as_ref().is_none_or(|only| only.contains(key)) && !self.omit.contains(key)
            });
            // Some agents let these override their environment, in which the run has its own.
            if let Some(Value::Object(own)) =
                self.variables_in.as_ref().and_then(|table| keys.get_mut(table))
            {
                own.retain(|name, _| inside(name).is_none() && check_variable(name).is_ok());
            }
            lay(keys, &self.set, inside, true);
            lay(keys, &self.defaults, inside, false);
        }
        match format {
            _ if value == Value::Object(Map::new()) => Ok(String::new()),
            Format::Toml => toml::to_string(&value).map_err(|error| error.to_string()),
            _ => Ok(format!("{value:#}\n")),
        }
    }
}

fn lay(
    base: &mut Map<String, Value>,
    over: &Map<String, Value>,
    variables: Variables<'_>,
    replaces: bool,
) {
    for (key, value) in over {
        let Some(key) = fill_in(key, variables) else { continue };
        match (base.get_mut(&key), value) {
            (Some(Value::Object(base)), Value::Object(over)) => {
                lay(base, over, variables, replaces)
            }
            (Some(_), _) if !replaces => {}
            _ => base.extend(filled(value, variables).map(|value| (key, value))),
        }
    }
}

fn filled(value: &Value, variables: Variables<'_>) -> Option<Value> {
    Some(match value {
        Value::String(text) => fill_in(text, variables)?.into(),
        Value::Array(items) => items.iter().filter_map(|item| filled(item, variables)).collect(),
        Value::Object(entries) => {
            let mut table = Map::new();
            lay(&mut table, entries, variables, true);
            table.into()
        }
        other => other.clone(),
    })
}
