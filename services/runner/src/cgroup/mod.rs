//! Cgroups, on the unified layout and the hybrid one. Groups are made only beneath the one that the
//! runner was started in.

mod group;
mod own;
mod pause;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::Access;

pub use self::{
    group::{CPU_PERIOD_MICROS, DEFAULT_MEMORY_BYTES, DEFAULT_PROCESSES, Group},
    own::Own,
};

/// How to get what is missing.
pub const FIX: &str = "start Redoubt as root, or in a cgroup delegated to you (with systemd, a login that has a user \
    manager: `loginctl enable-linger`; in a container, a writable /sys/fs/cgroup), after `redoubt down`";

/// A group, or why there can be none.
type Folder = Result<PathBuf, String>;

/// The groups that hold all of this runner's runs.
pub struct Cgroups {
    /// On cgroup v2, which pauses and kills.
    pub unified: Folder,
    /// The same as `unified`, unless the controller is on v1.
    pub memory: Folder,
    pub pids: Folder,
    pub cpu: Folder,
}

fn write(group: &Path, file: &str, value: impl ToString) -> Result<(), String> {
    let path = group.join(file);
    fs::write(&path, value.to_string())
        .map_err(|error| format!("cannot write {}: {error}", path.display()))
}

fn read(group: &Path, file: &str) -> String {
    fs::read_to_string(group.join(file)).unwrap_or_default()
}

/// A counter in a file of lines such as `oom_kill 1`.
pub fn count(group: &Path, file: &str, key: &str) -> u64 {
    let text = read(group, file);
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
        .unwrap_or(0)
}

/// The number in the first of these files that holds one.
pub fn number(group: &Path, files: &[&str]) -> Option<u64> {
    files.iter().find_map(|file| read(group, file).trim().parse().ok())
}

/// By cgroup v2, which counts it with no controller.
pub fn cpu_time(group: &Path) -> Option<Duration> {
    read(group, "cpu.stat")
        .lines()
        .find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok())
        .map(Duration::from_micros)
}

fn make(parent: &Path, name: &str) -> Result<PathBuf, String> {
    let group = parent.join(name);
    let made = fs::create_dir_all(&group);
    made.map(|()| group)
        .map_err(|error| format!("cannot make a cgroup in {}: {error}", parent.display()))
}

impl Cgroups {
    pub fn prepare(own: &Own, name: &str) -> Self {
        let unified =
            own.unified.as_deref().ok_or("cgroup v2 is not mounted".to_owned()).and_then(|own| {
                let movable = rustix::fs::access(own.join("cgroup.procs"), Access::WRITE_OK);
                movable
                    .map_err(|error| format!("cannot use the cgroup {}: {error}", own.display()))?;
                make(own, name)
            });
        let controller = |controller, v1: &Option<PathBuf>| match v1 {
            Some(own) => make(own, name),
            None => {
                unified.clone().and_then(|parent| delegate(&parent, controller).map(|()| parent))
            }
        };
        let (memory, pids) = (controller("memory", &own.memory), controller("pids", &own.pids));
        let cpu = controller("cpu", &own.cpu);
        Self { unified, memory, pids, cpu }
    }

    /// Each parent group, once.
    pub fn groups(&self) -> Vec<PathBuf> {
        let mut groups: Vec<_> = [&self.unified, &self.memory, &self.pids, &self.cpu]
            .into_iter()
            .flatten()
            .cloned()
            .collect();
        groups.sort();
        groups.dedup();
        groups
    }

    pub fn remove(&self) {
        redoubt_init::sweep::sweep(&self.groups());
    }
}

