//! NVIDIA GPUs, through NVML. The library is loaded when a run is first granted one.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Context, Result, bail, ensure};
use nvml_wrapper::{Nvml, enums::device::UsedGpuMemory};

/// The inode of the kernel's first process namespace, in whose terms NVML names processes.
const HOST_PROCESSES: u64 = 0xEFFF_FFFC;

fn nvml() -> Result<&'static Nvml> {
    static LOADED: OnceLock<Nvml> = OnceLock::new();
    if let Some(nvml) = LOADED.get() {
        return Ok(nvml);
    }
    let nvml = Nvml::init().context("a GPU needs NVIDIA's driver, whose libnvidia-ml.so.1 cannot be used here. Install it, or remove `gpus`")?;
    Ok(LOADED.get_or_init(|| nvml))
}

/// The device files in `folder` that these GPUs need, and no other GPU's.
pub fn devices(gpus: &[u32], folder: &Path) -> Result<Vec<PathBuf>> {
    let mut names = vec!["nvidiactl".to_owned(), "nvidia-uvm".into()];
    for index in gpus {
        let minor = nvml()?.device_by_index(*index).and_then(|it| it.minor_number());
        names.push(format!(
            "nvidia{}",
            minor.with_context(|| format!(
                "this host has no GPU {index}; `nvidia-smi -L` lists them"
            ))?
        ));
    }
    let found = |name: String| {
        let path = folder.join(name);
        ensure!(
            path.exists(),
            "{} is missing; `nvidia-modprobe -u -c 0` makes the driver's device files",
            path.display()
        );
        Ok(path)
    };
    names.into_iter().map(found).collect()
}

/// What a run's processes have of its GPUs at one moment.
#[derive(Default)]
pub struct Use {
    /// How many of them it has open.
    pub gpus: u32,
    pub bytes: u64,
}

pub fn require_host_processes() -> Result<()> {
    let own = std::fs::metadata("/proc/self/ns/pid")?.ino();
    ensure!(
        own == HOST_PROCESSES,
        "a GPU limit cannot be enforced by a runner in a container, which cannot tell whose processes NVML names. Run it on the host, or remove the limit"
    );
    Ok(())
}

pub fn sample(gpus: &[u32], own: &BTreeSet<u32>, needs_bytes: bool) -> Result<Use> {
    let mut used = Use::default();
    for index in BTreeSet::from_iter(gpus) {
        let device = nvml()?.device_by_index(*index)?;
        // A process that both computes and draws is in both lists, with the same memory.
        let all =
            [device.running_compute_processes()?, device.running_graphics_processes()?].concat();
        let processes = BTreeMap::from_iter(
            all.into_iter()
                .filter(|it| own.contains(&it.pid))
                .map(|it| (it.pid, it.used_gpu_memory)),
        );
        used.gpus += u32::from(!processes.is_empty());
        for memory in processes.into_values() {
            match memory {
                UsedGpuMemory::Used(bytes) => used.bytes += bytes,
                UsedGpuMemory::Unavailable if needs_bytes => {
                    bail!("NVML does not say how much memory a process has")
                }
                UsedGpuMemory::Unavailable => {}
            }
        }
    }
    Ok(used)
}

/// Those of `gpus` on which these processes may have queued work.
pub fn held_by(gpus: &[u32], own: &BTreeSet<u32>) -> Vec<u32> {
    let is_clear = |index: &u32| {
        require_host_processes().is_ok()
            && sample(&[*index], own, false).is_ok_and(|it| it.gpus == 0)
    };
    gpus.iter().copied().filter(|index| own.is_empty() || !is_clear(index)).collect()
}

/// Whether the driver's last sample shows no work at all on them, whoever's it might be.
pub fn are_idle(gpus: &[u32]) -> bool {
    let load = |index: u32| anyhow::Ok(nvml()?.device_by_index(index)?.utilization_rates()?.gpu);
    gpus.iter().all(|index| load(*index).is_ok_and(|percent| percent == 0))
}
