//! One run's cgroup: its limits, its pause and its end.

use std::{
    collections::BTreeSet,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use redoubt_model::profile::Limits;

use super::{Cgroups, FIX, Folder, make, pause, read, write};

pub const DEFAULT_MEMORY_BYTES: u64 = 8 << 30;
pub const DEFAULT_PROCESSES: u32 = 4096;
pub const CPU_PERIOD_MICROS: u64 = 100_000;
/// bubblewrap, and init's two threads. Neither they nor a guard count against a profile's limit.
const OWN_PROCESSES_PER_SANDBOX: u32 = 3;

pub struct Group {
    /// Every folder that was made, once.
    folders: Vec<PathBuf>,
    /// The group that does each job, or why none does.
    pub unified: Folder,
    pub memory: Folder,
    pub pids: Folder,
    /// The limits in force.
    pub memory_bytes: Option<u64>,
    pub processes: Option<u32>,
}

impl Group {
    /// A limit that the profile writes is enforced or refused. A built-in default is best effort.
    pub fn create(
        cgroups: &Cgroups,
        name: &str,
        limits: &Limits,
        (sandboxes, guards): (u32, u32),
    ) -> Result<Self, String> {
        let made = [&cgroups.unified, &cgroups.memory, &cgroups.pids]
            .map(|parent| make(parent.as_ref()?, name));
        let cpu = limits.cpus.map_or(Err(String::new()), |_| make(cgroups.cpu.as_ref()?, name));
        let folders =
            BTreeSet::from_iter(made.iter().chain([&cpu]).flatten().cloned()).into_iter().collect();
        let [unified, memory, pids] = made;
        let quota = limits.cpus.map_or(0, |it| it.0 * CPU_PERIOD_MICROS / 1000);
        let cpu =
            cpu.and_then(|it| limit_cpu(&it, quota, Ok(&it) == unified.as_ref()).map(|()| it));
        let bytes = limits.memory.map_or(DEFAULT_MEMORY_BYTES, |size| size.0);
        let memory = memory
            .and_then(|it| limit_memory(&it, bytes, Ok(&it) == unified.as_ref()).map(|()| it));
        let count = limits.processes.map_or(DEFAULT_PROCESSES, Into::into);
        let most = count + OWN_PROCESSES_PER_SANDBOX * sandboxes + guards;
        let pids = pids.and_then(|it| write(&it, "pids.max", most).map(|()| it));
        let (memory_bytes, processes) =
            (memory.is_ok().then_some(bytes), pids.is_ok().then_some(count));
        let group = Self { folders, unified, memory, pids, memory_bytes, processes };

        let limits = [
            ("memory", limits.memory.is_some(), &group.memory),
            ("processes", limits.processes.is_some(), &group.pids),
            ("cpus", limits.cpus.is_some(), &cpu),
            ("cpu_time", limits.cpu_time.is_some(), &group.unified),
        ];
        for (key, written, folder) in limits {
            if let (true, Err(cause)) = (written, folder) {
                return Err(format!(
                    "limits.{key} cannot be enforced here: {cause}. Remove the limit, or {FIX}"
                ));
            }
        }
        Ok(group)
    }

    /// The files to which a process writes itself to join.
    pub fn entrances(&self) -> Vec<PathBuf> {
        self.folders.iter().map(|folder| folder.join("cgroup.procs")).collect()
    }

    /// Whether the kernel took the order. `is_paused` says when it has carried it out.
    pub fn set_paused(&self, paused: bool) -> bool {
        self.unified
            .as_ref()
            .is_ok_and(|group| write(group, "cgroup.freeze", u8::from(paused)).is_ok())
    }

    pub fn is_paused(&self) -> bool {
        self.unified.as_deref().is_ok_and(pause::is_complete)
    }

    pub fn kill(&self) {
        if let Ok(group) = &self.unified {
            let _ = write(group, "cgroup.kill", 1);
        }
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let file = if self.memory == self.unified { "memory.events" } else { "memory.oom_control" };
        count(&self.memory, file, "oom_kill") > 0
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        super::cpu_time(self.unified.as_ref().ok()?)
    }

    pub fn memory_peak(&self) -> Option<u64> {
        super::number(self.memory.as_ref().ok()?, &["memory.peak", "memory.max_usage_in_bytes"])
    }

    pub fn refused_a_process(&self) -> bool {
        count(&self.pids, "pids.events", "max") > 0
    }

    fn try_remove(&self) -> bool {
        let gone = |folder| {
            fs::remove_dir(folder)
                .map_or_else(|error| error.kind() == ErrorKind::NotFound, |()| true)
        };
        self.folders.iter().all(gone)
    }

    /// Waits up to about five seconds for the last process to leave.
    pub async fn remove(&self) {
        for pause in (0..100).map(Duration::from_millis) {
            if self.try_remove() {
                return;
            }
            self.kill();
            tokio::time::sleep(pause).await;
        }
        tracing::error!("{:?} still holds a process that cannot be killed", self.folders);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.try_remove();
    }
}

fn count(group: &Folder, file: &str, key: &str) -> u64 {
    group.as_ref().map_or(0, |group| super::count(group, file, key))
}

fn limit_cpu(group: &Path, quota: u64, on_v2: bool) -> Result<(), String> {
    if on_v2 {
        return write(group, "cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"));
    }
    write(group, "cpu.cfs_period_us", CPU_PERIOD_MICROS)?;
    write(group, "cpu.cfs_quota_us", quota)
}

/// Swap is limited too, or the limit would only slow a run down.
fn limit_memory(group: &Path, bytes: u64, on_v2: bool) -> Result<(), String> {
    let (limit, swap, with_swap) = if on_v2 {
        ("memory.max", "memory.swap.max", 0)
    } else {
        ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes)
    };
    write(group, limit, bytes)?;
    if on_v2 {
        write(group, "memory.oom.group", 1)?;
    }
    if group.join(swap).exists() {
        write(group, swap, with_swap)
    } else if read(Path::new("/proc"), "swaps").lines().count() > 1 {
        Err("this host has swap and does not account for it (boot with swapaccount=1)".into())
    } else {
        Ok(())
    }
}
