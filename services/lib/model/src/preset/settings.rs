//! One of the user's files of settings, and the copy of it that a sandbox gets.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    Variables, fill_in,
    format::{Document, Format, parse_yaml},
};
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
    /// Keys whose values name further files of the user's to copy.
    pub files_in: Vec<String>,
    /// Keys whose values are commands, so that the scripts which those run are copied.
    pub commands_in: Vec<String>,
    /// What stands before a word of the text that names a further file to copy.
    pub imports: Option<String>,
    /// Variables that the user can give in this file instead, each with the keys that may hold it.
    pub variables: BTreeMap<String, Vec<String>>,
    /// The table in which the agent keeps variables, or "" if the file is nothing else.
    pub variables_in: Option<String>,
}

/// What a sandbox gets of one file.
#[derive(Default)]
pub struct Cleaned {
    /// Empty if nothing is left to copy.
    pub text: String,
    /// The settings, or the first line, that had a credential and so may not work as the user wrote them.
    pub changed: BTreeSet<String>,
}

impl Cleaned {
    fn by_lines(original: &str, text: String) -> Self {
        let same = original.lines().zip(text.lines()).take_while(|(before, after)| before == after);
        let first = (text != original).then(|| format!("line {}", same.count() + 1));
        Self { changed: first.into_iter().collect(), text }
    }
}

impl From<String> for Cleaned {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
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
        Format::of(path).has_tables()
    }

    /// What the user's file gives to the agent in place of its environment.
    pub fn variables_from(&self, text: &str) -> BTreeMap<String, String> {
        let (mut found, document) = (BTreeMap::new(), Document::new(&self.path, text));
        match &self.variables_in {
            None => {}
            Some(_) if !Self::has_tables(&self.path) => found.extend(
                dotenvy::from_read_iter(text.trim_start_matches('\u{feff}').as_bytes()).flatten(),
            ),
            Some(table) => {
                let entries = document.whole()[table].as_object().into_iter().flatten();
                found.extend(
                    entries
                        .filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))),
                );
            }
        }
        let value = |keys: &[String]| keys.iter().find_map(|key| document.texts_of(key).pop());
        found.extend(
            self.variables.iter().filter_map(|(name, keys)| Some((name.clone(), value(keys)?))),
        );
        found
    }

    /// What may be the paths of further files.
    pub fn files_named_in(&self, text: &str) -> Vec<String> {
        let imported = self.imports.iter().flat_map(|mark| {
            text.split_whitespace().filter_map(move |word| word.strip_prefix(mark.as_str()))
        });
        self.values_of(&self.files_in, text).into_iter().chain(imported.map(Into::into)).collect()
    }

    pub fn commands_named_in(&self, text: &str) -> Vec<String> {
        self.values_of(&self.commands_in, text)
    }

    fn values_of(&self, keys: &[String], text: &str) -> Vec<String> {
        let document = Document::new(&self.path, text);
        keys.iter().flat_map(|key| document.texts_of(key)).collect()
    }

    /// `path` is this setting's own, or that of a file in its folder. `inside` are the run's variables.
    pub fn copy(&self, path: &str, text: &str, inside: Variables<'_>) -> Result<Cleaned, String> {
        let format = Format::of(path);
        let Some(parsed) = format.parse(text) else {
            let interpreter = text.lines().next().filter(|first| first.starts_with("#!"));
            let is_shell =
                interpreter.map(|line| line.split(' ').any(|it| it.trim_end().ends_with("sh")));
            return Ok(match (format, is_shell) {
                (Format::Yaml, _) => copy_yaml(text),
                // In another language, a line that merely names a password is often code that must stay.
                (Format::Prose, _) | (_, Some(false)) => {
                    Cleaned::by_lines(text, credentials::remove_from_prose(text))
                }
                (Format::Shell, _) | (_, Some(true)) => {
                    Cleaned::by_lines(text, credentials::remove_from_script(text))
                }
                _ => credentials::remove_from_lines(text).into(),
            });
        };
        let mut value = parsed?;
        if let Some(keys) = value.as_object_mut() {
            keys.retain(|key, _| {
                self.only.as_ref().is_none_or(|only| only.contains(key)) && !self.omit.contains(key)
            });
        }
        let changed = credentials::remove_from_value(&mut value);
        if let Some(keys) = value.as_object_mut() {
            // Some agents let these override their environment, in which the run has its own.
            if let Some(Value::Object(own)) =
                self.variables_in.as_ref().and_then(|table| keys.get_mut(table))
            {
                own.retain(|name, _| inside(name).is_none() && check_variable(name).is_ok());
            }
            lay(keys, &self.set, inside, true);
            lay(keys, &self.defaults, inside, false);
        }
        let text = match format {
            _ if value == Value::Object(Map::new()) => String::new(),
            Format::Toml => {
                toml::to_string(&crate::json::Plain(&value)).map_err(|error| error.to_string())?
            }
            _ => format!("{value:#}\n"),
        };
        Ok(Cleaned { text, changed })
    }
}

/// Written anew only if it holds a credential, since that loses its comments.
fn copy_yaml(text: &str) -> Cleaned {
    let by_lines = credentials::remove_from_lines(text);
    let rewritten = parse_yaml(text).and_then(|original| {
        let mut value = original.clone();
        let changed = credentials::remove_from_value(&mut value);
        let is_whole = value == original && by_lines == text;
        let text = match value {
            _ if is_whole => text.into(),
            // It had only comments.
            Value::Null => String::new(),
            _ => serde_saphyr::to_string(&crate::json::Plain(&value)).ok()?,
        };
        Some(Cleaned { text, changed })
    });
    rewritten.unwrap_or(by_lines.into())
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
