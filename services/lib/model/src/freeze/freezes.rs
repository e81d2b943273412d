//! The freezes that each scope has had, kept so that no question about them takes longer as they grow.

use std::collections::{BTreeSet, HashMap};

use super::OrderId;
use crate::scope::Scope;

/// How many of a scope's thawed freezes a token names.
const NAMED: usize = 32;
/// How many are remembered. A token that an earlier one has revoked cannot name all of these.
const REMEMBERED: usize = 4 * NAMED;

#[derive(Clone, Debug, Default)]
pub(super) struct Freezes {
    of: HashMap<Scope, OfScope>,
    /// For a scope, how many freezes were of one of its own runs.
    of_runs: HashMap<Scope, usize>,
    standing: BTreeSet<OrderId>,
}

#[derive(Clone, Debug, Default)]
struct OfScope {
    standing: BTreeSet<OrderId>,
    /// Each after the serial number of its thaw.
    thawed: BTreeSet<(u64, OrderId)>,
    count: usize,
}

/// The freezes over a scope up to some moment, in a size that does not grow with them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FreezesSoFar {
    /// Those that stand, and then the last to be thawed. Any new freeze changes this.
    pub latest: BTreeSet<OrderId>,
    /// The rest were lifted by thaws with serial numbers up to this.
    pub thawed_through: Option<u64>,
}

impl Freezes {
    pub fn add(&mut self, id: &OrderId, scope: &Scope) {
        self.standing.insert(id.clone());
        let own = self.of.entry(scope.clone()).or_default();
        own.standing.insert(id.clone());
        own.count += 1;
        if scope.segments().last().is_some_and(|it| it.starts_with("run-")) {
            *self.of_runs.entry(scope.parent()).or_default() += 1;
        }
    }

    /// Only a freeze's first thaw counts.
    pub fn thaw(&mut self, id: &OrderId, scope: &Scope, serial: u64) {
        if let Some(own) = self.of.get_mut(scope).filter(|_| self.standing.remove(id)) {
            own.standing.remove(id);
            own.thawed.insert((serial, id.clone()));
            if own.thawed.len() > REMEMBERED {
                own.thawed.pop_first();
            }
        }
    }

    pub fn standing(&self) -> &BTreeSet<OrderId> {
        &self.standing
    }

    fn over<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a OfScope> + Clone {
        let segments = scope.segments();
        (0..=segments.len()).filter_map(|length| self.of.get(&segments[..length]))
    }

    pub fn standing_over<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a OrderId> {
        self.over(scope).flat_map(|it| &it.standing)
    }

    /// Of those over the scope, and those of its own runs.
    pub fn count(&self, scope: &Scope) -> usize {
        let over = self.over(scope).map(|it| it.count);
        over.chain(self.of_runs.get(scope).copied()).sum()
    }

    pub fn so_far(&self, scope: &Scope) -> FreezesSoFar {
        let mut latest = BTreeSet::from_iter(self.standing_over(scope).cloned());
        let mut thawed =
            Vec::from_iter(self.over(scope).flat_map(|it| it.thawed.iter().rev().take(NAMED + 1)));
        thawed.sort();
        while latest.len() < NAMED
            && let Some((_, id)) = thawed.pop()
        {
            latest.insert(id.clone());
        }
        FreezesSoFar { latest, thawed_through: thawed.last().map(|it| it.0) }
    }

    /// Those over the scope that stand, or were thawed after `thawed_through`.
    pub fn since<'a>(
        &'a self,
        scope: &'a Scope,
        thawed_through: Option<u64>,
    ) -> impl Iterator<Item = &'a OrderId> {
        let first = thawed_through.map_or(0, |it| it.saturating_add(1));
        let thawed =
            self.over(scope).flat_map(move |it| it.thawed.range((first, OrderId::new())..));
        self.standing_over(scope).chain(thawed.map(|it| &it.1))
    }
}
