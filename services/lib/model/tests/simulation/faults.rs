//! What the storm does to nodes and to the links between them.

use std::time::Duration;

use rand::Rng;
use redoubt_model::freeze::OrderSet;

use crate::{
    network::Node,
    replica::Replica,
    world::{ENFORCERS, Flaw, World},
};

impl World {
    pub fn inject_faults(&mut self) {
        if self.storm_ends <= self.now {
            return;
        }
        (0..self.replicas.len()).for_each(|index| self.trouble_replica(index));
        (0..ENFORCERS).for_each(|index| self.trouble_enforcer(index));
        if self.aftershock.take_if(|at| *at <= self.now).is_some() {
            let (crashed, alone) = (self.some_replica(), self.some_replica());
            self.crash(crashed, 500, 0.8);
            let until = self.soon(7000);
            self.network.split(vec![Node::Replica(alone)], until);
        }
    }

    /// An order spreads within a second, so faults at random moments seldom find it with a bare
    /// majority or less. These keep it from the enforcers, and then strike at those who have it.
    pub fn aim_faults_at_a_freeze(&mut self, given_to: usize) {
        if !self.stormy(0.3) {
            return;
        }
        let mut apart =
            vec![Node::Operator, Node::Replica(given_to), Node::Replica(self.some_replica())];
        apart.extend((0..ENFORCERS).filter(|_| self.stormy(0.1)).map(Node::Enforcer));
        let until = self.soon(7000);
        self.network.split(apart, until);
        self.aftershock = self.stormy(0.7).then(|| self.soon(2000));
    }

    fn crash(&mut self, index: usize, most_ms: u64, chance_of_loss: f64) {
        let until = self.soon(most_ms);
        self.replicas[index].crash(until);
        // No more is promised than to outlast the loss of one journal of several at a time.
        let bearable = self.replicas.len() > 1 && self.replicas.iter().all(Replica::has_merged);
        if self.has(Flaw::FreezeKeepsNoJournal) {
            self.replicas[index].orders = OrderSet::default();
        } else if bearable && self.stormy(chance_of_loss) {
            self.replicas[index].lose_journal();
            self.observer.journals_lost += 1;
        }
    }

    fn trouble_replica(&mut self, index: usize) {
        if self.stormy(0.005) {
            self.crash(index, 4000, 0.3);
        }
        if self.stormy(0.01) {
            let (peer, until) = (self.some_replica(), self.soon(5000));
            self.network.cut(Node::Replica(index), Node::Replica(peer), until);
        }
        if self.stormy(0.01) {
            let (enforcer, until) = (self.rng.random_range(0..ENFORCERS), self.soon(5000));
            self.network.cut(Node::Replica(index), Node::Enforcer(enforcer), until);
        }
    }

    fn trouble_enforcer(&mut self, index: usize) {
        if self.stormy(0.01) {
            self.enforcers[index].cut_off_until = self.soon(5000);
        }
        if self.stormy(0.005) {
            self.enforcers[index].suspended_until = self.soon(5000);
        }
        if self.stormy(0.005) {
            self.enforcers[index].clock_offset +=
                Duration::from_secs(self.rng.random_range(1..100));
        }
        if self.stormy(0.008) {
            if self.has(Flaw::EnforcerKeepsNoJournal) {
                self.enforcers[index].journal.clear();
            }
            // The whole host may have restarted, and its boot-time clock with it.
            self.enforcers[index].restart(Duration::from_secs(self.rng.random_range(0..1000)));
            self.observer.restarted(index);
        }
    }
}
