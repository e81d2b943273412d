//! One sandbox: bubblewrap around our init, from its start to its end.

mod control;
mod diagnosis;
mod environment;

use std::{
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use redoubt_init::protocol::{self, Order, Report, Setup, Terminal};
use rustix::process::{Pid, Signal};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, unix::pipe},
    process::{Child, Command},
    time::timeout,
};

use self::control::Reports;
pub use self::{
    control::Handle,
    environment::{environment, is_ambient},
};
use crate::{cgroup::Group, host::Host, view::View};

const START_LIMIT: Duration = Duration::from_secs(30);
const EXIT_LIMIT: Duration = Duration::from_secs(5);

/// What to run, and where.
pub struct Spec<'a> {
    pub view: &'a View,
    pub group: &'a Group,
    pub command: Vec<String>,
    pub env: std::collections::BTreeMap<String, String>,
    pub user: &'a str,
    pub umask: u32,
    pub terminal: Option<Terminal>,
    pub merge_errors: bool,
    /// For a tool server, the view of its run.
    pub of_run: Option<&'a View>,
}

/// Dropping it ends every process in it.
pub struct Sandbox {
    bubblewrap: Bubblewrap,
    reports: Reports,
    pub handle: Arc<Handle>,
}

/// The runner's ends of what the workload can reach.
pub struct Ends {
    pub input: pipe::Sender,
    pub output: pipe::Receiver,
    pub errors: pipe::Receiver,
    pub egress: TcpListener,
    pub gateway: Option<TcpListener>,
}

/// The workload could not be executed.
pub struct NotStarted {
    pub exit_code: i32,
    pub reason: String,
}

struct Bubblewrap(Child);

impl Bubblewrap {
    /// The whole group: bubblewrap's child does not die with it until its set-up is done.
    fn kill(&self) {
        if let Some(group) = self.0.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
    }

    /// What it, the jail or init said before they ended.
    async fn last_words(&mut self) -> String {
        let mut words = Vec::new();
        if let Some(errors) = self.0.stderr.take() {
            let _ =
                timeout(Duration::from_secs(1), errors.take(4096).read_to_end(&mut words)).await;
        }
        String::from_utf8_lossy(&words).trim().to_owned()
    }
}

impl Drop for Bubblewrap {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Sandbox {
    /// Everything but the workload, which waits for `go`.
    pub async fn start(host: &Host, spec: Spec<'_>) -> Result<(Self, Ends)> {
        // Before init exists, since this can take longer than init waits for a beat.
        if !host.confinement.host_sockets_denied {
            let (view, searched) = (spec.view.clone(), spec.of_run.cloned());
            tokio::task::spawn_blocking(move || view.refuse_host_sockets(searched.as_ref()))
                .await??;
        }
        let jail = spec.view.jail(host, spec.group.entrances(), spec.user)?;
        let setup = Setup {
            command: spec.command,
            env: spec.env,
            working_directory: spec.view.working_directory.clone(),
            umask: spec.umask,
            terminal: spec.terminal,
            merge_errors: spec.merge_errors,
            gateway: spec.of_run.is_none(),
            writable: spec.view.writable(),
            expected: spec.view.expected(),
        };
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&host.init);
        command.arg("jail").env_clear().current_dir("/").process_group(0).kill_on_drop(true);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut bubblewrap =
            Bubblewrap(host.spawn(command).await.context("cannot start a process")?);

        let mut reports = Reports::new(ours)?;
        let ready = async {
            reports.send(&[protocol::frame(&jail)?, protocol::frame(&setup)?].concat()).await?;
            io::Result::Ok(reports.next().await)
        };
        let Ok(Ok(Some(Report::Ready(confinement)))) = timeout(START_LIMIT, ready).await else {
            bail!(diagnosis::explain(&bubblewrap.last_words().await, &jail.bubblewrap, &host.init));
        };
        let mut descriptors = reports.take_descriptors().into_iter();
        let mut next = || {
            let descriptor = descriptors
                .next()
                .ok_or_else(|| anyhow!("the runner is out of file descriptors"))?;
            rustix::io::ioctl_fionbio(&descriptor, true)?;
            anyhow::Ok(descriptor)
        };
        let handle = Arc::new(reports.handle(next()?)?);
        let listener = |descriptor: OwnedFd| TcpListener::from_std(descriptor.into());
        let ends = Ends {
            input: pipe::Sender::from_owned_fd_unchecked(next()?)?,
            output: pipe::Receiver::from_owned_fd_unchecked(next()?)?,
            errors: pipe::Receiver::from_owned_fd_unchecked(next()?)?,
            egress: listener(next()?)?,
            gateway: if setup.gateway { Some(listener(next()?)?) } else { None },
        };
        ensure!(
            confinement == host.confinement,
            "Landlock in the sandbox is not what the runner found on the host"
        );
        Ok((Self { bubblewrap, reports, handle }, ends))
    }

    pub async fn go(&mut self) -> Result<(), NotStarted> {
        self.handle.send(Order::Go);
        match self.reports.next().await {
            Some(Report::Started) => Ok(()),
            Some(Report::NotStarted { exit_code, reason }) => Err(NotStarted { exit_code, reason }),
            _ => Err(NotStarted { exit_code: 125, reason: self.bubblewrap.last_words().await }),
        }
    }

    /// The workload's exit code, or `None` if init ended first.
    pub async fn exited(&mut self) -> Option<i32> {
        match self.reports.next().await {
            Some(Report::Exited(code)) => Some(code),
            _ => None,
        }
    }

    /// Ends whatever is left, and gives init's last words.
    pub async fn finish(mut self) -> String {
        self.handle.kill();
        // bubblewrap reaps init and exits by itself, unless it is paused.
        let _ = timeout(EXIT_LIMIT, self.bubblewrap.0.wait()).await;
        self.bubblewrap.kill();
        self.bubblewrap.last_words().await
    }
}
