//! The container backend. Docker makes and pauses a run's containers; all else, its end included,
//! goes through init's socket, so that a daemon which hangs cannot keep a run alive.

mod daemon;
pub mod plan;

use std::{
    collections::HashMap,
    fs::{self, Permissions},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::PathBuf,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bollard::query_parameters::CreateContainerOptionsBuilder;
use parking_lot::Mutex;
use redoubt_chassis::{net::ShortFolder, random_hex};
use redoubt_init::protocol::CONTAINER_SOCKET;
use redoubt_model::profile::Limits;
use tokio::{
    net::UnixListener,
    sync::{Semaphore, oneshot, watch},
    time::timeout,
};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::daemon::{Daemon, Image};
use crate::{
    cgroup::{self, DEFAULT_MEMORY_BYTES, DEFAULT_PROCESSES},
    host::Host,
    view::View,
};

/// A pause that Docker has not confirmed by then becomes an end.
pub const PAUSE_LIMIT: Duration = Duration::from_secs(2);
const DIAL_LIMIT: Duration = Duration::from_secs(20);

/// One run's containers: its workload's, and one for each tool server.
pub struct Containers {
    daemon: Arc<Daemon>,
    pub image: Image,
    run: String,
    pub user: plan::User,
    /// Docker cannot limit containers together, so each gets an equal share of the run's limits.
    shares: u32,
    free_shares: Arc<Semaphore>,
    pub memory_bytes: Option<u64>,
    pub processes: Option<u32>,
    /// Of each period.
    cpu_micros: Option<u64>,
    /// That of the containers which have been looked at, each by its name.
    cpu_times: Mutex<HashMap<String, Duration>>,
    memory_peak: Mutex<Option<u64>>,
    live: Mutex<Vec<Weak<Container>>>,
    to_pause: watch::Sender<bool>,
    /// Cancelled when Docker has failed to pause or unpause one.
    pub out_of_hand: CancellationToken,
    over: CancellationToken,
    /// Remembered, since a container's cgroup goes with it.
    out_of_memory: AtomicBool,
    refused_a_process: AtomicBool,
}

/// Dropping it has Docker remove the container.
pub struct Container {
    name: String,
    paused: Arc<AtomicBool>,
    /// Its own `/sys/fs/cgroup`, as init opened it.
    pub cgroup: OnceLock<std::os::fd::OwnedFd>,
    _removal: DropGuard,
}

impl Container {
    fn cgroup_folder(&self) -> Option<PathBuf> {
        Some(format!("/proc/self/fd/{}", self.cgroup.get()?.as_raw_fd()).into())
    }
}

impl Containers {
    /// A limit that the profile writes is enforced or refused. A built-in default is best effort.
    pub fn new(
        (daemon, image): (Arc<Daemon>, Image),
        run: &str,
        view: &View,
        limits: &Limits,
        sandboxes: u32,
    ) -> Result<Self> {
        let asked = [
            ("memory", limits.memory.is_some(), daemon.limits_memory),
            ("processes", limits.processes.is_some(), daemon.limits_processes),
            ("cpus", limits.cpus.is_some(), daemon.limits_cpus),
        ];
        for (key, written, supported) in asked {
            ensure!(
                supported || !written,
                "limits.{key} cannot be enforced by this Docker daemon; `docker info` says why"
            );
        }
        let memory = limits.memory.map_or(DEFAULT_MEMORY_BYTES, |size| size.0);
        let processes = limits.processes.map_or(DEFAULT_PROCESSES, Into::into);
        ensure!(
            processes >= sandboxes,
            "limits.processes must be at least {sandboxes}: one for each container"
        );
        Ok(Self {
            run: run.to_owned(),
            user: plan::user_for(view),
            shares: sandboxes,
            free_shares: Arc::new(Semaphore::new(sandboxes as usize)),
            memory_bytes: daemon.limits_memory.then_some(memory),
            processes: daemon.limits_processes.then_some(processes),
            cpu_micros: limits.cpus.map(|it| it.0 * cgroup::CPU_PERIOD_MICROS / 1000),
            cpu_times: Mutex::default(),
            memory_peak: Mutex::default(),
            live: Mutex::default(),
            to_pause: watch::Sender::new(false),
            out_of_hand: CancellationToken::new(),
            over: CancellationToken::new(),
            out_of_memory: AtomicBool::new(false),
            refused_a_process: AtomicBool::new(false),
            daemon,
            image,
        })
    }

    /// Starts a container, and gives the socket that its init has dialled.
    pub async fn start(
        &self,
        host: &Host,
        view: &View,
    ) -> Result<(Arc<Container>, std::os::unix::net::UnixStream)> {
        let share = timeout(DIAL_LIMIT, self.free_shares.clone().acquire_owned()).await;
        let share =
            share.context("the run already has a container for each of its tool servers")??;
        // Gone before the workload starts, so that it finds no socket to dial.
        let folder = tempfile::tempdir_in(&host.sockets)?;
        let short = ShortFolder::open(folder.path())?;
        let socket = short.path().join(CONTAINER_SOCKET);
        let listener = UnixListener::bind(&socket)?;
        fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755))?;

        let body = self.describe(view, &host.init, folder.path())?;
        let (name, over) =
            (format!("redoubt-{}-{}", self.run, random_hex(3)), self.over.child_token());
        let (paused, (started, has_started)) =
            (Arc::new(AtomicBool::new(false)), oneshot::channel());
        let container = Arc::new(Container {
            name: name.clone(),
            paused: paused.clone(),
            cgroup: OnceLock::new(),
            _removal: over.clone().drop_guard(),
        });
        let (daemon, to_pause, out_of_hand) =
            (self.daemon.clone(), self.to_pause.subscribe(), self.out_of_hand.clone());
        // In a task, so that whatever is made is removed even if this call is dropped.
        tokio::spawn(async move {
            let make = async {
                let options = CreateContainerOptionsBuilder::new().name(&name).build();
                daemon.api.create_container(Some(options), body).await?;
                daemon.api.start_container(&name, None).await
            };
            let _ = started.send(make.await);
            if over.run_until_cancelled(follow(&daemon, &name, to_pause, &paused)).await.is_some() {
                out_of_hand.cancel();
            }
            daemon.remove(&name).await;
            drop(share);
        });
        has_started.await?.context("Docker did not start the container")?;
        let dialled = timeout(DIAL_LIMIT, listener.accept()).await;
        let (control, _) = dialled
            .context("the container's init did not dial the runner; is Docker on this host?")??;
        let mut live = self.live.lock();
        live.retain(|it| it.strong_count() > 0);
        live.push(Arc::downgrade(&container));
        Ok((container, control.into_std()?))
    }

    fn live(&self) -> Vec<Arc<Container>> {
        self.live.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn set_paused(&self, paused: bool) {
        self.to_pause.send_replace(paused);
    }

    pub fn is_paused(&self) -> bool {
        *self.to_pause.borrow() && self.live().iter().all(|it| it.paused.load(SeqCst))
    }

    /// Only a paused container needs this to end, and that one is doing nothing meanwhile.
    pub fn kill(&self) {
        let _ = (self.ran_out_of_memory(), self.refused_a_process(), self.memory_peak());
        self.over.cancel();
    }

    /// `files` has the names on cgroup v2 and on v1.
    fn has_counted(&self, seen: &AtomicBool, files: [&str; 2], key: &str) -> bool {
        let counted = |container: &Arc<Container>| {
            container
                .cgroup_folder()
                .is_some_and(|it| files.iter().any(|file| cgroup::count(&it, file, key) > 0))
        };
        seen.fetch_or(self.live().iter().any(counted), SeqCst);
        seen.load(SeqCst)
    }

    /// `None` if a container's time cannot be read and never could be.
    pub fn cpu_time(&self) -> Option<Duration> {
        let mut times = self.cpu_times.lock();
        for container in self.live() {
            let Some(folder) = container.cgroup_folder() else { continue };
            let on_v1 =
                || cgroup::number(&folder, &["cpuacct/cpuacct.usage"]).map(Duration::from_nanos);
            match cgroup::cpu_time(&folder).or_else(on_v1) {
                Some(time) => _ = times.insert(container.name.clone(), time),
                // A container that has ended has no files left, and no processes.
                None if ["cgroup.procs", "pids/cgroup.procs"]
                    .iter()
                    .any(|it| folder.join(it).exists())
                    && !times.contains_key(&container.name) =>
                {
                    return None;
                }
                None => {}
            }
        }
        Some(times.values().sum())
    }

    /// Of the container that has had the most.
    pub fn memory_peak(&self) -> Option<u64> {
        let own = |it: &Arc<Container>| {
            cgroup::number(
                &it.cgroup_folder()?,
                &["memory.peak", "memory/memory.max_usage_in_bytes"],
            )
        };
        let mut peak = self.memory_peak.lock();
        *peak = self.live().iter().filter_map(own).chain(*peak).max();
        *peak
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.has_counted(
            &self.out_of_memory,
            ["memory.events", "memory/memory.oom_control"],
            "oom_kill",
        )
    }

    pub fn refused_a_process(&self) -> bool {
        self.has_counted(&self.refused_a_process, ["pids.events", "pids/pids.events"], "max")
    }
}

/// Keeps a container paused or not, as its run wants. Returns only if Docker fails to.
async fn follow(
    daemon: &Daemon,
    name: &str,
    mut wanted: watch::Receiver<bool>,
    paused: &AtomicBool,
) {
    loop {
        let pause = !paused.load(SeqCst);
        if wanted.wait_for(|wanted| *wanted == pause).await.map(drop).is_err() {
            return;
        }
        let done = if pause {
            timeout(PAUSE_LIMIT, daemon.api.pause_container(name)).await
        } else {
            paused.store(false, SeqCst);
            Ok(daemon.api.unpause_container(name).await)
        };
        match done {
            Ok(Ok(())) => paused.store(pause, SeqCst),
            // It has ended by itself.
            Ok(Err(error)) if matches!(daemon::status_of(&error), Some(404 | 409)) => {
                paused.store(pause, SeqCst)
            }
            _ => return,
        }
    }
}
