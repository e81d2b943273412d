//! The person who freezes and thaws, and the ledger, which prunes.

use rand::{Rng, seq::IndexedRandom};
use redoubt_model::{
    freeze::{Action, Order, Remnant, Terms},
    scope::Scope,
};

use crate::{
    network::{Message, Node},
    world::{ENFORCERS, World},
};

const SCOPES: [&str; 5] = ["/", "a", "a/x", "a/xy", "b"];

impl World {
    pub fn sign(&mut self, action: Action, scope: Scope) -> Order {
        // The signer's wall clock is anywhere within decades of the truth.
        let time = jiff::Timestamp::from_second(self.rng.random_range(0..4_000_000_000)).unwrap();
        let (reason, nonce) = Default::default();
        let terms = Terms { action, scope, reason, time, nonce, drill: None };
        let id = format!("order-{:024x}", self.rng.random::<u64>());
        let (jwt, receipt, revoked_people) = Default::default();
        let serial = self.now.as_millis() as u64;
        let order =
            Order { id, by: "operator".into(), terms, jwt, receipt, serial, revoked_people };
        self.observer.signed(&order);
        order
    }

    pub fn some_scope(&mut self) -> Scope {
        SCOPES.choose(&mut self.rng).unwrap().parse().unwrap()
    }

    pub fn operate(&mut self) {
        if self.stormy(0.015) {
            self.freeze();
        }
        if self.stormy(0.04) {
            self.thaw();
        }
        if self.stormy(0.02) {
            self.prune();
        }
    }

    fn freeze(&mut self) {
        let (scope, replica) = (self.some_scope(), self.some_replica());
        let order = self.sign(Action::Freeze, scope);
        self.send(Node::Operator, Node::Replica(replica), Message::Submit(order.clone()));
        for to in 0..ENFORCERS {
            self.send(Node::Operator, Node::Enforcer(to), Message::Deliver(order.clone()));
        }
        self.aim_faults_at_a_freeze(replica);
    }

    fn thaw(&mut self) {
        let replica = self.some_replica();
        let standing: Vec<Order> = self.replicas[replica].orders.standing().cloned().collect();
        let Some(freeze) = standing.choose(&mut self.rng) else { return };
        // Some thaws come from a key with too narrow a scope.
        let scope = if self.stormy(0.3) { self.some_scope() } else { freeze.terms.scope.clone() };
        let thaw = self.sign(Action::Thaw { lifts: freeze.id.clone() }, scope);
        self.send(Node::Operator, Node::Replica(replica), Message::Submit(thaw));
    }

    /// Far sooner than the ledger does, so that some have yet to hear of the freeze or of its thaw.
    fn prune(&mut self) {
        let replica = self.some_replica();
        let orders = &self.replicas[replica].orders;
        let remnant = |thaw: &Order| {
            let Action::Thaw { lifts } = &thaw.terms.action else { return None };
            let scope = orders.get(lifts)?.terms.scope.clone();
            let remnant = Remnant::Thawed(lifts.clone(), scope, thaw.serial);
            orders.agrees_with(std::slice::from_ref(&remnant)).then_some(remnant)
        };
        let orders = Vec::from_iter(orders.iter().filter_map(remnant));
        if !orders.is_empty() {
            let prune = self.sign(Action::Prune { orders }, Scope::ALL);
            self.send(Node::Operator, Node::Replica(replica), Message::Submit(prune));
        }
    }
}
