//! Freeze state: a grow-only set of orders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use super::{Action, Order, OrderId};
use crate::{policy::guardrails::Guardrails, scope::Scope};

#[derive(Clone, Debug, Default)]
pub struct OrderSet {
    orders: BTreeMap<OrderId, Order>,
    /// For each freeze, the scopes over which someone has thawed it; and so for guardrails.
    thaws: BTreeMap<OrderId, Vec<Scope>>,
    unguards: BTreeMap<OrderId, Vec<Scope>>,
    guardrails: BTreeMap<OrderId, Arc<Guardrails>>,
    /// For each setting's order, the scopes over which someone has replaced it.
    replacements: BTreeMap<OrderId, Vec<Scope>>,
    digest: OnceLock<String>,
}

/// How another holder's set differs from this one.
#[derive(Debug, Default)]
pub struct Difference {
    /// Orders that the other lacks.
    pub missing: Vec<Order>,
    /// Orders that only the other has.
    pub wanted: Vec<OrderId>,
}

impl OrderSet {
    /// Whether the order was new. A replay changes nothing.
    pub fn insert(&mut self, order: Order) -> bool {
        if self.orders.contains_key(&order.id) {
            return false;
        }
        let scope = order.terms.scope.clone();
        match &order.terms.action {
            Action::Thaw { lifts } => self.thaws.entry(lifts.clone()).or_default().push(scope),
            Action::Unguard { lifts } => {
                self.unguards.entry(lifts.clone()).or_default().push(scope)
            }
            Action::Guard { rules } => {
                self.guardrails.insert(order.id.clone(), Arc::new(Guardrails::in_force(rules)));
            }
            Action::Set { replaces, .. } => {
                for id in replaces {
                    self.replacements.entry(id.clone()).or_default().push(scope.clone());
                }
            }
            _ => {}
        }
        self.orders.insert(order.id.clone(), order);
        self.digest.take();
        true
    }

    pub fn get(&self, id: &str) -> Option<&Order> {
        self.orders.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Order> {
        self.orders.values()
    }

    /// Grows with every change, since nothing is ever removed.
    pub fn version(&self) -> usize {
        self.orders.len()
    }

    pub fn ids(&self) -> BTreeSet<OrderId> {
        self.orders.keys().cloned().collect()
    }

    pub fn digest(&self) -> &str {
        self.digest.get_or_init(|| crate::digest(Vec::from_iter(self.ids()).join(" ")))
    }

    /// Every freeze that was ever over `scope`, thawed or not.
    pub fn covering<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a Order> {
        self.iter().filter(move |order| order.is_freeze() && order.terms.scope.covers(scope))
    }

    /// A freeze stands until a thaw names it with authority over its whole scope.
    pub fn stands(&self, order: &Order) -> bool {
        let mut thaws = self.thaws.get(&order.id).into_iter().flatten();
        order.is_freeze() && !thaws.any(|scope| scope.covers(&order.terms.scope))
    }

    pub fn standing(&self) -> impl Iterator<Item = &Order> {
        self.iter().filter(|order| self.stands(order))
    }

    /// Those that nobody with authority over their whole scope has lifted.
    pub fn guardrails(&self) -> impl Iterator<Item = (&Order, &Arc<Guardrails>)> {
        let all = self.guardrails.iter().filter_map(|(id, rules)| Some((self.get(id)?, rules)));
        all.filter(|(order, _)| {
            !self
                .unguards
                .get(&order.id)
                .into_iter()
                .flatten()
                .any(|it| it.covers(&order.terms.scope))
        })
    }

    /// Each that stands, with its name and its value. Two that were set at once both do.
    pub fn settings(&self) -> impl Iterator<Item = (&Order, &str, &serde_json::Value)> {
        self.iter().filter_map(|order| {
            let Action::Set { setting, value, .. } = &order.terms.action else { return None };
            let is_replaced =
                self.replacements.get(&order.id).is_some_and(|it| it.contains(&order.terms.scope));
            (!is_replaced && !value.is_null()).then_some((order, setting.as_str(), value))
        })
    }

    /// The thaws that ended drills, each with its report.
    pub fn drills(&self) -> impl Iterator<Item = (&Order, &serde_json::Value)> {
        let thaws = self.iter().filter(|it| matches!(it.terms.action, Action::Thaw { .. }));
        thaws.filter_map(|thaw| Some((thaw, thaw.terms.drill.as_ref()?)))
    }

    /// Answers a request for a lease. `None` grants nothing: the sets differ, and the asker must
    /// list its own. A lease thus always arrives with every order that its holder lacks.
    pub fn compare(
        &self,
        digest: &str,
        inventory: Option<&BTreeSet<OrderId>>,
    ) -> Option<Difference> {
        if digest == self.digest() {
            return Some(Difference::default());
        }
        let inventory = inventory?;
        Some(Difference {
            missing: self.iter().filter(|order| !inventory.contains(&order.id)).cloned().collect(),
            wanted: inventory.iter().filter(|id| self.get(id).is_none()).cloned().collect(),
        })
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
