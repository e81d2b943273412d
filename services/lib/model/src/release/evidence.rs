//! What the ledger says of one step of a rollout. No task's own account of itself is read.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::{Counts, Gate, Metric, Plan, Verdict};
use crate::record::{Decision, Record, kind};

/// Of the stable side, which no cap bounds. Later ones are not counted.
const MAX_TASKS: usize = 500_000;
/// Endings that say nothing of a release.
const INTERRUPTIONS: [&str; 6] =
    ["freeze", "stopped", "shutdown", "unknown", "frozen", "withdrawn"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arm {
    Stable,
    Canary,
}

/// A run, or a request to a long-running one.
struct Task {
    /// `None` for a request that is no part of the trial, and only takes its share of the blame.
    arm: Option<Arm>,
    /// For a shadow, the task that it is a copy of.
    shadows: Option<String>,
    /// A digest of its answer, if it is a shadow or has one.
    answer: Option<String>,
    /// Whether it failed, and its milliseconds. `None` until it has ended by itself.
    end: Option<(bool, f64)>,
    was_denied: bool,
    has_tripped: bool,
    cost: u64,
}

impl Task {
    /// A caller who gave up had no answer, whichever side they were on.
    fn close(&mut self, outcome: &Record) -> Option<()> {
        let detail = |key: &str| outcome.detail.get(key);
        let result = detail("result")?.as_str().filter(|it| !INTERRUPTIONS.contains(it))?;
        let has_failed = match (result, detail("exit_code").and_then(|it| it.as_i64())) {
            // These two are for a command that cannot be run. Any other is Redoubt's own refusal.
            (crate::record::NOT_STARTED, code) if !matches!(code, Some(126 | 127)) => return None,
            (_, Some(code)) => code != 0,
            (result, None) => result != "completed" || detail("status")?.as_u64()? >= 400,
        };
        self.end = Some((has_failed, detail("duration_ms")?.as_f64()?));
        self.answer = detail("answer")?.as_str().map(str::to_owned);
        Some(())
    }

    /// What is bad is so at once, even in a task that never ends. What is good is so only at the end.
    fn is_bad(&self, gate: &Gate) -> Option<bool> {
        let already = match gate.metric {
            Metric::Denial => self.was_denied,
            Metric::Tripwire => self.has_tripped,
            Metric::Cost => gate.dearer_than.is_some_and(|it| self.cost > it.0),
            Metric::Latency => self
                .end
                .zip(gate.slower_than)
                .is_some_and(|((_, ms), most)| ms > most.0.as_secs_f64() * 1000.0),
            Metric::Failure | Metric::Mismatch | Metric::Evaluation => {
                self.end.is_some_and(|it| it.0)
            }
        };
        (already || self.end.is_some()).then_some(already)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub metric: Metric,
    pub verdict: Verdict,
    pub canary: Counts,
    pub stable: Counts,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub gates: Vec<Finding>,
    /// A shadow's answers, of which those that differ are bad.
    pub answers: Counts,
}

pub struct Evidence {
    /// Tells this step, of this rollout of this content, from every other.
    pub trial: String,
    digest: String,
    /// By a run's id, or by that of a request's record.
    tasks: HashMap<String, Task>,
    /// By a run's id, the tasks that it is at work on, and the last that it finished.
    at_work: HashMap<String, (Vec<String>, Option<String>)>,
    /// By the id of a record that an outcome will close, its task.
    open: HashMap<String, String>,
    /// Whether each evaluator's each check has passed. A failure stands, whatever follows it.
    checks: BTreeMap<(String, String), bool>,
}

fn count(all: &mut dyn Iterator<Item = bool>) -> Counts {
    all.fold(Counts::default(), |sum, is_bad| Counts {
        bad: sum.bad + u64::from(is_bad),
        tasks: sum.tasks + 1,
    })
}

impl Evidence {
    pub fn new(trial: &str, digest: &str) -> Self {
        Self {
            trial: trial.into(),
            digest: digest.into(),
            tasks: HashMap::new(),
            at_work: HashMap::new(),
            open: HashMap::new(),
            checks: BTreeMap::new(),
        }
    }

    pub fn see(&mut self, record: &Record) -> Option<()> {
        let (detail, is_allowed) =
            (|key: &str| record.detail.get(key), record.decision == Some(Decision::Allow));
        if record.kind == kind::EVALUATION && is_allowed && *detail("release")? == *self.digest {
            *self
                .checks
                .entry((record.actor.clone(), detail("check")?.as_str()?.into()))
                .or_insert(true) &= detail("passed")?.as_bool()?;
        }
        let (run, text) = (record.run.as_ref()?, |key| detail(key).and_then(|it| it.as_str()));
        let is_on_trial = text("trial") == Some(&self.trial);
        let is_a_task = record.kind == kind::INGRESS
            && (is_on_trial || self.at_work.contains_key(run))
            || record.kind == kind::RUN && is_on_trial;
        if is_allowed && is_a_task {
            let arm = detail("arm")
                .and_then(|it| Arm::deserialize(it).ok())
                .filter(|it| is_on_trial && (*it == Arm::Canary || self.tasks.len() < MAX_TASKS));
            let id = if record.kind == kind::RUN { run } else { &record.id };
            self.tasks.insert(
                id.clone(),
                Task {
                    arm,
                    shadows: text("shadows").map(str::to_owned),
                    answer: None,
                    end: None,
                    was_denied: false,
                    has_tripped: false,
                    cost: 0,
                },
            );
            self.at_work.entry(run.clone()).or_default().0.push(id.clone());
            self.open.extend(record.opens.then(|| (id.clone(), id.clone())));
        }
        let (current, last) = self.at_work.get_mut(run)?;
        match &*record.kind {
            kind::SANDBOX if is_allowed && self.tasks.contains_key(run) => {
                _ = self.open.insert(record.id.clone(), run.clone())
            }
            // A release that asks for what the host cannot give fails every task.
            kind::SANDBOX if record.rule.as_deref() == Some(crate::policy::rule::SANDBOX) => {
                self.tasks.get_mut(run)?.end = Some((true, 0.0))
            }
            _ => {}
        }
        if let Some(id) = record.of.as_ref().and_then(|it| self.open.remove(it)) {
            current.retain(|it| *it != id);
            if let Some(earlier) = last.replace(id.clone())
                && self.tasks.get(&earlier)?.arm.is_none()
            {
                self.tasks.remove(&earlier);
            }
            return self.tasks.get_mut(&id)?.close(record);
        }
        // Which of its requests made a long-running agent do something cannot be known. One that is open
        // takes the blame, and all of them share the cost.
        let (open, tasks) =
            (if current.is_empty() { last.as_slice() } else { current }, &mut self.tasks);
        let mut blame = |mark: fn(&mut Task) -> &mut bool| {
            open.iter()
                .any(|id| tasks.get_mut(id).is_some_and(|it| !std::mem::replace(mark(it), true)))
        };
        if record.kind == kind::ALERT && detail("observe").is_some_and(|it| it == false) {
            blame(|it| &mut it.has_tripped);
        }
        if record.is_agents_denial() {
            blame(|it| &mut it.was_denied);
        }
        // Unknown cost is never zero.
        let cost = record.cost().or(detail("tokens").map(|_| u64::MAX))?;
        for id in open {
            let task = tasks.get_mut(id)?;
            task.cost = task.cost.saturating_add(cost.div_ceil(open.len() as u64));
        }
        Some(())
    }

    fn is_bad(&self, task: &Task, gate: &Gate) -> Option<bool> {
        if gate.metric == Metric::Mismatch { self.differs(task) } else { task.is_bad(gate) }
    }

    /// Once both a shadow and its original have ended.
    fn differs(&self, task: &Task) -> Option<bool> {
        let original = self.tasks.get(task.shadows.as_ref()?)?;
        task.end.and(original.end).map(|_| task.answer.is_none() || task.answer != original.answer)
    }

    fn finding(&self, plan: &Plan, gate: &Gate, min_tasks: u64) -> Finding {
        if let (Some(evaluator), Some(checks)) = (&gate.evaluator, gate.checks) {
            let canary =
                count(&mut self.checks.iter().filter(|it| it.0.0 == *evaluator).map(|it| !it.1));
            let verdict = match canary {
                Counts { bad, .. } if bad > gate.allowance.unwrap_or(0) => Verdict::Fail,
                Counts { tasks, .. } if tasks < checks => Verdict::Inconclusive,
                _ => Verdict::Pass,
            };
            return Finding { metric: gate.metric, verdict, canary, stable: Counts::default() };
        }
        let of = |arm: Arm| self.tasks.values().filter(move |it| it.arm == Some(arm));
        let [canary, stable] = [Arm::Canary, Arm::Stable]
            .map(|arm| count(&mut of(arm).filter_map(|it| self.is_bad(it, gate))));
        // To pass, each canary task that has not ended well counts against it: one that hangs, or is
        // stopped, must not be left out of the count.
        let all = of(Arm::Canary).count() as u64;
        let at_worst = Counts { bad: canary.bad + all - canary.tasks, tasks: all };
        let verdict = match plan.compare(gate, canary, stable) {
            Verdict::Pass
                if canary.tasks < min_tasks
                    || plan.compare(gate, at_worst, stable) != Verdict::Pass =>
            {
                Verdict::Inconclusive
            }
            verdict => verdict,
        };
        Finding { metric: gate.metric, verdict, canary, stable }
    }

    /// While no monitor is live, the want of an alert shows nothing.
    pub fn report(&self, plan: &Plan, step: usize, is_monitored: bool) -> Report {
        let (min_tasks, is_shadow) =
            plan.steps.get(step).map_or((0, false), |it| (it.min_tasks, it.shadow));
        let gates = plan.gates.iter().filter(|it| is_shadow || it.metric != Metric::Mismatch);
        let mut gates = Vec::from_iter(gates.map(|gate| self.finding(plan, gate, min_tasks)));
        for gate in gates.iter_mut().filter(|it| it.metric == Metric::Tripwire && !is_monitored) {
            gate.verdict = gate.verdict.min(Verdict::Inconclusive);
        }
        let answers = count(&mut self.tasks.values().filter_map(|it| self.differs(it)));
        Report {
            verdict: gates.iter().map(|it| it.verdict).min().unwrap_or(Verdict::Inconclusive),
            gates,
            answers,
        }
    }
}
