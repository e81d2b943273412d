//! The process that holds a sandbox of the process backend.

use std::{
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    time::timeout,
};

use crate::host::Host;

const EXIT_LIMIT: Duration = Duration::from_secs(5);

pub struct Bubblewrap(Child);

impl Bubblewrap {
    /// Starts the jail, which reads what it is to do from the socket that this gives.
    pub async fn start(host: &Host) -> Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&host.init);
        command.arg("jail").env_clear().current_dir("/").process_group(0).kill_on_drop(true);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::piped());
        Ok((Self(host.spawn(command).await.context("cannot start a process")?), ours))
    }

    /// It reaps init and exits by itself, unless it is paused.
    pub async fn finish(&mut self) {
        let _ = timeout(EXIT_LIMIT, self.0.wait()).await;
        self.kill();
    }

    /// The whole group: bubblewrap's child does not die with it until its set-up is done.
    pub fn kill(&self) {
        if let Some(group) = self.0.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
    }

    /// What it, the jail or init said before they ended.
    pub async fn last_words(&mut self) -> String {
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
