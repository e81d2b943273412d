//! Decisions about hosts, ports and addresses.

use std::net::{IpAddr, Ipv4Addr};

use super::{Advice, Denial, Ruling, rule};
use crate::{
    address::{Reach, classify},
    host::{Host, HostPattern},
    meter::{Errand, Meter, Provider},
    path::{PathPattern, Readings},
    profile::{Effect, EgressGrant, Label, Profile},
    text::clip,
    url::Method,
};

/// What all the matching grants say together.
#[derive(Debug, PartialEq, Eq)]
pub struct Route {
    /// The narrowest matching grant.
    pub rule: String,
    /// An address that the profile itself names. There is then no lookup, and no address check.
    pub address: Option<IpAddr>,
    pub private: bool,
    /// If one grant inspects a host and port, all traffic to it is inspected.
    pub inspected: bool,
    /// A budget on models has its web traffic inspected too, unless one grant refuses a meter.
    pub may_be_metered: bool,
}

fn reaching<'a>(
    grants: &'a [EgressGrant],
    host: &'a Host,
    port: u16,
) -> impl Iterator<Item = &'a EgressGrant> {
    let on_port = move |grant: &&EgressGrant| grant.ports.iter().any(|own| own.get() == port);
    grants.iter().filter(|grant| grant.host.matches(host)).filter(on_port)
}

pub fn decide(grants: &[EgressGrant], host: &Host, port: u16) -> Result<Route, Denial> {
    let matching = || reaching(grants, host, port);
    let breadth = |pattern: &&HostPattern| match pattern {
        HostPattern::Exact(_) => 0,
        HostPattern::Below(parent) => usize::MAX - parent.len(),
    };
    let Some(narrowest) = matching().map(|grant| &grant.host).min_by_key(breadth) else {
        let reason = format!("no egress grant covers {host}:{port}");
        return Err(Denial::new(rule::DEFAULT_DENY, Advice::Ask, reason));
    };
    let named = match (narrowest, host) {
        (_, Host::Address(address)) => Some(*address),
        // Only by name: a wildcard must not open the machine that Redoubt runs on.
        (HostPattern::Exact(_), _) if host.names_this_machine() => Some(Ipv4Addr::LOCALHOST.into()),
        _ => None,
    };
    Ok(Route {
        rule: format!("egress[{narrowest}]"),
        address: matching().find_map(|grant| grant.address).or(named),
        private: matching().any(|grant| grant.private),
        inspected: matching().any(EgressGrant::inspects),
        may_be_metered: matching().all(EgressGrant::may_be_metered),
    })
}

impl Route {
    /// Checks what a name resolved to. One bad address refuses them all, since whoever controls
    /// the name also controls which of them answers.
    pub fn check_resolved(&self, host: &Host, addresses: &[IpAddr]) -> Result<(), Denial> {
        addresses.iter().try_for_each(|address| {
            let reach = classify(*address);
            let fix = match reach {
                Reach::Public => return Ok(()),
                Reach::Private | Reach::Loopback if self.private => return Ok(()),
                Reach::Private | Reach::Loopback => "`private = true` or an `address`",
                Reach::LinkLocal => "that `address`",
            };
            let reason = format!(
                "the address check failed: {host} resolves to the {} address {address}, \
                 which needs {fix} on its grant",
                reach.name()
            );
            Err(Denial::new(rule::PRIVATE_ADDRESS, Advice::Ask, reason))
        })
    }
}

/// A request that the door can read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seen {
    pub method: String,
    pub path: Readings,
    /// It asks to become a WebSocket.
    pub upgrades: bool,
    /// The path as it is sent.
    pub sent: String,
}

impl Seen {
    pub fn new(method: &str, path: &str) -> Self {
        Self { method: method.into(), path: Readings::of(path), upgrades: false, sent: path.into() }
    }

    fn is_granted(&self, grant: &EgressGrant) -> bool {
        grant.methods.as_ref().is_none_or(|all| all.iter().any(|it| it.as_str() == self.method))
            && grant.paths.as_ref().is_none_or(|all| all.iter().any(|it| it.grants(&self.path)))
    }

    /// Whether some origin could take it for one of these.
    pub(super) fn touches(
        &self,
        methods: Option<&[Method]>,
        paths: Option<&[PathPattern]>,
    ) -> bool {
        methods
            .is_none_or(|all| all.iter().any(|it| it.as_str().eq_ignore_ascii_case(&self.method)))
            && paths.is_none_or(|all| all.iter().any(|it| it.restricts(&self.path)))
    }
}

/// The grants whose obligations apply, each with whether it also permits.
pub(super) fn bearing<'a>(
    grants: &'a [EgressGrant],
    host: &'a Host,
    port: u16,
    seen: Option<&Seen>,
) -> Vec<(&'a EgressGrant, bool)> {
    let touched = |it: &&EgressGrant| {
        seen.is_none_or(|seen| seen.touches(it.methods.as_deref(), it.paths.as_deref()))
    };
    let permits = |it: &EgressGrant| seen.is_none_or(|seen| seen.is_granted(it));
    reaching(grants, host, port).filter(touched).map(|it| (it, permits(it))).collect()
}

