//! The limits that the kernel does not keep: processor time, the growth of host folders, and GPUs.
//! Each is sampled, ends the run once it is passed, and ends it too if it cannot be measured.

mod disk;
mod floor;
mod gpu;

use std::{
    collections::{BTreeMap, VecDeque},
    future::pending,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use redoubt_chassis::{Node, within};
use redoubt_model::{
    amount::{Size, Span},
    freeze::{OrderId, Verdict},
    identity::Service,
    profile::Profile,
};
use redoubt_proto::{LimitReached, Telemetry, monitor_client::MonitorClient, telemetry::Sample};
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::{Instant, sleep, timeout},
};

use crate::{
    enclosure::Enclosure,
    run::{Cause, Run, State},
    view::View,
};

/// The longest that NVML takes over one sample of a GPU's load.
const GPU_SAMPLE_PERIOD: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_millis(100);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
/// Samples that the monitor is shown.
const WINDOW: usize = 50;
const REPORT_LIMIT: Duration = Duration::from_secs(1);
/// NVML can fail for a moment while a process starts or ends.
const GPU_FAILURES: u32 = 3;

#[derive(Default)]
pub struct Gauges {
    disk: OnceLock<Arc<disk::Disk>>,
    /// By each limit's key, in bytes or milliseconds.
    pub peaks: Mutex<BTreeMap<&'static str, u64>>,
}

/// Gives the view its GPUs and the size of its scratch space.
pub fn equip(view: &mut View, profile: &Profile, group: &Enclosure, node: &Node) -> Result<()> {
    let limits = &profile.limits;
    if let Some(disk) = limits.disk {
        view.limit_scratch(
            disk.0
                / (1 + profile.tool_servers.values().filter(|it| it.is_program()).count() as u64),
        );
    }
    let is_sampled = limits.gpu_time.is_some() || limits.vram.is_some();
    if profile.gpus.is_empty() {
        ensure!(
            !is_sampled,
            "limits.gpu_time and limits.vram are for GPUs, and the run is granted none. Add gpus = [0] at the top of the profile, or remove them"
        );
        return Ok(());
    }
    ensure!(
        group.containers().is_none(),
        "a GPU cannot be granted to a container. Remove `gpus`, or run without an image"
    );
    view.devices = gpu::devices(&profile.gpus, &node.config.gpu_devices)?;
    if is_sampled {
        gpu::require_host_processes()?;
        let Some(processes) = group.processes_now() else {
            bail!(
                "a GPU limit needs a cgroup v2 group. Remove the limit, or {}",
                crate::cgroup::FIX
            )
        };
        gpu::sample(&profile.gpus, &processes, false)?;
    }
    Ok(())
}

impl Gauges {
    /// Before anything of the run has started.
    pub fn start(&self, view: &View, profile: &Profile) {
        if profile.limits.disk.is_some() {
            self.disk
                .get_or_init(|| Arc::new(disk::Disk::starting_now(view.written_on_the_host())));
        }
    }

    fn note(&self, key: &'static str, value: u64) -> u64 {
        *self.peaks.lock().entry(key).and_modify(|peak| *peak = value.max(*peak)).or_insert(value)
    }

    async fn growth(&self) -> Option<Result<u64, String>> {
        let disk = self.disk.get()?.clone();
        Some(
            spawn_blocking(move || disk.growth())
                .await
                .unwrap_or_else(|error| Err(error.to_string())),
        )
    }
}

fn over(key: &'static str, peak: String, limit: impl std::fmt::Display) -> Cause {
    Cause::Limit {
        key,
        reason: format!(
            "the run reached its {key} limit of {limit}, with a peak of {peak}; the key is limits.{key}"
        ),
    }
}

fn blind(key: &'static str, cause: impl std::fmt::Display) -> Cause {
    Cause::Limit {
        key,
        reason: format!("the run was ended, since limits.{key} can no longer be measured: {cause}"),
    }
}

/// One quantity's latest samples, which go to the monitor whenever it has grown.
struct Trend {
    quantity: &'static str,
    start: Instant,
    samples: VecDeque<Sample>,
    report: Option<JoinHandle<()>>,
}

impl Trend {
    fn new(quantity: &'static str) -> Self {
        Self { quantity, start: Instant::now(), samples: VecDeque::new(), report: None }
    }

    /// The error is for a sample that is past the limit.
    fn add(&mut self, node: &Node, run: &Run, bytes: u64, limit: Size) -> Result<(), Cause> {
        let peak = run.gauges.note(self.quantity, bytes);
        if bytes > limit.0 {
            return Err(over(self.quantity, Size(peak).roughly(), limit));
        }
        let has_grown = self.samples.back().is_some_and(|last| bytes > last.bytes);
        self.samples.push_back(Sample { seconds: self.start.elapsed().as_secs_f64(), bytes });
        self.samples.drain(..self.samples.len().saturating_sub(WINDOW));
        if has_grown
            && self.report.as_ref().is_none_or(JoinHandle::is_finished)
            && let Some(channel) = node.channels(Service::Monitor).pop()
        {
            let telemetry = Telemetry {
                token: run.credentials().0,
                quantity: self.quantity.into(),
                limit: limit.0,
                samples: self.samples.clone().into(),
            };
            self.report = Some(tokio::spawn(async move {
                drop(within(REPORT_LIMIT, MonitorClient::new(channel).report(telemetry)).await)
            }));
        }
        Ok(())
    }
}

