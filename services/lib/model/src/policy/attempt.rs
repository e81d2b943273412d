//! A crossing as its record tells it, so that it can be judged again by another profile.

use std::{collections::BTreeSet, net::IpAddr};

use serde_json::Value;

use super::{Advice, Denial, egress, rule, tools};
use crate::{
    host::{Host, parse_with_port},
    profile::Profile,
    record::{Record, kind},
    tool_name,
};

pub enum Attempt {
    Egress {
        /// Empty for the workload itself.
        tool_server: String,
        host: Host,
        port: u16,
        /// What the name led to, if it was looked up or the profile said.
        addresses: Vec<IpAddr>,
        /// It was refused for where the name led, which the record gives only in words.
        led_inside: bool,
    },
    Tool {
        server: String,
        tool: String,
        /// `None` if the record does not hold them whole.
        args: Option<Value>,
    },
}

impl Attempt {
    /// `None` for any other record, and for a request that could not be read.
    pub fn of(record: &Record) -> Option<Self> {
        let detail = |key| record.detail.get(key).and_then(Value::as_str).map(str::to_owned);
        if [rule::MALFORMED, rule::TLS_SERVER_NAME].contains(&record.rule.as_deref()?) {
            return None;
        }
        match record.kind.as_str() {
            kind::EGRESS => {
                let (host, port) = parse_with_port(&record.target).ok()?;
                let addresses = record.detail.get("addresses").cloned().map(serde_json::from_value);
                let addresses = addresses.and_then(Result::ok).unwrap_or_default();
                Some(Self::Egress {
                    tool_server: detail("tool_server").unwrap_or_default(),
                    host,
                    port: port?,
                    addresses,
                    led_inside: record.rule.as_deref() == Some(rule::PRIVATE_ADDRESS),
                })
            }
            kind::TOOL => {
                let (server, exposed) = tool_name::split(&record.target)?;
                let args =
                    record.content.as_deref().and_then(|json| serde_json::from_str(json).ok());
                let tool = detail("tool").unwrap_or_else(|| exposed.to_owned());
                Some(Self::Tool {
                    server: server.to_owned(),
                    tool,
                    args: args.filter(Value::is_object),
                })
            }
            _ => None,
        }
    }

    /// Whether two profiles have the same grants for it.
    pub fn is_granted_alike(&self, profiles: [&Profile; 2]) -> bool {
        match self {
            Self::Egress { tool_server, host, port, .. } => {
                let [a, b] =
                    profiles.map(|it| egress::decide(it.egress_of(tool_server), host, *port));
                a == b
            }
            Self::Tool { server, tool, .. } => {
                let rules = |it: &Profile| {
                    BTreeSet::from_iter(tools::naming(&it.tools, server, tool).map(|it| it.0))
                };
                rules(profiles[0]) == rules(profiles[1])
            }
        }
    }

    /// The rule that would permit it, or the denial. `None` if that turns on what was not kept.
    pub fn judged_by(&self, profile: &Profile) -> Option<Result<String, Denial>> {
        match self {
            Self::Egress { tool_server, host, port, addresses, led_inside } => {
                match egress::decide(profile.egress_of(tool_server), host, *port) {
                    Ok(route) if route.address.is_some() => Some(Ok(route.rule)),
                    Ok(route) if *led_inside => (!route.private).then(|| {
                        Err(Denial::new(rule::PRIVATE_ADDRESS, Advice::Ask, "its name led inside"))
                    }),
                    route => Some(
                        route.and_then(|it| it.check_resolved(host, addresses).map(|()| it.rule)),
                    ),
                }
            }
            Self::Tool { server, tool, args } => {
                let is_needed =
                    tools::naming(&profile.tools, server, tool).any(|(_, it)| it.when.is_some());
                let args = args.as_ref().or((!is_needed).then_some(&Value::Null))?;
                Some(tools::decide(&profile.tools, server, tool, args))
            }
        }
    }
}