/// A secret of a grant for the destination. Each is scrubbed from replies.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Injection {
    pub secret: String,
    /// What to swap it for. With none, it goes as a bearer token.
    pub placeholder: Option<String>,
    /// Whether its grant covers this request.
    pub applies: bool,
}

/// All that a profile says of one request or tunnel.
#[derive(Debug, PartialEq, Eq)]
pub struct Passage {
    pub route: Route,
    pub ruling: Ruling,
    pub secrets: Vec<Injection>,
    pub capture: bool,
    pub meter: Option<Meter>,
}

fn rule_of(grant: &EgressGrant, seen: Option<&Seen>) -> String {
    let method = seen.filter(|_| grant.methods.is_some()).map(|it| format!(" {}", it.method));
    let paths =
        grant.paths.iter().flatten().filter(|it| seen.is_some_and(|seen| it.grants(&seen.path)));
    let path = paths.map(|it| format!(" {it}")).max();
    format!("egress[{}{}{}]", grant.host, method.unwrap_or_default(), path.unwrap_or_default())
}

/// `seen` is `None` for a tunnel.
pub fn judge(
    profile: &Profile,
    tool_server: &str,
    host: &Host,
    port: u16,
    seen: Option<&Seen>,
) -> Result<Passage, Denial> {
    let grants = profile.egress_of(tool_server);
    let route = decide(&grants, host, port)?;
    let all = || reaching(&grants, host, port);
    if route.inspected && seen.is_none() {
        let reason =
            format!("{host}:{port} is inspected, so each request is judged and no tunnel is");
        return Err(Denial::new(rule::INSPECTION, Advice::GiveUp, reason));
    }
    if seen.is_some_and(|it| it.path.ambiguous)
        && all().any(|it| it.paths.is_some() || it.names_a_meter())
    {
        let reason =
            "origins read this path differently: it has a . or .. segment, or a control character";
        return Err(Denial::new(rule::AMBIGUOUS_PATH, Advice::GiveUp, reason));
    }
    let bearing = bearing(&grants, host, port, seen);
    let permitting = || bearing.iter().filter(|it| it.1).map(|it| it.0);
    let Some(rule) = permitting()
        .map(|it| rule_of(it, seen))
        .max_by_key(|it| (!it.starts_with("egress[*"), it.len(), it.clone()))
    else {
        // The path stays out of the reason, which cannot be erased from the record.
        let method = clip(seen.map_or("", |it| &it.method), 32);
        let reason = format!("no egress grant for {host}:{port} covers {method} with this path");
        return Err(Denial::new(rule::DEFAULT_DENY, Advice::Ask, reason));
    };
    let reads = route.inspected
        && seen.is_some_and(|it| matches!(&*it.method, "GET" | "HEAD") && !it.upgrades);
    // A grant that may not apply can add a meter, and never takes one away.
    let named = permitting().chain(bearing.iter().map(|it| it.0)).find(|it| it.names_a_meter());
    let meter = named.map_or_else(|| permitting().find_map(|it| it.meter), |it| it.meter);
    // Only the profile's word makes a read of a POST. A meter that is chosen for it does not.
    let asks_a_model = named.is_some()
        && seen.is_some_and(|it| Errand::of(meter, Provider::of(host), it).only_asks());
    let usual = if reads || asks_a_model { Effect::Read } else { Effect::Write };
    let effect = bearing.iter().map(|it| it.0.effect.unwrap_or(usual)).max().unwrap_or(usual);
    let mut ruling = Ruling::under(profile, rule, effect, bearing.iter().any(|it| it.0.approval));
    ruling.rung = bearing.iter().map(|it| it.0.rung).max().unwrap_or_default();
    // A remote tool server's calls were judged at the gateway, by their own labels.
    if profile.tool_servers.get(tool_server).is_none_or(|it| it.url.is_none()) {
        // A grant that may not apply can lower what is cleared, and never clears by itself.
        let (classed, placed) = (
            permitting().any(|it| it.classification.is_some()),
            permitting().any(|it| it.jurisdiction.is_some()),
        );
        let label = |(grant, _): &(&EgressGrant, bool)| Label {
            classification: grant.classification.filter(|_| classed),
            jurisdiction: grant.jurisdiction.clone().filter(|_| placed),
        };
        ruling = ruling.sending_to(profile, &Vec::from_iter(bearing.iter().map(label)));
    }
    let injection = |grant: &EgressGrant| {
        let applies = seen.is_some_and(|seen| seen.is_granted(grant));
        Some(Injection { secret: grant.secret.clone()?, placeholder: grant.placeholder(), applies })
    };
    let secrets =
        Vec::from_iter(std::collections::BTreeSet::from_iter(all().filter_map(injection)));
    Ok(Passage { route, ruling, secrets, meter, capture: bearing.iter().any(|it| it.0.capture) })
}
