//! From a request to a run that is admitted and planned, with no process yet.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail};
use redoubt_chassis::{access::Caller, live_runs, random_hex, web};
use redoubt_enforcer::Pass;
use redoubt_model::{
    autonomy,
    freeze::Verdict,
    identity::Service,
    policy::rule,
    profile::{Profile, Risk},
    record::kind,
    text::inert,
    token::{Mode, RunToken},
};
use redoubt_proto::{
    AdmitRequest, IssuedToken, LARGE_MESSAGE_BYTES, Launch, release_client::ReleaseClient,
    run_event::Kind,
};
use tonic::Status;

use crate::{
    Runner,
    cgroup::{FIX, Group},
    container::{self, Containers, Daemon, Image},
    enclosure::Enclosure,
    output::{Events, Output, event},
    review::Review,
    run::Run,
    sandbox::environment,
    view::{Found, View, kept_home, worktree_grant},
};

const ADMISSION_LIMIT: Duration = Duration::from_secs(12);
const MAX_COMMAND_BYTES: usize = 1 << 20;
pub const LEASE_PATIENCE: Duration = Duration::from_secs(3);

/// The rule and the reason for a run that is held before it has started.
pub fn held(pass: &Pass) -> (&'static str, &'static str) {
    match pass.lacks_monitor() {
        true => (
            rule::MONITOR,
            "the profile requires a live monitor that may freeze its scope, and there is none; see `redoubt monitor`",
        ),
        false => {
            (rule::LEASE, "nothing starts while the freeze service is away; see `redoubt status`")
        }
    }
}

/// First of all, so that nothing is read or made on this host for a launch that is not allowed.
pub async fn admit(
    runner: &Runner,
    caller: Caller,
    launch: &mut Launch,
    traceparent: Option<String>,
) -> Result<IssuedToken, Status> {
    if launch.route.is_none() {
        Profile::from_json(&launch.profile).map_err(Status::invalid_argument)?;
    }
    if launch.command.is_empty() && launch.route.is_none()
        || launch.command.iter().map(|word| word.len() + 4).sum::<usize>() > MAX_COMMAND_BYTES
    {
        return Err(Status::invalid_argument(
            "a run needs a command, of at most 1 MiB; pass long text in a file",
        ));
    }
    let request = AdmitRequest {
        authorization: caller.jwt,
        run: format!("run-{}", random_hex(6)),
        profile: launch.profile.clone(),
        signature: launch.signature.clone(),
        command: launch.command.clone(),
        working_directory: launch.working_directory.clone(),
        traceparent,
        secrets: std::mem::take(&mut launch.secrets),
        route: launch.route.clone(),
    };
    let admit = |channel, request| async {
        ReleaseClient::new(channel)
            .max_decoding_message_size(LARGE_MESSAGE_BYTES)
            .admit(request)
            .await
    };
    let admitted =
        runner.node.replicas(Service::Release).send(ADMISSION_LIMIT, &request, admit).await;
    admitted.map_err(|status| Status::new(status.code(), status.message()))
}

pub async fn prepare(
    runner: &Arc<Runner>,
    mut launch: Launch,
    issued: IssuedToken,
    attached: Option<&Events>,
    events: &Events,
) -> Result<Arc<Run>, Status> {
    let (token, pass) = runner.take_token(Ok(issued.clone()))?;
    if pass.token().release.is_some() {
        (launch.profile, launch.command, launch.mcp_config) =
            (issued.profile, issued.command, None);
    }
    if redoubt_model::digest(&launch.profile) != pass.token().profile {
        return Err(Status::permission_denied(
            "this is not the profile that the run was admitted with",
        ));
    }
    let profile = Profile::from_json(&launch.profile).map_err(Status::invalid_argument)?;
    let has_secrets = profile.all_egress().iter().any(|it| it.secret.is_some());
    let made = make_run(
        runner,
        launch,
        profile,
        (token.clone(), pass),
        issued.authority,
        Output::new(attached),
    )
    .await;
    if made.is_err() && has_secrets {
        super::ending::tell_release(runner, token);
    }
    let (run, notes) = made?;
    notes.into_iter().for_each(|note| drop(events.try_send(event(Kind::Note(note)))));
    Ok(run)
}

