//! Freeze state: a set of orders, with what follows from them worked out as each arrives.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::{
    Action, Difference, FreezesSoFar, Inventory, Listing, Order, OrderId, freezes::Freezes,
    parts::Parts, pruning::Pruned,
};
use crate::{
    policy::guardrails::Guardrails,
    scope::Scope,
    token::{Released, RunToken},
};

#[derive(Clone, Debug, Default)]
pub struct OrderSet {
    pub(super) orders: Parts,
    pub(super) freezes: Freezes,
    /// By an order, which may have yet to arrive, those that would lift or replace it.
    pub(super) enders: HashMap<OrderId, Vec<OrderId>>,
    /// These two hold only what stands.
    pub(super) guardrails: BTreeMap<OrderId, Arc<Guardrails>>,
    pub(super) settings: BTreeSet<OrderId>,
    pub(super) revoked_tokens: HashMap<Scope, Vec<OrderId>>,
    pub(super) pruned: Pruned,
    about: HashMap<Topic, BTreeSet<OrderId>>,
    last_serial: u64,
    version: usize,
}

/// What orders are looked up by.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Topic {
    Drill,
    Setting(String),
    RotatedKey(String),
    RevokedKey(String),
    RevokedPerson(String),
    RevokedRelease(String),
}

fn topics(order: &Order) -> Vec<Topic> {
    match &order.terms.action {
        Action::Thaw { .. } => Vec::from_iter(order.terms.drill.as_ref().map(|_| Topic::Drill)),
        Action::Set { setting, .. } => vec![Topic::Setting(setting.clone())],
        Action::Enrol { replaces, .. } => replaces.iter().cloned().map(Topic::RotatedKey).collect(),
        Action::Revoke { keys } => {
            let people = order.revoked_people.iter().cloned().map(Topic::RevokedPerson);
            keys.iter().cloned().map(Topic::RevokedKey).chain(people).collect()
        }
        Action::RevokeRelease { digest } => vec![Topic::RevokedRelease(digest.clone())],
        Action::Freeze
        | Action::RevokeToken
        | Action::Prune { .. }
        | Action::RevokeCertificates { .. }
        | Action::Retire { .. }
        | Action::Guard { .. }
        | Action::Unguard { .. } => Vec::new(),
    }
}

/// The orders that this one lifts or replaces, if it has the authority.
fn ended_by(order: &Order) -> &[OrderId] {
    match &order.terms.action {
        Action::Thaw { lifts } | Action::Unguard { lifts } => std::slice::from_ref(lifts),
        Action::Set { replaces, .. } => replaces,
        _ => &[],
    }
}

impl OrderSet {
    /// Whether the order was new. A replay changes nothing.
    pub fn insert(&mut self, order: Order) -> bool {
        if self.orders.has(&order.id) || self.pruned.has(order.subject()) {
            return false;
        }
        let (id, mut ended) = (order.id.clone(), ended_by(&order).to_vec());
        ended.retain(|it| !self.pruned.has(it));
        match &order.terms.action {
            Action::Freeze => self.freezes.add(&id, &order.terms.scope),
            Action::Guard { rules } => {
                self.guardrails.insert(id.clone(), Arc::new(Guardrails::in_force(rules)));
            }
            Action::Set { value, .. } if !value.is_null() => _ = self.settings.insert(id.clone()),
            Action::RevokeToken => {
                self.revoked_tokens.entry(order.terms.scope.clone()).or_default().push(id.clone())
            }
            Action::Prune { orders } => self.prune(&id, orders),
            _ => {}
        }
        for topic in topics(&order) {
            self.about.entry(topic).or_default().insert(id.clone());
        }
        self.last_serial = self.last_serial.max(order.serial);
        self.version += 1;
        self.orders.insert(order);
        for earlier in ended {
            self.end(&earlier, &id);
            self.enders.entry(earlier).or_default().push(id.clone());
        }
        self.enders.get(&id).cloned().into_iter().flatten().for_each(|later| self.end(&id, &later));
        true
    }

