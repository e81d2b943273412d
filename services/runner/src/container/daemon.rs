//! The Docker daemon, and how its view of the host's files differs from this process's.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use bollard::{
    API_DEFAULT_VERSION, Docker,
    errors::Error,
    models::MountPoint,
    query_parameters::{ListContainersOptionsBuilder, RemoveContainerOptionsBuilder},
};

const CALL_LIMIT: Duration = Duration::from_secs(30);
pub const LABEL: &str = "redoubt.runner";

pub struct Daemon {
    pub api: Docker,
    /// The value of `LABEL` on this runner's containers.
    pub label: String,
    pub limits_memory: bool,
    pub limits_processes: bool,
    pub limits_cpus: bool,
    /// If this process is itself in one of the daemon's containers, that container's mounts.
    own_mounts: Option<Vec<MountPoint>>,
}

pub struct Image {
    pub name: String,
    /// Containers are made from this, so that a tag which moves changes nothing in a run.
    pub id: String,
    pub env: BTreeMap<String, String>,
    pub working_directory: Option<PathBuf>,
    pub has_volumes: bool,
}

pub fn status_of(error: &Error) -> Option<u16> {
    match error {
        Error::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// Why a daemon with these components and security options would not give a run what it is promised.
fn unfit(components: &[&str], options: &[String]) -> Option<&'static str> {
    let has = |name: &str| {
        options.iter().any(|it| it.split(',').any(|it| it.strip_prefix("name=") == Some(name)))
    };
    match () {
        () if components.iter().any(|it| it.contains("Podman")) => {
            Some("it is Podman, which fills a mask with the files that it is to hide")
        }
        () if has("rootless") || has("userns") => Some(
            "it is rootless or remaps users, so a run would not be the owner of what it is granted, and could not write there",
        ),
        () => None,
    }
}

impl Daemon {
    /// Also removes the containers that this runner's last life left paused or unstarted.
    pub async fn connect(socket: &Path, label: String) -> Result<Self> {
        let connect = async {
            let socket = socket.to_string_lossy();
            let api =
                Docker::connect_with_unix(&socket, CALL_LIMIT.as_secs(), API_DEFAULT_VERSION)?;
            let api = api.negotiate_version().await?;
            Result::<_, Error>::Ok((api.info().await?, api))
        };
        let (info, api) = connect.await.with_context(|| {
            format!(
                "an image needs Docker, which the runner cannot reach at {}. Start it, let the \
                 runner's user use it, or set docker_socket",
                socket.display()
            )
        })?;
        let version = api.version().await.ok().and_then(|it| it.components).unwrap_or_default();
        let engines = Vec::from_iter(version.iter().map(|it| &*it.name));
        if let Some(reason) = unfit(&engines, info.security_options.as_deref().unwrap_or_default())
        {
            bail!(
                "the daemon at {} cannot be used: {reason}. Set docker_socket to that of an ordinary Docker, or run without an image",
                socket.display()
            );
        }
        let own_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let own = match Path::new("/.dockerenv").exists() {
            true => api.inspect_container(&own_name, None).await.ok(),
            false => None,
        };
        let has_swap =
            std::fs::read_to_string("/proc/swaps").is_ok_and(|it| it.lines().count() > 1);
        let daemon = Self {
            limits_memory: info.memory_limit == Some(true)
                && (info.swap_limit == Some(true) || !has_swap),
            limits_processes: info.pids_limit == Some(true),
            limits_cpus: info.cpu_cfs_quota == Some(true),
            own_mounts: own.map(|own| own.mounts.unwrap_or_default()),
            api,
            label,
        };
        let own = HashMap::from([("label", vec![format!("{LABEL}={}", daemon.label)])]);
        let own = ListContainersOptionsBuilder::new().all(true).filters(&own).build();
        for id in daemon.api.list_containers(Some(own)).await?.into_iter().filter_map(|it| it.id) {
            daemon.remove(&id).await;
        }
        Ok(daemon)
    }

    /// Never pulls: what runs is what someone put on the host.
    pub async fn image(&self, name: &str) -> Result<Image> {
        let found =
            self.api.inspect_image(name).await.map_err(|error| match status_of(&error) {
                Some(404) => {
                    anyhow!("the runner's host has no image {name}; run `docker pull {name}` there")
                }
                _ => anyhow!("Docker cannot find the image {name}: {error}"),
            })?;
        let config = found.config.unwrap_or_default();
        let variable =
            |text: &String| text.split_once('=').map(|(a, b)| (a.to_owned(), b.to_owned()));
        Ok(Image {
            name: name.to_owned(),
            has_volumes: config.volumes.as_ref().is_some_and(|it| !it.is_empty()),
            id: found.id.context("Docker gave no id for the image")?,
            env: config.env.iter().flatten().filter_map(variable).collect(),
            working_directory: config.working_dir.filter(|it| !it.is_empty()).map(Into::into),
        })
    }

    /// Kills it too, even if it is paused. It may have gone already.
    pub async fn remove(&self, container: &str) {
        let whole = RemoveContainerOptionsBuilder::new().force(true).v(true).build();
        let _ = self.api.remove_container(container, Some(whole)).await;
    }

    /// The daemon's name for one of this process's paths.
    pub fn path_of(&self, path: &Path) -> Option<PathBuf> {
        let Some(mounts) = &self.own_mounts else { return Some(path.to_owned()) };
        let through = |mount: &MountPoint| {
            let rest = path.strip_prefix(mount.destination.as_ref()?).ok()?;
            let whole: PathBuf =
                Path::new(mount.source.as_ref()?).join(rest).components().collect();
            Some((rest.components().count(), whole))
        };
        mounts.iter().filter_map(through).min().map(|(_, path)| path)
    }

    /// Whether a path means the same here as on the daemon's host, as a grant must.
    pub fn shares(&self, path: &Path) -> bool {
        self.path_of(path).as_deref() == Some(path)
    }
}
