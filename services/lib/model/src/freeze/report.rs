//! From the enforcers' answers to the six steps of a freeze.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::identity::Service::{self, Egress, Gateway, Interlock, Release, Runner};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reply {
    /// It enforced the order and journalled it.
    Confirmed,
    /// It said nothing until its lease had run out, so it holds everything.
    Lapsed,
    Unconfirmed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Confirmation {
    pub enforcer: String,
    pub service: Service,
    pub reply: Reply,
    /// Since the order was handed over.
    pub ms: f64,
    /// The runs that it ended or paused.
    pub runs: Vec<String>,
    /// The names whose releases it made read-only.
    pub releases: Vec<String>,
    pub notes: Vec<String>,
    /// Why it did not confirm.
    pub error: Option<String>,
}

impl Confirmation {
    pub fn stopped(&self) -> bool {
        self.reply != Reply::Unconfirmed
    }
}

/// How long after an order is stored a silent enforcer is known to have stopped: one lease, and a
/// margin for clocks that run at different rates. Never for a runner, whose sandboxes do not stop
/// merely because it has, nor for an interlock, whose fan does not.
pub fn counts_as_stopped_after(service: Service, lease: Duration) -> Option<Duration> {
    (!matches!(service, Runner | Interlock)).then(|| lease + lease / 20)
}

#[derive(Clone, Debug, Serialize)]
pub struct StepReport {
    pub name: &'static str,
    pub confirmed: bool,
    pub ms: f64,
}

const ENFORCED_STEPS: [(&str, &[Service]); 5] = [
    ("releases_read_only", &[Release]),
    ("router_safe_mode", &[Release]),
    ("tokens_revoked", &[Release, Gateway, Egress, Runner, Interlock]),
    ("candidates_paused", &[Release, Runner]),
    ("tasks_stopped", &[Runner, Interlock]),
];

/// A step is confirmed when all who carry it out have stopped. `stored_ms` is when `freeze`
/// journalled the order; without that the roster is a cached one, and a step for which it names
/// nobody proves nothing.
pub fn steps(confirmations: &[Confirmation], stored_ms: Option<f64>) -> Vec<StepReport> {
    let enforced = ENFORCED_STEPS.into_iter().map(|(name, services)| {
        let theirs = || confirmations.iter().filter(|each| services.contains(&each.service));
        StepReport {
            name,
            confirmed: theirs().all(Confirmation::stopped)
                && (stored_ms.is_some() || theirs().count() > 0),
            ms: theirs().map(|each| each.ms).fold(0.0, f64::max),
        }
    });
    let ms = stored_ms.unwrap_or_default();
    enforced
        .chain([StepReport { name: "audit_appended", confirmed: stored_ms.is_some(), ms }])
        .collect()
}
