//! Asks a service how it is.

use std::time::Duration;

use anyhow::{Result, ensure};
use redoubt_chassis::{config::Config, home::Home, net, tls, within};
use redoubt_model::identity::Service;
use tonic::{Code, Status, transport::Channel};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

pub const LIMIT: Duration = Duration::from_secs(1);

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Running,
    /// The ledger has found that the database contradicts it.
    Refusing,
    /// It answers, and lacks its lease, its database or its peers.
    Waiting,
    Unresponsive,
    /// Nothing takes a connection at its address.
    Stopped,
}

impl Health {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Refusing => "refusing",
            Self::Waiting => "waiting",
            Self::Unresponsive => "unresponsive",
            Self::Stopped => "stopped",
        }
    }
}

/// One check by its name. The empty name is the service's readiness.
pub async fn passes(channel: &Channel, name: &str) -> Result<bool, Status> {
    let request = HealthCheckRequest { service: name.into() };
    let answer = within(LIMIT, HealthClient::new(channel.clone()).check(request)).await?;
    Ok(answer.status() == ServingStatus::Serving)
}

pub async fn of(channel: &Channel) -> Health {
    match passes(channel, "").await {
        Ok(true) => Health::Running,
        Ok(false) => match passes(channel, redoubt_ledger::HISTORY_CHECK).await {
            Ok(false) => Health::Refusing,
            _ => Health::Waiting,
        },
        Err(status) if status.code() == Code::DeadlineExceeded => Health::Unresponsive,
        Err(_) => Health::Stopped,
    }
}

/// For a container's health check, which has no person's key. A ledger that waits for a decision
/// about a restore passes: restarting it would not help, and the decision needs it up.
pub async fn require_ready(home: Home, service: Service) -> Result<()> {
    let config = Config::load(&home)?;
    let bound = config.serve.get(&service).and_then(|own| own.listen.clone());
    let address = match bound.map_or_else(|| config.address(&home, service), Ok)? {
        net::Address::Tcp(at) => {
            net::Address::Tcp(at.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:"))
        }
        socket => socket,
    };
    let health =
        of(&net::channel(tls::client_config(&home, None)?, Default::default(), service, address))
            .await;
    ensure!(health <= Health::Refusing, "{service} is {}", health.name());
    Ok(())
}
