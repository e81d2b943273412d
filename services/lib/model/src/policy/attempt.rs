//! A crossing as its record tells it, so that it can be judged again by another profile.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::{
    Advice, Denial, Ruling,
    egress::{self, Seen},
    rule,
    tools::{self, Offer},
};
use crate::{
    host::{Host, parse_with_port},
    profile::{BUILT_IN, Profile},
    record::{Record, kind},
    tool_name,
};

pub enum Attempt {
    Egress {
        /// Empty for the workload itself.
        tool_server: String,
        host: Host,
        port: u16,
        /// The path as it was sent, and the request; `None` for a tunnel.
        request: Option<(String, Seen)>,
        /// What the name led to, if it was looked up or the profile said.
        addresses: Vec<IpAddr>,
        /// It was refused for where the name led, which the record gives only in words.
        led_inside: bool,
    },
    Tool {
        offer: Offer,
        server: String,
        tool: String,
        /// `None` if the record does not hold them whole.
        args: Option<Value>,
    },
}

impl Attempt {
    /// `None` for any other record, for a request that could not be read, and for the calls that
    /// are Redoubt's own.
    pub fn of(record: &Record) -> Option<Self> {
        let detail = |key| record.detail.get(key).and_then(Value::as_str).map(str::to_owned);
        let unread = [rule::MALFORMED, rule::TLS_SERVER_NAME, rule::INSPECTION];
        if unread.contains(&record.rule.as_deref()?)
            || ["verifies", "remote", BUILT_IN].iter().any(|it| record.detail.contains_key(*it))
        {
            return None;
        }
        let content = record.content.as_deref().and_then(|json| serde_json::from_str(json).ok());
        let content = content.filter(Value::is_object);
        if record.kind == kind::EGRESS {
            let (host, port) = parse_with_port(&record.target).ok()?;
            let addresses = record.detail.get("addresses").cloned().map(serde_json::from_value);
            let request = content.as_ref().and_then(|it| it["path"].as_str()).zip(detail("method"));
            let upgrades = record.detail.contains_key("upgrade");
            return Some(Self::Egress {
                tool_server: detail("tool_server").unwrap_or_default(),
                host,
                port: port?,
                request: request.map(|(path, method)| {
                    (path.into(), Seen { upgrades, ..Seen::new(&method, path) })
                }),
                addresses: addresses.and_then(Result::ok).unwrap_or_default(),
                led_inside: record.rule.as_deref() == Some(rule::PRIVATE_ADDRESS),
            });
        }
        let offer = [Offer::Tool, Offer::Resource, Offer::Prompt]
            .into_iter()
            .find(|it| it.kind() == record.kind)?;
        let (server, tool) = match offer {
            Offer::Resource => (detail("server")?, record.target.clone()),
            _ => {
                let (server, exposed) = tool_name::split(&record.target)?;
                (server.to_owned(), detail("tool").unwrap_or_else(|| exposed.to_owned()))
            }
        };
        Some(Self::Tool { offer, server, tool, args: content })
    }

    /// Whether two profiles say all the same things of it.
    pub fn is_granted_alike(&self, profiles: [&Profile; 2]) -> bool {
        let said = |it: &Profile| {
            let grants = match self {
                Self::Egress { tool_server, host, port, .. } => {
                    json!(egress::bearing(&it.egress_of(tool_server), host, *port, None))
                }
                Self::Tool { offer, server, tool, .. } => {
                    json!(Vec::from_iter(offer.naming(&it.tools, server, tool)))
                }
            };
            json!([grants, it.oversight, it.class(), it.allowed_jurisdictions()])
        };
        said(profiles[0]) == said(profiles[1])
    }

    /// What would permit it, or the denial. `None` if that turns on what was not kept.
    pub fn judged_by(&self, profile: &Profile) -> Option<Result<Ruling, Denial>> {
        match self {
            Self::Egress { tool_server, host, port, request, addresses, led_inside } => {
                match egress::judge(
                    profile,
                    tool_server,
                    host,
                    *port,
                    request.as_ref().map(|it| &it.1),
                ) {
                    Err(denial) if denial.rule == rule::INSPECTION => None,
                    Ok(it) if it.route.address.is_some() => Some(Ok(it.ruling)),
                    Ok(it) if *led_inside => (!it.route.private).then(|| {
                        Err(Denial::new(rule::PRIVATE_ADDRESS, Advice::Ask, "its name led inside"))
                    }),
                    judged => Some(judged.and_then(|it| {
                        it.route.check_resolved(host, addresses).map(|()| it.ruling)
                    })),
                }
            }
            Self::Tool { offer, server, tool, args } => {
                let is_needed =
                    offer.naming(&profile.tools, server, tool).any(|(_, it)| it.when.is_some());
                let args = args.as_ref().or((!is_needed).then_some(&Value::Null))?;
                Some(tools::judge(profile, *offer, server, tool, args).map(|it| it.ruling))
            }
        }
    }
}
