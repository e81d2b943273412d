//! An order: to freeze, to thaw, or to change who may act.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Remnant;
use crate::{
    identity::{Key, Service},
    scope::Scope,
};

/// Derived from what was signed, so that no signer can take another order's id.
pub type OrderId = String;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    Freeze,
    Thaw {
        lifts: OrderId,
    },
    /// Trusts new keys, and revokes those whose ids are in `replaces`.
    Enrol {
        keys: Vec<Key>,
        replaces: Vec<String>,
    },
    /// Revokes keys, by their ids.
    Revoke {
        keys: Vec<String>,
    },
    /// Revokes the token of the unsandboxed run whose own scope is the order's.
    RevokeToken,
    /// Ends the runs of a release, and starts no more.
    RevokeRelease {
        digest: String,
    },
    /// Revokes the certificates that a service has so far, and all that they were renewed into.
    RevokeCertificates {
        service: Service,
    },
    /// Takes an enforcer off the roster, and out of the deployment.
    Retire {
        enforcer: String,
    },
    /// Sets guardrails over the scope. They are kept as JSON, so that reading an order compiles nothing.
    Guard {
        rules: serde_json::Value,
    },
    Unguard {
        lifts: OrderId,
    },
    /// Gives a scope a budget or its tripwires, in place of the orders in `replaces`. A null `value`
    /// only removes those.
    Set {
        setting: String,
        value: serde_json::Value,
        replaces: Vec<OrderId>,
    },
    /// Takes the place of orders that are over, and of those that lifted them.
    Prune {
        orders: Vec<Remnant>,
    },
}

impl Action {
    /// Whether it only takes away. Such an order never waits for the ledger; any other needs its
    /// receipt. Retiring is not one, since a freeze then needs one confirmation less.
    pub fn only_stops(&self) -> bool {
        matches!(
            self,
            Self::Freeze
                | Self::Revoke { .. }
                | Self::RevokeToken
                | Self::RevokeCertificates { .. }
                | Self::RevokeRelease { .. }
                | Self::Guard { .. }
        )
    }
}

/// An order's id in less room. Every id that comes of a signed order has one.
pub fn number_of(id: &str) -> Option<u128> {
    let number = u128::from_str_radix(id.strip_prefix("order-")?, 16).ok()?;
    (id_of(number) == id).then_some(number)
}

pub(super) fn id_of(number: u128) -> OrderId {
    format!("order-{number:024x}")
}

/// What is signed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    #[serde(flatten)]
    pub action: Action,
    pub scope: Scope,
    pub reason: String,
    /// For people to read. Nothing is decided by it, so no clocks need agree.
    pub time: Timestamp,
    pub nonce: String,
    /// Marks a drill's freeze. On the thaw that ends a drill, it is what the drill measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drill: Option<serde_json::Value>,
}

/// An order that has been judged once, and never is again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub id: OrderId,
    /// The signer's name.
    pub by: String,
    pub terms: Terms,
    pub jwt: String,
    /// Unless it only stops, the ledger's word that it is recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt: Option<String>,
    /// From the receipt, or zero. An order that was given after another was in force has a higher one.
    #[serde(skip)]
    pub serial: u64,
    /// For a revocation, whose keys it names. An emergency key starts no run, and is left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revoked_people: Vec<String>,
}

impl Order {
    pub fn is_freeze(&self) -> bool {
        self.terms.action == Action::Freeze
    }

    pub fn is_prune(&self) -> bool {
        matches!(self.terms.action, Action::Prune { .. })
    }

    /// The order that this one is pruned with: the one that it lifts, or else itself.
    pub fn subject(&self) -> &OrderId {
        match &self.terms.action {
            Action::Thaw { lifts } | Action::Unguard { lifts } => lifts,
            _ => &self.id,
        }
    }

    /// A freeze or a guardrail is lifted only with authority over its whole scope, and a setting is
    /// replaced only in its own.
    pub(super) fn may_end(&self, earlier: &Self) -> bool {
        let (authority, scope) = (&self.terms.scope, &earlier.terms.scope);
        match (&self.terms.action, &earlier.terms.action) {
            (Action::Thaw { .. }, Action::Freeze)
            | (Action::Unguard { .. }, Action::Guard { .. }) => authority.covers(scope),
            (Action::Set { .. }, Action::Set { .. }) => authority == scope,
            _ => false,
        }
    }
}
