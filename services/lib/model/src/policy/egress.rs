//! Decisions about hosts, ports and addresses.

use std::net::{IpAddr, Ipv4Addr};

use super::{Advice, Denial, rule};
use crate::{
    address::{Reach, classify},
    host::{HOST_MACHINE, Host, HostPattern},
    profile::EgressGrant,
};

/// What all the matching grants say together.
#[derive(Debug, PartialEq, Eq)]
pub struct Route {
    /// The narrowest matching grant.
    pub rule: String,
    /// An address that the profile itself names. There is then no lookup, and no address check.
    pub address: Option<IpAddr>,
    pub private: bool,
}

pub fn decide(grants: &[EgressGrant], host: &Host, port: u16) -> Result<Route, Denial> {
    let matching = || {
        let on_port = move |grant: &&EgressGrant| grant.ports.iter().any(|own| own.get() == port);
        grants.iter().filter(|grant| grant.host.matches(host)).filter(on_port)
    };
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
        (HostPattern::Exact(_), Host::Name(name))
            if name == HOST_MACHINE || name == "localhost" =>
        {
            Some(Ipv4Addr::LOCALHOST.into())
        }
        _ => None,
    };
    Ok(Route {
        rule: format!("egress[{narrowest}]"),
        address: matching().find_map(|grant| grant.address).or(named),
        private: matching().any(|grant| grant.private),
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
