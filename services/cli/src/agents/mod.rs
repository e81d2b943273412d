//! Presets: finding them, `redoubt agents`, and what one adds to a run.

mod git;
mod launch;
mod scripts;
pub mod settings;

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use redoubt_chassis::files;
use redoubt_model::{
    preset::Preset,
    profile::{self, Profile, Source},
    scope::Scope,
    text::near,
};
use serde_json::json;

pub use self::git::programs as git_programs;
use crate::print::{self, Printer};

/// For `--agent`.
pub const NONE: &str = "none";
/// How an entry of `extends` starts when it names a preset.
pub const IN_EXTENDS: &str = "agent:";
const BUILT_IN: [(&str, &str); 5] = [
    ("aider", include_str!("../../../../policy/agents/aider.toml")),
    ("claude", include_str!("../../../../policy/agents/claude.toml")),
    ("codex", include_str!("../../../../policy/agents/codex.toml")),
    ("gptme", include_str!("../../../../policy/agents/gptme.toml")),
    ("mini-swe-agent", include_str!("../../../../policy/agents/mini-swe-agent.toml")),
];
const MAX_OWN_PRESETS: usize = 256;

/// A preset, with the launcher's variables as its agent would have them outside.
pub struct Agent {
    pub preset: Preset,
    /// Those that the user keeps in the agent's own settings.
    from_settings: BTreeMap<String, String>,
    from_arguments: BTreeMap<String, String>,
}

/// No run can write here, as none can to the rest of Redoubt's state.
fn own_folder() -> Result<PathBuf> {
    Ok(redoubt_chassis::home::Home::from_env()?.path().join("agents"))
}

/// Whether a preset's text, or its name, has the word `wanted`. Every preset has the empty one.
fn mentions(name: &str, text: &str, wanted: &str) -> bool {
    let is_in_word = |c: char| c.is_alphanumeric() || "-_".contains(c);
    wanted.is_empty()
        || [name, text].iter().any(|it| it.split(|c| !is_in_word(c)).any(|word| word == wanted))
}

/// The user's own come first, and take the place of a built-in one of their name. A file that cannot
/// be read is an error only if it mentions `wanted`, so that a slip stops no other run. A built-in one
/// that does not is left out, since parsing all of them would slow every launch.
fn all(wanted: &str) -> Result<Vec<(Preset, Option<PathBuf>)>> {
    let paths =
        fs::read_dir(own_folder()?).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_preset = |path: &PathBuf| {
        path.extension().is_some_and(|ending| ending == "toml")
            && path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    };
    let mut paths = Vec::from_iter(paths.filter(is_preset));
    ensure!(paths.len() <= MAX_OWN_PRESETS, "you have over {MAX_OWN_PRESETS} presets; remove some");
    paths.sort();
    let mut presets = Vec::new();
    for path in paths {
        let is_meant = || {
            let bytes = files::read_bounded(&path, profile::MAX_BYTES).unwrap_or_default();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            mentions(&name, &String::from_utf8_lossy(&bytes), wanted)
        };
        match read(&path) {
            Ok(preset) => presets.push((preset, Some(path))),
            Err(error) if is_meant() => return Err(error),
            Err(_) => {}
        }
    }
    for (name, text) in BUILT_IN {
        if mentions(name, text, wanted) && presets.iter().all(|(own, _)| own.name != name) {
            presets.push((
                Preset::parse(name, name, text.as_bytes()).map_err(|fault| anyhow!(fault))?,
                None,
            ));
        }
    }
    Ok(presets)
}

fn read(path: &Path) -> Result<Preset> {
    let (file, name) =
        (path.to_string_lossy(), path.file_stem().unwrap_or_default().to_string_lossy());
    ensure!(
        name != NONE && Scope::ALL.child(&name).is_ok(),
        "{file}: a preset is called as its file is; use letters, digits, `-` and `_`, and not `{NONE}`"
    );
    let bytes = files::read_bounded(path, profile::MAX_BYTES)
        .with_context(|| format!("cannot read {file}"))?;
    Preset::parse(&name, &file, &bytes).map_err(|fault| anyhow!(fault))
}