/// Passes a v2 controller from the runner's own group down to the groups below `parent`.
fn delegate(parent: &Path, controller: &str) -> Result<(), String> {
    let own = parent.parent().unwrap_or(parent);
    let lists = |file| read(own, file).split_whitespace().any(|name| name == controller);
    if !lists("cgroup.controllers") {
        return Err(format!("the {controller} controller is not available in {}", own.display()));
    }
    if !lists("cgroup.subtree_control") {
        // Only the root, which has no type, can both hold processes and pass controllers on.
        if own.join("cgroup.type").exists() {
            let pid = std::process::id().to_string();
            if read(own, "cgroup.procs").lines().any(|other| other != pid) {
                return Err(format!(
                    "{} holds other processes, so it cannot pass controllers on",
                    own.display()
                ));
            }
            write(&make(own, "redoubt-runner")?, "cgroup.procs", pid)?;
        }
        write(own, "cgroup.subtree_control", format!("+{controller}"))?;
    }
    write(parent, "cgroup.subtree_control", format!("+{controller}"))
}

#[cfg(test)]
mod tests {
    use redoubt_model::{amount::Size, profile::Limits};

    use super::*;

    /// A folder laid out like a delegated v2 group that holds `processes`.
    fn fake_tree(controllers: &str, processes: &str) -> (tempfile::TempDir, Cgroups) {
        let own = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("cgroup.controllers", controllers),
            ("cgroup.procs", processes),
            ("cgroup.type", "domain"),
        ] {
            write(own.path(), file, text).unwrap();
        }
        let cgroups = Cgroups::prepare(
            &Own { unified: Some(own.path().into()), memory: None, pids: None, cpu: None },
            "runs",
        );
        (own, cgroups)
    }

    fn memory_limit() -> Limits {
        Limits { memory: Some(Size(256 << 20)), ..Limits::default() }
    }

    #[test]
    fn q8_a_written_limit_that_cannot_be_enforced_is_refused_and_a_default_one_is_reported() {
        let (_own, cgroups) = fake_tree("cpu pids", "");
        let refusal = Group::create(&cgroups, "a", &memory_limit(), (1, 0)).err().unwrap();
        assert!(
            refusal.contains("limits.memory")
                && refusal.contains("memory controller is not available"),
            "{refusal}"
        );
        let group = Group::create(&cgroups, "b", &Limits::default(), (1, 0)).unwrap();
        assert!(group.memory_bytes.is_none() && group.processes.is_some());
    }

    #[test]
    fn q8_the_runner_moves_itself_to_a_leaf_before_enabling_controllers() {
        let pid = std::process::id().to_string();
        let (own, cgroups) = fake_tree("memory", &pid);
        assert_eq!(read(&own.path().join("redoubt-runner"), "cgroup.procs"), pid);
        assert_eq!(read(own.path(), "cgroup.subtree_control"), "+memory");
        let run = own.path().join("runs/a");
        fs::create_dir(&run).unwrap();
        write(&run, "memory.swap.max", "max").unwrap();
        let _group = Group::create(&cgroups, "a", &memory_limit(), (1, 0)).unwrap();
        assert_eq!([read(&run, "memory.max"), read(&run, "memory.swap.max")], ["268435456", "0"]);
    }

    #[test]
    fn p9_a_share_of_the_processors_is_written_or_refused() {
        let limits = Limits { cpus: "0.5".parse().ok(), ..Limits::default() };
        let (own, cgroups) = fake_tree("cpu", "");
        let _group = Group::create(&cgroups, "a", &limits, (1, 0)).unwrap();
        assert_eq!(read(&own.path().join("runs/a"), "cpu.max"), "50000 100000");
        let (_own, cgroups) = fake_tree("memory", "");
        assert!(
            Group::create(&cgroups, "a", &limits, (1, 0)).err().unwrap().contains("limits.cpus")
        );
    }

    #[test]
    fn q8_other_peoples_processes_are_left_where_they_are() {
        let (own, cgroups) = fake_tree("memory pids", "1\n");
        assert!(cgroups.memory.unwrap_err().contains("holds other processes"));
        assert!(!own.path().join("cgroup.subtree_control").exists());
    }
}
