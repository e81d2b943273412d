//! Ends and removes whatever is left in a runner's cgroups.

use std::{fs, io::ErrorKind, path::Path, thread::sleep, time::Duration};

const TRIES: u32 = 1000;
const PAUSE: Duration = Duration::from_millis(10);

/// Removes each group with the groups directly below it. Gives up after about ten seconds.
pub fn sweep(groups: &[impl AsRef<Path>]) -> bool {
    let remove = |group: &Path| {
        // Only cgroup v2 has this file, and opening it must not make one elsewhere.
        if group.join("cgroup.kill").exists() {
            let _ = fs::write(group.join("cgroup.kill"), "1");
        }
        for child in fs::read_dir(group).into_iter().flatten().flatten() {
            let _ = fs::remove_dir(child.path());
        }
        fs::remove_dir(group).map_or_else(|error| error.kind() == ErrorKind::NotFound, |()| true)
    };
    (0..TRIES).any(|_| {
        let left = groups.iter().filter(|group| !remove(group.as_ref())).count();
        if left > 0 {
            sleep(PAUSE);
        }
        left == 0
    })
}