/// Plans a run that has its token. Also gives what the person launching should be told.
pub async fn make_run(
    runner: &Arc<Runner>,
    mut launch: Launch,
    profile: Profile,
    (token, pass): (String, Pass),
    authority: String,
    output: Output,
) -> Result<(Arc<Run>, Vec<String>), Status> {
    let (node, own) = (&runner.node, runner.clone());
    let attempt = node.recorder.record(kind::SANDBOX, launch.program()).in_run(pass.token());
    // `release` can hold a lease that this runner lacks.
    if pass.settled(LEASE_PATIENCE).await == Verdict::Hold {
        let (rule, reason) = held(&pass);
        node.recorder.refuse(attempt, rule, reason).await;
        return Err(Status::unavailable(reason));
    }
    // One that only holds a token's tool servers is not counted among the runs.
    let seat = match pass.token().unsandboxed {
        None => Some(runner.gate.seat(&pass).await).transpose(),
        Some(_) => Ok(None),
    };
    let seat = match seat {
        Ok(seat) => seat,
        Err(denial) => {
            node.recorder.refuse(attempt, denial.rule, &denial.reason).await;
            return Err(Status::resource_exhausted(denial.reason));
        }
    };
    let planned = async {
        let packages = crate::package::provide_all(runner, &token, pass.token()).await?;
        let default = Some(&node.config.default_image).filter(|name| !name.is_empty());
        let mut docker = None;
        if let Some(name) = profile.image.as_ref().or(default) {
            let daemon = runner.docker().await?;
            let image = daemon.image(name).await?;
            // The caller's would name folders that the image does not have.
            launch.env.remove("PATH");
            launch.env.extend(image.env.get_key_value("PATH").map(|(a, b)| (a.clone(), b.clone())));
            docker = Some((daemon, image));
        }
        let planned = tokio::task::spawn_blocking(move || {
            let is_needed = !authority.is_empty() || own.node.config.extra_ca.is_some();
            let bundle = is_needed
                .then(|| web::roots(&own.node.config).map(|roots| web::bundle(&roots, &authority)));
            let (mut view, group, notes) =
                plan(&own, &launch, &profile, pass.token(), docker, bundle.transpose()?)?;
            let (claims, user) = (pass.token(), group.containers().map(|it| it.user.0));
            if claims.mode() != Some(&Mode::Evaluation) {
                view.withhold(&pass.orders(|orders| autonomy::holdouts(&claims.scope, orders)))?;
            }
            match (packages.own, claims.job()) {
                (Some(parent), Some(_)) => view.equip_for_job(
                    crate::job::begin(&own, &claims.run, &parent, user)?,
                    packages.parts,
                ),
                (Some(folder), None) => view.start_in_package(folder),
                (None, _) => {}
            }
            if claims.is_shadow() {
                crate::shadow::begin(&own, &claims.run, &mut view, user)?;
            }
            if profile.filesystem.review {
                Review::begin(
                    own.host.reviews.join(&claims.run),
                    view.working_directory.clone(),
                    &mut view,
                    user,
                    (&token, &launch.profile),
                )?;
            }
            // Where it cannot be paused, a freeze ends a job. `plan` has said so.
            let profile = if group.cannot_pause().is_some() {
                Profile { risk: Risk::High, ..profile }
            } else {
                profile
            };
            let run = Arc::new(Run::new(launch, profile, (token, pass), view, group, output));
            own.runs.insert(&run).map_err(|reason| anyhow!(reason))?;
            if let Err(error) = live_runs::add(&own.node.home, &run.id, &run.scope) {
                tracing::error!("{} can be frozen only by its scope: {error}", run.id);
            }
            anyhow::Ok((run, notes))
        });
        planned.await?
    };
    match planned.await {
        Ok((run, notes)) => {
            if let Some(seat) = seat {
                tokio::spawn(run.gone.clone().run_until_cancelled_owned(seat.keep()));
            }
            Ok((run, notes))
        }
        Err(error) => {
            let reason = format!("{error:#}");
            // Files that cannot be copied are no evidence against a release.
            let rule =
                if error.is::<crate::shadow::Uncopied>() { rule::SHADOW } else { rule::SANDBOX };
            node.recorder.refuse(attempt, rule, &reason).await;
            Err(Status::failed_precondition(reason))
        }
    }
}

