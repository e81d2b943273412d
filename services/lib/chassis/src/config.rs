//! The optional `config.toml` of a deployment.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use redoubt_model::{amount::Span, identity::Service};
use serde::Deserialize;

use crate::{files, home::Home, net::Address};

const SHORTEST_LEASE: Duration = Duration::from_millis(500);
const LONGEST_LEASE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub lease: Span,
    /// Name servers for `egress`, in place of the system's.
    pub dns: Vec<SocketAddr>,
    /// Where a service listens, in place of its Unix socket.
    addresses: BTreeMap<Service, Address>,
    /// A service's Postgres URL, in place of the private Postgres's socket.
    pub database: BTreeMap<Service, String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            lease: Span(Duration::from_secs(2)),
            dns: Vec::new(),
            addresses: BTreeMap::new(),
            database: BTreeMap::new(),
        }
    }
}

impl Config {
    pub fn load(home: &Home) -> Result<Self> {
        let path = home.config();
        let text = files::read_if_present(&path)?.unwrap_or_default();
        let config: Self =
            toml::from_str(&text).with_context(|| format!("{} is wrong", path.display()))?;
        ensure!(
            (SHORTEST_LEASE..=LONGEST_LEASE).contains(&config.lease.0),
            "{}: lease must be from {SHORTEST_LEASE:?} to {LONGEST_LEASE:?}",
            path.display()
        );
        Ok(config)
    }

    pub fn address(&self, home: &Home, service: Service) -> Address {
        let socket = || Address::Unix(home.run().join(format!("{service}.sock")));
        self.addresses.get(&service).cloned().unwrap_or_else(socket)
    }
}
