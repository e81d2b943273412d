//! What runs do to their workspaces: the record of it, undoing it, and applying what was held back.

mod apply;
mod conclusion;
pub mod copy;
pub mod describe;
mod history;
pub mod kept;
mod masks;
mod refs;
pub mod selection;
mod step;
mod store;
mod syncing;
mod undo;

use std::{sync::Arc, time::Duration};

use redoubt_chassis::access::Caller;
use redoubt_chassis::files::remove_all;
use redoubt_model::{identity::Role, policy::rule, record::kind, token::RunToken};
use redoubt_proto::{Changes, RunRequest, UndoResponse};
use redoubt_workspace::tree::spelt;
use tokio::sync::MutexGuard;
use tonic::Status;

pub use self::{apply::apply, store::Store, syncing::sync_for_ever};
use self::{conclusion::Conclusion, history::History, selection::Selection, store::HISTORY};
use crate::{Runner, run::Run};

const SETTLING: Duration = Duration::from_secs(1);

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Status> {
    let done = tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Status::internal(error.to_string()))?;
    done.map_err(|error| Status::failed_precondition(format!("{error:#}")))
}

fn conclude_and_record(runner: &Runner, store: &Store) -> Conclusion {
    let failed = |error| Conclusion {
        notes: vec![format!("the run's files could not be listed: {error:#}")],
        ..Conclusion::default()
    };
    let mut conclusion = conclusion::conclude(&runner.node, store).unwrap_or_else(failed);
    conclusion.records.drain(..).for_each(|record| _ = runner.node.recorder.keep(record));
    conclusion
}

/// Once nothing of the run is left that could write.
pub async fn conclude(runner: &Arc<Runner>, run: &Run) -> Conclusion {
    let (Some(store), own) = (run.store.clone(), runner.clone()) else {
        return Conclusion::default();
    };
    let work = move || Ok((conclude_and_record(&own, &store), store.has(HISTORY)));
    let (conclusion, is_kept) = blocking(work).await.unwrap_or_default();
    if is_kept {
        let own = runner.clone();
        tokio::spawn(async move {
            // Whoever has the turn is busy with a store, or is doing this.
            if let Ok(_turn) = own.workspace_turn.try_lock() {
                tokio::task::block_in_place(|| kept::prune(&own));
            }
        });
    }
    conclusion
}

/// For the runs that the runner's last life left unfinished. It must be called before any run starts.
pub fn recover(runner: &Arc<Runner>) {
    let (runs, runner) = (Vec::from_iter(kept::names_in(&runner.host.workspaces)), runner.clone());
    tokio::task::spawn_blocking(move || {
        let _turn = runner.workspace_turn.blocking_lock();
        for run in
            runs.iter().filter(|run| !runner.host.workspaces.join(run).join(HISTORY).exists())
        {
            match Store::load(&runner.host, run) {
                Ok(Some(store)) => conclude_and_record(&runner, &store)
                    .notes
                    .iter()
                    .for_each(|note| tracing::warn!("{run}: {note}")),
                Ok(None) => _ = remove_all(&runner.host.workspaces.join(run)),
                Err(error) => tracing::warn!("{run}: {error:#}"),
            }
        }
        kept::prune(&runner);
    });
}

async fn open(
    runner: &Runner,
    caller: &Caller,
    run: &str,
    role: Role,
) -> Result<(Store, RunToken), Status> {
    let known = runner.runs.get(run);
    if let Some(ending) = known.as_ref().filter(|it| it.over.is_cancelled()) {
        let _ = tokio::time::timeout(Duration::from_secs(60), ending.ended()).await;
    }
    let store = tokio::task::block_in_place(|| Store::load(&runner.host, run));
    let store = store.map_err(|error| Status::data_loss(format!("{error:#}")))?;
    // Nothing is kept of a run that changed nothing, and an empty answer says so.
    let is_idle = |run: &Arc<Run>| {
        run.row().ending.is_some_and(|it| it.files.is_none_or(|it| it.changed + it.held_count == 0))
    };
    let store = store.or_else(|| known.filter(is_idle)?.store.clone()).ok_or_else(|| {
        Status::not_found(
            "no changes are held or kept for that run: there is no such run, it changed nothing, or they were discarded or removed. See `redoubt kept list`",
        )
    })?;
    let claims = runner
        .node
        .trust
        .run_token(&store.token)
        .map_err(|error| Status::data_loss(error.to_string()))?;
    caller.require(&runner.node, role, &claims.scope)?;
    Ok((store, claims))
}

