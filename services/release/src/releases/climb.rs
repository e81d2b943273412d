//! The evidence on which a scope climbs a rung: a stretch of the ledger with work in it, and no trouble.

use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;
use redoubt_chassis::{access::Caller, keys::Climb};
use redoubt_model::{
    amount::Span,
    autonomy::{self, Move, Placing, Rung},
    identity::Role,
    policy::rule,
    record::{Decision, Record, kind},
    scope::Scope,
};
use redoubt_proto::{AutonomyRequest, AutonomyResponse};
use serde::Deserialize;
use serde_json::json;
use tonic::Status;

use crate::admission::Release;

const KINDS: [&str; 8] = [
    kind::OUTCOME,
    kind::INGRESS,
    kind::TOOL,
    kind::EGRESS,
    kind::ALERT,
    kind::RELEASE,
    kind::AUTONOMY,
    kind::EMERGENCY_FREEZE,
];

#[derive(Default)]
struct Stretch {
    /// When its first clean task ended.
    since: Option<Timestamp>,
    tasks: u64,
    /// What came just before it.
    after: Option<String>,
    /// The requests that are open, and the runs that were refused something since their last task ended.
    requests: HashSet<String>,
    denied: HashSet<String>,
}

/// How long an owner has to sign a climb, once its evidence has been read.
const CLIMB_LIFE: Duration = Duration::from_secs(60);

impl Stretch {
    /// A task is clean if it succeeded, and was refused nothing.
    fn count(&mut self, record: &Record, recorded: Timestamp) {
        let (run, number) = (record.run.clone().unwrap_or_default(), |key: &str| {
            record.detail.get(key).and_then(|it| it.as_i64())
        });
        if record.is_agents_denial() {
            self.denied.insert(run.clone());
        }
        if record.kind == kind::INGRESS && record.opens {
            self.requests.insert(record.id.clone());
        }
        let has_succeeded = match number("exit_code") {
            Some(code) => code == 0,
            None if record.of.as_ref().is_some_and(|it| self.requests.remove(it)) => {
                number("status").is_some_and(|it| it < 400)
            }
            None => return,
        };
        if !self.denied.remove(&run) && has_succeeded {
            self.since.get_or_insert(recorded);
            self.tasks += 1;
        }
    }
}

/// Why a record ends a clean stretch, if it does.
fn blemish(record: &Record, scope: &Scope) -> Option<&'static str> {
    let (is_within, has) = (scope.covers(&record.scope), |key: &str, value: serde_json::Value| {
        record.detail.get(key) == Some(&value)
    });
    let is_allowed = record.decision == Some(Decision::Allow);
    match &*record.kind {
        kind::EMERGENCY_FREEZE if is_allowed && (is_within || record.scope.covers(scope)) => {
            Some("a freeze")
        }
        kind::AUTONOMY
            if is_allowed && record.scope == *scope && record.target == autonomy::RUNG =>
        {
            Some("a change of rung")
        }
        kind::ALERT if is_within && has("observe", json!(false)) => Some("a tripwire"),
        kind::RELEASE
            if is_within
                && is_allowed
                && (has("change", json!("rollback")) || has("change", json!("revoke"))) =>
        {
            Some("a release that was taken back")
        }
        _ if is_within && !is_allowed && record.rule.as_deref() == Some(rule::AUTONOMY) => {
            Some("an attempt above its rung")
        }
        _ => None,
    }
}

impl Release {
    /// The index of the first record that the ledger took at or after `time`.
    async fn first_since(&self, time: Timestamp, mut high: u64) -> Result<u64, Status> {
        let mut low = 0;
        while low < high {
            let middle = low.midpoint(high);
            if self
                .feed
                .page(Some(middle), &[])
                .await?
                .entries
                .first()
                .is_some_and(|it| it.recorded < time)
            {
                low = middle + 1
            } else {
                high = middle
            }
        }
        Ok(low)
    }

