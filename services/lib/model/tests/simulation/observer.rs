//! Knows the true time and all that happened, and judges without the state machines under test.

use std::collections::BTreeSet;
use std::time::Duration;

use redoubt_model::{
    freeze::{Action, Order, OrderSet, Verdict, counts_as_stopped_after},
    identity::Service,
    scope::Scope,
    token::RunToken,
};

use crate::world::{ENFORCERS, LEASE};

/// What has become of an order.
struct Fate {
    order: Order,
    /// When a majority first had it, or a replica first took it that one had.
    stored_at: Option<Duration>,
    /// When a replica first journalled a thaw of it with enough authority.
    thawed_at: Option<Duration>,
    confirmed_by: [bool; ENFORCERS],
}

#[derive(Clone)]
pub struct Watched {
    /// For each replica, the true time of the last request that it answered with a lease.
    last_answered: Vec<Option<Duration>>,
    /// The positions of the tokens that this enforcer has seen revoked.
    pub revoked: BTreeSet<usize>,
}

pub struct Observer {
    replicas: usize,
    fates: Vec<Fate>,
    /// Each with the time of its issue.
    pub tokens: Vec<(RunToken, Duration)>,
    pub enforcers: Vec<Watched>,
    pub effects: u64,
    pub journals_lost: u64,
}

impl Observer {
    pub fn new(replicas: usize) -> Self {
        let watched = Watched { last_answered: vec![None; replicas], revoked: BTreeSet::new() };
        Self {
            replicas,
            fates: Vec::new(),
            tokens: Vec::new(),
            enforcers: vec![watched; ENFORCERS],
            effects: 0,
            journals_lost: 0,
        }
    }

    fn fate(&mut self, id: &str) -> &mut Fate {
        self.fates.iter_mut().find(|it| it.order.id == id).unwrap()
    }

    fn is_majority(&self, count: usize) -> bool {
        2 * count > self.replicas
    }

    pub fn signed(&mut self, order: &Order) {
        let (stored_at, thawed_at, confirmed_by) = Default::default();
        self.fates.push(Fate { order: order.clone(), stored_at, thawed_at, confirmed_by });
    }

    /// A thaw is in force from its first copy, while a freeze is relied on only from a majority.
    pub fn journalled(&mut self, id: &str, copies: usize, now: Duration) {
        if self.is_majority(copies) {
            self.stored(id, now);
        }
        let terms = self.fate(id).order.terms.clone();
        if let Action::Thaw { lifts } = &terms.action {
            let freeze = self.fate(lifts);
            if terms.scope.covers(&freeze.order.terms.scope) {
                freeze.thawed_at.get_or_insert(now);
            }
        }
    }

    pub fn stored(&mut self, id: &str, now: Duration) {
        self.fate(id).stored_at.get_or_insert(now);
    }

    pub fn thaws(&self) -> u64 {
        self.fates.iter().filter(|it| it.thawed_at.is_some()).count() as u64
    }

    pub fn is_stored(&self, id: &str) -> bool {
        self.fates.iter().any(|it| it.order.id == id && it.stored_at.is_some())
    }

    pub fn confirmed(&mut self, index: usize, id: &str) {
        self.fate(id).confirmed_by[index] = true;
    }

    pub fn answered(&mut self, index: usize, replica: usize, asked: Duration) {
        let last = &mut self.enforcers[index].last_answered[replica];
        *last = Some(asked).max(*last);
    }

    pub fn restarted(&mut self, index: usize) {
        self.enforcers[index].last_answered.fill(None);
    }

    /// Whether the operator may have been told that this enforcer has stopped, under a freeze over
    /// `scope` that had not been thawed by `issued`.
    fn is_bound(&self, index: usize, scope: &Scope, issued: Duration, now: Duration) -> bool {
        let silence = counts_as_stopped_after(Service::Egress, LEASE).unwrap();
        self.fates.iter().any(|it| {
            it.order.is_freeze()
                && it.thawed_at.is_none_or(|at| issued < at)
                && (it.confirmed_by[index] || it.stored_at.is_some_and(|at| at + silence <= now))
                && it.order.terms.scope.covers(scope)
        })
    }

    pub fn issued(&mut self, index: usize, token: RunToken, now: Duration) -> Result<(), String> {
        let scope = &token.scope;
        if self.is_bound(index, scope, now, now) {
            return Err(format!("P5: a token for {scope} was issued under a standing freeze"));
        }
        self.tokens.push((token, now));
        Ok(())
    }

    pub fn judged(
        &mut self,
        index: usize,
        position: usize,
        verdict: &Verdict,
        now: Duration,
    ) -> Result<(), String> {
        match verdict {
            Verdict::Hold => {}
            Verdict::Frozen(_) => _ = self.enforcers[index].revoked.insert(position),
            Verdict::Go => {
                self.check_effect(index, position, now)?;
                self.effects += 1;
            }
        }
        Ok(())
    }

    fn check_effect(&self, index: usize, position: usize, now: Duration) -> Result<(), String> {
        let (enforcer, (token, issued)) = (&self.enforcers[index], &self.tokens[position]);
        if enforcer.revoked.contains(&position) {
            return Err(format!("P5: revoked token {} works again", token.jti));
        }
        let leases = enforcer.last_answered.iter().flatten().filter(|at| now < **at + LEASE);
        if !self.is_majority(leases.count()) {
            return Err(format!("P4: enforcer {index} acts without a lease"));
        }
        if self.is_bound(index, &token.scope, *issued, now) {
            return Err(format!("P3: enforcer {index} acts for {} after it stopped", token.scope));
        }
        Ok(())
    }

    /// A thaw goes with the freeze that it names, when that is pruned.
    pub fn check_nothing_stored_is_lost(&self, kept: &OrderSet) -> Result<(), String> {
        let is_kept = |order: &Order| match &order.terms.action {
            Action::Thaw { lifts } if kept.get(lifts).is_none() && kept.has(lifts) => true,
            _ => kept.has(&order.id),
        };
        match self.fates.iter().find(|it| it.stored_at.is_some() && !is_kept(&it.order)) {
            Some(lost) => Err(format!("stored order {} was lost", lost.order.id)),
            None => Ok(()),
        }
    }
}
