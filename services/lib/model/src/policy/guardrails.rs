//! A scope's guardrails, which only take away from what its profiles grant.

use std::{num::NonZeroU16, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wildmatch::WildMatch;

use super::{Advice, Denial, egress::Seen, rule};
use crate::{
    condition::Condition,
    host::{Host, HostPattern},
    path::{PathPattern, Readings},
    profile::{Effect, Profile},
    tool_name,
    url::Method,
};

/// A crossing, as guardrails see it. A call to a remote tool server has both a tool and a place.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    pub effect: Effect,
    pub place: Option<(Host, u16)>,
    pub request: Option<Seen>,
    /// The server, and the name of its tool or prompt or the URI of its resource.
    pub tool: Option<(String, String)>,
    pub args: Option<Arc<Value>>,
}

impl Subject {
    pub fn of_tool(profile: &Profile, server: &str, name: &str, args: &Arc<Value>) -> Self {
        let url = profile.tool_servers.get(server).and_then(|it| it.url.as_ref());
        Self {
            tool: Some((server.into(), name.into())),
            place: url.map(|it| (it.host.clone(), it.port)),
            args: Some(args.clone()),
            ..Self::default()
        }
    }
}

/// It matches a crossing of which all its keys are true.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<HostPattern>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ports: Option<Vec<NonZeroU16>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub methods: Option<Vec<Method>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<PathPattern>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub names: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when: Option<Condition>,
    /// This effect or a stronger one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
}

impl Rule {
    fn is_about_hosts(&self) -> bool {
        self.host.is_some()
            || self.ports.is_some()
            || self.methods.is_some()
            || self.paths.is_some()
    }

    fn is_about_tools(&self) -> bool {
        self.server.is_some() || self.names.is_some() || self.when.is_some()
    }

    /// What cannot be seen or evaluated matches: a tunnel may hold any request.
    pub fn matches(&self, subject: &Subject) -> bool {
        let place = |(host, port): &(Host, u16)| {
            self.host.iter().all(|it| it.matches(host))
                && self.ports.iter().all(|all| all.iter().any(|it| it.get() == *port))
                && subject
                    .request
                    .iter()
                    .all(|it| it.touches(self.methods.as_deref(), self.paths.as_deref()))
        };
        let tool = |(server, name): &(String, String)| {
            // By its own name, or by the stand-in that the agent sees.
            let exposed = tool_name::exposed(server, name);
            let is_named = |it: &str| {
                [name, &exposed].iter().any(|own| WildMatch::new(it).matches(own))
                    || Readings::of(name).may_be(it)
                    || tool_name::split(&exposed).is_some_and(|(_, shown)| shown == it)
            };
            let holds = |when: &Condition| {
                subject.args.as_ref().is_some_and(|args| when.holds(args) != Ok(false))
            };
            self.server.iter().all(|it| WildMatch::new(it).matches(server))
                && self.names.iter().all(|all| all.iter().any(|it| is_named(it)))
                && self.when.iter().all(holds)
        };
        self.effect.is_none_or(|least| subject.effect >= least)
            && (!self.is_about_hosts() || subject.place.as_ref().is_some_and(place))
            && (!self.is_about_tools() || subject.tool.as_ref().is_some_and(tool))
    }

    fn check(&self) -> Result<(), &'static str> {
        let lengths = [
            self.ports.as_ref().map(Vec::len),
            self.methods.as_ref().map(Vec::len),
            self.paths.as_ref().map(Vec::len),
            self.names.as_ref().map(Vec::len),
        ];
        let is_exposed = |name: &String| {
            self.server.as_ref().is_some_and(|server| name.starts_with(&format!("{server}__")))
        };
        match (self.is_about_hosts(), self.is_about_tools()) {
            (true, true) => Err("it names both hosts and tools; make two rules of it"),
            (false, false) if self.effect.is_none() => {
                Err("it names nothing; give it a host, a server or an effect")
            }
            _ if lengths.contains(&Some(0)) => {
                Err("an empty list matches nothing; leave it out to match all")
            }
            _ if self.names.iter().flatten().any(is_exposed) => {
                Err("`names` takes the server's own names, without SERVER__")
            }
            _ => Ok(()),
        }
    }
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        toml::Value::try_from(self).map_err(|_| std::fmt::Error)?.fmt(f)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guardrails {
    pub forbid: Vec<Rule>,
    pub require_approval: Vec<Rule>,
}

impl Guardrails {
    pub fn from_json(json: &Value) -> Result<Self, String> {
        let rules = Self::deserialize(json).map_err(|error| error.to_string())?;
        for (table, all) in
            [("forbid", &rules.forbid), ("require_approval", &rules.require_approval)]
        {
            for (position, rule) in all.iter().enumerate() {
                rule.check().map_err(|fault| format!("{table}[{position}]: {fault}"))?;
            }
        }
        if rules.forbid.is_empty() && rules.require_approval.is_empty() {
            return Err("there is no [[forbid]] or [[require_approval]] rule; add one".into());
        }
        Ok(rules)
    }

    /// For rules that are in force. Those that this version cannot read forbid everything.
    pub fn in_force(json: &Value) -> Self {
        let all = || Self { forbid: vec![Rule::default()], require_approval: Vec::new() };
        Self::from_json(json).unwrap_or_else(|_| all())
    }

    pub fn has_conditions(&self) -> bool {
        self.forbid.iter().chain(&self.require_approval).any(|rule| rule.when.is_some())
    }

    /// Each reason why a person must approve first. `id` is that of the order which set them.
    pub fn judge(&self, id: &str, subject: &Subject) -> Result<Vec<String>, Denial> {
        if let Some(found) = self.forbid.iter().find(|it| it.matches(subject)) {
            let is_blind =
                subject.request.is_none() && (found.methods.is_some() || found.paths.is_some());
            let why = if is_blind {
                ", which cannot be ruled out in traffic that is not inspected"
            } else {
                ""
            };
            let reason = format!("the guardrail {id} forbids {found}{why}");
            return Err(Denial::new(rule::GUARDRAIL, Advice::GiveUp, reason));
        }
        let holding = self.require_approval.iter().filter(|it| it.matches(subject));
        Ok(holding.map(|it| format!("the guardrail {id} requires approval for {it}")).collect())
    }
}
