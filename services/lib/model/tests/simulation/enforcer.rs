//! An enforcer, after `lease.rs` in the enforcer library.

use std::time::Duration;

use redoubt_model::{
    freeze::{Difference, Enforcement, Listing, Order, OrderId, OrderSet, Verdict},
    token::RunToken,
};

use crate::{
    network::{Message, Node},
    world::{Flaw, LEASE, World},
};

/// The enforcer that issues tokens.
const RELEASE: usize = 0;

/// With one replica, whatever the others do.
#[derive(Clone, Default)]
struct Renewal {
    listing: Listing,
    wanted: Vec<OrderId>,
}

pub struct Enforcer {
    pub state: Enforcement,
    pub journal: Vec<Order>,
    /// The boot-time clock's reading, less the true time.
    pub clock_offset: Duration,
    pub suspended_until: Duration,
    pub cut_off_until: Duration,
    life: u32,
    renewals: Vec<Renewal>,
    /// How many replicas its state machine tells apart. With too few, one passes for a majority.
    counted: usize,
}

impl Enforcer {
    pub fn new(replicas: usize, counted: usize, clock_offset: Duration) -> Self {
        Self {
            state: Enforcement::start(OrderSet::default(), counted),
            journal: Vec::new(),
            clock_offset,
            suspended_until: Duration::ZERO,
            cut_off_until: Duration::ZERO,
            life: 0,
            renewals: vec![Renewal::default(); replicas],
            counted,
        }
    }

    pub fn clock(&self, true_time: Duration) -> Duration {
        true_time + self.clock_offset
    }

    pub fn restart(&mut self, clock_offset: Duration) {
        self.state = Enforcement::start(self.journal.iter().cloned().collect(), self.counted);
        self.clock_offset = clock_offset;
        self.life += 1;
        self.renewals.fill(Renewal::default());
    }
}

impl World {
    pub fn ask(&mut self, index: usize, replica: usize) {
        let enforcer = &self.enforcers[index];
        if self.now < enforcer.suspended_until.max(enforcer.cut_off_until) {
            return;
        }
        let (orders, renewal) = (&enforcer.state.orders, &enforcer.renewals[replica]);
        let ask = Message::Ask {
            life: enforcer.life,
            asked: self.now,
            digest: orders.digest().to_owned(),
            inventory: orders.inventory(&renewal.listing),
            offered: renewal.wanted.iter().filter_map(|id| orders.get(id)).cloned().collect(),
        };
        self.send(Node::Enforcer(index), Node::Replica(replica), ask);
    }

    pub fn enforcer_receives(&mut self, index: usize, from: Node, message: Message) {
        let from_the_answer = self.has(Flaw::LeaseCountedFromTheAnswer);
        let enforcer = &mut self.enforcers[index];
        match (from, message) {
            (_, Message::Deliver(order)) => {
                enforcer.state.orders.insert(order.clone());
                enforcer.journal.push(order.clone());
                self.observer.confirmed(index, &order.id);
            }
            (Node::Replica(replica), Message::Answer { life, asked, grant })
                if life == enforcer.life =>
            {
                let (Difference { missing, wanted, unlisted, is_whole, .. }, renewal) =
                    (grant, &mut enforcer.renewals[replica]);
                if !is_whole {
                    renewal.listing.widen(unlisted);
                    return self.ask(index, replica);
                }
                if wanted.is_empty() {
                    renewal.listing = Listing::default();
                }
                renewal.wanted = wanted;
                // A clock that jumped since the asking makes this reading later than the real one
                // was, which is the worse case.
                let since = enforcer.clock(if from_the_answer { self.now } else { asked });
                enforcer.state.renew(replica % enforcer.counted, since, LEASE, missing.clone());
                enforcer.journal.extend(missing);
                self.observer.answered(index, replica, asked);
            }
            _ => {}
        }
    }

    pub fn launch(&mut self) -> Result<(), String> {
        let id = format!("r{}", self.observer.tokens.len());
        let scope = self.some_scope().child(&id).unwrap();
        let release = &self.enforcers[RELEASE];
        let Ok(freezes) = release.state.issue(&scope, release.clock(self.now)) else {
            return Ok(());
        };
        let token = RunToken {
            jti: id.clone(),
            run: id,
            scope,
            profile: String::new(),
            launched_by: String::new(),
            signed_by: String::new(),
            freezes: freezes.latest,
            thawed_through: freezes.thawed_through,
            revocations: Default::default(),
            expires: None,
            unsandboxed: None,
            monitored: false,
            release: None,
            traceparent: None,
        };
        self.observer.issued(RELEASE, token, self.now)
    }

    pub fn attempt_effects(&mut self, index: usize) -> Result<(), String> {
        let enforcer = &self.enforcers[index];
        if self.now < enforcer.suspended_until {
            return Ok(());
        }
        let (state, clock) = (&enforcer.state, enforcer.clock(self.now));
        let restores = self.has(Flaw::ThawRestoresTokens);
        for position in 0..self.observer.tokens.len() {
            let token = &self.observer.tokens[position].0;
            let verdict = match state.verdict(token, clock) {
                Verdict::Frozen(_) if restores && state.issue(&token.scope, clock).is_ok() => {
                    Verdict::Go
                }
                verdict => verdict,
            };
            self.observer.judged(index, position, &verdict, self.now)?;
        }
        Ok(())
    }
}