    /// What followed from it stays.
    pub(super) fn remove(&mut self, id: &str) {
        for topic in self.orders.remove(id).iter().flat_map(|it| topics(it)) {
            if self.about.get_mut(&topic).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
                self.about.remove(&topic);
            }
        }
    }

    fn end(&mut self, id: &OrderId, by: &OrderId) {
        let pair = self.orders.get(id).zip(self.orders.get(by));
        let Some((order, later)) = pair.filter(|(order, later)| later.may_end(order)) else {
            return;
        };
        match later.terms.action {
            Action::Thaw { .. } => self.freezes.thaw(id, &order.terms.scope, later.serial),
            Action::Unguard { .. } => _ = self.guardrails.remove(id),
            _ => _ = self.settings.remove(id),
        }
    }

    /// Also one that is archived or pruned.
    pub fn has(&self, id: &str) -> bool {
        self.orders.has(id) || self.pruned.has(id)
    }

    /// Whether only the journal has it whole.
    pub fn is_archived(&self, id: &str) -> bool {
        self.orders.has(id) && self.get(id).is_none()
    }

    /// For an id that a verdict names.
    pub fn is_freeze(&self, id: &str) -> bool {
        self.get(id).map_or_else(|| self.pruned.was_freeze(id), Order::is_freeze)
    }

    /// Not one that is archived or pruned.
    pub fn get(&self, id: &str) -> Option<&Order> {
        self.orders.get(id)
    }

    /// All that are held whole, so not for a path that anything waits on.
    pub fn iter(&self) -> impl Iterator<Item = &Order> {
        self.orders.iter()
    }

    fn about(&self, topic: Topic) -> impl Iterator<Item = &Order> {
        self.about.get(&topic).into_iter().flatten().filter_map(|id| self.get(id))
    }

    /// Grows with every change.
    pub fn version(&self) -> usize {
        self.version
    }

    pub fn ids(&self) -> BTreeSet<OrderId> {
        self.orders.ids().collect()
    }

    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    pub fn stands(&self, freeze: &Order) -> bool {
        self.freezes.standing().contains(&freeze.id)
    }

    pub fn standing(&self) -> impl Iterator<Item = &Order> {
        self.freezes.standing().iter().filter_map(|id| self.get(id))
    }

    pub fn standing_over<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a Order> {
        self.freezes.standing_over(scope).filter_map(|id| self.get(id))
    }

    pub fn is_frozen(&self, scope: &Scope) -> bool {
        self.standing_over(scope).next().is_some()
    }

    pub fn freezes_so_far(&self, scope: &Scope) -> FreezesSoFar {
        self.freezes.so_far(scope)
    }

    /// Of those over the scope, thawed or not, and those of its own runs.
    pub fn count_freezes(&self, scope: &Scope) -> usize {
        self.freezes.count(scope)
    }

    /// Each that has revoked a key of this person.
    pub fn revocations_of(&self, name: &str) -> impl Iterator<Item = &Order> {
        self.about(Topic::RevokedPerson(name.into()))
    }

    pub fn revocations_of_release<'a>(
        &'a self,
        digest: &str,
        scope: &'a Scope,
    ) -> impl Iterator<Item = &'a Order> {
        self.about(Topic::RevokedRelease(digest.into())).filter(|it| it.terms.scope.covers(scope))
    }

    /// Those of a release, and of the key that signed it.
    pub fn revoking_release<'a>(
        &'a self,
        Released { digest, key, .. }: &'a Released,
        scope: &'a Scope,
    ) -> impl Iterator<Item = &'a Order> {
        self.revocations_of_release(digest, scope).chain(self.about(Topic::RevokedKey(key.clone())))
    }

    pub fn was_rotated(&self, key: &str) -> bool {
        self.about(Topic::RotatedKey(key.into())).next().is_some()
    }

    /// Each order that has revoked a token. Those that no thaw can make good come first.
    pub fn revoking<'a>(&'a self, token: &'a RunToken) -> impl Iterator<Item = &'a OrderId> {
        let scope = &token.scope;
        let own = token.unsandboxed.iter().filter_map(|_| self.revoked_tokens.get(scope)).flatten();
        let of_release = token.release.iter().flat_map(|it| self.revoking_release(it, scope));
        let of_people = token.people().flat_map(|name| self.revocations_of(name));
        let freezes = self.freezes.since(scope, token.thawed_through);
        let of_people = of_people.filter(|it| !token.revocations.contains(&it.id));
        (own.chain(of_release.chain(of_people).map(|order| &order.id)))
            .chain(freezes.filter(|id| !token.freezes.contains(*id)))
    }

    pub fn guardrails(&self) -> impl Iterator<Item = (&Order, &Arc<Guardrails>)> {
        self.guardrails.iter().filter_map(|(id, rules)| Some((self.get(id)?, rules)))
    }

    /// Each that stands, with its name and its value. Two that were set at once both do.
    pub fn settings(&self) -> impl Iterator<Item = (&Order, &str, &serde_json::Value)> {
        self.settings.iter().filter_map(|id| {
            let order = self.get(id)?;
            let Action::Set { setting, value, .. } = &order.terms.action else { return None };
            Some((order, setting.as_str(), value))
        })
    }

    /// Each order about a setting, replaced or not. That is all of them only for those in `pruning::KEPT`.
    pub fn history_of(&self, setting: &str) -> impl Iterator<Item = &Order> {
        self.about(Topic::Setting(setting.into()))
    }

    /// The thaws that ended drills, each with its report.
    pub fn drills(&self) -> impl Iterator<Item = (&Order, &serde_json::Value)> {
        self.about(Topic::Drill).filter_map(|thaw| Some((thaw, thaw.terms.drill.as_ref()?)))
    }

    pub fn digest(&self) -> &str {
        self.orders.digest()
    }

    /// What to send with the digest, once that is known to differ.
    pub fn inventory(&self, listing: &Listing) -> Option<Inventory> {
        listing.0.as_ref().map(|listed| self.orders.inventory(listed))
    }

    /// Answers a request for a lease, or a peer's.
    pub fn compare(&self, digest: &str, inventory: Option<&Inventory>) -> Difference {
        self.orders.compare(digest, inventory, |id| self.has(id))
    }
}

impl FromIterator<Order> for OrderSet {
    fn from_iter<I: IntoIterator<Item = Order>>(orders: I) -> Self {
        let mut set = Self::default();
        for order in orders {
            set.insert(order);
        }
        set
    }
}
