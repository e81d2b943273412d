//! What a container sees of the host, whom it runs as, and how Docker is told so.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType,
};
use redoubt_init::protocol::{CONTAINER_FOLDER, CONTAINER_INIT};
use redoubt_model::profile::{Filesystem, Profile};
use redoubt_proto::Launch;

use super::{
    Containers, Daemon,
    daemon::{Image, LABEL},
};
use crate::{
    host::{Host, UNPRIVILEGED_ID},
    view::{Mounted, View},
};

/// A size is rounded up to this.
const PAGE_BYTES: u64 = 4096;
const UNSHARED: &str = "the runner is in a container, and can grant only what is mounted there at \
    the host's own path: with compose, what is under REDOUBT_WORKSPACES";

/// A user and a group.
pub type User = (u32, u32);

/// Docker cannot map ids in a mount, so the workload takes those of whoever owns what it is granted,
/// unless that is root.
pub fn user_for(view: &View) -> User {
    let mut grants: Vec<_> = view.grants().collect();
    grants.sort_by_key(|(_, writable)| !writable);
    let mut owners = grants.iter().filter_map(|(path, _)| fs::metadata(path).ok());
    let never_root = |id| if id == 0 { UNPRIVILEGED_ID } else { id };
    owners
        .find(|owner| owner.uid() != 0)
        .map_or((UNPRIVILEGED_ID, UNPRIVILEGED_ID), |owner| (owner.uid(), never_root(owner.gid())))
}

fn may_write(path: &Path, (uid, gid): User) -> bool {
    fs::metadata(path).is_ok_and(|file| {
        file.uid() == uid || file.mode() & if file.gid() == gid { 0o020 } else { 0o002 } != 0
    })
}

/// A grant that the profile writes is given or refused. The default one, of the working directory,
/// is narrowed or left out where it cannot be given, with a note.
pub fn view(
    (daemon, image): (&Daemon, &Image),
    host: &Host,
    launch: &Launch,
    profile: &Profile,
    notes: &mut Vec<String>,
) -> Result<View> {
    let (mut files, here) = (profile.filesystem.clone(), Path::new(&launch.working_directory));
    ensure!(
        files.no_execute.is_empty(),
        "no_execute cannot be enforced in a container, since Docker has no such mount. Remove it, or run without an image"
    );
    let plan = |files: &Filesystem, here: &str| {
        View::plan(files, here, &launch.user_home, &host.masked_for(launch), false)
    };
    let is_there = daemon.shares(here) && here.exists();
    let own = profile.tool_servers.values().flat_map(|server| &server.read);
    for name in files.read.iter().chain(files.write.iter().flatten()).chain(own) {
        let in_home =
            Path::new(name).strip_prefix("~").map(|rest| Path::new(&launch.user_home).join(rest));
        let path = in_home.unwrap_or_else(|_| name.into());
        let is_seen = if path.is_absolute() { daemon.shares(&path) } else { is_there };
        ensure!(is_seen, "cannot grant {}: {UNSHARED}", here.join(path).display());
    }
    let mut view = if is_there {
        if files.write.is_none()
            && let Ok(folder) = fs::metadata(here)
            && folder.uid() == 0
            && folder.mode() & 0o002 == 0
        {
            let readable =
                folder.mode() & 0o005 == 0o005 && plan(&files, &launch.working_directory).is_ok();
            files.read.extend(readable.then(|| ".".to_owned()));
            files.write = Some(Vec::new());
            let access = if readable { "can only read" } else { "does not get" };
            notes.push(format!("the container {access} the working directory, which is root's; give it to another user to change that"));
        }
        plan(&files, &launch.working_directory)?
    } else {
        if files.write.is_none() {
            notes.push(format!("the container does not get the working directory: {UNSHARED}"));
        }
        files.write.get_or_insert_default();
        plan(&files, "/")?
    };
    let user = user_for(&view);
    for (path, _) in view.grants().filter(|(_, writable)| *writable) {
        ensure!(
            may_write(path, user),
            "the container runs as user {}, who cannot write to {}. It is never root: give every write grant to one other user",
            user.0,
            path.display()
        );
    }
    if !view.shows(&view.working_directory) {
        view.start_in = Some(image.working_directory.clone().unwrap_or_else(|| view.home.clone()));
    }
    Ok(view)
}

