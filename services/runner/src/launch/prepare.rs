//! From a request to a run that is admitted and planned, with no process yet.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use redoubt_chassis::{access::Caller, live_runs, random_hex, within};
use redoubt_model::{
    identity::Service,
    policy::rule,
    profile::{Profile, Risk},
    record::kind,
    text::inert,
    token::RunToken,
};
use redoubt_proto::{AdmitRequest, Launch, release_client::ReleaseClient, run_event::Kind};
use tonic::Status;

use crate::{
    Runner,
    cgroup::{FIX, Group},
    output::{Events, Output, event},
    run::Run,
    sandbox::environment,
    view::{Found, View, kept_home, worktree_grant},
};

const ADMISSION_LIMIT: Duration = Duration::from_secs(12);
const MAX_COMMAND_BYTES: usize = 1 << 20;

pub async fn prepare(
    runner: &Arc<Runner>,
    caller: Caller,
    launch: Launch,
    events: &Events,
) -> Result<Arc<Run>, Status> {
    let profile = Profile::from_json(&launch.profile).map_err(Status::invalid_argument)?;
    if launch.command.is_empty()
        || launch.command.iter().map(|word| word.len() + 4).sum::<usize>() > MAX_COMMAND_BYTES
    {
        return Err(Status::invalid_argument(
            "a run needs a command, of at most 1 MiB; pass long text in a file",
        ));
    }
    // First, so that nothing is read or made on this host for a launch that is not allowed.
    let request = AdmitRequest {
        authorization: caller.jwt,
        run: format!("run-{}", random_hex(6)),
        profile: launch.profile.clone(),
        signature: launch.signature.clone(),
        command: launch.command.clone(),
        working_directory: launch.working_directory.clone(),
    };
    let node = &runner.node;
    let token =
        within(ADMISSION_LIMIT, ReleaseClient::new(node.channel(Service::Release)).admit(request))
            .await;
    let (token, pass) = runner.take_token(token)?;

    let attempt = node.recorder.record(kind::SANDBOX, launch.program()).in_run(pass.token());
    let (own, output) = (runner.clone(), Output::new((!launch.detach).then_some(events)));
    let planned = tokio::task::spawn_blocking(move || {
        let (view, group, notes) = plan(&own, &launch, &profile, pass.token())?;
        let run = Arc::new(Run::new(launch, profile, (token, pass), view, group, output));
        own.runs.insert(&run).map_err(|reason| anyhow!(reason))?;
        if let Err(error) = live_runs::add(&own.node.home, &run.id, &run.scope) {
            tracing::error!("{} can be frozen only by its scope: {error}", run.id);
        }
        anyhow::Ok((run, notes))
    });
    match planned.await.unwrap_or_else(|error| Err(error.into())) {
        Ok((run, notes)) => {
            notes.into_iter().for_each(|note| drop(events.try_send(event(Kind::Note(note)))));
            Ok(run)
        }
        Err(error) => {
            let reason = format!("{error:#}");
            node.recorder.refuse(attempt, rule::SANDBOX, &reason).await;
            Err(Status::failed_precondition(reason))
        }
    }
}

/// Also gives what the person launching should be told.
fn plan(
    runner: &Runner,
    launch: &Launch,
    profile: &Profile,
    claims: &RunToken,
) -> Result<(View, Group, Vec<String>)> {
    let (host, mut notes) = (&runner.host, Vec::new());
    let mut view = View::plan(
        &profile.filesystem,
        &launch.working_directory,
        &launch.user_home,
        &host.masked,
    )?;
    let env = environment(&claims.run, &view, &launch.env, &profile.pass_env, &profile.env, true);
    let (program, path) = (launch.program(), env.get("PATH").map_or("", String::as_str));
    if let Found::Hidden { grants, stand_in } = view.find(program, path) {
        let (program, command) = (inert(program), command_with(launch, "--read", &grants));
        if !stand_in {
            bail!(
                "{program} is installed where the sandbox cannot see it. \
                 This grants its installation and its interpreter:\n\n  {command}\n"
            );
        }
        notes.push(format!(
            "{program} runs with the system's programs, since the sandbox cannot see \
             those earlier on your PATH. For yours:\n  {command}"
        ));
    }
    if let Some(repository) = worktree_grant(&view) {
        notes.push(format!(
            "git's repository is outside this folder. To let the run commit, add: --write {}",
            quoted(&repository.to_string_lossy())
        ));
    }
    if let Some(name) = &profile.home {
        view.keep_home_in(kept_home(&host.homes, &claims.launched_by, name)?)?;
    }

    let sandboxes = 1 + profile.tool_servers.len() as u32;
    let group = Group::create(&host.cgroups, &claims.run, &profile.limits, sandboxes)
        .map_err(|reason| anyhow!(reason))?;
    ensure!(
        profile.risk == Risk::High || group.can_pause(),
        "a freeze pauses a run with risk = \"low\", and that cannot be enforced here: {}. \
         Use risk = \"high\", or {FIX}",
        group.unified.as_ref().err().map_or("", String::as_str)
    );
    let missing =
        [("memory", group.memory_bytes.is_none()), ("process", group.processes.is_none())];
    let missing: Vec<_> =
        missing.into_iter().filter(|(_, missing)| *missing).map(|(name, _)| name).collect();
    if !missing.is_empty() {
        notes.push(format!(
            "this run has no default {} limit; `redoubt doctor` says why",
            missing.join(" or ")
        ));
    }
    Ok((view, group, notes))
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| inert(word), Into::into)
}

/// The caller's own command line, with `flag` added for each path.
fn command_with(launch: &Launch, flag: &str, paths: &[PathBuf]) -> String {
    let added =
        paths.iter().flat_map(|path| [flag.to_owned(), path.to_string_lossy().into_owned()]);
    let words = launch
        .flags
        .iter()
        .cloned()
        .chain(added)
        .chain(["--".to_owned()])
        .chain(launch.command.iter().cloned());
    format!("redoubt run {}", words.map(|word| quoted(&word)).collect::<Vec<_>>().join(" "))
}