    /// It looks back over two periods, and at least a day.
    async fn clean_stretch(&self, scope: &Scope) -> Result<Stretch, Status> {
        let (end, back) = (
            self.feed.page(None, &[]).await?.size,
            (self.node.config.clean_period.0 * 2).max(Duration::from_secs(86_400)),
        );
        let (mut next, mut stretch) =
            (self.first_since(Timestamp::now() - back, end).await?, Stretch::default());
        while next < end {
            let page = self.feed.page(Some(next), &KINDS).await?;
            for entry in &page.entries {
                let record = &entry.record;
                if let Some(what) = blemish(record, scope) {
                    stretch = Stretch {
                        after: Some(format!("{what}, in record {}", entry.index)),
                        ..Stretch::default()
                    };
                } else if record.scope.parent() == *scope {
                    stretch.count(record, entry.recorded);
                }
            }
            next = page.next.max(next + 1);
        }
        Ok(stretch)
    }

    pub(super) async fn autonomy_of(
        &self,
        caller: &Caller,
        AutonomyRequest { scope, to }: AutonomyRequest,
    ) -> Result<AutonomyResponse, Status> {
        let scope: Scope = scope.parse().map_err(Status::invalid_argument)?;
        if to.is_some() || !caller.person.sees(&scope) {
            caller.require(&self.node, Role::Owner, &scope)?;
        }
        // Before the ledger is read, so that a freeze meanwhile voids the move.
        let (here, is_frozen) = self.enforcer.orders(|it| {
            (Move::to(autonomy::rung_of(&scope, it), &scope, it), it.is_frozen(&scope))
        });
        let (rung, config) = (here.rung, &self.node.config);
        let setting = |to, evidence| json!(Placing { to, evidence }).to_string();
        if let Some(lower) = to.as_ref().filter(|it| *it != "up") {
            let lower = Rung::deserialize(json!(lower)).ok().filter(|it| *it < rung);
            let lower = lower.ok_or_else(|| {
                Status::failed_precondition(format!(
                    "{scope} is on `{rung}`; name a rung below that"
                ))
            })?;
            return Ok(AutonomyResponse {
                json: json!({ "scope": scope, "rung": lower }).to_string(),
                setting: setting(Move { rung: lower, ..here }, None),
            });
        }
        let Stretch { since, tasks, after, .. } = self.clean_stretch(&scope).await?;
        let clean_for =
            since.map(|it| Timestamp::now().duration_since(it).unsigned_abs()).unwrap_or_default();
        let next = rung.above().filter(|_| {
            !is_frozen && clean_for >= config.clean_period.0 && tasks >= config.clean_tasks
        });
        let evidence = json!({ "clean_since": since, "tasks": tasks, "after": after, "needs_period": config.clean_period, "needs_tasks": config.clean_tasks });
        let state = |rung, next| {
            json!({ "scope": scope, "rung": rung, "may_climb_to": next, "evidence": evidence })
                .to_string()
        };
        match (to, next) {
            (None, _) => Ok(AutonomyResponse { json: state(rung, next), setting: String::new() }),
            (_, Some(rung)) => {
                let to = Move { rung, ..here };
                let signed = self
                    .key
                    .sign(
                        &self.node.trust.deployment,
                        &Climb { to: to.clone(), exp: (Timestamp::now() + CLIMB_LIFE).as_second() },
                    )
                    .map_err(|error| Status::internal(error.to_string()))?;
                Ok(AutonomyResponse { json: state(rung, None), setting: setting(to, Some(signed)) })
            }
            _ if rung == Rung::Ship => {
                Err(Status::failed_precondition(format!("{scope} is on the top rung")))
            }
            _ if is_frozen => Err(Status::failed_precondition(format!("{scope} is frozen"))),
            _ => Err(Status::failed_precondition(format!(
                "{scope} stays on `{rung}`: a climb takes {} tasks over {} with no trouble, and it has {tasks} over {}{}",
                config.clean_tasks,
                config.clean_period,
                Span(Duration::from_secs(clean_for.as_secs())),
                after.map(|it| format!(" since {it}")).unwrap_or_default()
            ))),
        }
    }
}
