//! Applying what is held back, which is a crossing like any other.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use redoubt_chassis::access::Caller;
use redoubt_chassis::files::remove_all;
use redoubt_gate::{Allowed, Outcome, Settled};
use redoubt_model::{
    amount::Span,
    freeze::Verdict,
    identity::Role,
    policy::{Ruling, guardrails::Subject},
    profile::Effect,
    record::kind,
};
use redoubt_proto::{ApplyRequest, ApplyResponse, Changes, Open, ReissueRequest};
use redoubt_workspace::{
    journal::MAX_KEPT_FILE_BYTES,
    tree::{self, Version, Write, spelt},
};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{
    blocking,
    describe::{self, Patcher},
    history::{Found, History, Made, Room},
    open_ended,
    selection::Selection,
    step::Step,
    store::{Pack, Store},
};
use crate::Runner;

const MAX_SHOWN_BYTES: usize = 7 << 20;
const CALL_LIMIT: Duration = Duration::from_secs(10);

/// What one request would write.
struct Application {
    history: History,
    steps: Vec<Step>,
    /// How many other changes are held.
    left: usize,
    changes: Changes,
}

impl Application {
    /// If it is still the change with `digest`, and nothing stands in its way.
    fn of(store: &Store, selection: &Selection, digest: &str) -> Result<Self> {
        let history = History::of(store)?;
        let (steps, left) = describe::selected_steps(store, &history, selection)?;
        ensure!(!steps.is_empty(), "no changes are held for that run");
        let changes = describe::held(store, &steps, &mut Patcher::default())?;
        ensure!(
            changes.digest == digest,
            "this is not the change that is held; see it again with `redoubt diff`"
        );
        if let Some(it) = changes.changes.iter().find(|it| it.conflict) {
            anyhow::bail!(
                "{} has changed in the workspace too since the run began, so nothing is applied; \
                 name the other paths after --apply, or discard the run's changes",
                it.path
            );
        }
        if let Some(it) = changes.changes.iter().find(|it| it.has_placeholder) {
            anyhow::bail!(
                "the run changed a line of {} that has a placeholder, which would overwrite your real value, so \
                 nothing is applied; make that edit yourself, and name the other paths after --apply",
                it.path
            );
        }
        Ok(Self { history, steps, left, changes })
    }

    /// What an approver is shown. The digest binds every path, and `redoubt diff` shows them all.
    fn shown(&self) -> serde_json::Value {
        let (all, mut room) = (&self.changes.changes, MAX_SHOWN_BYTES);
        let fits = |row: &serde_json::Value| {
            room.checked_sub(row.to_string().len()).map(|left| room = left).is_some()
        };
        let rows = Vec::from_iter(all.iter().map(describe::row).take_while(fits));
        let mut shown = json!({ "digest": self.changes.digest, "changes": rows });
        if rows.len() < all.len() {
            shown["more_in_redoubt_diff"] = (all.len() - rows.len()).into();
        }
        shown
    }

    /// One path at a time, so that a freeze stops it between two. What it replaces is kept for undo.
    fn write(mut self, store: &Store, stopped: &CancellationToken) -> Result<()> {
        store.save()?;
        let (mut pack, mut room, masks) =
            (store.pack()?, Room::default(), self.history.masks(store));
        let found = Vec::from_iter(
            self.steps
                .iter()
                .filter(|it| !it.is_done)
                .map(|it| (it.path.clone(), keep(it, &mut pack))),
        );
        let written = write_each(&self.steps, stopped);
        for (path, before) in found {
            let (made, left) = (&mut self.history.made, tree::stamp(&path).unwrap_or(before.stamp));
            let position = made.partition_point(|it| it.path < path);
            let mut own = match made
                .get(position)
                .is_some_and(|it| it.path == path)
                .then(|| made.remove(position))
            {
                Some(earlier) if earlier.left == before.stamp => {
                    Made { left, is_applied: true, ..earlier }
                }
                _ => Made { path, before, left, is_applied: true, ..Made::default() },
            };
            if own.settle(store, &masks, &mut room, Some(&mut pack)) {
                made.insert(position, own);
            }
        }
        if written.is_ok() {
            self.history
                .held
                .retain(|held| self.steps.binary_search_by(|it| it.path.cmp(&held.path)).is_err());
            match store.copy()? {
                Some(_) if self.left == 0 => remove_all(&store.copy_folder)?,
                Some(mut copy) => copy.note_applied(&self.steps)?,
                None => {}
            }
        }
        self.history.save(store).and(written)
    }
}

