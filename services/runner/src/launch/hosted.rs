//! A run with no workload, which holds the tool servers of an agent that Redoubt did not start.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use redoubt_enforcer::Pass;
use redoubt_model::{
    freeze::Verdict,
    identity::Service,
    policy::rule,
    profile::{Profile, Risk},
};
use redoubt_proto::{Launch, Open, ProfileRequest, release_client::ReleaseClient};
use tonic::Status;

use super::{ending, prepare::make_run, record_sandbox};
use crate::{
    Runner,
    output::Output,
    run::{Cause, Run},
};

const CALL_LIMIT: Duration = Duration::from_secs(10);
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// It lasts until its token expires or is revoked.
pub async fn host_tools(
    runner: &Arc<Runner>,
    open: &Open,
    pass: &Pass,
) -> Result<Arc<Run>, Status> {
    let (spent, claims) = (runner.hosting.lock().await, pass.token());
    if let Some(run) = runner.runs.get_live(&claims.run) {
        return Ok(run);
    }
    if spent.contains(&claims.run) {
        return Err(Status::resource_exhausted(
            "this token's tool servers have reached a limit; issue another",
        ));
    }
    let good = redoubt_model::digest(&open.profile) == claims.profile
        && !claims.has_expired(Timestamp::now())
        && pass.verdict() == Verdict::Go;
    let place = claims.unsandboxed.clone().filter(|_| good);
    let place = place.ok_or_else(|| Status::permission_denied("this token starts nothing"))?;
    let profile = Profile::from_json(&open.profile).map_err(Status::invalid_argument)?;
    let mut launch = Launch {
        profile: open.profile.clone(),
        working_directory: place.working_directory,
        user_home: place.user_home,
        caller_state: place.caller_state,
        detach: true,
        ..Launch::default()
    };
    // Its token cannot be resumed, so a freeze ends it.
    let profile = Profile { risk: Risk::High, home: None, agent: None, ..profile };
    let authority =
        match profile.inspects() || open.profile.contains(redoubt_model::secret::UNRECORDED) {
            true => {
                let ask =
                    |channel, request| async { ReleaseClient::new(channel).profile(request).await };
                let (release, request) = (
                    runner.node.replicas(Service::Release),
                    ProfileRequest { token: open.token.clone() },
                );
                let answer = release.send(CALL_LIMIT, &request, ask).await?;
                launch.secrets = answer.values;
                answer.authority
            }
            false => String::new(),
        };
    let credentials = (open.token.clone(), pass.clone());
    let (run, _) =
        make_run(runner, launch, profile, credentials, authority, Output::new(None)).await?;
    run.output.close();
    let opening = async {
        super::files::furnish(&run, None).await.map_err(|status| (rule::SANDBOX, status))?;
        record_sandbox(runner, &run, None).await
    };
    let opening = match opening.await {
        Ok(opening) => opening,
        Err(refusal) => {
            run.end(Cause::Disconnected);
            run.gone.cancel();
            return Err(ending::never_started(runner, &run, Some(refusal)).await);
        }
    };
    run.mark_running();
    let (runner, kept) = (runner.clone(), run.clone());
    tokio::spawn(async move {
        let expired = async {
            while !kept.credentials().1.token().has_expired(Timestamp::now()) {
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
        };
        tokio::select! {
                    () = kept.over.cancelled() => {}
                    () = expired => kept.end(Cause::Exited(0)),
                    cause = super::limits(&runner, &kept) => {
        let is_spent = matches!(cause, Cause::Limit { .. });
        kept.end(cause);
        // Before it is cleared away, since only then can another be made.
        if is_spent { runner.hosting.lock().await.insert(kept.id.clone()); }
        }
                }
        join_all(kept.sandboxes().iter().map(|sandbox| sandbox.gone())).await;
        kept.gone.cancel();
        ending::conclude(&runner, &kept, &opening, String::new()).await
    });
    Ok(run)
}
