//! A person's connections to a deployment.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use redoubt_chassis::{
    access, config::Config, home::Home, keys::SigningKey, net, tls, trust, within,
};
use redoubt_model::identity::Service;
use redoubt_proto::{
    LARGE_MESSAGE_BYTES, ListRequest, Run, StateRequest, StateResponse,
    freeze_client::FreezeClient, ledger_client::LedgerClient, runner_client::RunnerClient,
};
use rustls::ClientConfig;
use tonic::{Request, transport::Channel};

use crate::{local, print};

/// For what a service answers from memory.
pub const QUICK: Duration = Duration::from_secs(2);
pub const PATIENT: Duration = Duration::from_secs(15);

pub struct Client {
    pub home: Home,
    pub deployment: String,
    pub config: Config,
    pub key: SigningKey,
    tls: Arc<ClientConfig>,
}

impl Client {
    /// Signs with `REDOUBT_KEY`, or with this home's own key.
    pub fn open(home: Home) -> Result<Self> {
        let key = std::env::var_os("REDOUBT_KEY").map_or_else(|| home.user_key(), PathBuf::from);
        Self::with_key(home, key)
    }

    pub fn with_key(home: Home, key: PathBuf) -> Result<Self> {
        let deployment = trust::deployment_id(&home)?;
        // The services read theirs when they started, and a slip made since must not block a stop.
        let config = Config::load(&home).unwrap_or_else(|error| {
            print::note(&format!("{error:#}\nGoing on with the default settings."));
            Config::default()
        });
        Ok(Self {
            deployment,
            config,
            key: SigningKey::load(&key)?,
            tls: tls::client_config(&home, None)?,
            home,
        })
    }

    /// A file of the CLI's own.
    pub fn state(&self, name: &str) -> PathBuf {
        self.home.state("cli").join(name)
    }

    pub fn sign<T>(&self, rpc: &str, message: T) -> Result<Request<T>> {
        access::signed(&self.key, &self.deployment, rpc, message)
    }

    pub fn channel(&self, service: Service) -> Channel {
        self.channel_at(service, self.config.address(&self.home, service))
    }

    pub fn channel_at(&self, service: Service, address: net::Address) -> Channel {
        net::channel(self.tls.clone(), service, address)
    }

    pub fn runner(&self) -> RunnerClient<Channel> {
        RunnerClient::new(self.channel(Service::Runner))
            .max_decoding_message_size(LARGE_MESSAGE_BYTES)
    }

    pub fn freeze(&self) -> FreezeClient<Channel> {
        FreezeClient::new(self.channel(Service::Freeze))
            .max_decoding_message_size(LARGE_MESSAGE_BYTES)
    }

    pub fn ledger(&self) -> LedgerClient<Channel> {
        LedgerClient::new(self.channel(Service::Ledger))
            .max_decoding_message_size(LARGE_MESSAGE_BYTES)
    }

    /// No run outlives its runner, so a stopped runner has none.
    pub async fn runs(&self, ended: bool) -> Result<Vec<Run>> {
        if local::pid(&self.home, Service::Runner).is_none() {
            return Ok(Vec::new());
        }
        let listed =
            within(QUICK, self.runner().list(self.sign("Runner/List", ListRequest { ended })?))
                .await;
        Ok(listed.context("the runner did not list its runs")?.runs)
    }

    pub async fn freeze_state(&self) -> Result<StateResponse> {
        Ok(within(QUICK, self.freeze().state(self.sign("Freeze/State", StateRequest {})?)).await?)
    }
}

/// The name that a new deployment knows its first person by.
pub fn user_name() -> String {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let passwd = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let listed = passwd
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid))
        .and_then(|line| line.split(':').next());
    listed
        .map(str::to_owned)
        .or_else(|| std::env::var("USER").ok())
        .unwrap_or_else(|| format!("uid-{uid}"))
}