fn keep(step: &Step, pack: &mut Pack) -> Found {
    let stamp = step.present.filter(|it| !it.kind().is_dir() && it.size <= MAX_KEPT_FILE_BYTES);
    let kept = stamp.and_then(|it| pack.add(&Version::at(&step.path, it).ok()?.content).ok());
    Found { stamp: step.present, kept }
}

fn write_each(steps: &[Step], stopped: &CancellationToken) -> Result<()> {
    let make = |write: Write| {
        ensure!(!stopped.is_cancelled(), "it was stopped");
        ensure!(write.make()?, "{} has just changed in the workspace", spelt(&write.path));
        Ok(())
    };
    let is_in_the_way = |it: &Step| {
        it.present.is_some_and(|own| it.new.is_none() || own.kind().is_dir() || it.is_a_folder())
    };
    let steps = || steps.iter().filter(|it| !it.is_done);
    for step in steps().rev().filter(|it| is_in_the_way(it)) {
        make(Write { path: step.path.clone(), expected: step.present, new: None })?;
    }
    for step in steps().filter(|it| it.new.is_some()) {
        let missing = step.path.ancestors().skip(1).take_while(|it| it.symlink_metadata().is_err());
        for folder in Vec::from_iter(missing).into_iter().rev() {
            make(Write { path: folder.into(), expected: None, new: Some(Version::folder(0o755)) })?;
        }
        let new = step
            .new
            .clone()
            .map(|it| if it.kind().is_dir() { Version::folder(it.mode | 0o700) } else { it });
        make(Write {
            path: step.path.clone(),
            expected: step.present.filter(|_| !is_in_the_way(step)),
            new,
        })?;
    }
    Ok(())
}

pub async fn apply(
    runner: &Runner,
    person: Caller,
    request: ApplyRequest,
) -> Result<ApplyResponse, Status> {
    let (mut store, claims, _turn) =
        open_ended(runner, &person, &request.run, Role::Operator).await?;
    // The run's own token may have expired, or been revoked by a freeze that is since thawed.
    if claims.has_expired(jiff::Timestamp::now() + CALL_LIMIT)
        || matches!(runner.enforcer.pass(claims).verdict(), Verdict::Frozen(_))
    {
        let renewal = ReissueRequest {
            authorization: person.jwt,
            token: store.token.clone(),
            to_apply: true,
            message: person.message,
            runner: runner.node.id(),
        };
        store.token = crate::renewal::reissue(runner, &renewal).await?.0;
        store = blocking(move || store.save().map(|()| store)).await?;
    }
    let (selection, store) = (
        Selection::new(&request.paths, &request.working_directory, &store.workspace),
        Arc::new(store),
    );
    let own = store.clone();
    let application = blocking(move || Application::of(&own, &selection, &request.digest)).await?;
    let (count, left) = (application.steps.len(), application.left as u64);
    let mut caller = runner.gate.identify(&Open {
        token: store.token.clone(),
        profile: store.profile.clone(),
        ..Open::default()
    })?;
    Arc::make_mut(&mut caller.profile).approvals.hold = Span(Duration::ZERO);
    let (key, why) = match store.copy_folder.exists() {
        true => ("filesystem.review", "the workspace is reviewed"),
        false => ("filesystem.protect", "the paths are protected"),
    };
    let ruling = Ruling { effect: Effect::Write, holds: vec![why.into()], ..Ruling::plain(key) };
    let detail = vec![("asked_by", person.person.name.into()), ("changes", count.into())];
    let crossing = Settled::new(
        Ok(Allowed { ruling, subject: Subject::default(), detail }),
        Some(application.shown()),
    );
    let record = caller.record(kind::WORKSPACE, &application.changes.workspace);
    let mut permit = match caller.cross(record, caller.span("apply", None), crossing).await {
        Ok((permit, ())) => permit,
        Err(denial) => {
            let pending = denial
                .pending_approval()
                .ok_or_else(|| Status::failed_precondition(denial.reason.clone()))?;
            return Ok(ApplyResponse {
                pending: Some(pending.into()),
                applied: 0,
                left: left + count as u64,
            });
        }
    };
    let stopped = CancellationToken::new();
    let _stop_on_drop = stopped.clone().drop_guard();
    let written = permit.run(blocking(move || application.write(&store, &stopped))).await;
    if let Err(status) = written.map_err(|denial| Status::aborted(denial.reason))? {
        permit.fail(Outcome::Failed, "the changes were not all written");
        return Err(Status::aborted(format!(
            "{}. Some changes may be in place; applying again makes the rest",
            status.message()
        )));
    }
    permit.settle(Outcome::Completed);
    Ok(ApplyResponse { pending: None, applied: count as u64, left })
}
