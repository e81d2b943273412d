//! Moves each rollout on, or back, by what the ledger says. It keeps nothing of its own: after a
//! restart it reads the step again, and of two replicas that decide alike, one is too late.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use redoubt_model::{
    autonomy,
    record::kind,
    release::{Change, Evidence, Report, Rollout, Verdict},
};
use serde_json::json;
use tonic::Status;

use super::aliases::Stored;
use crate::admission::Release;

const OF_TASKS: [&str; 10] = [
    kind::RUN,
    kind::INGRESS,
    kind::SANDBOX,
    kind::TOOL,
    kind::RESOURCE,
    kind::PROMPT,
    kind::EGRESS,
    kind::OUTCOME,
    kind::ALERT,
    kind::QUOTA,
];
const PAUSE: Duration = Duration::from_millis(200);
const IDLE_PAUSE: Duration = Duration::from_secs(1);
const LEARN_INTERVAL: Duration = Duration::from_secs(10);

/// The latest on each trial.
pub type Reports = Mutex<HashMap<String, Report>>;

struct Reader {
    evidence: Evidence,
    /// Where to go on from, for tasks and for evaluations.
    next: [u64; 2],
}

impl Release {
    /// To the ledger's end, so that no verdict rests on a part of what is known.
    async fn read_on(&self, reader: &mut Reader) -> Result<(), Status> {
        let end = self.feed.page(None, &[]).await?.size;
        for (next, kinds) in reader.next.iter_mut().zip([&OF_TASKS[..], &[kind::EVALUATION]]) {
            while *next < end {
                let page = self.feed.page(Some(*next), kinds).await?;
                page.entries.iter().for_each(|it| _ = reader.evidence.see(&it.record));
                *next = page.next.max(*next + 1);
            }
        }
        Ok(())
    }

    async fn tend(
        &self,
        Stored { name, alias, .. }: &Stored,
        rollout: &Rollout,
        readers: &mut HashMap<String, Reader>,
    ) -> Result<(), Status> {
        if rollout.freezes != self.freezes_over(&alias.scope) {
            return Ok(());
        }
        let entry = alias.entry(&rollout.version).map_err(Status::data_loss)?;
        let new = || Reader {
            evidence: Evidence::new(&rollout.trial, &entry.digest),
            next: [rollout.since, entry.since],
        };
        let reader = readers.entry(rollout.trial.clone()).or_insert_with(new);
        self.read_on(reader).await?;
        let report = reader.evidence.report(
            &rollout.plan,
            rollout.step,
            self.enforcer.is_monitored(&alias.scope),
        );
        self.reports.lock().insert(rollout.trial.clone(), report.clone());
        let failed = report.gates.iter().find(|it| it.verdict == Verdict::Fail);
        let reason = match (self.verified(&entry.digest).await?, failed) {
            (_, Some(gate)) => format!(
                "its {} gate failed, with {} bad of {} against the stable release's {} of {}",
                json!(gate.metric),
                gate.canary.bad,
                gate.canary.tasks,
                gate.stable.bad,
                gate.stable.tasks
            ),
            (Err(error), _) => format!("it may not run: {error:#}"),
            _ if alias.is_unattended
                && self.enforcer.orders(|it| autonomy::delegation(&alias.scope, it)).is_none() =>
            {
                "the delegation that shipped it is withdrawn".into()
            }
            _ if report.verdict == Verdict::Pass && !rollout.awaits_approval() => {
                let record = self
                    .release_record("release", name, &alias.scope, "pass")
                    .allowed("gates")
                    .with("evidence", json!(report));
                let record = redoubt_model::record::Record {
                    approved_by: rollout.approved_by.clone(),
                    ..record
                };
                return self.change_alias(record, Change::Pass(rollout.trial.clone())).await;
            }
            _ if Timestamp::now() > rollout.started + rollout.plan.deadline.0 => {
                format!("step {} did not pass within {}", rollout.step + 1, rollout.plan.deadline)
            }
            _ => return Ok(()),
        };
        let record = self
            .release_record("release", name, &alias.scope, "rollback")
            .allowed("gates")
            .with("reason", &*reason)
            .with("evidence", json!(report));
        self.change_alias(
            record,
            Change::RollBack { version: Some(rollout.version.clone()), reason },
        )
        .await
    }

    pub async fn control_for_ever(self: Arc<Self>) {
        let (mut readers, mut learned) = (HashMap::new(), None::<std::time::Instant>);
        loop {
            if learned.is_none_or(|it| it.elapsed() > LEARN_INTERVAL)
                && self.learn_scopes().await.is_ok()
            {
                learned = Some(std::time::Instant::now());
            }
            let Ok(all) = self.stored_aliases(None, true).await else {
                tokio::time::sleep(IDLE_PAUSE).await;
                continue;
            };
            let rollouts =
                Vec::from_iter(all.iter().filter_map(|it| Some((it, it.alias.rollout.as_ref()?))));
            let is_live = |trial: &String| rollouts.iter().any(|it| it.1.trial == *trial);
            readers.retain(|trial, _| is_live(trial));
            self.reports.lock().retain(|trial, _| is_live(trial));
            for (stored, rollout) in &rollouts {
                if let Err(status) = self.tend(stored, rollout, &mut readers).await {
                    tracing::debug!("{} is not moved on: {}", stored.name, status.message());
                }
            }
            tokio::time::sleep(if all.is_empty() { IDLE_PAUSE } else { PAUSE }).await;
        }
    }
}
