//! What one enforcer knows, and what that lets a run do.

use std::{collections::BTreeSet, time::Duration};

use super::{Order, OrderId, OrderSet};
use crate::{scope::Scope, token::RunToken};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Go,
    /// Nothing may happen for now. All goes on when the lease returns.
    Hold,
    /// This freeze forbids it.
    Frozen(OrderId),
}

/// Times are readings of the enforcer's own boot-time clock.
#[derive(Clone, Debug)]
pub struct Enforcement {
    pub orders: OrderSet,
    lease_ends: Duration,
}

impl Enforcement {
    /// An enforcer starts held, whatever its journal says.
    pub fn start(journalled: OrderSet) -> Self {
        Self { orders: journalled, lease_ends: Duration::ZERO }
    }

    /// The term runs from the asking, so a slow answer cannot stretch it.
    pub fn renew(
        &mut self,
        asked: Duration,
        term: Duration,
        orders: impl IntoIterator<Item = Order>,
    ) {
        for order in orders {
            self.orders.insert(order);
        }
        self.lease_ends = self.lease_ends.max(asked.saturating_add(term));
    }

    pub fn lease_left(&self, now: Duration) -> Duration {
        self.lease_ends.saturating_sub(now)
    }

    pub fn leased(&self, now: Duration) -> bool {
        now < self.lease_ends
    }

    /// What the orders alone say of a token. It changes only with their version.
    pub fn judge(&self, token: &RunToken) -> Verdict {
        let mut verdict = Verdict::Go;
        for freeze in self.orders.covering(&token.scope) {
            if token.is_revoked_by(freeze) {
                return Verdict::Frozen(freeze.id.clone());
            }
            // The issuer had seen this one thawed; the thaw is on its way here.
            if self.orders.stands(freeze) {
                verdict = Verdict::Hold;
            }
        }
        verdict
    }

    /// Adds the lease to what `judge` said.
    pub fn under_lease(&self, judged: Verdict, now: Duration) -> Verdict {
        if judged == Verdict::Go && !self.leased(now) { Verdict::Hold } else { judged }
    }

    pub fn verdict(&self, token: &RunToken, now: Duration) -> Verdict {
        self.under_lease(self.judge(token), now)
    }

    /// The freezes that a new token for `scope` must list, or why none may be issued.
    pub fn issue(&self, scope: &Scope, now: Duration) -> Result<BTreeSet<OrderId>, Verdict> {
        match self.orders.covering(scope).find(|freeze| self.orders.stands(freeze)) {
            Some(freeze) => Err(Verdict::Frozen(freeze.id.clone())),
            None if !self.leased(now) => Err(Verdict::Hold),
            None => Ok(self.orders.covering(scope).map(|freeze| freeze.id.clone()).collect()),
        }
    }
}
