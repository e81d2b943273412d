//! One running service: its identity, its connections, its health and its end.

use std::{collections::HashMap, fs::File, io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use redoubt_model::identity::Service;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::ClientConfig;
use tokio::signal::unix::{SignalKind, signal};
use tonic::{
    service::Routes,
    transport::{Channel, Server},
};
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tracing_subscriber::EnvFilter;

use crate::{
    access::Authorise,
    config::Config,
    files,
    home::Home,
    net::{self, Address},
    random_hex,
    recorder::Recorder,
    tls,
    trust::Trust,
};

pub struct Node {
    pub service: Service,
    /// Tells this copy of the service from its replicas, and outlasts restarts.
    pub instance: String,
    pub home: Home,
    pub config: Config,
    pub trust: Trust,
    pub recorder: Recorder,
    tls: Arc<ClientConfig>,
    channels: Mutex<HashMap<(Service, Address), Channel>>,
    health: HealthReporter,
    /// Locked for as long as the process lives.
    _pid_file: File,
}

impl Node {
    pub async fn start(service: Service, home: Home) -> Result<Arc<Self>> {
        let filter =
            EnvFilter::try_from_env("REDOUBT_LOG").unwrap_or_else(|_| "warn,redoubt=info".into());
        let _ = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_ansi(false)
            .with_writer(std::io::stderr)
            .try_init();
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

        let (trust, config) = (Trust::load(&home)?, Config::load(&home)?);
        let pid_file = claim(&home, service).await?;
        let state = home.state(service.name());
        let instance = match files::read_if_present(&state.join("instance"))? {
            Some(instance) => instance,
            None => {
                let instance = random_hex(4);
                files::replace(&state.join("instance"), &instance)?;
                instance
            }
        };
        let tls = tls::client_config(&home, Some(service))?;
        let ledger =
            net::channel(tls.clone(), Service::Ledger, config.address(&home, Service::Ledger));
        let node = Self {
            service,
            recorder: Recorder::start(&state, &instance, ledger)?,
            instance,
            home,
            config,
            trust,
            tls,
            channels: Mutex::default(),
            health: HealthReporter::new(),
            _pid_file: pid_file,
        };
        node.set_ready(false).await;
        Ok(Arc::new(node))
    }

    pub fn state(&self) -> PathBuf {
        self.home.state(self.service.name())
    }

    pub fn address(&self) -> Address {
        self.config.address(&self.home, self.service)
    }

    pub fn channel(&self, service: Service) -> Channel {
        self.channel_at(service, self.config.address(&self.home, service))
    }

    pub fn channel_at(&self, service: Service, address: Address) -> Channel {
        let connect = || net::channel(self.tls.clone(), service, address.clone());
        self.channels.lock().entry((service, address.clone())).or_insert_with(connect).clone()
    }

    /// What the health check answers: whether the service can do its job now.
    pub async fn set_ready(&self, ready: bool) {
        self.set_health("", ready).await;
    }

    /// A health check by name, for a fault that waiting will not cure.
    pub async fn set_health(&self, check: &str, good: bool) {
        let status = if good { ServingStatus::Serving } else { ServingStatus::NotServing };
        self.health.set_service_status(check, status).await;
    }

    /// Serves until SIGTERM or SIGINT, and on while `wind_down` runs. Open calls are then cut, not
    /// waited for: a stream can last for ever.
    pub async fn serve(
        self: &Arc<Self>,
        routes: Routes,
        wind_down: impl Future<Output = ()>,
    ) -> Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let address = self.address();
        let connections = net::listen(tls::server_config(&self.home, self.service)?, &address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        let health = HealthServer::new(HealthService::from_health_reporter(self.health.clone()));
        let node = self.clone();
        let server = Server::builder()
            .initial_stream_window_size(net::STREAM_WINDOW)
            .initial_connection_window_size(net::CONNECTION_WINDOW)
            // A freeze resets many streams at once, which must not close the connection under
            // other runs.
            .http2_max_pending_accept_reset_streams(Some(1 << 16))
            .http2_max_local_error_reset_streams(None)
            .layer(tower::layer::layer_fn(move |inner| Authorise { node: node.clone(), inner }))
            .add_routes(routes.add_service(health))
            .serve_with_incoming(connections);
        tracing::info!("{} is listening on {address}", self.service);
        let ending = async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            wind_down.await;
            self.recorder.close().await;
        };
        tokio::select! {
            served = server => Ok(served?),
            () = ending => Ok(()),
            () = self.trust.follow_emergency_keys() => Ok(()),
        }
    }
}

/// The CLI sees that a service is alive by briefly trying this lock, so one miss proves nothing.
async fn claim(home: &Home, service: Service) -> Result<File> {
    files::make_private_dir(&home.run())?;
    let mut file = File::options().create(true).append(true).open(home.pid_file(service))?;
    let mut tries = 0;
    while file.try_lock().is_err() {
        tries += 1;
        ensure!(tries < 100, "{service} is already running in {}", home.path().display());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    file.set_len(0)?;
    file.write_all(format!("{}\n", std::process::id()).as_bytes())?;
    Ok(file)
}
