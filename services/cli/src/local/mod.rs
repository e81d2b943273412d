//! A deployment on this machine: a private Postgres, and each service as a process of its own.

mod daemon;
mod postgres;
mod supervisor;

use std::{
    fs::{self, File},
    path::Path,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use futures::future::{join_all, try_join_all};
use redoubt_chassis::{config::Config, files, home::Home, provision::ensure_provisioned, trust};
use redoubt_model::identity::Service;
use rustix::process::Signal;
use serde_json::json;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

pub use self::{
    daemon::in_own_cgroup,
    postgres::{
        Programs, ensure_running as ensure_postgres, pid as postgres_pid,
        socket_folder as postgres_socket_folder,
    },
    supervisor::supervise,
};
use crate::{
    client::{Client, user_name},
    freeze,
    health::{self, Health},
    print::{self, Printer},
};

const START_LIMIT: Duration = Duration::from_secs(20);
const LOCK_LIMIT: Duration = Duration::from_secs(180);
/// A service that has been silent for this long is not just busy.
const HUNG_AFTER: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(10);

/// A running service holds a lock on its file, so a stale or reused number is never believed.
pub fn pid(home: &Home, service: Service) -> Option<i32> {
    pid_in(&home.pid_file(service))
}

fn pid_in(path: &Path) -> Option<i32> {
    File::open(path).ok()?.try_lock_shared().err()?;
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Whether it runs in another PID namespace, so that its `pid` must not be signalled from here.
pub fn runs_elsewhere(home: &Home, service: Service) -> bool {
    // The lock is looked at again, since the service may have ended meanwhile.
    pid(home, service)
        .is_some_and(|own| daemon::is_another_process(own, &["serve", service.name()]))
        && pid(home, service).is_some()
}

/// A home that is enrolled with a deployment elsewhere never starts one of its own.
pub fn require_local(home: &Home) -> Result<()> {
    ensure!(
        !home.is_remote(),
        "{} belongs to a deployment that is started and stopped elsewhere, as with docker compose. \
         For a local one, set REDOUBT_HOME to another folder",
        home.path().display()
    );
    Ok(())
}

fn lock_file(home: &Home) -> Result<File> {
    files::make_private_dir(&home.run())?;
    Ok(File::options().create(true).append(true).open(home.run().join("up.lock"))?)
}

/// One `up` or `down` at a time.
pub async fn lock(home: &Home) -> Result<File> {
    let (file, deadline) = (lock_file(home)?, Instant::now() + LOCK_LIMIT);
    while file.try_lock().is_err() {
        ensure!(
            Instant::now() < deadline,
            "another `redoubt up` or `down` has been at work in {} for minutes",
            home.path().display()
        );
        sleep(POLL).await;
    }
    Ok(file)
}

/// As `up`, at almost no cost when everything is running.
pub async fn ensure_up(home: Home) -> Result<Client> {
    let running = Service::ALL.iter().all(|service| pid(&home, *service).is_some())
        && postgres_pid(&home).is_some();
    if !home.is_remote() && (!running || lock_file(&home)?.try_lock_shared().is_err()) {
        return up(home).await;
    }
    let client = Client::open(home)?;
    if !client.home.is_remote()
        && client.config.restart
        && supervisor::own_pid(&client.home).is_none()
    {
        return up(client.home).await;
    }
    freeze::resend_kept(&client).await?;
    Ok(client)
}

/// `ours` is its process, if this command has started it.
async fn await_ready(
    client: &Client,
    service: Service,
    ours: Option<&JoinHandle<()>>,
    deadline: Instant,
) -> Result<()> {
    let (home, mut last_heard) = (&client.home, Instant::now());
    loop {
        match health::of(&client.channel_at(service, client.config.address(home, service)?)).await {
            Health::Running => return Ok(()),
            Health::Refusing => {
                print::note(
                    "the ledger takes no records, since the database contradicts it; run `redoubt audit verify`, or after a restore, `redoubt restore --accept`",
                );
                return Ok(());
            }
            Health::Waiting => last_heard = Instant::now(),
            Health::Unresponsive | Health::Stopped => {}
        }
        if ours.is_none()
            && last_heard.elapsed() > HUNG_AFTER
            && let Some(pid) = pid(home, service)
            && !runs_elsewhere(home, service)
        {
            bail!(
                "{service} does not answer. `kill -9 {pid}` ends it; then run `redoubt up` again"
            );
        }
        let exited = ours.is_some_and(JoinHandle::is_finished);
        if exited && pid(home, service).is_none() || Instant::now() > deadline {
            bail!("{service} did not become ready. {}", daemon::last_words(home, service.name()));
        }
        sleep(POLL).await;
    }
}

/// Starts what is not running, and waits until all of it is ready.
pub async fn up(home: Home) -> Result<Client> {
    require_local(&home)?;
    let _lock = lock(&home).await?;
    Config::load(&home)?;
    let is_older = !home.trust().join(trust::MONITOR).exists();
    ensure!(
        !is_older || Service::ALL.iter().all(|it| pid(&home, *it).is_none()),
        "the services that are running are of an older Redoubt. `redoubt down` stops them and ends their runs; then give this command again"
    );
    ensure_provisioned(&home, &user_name())?;
    let client = Client::open(home)?;
    let stopped = Service::ALL.into_iter().filter(|service| pid(&client.home, *service).is_none());
    // Before Postgres, which the stop does not need.
    let started = stopped
        .map(|service| Ok((service, daemon::serve(&client.home, service)?)))
        .collect::<Result<Vec<_>>>()?;
    postgres::ensure_running(&client.home).await?;

    let deadline = Instant::now() + START_LIMIT;
    let ready = |service: Service| {
        let ours = started.iter().find(|(own, _)| *own == service).map(|(_, daemon)| daemon);
        await_ready(&client, service, ours, deadline)
    };
    // Everything else waits for these two, so a fault in one is the cause to report.
    let (first, rest): (Vec<_>, Vec<_>) =
        Service::ALL.into_iter().partition(|it| matches!(it, Service::Freeze | Service::Ledger));
    for stage in [first, rest] {
        try_join_all(stage.into_iter().map(&ready)).await?;
    }
    if client.config.restart {
        supervisor::ensure_running(&client.home).await?;
    }
    freeze::resend_kept(&client).await?;
    // For the roster that comes with it.
    let _ = client.freeze_state().await;
    Ok(client)
}

/// Returns whether anything was running.
pub async fn stop_all(home: &Home) -> Result<bool> {
    if !home.run().exists() {
        return Ok(false);
    }
    let _lock = lock(home).await?;
    ensure!(
        !Service::ALL.iter().any(|service| runs_elsewhere(home, *service)),
        "the services were started in another PID namespace, such as a container's. Run `redoubt down` there"
    );
    let supervisor = || {
        supervisor::own_pid(home).filter(|own| !daemon::is_another_process(*own, &["supervise"]))
    };
    daemon::stop(supervisor, Signal::TERM, Duration::from_secs(6)).await?;
    let mut any = false;
    // In this order, so that each one's last records reach the ledger.
    let stages: [&[Service]; 5] = [
        &[Service::Runner, Service::Monitor],
        &[Service::Gateway, Service::Egress, Service::Release],
        &[Service::Quota],
        &[Service::Freeze],
        &[Service::Ledger],
    ];
    for stage in stages {
        let stop = |service: &'static Service| {
            daemon::stop(|| pid(home, *service), Signal::TERM, Duration::from_secs(6))
        };
        any |= join_all(stage.iter().map(stop))
            .await
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .contains(&true);
    }
    Ok(daemon::stop(|| postgres_pid(home), Signal::INT, Duration::from_secs(30)).await? || any)
}

pub async fn down(home: &Home, out: Printer) -> Result<()> {
    require_local(home)?;
    let was_up = stop_all(home).await?;
    let text = if was_up { "Redoubt is down" } else { "Nothing was running" };
    Ok(out.result(json!({ "home": home.path().to_string_lossy(), "was_up": was_up }), || {
        format!("{text} in {}.", home.path().display())
    })?)
}
