//! How a release is to earn an alias's traffic. An owner gives it, and no release can change it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Counts, Verdict,
    test::{at_most, compare},
};
use crate::{amount::Span, money::Money};

/// Over a whole rollout, the most chance of rolling back a release that is as good as the stable one.
const FALSE_FAIL: f64 = 0.05;
/// The most chance that a gate passes one that is worse by its tolerance.
const FALSE_PASS: f64 = 0.01;
const DEFAULT_TOLERANCE: f64 = 0.05;
const MAX_CAP: u64 = 100_000;
const MAX_PARTS: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    /// The most tasks that the canary is ever given. A shadow is given as many again.
    pub cap: u64,
    /// A step that has not passed by then is rolled back.
    pub deadline: Span,
    pub steps: Vec<Step>,
    pub gates: Vec<Gate>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// It gets copies of tasks, and its answers are only compared.
    #[serde(default)]
    pub shadow: bool,
    /// Its share of the tasks, in percent.
    pub weight: u8,
    /// Fewer pass nothing, though they can fail.
    #[serde(default)]
    pub min_tasks: u64,
    /// A person must let it go on, once its gates have passed.
    #[serde(default)]
    pub approval: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Failure,
    Denial,
    Tripwire,
    Cost,
    Latency,
    /// A shadow's answer is not the stable release's.
    Mismatch,
    Evaluation,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    pub metric: Metric,
    /// How much higher the canary's share of bad tasks may be.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tolerance: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dearer_than: Option<Money>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slower_than: Option<Span>,
    /// The name of the person whose signed results count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evaluator: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checks: Option<u64>,
    /// How many of the checks may fail.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allowance: Option<u64>,
}

impl Default for Plan {
    fn default() -> Self {
        let gate = |metric| Gate {
            metric,
            tolerance: None,
            dearer_than: None,
            slower_than: None,
            evaluator: None,
            checks: None,
            allowance: None,
        };
        Self {
            cap: 10_000,
            deadline: Span(Duration::from_secs(7 * 86_400)),
            steps: [(true, 100), (false, 10), (false, 50)]
                .map(|(shadow, weight)| Step { shadow, weight, min_tasks: 0, approval: false })
                .into(),
            gates: [Metric::Failure, Metric::Denial, Metric::Tripwire].map(gate).into(),
        }
    }
}

impl Gate {
    fn check(&self) -> Result<(), String> {
        let (needs, takes): (&[&str], _) = match self.metric {
            Metric::Cost => (&["dearer_than"], "tolerance"),
            Metric::Latency => (&["slower_than"], "tolerance"),
            Metric::Evaluation => (&["evaluator", "checks"], "allowance"),
            _ => (&[], "tolerance"),
        };
        let json = serde_json::json!(self);
        crate::json::has_only(&json, needs, &["metric", takes])
            .map_err(|fault| format!("metric = {} {fault}", json["metric"]))?;
        if !self.tolerance.is_none_or(|it| it > 0.0 && it < 1.0) {
            return Err("`tolerance` is a share above 0 and below 1, as 0.05; at 1 this gate could not fail".into());
        }
        if self.checks.is_some_and(|checks| self.allowance.unwrap_or(0) >= checks) {
            return Err("this gate cannot fail: make `allowance` less than `checks`".into());
        }
        Ok(())
    }
}

impl Plan {
    pub fn check(&self) -> Result<(), String> {
        for (position, gate) in self.gates.iter().enumerate() {
            gate.check().map_err(|fault| format!("gates[{position}]: {fault}"))?;
        }
        let (shadows, canaries) =
            self.steps.split_at(self.steps.iter().take_while(|it| it.shadow).count());
        let (weights, has) = (Vec::from_iter(canaries.iter().map(|it| it.weight)), |metric| {
            self.gates.iter().any(|it| it.metric == metric)
        });
        let rules = [
            (
                self.steps.len() <= MAX_PARTS && self.gates.len() <= MAX_PARTS,
                "a plan has up to 16 [[steps]], and as many [[gates]]",
            ),
            (
                !canaries.is_empty() && canaries.iter().all(|it| !it.shadow),
                "shadow steps come first, and at least one canary step after them",
            ),
            (
                shadows.iter().all(|it| (1..=100).contains(&it.weight)),
                "a shadow's weight is from 1 to 100",
            ),
            (
                !shadows.is_empty() || !has(Metric::Mismatch),
                "a mismatch gate cannot fail without a step that has shadow = true",
            ),
            (
                self.gates
                    .iter()
                    .any(|it| !matches!(it.metric, Metric::Evaluation | Metric::Mismatch)),
                "with no gate on its tasks, no step could fail by them; add one",
            ),
            (
                weights.iter().all(|it| (1..=99).contains(it)) && weights.is_sorted(),
                "weights are from 1 to 99, so that there is a stable side to compare with, and never fall",
            ),
            ((1..=MAX_CAP).contains(&self.cap), "`cap` is from 1 to 100000"),
            (
                [shadows, canaries]
                    .iter()
                    .all(|all| all.iter().all(|it| it.min_tasks <= self.cap / all.len() as u64)),
                "a step's `min_tasks` is more than its even share of `cap`",
            ),
        ];
        rules.iter().find(|it| !it.0).map_or(Ok(()), |it| Err(it.1))?;
        let spotless = |tasks| Counts { bad: 0, tasks };
        let cannot_pass = |gate: &Gate| {
            gate.metric != Metric::Evaluation
                && self.compare(
                    gate,
                    spotless(self.cap / canaries.len().max(shadows.len()) as u64),
                    spotless(self.cap),
                ) != Verdict::Pass
        };
        match self.gates.iter().position(cannot_pass) {
            Some(position) => Err(format!(
                "gates[{position}] could not pass each step within the cap, even with no bad task; raise `cap` or its `tolerance`"
            )),
            None => Ok(()),
        }
    }

    /// How many tasks there may have been by the end of a step. Each has a share of the cap kept for it, so
    /// that one which waits for a person does not starve the next.
    pub fn cap_at(&self, step: usize) -> u64 {
        let is_alike = |it: &&Step| self.steps.get(step).is_some_and(|own| own.shadow == it.shadow);
        let (so_far, all) = (
            self.steps.iter().take(step + 1).filter(is_alike).count(),
            self.steps.iter().filter(is_alike).count(),
        );
        self.cap * so_far as u64 / all.max(1) as u64
    }

    /// Any gate can fail any step, so they share one chance of doing so wrongly.
    pub fn compare(&self, gate: &Gate, canary: Counts, stable: Counts) -> Verdict {
        let false_fail = FALSE_FAIL / (self.gates.len() * self.steps.len()) as f64;
        let (tolerance, chances) =
            (gate.tolerance.unwrap_or(DEFAULT_TOLERANCE), (false_fail, FALSE_PASS));
        if gate.metric == Metric::Mismatch {
            at_most(canary, tolerance, chances)
        } else {
            compare(canary, stable, tolerance, chances)
        }
    }
}
