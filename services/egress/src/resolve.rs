//! Name lookups. A workload never makes one itself.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolverConfig},
    net::runtime::TokioRuntimeProvider,
};
use redoubt_model::{
    host::Host,
    policy::{Advice, Denial, rule},
};

const LOOKUP_LIMIT: Duration = Duration::from_secs(10);

/// A host with no name servers still serves grants that have an `address`.
pub struct Resolver(Result<TokioResolver, String>);

impl Resolver {
    /// With no `servers`, those of the system.
    pub fn new(servers: &[SocketAddr]) -> Self {
        let builder = if servers.is_empty() {
            TokioResolver::builder_tokio()
        } else {
            let server = |address: &SocketAddr| {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                server
                    .connections
                    .iter_mut()
                    .for_each(|connection| connection.port = address.port());
                server
            };
            let config = ResolverConfig::from_name_servers(servers.iter().map(server).collect());
            Ok(TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()))
        };
        let resolver = builder.and_then(|builder| builder.build());
        if let Err(error) = &resolver {
            tracing::warn!("names cannot be resolved: {error}");
        }
        Self(resolver.map_err(|error| {
            format!("egress has no name servers ({error}); set `dns` in config.toml")
        }))
    }

    /// IPv4 first, since a route for it is the likelier one.
    pub async fn lookup(&self, host: &Host) -> Result<Vec<IpAddr>, Denial> {
        let failed = |cause: &str| {
            Denial::new(rule::UNRESOLVED, Advice::Wait, format!("{host} did not resolve: {cause}"))
        };
        let resolver = self.0.as_ref().map_err(|cause| failed(cause))?;
        // The final dot keeps search domains from turning the granted name into another.
        let answer =
            tokio::time::timeout(LOOKUP_LIMIT, resolver.lookup_ip(format!("{host}."))).await;
        let answer = answer.map_err(|_| failed("the name server does not answer"))?;
        let mut addresses: Vec<IpAddr> =
            answer.map_err(|error| failed(&error.to_string()))?.iter().collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        Ok(addresses)
    }
}
