//! One sandbox: bubblewrap or a container around our init, from its start to its end.

mod bubblewrap;
mod control;
mod diagnosis;
mod environment;

use std::{io, os::fd::OwnedFd, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use redoubt_init::protocol::{self, Confinement, HomeFiles, Order, Report, Setup, Terminal};
use redoubt_model::{profile::EgressGrant, text::inert};
use tokio::{
    net::{TcpListener, unix::pipe},
    time::timeout,
};

use self::{bubblewrap::Bubblewrap, control::Reports};
pub use self::{
    control::Handle,
    environment::{environment, is_ambient},
};
use crate::{
    container::Container, enclosure::Enclosure, host::Host, ingress::Entrance, view::View,
    workspace::Store,
};

const START_LIMIT: Duration = Duration::from_secs(30);

/// What to run, and where.
pub struct Spec<'a> {
    pub view: &'a View,
    pub store: Option<&'a Store>,
    pub group: &'a Enclosure,
    pub command: Vec<String>,
    pub env: std::collections::BTreeMap<String, String>,
    pub user: &'a str,
    pub umask: u32,
    pub terminal: Option<Terminal>,
    pub merge_errors: bool,
    /// Its own, for their port forwards.
    pub egress: &'a [EgressGrant],
    pub ingress: bool,
    pub home: Option<HomeFiles>,
    /// For a tool server, the view of its run.
    pub of_run: Option<&'a View>,
}

/// Dropping it ends every process in it.
pub struct Sandbox {
    shell: Shell,
    pub confinement: Confinement,
    /// What init saw from inside.
    pub measured: serde_json::Value,
    reports: Reports,
    pub handle: Arc<Handle>,
}

/// The runner's ends of what the workload can reach.
pub struct Ends {
    pub input: pipe::Sender,
    pub output: pipe::Receiver,
    pub errors: pipe::Receiver,
    /// Each with where it leads if it is a port forward, and otherwise nothing.
    pub egress: Vec<(TcpListener, String)>,
    pub gateway: Option<TcpListener>,
    pub entrance: Option<Entrance>,
}

/// The workload could not be executed.
pub struct NotStarted {
    pub exit_code: i32,
    pub reason: String,
}

/// What init runs in.
enum Shell {
    Bubblewrap(Bubblewrap),
    Container(Arc<Container>),
}

