//! The steps of a crossing, in their order.

use std::time::Duration;

use futures::future::BoxFuture;
use redoubt_chassis::telemetry::Span;
use redoubt_model::{
    freeze::Verdict,
    policy::{Advice, Denial, rule},
    record::Record,
};
use serde_json::Value;

use tower::{ServiceExt, service_fn};

use crate::{Caller, Permit, unheld_timeout};

/// How long a crossing waits for a lapsed lease, and then for its policy.
const HOLD_LIMIT: Duration = Duration::from_secs(60);
const POLICY_LIMIT: Duration = Duration::from_secs(40);

/// A policy's yes.
pub struct Allowed<T> {
    pub rule: String,
    /// What the record should say of the decision besides.
    pub detail: Vec<(&'static str, Value)>,
    /// What the effect needs to know, such as the addresses that were checked.
    pub grant: T,
}

/// A crossing on its way, with what the steps so far have made of it.
struct Crossing<T> {
    caller: Caller,
    record: Record,
    state: T,
}

struct Policy<T>(BoxFuture<'static, Result<Allowed<T>, Denial>>);

impl Caller {
    /// Takes a crossing down the path. A denial is recorded before it is returned, or kept until it
    /// can be.
    pub async fn cross<T: Send + 'static>(
        &self,
        record: Record,
        mut span: Span,
        decide: impl Future<Output = Result<Allowed<T>, Denial>> + Send + 'static,
    ) -> Result<(Permit, T), Denial> {
        // First, so that a frozen run causes nothing, not even a policy's name lookup.
        let path = service_fn(freeze_check::<Policy<T>>)
            .and_then(policy)
            // Before the effect, so that nothing happens off the record.
            .and_then(commit)
            // Again, since a freeze may have come while the record was being committed.
            .and_then(freeze_check)
            .map_response(|crossing: Crossing<(Permit, T)>| crossing.state);
        let record = record.traced(span.traceparent());
        let (caller, attempt) = (self.clone(), record.clone());
        let crossing = Crossing { caller: self.clone(), record, state: Policy(Box::pin(decide)) };
        // In a task of its own, so that an agent cannot avoid the record by hanging up.
        let walked = tokio::spawn(async move {
            match path.oneshot(crossing).await {
                Ok((permit, grant)) => Ok((permit.within(span), grant)),
                Err(denial) => {
                    span.set("redoubt.decision", "deny");
                    span.fail(denial.rule);
                    Err(caller.refuse(attempt, denial).await)
                }
            }
        });
        walked
            .await
            .unwrap_or_else(|_| Err(Denial::new(rule::DEADLINE, Advice::Wait, "the gate failed")))
    }

    /// Records a denial. Doors call this themselves for what they refuse outside the path, such as
    /// a request that names no destination.
    pub async fn refuse(&self, attempt: Record, denial: Denial) -> Denial {
        self.node.recorder.refuse(attempt.abridged(), denial.rule, &denial.reason).await;
        denial
    }
}

pub(crate) fn frozen(freeze: &str) -> Denial {
    Denial::new(rule::FREEZE, Advice::GiveUp, format!("this run is frozen by {freeze}"))
}

async fn freeze_check<T>(crossing: Crossing<T>) -> Result<Crossing<T>, Denial> {
    match crossing.caller.pass.settled(HOLD_LIMIT).await {
        Verdict::Go => Ok(crossing),
        Verdict::Hold => Err(Denial::new(
            rule::LEASE,
            Advice::Wait,
            "this door has lost touch with the freeze service",
        )),
        Verdict::Frozen(freeze) => Err(frozen(&freeze)),
    }
}

async fn policy<T>(crossing: Crossing<Policy<T>>) -> Result<Crossing<T>, Denial> {
    let Crossing { caller, record, state: Policy(decide) } = crossing;
    let late = || Denial::new(rule::DEADLINE, Advice::Wait, "no decision was reached in time");
    let decided = caller.pass.guard(unheld_timeout(POLICY_LIMIT, decide)).await;
    let allowed = decided.map_err(|freeze| frozen(&freeze.0))?.ok_or_else(late)??;
    let record =
        allowed.detail.into_iter().fold(record, |record, (key, value)| record.with(key, value));
    Ok(Crossing { caller, record: record.allowed(&allowed.rule).opening(), state: allowed.grant })
}

async fn commit<T>(crossing: Crossing<T>) -> Result<Crossing<(Permit, T)>, Denial> {
    let Crossing { caller, mut record, state } = crossing;
    let committed = caller.node.recorder.commit(record.clone()).await;
    record.content = None;
    // Made even after a failure: if the record lands late, dropping this says that nothing followed.
    let permit = Permit::new(caller.clone(), record.clone());
    committed.map_err(|error| {
        let reason = format!("this cannot be recorded, so it may not happen: {error}");
        Denial::new(rule::LEDGER_UNAVAILABLE, Advice::Wait, reason)
    })?;
    Ok(Crossing { caller, record, state: (permit, state) })
}
