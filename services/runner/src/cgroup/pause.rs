//! Whether a pause is complete. The kernel never counts a thread as frozen while it waits for the answer
//! of a frozen guard, though that thread cannot run either.

use std::{fs, path::Path};

use super::{count, read};

/// Parts of the names of the kernel's functions in which a thread waits for its guard, or for a child
/// of `vfork`. After either it is frozen before its next instruction.
const HARMLESS_WAITS: [&str; 3] = ["seccomp", "kernel_clone", "vfork"];

pub fn is_complete(group: &Path) -> bool {
    let is_at_rest = || {
        let threads = read(group, "cgroup.threads");
        !threads.is_empty() && threads.lines().all(is_still)
    };
    // Twice, since the guard may answer a thread that has been looked at, and only then freeze.
    count(group, "cgroup.events", "frozen") == 1
        || read(group, "cgroup.freeze").trim() == "1" && is_at_rest() && is_at_rest()
}

fn is_still(thread: &str) -> bool {
    let own = |file| fs::read(format!("/proc/{thread}/{file}")).unwrap_or_default();
    let text = |file| String::from_utf8_lossy(&own(file)).into_owned();
    cannot_run(&text("stat"), || text("wchan"))
}

/// For a thread of a group that is being frozen. That wakes every light sleeper, so one that sleeps
/// lightly again is frozen.
fn cannot_run(stat: &str, waits_in: impl FnOnce() -> String) -> bool {
    match stat.rsplit_once(") ").and_then(|(_, rest)| rest.chars().next()) {
        Some('S' | 'T' | 't' | 'Z') => true,
        Some('D') => {
            let function = waits_in();
            HARMLESS_WAITS.iter().any(|it| function.contains(it))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::cannot_run;

    #[test]
    fn a_thread_that_runs_or_waits_for_a_disk_is_not_paused_whatever_it_calls_itself() {
        for (stat, function, expected) in [
            ("7 (cat) S 1", "do_freezer_trap", true),
            ("7 (cat) D 1", "__seccomp_filter", true),
            ("7 (cat) D 1", "seccomp_do_user_notification.constprop.0", true),
            ("7 (make) D 1", "kernel_clone", true),
            ("7 (cat) D 1", "folio_wait_bit_common", false),
            ("7 (cat) D 1", "0", false),
            ("7 (cat) R 1", "0", false),
            ("7 (a) S 1) R 1", "0", false),
            ("", "", false),
        ] {
            assert_eq!(cannot_run(stat, || function.into()), expected, "{stat} in {function}");
        }
    }
}
