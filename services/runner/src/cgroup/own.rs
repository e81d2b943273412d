//! Finds the cgroups that this process is in.

use std::{
    fs,
    path::{Path, PathBuf},
};

#[derive(Debug, PartialEq, Eq)]
pub struct Own {
    pub unified: Option<PathBuf>,
    /// Only where the controller is on cgroup v1.
    pub memory: Option<PathBuf>,
    pub pids: Option<PathBuf>,
    pub cpu: Option<PathBuf>,
}

impl Own {
    pub fn discover() -> Self {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self::parse(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo"))
    }

    fn parse(memberships: &str, mounts: &str) -> Self {
        let names = |list: &str, name: &str| list.split(',').any(|each| each == name);
        // v2's line has an empty list of controllers.
        let find = |controller: &str| {
            let own = memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                names(controllers, controller).then_some(path)
            })?;
            mounts.lines().find_map(|line| {
                let (mount, filesystem) = line.split_once(" - ")?;
                let (mut mount, mut filesystem) = (mount.split(' ').skip(3), filesystem.split(' '));
                let (root, point, kind) = (mount.next()?, mount.next()?, filesystem.next()?);
                let fits = match controller {
                    "" => kind == "cgroup2",
                    _ => kind == "cgroup" && names(filesystem.nth(1)?, controller),
                };
                let below = Path::new(own)
                    .strip_prefix(root)
                    .ok()
                    .filter(|below| fits && !below.starts_with(".."))?;
                Some(Path::new(point).join(below))
            })
        };
        Self { unified: find(""), memory: find("memory"), pids: find("pids"), cpu: find("cpu") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_unified_and_the_hybrid_layout() {
        let unified = Own::parse(
            "0::/user.slice/a.scope\n",
            "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
        );
        assert_eq!(
            unified,
            Own {
                unified: Some("/sys/fs/cgroup/user.slice/a.scope".into()),
                memory: None,
                pids: None,
                cpu: None
            }
        );
        let hybrid = Own::parse(
            "4:memory:/docker/x/job\n3:cpu,pids:/\n0::/\n",
            "1 0 0:1 /docker/x /c/memory rw - cgroup cgroup rw,memory\n\
             2 0 0:2 / /c/cpu,pids rw - cgroup cgroup rw,cpu,pids\n\
             3 0 0:3 / /c/unified rw - cgroup2 cgroup2 rw\n",
        );
        let [unified, memory, pids] =
            ["/c/unified", "/c/memory/job", "/c/cpu,pids"].map(|path| Some(path.into()));
        assert_eq!(hybrid, Own { unified, memory, cpu: pids.clone(), pids });
    }
}