/// Looks more often as the limit nears, by how soon every processor together could reach it.
async fn cpu_time(run: &Run) -> Cause {
    let Some(limit) = run.profile.limits.cpu_time else { return pending().await };
    let processors = std::thread::available_parallelism().map_or(1, |it| it.get() as u32);
    loop {
        let Some(used) = run.group.cpu_time() else {
            return blind("cpu_time", "its cgroup does not count it");
        };
        let peak = run.gauges.note("cpu_time", used.as_millis() as u64);
        let Some(left) = limit.0.checked_sub(used) else {
            return over("cpu_time", Span(Duration::from_millis(peak)).to_string(), limit);
        };
        sleep((left / processors).clamp(SHORTEST_INTERVAL, INTERVAL)).await;
    }
}

async fn disk(node: &Node, run: &Run) -> Cause {
    let Some(limit) = run.profile.limits.disk else { return pending().await };
    let mut trend = Trend::new("disk");
    loop {
        let start = Instant::now();
        let growth =
            run.gauges.growth().await.unwrap_or(Ok(0)).map_err(|cause| blind("disk", cause));
        if let Err(cause) = growth.and_then(|bytes| trend.add(node, run, bytes, limit)) {
            return cause;
        }
        // So that a large folder takes at most half of one processor.
        sleep(INTERVAL.max(start.elapsed())).await;
    }
}

async fn gpus(node: &Node, run: &Run) -> Cause {
    let (time_limit, vram) = (run.profile.limits.gpu_time, run.profile.limits.vram);
    if time_limit.is_none() && vram.is_none() {
        return pending().await;
    }
    let (mut trend, mut time, mut last, mut failures) =
        (Trend::new("vram"), Duration::ZERO, Instant::now(), 0);
    loop {
        sleep(INTERVAL).await;
        let (gpus, own) = (run.profile.gpus.clone(), run.group.processes_now().unwrap_or_default());
        let used = match spawn_blocking(move || gpu::sample(&gpus, &own, vram.is_some()))
            .await
            .unwrap_or_else(|error| Err(error.into()))
        {
            Ok(used) => used,
            Err(error) if failures + 1 == GPU_FAILURES => {
                return blind(if vram.is_some() { "vram" } else { "gpu_time" }, error);
            }
            Err(_) => {
                failures += 1;
                continue;
            }
        };
        (time, last, failures) = (time + last.elapsed() * used.gpus, Instant::now(), 0);
        let peak = run.gauges.note("gpu_time", time.as_millis() as u64);
        if let Some(limit) = time_limit.filter(|it| time > it.0) {
            return over("gpu_time", Span(Duration::from_millis(peak)).to_string(), limit);
        }
        if let Some(Err(cause)) = vram.map(|limit| trend.add(node, run, used.bytes, limit)) {
            return cause;
        }
    }
}

/// A pause stops a run's processes, and not the work that they have queued on a GPU. Unless its GPUs are
/// soon seen to be idle, the run is ended.
pub async fn end_unless_gpus_rest(run: &Run, freeze: &OrderId) {
    if run.profile.gpus.is_empty() {
        return;
    }
    let (gpus, own) = (run.profile.gpus.clone(), run.group.processes_now().unwrap_or_default());
    let at_rest = async {
        let held = Arc::new(spawn_blocking(move || gpu::held_by(&gpus, &own)).await.ok()?);
        if !held.is_empty() {
            sleep(GPU_SAMPLE_PERIOD).await;
        }
        loop {
            let held = held.clone();
            if spawn_blocking(move || gpu::are_idle(&held)).await.ok()? {
                return Some(());
            }
            sleep(GPU_SAMPLE_PERIOD / 10).await;
        }
    };
    if !matches!(timeout(GPU_SAMPLE_PERIOD * 2, at_rest).await, Ok(Some(()))) {
        run.end_for_busy_gpu(freeze);
    }
}

/// For a freeze that came with a lease, and that nobody asks about. Never returns.
async fn gpus_under_freezes(run: &Run) -> Cause {
    let mut seen = None;
    while !run.profile.gpus.is_empty() {
        sleep(INTERVAL).await;
        if let (State::Paused, Verdict::Frozen(freeze)) =
            (run.state(), run.credentials().1.verdict())
            && seen.replace(freeze.clone()).as_ref() != Some(&freeze)
        {
            end_unless_gpus_rest(run, &freeze).await;
        }
    }
    pending().await
}

/// Waits for the run to pass one.
pub async fn limits(node: &Node, run: &Run) -> Cause {
    tokio::select! {
        cause = cpu_time(run) => cause,
        cause = disk(node, run) => cause,
        cause = floor::reached(run) => cause,
        cause = gpus(node, run) => cause,
        cause = gpus_under_freezes(run) => cause,
    }
}

/// For a run that is over, and may have passed its limit since the last sample.
pub async fn last_look(run: &Run) -> Option<LimitReached> {
    let (limit, bytes) = (run.profile.limits.disk?, run.gauges.growth().await?.ok()?);
    let peak = Size(run.gauges.note("disk", bytes)).roughly();
    let reason = format!(
        "the run passed its disk limit of {limit} between two samples, with a peak of {peak}; the key is limits.disk"
    );
    (bytes > limit.0 && !matches!(run.cause(), Some(Cause::Limit { key: "disk", .. })))
        .then(|| LimitReached { key: "limits.disk".into(), reason })
}
