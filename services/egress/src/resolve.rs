//! Name lookups. A workload never makes one itself.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use hickory_resolver::{
    Hosts, TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig},
    net::runtime::TokioRuntimeProvider,
    proto::{
        op::Query,
        rr::{Name, RecordType},
    },
};
use redoubt_model::{
    host::Host,
    policy::{Advice, Denial, rule},
};

const LOOKUP_LIMIT: Duration = Duration::from_secs(10);

pub struct Resolver {
    /// Read here, since hickory would still ask for the address family that an entry lacks.
    hosts: Hosts,
    /// A machine with none still serves its hosts file, and grants that have an `address`.
    servers: Result<TokioResolver, String>,
}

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
        let resolver = builder.and_then(|mut builder| {
            builder.options_mut().use_hosts_file = ResolveHosts::Never;
            builder.build()
        });
        if let Err(error) = &resolver {
            tracing::warn!("names cannot be resolved: {error}");
        }
        let servers = resolver.map_err(|error| {
            format!("egress has no name servers ({error}); set `dns` in config.toml")
        });
        Self { hosts: Hosts::from_system().unwrap_or_default(), servers }
    }

    fn listed(&self, name: &Name) -> Vec<IpAddr> {
        [RecordType::A, RecordType::AAAA]
            .into_iter()
            .filter_map(|family| self.hosts.lookup_static_host(&Query::query(name.clone(), family)))
            .flat_map(|found| found.answers().to_vec())
            .filter_map(|record| record.data.ip_addr())
            .collect()
    }

    /// IPv4 first, since a route for it is the likelier one.
    pub async fn lookup(&self, host: &Host) -> Result<Vec<IpAddr>, Denial> {
        let failed = |cause: &str| {
            Denial::new(rule::UNRESOLVED, Advice::Wait, format!("{host} did not resolve: {cause}"))
        };
        // The final dot keeps search domains from turning the granted name into another.
        let name = format!("{host}.");
        let listed = name.parse().map(|name| self.listed(&name)).unwrap_or_default();
        if !listed.is_empty() {
            return Ok(listed);
        }
        let resolver = self.servers.as_ref().map_err(|cause| failed(cause))?;
        let answer = tokio::time::timeout(LOOKUP_LIMIT, resolver.lookup_ip(name)).await;
        let answer = answer.map_err(|_| failed("the name server does not answer"))?;
        let mut addresses: Vec<IpAddr> =
            answer.map_err(|error| failed(&error.to_string()))?.iter().collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_name_in_the_hosts_file_needs_no_name_server() {
        let silent = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let mut resolver = Resolver::new(&[silent.local_addr().unwrap()]);
        resolver.hosts.read_hosts_conf(&b"127.0.0.7 Listed.corp.test"[..]).unwrap();
        let asks = async |name: &str| {
            let (host, mut query) = (name.parse().unwrap(), [0; 512]);
            tokio::select! {
                found = resolver.lookup(&host) => Ok(found.unwrap()),
                _ = silent.recv(&mut query) => Err("the name server was asked"),
            }
        };

        assert_eq!(asks("listed.corp.test").await, Ok(vec![[127, 0, 0, 7].into()]));
        assert!(asks("other.corp.test").await.is_err());
    }
}
