//! What a run token says.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    freeze::{Order, OrderId},
    scope::Scope,
};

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
}

impl RunToken {
    pub fn is_revoked_by(&self, order: &Order) -> bool {
        order.is_freeze()
            && order.terms.scope.covers(&self.scope)
            && !self.freezes.contains(&order.id)
    }
}
