//! Where a request wants to go, and the way there.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use http::{Method, Uri};
use redoubt_chassis::{config::Config, web::UpstreamProxy};
use redoubt_gate::Detail;
use redoubt_model::{
    address::{Reach, classify},
    host::Host,
    policy::{Advice, Denial, egress::Route, rule},
};
use serde_json::json;

use crate::resolve::Resolver;

const MAX_ADDRESSES_TRIED: usize = 4;

#[derive(Clone)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

pub fn malformed(reason: impl Into<String>) -> Denial {
    Denial::new(rule::MALFORMED, Advice::GiveUp, reason)
}

pub enum Way {
    /// To these addresses, which were checked, and no others.
    Direct(Vec<SocketAddr>),
    Through(UpstreamProxy),
}

impl Way {
    pub fn stays_on_this_machine(&self) -> bool {
        matches!(self, Self::Direct(all) if all.iter().all(|it| it.ip().is_loopback()))
    }
}

/// A preset cannot tell whether a base URL is the user's own server or a provider's, so `private`
/// alone does not take a name around the proxy.
fn leads_inside(addresses: &[IpAddr]) -> bool {
    addresses.iter().any(|it| classify(*it) != Reach::Public)
}

impl std::str::FromStr for Destination {
    type Err = Denial;

    fn from_str(text: &str) -> Result<Self, Denial> {
        let (host, port) = redoubt_model::host::parse_with_port(text).map_err(malformed)?;
        Ok(Self { host, port: port.ok_or_else(|| malformed("a destination needs a port"))? })
    }
}

impl Destination {
    /// Only the request line counts. A `Host` header that differs is replaced.
    pub fn of(method: &Method, uri: &Uri) -> Result<Self, Denial> {
        let default_port = match (method, uri.scheme_str()) {
            (&Method::CONNECT, None) => None,
            (_, Some("http")) if method != Method::CONNECT => Some(80),
            (_, Some("https")) if method != Method::CONNECT => Some(443),
            _ => {
                return Err(malformed(
                    "this is a proxy: send CONNECT HOST:PORT, or a request for a whole http:// URL",
                ));
            }
        };
        let authority =
            uri.authority().map(|it| it.as_str().rsplit('@').next().unwrap_or_default());
        let (host, port) = redoubt_model::host::parse_with_port(authority.unwrap_or_default())
            .map_err(malformed)?;
        Ok(Self {
            host,
            port: port.or(default_port).ok_or_else(|| malformed("CONNECT needs a port"))?,
        })
    }

    /// Only for a crossing that may go ahead, since a lookup itself carries the name outside. What the
    /// profile places inside the network is reached directly, and all else through `proxy`.
    pub async fn way(
        &self,
        route: &Route,
        resolver: &Resolver,
        config: &Config,
    ) -> Result<(Way, Detail), Denial> {
        let is_by_name = route.address.is_none()
            || matches!(self.host, Host::Address(it) if classify(it) == Reach::Public);
        let proxy = config.upstream_proxy.as_ref().filter(|_| is_by_name);
        let mut addresses: Vec<IpAddr> = route.address.into_iter().collect();
        if addresses.is_empty() {
            addresses = match resolver.lookup(&self.host).await {
                Err(_) if proxy.is_some() && config.upstream_proxy_resolves => Vec::new(),
                Err(denial) if proxy.is_some() => {
                    let reason = format!(
                        "{}. If only the proxy can look it up, set upstream_proxy_resolves = true in config.toml",
                        denial.reason
                    );
                    return Err(Denial { reason, ..denial });
                }
                found => found?,
            };
            route.check_resolved(&self.host, &addresses)?;
            addresses.truncate(MAX_ADDRESSES_TRIED);
        }
        let proxy = proxy.filter(|_| !(route.private && leads_inside(&addresses))).cloned();
        let mut detail = vec![("addresses", json!(addresses))];
        detail.extend(proxy.as_ref().map(|it| ("upstream_proxy", json!(it.address))));
        let direct =
            || Way::Direct(addresses.iter().map(|it| SocketAddr::new(*it, self.port)).collect());
        Ok((proxy.map_or_else(direct, Way::Through), detail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_leads_inside_only_if_one_of_its_addresses_does() {
        let [public, private] = [[93, 184, 216, 34], [10, 0, 0, 5]].map(IpAddr::from);
        assert!(leads_inside(&[private]) && leads_inside(&[public, private]));
        assert!(!leads_inside(&[public]) && !leads_inside(&[]));
    }
}
