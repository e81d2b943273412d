//! Reviewed workspaces: the run writes to a copy, and applying that is a crossing like any other.

mod changes;
mod tree;

use std::{sync::Arc, time::Duration};

use redoubt_chassis::access::Caller;
use redoubt_gate::{Allowed, Outcome, Settled};
use redoubt_model::{
    amount::Span,
    freeze::Verdict,
    identity::Role,
    policy::{Ruling, guardrails::Subject, rule},
    profile::Effect,
    record::kind,
    token::RunToken,
};
use redoubt_proto::{ApplyRequest, ApplyResponse, Changes, Open, ReissueRequest};
use serde_json::json;
use tonic::Status;

pub use self::changes::{Review, remove_all};
use self::{changes::Step, tree::Entry};
use crate::{Runner, host::Host};

const MAX_SHOWN_BYTES: usize = 7 << 20;
const CALL_LIMIT: Duration = Duration::from_secs(10);

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Status> {
    let done = tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Status::internal(error.to_string()))?;
    done.map_err(|error| Status::failed_precondition(format!("{error:#}")))
}

/// At a run's end. A copy that cannot be read is kept too.
pub async fn keep_if_changed(host: &Host, run: &str) -> bool {
    let (reviews, run) = (host.reviews.clone(), run.to_owned());
    let judge = move || match Review::load(&reviews, &run)? {
        Some(review) if review.steps()?.is_empty() => review.remove().map(|()| false),
        found => Ok(found.is_some()),
    };
    blocking(judge).await.unwrap_or(true)
}

async fn open(
    runner: &Runner,
    caller: &Caller,
    run: &str,
    role: Role,
) -> Result<(Review, RunToken), Status> {
    let (reviews, id) = (runner.host.reviews.clone(), run.to_owned());
    let review = blocking(move || Review::load(&reviews, &id)).await?.ok_or_else(|| {
        Status::not_found("no changes are held for that run: it had no --review, changed nothing, or they were applied or discarded")
    })?;
    let claims = runner
        .node
        .trust
        .run_token(&review.token)
        .map_err(|error| Status::data_loss(error.to_string()))?;
    caller.require(&runner.node, role, &claims.scope)?;
    Ok((review, claims))
}

fn require_ended(runner: &Runner, run: &str) -> Result<(), Status> {
    match runner.runs.get(run).is_some_and(|it| !it.gone.is_cancelled()) {
        true => Err(Status::failed_precondition(format!(
            "the run can still write; wait for it, or end it with `redoubt stop {run}`"
        ))),
        false => Ok(()),
    }
}

pub async fn diff(runner: &Runner, caller: &Caller, run: &str) -> Result<Changes, Status> {
    let role =
        if caller.person.roles.contains(&Role::Operator) { Role::Operator } else { Role::Approver };
    let (review, _) = open(runner, caller, run, role).await?;
    blocking(move || review.describe(&review.steps()?)).await
}

pub async fn discard(runner: &Runner, caller: &Caller, run: &str) -> Result<(), Status> {
    let (review, claims) = open(runner, caller, run, Role::Operator).await?;
    require_ended(runner, run)?;
    let record = runner
        .node
        .recorder
        .record(kind::WORKSPACE, &review.workspace.to_string_lossy())
        .in_run(&claims);
    blocking(move || review.remove()).await?;
    let record = record
        .by(&caller.person.name, &claims.scope)
        .denied(rule::APPROVAL_DENIED, "its changes were discarded");
    runner.node.recorder.settle(runner.node.recorder.keep(record), Duration::from_secs(1)).await;
    Ok(())
}

