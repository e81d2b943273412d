//! How a run's end is recorded and told.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use redoubt_chassis::{live_runs, replicas::is_silence};
use redoubt_model::{amount::Size, identity::Service, policy::rule, record::Record, record::kind};
use redoubt_proto::{Ending, ExtendRequest, notice, release_client::ReleaseClient};
use tonic::Status;

use super::Refusal;
use crate::{
    Runner,
    run::{Cause, Run},
};

/// The exit code of a run that Redoubt ended, and of one that it refused.
const ENDED: i32 = 137;
const REFUSED: i32 = 125;
const CALL_LIMIT: Duration = Duration::from_secs(10);
/// With pauses that double, these last about an hour.
const TRIES: u32 = 12;
const OUTCOME_SETTLING: Duration = Duration::from_millis(250);

pub fn record(runner: &Runner, run: &Run, kind: &str) -> Record {
    runner.node.recorder.record(kind, run.launch.program()).in_run(run.credentials().1.token())
}

fn describe(runner: &Runner, run: &Run, last_words: String) -> Ending {
    let (exit_code, cause, detail) = match run.cause().unwrap_or(Cause::Lost) {
        Cause::Exited(code) => (code, "exited", String::new()),
        Cause::NotStarted { exit_code, reason } => {
            (exit_code, "not_started", format!("cannot run {}: {reason}", run.launch.program()))
        }
        Cause::Freeze(id) if !runner.enforcer.orders(|it| it.is_freeze(&id)) => {
            let what = match run.credentials().1.token().release {
                Some(_) => "its release, or the key of whoever signed or launched that",
                None => "the key of whoever launched it or signed its profile",
            };
            (ENDED, "revoked", format!("the run was ended, since {id} revoked {what}"))
        }
        Cause::Freeze(id) => {
            let terms = runner.enforcer.order(&id).map(|order| match order.terms.reason.as_str() {
                "" => format!(" of {}, by {}", order.terms.scope, order.by),
                reason => format!(" of {}, by {}: {reason}", order.terms.scope, order.by),
            });
            (
                ENDED,
                "freeze",
                format!(
                    "the run was ended by the emergency freeze {id}{}{}",
                    terms.unwrap_or_default(),
                    run.why_not_paused().map(|why| format!("; {why}")).unwrap_or_default()
                ),
            )
        }
        Cause::Memory => {
            let limit = Size(run.group.memory_bytes().unwrap_or_default());
            let peak = run
                .group
                .memory_peak()
                .map(|it| format!(", with a peak of {}", Size(it).roughly()))
                .unwrap_or_default();
            (
                ENDED,
                "memory",
                format!(
                    "the run was killed at its memory quota of {limit}{peak}; the key is limits.memory"
                ),
            )
        }
        Cause::WallTime => {
            let limit =
                run.profile.limits.wall_time.map(|span| span.to_string()).unwrap_or_default();
            (
                ENDED,
                "wall_time",
                format!(
                    "the run reached its wall-time limit of {limit}; the key is limits.wall_time"
                ),
            )
        }
        Cause::Limit { key, reason } => (ENDED, key, reason),
        Cause::Stopped { by } => (ENDED, "stopped", format!("the run was stopped by {by}")),
        Cause::Disconnected => {
            (ENDED, "disconnected", "the run ended with the command that launched it".into())
        }
        Cause::Shutdown => {
            (ENDED, "shutdown", "the run ended because the runner was shut down".into())
        }
        Cause::Unpaused => {
            (ENDED, "lost", "the run was ended, since Docker did not confirm its pause".into())
        }
        Cause::Lost => {
            (ENDED, "lost", format!("the sandbox ended unexpectedly. {last_words}").trim().into())
        }
    };
    let (refused_hosts, has_more_refusals) = run.refused_hosts();
    Ending {
        run: run.id.clone(),
        exit_code,
        cause: cause.into(),
        detail,
        refused_hosts,
        has_more_refusals,
        spend_limit_nano_usd: run.profile.limits.spend.map(|limit| limit.0),
        tool_servers: run.row().tool_servers,
        process_limit_reached: run.group.refused_a_process(),
        limits_reached: run.limits_reached(),
        ..Ending::default()
    }
}