impl Containers {
    /// `folder` holds the socket on which the runner waits for init.
    pub(super) fn describe(
        &self,
        view: &View,
        init: &Path,
        folder: &Path,
    ) -> Result<ContainerCreateBody> {
        let (daemon, (uid, gid)) = (&self.daemon, self.user);
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let bind = |source: PathBuf, target: &Path, writable: bool| Mount {
            typ: Some(MountType::BIND),
            source: Some(text(&source)),
            target: Some(text(target)),
            read_only: Some(!writable),
            // What is mounted further in would stay writable, and has not been searched.
            bind_options: Some(bollard::models::MountBindOptions {
                non_recursive: Some(true),
                ..Default::default()
            }),
            ..Mount::default()
        };
        let own =
            |path: &Path| daemon.path_of(path).context("the runner's state must be on a volume");
        let mut mounts = vec![
            bind(own(init)?, CONTAINER_INIT.as_ref(), false),
            bind(own(folder)?, CONTAINER_FOLDER.as_ref(), false),
        ];
        let mut tmpfs = HashMap::new();
        // Docker makes each a filesystem of its own, so they share the size evenly.
        let scratches = view.mounts().filter(|it| matches!(it.1, Mounted::Private)).count() as u64;
        let size = view
            .scratch_bytes
            .map(|bytes| {
                format!(",size={}", (bytes / scratches.max(1) / PAGE_BYTES).max(1) * PAGE_BYTES)
            })
            .unwrap_or_default();
        for (path, mounted) in view.mounts() {
            match mounted {
                Mounted::Host { writable } => {
                    ensure!(daemon.shares(path), "cannot grant {}: {UNSHARED}", path.display());
                    mounts.push(bind(path.to_owned(), path, writable));
                }
                Mounted::Kept(folder) => mounts.push(bind(own(&folder)?, path, true)),
                Mounted::Package(folder) => mounts.push(bind(own(folder)?, path, false)),
                Mounted::Given(content) => {
                    let file = folder.join(mounts.len().to_string());
                    fs::write(&file, content)?;
                    fs::set_permissions(&file, fs::Permissions::from_mode(0o644))?;
                    mounts.push(bind(own(&file)?, path, false));
                }
                Mounted::Private => {
                    drop(tmpfs.insert(text(path), format!("exec,uid={uid},gid={gid}{size}")))
                }
                Mounted::Masked => drop(tmpfs.insert(text(path), "ro".into())),
            }
        }
        let share = |limit: u64| (limit / u64::from(self.shares)).max(1) as i64;
        let host_config = HostConfig {
            network_mode: Some("none".into()),
            ipc_mode: Some("private".into()),
            cap_drop: Some(vec!["ALL".into()]),
            // Only so that Docker's filter lets the guard call `pidfd_getfd`. A user who is not root never
            // gets the capability.
            cap_add: view.has_guard().then(|| vec!["SYS_PTRACE".into()]),
            security_opt: Some(vec!["no-new-privileges".into()]),
            readonly_rootfs: Some(true),
            init: Some(false),
            auto_remove: Some(true),
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            memory: self.memory_bytes.map(share),
            memory_swap: self.memory_bytes.map(share),
            cpu_period: self.cpu_micros.map(|_| crate::cgroup::CPU_PERIOD_MICROS as i64),
            cpu_quota: self.cpu_micros.map(share),
            // Init has two threads, and the guard is a third.
            pids_limit: self
                .processes
                .map(|count| share(count.into()) + 2 + i64::from(view.has_guard())),
            mounts: Some(mounts),
            tmpfs: Some(tmpfs),
            ..HostConfig::default()
        };
        let labels = [(LABEL, &daemon.label), ("redoubt.run", &self.run)];
        Ok(ContainerCreateBody {
            image: Some(self.image.id.clone()),
            entrypoint: Some(vec![CONTAINER_INIT.into()]),
            cmd: Some(vec!["container".into()]),
            user: Some(format!("{uid}:{gid}")),
            hostname: Some("sandbox".into()),
            working_dir: Some("/".into()),
            // Docker would run the image's own beside init, outside its confinement.
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            }),
            labels: Some(
                labels.into_iter().map(|(key, value)| (key.into(), value.clone())).collect(),
            ),
            host_config: Some(host_config),
            ..ContainerCreateBody::default()
        })
    }
}
