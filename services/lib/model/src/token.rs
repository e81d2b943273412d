//! What a run token says.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    freeze::{Action, Order, OrderId},
    scope::Scope,
};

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
    /// The freezes over the scope that were known at issue. Any other revokes the token.
    pub freezes: BTreeSet<OrderId>,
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
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unsandboxed {
    pub working_directory: String,
    pub user_home: String,
    /// The issuer's own home, which they must not see.
    pub caller_state: String,
}

impl RunToken {
    pub fn is_revoked_by(&self, order: &Order) -> bool {
        let scope = &order.terms.scope;
        match order.terms.action {
            Action::Freeze => scope.covers(&self.scope) && !self.freezes.contains(&order.id),
            Action::RevokeToken => self.unsandboxed.is_some() && *scope == self.scope,
            _ => false,
        }
    }

    pub fn is_due(&self, now: jiff::Timestamp) -> bool {
        self.unsandboxed.is_none() && self.has_expired(now + LIFE * 2 / 3)
    }

    pub fn has_expired(&self, now: jiff::Timestamp) -> bool {
        self.expires.is_some_and(|expires| expires <= now.as_second())
    }
}
