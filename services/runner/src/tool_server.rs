//! Runs a stdio tool server for the gateway. It acts on files that the agent wrote, so it is no more
//! trusted than the agent: it gets a sandbox of its own, in the run's cgroup.

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use redoubt_chassis::link::{Broken, Link, Sideband, pump};
use redoubt_enforcer::Pass;
use redoubt_model::{freeze::Verdict, identity::Service, text::inert};
use redoubt_proto::{ToolServerState, notice};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    time::timeout,
};

use crate::{
    Runner,
    doors::Door,
    run::Run,
    sandbox::{Ends, Sandbox, Spec, environment},
    view::Found,
};

const ERROR_TAIL_BYTES: usize = 600;
const KNOCK_PAUSE: Duration = Duration::from_millis(500);
const MAX_KNOCKS: usize = 240;

pub struct ToolServer {
    pub runner: Arc<Runner>,
    pub run: Arc<Run>,
    pub name: String,
}

impl ToolServer {
    /// Until the run ends, its token is revoked, or the gateway hangs up.
    pub async fn serve(self, pass: Pass, mut link: Link, sideband: Sideband) {
        let run = self.run.clone();
        link.on_notice(move |notice| run.hear(notice));
        let work = async {
            // The gateway only wants to know how long the run lasts.
            if self.name.is_empty() {
                return link.drain().await;
            }
            self.report("starting", String::new());
            if let Err(error) = self.relay(&mut link).await {
                self.report("failed", format!("{error:#}"));
            }
            // One that died with its run has not failed, and the gateway must not hear that it has.
            if self.run.cause().is_none() {
                sideband.end().await;
            }
            link.drain().await;
        };
        tokio::select! {
        biased;
        () = self.run.over.cancelled() => {}
        () = sideband.closed() => {}
        _ = pass.guard(work) => {} }
        if self.name.is_empty() {
            self.await_another_gateway(&pass).await;
        }
    }

    /// The tool servers went with the gateway. The next one starts them before the agent asks, since an
    /// agent that lists its tools meanwhile would find them missing.
    async fn await_another_gateway(&self, pass: &Pass) {
        let is_wanted = || {
            !self.run.over.is_cancelled()
                && pass.token().unsandboxed.is_none()
                && pass.verdict() == Verdict::Go
        };
        let door = Door {
            runner: self.runner.clone(),
            run: self.run.clone(),
            service: Service::Gateway,
            tool_server: String::new(),
        };
        for server in
            self.run.row().tool_servers.into_iter().filter(|it| it.state == "ready" && is_wanted())
        {
            self.run.hear(notice::Kind::ToolServer(ToolServerState {
                state: "starting".into(),
                ..server
            }));
        }
        for _ in 0..MAX_KNOCKS {
            tokio::time::sleep(KNOCK_PAUSE).await;
            if !is_wanted() || self.run.profile.tools.is_empty() || door.knock().await {
                break;
            }
        }
    }

    fn report(&self, state: &str, detail: String) {
        self.run.hear(notice::Kind::ToolServer(ToolServerState {
            name: self.name.clone(),
            state: state.into(),
            unmatched: Vec::new(),
            detail,
        }));
    }

    async fn start(&self) -> Result<(Sandbox, Ends)> {
        let (run, name) = (&self.run, &self.name);
        let server =
            run.profile.tool_servers.get(name).context("the profile has no such tool server")?;
        let view = run.view.with_read(&server.read)?;
        if let Some(cause) = self.runner.host.cannot_guard().filter(|_| !server.read.is_empty()) {
            tokio::task::block_in_place(|| view.refuse_what_needs_a_guard(cause))?;
        }
        let fill = |word: &String| match redoubt_model::secret::unrecorded(word) {
            Some(name) => run
                .launch
                .secrets
                .get(name)
                .cloned()
                .context("it needs the --mcp-config that it came from"),
            None => Ok(word.clone()),
        };
        let own = server.env.iter().map(|(name, value)| Ok((name.clone(), fill(value)?)));
        let own = own.collect::<Result<_>>()?;
        let env = environment(&run.id, &view, &run.launch, &[], (&own, &server.egress), false);
        let mut command = server.command.iter().map(fill).collect::<Result<Vec<_>>>()?;
        let program = command.first_mut().context("it has no command")?;
        if let Some(in_home) = program.strip_prefix("~/") {
            *program = view.home.join(in_home).to_string_lossy().into_owned();
        }
        if run.group.containers().is_none()
            && let Found::Hidden { grants, stand_in: false } =
                view.find(program, env.get("PATH").map_or("", String::as_str))
        {
            bail!(
                "{program} is installed where its sandbox cannot see it; add read = {grants:?} to [tool_servers.{name}]"
            );
        }
        let cannot_run = format!("cannot run {program}");
        let spec = Spec {
            view: &view,
            store: run.store.as_ref(),
            group: &run.group,
            command,
            env,
            user: &run.launch.user_name,
            umask: run.umask(),
            terminal: None,
            merge_errors: false,
            egress: &server.egress,
            ingress: false,
            home: None,
            of_run: Some(&run.view),
        };
        let (mut sandbox, ends) = Sandbox::start(&self.runner.host, spec).await?;
        run.adopt(&sandbox.handle);
        sandbox.go().await.map_err(|failure| anyhow!("{cannot_run}: {}", failure.reason))?;
        Ok((sandbox, ends))
    }

    /// `Ok` if the gateway ended it, and an error if it ended by itself.
    async fn relay(&self, link: &mut Link) -> Result<()> {
        let (mut sandbox, Ends { input, mut output, errors, egress, .. }) = self.start().await?;
        let door = Door {
            runner: self.runner.clone(),
            run: self.run.clone(),
            service: Service::Egress,
            tool_server: self.name.clone(),
        };
        let (from_gateway, mut to_gateway) = tokio::io::split(link);
        let requests = async {
            // Its output ending says more than its input closing does.
            if let Err(Broken::Writer(_)) = pump(from_gateway, input).await {
                pending::<()>().await;
            }
        };
        let mut last_errors = Vec::new();
        let mut read_errors = Box::pin(keep_tail(errors, &mut last_errors));
        let mut errors_ended = false;
        let replies = async {
            let _ = tokio::io::copy(&mut output, &mut to_gateway).await;
            to_gateway.flush().await
        };
        let background = async {
            tokio::join!(door.serve_all(egress), async {
                (&mut read_errors).await;
                errors_ended = true;
            })
        };
        tokio::select! {
            () = requests => return Ok(()),
            _ = replies => {}
            _ = background => {}
        }
        let patience = Duration::from_secs(1);
        let code = timeout(patience, sandbox.exited(|| ())).await.ok().flatten();
        if !errors_ended {
            let _ = timeout(patience, &mut read_errors).await;
        }
        drop(read_errors);
        let status = code
            .map_or("it closed its output".into(), |code| format!("it exited with status {code}"));
        match String::from_utf8_lossy(&last_errors).trim() {
            "" => bail!(status),
            words => bail!("{status}, after: {}", inert(words)),
        }
    }
}

async fn keep_tail(mut errors: pipe::Receiver, tail: &mut Vec<u8>) {
    let mut buffer = vec![0; 8 << 10];
    while let Ok(length @ 1..) = errors.read(&mut buffer).await {
        tail.extend(&buffer[..length]);
        tail.drain(..tail.len().saturating_sub(ERROR_TAIL_BYTES));
    }
}
