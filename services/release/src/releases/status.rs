//! An alias as people see it: its step, its evidence, and what is being waited for.

use redoubt_model::release::{Entry, Metric, Report, Rollout, Round, Verdict};
use redoubt_proto::AliasState;
use serde_json::json;

use super::aliases::Stored;
use crate::admission::Release;

fn waits_for(
    rollout: &Rollout,
    report: Option<&Report>,
    is_capped: bool,
    is_monitored: bool,
) -> String {
    let Some(report) = report else { return "its evidence to be read".into() };
    let open = || report.gates.iter().filter(|it| it.verdict == Verdict::Inconclusive);
    match report.verdict {
Verdict::Pass if rollout.awaits_approval() => "an approver: redoubt release advance".into(),
Verdict::Pass | Verdict::Fail => "the controller".into(),
_ if open().all(|it| it.metric == Metric::Evaluation) => "an evaluator's results".into(),
_ if !is_monitored && open().any(|it| it.metric == Metric::Tripwire) => "a live monitor: see redoubt monitor".into(),
_ if is_capped => "tasks that are under way. The step's share of the cap is used up, so unless they decide it, the deadline rolls it back".into(),
_ => "more tasks".into(),
}
}

impl Release {
    pub(super) fn describe(&self, Stored { name, alias, canary_tasks }: &Stored) -> AliasState {
        let row = |(version, it): (&String, &Entry)| {
            json!({
            "version": version, "digest": it.digest, "stage": it.stage, "signed_by": it.signed_by, "lineage": it.lineage, "growth": it.growth,
            "approved_by": it.approved_by, "awaits_approval": it.awaits_approval(), "reason": it.reason,
            "revoked": self.enforcer.orders(|orders| orders.revocations_of_release(&it.digest, &alias.scope).next().is_some()),
            })
        };
        let mut releases = Vec::from_iter(&alias.releases);
        releases.sort_by_key(|it| it.1.since);
        let rollout = |it: &Rollout| {
            let (report, is_paused) = (
                self.reports.lock().get(&it.trial).cloned(),
                it.freezes != self.freezes_over(&alias.scope),
            );
            let waiting = if is_paused {
                "a thaw, and then an owner: redoubt release resume".into()
            } else {
                waits_for(
                    it,
                    report.as_ref(),
                    *canary_tasks >= it.cap(),
                    self.enforcer.is_monitored(&alias.scope),
                )
            };
            json!({
            "version": it.version, "step": it.step + 1, "steps": it.plan.steps.len(), "weight": it.terms().map(|it| it.weight), "shadow": it.is_shadow(), "unattended": alias.is_unattended, "answers": report.as_ref().map(|it| it.answers),
            "tasks": canary_tasks, "cap": it.plan.cap, "deadline": it.started + it.plan.deadline.0, "paused": is_paused,
            "verdict": report.as_ref().map_or(Verdict::Inconclusive, |it| it.verdict), "gates": report.map(|it| it.gates).unwrap_or_default(), "waits_for": waiting,
            })
        };
        let is_frozen = self.enforcer.orders(|orders| orders.is_frozen(&alias.scope));
        let round = |(version, it): (&String, &Round)| {
            json!({
            "version": version, "participants": Vec::from_iter(it.participants.keys()), "waits_for": it.missing(), "deadline": it.deadline,
            "halted": it.halt(&self.freezes_over(&alias.scope), jiff::Timestamp::now()),
            })
        };
        let url = self
            .enforcer
            .door
            .get()
            .filter(|_| alias.opening.is_some())
            .map(|door| format!("{}/{name}/", redoubt_chassis::roster::door_url(door)));
        let json = json!({ "url": url, "rounds": Vec::from_iter(alias.rounds.iter().map(round)), "name": name, "scope": alias.scope, "stable": alias.stables.last(), "safe": alias.safe, "frozen": is_frozen,
        "rollout": alias.rollout.as_ref().map(rollout), "releases": Vec::from_iter(releases.into_iter().map(row)),
        });
        AliasState { json: json.to_string() }
    }
}
