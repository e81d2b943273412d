//! A replica of `freeze`, after `peers.rs`, `stop.rs` and `service.rs` in that service.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use redoubt_model::freeze::{Listing, Order, OrderId, OrderSet, majority};

use crate::{
    network::{Message, Node},
    world::{ENFORCERS, Flaw, World},
};

pub struct Replica {
    /// Its journal.
    pub orders: OrderSet,
    pub down_until: Duration,
    life: u32,
    /// While it may lack an order that it once said it had: the peers pulled from in this life.
    merging: Option<BTreeSet<usize>>,
    /// For each order that it was given in this life, the replicas that have said they have it.
    holders: BTreeMap<OrderId, BTreeSet<usize>>,
}

impl Replica {
    /// A first start cannot be told from a start after losing the journal.
    pub fn new(replicas: usize) -> Self {
        Self {
            orders: OrderSet::default(),
            down_until: Duration::ZERO,
            life: 0,
            merging: (replicas > 1).then(BTreeSet::new),
            holders: BTreeMap::new(),
        }
    }

    pub fn has_merged(&self) -> bool {
        self.merging.is_none()
    }

    pub fn crash(&mut self, until: Duration) {
        self.down_until = until;
        self.life += 1;
        self.holders.clear();
        self.merging.iter_mut().for_each(BTreeSet::clear);
    }

    pub fn lose_journal(&mut self) {
        self.orders = OrderSet::default();
        self.merging = Some(BTreeSet::new());
    }
}

impl World {
    fn peers_of(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.replicas.len()).filter(move |peer| *peer != index)
    }

    fn journal(&mut self, index: usize, order: Order) {
        let id = order.id.clone();
        if self.replicas[index].orders.insert(order) {
            let copies = self.replicas.iter().filter(|it| it.orders.has(&id)).count();
            self.observer.journalled(&id, copies, self.now);
        }
    }

    /// For an order from the operator or an enforcer. One from a peer is only journalled.
    fn take_on(&mut self, index: usize, order: Order) {
        let (own, life) = (Node::Replica(index), self.replicas[index].life);
        self.journal(index, order.clone());
        self.count_holder(index, order.id.clone(), index);
        for peer in self.peers_of(index) {
            self.send(own, Node::Replica(peer), Message::Push { life, order: order.clone() });
        }
        for to in 0..ENFORCERS {
            self.send(own, Node::Enforcer(to), Message::Deliver(order.clone()));
        }
    }

    fn count_holder(&mut self, index: usize, id: OrderId, holder: usize) {
        let flawed = self.has(Flaw::StoredOnceOneReplicaHasIt);
        let needed = if flawed { 1 } else { majority(self.replicas.len()) };
        let holders = self.replicas[index].holders.entry(id.clone()).or_default();
        holders.insert(holder);
        if holders.len() >= needed {
            self.observer.stored(&id, self.now);
        }
    }

    pub fn pull_from_peers(&mut self, index: usize) {
        if self.replicas[index].down_until <= self.now {
            self.peers_of(index).for_each(|peer| self.pull(index, peer, Listing::default()));
        }
    }

    fn pull(&mut self, index: usize, peer: usize, listing: Listing) {
        let Replica { orders, life, .. } = &self.replicas[index];
        let (digest, inventory) = (orders.digest().to_owned(), orders.inventory(&listing));
        let pull = Message::Pull { life: *life, listing, digest, inventory };
        self.send(Node::Replica(index), Node::Replica(peer), pull);
    }

    fn take_in(&mut self, index: usize, peer: usize, missing: Vec<Order>) {
        missing.into_iter().for_each(|order| self.journal(index, order));
        let needed = majority(self.replicas.len());
        self.replicas[index].merging.take_if(|pulled| {
            pulled.insert(peer);
            pulled.len() >= needed
        });
    }

    pub fn replica_receives(&mut self, index: usize, from: Node, message: Message) {
        let (own, replica) = (Node::Replica(index), &self.replicas[index]);
        match (from, message) {
            // A stop never waits for the merge.
            (_, Message::Submit(order)) if order.is_freeze() || replica.has_merged() => {
                self.take_on(index, order);
            }
            (_, Message::Ask { life, asked, digest, inventory, offered })
                if replica.has_merged() || self.has(Flaw::GrantsBeforeMerging) =>
            {
                for order in offered {
                    if !self.replicas[index].orders.has(&order.id) {
                        self.take_on(index, order);
                    }
                }
                let mut grant = self.replicas[index].orders.compare(&digest, inventory.as_ref());
                grant.is_whole |= self.has(Flaw::LeaseWithoutItsOrders);
                self.send(own, from, Message::Answer { life, asked, grant });
            }
            (_, Message::Push { life, order }) => {
                let id = order.id.clone();
                self.journal(index, order);
                self.send(own, from, Message::Pushed { life, id });
            }
            (Node::Replica(peer), Message::Pushed { life, id }) if life == replica.life => {
                self.count_holder(index, id, peer);
            }
            (_, Message::Pull { life, listing, digest, inventory }) => {
                let difference = replica.orders.compare(&digest, inventory.as_ref());
                self.send(own, from, Message::Pulled { life, listing, difference });
            }
            (Node::Replica(peer), Message::Pulled { life, mut listing, difference })
                if life == replica.life =>
            {
                if difference.is_whole {
                    return self.take_in(index, peer, difference.missing);
                }
                listing.widen(difference.unlisted);
                self.pull(index, peer, listing);
            }
            _ => {}
        }
    }
}
