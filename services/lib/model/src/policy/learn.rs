//! Drafts the narrowest profile for what a run tried. The attempts are the agent's own words, so a
//! name becomes a grant only if it can match nothing but itself.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

use super::{
    attempt::Attempt,
    egress::{self, Seen},
    tools::Offer,
};
use crate::{
    address::{Reach, classify},
    host::{Host, HostPattern},
    path::PathPattern,
    profile::{Effect, EgressGrant, Profile, ToolGrant},
    text::inert,
    url::Method,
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

/// Keys that say nothing are left out of a draft.
fn keys_of(grant: impl serde::Serialize) -> Table {
    let mut keys = Table::try_from(grant).unwrap_or_default();
    let idle = [Value::from(false), Value::Array(Vec::new())];
    keys.retain(|_, value| !idle.contains(value));
    keys
}

/// The tool server whose grant it is, its table, and its keys as text but for one list.
type Shape = (String, &'static str, Standing, String, &'static str);

pub struct Draft {
    ran: Profile,
    /// Each grant, with what that list holds.
    entries: BTreeMap<Shape, BTreeSet<Listed>>,
    called: BTreeSet<String>,
    grants: usize,
    pub left_out: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(untagged)]
enum Listed {
    Port(u16),
    Name(String),
}

fn is_inside(host: &Host) -> bool {
    match host {
        Host::Name(_) => host.names_this_machine(),
        Host::Address(address) => classify(*address) != Reach::Public,
    }
}

impl Draft {
    pub fn new(ran: Profile) -> Self {
        Self { ran, entries: BTreeMap::new(), called: BTreeSet::new(), grants: 0, left_out: 0 }
    }

    pub fn add(&mut self, attempt: &Attempt) {
        let added = match attempt {
            _ if self.grants >= MAX_GRANTS => None,
            Attempt::Egress { tool_server, host, port, request, led_inside, .. } => {
                self.add_host(tool_server, (host, *port), request.as_ref(), *led_inside)
            }
            Attempt::Tool { offer, server, tool, .. } => self.add_tool(*offer, server, tool),
        };
        self.left_out += usize::from(added.is_none());
    }

    fn insert(
        &mut self,
        (owner, table): (&str, &'static str),
        standing: Standing,
        mut keys: Table,
        (list, item): (&'static str, Listed),
    ) {
        keys.remove(list);
        // The host or the server first, and each key on a line of its own.
        let mut keys = Vec::from_iter(keys);
        keys.sort_by_key(|(key, _)| key != "host" && key != "server");
        let text = keys.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        let shape = (owner.to_owned(), table, standing, text, list);
        self.grants += usize::from(self.entries.entry(shape).or_default().insert(item));
    }

    /// Each grant that bore on it is narrowed to it, and keeps its obligations.
    fn add_host(
        &mut self,
        tool_server: &str,
        (host, port): (&Host, u16),
        request: Option<&(String, Seen)>,
        led_inside: bool,
    ) -> Option<()> {
        let grants = self.ran.egress_of(tool_server).into_owned();
        let (route, seen) = (egress::decide(&grants, host, port), request.map(|it| &it.1));
        let mut exact = EgressGrant::new(HostPattern::Exact(host.clone()), Some(port));
        // The agent reaches a refused path of a granted host in the same way as the others.
        let is_same = |it: &&EgressGrant| (&it.host, &it.ports) == (&exact.host, &exact.ports);
        exact.forward = grants.iter().filter(is_same).find_map(|it| it.forward);
        let mut bearing = egress::bearing(&grants, host, port, seen);
        let standing = match &route {
            // By its exact name, this machine would be open where a wildcard kept it shut.
            Ok(route) if route.address.is_none() && (led_inside || is_inside(host)) => {
                Standing::Inside
            }
            Err(_) if is_inside(host) => Standing::Inside,
            _ if bearing.iter().any(|it| it.1) => Standing::Granted,
            _ => Standing::Refused,
        };
        if standing != Standing::Granted {
            bearing = vec![(&exact, true)];
        }
        let route = route.ok().filter(|_| standing != Standing::Inside);
        for (grant, permits) in bearing {
            let mut grant = EgressGrant {
                host: exact.host.clone(),
                ports: exact.ports.clone(),
                address: route.as_ref().and_then(|it| it.address),
                private: route.as_ref().is_some_and(|it| it.private),
                effect: grant.effect.filter(|it| {
                    *it != Effect::Write || route.as_ref().is_some_and(|it| it.inspected)
                }),
                ..grant.clone()
            };
            let mut listed = ("ports", Listed::Port(port));
            if let Some((path, seen)) =
                request.filter(|_| permits && route.as_ref().is_some_and(|it| it.inspected))
            {
                let pattern = path.parse::<PathPattern>().ok().filter(|_| !path.contains('*'))?;
                grant.methods = Some(vec![seen.method.parse::<Method>().ok()?]);
                listed = ("paths", Listed::Name(pattern.to_string()));
            }
            self.insert((tool_server, "egress"), standing, keys_of(grant), listed);
        }
        Some(())
    }

    fn add_tool(&mut self, offer: Offer, server: &str, tool: &str) -> Option<()> {
        let is_plain = !tool.is_empty() && !tool.contains(['*', '?']) && inert(tool) == *tool;
        if !is_plain || !self.ran.tool_servers.contains_key(server) {
            return None;
        }
        // A condition stays, even where the run's arguments failed it.
        let named = offer.naming(&self.ran.tools, server, tool);
        let mut grants: Vec<_> =
            named.map(|(_, grant)| (Standing::Granted, grant.clone())).collect();
        if grants.is_empty() {
            grants.push((
                Standing::Refused,
                ToolGrant { server: server.into(), ..ToolGrant::default() },
            ));
        }
        let list = match offer {
            Offer::Tool => "names",
            Offer::Resource => "resources",
            Offer::Prompt => "prompts",
        };
        for (standing, grant) in grants {
            let mut keys = keys_of(grant);
            keys.retain(|key, value| {
                !["names", "resources", "prompts"].contains(&key)
                    && (key, value.as_str()) != ("effect", Some("write"))
            });
            self.insert(("", "tools"), standing, keys, (list, Listed::Name(tool.into())));
        }
        self.called.insert(server.into());
        Some(())
    }

    /// Whether it holds anything that the run was refused.
    pub fn widens(&self) -> bool {
        self.entries.keys().any(|shape| shape.2 == Standing::Refused)
    }

    /// The run's profile without its grants, its defaults, and the tool servers that it never called.
    fn rest(&self) -> Result<Table, toml::ser::Error> {
        let mut rest = Profile { egress: Vec::new(), tools: Vec::new(), ..self.ran.clone() };
        rest.tool_servers.retain(|name, _| self.called.contains(name));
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
        for ((owner, table, standing, keys, list), items) in &self.entries {
            let table = match owner.as_str() {
                "" => (*table).to_owned(),
                name if self.called.contains(name) => format!("tool_servers.{name}.{table}"),
                _ => continue,
            };
            // A grant lists at most so many paths.
            for items in Vec::from_iter(items).chunks(128) {
                text += &entry(
                    &table,
                    *standing,
                    &format!("{keys}{list} = {}", Value::try_from(items)?),
                );
            }
        }
        Ok(text)
    }
}

fn entry(table: &str, standing: Standing, keys: &str) -> String {
    let (remark, mark) = match standing {
        Standing::Granted => ("", ""),
        Standing::Refused => {
            ("# The run was REFUSED this. Delete it unless the agent should have it.\n", "")
        }
        Standing::Inside => {
            ("# The run was REFUSED this, and it leads inside your own network.\n", "# ")
        }
    };
    let keys: String = keys.lines().map(|line| format!("{mark}{line}\n")).collect();
    format!("\n{remark}{mark}[[{table}]]\n{keys}")
}
