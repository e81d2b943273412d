//! A profile: what a run may do.

mod check;
mod compose;
mod parse;
mod unbuilt;

use std::{collections::BTreeMap, net::IpAddr, num::NonZeroU16, num::NonZeroU32};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{check::check_variable, compose::Source, parse::ProfileError};
use crate::{
    amount::{Size, Span},
    condition::Condition,
    host::HostPattern,
    scope::Scope,
};

/// The largest profile, as a file or in its signed form.
pub const MAX_BYTES: usize = 256 << 10;

/// What a run may do. Every key is optional.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub version: u32,
    /// A path such as acme/payments. Freezes and roles apply to a scope and all below it.
    #[schemars(with = "String")]
    pub scope: Scope,
    pub risk: Risk,
    pub oversight: Oversight,
    /// Variables for the workload. They are recorded, so put no secret here.
    pub env: BTreeMap<String, String>,
    /// Variables whose values come from whoever launches the run, and are never stored.
    pub pass_env: Vec<String>,
    /// The name of a home that is kept between runs.
    pub home: Option<String>,
    /// The container image to run in, in place of this host's own programs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    pub filesystem: Filesystem,
    pub egress: Vec<EgressGrant>,
    pub tool_servers: BTreeMap<String, ToolServer>,
    pub tools: Vec<ToolGrant>,
    pub limits: Limits,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            version: 1,
            scope: Scope::local(),
            risk: Risk::High,
            oversight: Oversight::OnTheLoop,
            env: BTreeMap::new(),
            pass_env: Vec::new(),
            home: None,
            image: None,
            filesystem: Filesystem::default(),
            egress: Vec::new(),
            tool_servers: BTreeMap::new(),
            tools: Vec::new(),
            limits: Limits::default(),
        }
    }
}

/// What a freeze does to a run: it ends a high-risk one and pauses a low-risk one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Risk {
    High,
    Low,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Oversight {
    InTheLoop,
    OnTheLoop,
    OverTheLoop,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Read,
    #[default]
    Write,
    Irreversible,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Filesystem {
    pub read: Vec<String>,
    pub write: Option<Vec<String>>,
    pub no_execute: Vec<String>,
}

impl Filesystem {
    /// Unless `write` says otherwise, the working directory. Whoever grants that for reading and
    /// says nothing of writing means it to be read-only.
    /// `is_here` says whether a path, however it is spelt, leads there.
    pub fn writable(&self, is_here: impl Fn(&str) -> bool) -> Vec<String> {
        let read_only = self.read.iter().any(|path| is_here(path));
        self.write.clone().unwrap_or_else(|| if read_only { Vec::new() } else { vec![".".into()] })
    }
}

pub fn is_working_directory(path: &str) -> bool {
    path.trim_end_matches('/') == "."
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EgressGrant {
    /// A name, an address, or *.example.com, which leaves out example.com itself.
    #[schemars(with = "String")]
    pub host: HostPattern,
    #[serde(default = "web_ports")]
    pub ports: Vec<NonZeroU16>,
    /// Connects here, with no lookup.
    #[serde(default)]
    pub address: Option<IpAddr>,
    /// Lets the name resolve to a private or loopback address.
    #[serde(default)]
    pub private: bool,
    #[serde(default)]
    pub effect: Effect,
    #[serde(default)]
    pub approval: bool,
}

fn web_ports() -> Vec<NonZeroU16> {
    [80, 443].into_iter().filter_map(NonZeroU16::new).collect()
}

impl EgressGrant {
    /// The grant that `--allow` makes.
    pub fn new(host: HostPattern, port: Option<u16>) -> Self {
        let ports = port.and_then(NonZeroU16::new).map_or_else(web_ports, |port| vec![port]);
        Self { host, ports, address: None, private: false, effect: Effect::Write, approval: false }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolServer {
    pub command: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub read: Vec<String>,
    #[serde(default)]
    pub egress: Vec<EgressGrant>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolGrant {
    pub server: String,
    /// `*` stands for any run of characters, and `?` for one.
    pub names: Vec<String>,
    /// A CEL condition over `args`.
    #[serde(default)]
    #[schemars(with = "Option<String>")]
    pub when: Option<Condition>,
    #[serde(default)]
    pub effect: Effect,
    #[serde(default)]
    pub approval: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// As "2GiB".
    #[schemars(with = "Option<String>")]
    pub memory: Option<Size>,
    pub processes: Option<NonZeroU32>,
    /// As "30m".
    #[schemars(with = "Option<String>")]
    pub wall_time: Option<Span>,
}

impl Profile {
    /// The JSON Schema of a profile's file, for editors.
    pub fn schema() -> serde_json::Value {
        let mut schema = schemars::schema_for!(Self).to_value();
        schema["properties"][compose::EXTENDS] = serde_json::json!({
            "description": "Profiles that this one adds to, by their paths from this file.",
            "type": ["string", "array"],
            "items": { "type": "string" },
        });
        schema
    }

    /// The egress grants of a tool server, or with an empty name the workload's.
    pub fn egress_of(&self, tool_server: &str) -> &[EgressGrant] {
        match tool_server {
            "" => &self.egress,
            name => self.tool_servers.get(name).map_or(&[], |server| &server.egress),
        }
    }

    /// The form that is signed, stored and sent. It is checked as `from_json` will check it.
    pub fn to_json(&self) -> Result<String, String> {
        self.check().map_err(|problem| problem.to_string())?;
        let json = serde_json::to_string(self).map_err(|error| error.to_string())?;
        if json.len() > MAX_BYTES { Err(too_large()) } else { Ok(json) }
    }

    pub fn from_json(json: &str) -> Result<Self, String> {
        if json.len() > MAX_BYTES {
            return Err(too_large());
        }
        let profile: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        profile.check().map_err(|problem| problem.to_string())?;
        Ok(profile)
    }
}

fn too_large() -> String {
    format!("a profile has at most {} KiB: use wildcards, or split the work", MAX_BYTES >> 10)
}
