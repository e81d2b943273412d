//! Messages, and what becomes of them on the way.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::Rng;
use redoubt_model::freeze::{Difference, Inventory, Listing, Order, OrderId};

use crate::world::World;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    Operator,
    Replica(usize),
    Enforcer(usize),
}

/// `life` is the caller's, since an answer reaches only the process that asked.
#[derive(Clone)]
pub enum Message {
    Submit(Order),
    Deliver(Order),
    Ask {
        life: u32,
        asked: Duration,
        digest: String,
        inventory: Option<Inventory>,
        offered: Vec<Order>,
    },
    Answer {
        life: u32,
        asked: Duration,
        grant: Difference,
    },
    Push {
        life: u32,
        order: Order,
    },
    Pushed {
        life: u32,
        id: OrderId,
    },
    Pull {
        listing: Listing,
        life: u32,
        digest: String,
        inventory: Option<Inventory>,
    },
    Pulled {
        life: u32,
        listing: Listing,
        difference: Difference,
    },
}

struct Packet {
    from: Node,
    to: Node,
    message: Message,
}

#[derive(Default)]
pub struct Network {
    /// By arrival, and a random number that orders those which arrive together.
    in_flight: BTreeMap<(Duration, u32), Box<Packet>>,
    links_cut_until: BTreeMap<(Node, Node), Duration>,
    /// These reach only each other.
    apart: Vec<Node>,
    apart_until: Duration,
}

impl Network {
    pub fn cut(&mut self, a: Node, b: Node, until: Duration) {
        self.links_cut_until.insert((a.min(b), a.max(b)), until);
    }

    /// Takes the place of any earlier split.
    pub fn split(&mut self, apart: Vec<Node>, until: Duration) {
        (self.apart, self.apart_until) = (apart, until);
    }

    fn connects(&self, a: Node, b: Node, now: Duration) -> bool {
        self.links_cut_until.get(&(a.min(b), a.max(b))).is_none_or(|until| *until <= now)
            && (self.apart_until <= now || self.apart.contains(&a) == self.apart.contains(&b))
    }
}

impl World {
    pub fn send(&mut self, from: Node, to: Node, message: Message) {
        let copies = if self.stormy(0.2) { 0 } else { 1 + usize::from(self.stormy(0.1)) };
        for message in std::iter::repeat_n(message, copies) {
            let most_ms = if self.stormy(0.15) { 5000 } else { 150 };
            let arrival = self.soon(most_ms);
            self.arrive_at(arrival, from, to, message);
        }
    }

    fn arrive_at(&mut self, time: Duration, from: Node, to: Node, message: Message) {
        self.network
            .in_flight
            .insert((time, self.rng.random()), Box::new(Packet { from, to, message }));
    }

    pub fn deliver_what_is_due(&mut self) {
        let now = self.now;
        while let Some(entry) = self.network.in_flight.first_entry().filter(|it| it.key().0 <= now)
        {
            let Packet { from, to, message } = *entry.remove();
            match to {
                Node::Enforcer(index) if now < self.enforcers[index].suspended_until => {
                    self.arrive_at(self.enforcers[index].suspended_until, from, to, message);
                }
                _ if !self.network.connects(from, to, now) => {}
                Node::Enforcer(index) if self.enforcers[index].cut_off_until <= now => {
                    self.enforcer_receives(index, from, message);
                }
                Node::Replica(index) if self.replicas[index].down_until <= now => {
                    self.replica_receives(index, from, message);
                }
                _ => {}
            }
        }
    }
}
