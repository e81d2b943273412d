//! Drafts the narrowest profile for what a run tried. The attempts are the agent's own words, so a
//! name becomes a grant only if it can match nothing but itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use toml::{Table, Value};

use super::{attempt::Attempt, egress, tools};
use crate::{
    address::{Reach, classify},
    host::{HOST_MACHINE, Host},
    profile::Profile,
    text::inert,
};

/// Past this, attempts are only counted.
const MAX_GRANTS: usize = 1000;

/// What the run's own profile said of a grant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Granted,
    Refused,
    /// Refused, and it leads to this machine or its network.
    Inside,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct HostGrant {
    tool_server: String,
    standing: Standing,
    host: Host,
    address: Option<IpAddr>,
    private: bool,
}

pub struct Draft {
    ran: Profile,
    hosts: BTreeMap<HostGrant, BTreeSet<u16>>,
    /// By standing, server and condition.
    tools: BTreeMap<(Standing, String, Option<String>), BTreeSet<String>>,
    grants: usize,
    pub left_out: usize,
}

fn is_inside(host: &Host) -> bool {
    match host {
        Host::Name(name) => name == HOST_MACHINE || name == "localhost",
        Host::Address(address) => classify(*address) != Reach::Public,
    }
}

impl Draft {
    pub fn new(ran: Profile) -> Self {
        Self { ran, hosts: BTreeMap::new(), tools: BTreeMap::new(), grants: 0, left_out: 0 }
    }

    pub fn add(&mut self, attempt: &Attempt) {
        if self.grants >= MAX_GRANTS {
            self.left_out += 1;
            return;
        }
        match attempt {
            Attempt::Egress { tool_server, host, port, led_inside, .. } => {
                let (standing, address, private) =
                    match egress::decide(self.ran.egress_of(tool_server), host, *port) {
                        // By its exact name, this machine would be open where a wildcard kept it shut.
                        Ok(route)
                            if route.address.is_none() && (*led_inside || is_inside(host)) =>
                        {
                            (Standing::Inside, None, false)
                        }
                        Ok(route) => (Standing::Granted, route.address, route.private),
                        Err(_) if is_inside(host) => (Standing::Inside, None, false),
                        Err(_) => (Standing::Refused, None, false),
                    };
                let grant = HostGrant {
                    tool_server: tool_server.clone(),
                    standing,
                    host: host.clone(),
                    address,
                    private,
                };
                self.grants += usize::from(self.hosts.entry(grant).or_default().insert(*port));
            }
            Attempt::Tool { server, tool, .. } => {
                let is_plain =
                    !tool.is_empty() && !tool.contains(['*', '?']) && inert(tool) == *tool;
                if !is_plain || !self.ran.tool_servers.contains_key(server) {
                    self.left_out += 1;
                    return;
                }
                // A condition stays, even where the run's arguments failed it.
                let conditions = tools::naming(&self.ran.tools, server, tool);
                let mut conditions: Vec<_> = conditions
                    .map(|(_, grant)| {
                        (Standing::Granted, grant.when.as_ref().map(ToString::to_string))
                    })
                    .collect();
                if conditions.is_empty() {
                    conditions.push((Standing::Refused, None));
                }
                for (standing, when) in conditions {
                    let names = self.tools.entry((standing, server.clone(), when)).or_default();
                    self.grants += usize::from(names.insert(tool.clone()));
                }
            }
        }
    }

    /// Whether it holds anything that the run was refused.
    pub fn widens(&self) -> bool {
        let mut standings =
            self.hosts.keys().map(|it| it.standing).chain(self.tools.keys().map(|it| it.0));
        standings.any(|standing| standing == Standing::Refused)
    }

    /// The run's profile without its grants, its defaults, and the tool servers that it never called.
    fn rest(&self) -> Result<Table, toml::ser::Error> {
        let mut rest = Profile { egress: Vec::new(), tools: Vec::new(), ..self.ran.clone() };
        rest.tool_servers.retain(|name, _| self.tools.keys().any(|(_, server, _)| server == name));
        let (mut rest, defaults) = (Table::try_from(rest)?, Table::try_from(Profile::default())?);
        rest.retain(|key, value| defaults.get(key) != Some(value));
        let servers = rest.get_mut("tool_servers").and_then(Value::as_table_mut);
        for server in servers.into_iter().flatten().filter_map(|(_, server)| server.as_table_mut())
        {
            server.retain(|key, value| {
                key != "egress"
                    && *value != Table::new().into()
                    && *value != Value::Array(Vec::new())
            });
        }
        Ok(rest)
    }

    pub fn to_toml(&self) -> Result<String, toml::ser::Error> {
        let rest = self.rest()?;
        let mut text = format!("version = 1\n{rest}");
        for (grant, ports) in &self.hosts {
            let table = match grant.tool_server.as_str() {
                "" => "egress".to_owned(),
                name if rest.get("tool_servers").is_some_and(|it| it.get(name).is_some()) => {
                    format!("tool_servers.{name}.egress")
                }
                _ => continue,
            };
            let mut keys =
                vec![("host", grant.host.to_string().into()), ("ports", Value::try_from(ports)?)];
            keys.extend(grant.address.map(|address| ("address", address.to_string().into())));
            keys.extend(grant.private.then_some(("private", true.into())));
            text += &entry(&table, grant.standing, &keys);
        }
        for ((standing, server, when), names) in &self.tools {
            let mut keys =
                vec![("server", server.as_str().into()), ("names", Value::try_from(names)?)];
            keys.extend(when.as_deref().map(|when| ("when", when.into())));
            text += &entry("tools", *standing, &keys);
        }
        Ok(text)
    }
}

fn entry(table: &str, standing: Standing, keys: &[(&str, Value)]) -> String {
    let (remark, mark) = match standing {
        Standing::Granted => ("", ""),
        Standing::Refused => {
            ("# The run was REFUSED this. Delete it unless the agent should have it.\n", "")
        }
        Standing::Inside => {
            ("# The run was REFUSED this, and it leads inside your own network.\n", "# ")
        }
    };
    let keys: String = keys.iter().map(|(key, value)| format!("{mark}{key} = {value}\n")).collect();
    format!("\n{remark}{mark}[[{table}]]\n{keys}")
}