pub async fn apply(
    runner: &Runner,
    person: Caller,
    request: ApplyRequest,
) -> Result<ApplyResponse, Status> {
    let (mut review, claims) = open(runner, &person, &request.run, Role::Operator).await?;
    require_ended(runner, &request.run)?;
    // The run's own token may have expired, or been revoked by a freeze that is since thawed.
    if claims.has_expired(jiff::Timestamp::now() + CALL_LIMIT)
        || matches!(runner.enforcer.pass(claims).verdict(), Verdict::Frozen(_))
    {
        let renewal = ReissueRequest {
            authorization: person.jwt,
            token: review.token.clone(),
            to_apply: true,
        };
        review.token = crate::renewal::reissue(runner, &renewal).await?.0;
        review = blocking(move || review.save().map(|()| review)).await?;
    }
    let review = Arc::new(review);
    let changes = current(&review, &request.digest).await?.1;
    let mut caller = runner.gate.identify(&Open {
        token: review.token.clone(),
        profile: review.profile.clone(),
        ..Open::default()
    })?;
    Arc::make_mut(&mut caller.profile).approvals.hold = Span(Duration::ZERO);
    let rows = changes.changes.iter().map(
        |it| json!({ "path": it.path, "change": it.change, "entry": it.entry, "patch": it.patch }),
    );
    // The digest binds every path, and `redoubt diff` shows them all.
    let mut room = MAX_SHOWN_BYTES;
    let fits = |row: &serde_json::Value| {
        room.checked_sub(row.to_string().len()).map(|left| room = left).is_some()
    };
    let rows = Vec::from_iter(rows.take_while(fits));
    let mut shown = json!({ "digest": changes.digest, "changes": rows });
    if rows.len() < changes.changes.len() {
        shown["more_in_redoubt_diff"] = (changes.changes.len() - rows.len()).into();
    }
    let ruling = Ruling {
        effect: Effect::Write,
        holds: vec!["the workspace is reviewed".into()],
        ..Ruling::plain("filesystem.review")
    };
    let detail =
        vec![("asked_by", person.person.name.into()), ("changes", changes.changes.len().into())];
    let crossing =
        Settled::new(Ok(Allowed { ruling, subject: Subject::default(), detail }), Some(shown));
    let mut permit = match caller
        .cross(
            caller.record(kind::WORKSPACE, &changes.workspace),
            caller.span("apply", None),
            crossing,
        )
        .await
    {
        Ok((permit, ())) => permit,
        Err(denial) => {
            let pending = denial
                .pending_approval()
                .ok_or_else(|| Status::failed_precondition(denial.reason.clone()))?;
            return Ok(ApplyResponse { pending: Some(pending.into()), applied: 0 });
        }
    };
    let written = permit
        .run(async { write(&review, current(&review, &request.digest).await?.0).await })
        .await;
    match written.map_err(|denial| Status::aborted(denial.reason))? {
        Ok(()) => permit.settle(Outcome::Completed),
        Err(status) => {
            permit.fail(Outcome::Failed, "the changes were not all written");
            return Err(Status::aborted(format!(
                "{}. Some changes may be in place; applying again makes the rest",
                status.message()
            )));
        }
    }
    blocking(move || review.remove()).await?;
    Ok(ApplyResponse { pending: None, applied: changes.changes.len() as u64 })
}

/// The change, if it is still the one with `digest` and nothing stands in its way.
async fn current(review: &Arc<Review>, digest: &str) -> Result<(Vec<Step>, Changes), Status> {
    let own = review.clone();
    let (steps, changes) =
        blocking(move || own.steps().and_then(|steps| own.describe(&steps).map(|it| (steps, it))))
            .await?;
    if changes.digest != digest {
        return Err(Status::failed_precondition(
            "this is not the change that is held; see it again with `redoubt diff`",
        ));
    }
    match changes.changes.iter().find(|it| it.conflict) {
        Some(it) => Err(Status::failed_precondition(format!(
            "{} has changed in the workspace too since the run began, so nothing is applied; undo that, or discard the run's changes",
            it.path
        ))),
        None => Ok((steps, changes)),
    }
}

/// One path at a time, so that a freeze stops it between two.
async fn write(review: &Arc<Review>, mut steps: Vec<Step>) -> Result<(), Status> {
    let own = review.clone();
    let trees = Arc::new(blocking(move || own.trees()).await?);
    steps.retain(|it| it.present != it.after);
    for Step { path, present, after, .. } in steps.iter().rev() {
        let is_in_the_way = |it: &&Entry| {
            after.as_ref().is_none_or(|after| **it == Entry::Folder || *after == Entry::Folder)
        };
        if let Some(present) = present.as_ref().filter(is_in_the_way).cloned() {
            let (trees, path) = (trees.clone(), path.clone());
            blocking(move || trees[0].remove(&path, &present)).await?;
        }
    }
    for (path, entry) in steps.into_iter().filter_map(|it| Some((it.path, it.after?))) {
        let trees = trees.clone();
        blocking(move || trees[0].put(&path, &entry, &trees[1], false)).await?;
    }
    Ok(())
}
