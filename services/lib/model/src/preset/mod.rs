//! A preset: what one agent needs in order to run with no flags. `docs/presets.md` gives the format.

mod format;
mod provider;
mod settings;

use std::collections::BTreeMap;

use serde::Deserialize;

pub use self::{
    provider::Provider,
    settings::{Cleaned, Setting},
};
use crate::{
    host::HostPattern,
    meter::Meter,
    profile::{self, EgressGrant, Profile},
    secret,
    url::Url,
};

/// The launcher's variable of a name, if it is set and not empty.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preset {
    /// That of its file.
    #[serde(skip)]
    pub name: String,
    pub commands: Vec<String>,
    pub tested_with: String,
    /// The command that installs the agent.
    pub install: String,
    /// What the user should know of how it differs from a run outside.
    pub note: String,
    /// Put before the user's own.
    pub arguments: Vec<String>,
    /// Variables that the user can give as an option instead, each with that option's name.
    pub variables_from_arguments: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    /// Each is passed only if it is set.
    pub pass_env: Vec<String>,
    /// Each is granted only if it is there.
    pub read: Vec<String>,
    pub providers: Vec<Provider>,
    pub login: Option<Login>,
    pub settings: Vec<Setting>,
}

/// How the agent does without a key.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// Where the agent keeps it, from the home.
    pub file: String,
    #[serde(default)]
    pub hosts: Vec<HostPattern>,
    /// Those that serve a subscription, which does not bill by the token.
    #[serde(default)]
    pub unmetered_hosts: Vec<HostPattern>,
    /// What the user does to log in.
    pub how: String,
}

impl Login {
    fn grants(&self) -> impl Iterator<Item = EgressGrant> {
        let grant = |host: &HostPattern, meter| EgressGrant {
            meter,
            ..EgressGrant::new(host.clone(), Some(443))
        };
        let unmetered = self.unmetered_hosts.iter().map(move |host| grant(host, Some(Meter::Off)));
        self.hosts.iter().map(move |host| grant(host, None)).chain(unmetered)
    }
}

impl Preset {
    pub fn parse(name: &str, file: &str, bytes: &[u8]) -> Result<Self, String> {
        let preset: Self = profile::read_toml(file, bytes).map_err(|error| error.to_string())?;
        let preset = Self { name: name.into(), ..preset };
        preset.check().map_err(|fault| format!("{file}: {fault}"))?;
        Ok(preset)
    }

    fn check(&self) -> Result<(), String> {
        if self.commands.is_empty() || self.commands.iter().any(|command| command.contains('/')) {
            return Err(
                r#"name the agent's program without its folder, as in commands = ["my-agent"]"#
                    .into(),
            );
        }
        if let Some((name, _)) =
            self.env.iter().find(|(name, value)| secret::looks_like_a_key(name, value))
        {
            return Err(format!(
                "env.{name} looks like a key; export it, and list it in a provider's `keys`"
            ));
        }
        if let Some(name) = self.pass_env.iter().find(|name| self.keys().contains(&name.as_str())) {
            return Err(format!(
                "{name} is a key, and pass_env would hand it to the agent; remove it there"
            ));
        }
        self.providers.iter().try_for_each(Provider::check)?;
        self.settings.iter().try_for_each(Setting::check)
    }

    pub fn keys(&self) -> Vec<&str> {
        self.providers.iter().flat_map(|provider| &provider.keys).map(String::as_str).collect()
    }

    /// Whether the profile gives the agent one of its keys, as a placeholder or as it is.
    pub fn has_key_in(&self, profile: &Profile) -> bool {
        self.keys().into_iter().any(|key| profile.sets_variable(key))
    }

    /// The last of each counts, whether it is written `NAME=VALUE` or `NAME VALUE`.
    pub fn variables_in(&self, command: &[String]) -> BTreeMap<String, String> {
        let given = |option: &String| {
            let mut words = command.iter().enumerate().rev();
            words.find_map(|(place, word)| match word.strip_prefix(option)? {
                "" => command.get(place + 1).map(String::as_str),
                rest => rest.strip_prefix('='),
            })
        };
        let variable = |(name, option): (&String, _)| {
            Some((name.clone(), given(option)?.trim_matches(['"', '\'']).into()))
        };
        self.variables_from_arguments.iter().filter_map(variable).collect()
    }

    /// Those that the launcher has put in place of the makers'.
    pub fn base_urls(&self, variables: Variables<'_>) -> Result<Vec<(String, Url)>, String> {
        self.providers
            .iter()
            .filter_map(|provider| provider.base_url(variables).transpose())
            .collect()
    }

    /// What the profile says already stands: a variable that it sets is left alone, a key among them.
    pub fn add_to(&self, profile: &mut Profile, variables: Variables<'_>) -> Result<(), String> {
        profile.agent = Some(self.name.clone());
        profile.filesystem.user_tools = true;
        profile.filesystem.repository = true;
        for name in &self.pass_env {
            if variables(name).is_some() && !profile.sets_variable(name) {
                profile.pass_env.push(name.clone());
            }
        }
        for provider in &self.providers {
            // With a login, the agent reaches its first provider with no key of the launcher's.
            let is_for_login = self.login.is_some() && std::ptr::eq(provider, &self.providers[0]);
            provider.add_to(profile, variables, is_for_login)?;
        }
        if !self.has_key_in(profile) && self.base_urls(variables)?.is_empty() {
            profile.egress.extend(self.login.iter().flat_map(Login::grants));
        }
        for (name, value) in &self.env {
            if !profile.sets_variable(name) {
                profile.env.insert(name.clone(), value.clone());
            }
        }
        Ok(())
    }
}

impl Profile {
    /// Whether the workload gets this variable by any of the profile's keys.
    pub fn sets_variable(&self, name: &str) -> bool {
        self.pass_env.iter().any(|own| own == name) || self.known_variable(name).is_some()
    }

    /// What the workload will find in it, where the profile itself says.
    pub fn known_variable(&self, name: &str) -> Option<String> {
        let holds = |grant: &&EgressGrant| grant.secret_env.as_deref() == Some(name);
        self.env.get(name).cloned().or_else(|| self.egress.iter().find(holds)?.placeholder())
    }
}

/// `text` with each `${NAME}` filled in, or `None` if one of them is not known. As in a shell,
/// `${NAME: -20}` is the last 20 characters.
pub fn fill_in(text: &str, variables: Variables<'_>) -> Option<String> {
    let mut pieces = text.split("${");
    let mut filled = pieces.next()?.to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}')?;
        let (name, length) = name.split_once(": -").unwrap_or((name, ""));
        let value = variables(name)?;
        filled +=
            value.get(length.parse().map_or(0, |length| value.len().saturating_sub(length))..)?;
        filled += rest;
    }
    Some(filled)
}