/// With the turn to write to workspaces and stores.
async fn open_ended<'a>(
    runner: &'a Runner,
    caller: &Caller,
    run: &str,
    role: Role,
) -> Result<(Store, RunToken, MutexGuard<'a, ()>), Status> {
    let (store, claims) = open(runner, caller, run, role).await?;
    if runner.runs.get_live(run).is_some() {
        return Err(Status::failed_precondition(format!(
            "the run can still write; wait for it, or end it with `redoubt stop {run}`"
        )));
    }
    Ok((store, claims, runner.workspace_turn.lock().await))
}

pub async fn diff(
    runner: &Runner,
    caller: &Caller,
    request: RunRequest,
) -> Result<Changes, Status> {
    let role =
        if caller.person.roles.contains(&Role::Operator) { Role::Operator } else { Role::Approver };
    let (store, _) = open(runner, caller, &request.run, role).await?;
    blocking(move || {
        describe::all(
            &store,
            &Selection::new(&request.paths, &request.working_directory, &store.workspace),
        )
    })
    .await
}

async fn record_removal(
    runner: &Runner,
    caller: &Caller,
    (store, claims): (&Store, &RunToken),
    reason: &str,
) {
    let recorder = &runner.node.recorder;
    let record = recorder.record(kind::WORKSPACE, &spelt(&store.workspace)).in_run(claims);
    let record =
        record.by(&caller.person.name, &claims.scope).denied(rule::APPROVAL_DENIED, reason);
    recorder.settle(recorder.keep(record), SETTLING).await;
}

pub async fn discard(runner: &Runner, caller: &Caller, run: &str) -> Result<(), Status> {
    let (store, claims, _turn) = open_ended(runner, caller, run, Role::Operator).await?;
    let own = store.clone();
    blocking(move || {
        let (history, has_copy) = (History::of(&own)?, own.copy_folder.exists());
        anyhow::ensure!(has_copy || !history.held.is_empty(), "no changes are held for that run");
        has_copy.then(|| remove_all(&own.copy_folder)).transpose()?;
        History { held: Vec::new(), ..history }.save(&own)
    })
    .await?;
    record_removal(runner, caller, (&store, &claims), "its changes were discarded").await;
    Ok(())
}

/// A person's own act, so a freeze does not refuse it, and it waits for no ledger.
pub async fn undo(
    runner: &Runner,
    caller: &Caller,
    request: RunRequest,
) -> Result<UndoResponse, Status> {
    let (store, claims, _turn) = open_ended(runner, caller, &request.run, Role::Operator).await?;
    let recorder = &runner.node.recorder;
    let record = recorder.record(kind::WORKSPACE, &spelt(&store.workspace)).in_run(&claims);
    let record = record
        .by(&caller.person.name, &claims.scope)
        .allowed_as(Role::Operator)
        .with("action", "undo");
    let answer = blocking(move || {
        let selection =
            Selection::new(&request.paths, &request.working_directory, &store.workspace);
        undo::Plan::new(&store, &History::of(&store)?).carry_out(&selection)
    })
    .await;
    let record = match &answer {
        Ok(it) if it.undone.is_empty() => return answer,
        Ok(it) => record
            .with("changes", it.undone.len())
            .with_content(&serde_json::json!({ "paths": it.undone }))
            .abridged(),
        Err(status) => record.with("failure", status.message()),
    };
    recorder.settle(recorder.keep(record), SETTLING).await;
    answer
}
