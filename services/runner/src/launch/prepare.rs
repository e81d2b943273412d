//! From a request to a run that is admitted and planned, with no process yet.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use redoubt_chassis::{access::Caller, live_runs, random_hex, web};
use redoubt_enforcer::{LEASE_PATIENCE, Pass};
use redoubt_model::{
    autonomy,
    freeze::Verdict,
    identity::Service,
    policy::rule,
    profile::{Profile, Risk},
    record::kind,
    token::Mode,
};
use redoubt_proto::{
    AdmitRequest, IssuedToken, LARGE_MESSAGE_BYTES, Launch, release_client::ReleaseClient,
    run_event::Kind,
};
use tonic::Status;

use super::plan::plan;
use crate::{
    Runner,
    output::{Events, Output, event},
    run::Run,
    view::may_widen,
};

const ADMISSION_LIMIT: Duration = Duration::from_secs(12);
const MAX_COMMAND_BYTES: usize = 1 << 20;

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
        message: caller.message,
        runner: runner.node.id(),
        traceparent,
        ..AdmitRequest::default()
    };
    launch.secrets.retain(|name, _| name.starts_with(redoubt_model::secret::UNRECORDED));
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
        // They would change what a signed release does.
        launch.settings.clear();
    }
    if redoubt_model::digest(&launch.profile) != pass.token().profile {
        return Err(Status::permission_denied(
            "this is not the profile that the run was admitted with",
        ));
    }
    let profile = Profile::from_json(&launch.profile).map_err(Status::invalid_argument)?;
    let made = make_run(
        runner,
        launch,
        profile,
        (token.clone(), pass),
        issued.authority,
        Output::new(attached),
    )
    .await;
    if made.is_err() {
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
            let holdouts = pass.orders(|orders| autonomy::holdouts(&pass.token().scope, orders));
            let (mut profile, here) = (profile, launch.working_directory.as_ref());
            profile.filesystem.repository =
                profile.filesystem.repository && may_widen(here, &own.host.checkouts, &holdouts);
            let (mut view, group, mut notes) =
                plan(&own, &launch, &profile, pass.token(), docker, bundle.transpose()?)?;
            let (claims, user) = (pass.token(), group.containers().map(|it| it.user.0));
            if claims.mode() != Some(&Mode::Evaluation) {
                view.withhold(&holdouts)?;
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
            let credentials = (token.clone(), launch.profile.clone());
            let store = super::files::plan(
                &own,
                (&claims.run, &profile),
                credentials,
                user,
                &mut view,
                &mut notes,
            )?;
            // Where it cannot be paused, a freeze ends a job. `plan` has said so.
            let profile = if group.cannot_pause().is_some() {
                Profile { risk: Risk::High, ..profile }
            } else {
                profile
            };
            let run =
                Arc::new(Run::new(launch, profile, (token, pass), (view, store), group, output));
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
