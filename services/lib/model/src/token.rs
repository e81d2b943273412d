//! What a run token says.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{freeze::OrderId, scope::Scope};

/// How long a sandbox's token lasts. It is renewed after a third of that.
pub const LIFE: Duration = Duration::from_secs(86_400);
pub const LONGEST_UNSANDBOXED_LIFE: Duration = Duration::from_secs(90 * 86_400);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunToken {
    /// Differs between a run's tokens: `resume` issues a new one.
    pub jti: String,
    pub run: String,
    /// The profile's scope plus the run's id.
    pub scope: Scope,
    /// The digest of the profile.
    pub profile: String,
    pub launched_by: String,
    pub signed_by: String,
    /// The latest freezes over the scope that were known at issue, and the serial number of the thaw up to
    /// which the rest were lifted. Any other freeze revokes the token.
    pub freezes: BTreeSet<OrderId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thawed_through: Option<u64>,
    /// The revocations of its people's earlier keys that were known at issue. Any other revokes the token.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub revocations: BTreeSet<OrderId>,
    /// In seconds since 1970. The runner renews a sandbox's token before then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<i64>,
    /// For an agent that Redoubt did not start: where its tool servers work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsandboxed: Option<Unsandboxed>,
    /// The span that a crossing belongs to when the agent names none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    /// The run is held while no monitor is live.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub monitored: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<Released>,
}

/// The release that a run is of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Released {
    pub digest: String,
    /// The id of the key that signed it.
    pub key: String,
    pub mode: Mode,
}

/// What a release is run for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Research,
    /// Research that may read holdout data.
    Evaluation,
    /// Nothing that it writes reaches the world.
    Shadow,
    Service,
    /// It answers under the freezes that its token lists, with no doors.
    Safe,
    /// It is not run, but copied for a job to make a candidate of.
    Job(Job),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Job {
    /// What the candidate is to be called.
    pub version: String,
    /// It makes one participant's part of a round.
    pub is_contribution: bool,
    /// For the job that ends a round: the digest of each participant's part, by their name.
    pub inputs: std::collections::BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unsandboxed {
    pub working_directory: String,
    pub user_home: String,
    /// The issuer's own home, which they must not see.
    pub caller_state: String,
}

impl RunToken {
    /// Those on whose authority it rests. A release rests on its signer's key, and not on their name.
    pub fn people(&self) -> impl Iterator<Item = &String> {
        [&self.launched_by].into_iter().chain(
            Some(&self.signed_by).filter(|it| self.release.is_none() && **it != self.launched_by),
        )
    }

    pub fn mode(&self) -> Option<&Mode> {
        self.release.as_ref().map(|it| &it.mode)
    }

    pub fn is_safe_mode(&self) -> bool {
        self.mode() == Some(&Mode::Safe)
    }

    pub fn is_shadow(&self) -> bool {
        self.mode() == Some(&Mode::Shadow)
    }

    pub fn job(&self) -> Option<&Job> {
        if let Some(Mode::Job(job)) = self.mode() { Some(job) } else { None }
    }

    pub fn is_due(&self, now: jiff::Timestamp) -> bool {
        self.unsandboxed.is_none() && self.has_expired(now + LIFE * 2 / 3)
    }

    pub fn has_expired(&self, now: jiff::Timestamp) -> bool {
        self.expires.is_some_and(|expires| expires <= now.as_second())
    }
}
