//! A profile: what a run may do.

mod check;
mod check_hosts;
mod compose;
mod grants;
mod labels;
mod limits;
mod parse;
mod pasted;
mod tools;

use std::{borrow::Cow, collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    check::check_variable,
    check_hosts::FORWARD_PORTS,
    compose::Source,
    grants::EgressGrant,
    labels::{Class, Jurisdiction, Label},
    limits::Limits,
    parse::{ProfileError, decode, read_large_toml, read_toml},
    tools::{ClientRequest, ToolGrant, ToolServer, Verify},
};
use crate::{amount::Span, meter::Price, scope::Scope};

/// The largest profile, as a file or in its signed form.
pub const MAX_BYTES: usize = 256 << 10;
/// The server that the gateway's own tools appear under.
pub const BUILT_IN: &str = "redoubt";

/// Keys that say nothing are left out of the signed form.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What a run may do. Every key is optional.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    /// The format's, which is 1.
    pub version: u32,
    /// A path such as acme/payments. Freezes and roles apply to a scope and all below it.
    #[schemars(with = "String")]
    pub scope: Scope,
    /// A freeze ends a "high" run, which is the default, and pauses a "low" one.
    pub risk: Risk,
    /// Which effects wait for a person. By default "on-the-loop".
    pub oversight: Oversight,
    /// Variables for the workload. They are recorded, so put no secret here.
    pub env: BTreeMap<String, String>,
    /// Variables whose values come from whoever launches the run, and are never stored.
    pub pass_env: Vec<String>,
    /// The name of a home that is kept between runs.
    pub home: Option<String>,
    /// The preset whose settings are copied in. Without `home`, a home is kept for each workspace.
    /// `extends = ["agent:NAME"]` sets this, and adds the preset's grants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// The container image to run in, in place of this host's own programs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Where the run's data may go without an approval, as ["EU"].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub jurisdictions: Vec<Jurisdiction>,
    /// Whether the agent is offered Redoubt's own tools. By default it is if a call may be held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builtin_tools: Option<bool>,
    /// The run is held while no monitor is live.
    #[serde(skip_serializing_if = "is_default")]
    pub require_monitor: bool,
    /// The NVIDIA GPUs that the run may use, by their numbers, as [0].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<u32>,
    /// For a release that answers HTTP requests: where the router finds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ingress: Option<Ingress>,
    /// How a call waits for a person.
    #[serde(skip_serializing_if = "is_default")]
    pub approvals: Approvals,
    /// The host's files that it may use.
    pub filesystem: Filesystem,
    /// The hosts that it may reach.
    pub egress: Vec<EgressGrant>,
    /// Where its tools come from.
    pub tool_servers: BTreeMap<String, ToolServer>,
    /// The tools that it may call.
    pub tools: Vec<ToolGrant>,
    /// The most that it may use.
    pub limits: Limits,
    /// By a model's exact name, in place of the built-in list.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub prices: BTreeMap<String, Price>,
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
            agent: None,
            image: None,
            jurisdictions: Vec::new(),
            builtin_tools: None,
            require_monitor: false,
            gpus: Vec::new(),
            ingress: None,
            prices: BTreeMap::new(),
            approvals: Approvals::default(),
            filesystem: Filesystem::default(),
            egress: Vec::new(),
            tool_servers: BTreeMap::new(),
            tools: Vec::new(),
            limits: Limits::default(),
        }
    }
}

/// The one way in to a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ingress {
    /// The port that the agent listens on, at 127.0.0.1 in its sandbox.
    pub port: std::num::NonZeroU16,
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
    /// Paths that it may read.
    pub read: Vec<String>,
    /// Paths that it may change. By default the working directory.
    pub write: Option<Vec<String>>,
    /// Granted places from which no program may start.
    pub no_execute: Vec<String>,
    /// Globs of more paths whose changes are held back until a person applies them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub protect: Vec<String>,
    /// Globs of more files whose content the run cannot read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hide: Vec<String>,
    /// The run works on a copy of the working directory, and a person applies its changes.
    #[serde(skip_serializing_if = "is_default")]
    pub review: bool,
    /// It may read the command's installation and the toolchains on the launcher's PATH, without their credentials.
    #[serde(skip_serializing_if = "is_default")]
    pub user_tools: bool,
    /// The grant of the working directory covers the git repository around it.
    #[serde(skip_serializing_if = "is_default")]
    pub repository: bool,
    /// What the granted paths hold, by their spelling in `read` or `write`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, Label>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approvals {
    /// How long a call waits for a decision before it is answered "pending". Some agents give up after five seconds.
    #[schemars(with = "String")]
    pub hold: Span,
    /// How long there is to decide, and to use what was approved.
    #[schemars(with = "String")]
    pub expires: Span,
    /// Whoever launched the run may not approve for it.
    pub other_approver: bool,
}

