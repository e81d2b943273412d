//! Starts again whichever local service dies, and Postgres. Compose and systemd do that for theirs.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::Write,
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use futures::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use redoubt_chassis::{config::Config, home::Home, net, random_hex, tls, within};
use redoubt_model::{
    identity::Service,
    record::{Record, kind},
    scope::Scope,
};
use redoubt_proto::{AppendRequest, ledger_client::LedgerClient};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::{POLL, START_LIMIT, daemon, lock_file, pid, pid_in, postgres};

const NAME: &str = "supervisor";
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// The pause after a start doubles up to this, until the service has lasted as long.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const CALL_LIMIT: Duration = Duration::from_secs(5);
const MAX_UNRECORDED: usize = 1000;

fn pid_file(home: &Home) -> PathBuf {
    home.run().join(format!("{NAME}.pid"))
}

pub fn own_pid(home: &Home) -> Option<i32> {
    pid_in(&pid_file(home))
}

/// Until a process that was just started holds its pid file, or has ended.
async fn await_pid(started: &JoinHandle<()>, pid: impl Fn() -> Option<i32>) {
    let deadline = Instant::now() + START_LIMIT;
    while pid().is_none() && !started.is_finished() && Instant::now() < deadline {
        sleep(POLL).await;
    }
}

/// For whoever holds the home's lock, so that `down` is sure to find it.
pub async fn ensure_running(home: &Home) -> Result<()> {
    if own_pid(home).is_none() {
        let started = daemon::start(home, NAME, &[daemon::program()?, "supervise".into()])?;
        await_pid(&started, || own_pid(home)).await;
    }
    Ok(())
}

struct Supervisor {
    home: Home,
    unrecorded: Mutex<VecDeque<Record>>,
}

impl Supervisor {
    /// `None` stands for Postgres.
    fn pid(&self, part: Option<Service>) -> Option<i32> {
        part.map_or_else(|| postgres::pid(&self.home), |service| pid(&self.home, service))
    }

    async fn start(&self, part: Option<Service>) -> Result<()> {
        let Some(service) = part else { return postgres::ensure_running(&self.home).await };
        await_pid(&daemon::serve(&self.home, service)?, || self.pid(part)).await;
        Ok(())
    }

    async fn watch(&self, part: Option<Service>) {
        let (name, mut pause, mut started) =
            (part.map_or("postgres", Service::name), LOOK_INTERVAL, Instant::now());
        loop {
            sleep(LOOK_INTERVAL).await;
            if self.pid(part).is_some() {
                continue;
            }
            // Shared, so that a Postgres which is slow to recover does not keep `freeze` waiting.
            let turn = lock_file(&self.home).ok().filter(|it| it.try_lock_shared().is_ok());
            if turn.is_none() || self.pid(part).is_some() {
                continue;
            }
            pause = if started.elapsed() > LONGEST_PAUSE * 2 {
                LOOK_INTERVAL
            } else {
                LONGEST_PAUSE.min(pause * 2)
            };
            started = Instant::now();
            if let Err(error) = self.start(part).await {
                eprintln!("{name} did not start again: {error:#}");
            }
            drop(turn);
            if let Some(pid) = self.pid(part) {
                let record = Record::new(
                    format!("restart-{}", random_hex(8)),
                    Timestamp::now(),
                    kind::RESTART,
                    name,
                );
                let mut unrecorded = self.unrecorded.lock();
                unrecorded.truncate(MAX_UNRECORDED - 1);
                unrecorded.push_back(record.by(NAME, &Scope::ALL).with("pid", pid));
            }
            sleep(pause).await;
        }
    }

    /// It has no certificate of its own, and uses that of the other watcher.
    async fn record(&self, record: Record) -> Result<()> {
        let (tls, config) =
            (tls::client_config(&self.home, Some(Service::Monitor))?, Config::load(&self.home)?);
        let address = config.address(&self.home, Service::Ledger)?;
        let mut ledger =
            LedgerClient::new(net::channel(tls, Default::default(), Service::Ledger, address));
        Ok(within(CALL_LIMIT, ledger.append(AppendRequest { records: vec![record.into()] }))
            .await
            .map(drop)?)
    }

    /// Until the home is removed.
    async fn record_all(&self) {
        while own_pid(&self.home) == Some(std::process::id() as i32) {
            let first = self.unrecorded.lock().front().cloned();
            match first {
                Some(record) if self.record(record.clone()).await.is_ok() => {
                    drop(self.unrecorded.lock().pop_front())
                }
                _ => sleep(LOOK_INTERVAL / 2).await,
            }
        }
    }
}

pub async fn supervise(home: Home) -> Result<()> {
    let _ = fs::remove_file(pid_file(&home));
    let mut own = File::create(pid_file(&home))?;
    writeln!(own, "{}", std::process::id())?;
    own.lock()?;
    let supervisor = Supervisor { home, unrecorded: Mutex::default() };
    let parts = Service::ALL.map(Some).into_iter().chain([None]);
    tokio::select! {
        biased;
        () = supervisor.record_all() => {}
        _ = join_all(parts.map(|part| supervisor.watch(part))) => {}
    }
    Ok(())
}
