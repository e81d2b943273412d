//! Where a request wants to go, and whether it may.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use http::{Method, Uri};
use redoubt_gate::Allowed;
use redoubt_model::{
    host::Host,
    policy::{Advice, Denial, egress, rule},
    profile::Profile,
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

impl Destination {
    /// Only the request line counts. A `Host` header that differs is replaced.
    pub fn of(method: &Method, uri: &Uri) -> Result<Self, Denial> {
        let default_port = match (method, uri.scheme_str()) {
            (&Method::CONNECT, None) => None,
            (_, Some("http")) if method != Method::CONNECT => Some(80),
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

    /// The addresses that may be connected to. A name is looked up only once a grant has matched,
    /// since a lookup itself carries the name outside.
    pub async fn decide(
        self,
        profile: Arc<Profile>,
        tool_server: String,
        resolver: Arc<Resolver>,
    ) -> Result<Allowed<Vec<SocketAddr>>, Denial> {
        let route = egress::decide(profile.egress_of(&tool_server), &self.host, self.port)?;
        let mut addresses: Vec<IpAddr> = route.address.into_iter().collect();
        if addresses.is_empty() {
            addresses = resolver.lookup(&self.host).await?;
            route.check_resolved(&self.host, &addresses)?;
            addresses.truncate(MAX_ADDRESSES_TRIED);
        }
        let grant = addresses.iter().map(|address| SocketAddr::new(*address, self.port)).collect();
        Ok(Allowed { rule: route.rule, detail: vec![("addresses", json!(addresses))], grant })
    }
}
