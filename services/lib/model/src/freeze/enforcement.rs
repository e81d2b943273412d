//! What one enforcer knows, and what that lets a run do.

use std::{collections::BTreeSet, time::Duration};

use super::{FreezesSoFar, Order, OrderId, OrderSet};
use crate::{scope::Scope, token::RunToken};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Go,
    /// Nothing may happen for now. All goes on when the lease returns.
    Hold,
    /// This freeze forbids it.
    Frozen(OrderId),
}

/// Stands for an order's id, where a person was withdrawn by an edit of that file.
pub const BY_TRUST_FILE: &str = "trust/people.toml";

/// Times are readings of the enforcer's own boot-time clock.
#[derive(Clone, Debug)]
pub struct Enforcement {
    pub orders: OrderSet,
    /// The people whom the trust file marks as revoked, and how often that has changed.
    withdrawn: (BTreeSet<(String, String)>, usize),
    /// When the lease from each replica of `freeze` ends.
    leases: Vec<Duration>,
    /// When a majority of those no longer hold.
    lease_ends: Duration,
}

/// Any two majorities share a replica, so a lease from one brings every order stored by another.
pub fn majority(replicas: usize) -> usize {
    replicas / 2 + 1
}

impl Enforcement {
    /// An enforcer starts held, whatever its journal says.
    pub fn start(journalled: OrderSet, replicas: usize) -> Self {
        Self {
            orders: journalled,
            withdrawn: Default::default(),
            leases: vec![Duration::ZERO; replicas],
            lease_ends: Duration::ZERO,
        }
    }

    /// The term runs from the asking, so a slow answer cannot stretch it.
    pub fn renew(
        &mut self,
        replica: usize,
        asked: Duration,
        term: Duration,
        orders: impl IntoIterator<Item = Order>,
    ) {
        for order in orders {
            self.orders.insert(order);
        }
        if let Some(ends) = self.leases.get_mut(replica) {
            *ends = asked.saturating_add(term).max(*ends);
        }
        let mut latest_first = self.leases.clone();
        latest_first.sort_by(|a, b| b.cmp(a));
        self.lease_ends =
            latest_first.get(majority(self.leases.len()) - 1).copied().unwrap_or_default();
    }

    pub fn lease_left(&self, now: Duration) -> Duration {
        self.lease_ends.saturating_sub(now)
    }

    pub fn leased(&self, now: Duration) -> bool {
        now < self.lease_ends
    }

    /// Each name, and the id of a key of theirs, that the trust file marks as revoked.
    pub fn withdraw(&mut self, people: BTreeSet<(String, String)>) {
        if people != self.withdrawn.0 {
            self.withdrawn = (people, self.withdrawn.1 + 1);
        }
    }

    pub fn version(&self) -> usize {
        self.orders.version() + self.withdrawn.1
    }

    /// What is to be said of a token, the lease aside. It changes only with the version.
    pub fn judge(&self, token: &RunToken) -> Verdict {
        let is_its_own = |name: &String| token.people().any(|own| own == name);
        if self
            .withdrawn
            .0
            .iter()
            .any(|(name, key)| is_its_own(name) && !token.revocations.contains(key))
        {
            return Verdict::Frozen(BY_TRUST_FILE.into());
        }
        if let Some(id) = self.orders.revoking(token).next() {
            return Verdict::Frozen(id.clone());
        }
        // The issuer had seen such a freeze thawed; the thaw is on its way here.
        let awaits_thaw = self.orders.is_frozen(&token.scope);
        if awaits_thaw && !token.is_safe_mode() { Verdict::Hold } else { Verdict::Go }
    }

    /// Whether this order, and nothing else, has revoked the token.
    pub fn has_ended(&self, order: &Order, token: &RunToken) -> bool {
        self.judge(token) == Verdict::Frozen(order.id.clone())
            && self.orders.revoking(token).all(|id| *id == order.id)
    }

    /// Adds the lease to what `judge` said.
    pub fn under_lease(&self, judged: Verdict, now: Duration) -> Verdict {
        if judged == Verdict::Go && !self.leased(now) { Verdict::Hold } else { judged }
    }

    pub fn verdict(&self, token: &RunToken, now: Duration) -> Verdict {
        self.under_lease(self.judge(token), now)
    }

    /// The freezes that a new token for `scope` must list, or why none may be issued.
    pub fn issue(&self, scope: &Scope, now: Duration) -> Result<FreezesSoFar, Verdict> {
        match self.orders.standing_over(scope).next() {
            Some(freeze) => Err(Verdict::Frozen(freeze.id.clone())),
            None if !self.leased(now) => Err(Verdict::Hold),
            None => Ok(self.orders.freezes_so_far(scope)),
        }
    }
}