impl Shell {
    async fn last_words(&mut self) -> String {
        match self {
            Self::Bubblewrap(bubblewrap) => bubblewrap.last_words().await,
            Self::Container(_) => String::new(),
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.handle.kill();
    }
}

impl Sandbox {
    /// Everything but the workload, which waits for `go`.
    pub async fn start(host: &Host, spec: Spec<'_>) -> Result<(Self, Ends)> {
        let search = async || {
            let (view, searched) = (spec.view.clone(), spec.of_run.cloned());
            let tools = host.searched_tools.clone();
            tokio::task::spawn_blocking(move || view.refuse_host_sockets(searched.as_ref(), &tools))
                .await?
        };
        // Before init exists, since this can take longer than init waits for a beat.
        if !host.confinement.host_sockets_denied {
            search().await?;
        }
        let (mut shell, control, jail) = match spec.group {
            Enclosure::Cgroup(group) => {
                let jail = spec.view.jail(host, group.entrances(), spec.user)?;
                let (bubblewrap, control) = Bubblewrap::start(host).await?;
                (Shell::Bubblewrap(bubblewrap), control, Some(jail))
            }
            Enclosure::Containers(containers) => {
                let (container, control) = containers.start(host, spec.view).await?;
                (Shell::Container(container), control, None)
            }
        };
        let mut env = spec.group.containers().map(|it| it.image.env.clone()).unwrap_or_default();
        env.extend(spec.env.clone());
        let forward = |it: &EgressGrant| {
            Some((it.forward?.get(), format!("{}:{}", it.host, it.ports.first()?)))
        };
        let forwards =
            std::collections::BTreeMap::from_iter(spec.egress.iter().filter_map(forward));
        let (forwards, destinations): (Vec<_>, Vec<_>) = forwards.into_iter().unzip();
        let setup = Setup {
            command: spec.command.clone(),
            env,
            working_directory: spec
                .view
                .start_in
                .as_ref()
                .unwrap_or(&spec.view.working_directory)
                .clone(),
            umask: spec.umask,
            terminal: spec.terminal,
            merge_errors: spec.merge_errors,
            gateway: spec.of_run.is_none(),
            forwards,
            ingress: spec.ingress,
            writable: spec.view.writable(),
            expected: spec.view.expected(),
            masks: spec.view.masks(),
            home: spec.home,
            guard: spec.view.has_guard().then(|| spec.view.guard_plan()),
        };
        let for_guard = || spec.store.ok_or_else(|| anyhow!("the run has no store"))?.for_a_guard();
        let for_guard = setup.guard.is_some().then(for_guard).transpose()?;

        let (mut reports, mut measured) = (Reports::new(control)?, serde_json::Value::Null);
        let ready = async {
            let first = jail.as_ref().map(protocol::frame).transpose()?.unwrap_or_default();
            reports.send(&[first, protocol::frame(&setup)?].concat()).await?;
            if let Some(descriptors) = for_guard {
                reports.send_descriptors(descriptors).await?;
            }
            io::Result::Ok(match reports.next().await {
                Some(Report::Measured(seen)) => {
                    measured = seen;
                    reports.next().await
                }
                other => other,
            })
        };
        let confinement = match (timeout(START_LIMIT, ready).await, &jail) {
            (Ok(Ok(Some(Report::Ready(confinement)))), _) => confinement,
            (_, Some(jail)) => {
                bail!(diagnosis::explain(&shell.last_words().await, &jail.bubblewrap, &host.init))
            }
            (Ok(Ok(Some(Report::Failed(cause)))), None) => {
                bail!("the container did not start: {}", inert(&cause))
            }
            (_, None) => bail!(
                "the container's init was killed or did not answer; a memory limit may be too low for it"
            ),
        };
        let mut descriptors = reports.take_descriptors().into_iter();
        let mut next = || {
            let descriptor = descriptors
                .next()
                .ok_or_else(|| anyhow!("the runner is out of file descriptors"))?;
            rustix::io::ioctl_fionbio(&descriptor, true)?;
            anyhow::Ok(descriptor)
        };
        let handle = Arc::new(reports.handle(next()?, jail.is_none())?);
        let listener = |descriptor: OwnedFd| TcpListener::from_std(descriptor.into());
        let mut ends = Ends {
            input: pipe::Sender::from_owned_fd_unchecked(next()?)?,
            output: pipe::Receiver::from_owned_fd_unchecked(next()?)?,
            errors: pipe::Receiver::from_owned_fd_unchecked(next()?)?,
            egress: vec![(listener(next()?)?, String::new())],
            gateway: if setup.gateway { Some(listener(next()?)?) } else { None },
            entrance: None,
        };
        for destination in destinations {
            ends.egress.push((listener(next()?)?, destination));
        }
        if spec.ingress {
            ends.entrance = Some(Entrance::new(next()?)?);
        }
        match &shell {
            Shell::Bubblewrap(_) => ensure!(
                confinement == host.confinement,
                "Landlock in the sandbox is not what the runner found on the host"
            ),
            Shell::Container(container) => {
                let _ = container.cgroup.set(next()?);
                // Docker's own filter can hide Landlock from a container.
                ensure!(
                    confinement.landlock
                        || !spec.group.containers().is_some_and(|it| it.image.has_volumes),
                    "this image has a VOLUME, which only Landlock keeps read-only, and its container has none. Update Docker or the kernel"
                );
                if host.confinement.host_sockets_denied && !confinement.host_sockets_denied {
                    search().await?;
                }
            }
        }
        Ok((Self { shell, confinement, measured, reports, handle }, ends))
    }

    pub async fn go(&mut self) -> Result<(), NotStarted> {
        self.handle.send(Order::Go);
        match self.reports.next().await {
            Some(Report::Started) => Ok(()),
            Some(Report::NotStarted { exit_code, reason }) => Err(NotStarted { exit_code, reason }),
            _ => Err(NotStarted { exit_code: 125, reason: self.shell.last_words().await }),
        }
    }

    /// The workload's exit code, or `None` if init ended first.
    pub async fn exited(&mut self, on_suspension: impl Fn()) -> Option<i32> {
        loop {
            match self.reports.next().await {
                Some(Report::Suspended) => on_suspension(),
                Some(Report::Exited(code)) => return Some(code),
                _ => return None,
            }
        }
    }

    /// Ends whatever is left, and gives init's last words.
    pub async fn finish(mut self) -> String {
        self.handle.kill();
        if let Shell::Bubblewrap(bubblewrap) = &mut self.shell {
            bubblewrap.finish().await;
        }
        self.shell.last_words().await
    }
}
