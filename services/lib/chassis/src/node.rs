//! One running service: its identity, its connections, its health and its end.

use std::{
    collections::HashMap,
    fs::File,
    io::Write,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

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

use crate::{
    access::Authorise,
    config::{Config, Serving},
    files,
    home::Home,
    metrics::Metrics,
    net::{self, Address},
    random_hex,
    recorder::Recorder,
    renewal,
    replicas::Replicas,
    taken::Taken,
    telemetry::{self, Traces},
    tls::{self, Presented},
    trust::{self, Trust},
};

pub struct Node {
    pub service: Service,
    /// Tells this copy of the service from its replicas, and outlasts restarts.
    pub instance: String,
    pub home: Home,
    pub config: Config,
    pub serving: Serving,
    /// Where other services reach this replica.
    pub address: Address,
    pub trust: Trust,
    pub recorder: Recorder,
    pub traces: Traces,
    pub metrics: Arc<Metrics>,
    pub taken_requests: Taken,
    /// Given by every service but `freeze`.
    pub is_leased: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    pub(crate) presented: Arc<Presented>,
    tls: Arc<ClientConfig>,
    channels: Mutex<HashMap<(Service, Address), Channel>>,
    health: HealthReporter,
    logs: Mutex<Option<telemetry::Logs>>,
    /// Locked for as long as the process lives.
    _pid_file: File,
}

impl Node {
    pub async fn start(service: Service, home: Home) -> Result<Arc<Self>> {
        let config = Config::load(&home)?;
        let logs = telemetry::start_logs(config.log_format);
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

        let (trust, address) = (Trust::load(&home)?, config.address(&home, service)?);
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
        let (presented, metrics) = (Presented::load(&home, service)?, Metrics::new());
        let (own, tls) = (presented.clone(), tls::presenting(&home, Some(presented.clone()))?);
        metrics.gauge(
            "certificate_expiry_seconds",
            "When this certificate ends, since 1970",
            move || own.0.read().expires.as_second(),
        );
        let ledgers = config.addresses(&home, Service::Ledger).into_iter();
        let ledgers = ledgers
            .map(|at| net::channel(tls.clone(), trust.certificates.clone(), Service::Ledger, at))
            .collect();
        let node = Self {
            service,
            serving: config.serve.get(&service).cloned().unwrap_or_default(),
            address,
            recorder: Recorder::start(&state, &instance, Replicas::new(ledgers, 0), &metrics)?,
            traces: Traces::start(&config, service, &instance)?,
            metrics,
            presented,
            taken_requests: Taken::new(state.join("requests")),
            is_leased: OnceLock::new(),
            instance,
            home,
            config,
            trust,
            tls,
            channels: Mutex::default(),
            health: HealthReporter::new(),
            logs: Mutex::new(Some(logs)),
            _pid_file: pid_file,
        };
        node.set_ready(false).await;
        Ok(Arc::new(node))
    }

    /// As the roster has it.
    pub fn id(&self) -> String {
        format!("{}-{}", self.service, self.instance)
    }

    pub fn state(&self) -> PathBuf {
        self.home.state(self.service.name())
    }

    /// To each replica of a service, in the order of the settings.
    pub fn channels(&self, service: Service) -> Vec<Channel> {
        let addresses = self.config.addresses(&self.home, service).into_iter();
        addresses.map(|address| self.channel_at(service, address)).collect()
    }

    pub fn replicas(&self, service: Service) -> Replicas {
        Replicas::new(self.channels(service), 0)
    }

    pub fn channel_at(&self, service: Service, address: Address) -> Channel {
        let connect = || self.new_channel(service, address.clone());
        self.channels.lock().entry((service, address.clone())).or_insert_with(connect).clone()
    }

    /// With a connection of its own, which a load balancer may give to another replica.
    pub fn new_channel(&self, service: Service, address: Address) -> Channel {
        net::channel(self.tls.clone(), self.trust.certificates.clone(), service, address)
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
        let address = self.serving.listen.as_ref().unwrap_or(&self.address);
        let setting = |key| format!("change serve.{}.{key}", self.service);
        let connections =
            net::listen(tls::server_config(&self.home, self.presented.clone())?, address)
                .await
                .with_context(|| format!("cannot listen on {address}; {}", setting("listen")))?;
        if let Some(address) = self.serving.metrics {
            self.metrics.clone().serve(address).await.with_context(|| setting("metrics"))?;
        }
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(redoubt_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let routes =
            routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?);
        let health = HealthServer::new(HealthService::from_health_reporter(self.health.clone()));
        let node = self.clone();
        let server = Server::builder()
            .initial_stream_window_size(net::STREAM_WINDOW)
            .initial_connection_window_size(net::CONNECTION_WINDOW)
            .max_frame_size(net::FRAME_BYTES)
            // A freeze resets many streams at once, which must not close the connection under
            // other runs.
            .http2_max_pending_accept_reset_streams(Some(1 << 16))
            .http2_max_local_error_reset_streams(None)
            .layer(tower::layer::layer_fn(move |inner| Authorise { node: node.clone(), inner }))
            .add_routes(routes.add_service(health))
            .serve_with_incoming(connections);
        tracing::info!("{} is listening on {address}", self.service);
        let ending = async {
            let is_replaced = tokio::select! {
                _ = terminate.recv() => false,
                _ = interrupt.recv() => false,
                () = renewal::until_replaced(self) => true,
            };
            wind_down.await;
            tokio::join!(self.recorder.close(), self.traces.flush());
            self.logs.lock().take();
            ensure!(
                !is_replaced,
                "its certificate was revoked, and it must start again with its new one"
            );
            Ok(())
        };
        tokio::select! {
            served = server => Ok(served?),
            ended = ending => ended,
            () = trust::record_edits(self) => Ok(()),
            () = renewal::renew_for_ever(self) => Ok(()),
        }
    }
}

/// The CLI sees that a service is alive by briefly trying this lock, so one miss proves nothing.
async fn claim(home: &Home, service: Service) -> Result<File> {
    files::make_private_dir(&home.run())?;
    let mut file =
        File::options().create(true).write(true).truncate(false).open(home.pid_file(service))?;
    let mut tries = 0;
    while file.try_lock().is_err() {
        tries += 1;
        ensure!(tries < 100, "{service} is already running in {}", home.path().display());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    // Over the old number, so that a full disk does not keep a service from starting.
    file.write_all(format!("{:<10}\n", std::process::id()).as_bytes())?;
    Ok(file)
}
