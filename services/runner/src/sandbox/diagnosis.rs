//! From what a sandbox said as it failed to start, to the fix.

use std::path::Path;

fn apparmor_profile(name: &str, program: &Path) -> String {
    format!(
        "Allow this one program, not the whole host: as root, put this in /etc/apparmor.d/{name} and run \
         `apparmor_parser -r /etc/apparmor.d/{name}`:\n\n    abi <abi/4.0>,\n    \
         profile {name} \"{}\" flags=(unconfined) {{\n      userns,\n    }}",
        program.display()
    )
}

pub fn explain(said: &str, bubblewrap: &Path, init: &Path) -> String {
    let has = |words: &[&str]| words.iter().any(|word| said.contains(word));
    let restriction = "This host restricts unprivileged user namespaces, as Ubuntu 24.04 does with AppArmor \
                       (kernel.apparmor_restrict_unprivileged_userns).";
    let fix = if has(&["uid map", "gid map", "loopback:"]) {
        format!("{restriction} {}", apparmor_profile("redoubt-bwrap", bubblewrap))
    } else if has(&["mount namespace for staging"]) && !rustix::process::geteuid().is_root() {
        format!(
            "no_execute needs a user namespace of Redoubt's own. {restriction} {}",
            apparmor_profile("redoubt-init", init)
        )
    } else if has(&["mount namespace for staging", "cannot mount"]) {
        "Root here lacks CAP_SYS_ADMIN. In a container, add `--cap-add SYS_ADMIN --security-opt apparmor=unconfined`, \
         or run Redoubt as an ordinary user."
            .into()
    } else if has(&["mount proc"]) {
        "Parts of /proc are covered, as they are in a container. \
         Start it with `--security-opt systempaths=unconfined`."
            .into()
    } else if has(&["new namespace", "user namespace"]) {
        "This host allows no more user namespaces. Raise the sysctl user.max_user_namespaces (on old Debian kernels, set \
         kernel.unprivileged_userns_clone=1); in a container, add `--security-opt seccomp=unconfined`."
            .into()
    } else if has(&["idmapped mount"]) {
        "A run started by root writes through an idmapped mount, which this filesystem does not support. Use a folder on \
         ext4, XFS or Btrfs, or run Redoubt as an ordinary user."
            .into()
    } else if has(&["cannot become user"]) {
        "That id is not mapped in this user namespace. Run Redoubt as an ordinary user.".into()
    } else if said.is_empty() {
        "It was killed or did not answer; a memory limit may be too low for it.".into()
    } else {
        "`redoubt doctor` checks the host.".into()
    };
    format!(
        "the sandbox did not start, and nothing runs outside one: {}\n{fix}",
        redoubt_model::text::inert(said)
    )
}
