//! Retention of orders. A `Prune` keeps, of each order that it names, all that still bears on a
//! verdict. So holders may get it before, after or without those orders, and no clock decides anything.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{Action, Order, OrderId, OrderSet, number_of};
use crate::{autonomy, scope::Scope, tripwire};

/// So many of each kind stay whole, for the messages that name them.
const RECENT: usize = 256;
/// The JSON of one `Prune`'s list, which must leave it inside the size of an order.
const LIST_BYTES: usize = 10_000;
/// A rung counts the moves before it, and the monitor judges a record by the tripwires of its day.
const KEPT: [&str; 2] = [autonomy::RUNG, tripwire::SETTING];

/// What is left of an order. Its id stays for ever: anyone who reads the ledger can send it again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Remnant {
    /// A freeze, with the serial number of its thaw. It still revokes earlier tokens, and lowers rungs.
    Thawed(OrderId, Scope, u64),
    RevokedToken(OrderId, Scope),
    /// A guardrail that was lifted, or a setting that was replaced or only removed others.
    Ended(OrderId),
}

impl Remnant {
    pub fn id(&self) -> &OrderId {
        let (Self::Thawed(id, ..) | Self::RevokedToken(id, _) | Self::Ended(id)) = self;
        id
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pruned {
    /// By each id's number, whether it was a freeze.
    ids: BTreeMap<u128, bool>,
    /// Each `Prune` that is still whole in memory, with the orders that it removed.
    unarchived: Vec<(OrderId, Vec<OrderId>)>,
}

impl Pruned {
    pub fn has(&self, id: &str) -> bool {
        number_of(id).is_some_and(|it| self.ids.contains_key(&it))
    }

    pub fn was_freeze(&self, id: &str) -> bool {
        number_of(id).is_some_and(|it| self.ids.get(&it) == Some(&true))
    }
}

impl OrderSet {
    /// The order, and those that lift it.
    fn going_with<'a>(&'a self, id: &'a OrderId) -> impl Iterator<Item = &'a Order> {
        let ids = std::iter::once(id).chain(self.enders.get(id).into_iter().flatten());
        ids.filter_map(|it| self.get(it)).filter(move |it| it.id == *id || it.subject() == id)
    }

    pub fn pruned_by<'a>(&'a self, remnants: &'a [Remnant]) -> impl Iterator<Item = &'a Order> {
        remnants.iter().flat_map(|it| self.going_with(it.id()))
    }

    pub(super) fn prune(&mut self, by: &OrderId, remnants: &[Remnant]) {
        let mut removed = Vec::new();
        for remnant in remnants {
            let (id, is_freeze) = (remnant.id(), matches!(remnant, Remnant::Thawed(..)));
            if number_of(id).is_none_or(|it| self.pruned.ids.insert(it, is_freeze).is_some()) {
                continue;
            }
            let was_held = self.get(id).is_some();
            for gone in Vec::from_iter(self.going_with(id).map(|it| it.id.clone())) {
                self.remove(&gone);
                removed.push(gone);
            }
            self.enders.remove(id);
            match remnant {
                Remnant::Thawed(_, scope, serial) => {
                    if !was_held {
                        self.freezes.add(id, scope);
                    }
                    self.freezes.thaw(id, scope, *serial);
                }
                Remnant::RevokedToken(..) if was_held => {}
                Remnant::RevokedToken(_, scope) => {
                    self.revoked_tokens.entry(scope.clone()).or_default().push(id.clone());
                }
                Remnant::Ended(_) => {
                    self.guardrails.remove(id);
                    self.settings.remove(id);
                }
            }
        }
        self.pruned.unarchived.push((by.clone(), removed));
    }

    /// Leaves each `Prune` that is journalled to the journal. Gives the orders that may now go from there.
    pub fn archive(&mut self, is_journalled: impl Fn(&str) -> bool) -> Vec<OrderId> {
        let mut gone = Vec::new();
        for (id, removed) in self.pruned.unarchived.extract_if(.., |it| is_journalled(&it.0)) {
            self.orders.archive(&id);
            gone.extend(removed);
        }
        gone
    }

    /// `None` while some `Prune` has yet to be journalled.
    pub fn is_safely_pruned(&self, id: &str) -> Option<bool> {
        self.pruned.unarchived.is_empty().then(|| self.pruned.has(id))
    }

    /// The serial number of the first order to have ended this one.
    fn ended_at(&self, order: &Order) -> Option<u64> {
        let enders = self.enders.get(&order.id)?.iter().filter_map(|id| self.get(id));
        enders.filter(|it| it.may_end(order)).map(|it| it.serial).min()
    }

    /// `None` if the order must stay whole. `going` are pruned with it, or before it.
    fn remnant(&self, order: &Order, going: &HashSet<&OrderId>) -> Option<Remnant> {
        let (id, scope) = (order.id.clone(), order.terms.scope.clone());
        match &order.terms.action {
            Action::Freeze => Some(Remnant::Thawed(id, scope, self.ended_at(order)?)),
            Action::RevokeToken => Some(Remnant::RevokedToken(id, scope)),
            Action::Guard { .. } => self.ended_at(order).map(|_| Remnant::Ended(id)),
            // Without it, whatever it replaced would stand again.
            Action::Set { setting, replaces, .. } => (!self.settings.contains(&id)
                && !KEPT.contains(&&**setting)
                && replaces.iter().all(|it| going.contains(it) || self.pruned.has(it)))
            .then_some(Remnant::Ended(id)),
            _ => None,
        }
    }

    /// Whether each of these that is held here could be pruned to just that.
    pub fn agrees_with(&self, remnants: &[Remnant]) -> bool {
        let going = HashSet::from_iter(remnants.iter().map(Remnant::id));
        remnants.iter().all(|it| {
            self.get(it.id()).is_none_or(|order| self.remnant(order, &going).as_ref() == Some(it))
        })
    }

    /// The freezes of each person's last drill that passed, and of their last that did not.
    fn of_last_drills(&self) -> HashSet<&OrderId> {
        let mut drills = Vec::from_iter(self.drills());
        drills.sort_by_key(|(thaw, _)| thaw.terms.time);
        let by_kind =
            drills.into_iter().map(|(it, report)| ((&it.by, report["passed"] == true), it));
        HashMap::<_, _>::from_iter(by_kind).into_values().map(Order::subject).collect()
    }

    /// The lists of the `Prune` orders that are due, to be given in this sequence. Each is full.
    pub fn due_for_pruning(&self) -> Vec<Vec<Remnant>> {
        let (drills, mut going) = (self.of_last_drills(), HashSet::new());
        let mut orders = Vec::from_iter(self.iter().filter(|it| !drills.contains(&it.id)));
        // A setting has a higher serial number than those that it replaces.
        orders.sort_by_cached_key(|it| (it.serial, self.ended_at(it), it.terms.time, &it.id));
        let mut kinds: [Vec<Remnant>; 4] = Default::default();
        for order in orders {
            if let Some(remnant) = self.remnant(order, &going) {
                going.insert(&order.id);
                let kind = match order.terms.action {
                    Action::Freeze => 0,
                    Action::RevokeToken => 1,
                    Action::Guard { .. } => 2,
                    _ => 3,
                };
                kinds[kind].push(remnant);
            }
        }
        kinds.iter_mut().for_each(|kind| kind.truncate(kind.len().saturating_sub(RECENT)));
        let (mut lists, mut list, mut bytes) = (Vec::new(), Vec::new(), 0);
        for remnant in kinds.into_iter().flatten() {
            let own = serde_json::json!(remnant).to_string().len() + 1;
            if bytes + own > LIST_BYTES {
                lists.push(std::mem::take(&mut list));
                bytes = 0;
            }
            list.push(remnant);
            bytes += own;
        }
        lists
    }
}