/// The name of the preset for a command, by the last part of its path.
pub fn matching(program: &str) -> Result<Option<String>> {
    let command = program.rsplit('/').next().unwrap_or(program);
    let mut presets = all(command)?.into_iter().map(|(preset, _)| preset);
    Ok(presets
        .find(|preset| preset.commands.iter().any(|own| own == command))
        .map(|preset| preset.name))
}

impl Agent {
    pub fn named(name: &str, command: &[String]) -> Result<Self> {
        let presets = Vec::from_iter(all(name)?.into_iter().map(|(preset, _)| preset));
        let preset =
            presets.iter().find(|preset| preset.name == name).cloned().with_context(|| {
                let names =
                    presets.iter().map(|it| it.name.as_str()).chain(BUILT_IN.map(|it| it.0));
                match near(name, names).first() {
                    Some(near) => format!("there is no preset {name:?}; did you mean {near}?"),
                    None => format!("there is no preset {name:?}; `redoubt agents` lists them"),
                }
            })?;
        let from_settings = preset.settings.iter().flat_map(settings::variables).collect();
        Ok(Self { from_arguments: preset.variables_in(command), preset, from_settings })
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        let places = [
            self.from_arguments.get(name).cloned(),
            env::var(name).ok(),
            self.from_settings.get(name).cloned(),
        ];
        places.into_iter().flatten().find(|value| !value.trim().is_empty())
    }

    /// The value to pass as it is: its own, or that of the key that it is an alias of.
    pub fn passed(&self, name: &str) -> Option<String> {
        let mut keys =
            self.preset.providers.iter().filter_map(|provider| provider.aliases.get(name));
        self.variable(name).or_else(|| self.variable(keys.next()?))
    }

    pub fn add_to(&self, profile: &mut Profile) -> Result<()> {
        self.preset.add_to(profile, &|name| self.variable(name)).map_err(|fault| anyhow!(fault))?;
        let is_there =
            |path: &&String| profile.image.is_none() && crate::policy::expand(path).exists();
        let read = Vec::from_iter(self.preset.read.iter().filter(is_there).cloned());
        profile.filesystem.read.extend(read);
        Ok(())
    }

    /// As a file for a profile to extend. It has only the preset's keys, so that it resets no other.
    pub fn as_source(&self) -> Result<Source> {
        let mut profile = Profile::default();
        self.add_to(&mut profile)?;
        let (mut table, defaults) =
            (toml::Table::try_from(profile)?, toml::Table::try_from(Profile::default())?);
        table.retain(|key, value| defaults.get(key) != Some(value));
        Ok(Source {
            name: format!("{IN_EXTENDS}{}", self.preset.name),
            bytes: table.to_string().into(),
        })
    }
}

pub fn list(out: Printer) -> Result<()> {
    let row = |(preset, file): (Preset, Option<PathBuf>)| {
        let mut hosts =
            Vec::from_iter(preset.providers.iter().map(|provider| provider.url.authority()));
        hosts.dedup();
        json!({
            "name": preset.name,
            "commands": preset.commands,
            "hosts": hosts,
            "keys": preset.keys(),
            "base_url_variables": Vec::from_iter(preset.providers.iter().flat_map(|provider| &provider.url_env)),
            "tested_with": Some(&preset.tested_with).filter(|version| !version.is_empty()),
            "file": file,
        })
    };
    out.list(
        &["name", "commands", "tested_with", "hosts", "keys"],
        &Vec::from_iter(all("")?.into_iter().map(row)),
    )?;
    if !out.json {
        print::note(&format!("to add your own, write {}/NAME.toml", own_folder()?.display()));
    }
    Ok(())
}
