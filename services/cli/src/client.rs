//! A person's connections to a deployment.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use futures::future::{join_all, select_ok};
use prost::Message;
use redoubt_chassis::{
    certificate::Revocations, config::Config, files, home::Home, keys::SigningKey, live_runs, net,
    roster::Enrolment, signed_request, tls, trust, within,
};
use redoubt_model::identity::Service;
use redoubt_proto::{
    LARGE_MESSAGE_BYTES, ListRequest, Run, StateRequest, StateResponse,
    freeze_client::FreezeClient, ledger_client::LedgerClient, runner_client::RunnerClient,
};
use rustls::ClientConfig;
use tonic::{Request, transport::Channel};

use crate::{
    freeze,
    health::{self, Health},
    local, print,
};

const LEASE: &str = "lease_ms";
const REVOKED: &str = "revoked_certificates.json";
/// For news that can be done without.
const GLANCE: Duration = Duration::from_millis(500);
/// For what a service answers from memory.
pub const QUICK: Duration = Duration::from_secs(2);
pub const PATIENT: Duration = Duration::from_secs(15);

pub struct Client {
    pub home: Home,
    pub deployment: String,
    pub config: Config,
    pub key: SigningKey,
    tls: Arc<ClientConfig>,
    revoked: Revocations,
}

/// A connection to a runner, and which runner that must be, where that is known.
#[derive(Clone)]
pub struct Runner {
    pub api: RunnerClient<Channel>,
    pub enrolment: Option<Enrolment>,
}

impl Runner {
    fn new(channel: Channel, enrolment: Option<Enrolment>) -> Self {
        let api = RunnerClient::new(channel).max_decoding_message_size(LARGE_MESSAGE_BYTES);
        Self { api, enrolment }
    }
}

impl Client {
    /// Signs with `REDOUBT_KEY`, or with this home's own key.
    pub fn open(home: Home) -> Result<Self> {
        let key = own_key(&home);
        Self::with_key(home, key)
    }

    pub fn with_key(home: Home, key: PathBuf) -> Result<Self> {
        let config = Config::load(&home)?;
        let client = Self::with_config(home, key, config)?;
        let known =
            files::read(&client.state(REVOKED)).ok().and_then(|it| serde_json::from_str(&it).ok());
        known.into_iter().for_each(|known| client.distrust(&known));
        Ok(client)
    }

    /// For a command that only stops things, which no slip in the settings may block. The services
    /// read theirs when they started.
    pub fn for_stopping(home: Home, key: PathBuf) -> Result<Self> {
        let config = Config::load(&home).unwrap_or_else(|error| {
            print::note(&format!("{error:#}\nGoing on with the settings that can be read."));
            Config::salvage(&home)
        });
        Self::with_config(home, key, config)
    }

    fn with_config(home: Home, key: PathBuf, config: Config) -> Result<Self> {
        let deployment = trust::deployment_id(&home)?;
        Ok(Self {
            deployment,
            config,
            key: SigningKey::load(&key)?,
            revoked: Revocations::default(),
            tls: tls::client_config(&home, None)?,
            home,
        })
    }

    fn distrust(&self, revoked: &HashMap<String, String>) {
        for (order, service) in revoked {
            service
                .parse()
                .into_iter()
                .for_each(|service| self.revoked.add(service, order.clone()));
        }
    }

    /// So that this CLI gives nothing to whoever has a certificate that these orders have revoked.
    fn remember_revoked(&self, revoked: &HashMap<String, String>) {
        let before = self.revoked.all();
        self.distrust(revoked);
        let all = self.revoked.all();
        if all != before {
            let all = HashMap::<_, _>::from_iter(
                all.into_iter().map(|(service, order)| (order, service)),
            );
            let _ = files::replace(&self.state(REVOKED), serde_json::json!(all).to_string());
        }
    }

    /// As `freeze` last gave it, unless this home's settings have a longer one.
    pub fn lease(&self) -> Duration {
        let told = files::read(&self.state(LEASE)).ok().and_then(|it| it.parse().ok());
        Duration::from_millis(told.unwrap_or(0)).max(self.config.lease.0)
    }

    /// A file of the CLI's own.
    pub fn state(&self, name: &str) -> PathBuf {
        self.home.state("cli").join(name)
    }

    pub fn sign<T: Message>(&self, rpc: &str, message: T) -> Result<Request<T>> {
        self.sign_for(None, rpc, message)
    }

    /// So that the runner or the interlock that gets it cannot pass it to another.
    pub fn sign_for<T: Message>(
        &self,
        to: Option<&Enrolment>,
        rpc: &str,
        message: T,
    ) -> Result<Request<T>> {
        let to = to.filter(|it| !it.is_nameless()).map(|it| &*it.id);
        signed_request::sign(&self.key, &self.deployment, (rpc, to), message)
    }

    /// How it is named before anything is done to it.
    pub fn name(&self) -> String {
        let place = match self.home.is_remote() {
            true => format!("remote, at {}", self.addresses(Service::Freeze)[0]),
            false => format!("local, in {}", self.home.path().display()),
        };
        format!("Deployment {} ({place})", self.deployment)
    }

    pub fn addresses(&self, service: Service) -> Vec<net::Address> {
        self.config.addresses(&self.home, service)
    }

    /// To each replica.
    pub fn channels(&self, service: Service) -> Vec<Channel> {
        self.addresses(service).into_iter().map(|at| self.channel_at(service, at)).collect()
    }

