//! A simulated rig for one study: a real `redoubt pi serve`, enrolled as any other is.

use std::{
    fs::{self, File},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use redoubt_model::{identity::Service, scope::Scope};
use tempfile::TempDir;
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
    time::{Instant, sleep},
};

use crate::{client::Client, fleet, pi::Device};

const START_LIMIT: Duration = Duration::from_secs(30);

pub struct OwnRig {
    id: String,
    process: Child,
    folder: TempDir,
}

impl OwnRig {
    pub async fn start(client: &Client, scope: Option<&Scope>) -> Result<Self> {
        let (folder, mut file) = (
            tempfile::Builder::new().prefix("redoubt-rig-").tempdir()?,
            redoubt_study::RIG.parse::<toml::Table>()?,
        );
        file.extend(scope.map(|it| ("scope".to_owned(), it.to_string().into())));
        fs::write(folder.path().join("rig.toml"), file.to_string())?;
        let (id, invitation) = fleet::invitation(client, Service::Interlock).await?;
        let mut process = Command::new(std::env::current_exe()?)
            .args([
                "pi",
                "serve",
                "--rig",
                "rig.toml",
                "--address",
                &format!("unix:{}/rig.sock", folder.path().display()),
            ])
            .current_dir(folder.path())
            .env_clear()
            .env("REDOUBT_HOME", folder.path().join("home"))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(File::create(folder.path().join("log"))?)
            .kill_on_drop(true)
            .spawn()?;
        process
            .stdin
            .take()
            .context("the rig has no input")?
            .write_all(invitation.line()?.as_bytes())
            .await?;
        Ok(Self { id, process, folder })
    }

    /// Once it is enrolled and reset.
    pub async fn ready<'a>(&mut self, client: &'a Client) -> Result<Device<'a>> {
        let deadline = Instant::now() + START_LIMIT;
        loop {
            if let Ok(device) = Device::find(client, Some(&self.id)).await
                && device.reset("a study's own simulated rig").await.is_ok()
            {
                return Ok(device);
            }
            let is_starting = self.process.try_wait()?.is_none() && Instant::now() < deadline;
            ensure!(
                is_starting,
                "the simulated rig did not start: {}",
                fs::read_to_string(self.folder.path().join("log"))?.trim()
            );
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Or else every later freeze of its scope would wait for it.
    pub async fn remove(mut self, client: &Client) -> Result<()> {
        let retired = fleet::strike_off(client, &self.id, "its study has ended").await;
        let _ = self.process.kill().await;
        retired.with_context(|| {
            format!("the simulated rig is still on the roster; run `redoubt pi retire {}`", self.id)
        })
    }
}
