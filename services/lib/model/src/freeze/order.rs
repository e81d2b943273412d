//! An order to freeze or to thaw.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::scope::Scope;

/// Derived from what was signed, so that no signer can take another order's id.
pub type OrderId = String;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "lowercase")]
pub enum Action {
    Freeze,
    Thaw { lifts: OrderId },
}

/// What the holder of an emergency key signs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    #[serde(flatten)]
    pub action: Action,
    pub scope: Scope,
    pub reason: String,
    /// For people to read. Nothing is decided by it, so no clocks need agree.
    pub time: Timestamp,
    pub nonce: String,
}

/// An order that has been judged once, and never is again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub id: OrderId,
    /// The signer's name in the emergency trust file.
    pub by: String,
    pub terms: Terms,
    pub jwt: String,
    /// For a thaw, the ledger's word that it is recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt: Option<String>,
}

impl Order {
    pub fn is_freeze(&self) -> bool {
        self.terms.action == Action::Freeze
    }
}
