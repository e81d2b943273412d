//! One name's releases, and which of them gets its tasks. Every change is a function of the whole
//! state, which `release` applies under a lock.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Arm, Lineage, Plan, Round, Step};
use crate::{freeze::OrderId, scope::Scope};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// A job made it, and nobody has signed it.
    Candidate,
    Research,
    Shadow,
    Canary,
    Stable,
    /// It was stable, and is what a rollback returns to.
    Superseded,
    /// For good.
    RolledBack,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub digest: String,
    pub stage: Stage,
    pub signed_by: Option<String>,
    pub lineage: Option<Lineage>,
    /// What it permits that the release before it did not.
    pub growth: Vec<String>,
    pub approved_by: Option<String>,
    /// The ledger's size when it was submitted.
    pub since: u64,
    /// Why it was rolled back.
    pub reason: Option<String>,
}

impl Entry {
    pub fn awaits_approval(&self) -> bool {
        !self.growth.is_empty() && self.approved_by.is_none()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rollout {
    pub version: String,
    pub plan: Plan,
    pub step: usize,
    /// New with each step, and each time that one starts afresh.
    pub trial: String,
    pub since: u64,
    pub started: Timestamp,
    /// The freezes that had ever covered it when it started or was last resumed. Any other pauses it.
    pub freezes: BTreeSet<OrderId>,
    pub approved_by: Option<String>,
}

impl Rollout {
    pub fn terms(&self) -> Option<&Step> {
        self.plan.steps.get(self.step)
    }

    pub fn cap(&self) -> u64 {
        self.plan.cap_at(self.step)
    }

    pub fn is_shadow(&self) -> bool {
        self.terms().is_some_and(|it| it.shadow)
    }

    pub fn awaits_approval(&self) -> bool {
        self.approved_by.is_none() && self.terms().is_some_and(|it| it.approval)
    }

    /// A key's side follows from the key, so it changes at most once, as the weight rises past it.
    pub fn arm_of(&self, routing_key: &str) -> Arm {
        let digest = crate::digest(format!("{} {routing_key}", self.version));
        let percentile = u64::from_str_radix(&digest[..12], 16).map_or(99, |it| it % 100);
        if self.terms().is_some_and(|it| percentile < it.weight.into()) {
            Arm::Canary
        } else {
            Arm::Stable
        }
    }
}

/// An operator's leave for the router to start a name's releases, and to carry requests to them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Opening {
    pub by: String,
    /// The digest of the key that callers show.
    pub key: String,
    /// What the profile's relative paths start from.
    pub working_directory: String,
    pub user_home: String,
    pub caller_state: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alias {
    pub scope: Scope,
    /// By version.
    pub releases: BTreeMap<String, Entry>,
    /// The versions that have been stable and were not rolled back, the present one last.
    pub stables: Vec<String>,
    /// The one that may answer under a freeze.
    pub safe: Option<String>,
    pub rollout: Option<Rollout>,
    /// A delegation began the rollout, and no owner has taken it up since.
    pub is_unattended: bool,
    pub opening: Option<Opening>,
    /// By the version that each is to make.
    pub rounds: BTreeMap<String, Round>,
    pub(super) was_rolled_back: bool,
}

impl Alias {
    pub fn new(scope: Scope) -> Self {
        Self {
            scope,
            releases: BTreeMap::new(),
            stables: Vec::new(),
            safe: None,
            rollout: None,
            is_unattended: false,
            opening: None,
            rounds: BTreeMap::new(),
            was_rolled_back: false,
        }
    }

    pub fn entry(&self, version: &str) -> Result<&Entry, String> {
        self.releases.get(version).ok_or_else(|| {
            format!("it has no version {version:?}; `redoubt release list` shows them")
        })
    }

    /// One that is not would bring back what a later release mended, or a rollback took away.
    pub fn is_made_of_the_stable(&self, lineage: Option<&Lineage>) -> bool {
        self.stable().ok().zip(lineage).is_some_and(|(stable, it)| stable.digest == it.parent)
    }

    pub fn stable(&self) -> Result<&Entry, String> {
        self.entry(
            self.stables.last().ok_or(
                "it has no stable release to begin with; `redoubt release promote` makes one",
            )?,
        )
    }

    /// What a new release's permissions are compared with.
    pub fn baseline(&self) -> Option<&Entry> {
        let latest = || {
            self.releases
                .values()
                .filter(|it| it.signed_by.is_some() && !it.awaits_approval())
                .max_by_key(|it| it.since)
        };
        self.stables.last().and_then(|it| self.releases.get(it)).or_else(latest)
    }
}