/// Nothing waits for this. If it is lost, what `release` keeps for the run expires.
pub fn tell_release(runner: &Runner, token: String) {
    let release = runner.node.replicas(Service::Release);
    let request = ExtendRequest { token, runner: runner.node.id() };
    let conclude = |channel, request| async { ReleaseClient::new(channel).conclude(request).await };
    tokio::spawn(async move {
        for pause in (0..TRIES).map(|tries| Duration::from_secs(1 << tries)) {
            if !release.send(CALL_LIMIT, &request, conclude).await.is_err_and(|it| is_silence(&it))
            {
                break;
            }
            tokio::time::sleep(pause).await;
        }
    });
}

/// Removes what is left of the run, records `record`, and only then lets anyone hear that it ended.
async fn clear_away(runner: &Runner, run: &Run, record: Record, mut ending: Ending) -> Ending {
    let recorder = &runner.node.recorder;
    let kept = recorder.keep(record);
    if run.credentials().1.token().unsandboxed.is_none() {
        tell_release(runner, run.credentials().0);
    }
    run.group.remove().await;
    run.forget_sandboxes();
    live_runs::remove(&runner.node.home, &run.id);
    runner.runs.retire(run);
    let token = run.credentials().0;
    let (usage, ..) = tokio::join!(
        run.used_proxies.take_usage(&token),
        recorder.settle(kept, OUTCOME_SETTLING),
        recorder.conclude(&run.id)
    );
    if ending.cause != "not_started" {
        ending.unused_secrets = crate::usage::unused_secrets(&run.profile, &usage);
    }
    ending.usage = Some(usage);
    run.ending.send_replace(Some(ending.clone()));
    ending
}

/// Deals with what a shadow or a job has written.
async fn hand_in(runner: &Runner, run: &Run, ending: Ending) -> Ending {
    let pass = run.credentials().1;
    if pass.token().is_shadow() {
        tokio::task::block_in_place(|| crate::shadow::conclude(runner, run));
    }
    if pass.token().job().is_none() {
        return ending;
    }
    match crate::job::conclude(runner, run, ending.exit_code == 0).await {
        Ok(news) => Ending { detail: news.unwrap_or(ending.detail), ..ending },
        Err(detail) => Ending { exit_code: REFUSED, cause: "refused".into(), detail, ..ending },
    }
}

pub async fn conclude(
    runner: &Arc<Runner>,
    run: &Run,
    opening: &Record,
    last_words: String,
) -> Ending {
    if let Some(limit) = crate::sampling::last_look(run).await {
        run.hear(notice::Kind::LimitReached(limit));
    }
    let files = crate::workspace::conclude(runner, run).await;
    files.notes.iter().for_each(|note| run.output.note(redoubt_model::text::inert(note)));
    let ending = Ending {
        to_review: files.has_held.then(|| run.id.clone()),
        files: files.summary,
        ..describe(runner, run, last_words)
    };
    let (duration, ending) =
        (Timestamp::now().duration_since(opening.time), hand_in(runner, run, ending).await);
    let outcome = (opening.outcome(Timestamp::now(), &ending.cause))
        .with("exit_code", ending.exit_code)
        .with("duration_ms", duration.as_millis_f64())
        .with("process_limit_reached", ending.process_limit_reached);
    let outcome =
        if ending.detail.is_empty() { outcome } else { outcome.with("reason", &*ending.detail) };
    let peaks = run.gauges.peaks.lock().clone();
    let outcome =
        if peaks.is_empty() { outcome } else { outcome.with("peaks", serde_json::json!(peaks)) };
    let outcome = run
        .output
        .answer()
        .await
        .into_iter()
        .fold(outcome, |outcome, answer| outcome.with("answer", answer));
    clear_away(runner, run, outcome, ending).await
}

/// With no refusal, the run was ended from outside while it started.
pub async fn never_started(runner: &Runner, run: &Run, refusal: Option<Refusal>) -> Status {
    let ending = describe(runner, run, String::new());
    let (rule, status) = refusal.filter(|_| ending.cause == "disconnected").unwrap_or_else(|| {
        (
            match &*ending.cause {
                "freeze" => rule::FREEZE,
                _ if run.credentials().1.token().is_shadow() => rule::SHADOW,
                _ => rule::SANDBOX,
            },
            Status::failed_precondition(&ending.detail),
        )
    });
    let ending = Ending {
        exit_code: REFUSED,
        cause: "not_started".into(),
        detail: status.message().into(),
        ..ending
    };
    if let Some(store) = run.store.clone() {
        let _ = crate::workspace::blocking(move || store.remove()).await;
    }
    let ending = hand_in(runner, run, ending).await;
    run.output.close();
    clear_away(
        runner,
        run,
        record(runner, run, kind::SANDBOX).denied(rule, status.message()),
        ending,
    )
    .await;
    status
}