/// The view of a run on this host's own programs.
fn host_view(
    runner: &Runner,
    launch: &Launch,
    profile: &Profile,
    run: &str,
    notes: &mut Vec<String>,
) -> Result<View> {
    let masked = &runner.host.masked_for(launch);
    let view = View::plan(
        &profile.filesystem,
        &launch.working_directory,
        &launch.user_home,
        masked,
        true,
    )?;
    let env = environment(run, &view, &launch.env, &profile.pass_env, (&profile.env, &[]), true);
    let (program, path) = (launch.program(), env.get("PATH").map_or("", String::as_str));
    // A release starts in its package, which is where a relative path leads.
    let is_in_a_package =
        launch.route.is_some() && program.contains('/') && !program.starts_with('/');
    if !program.is_empty()
        && !is_in_a_package
        && let Found::Hidden { grants, stand_in } = view.find(program, path)
    {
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
    Ok(view)
}

fn plan(
    runner: &Runner,
    launch: &Launch,
    profile: &Profile,
    claims: &RunToken,
    docker: Option<(Arc<Daemon>, Image)>,
    bundle: Option<String>,
) -> Result<(View, Enclosure, Vec<String>)> {
    let (host, mut notes) = (&runner.host, Vec::new());
    let mut view = match &docker {
        Some((daemon, image)) => {
            container::plan::view((daemon, image), host, launch, profile, &mut notes)?
        }
        None => host_view(runner, launch, profile, &claims.run, &mut notes)?,
    };
    view.give(profile, bundle, launch.mcp_config.as_ref())?;
    if let Some(repository) = worktree_grant(&view) {
        notes.push(format!(
            "git's repository is outside this folder. To let the run commit, add: --write {}",
            quoted(&repository.to_string_lossy())
        ));
    }
    if let Some(name) = &profile.home {
        let mut folder = kept_home(&host.homes, &claims.launched_by, name)?;
        if docker.is_some() {
            // A container's user is not the runner's. The private folder above keeps others out.
            folder.set_file_name(format!("{name}@{}", container::plan::user_for(&view).0));
            fs::create_dir_all(&folder)?;
            fs::set_permissions(&folder, fs::Permissions::from_mode(0o777))?;
        }
        view.keep_home_in(folder)?;
    }

    let sandboxes = 1 + profile.tool_servers.len() as u32;
    let (run, limits) = (&claims.run, &profile.limits);
    let group = match docker {
        Some(docker) => {
            Enclosure::Containers(Containers::new(docker, run, &view, limits, sandboxes)?)
        }
        None => Enclosure::Cgroup(
            Group::create(&host.cgroups, run, limits, sandboxes)
                .map_err(|reason| anyhow!(reason))?,
        ),
    };
    crate::sampling::equip(&mut view, profile, &group, &runner.node)?;
    for key in profile.idle_limits() {
        notes.push(format!(
            "nothing counts against {key}, since no grant has a `meter` or a `price`"
        ));
    }
    if claims.job().is_some() && group.cannot_pause().is_some() {
        notes.push(
            "a freeze will end this job, since it cannot be paused here; `redoubt doctor` says why"
                .into(),
        );
    } else if let Some(cause) = group.cannot_pause().filter(|_| profile.risk == Risk::Low) {
        bail!(
            "a freeze pauses a run with risk = \"low\", and that cannot be enforced here: {cause}. \
             Use risk = \"high\", or {FIX}"
        );
    }
    let missing =
        [("memory", group.memory_bytes().is_none()), ("process", group.processes().is_none())];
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