impl Default for Approvals {
    fn default() -> Self {
        Self {
            hold: Span(Duration::from_secs(3)),
            expires: Span(Duration::from_secs(900)),
            other_approver: false,
        }
    }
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
    pub fn egress_of(&self, tool_server: &str) -> Cow<'_, [EgressGrant]> {
        match tool_server {
            "" => Cow::Borrowed(&self.egress),
            name => self.tool_servers.get(name).map(ToolServer::all_egress).unwrap_or_default(),
        }
    }

    /// Every egress grant, whoever's it is.
    pub fn all_egress(&self) -> Vec<EgressGrant> {
        let theirs = self.tool_servers.values().flat_map(|it| it.all_egress().into_owned());
        self.egress.iter().cloned().chain(theirs).collect()
    }

    /// Whether a program in one of its sandboxes may be shown a certificate of Redoubt's. A budget
    /// can be set at any time, and has every grant inspected that does not refuse a meter. But a
    /// profile that names its own authorities does not lose them to a budget that may never come.
    pub fn inspects(&self) -> bool {
        let mut envs = self.tool_servers.values().map(|it| &it.env).chain([&self.env]);
        let expects_budget = self.limits.spend.is_some()
            || self.limits.tokens.is_some()
            || !envs.any(|it| it.contains_key("SSL_CERT_FILE"));
        let theirs = self.tool_servers.values().flat_map(|server| &server.egress);
        let mut all = self.egress.iter().chain(theirs);
        all.any(|it| it.inspects() || expects_budget && it.may_be_metered())
    }

    /// The names of the secrets whose placeholders are in `texts`.
    pub fn placeholders_in<'a>(
        &self,
        texts: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Option<String> {
        let theirs = self.tool_servers.values().flat_map(|server| &server.egress);
        let shown = |grant: &&EgressGrant| {
            grant.placeholder().is_some_and(|own| {
                texts.clone().any(|it| String::from_utf8_lossy(it).contains(&own))
            })
        };
        let names = std::collections::BTreeSet::from_iter(
            self.egress.iter().chain(theirs).filter(shown).filter_map(|it| it.secret.as_deref()),
        );
        (!names.is_empty()).then(|| Vec::from_iter(names).join(", "))
    }

    /// A profile's own server of that name comes first.
    pub fn has_builtin_tools(&self) -> bool {
        let holds = |approval: bool, effect| approval || effect == Effect::Irreversible;
        let may_hold = || {
            self.oversight == Oversight::InTheLoop
                || self.class() > Class::Public
                || self.allowed_jurisdictions().is_some()
                || self.tools.iter().any(|it| holds(it.approval, it.effect))
                || self.egress.iter().any(|it| holds(it.approval, it.effect.unwrap_or_default()))
        };
        !self.tool_servers.contains_key(BUILT_IN) && self.builtin_tools.unwrap_or_else(may_hold)
    }

    /// The same, saying `write` on each egress grant for which no other effect could be the default.
    pub fn spelt_out(&self) -> Self {
        let mut profile = self.clone();
        let theirs = profile.tool_servers.values_mut().map(|server| &mut server.egress);
        for grants in theirs.chain([&mut profile.egress]) {
            let inspecting = Vec::from_iter(grants.iter().filter(|it| it.inspects()).cloned());
            for grant in grants
                .iter_mut()
                .filter(|it| !inspecting.iter().any(|other| other.shares_a_port_with(it)))
            {
                grant.effect.get_or_insert_default();
            }
        }
        profile
    }

    /// The form that is signed, stored and sent. It is checked as `from_json` will check it.
    pub fn to_json(&self) -> Result<String, String> {
        self.check().map_err(|problem| problem.to_string())?;
        let json = serde_json::to_string(&self.spelt_out()).map_err(|error| error.to_string())?;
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