    /// The first replica that is ready, or failing that one that answers, or else the first.
    pub async fn reach(&self, service: Service) -> Channel {
        let mut channels = self.channels(service);
        if channels.len() == 1 {
            return channels.remove(0);
        }
        let healths = join_all(channels.iter().map(health::of)).await;
        let best =
            (0..channels.len()).min_by_key(|place| healths[*place].min(Health::Unresponsive));
        channels.remove(best.unwrap_or(0))
    }

    pub fn channel_at(&self, service: Service, address: net::Address) -> Channel {
        net::channel(self.tls.clone(), self.revoked.clone(), service, address)
    }

    pub async fn ledger(&self) -> LedgerClient<Channel> {
        LedgerClient::new(self.reach(Service::Ledger).await)
            .max_decoding_message_size(LARGE_MESSAGE_BYTES)
    }

    pub fn runner(&self, runner: &Enrolment) -> Runner {
        Runner::new(self.channel_at(Service::Runner, runner.for_people()), Some(runner.clone()))
    }

    /// The one that the settings name. Several may be behind that address, unless it has joined.
    pub async fn default_runner(&self) -> Runner {
        let own = self.addresses(Service::Runner);
        let is_it = |it: &Enrolment| it.joined && own == [it.for_people()];
        Runner::new(self.reach(Service::Runner).await, freeze::roster(self).into_iter().find(is_it))
    }

    /// Those on the roster, as `freeze` has it now or else as it last did.
    pub async fn runners(&self) -> Vec<Enrolment> {
        let _ = tokio::time::timeout(GLANCE, self.freeze_state()).await;
        freeze::roster(self).into_iter().filter(|it| it.service == Service::Runner).collect()
    }

    /// The runs of each runner that answers, with that runner. It is an error if none does.
    async fn runs_by_runner(&self, ended: bool) -> Result<Vec<(Enrolment, Run)>> {
        let (mut runners, own) = (self.runners().await, self.addresses(Service::Runner));
        // No run outlives its runner, so one that is known to be stopped has none.
        if !self.home.is_remote() && local::pid(&self.home, Service::Runner).is_none() {
            runners.retain(|it| !own.contains(&it.for_people()));
        }
        let list = async |runner: &Enrolment| {
            let request = self.sign_for(Some(runner), "Runner/List", ListRequest { ended })?;
            let listed = within(QUICK, self.runner(runner).api.list(request)).await;
            let listed = listed.with_context(|| format!("{} did not list its runs", runner.id))?;
            anyhow::Ok(Vec::from_iter(listed.runs.into_iter().map(|run| (runner.clone(), run))))
        };
        let (mut runs, mut failures) = (Vec::new(), Vec::new());
        for listed in join_all(runners.iter().map(list)).await {
            match listed {
                Ok(listed) => runs.extend(listed),
                Err(error) => failures.push(error),
            }
        }
        if failures.len() == runners.len()
            && let Some(error) = failures.pop()
        {
            return Err(error);
        }
        failures.iter().for_each(|error| print::note(&print::explain(error)));
        if self.home.is_remote() {
            let _ = failures.is_empty().then(|| live_runs::reset(&self.home));
            runs.iter()
                .filter(|(_, run)| run.state != "ended")
                .for_each(|(_, run)| self.remember(run));
        }
        Ok(runs)
    }

    pub async fn runs(&self, ended: bool) -> Result<Vec<Run>> {
        Ok(self.runs_by_runner(ended).await?.into_iter().map(|(_, run)| run).collect())
    }

    /// So that a remote run can be frozen by its id while its runner does not answer.
    pub fn remember(&self, run: &Run) {
        if let (true, Ok(scope)) =
            (self.home.is_remote(), run.scope.parse::<redoubt_model::scope::Scope>())
            && scope.segments().last() == Some(&run.id)
        {
            let _ = live_runs::add(&self.home, &run.id, &scope);
        }
    }

    pub async fn runner_of(&self, run: &str) -> Result<RunnerClient<Channel>> {
        if let [only] = &self.runners().await[..] {
            return Ok(self.runner(only).api);
        }
        match self.runs_by_runner(true).await?.iter().find(|(_, known)| known.id == run) {
            Some((runner, _)) => Ok(self.runner(runner).api),
            None => {
                bail!("no runner that answers knows {run:?}; `redoubt ps --all` lists the runs")
            }
        }
    }

    pub async fn freeze_state_at(&self, replica: Channel) -> Result<StateResponse> {
        let mut replica = FreezeClient::new(replica).max_decoding_message_size(LARGE_MESSAGE_BYTES);
        Ok(within(QUICK, replica.state(self.sign("Freeze/State", StateRequest {})?)).await?)
    }

    /// From whichever replica answers first.
    pub async fn freeze_state(&self) -> Result<StateResponse> {
        let ask = |replica| Box::pin(self.freeze_state_at(replica));
        let (state, _) = select_ok(self.channels(Service::Freeze).into_iter().map(ask)).await?;
        freeze::remember_roster(self, &state.roster);
        self.remember_revoked(&state.revoked_certificates);
        if Duration::from_millis(state.lease_ms) != self.lease() {
            let _ = files::replace(&self.state(LEASE), state.lease_ms.to_string());
        }
        Ok(state)
    }
}

/// The key for everything but the emergency role.
pub fn own_key(home: &Home) -> PathBuf {
    std::env::var_os("REDOUBT_KEY").map_or_else(|| home.user_key(), PathBuf::from)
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
