//! `redoubt demo`: real commands against a throwaway deployment, with a scripted agent.

mod cast;
mod origin;

use std::{env, fs, path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use redoubt_chassis::home::Home;
use serde_json::json;
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
    time::timeout,
};

pub use self::cast::play;
use self::origin::Origin;
use crate::{local, print::Printer};

const SCOPE: &str = "demo/notes-agent";
const STEP_LIMIT: Duration = Duration::from_secs(30);

struct Demo {
    program: PathBuf,
    home: Home,
    workspace: PathBuf,
    out: Printer,
}

impl Demo {
    /// With `--json` the story goes to standard error, and only the result to standard output.
    fn say(&self, text: &str) -> Result<()> {
        use std::io::Write;
        Ok(if self.out.json {
            writeln!(std::io::stderr(), "{text}")
        } else {
            writeln!(std::io::stdout(), "{text}")
        }?)
    }

    fn command(&self, words: &[&str]) -> Result<Command> {
        self.say(&format!("$ redoubt {}", shlex::try_join(words.iter().copied())?))?;
        let mut command = Command::new(&self.program);
        command
            .args(words)
            .current_dir(&self.workspace)
            .env("REDOUBT_HOME", self.home.path())
            .env_remove("REDOUBT_KEY");
        command.stdin(Stdio::null()).kill_on_drop(true);
        if self.out.json {
            command.stdout(std::io::stderr());
        }
        Ok(command)
    }

    async fn step(&self, words: &[&str]) -> Result<()> {
        let status = timeout(STEP_LIMIT, self.command(words)?.status()).await??;
        ensure!(status.success(), "`redoubt {}` failed", words.join(" "));
        Ok(())
    }

    fn profile(&self, port: u16) -> String {
        let program = json!(self.program.to_string_lossy());
        format!(
            "scope = \"{SCOPE}\"\nenv = {{ SITE = \"{host}:{port}\" }}\nfilesystem = {{ read = [{program}] }}\n\n\
             [[egress]]\nhost = \"{host}\"\nports = [{port}]\naddress = \"127.0.0.1\"\n\n\
             [tool_servers.notes]\ncommand = [{program}, \"demo-part\", \"tool-server\"]\n\n\
             [[tools]]\nserver = \"notes\"\nnames = [\"save\"]\n",
            host = "docs.example.test",
        )
    }

    async fn perform(&self) -> Result<()> {
        self.say(
            "The agent here is a script, not a model. The sandbox, services and Postgres are real.",
        )?;
        self.say(
            "It all happens on this machine, in a temporary folder that is removed afterwards.\n",
        )?;
        let mut origin = Origin::start().await?;
        let profile = self.profile(origin.port);
        fs::create_dir(&self.workspace)?;
        fs::write(self.workspace.join("agent.toml"), &profile)?;
        self.say(&format!(
            "1. The profile, agent.toml, grants one host and one tool.\n\n{profile}"
        ))?;

        self.say("2. The agent works, and is refused at each door.\n")?;
        let program = self.program.to_string_lossy();
        let mut agent = self
            .command(&["run", "--profile", "agent.toml", "--", &program, "demo-part", "agent"])?
            .spawn()?;
        tokio::select! {
            status = agent.wait() => bail!("the agent ended early ({}); `redoubt doctor` checks this host", status?),
            streaming = timeout(STEP_LIMIT * 2, origin.streaming()) => {
                streaming.context("the agent never opened its stream")?;
            }
        }
        ensure!(self.workspace.join(cast::NOTES).exists(), "the tool did not save the note");

        self.say("\n3. The operator freezes its scope, mid-stream.\n")?;
        self.step(&["emergency_freeze", "demo", "--reason", "a demonstration"]).await?;
        let code = timeout(STEP_LIMIT, agent.wait()).await??.code();
        ensure!(code == Some(137), "the agent was not ended");
        let events = timeout(STEP_LIMIT, origin.cut()).await.context("the stream was not cut")?;
        self.say(&format!("The server saw the stream cut after {events} events."))?;

        self.say("\n4. Every crossing is on the record, and the record checks out.\n")?;
        self.step(&["audit", "log"]).await?;
        self.step(&["audit", "verify"]).await?;
        let result = json!({ "scripted": true, "exit_code": code, "stream_events": events, "verified": true });
        Ok(self.out.result(result, || {
            "\nNext, from a project's folder: redoubt run -- YOUR-AGENT".into()
        })?)
    }
}

pub async fn demo(out: Printer) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("redoubt-demo-").tempdir()?;
    let home = Home::at(&folder.path().canonicalize()?.join("home"))?;
    let demo =
        Demo { program: env::current_exe()?, home, workspace: folder.path().join("work"), out };
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Started whole before a signal is heeded, so that nothing half started is left behind.
    let performed = async {
        local::up(demo.home.clone()).await?;
        tokio::select! {
            performed = demo.perform() => performed,
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
        }
    };
    let performed = performed.await;
    local::stop_all(&demo.home).await.and(performed)
}
