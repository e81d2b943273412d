//! The step at which a crossing waits for a person. `release` keeps the approval, so it outlasts
//! this door; a repeat finds it by its content.

use std::{pin::pin, time::Duration};

use redoubt_chassis::{
    approval::{Terms, crossing_digest},
    random_hex,
    replicas::is_silence,
};
use redoubt_model::{
    freeze::Verdict,
    identity::Service,
    policy::{Advice, Denial, rule},
    record::Record,
    text::clip,
};
use redoubt_proto::{Approval, AskRequest, RunApproval, approvals_client::ApprovalsClient};
use serde_json::json;
use tokio::time::{Instant, sleep_until};
use tonic::Code;

use crate::{Caller, path::frozen};

const CALL_LIMIT: Duration = Duration::from_secs(4);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

fn refusal(approval: &Approval) -> Denial {
    let Approval { id, reason, expires, .. } = approval;
    let by = approval.decided_by.as_deref().unwrap_or_default();
    match approval.state.as_str() {
        "denied" => {
            let note = if approval.note.is_empty() {
                String::new()
            } else {
                format!(": {}", approval.note)
            };
            Denial::new(rule::APPROVAL_DENIED, Advice::GiveUp, format!("{by} denied {id}{note}"))
        }
        "expired" => Denial::new(
            rule::APPROVAL_EXPIRED,
            Advice::Repeat,
            format!("{id} expired unused, so a repeat asks anew"),
        ),
        _ => {
            let again = approval
                .repeats
                .as_ref()
                .map(|it| format!(". The same call was made already, under {it}"));
            let reason = format!(
                "approval {id} is pending until {expires}, since {reason}{}",
                again.unwrap_or_default()
            );
            Denial::new(rule::APPROVAL_PENDING, Advice::Repeat, reason)
        }
    }
}

impl Caller {
    /// The approval is bound to the record's kind, target and content. On success it is used up, and
    /// the record names it.
    pub(crate) async fn approval(
        &self,
        record: &mut Record,
        reason: String,
        abandoned: impl Future<Output = ()>,
    ) -> Result<(), Denial> {
        let (terms, release) = (&self.profile.approvals, self.node.replicas(Service::Release));
        let mut request = AskRequest {
            token: self.jwt(),
            kind: record.kind.clone(),
            target: record.target.clone(),
            args: record.content.clone().unwrap_or_default(),
            reason,
            claim: random_hex(8),
            life_seconds: terms.expires.0.as_secs(),
            other_approver: terms.other_approver,
            detail: json!(record.detail).to_string(),
            again: None,
        };
        let (deadline, mut abandoned) = (Instant::now() + terms.hold.0, pin!(abandoned));
        let digest = crossing_digest(&request.kind, &request.target, &request.args);
        let mut known: Option<Approval> = None;
        loop {
            let ask = |channel, request| async { ApprovalsClient::new(channel).ask(request).await };
            let approval = match (release.send(CALL_LIMIT, &request, ask).await, known.take()) {
                (Ok(approval), earlier) => {
                    if earlier.is_none() && approval.state == "pending" {
                        let (id, target) = (&approval.id, clip(&record.target, 128));
                        self.tell_launcher(format!(
                            "{target} waits for approval: redoubt approvals show {id}"
                        ));
                    }
                    approval
                }
                // Its approval has gone to another call, and a new one needs the arguments.
                (Err(status), _) if status.code() == Code::NotFound && request.again.is_some() => {
                    (request.again, request.args) =
                        (None, record.content.clone().unwrap_or_default());
                    continue;
                }
                (Err(status), Some(earlier)) if is_silence(&status) => earlier,
                (Err(status), _) => {
                    let reason = format!(
                        "this needs an approval, and none can be asked for: {}",
                        status.message()
                    );
                    return Err(Denial::new(rule::APPROVAL, Advice::Wait, reason));
                }
            };
            record.detail.insert("approval".into(), approval.id.as_str().into());
            if approval.state == "used" {
                let (run, digest) = (self.pass.token(), &digest);
                let terms = Terms {
                    run,
                    digest,
                    other_approver: request.other_approver,
                    life_seconds: request.life_seconds,
                };
                let (name, note) =
                    terms.approver(&self.node.trust, &approval).map_err(|error| {
                        Denial::new(
                            rule::APPROVAL,
                            Advice::Repeat,
                            format!("{} does not count: {error}", approval.id),
                        )
                    })?;
                record.approved_by = Some(name);
                record.detail.extend((!note.is_empty()).then(|| ("note".into(), note.into())));
                return Ok(());
            }
            if approval.state != "pending" || Instant::now() >= deadline {
                return Err(refusal(&approval));
            }
            let has_left = tokio::select! {
                biased;
                () = &mut abandoned => true,
                () = sleep_until(deadline.min(Instant::now() + LOOK_INTERVAL)) => false,
            };
            if let Verdict::Frozen(freeze) = self.pass.verdict() {
                return Err(frozen(&self.pass, &freeze));
            }
            if has_left {
                let own = RunApproval { token: request.token, id: approval.id };
                let cancel =
                    |channel, own| async { ApprovalsClient::new(channel).cancel(own).await };
                let _ = release.send(CALL_LIMIT, &own, cancel).await;
                return Err(Denial::new(
                    rule::APPROVAL,
                    Advice::GiveUp,
                    "the call was cancelled while it waited",
                ));
            }
            (request.again, request.args) = (Some(approval.id.clone()), String::new());
            known = Some(approval);
        }
    }
}
