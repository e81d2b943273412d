//! A seeded simulation of `freeze`, three enforcers and an operator, on the real state machines.
//!
//! Messages are lost, delayed, duplicated and reordered. Nodes restart with only their journals,
//! are cut off, and are suspended while their boot-time clocks run on; wall clocks jump at random.
//! An observer with the true time checks P3 to P5 at every tick. Each safeguard can be left out,
//! which shows that the observer notices.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use redoubt_model::{
    freeze::{
        Action, Difference, Enforcement, Order, OrderId, OrderSet, Terms, Verdict,
        counts_as_stopped_after,
    },
    identity::Service,
    scope::Scope,
    token::RunToken,
};

const TICK: Duration = Duration::from_millis(100);
const LEASE: Duration = Duration::from_secs(2);
const STORM: Duration = Duration::from_secs(40);
const CALM: Duration = Duration::from_secs(12);
const ENFORCERS: usize = 3;
/// The enforcer that issues tokens.
const RELEASE: usize = 0;
const SCOPES: [&str; 5] = ["/", "a", "a/x", "a/xy", "b"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    LeaseCountedFromTheAnswer,
    LeaseWithoutItsOrders,
    EnforcerKeepsNoJournal,
    FreezeKeepsNoJournal,
    ThawRestoresTokens,
}

#[derive(Clone)]
enum Message {
    Submit(Order),
    Deliver {
        to: usize,
        order: Order,
    },
    Ask {
        from: usize,
        life: u32,
        asked: Duration,
        digest: String,
        inventory: Option<BTreeSet<OrderId>>,
        offered: Vec<Order>,
    },
    Answer {
        to: usize,
        life: u32,
        asked: Duration,
        grant: Option<(Vec<Order>, Vec<OrderId>)>,
    },
}

struct Enforcer {
    state: Enforcement,
    journal: Vec<Order>,
    /// An answer reaches only the process that asked.
    life: u32,
    /// The boot-time clock's reading, less the true time.
    clock_offset: Duration,
    lists_its_orders: bool,
    wanted: Vec<OrderId>,
    suspended_until: Duration,
    cut_off_until: Duration,
    /// For the observer: the freezes it confirmed, the true time of its last answered request,
    /// and the tokens it has seen revoked.
    confirmed: Vec<Order>,
    last_answered: Option<Duration>,
    revoked: BTreeSet<String>,
}

struct World {
    rng: ChaCha8Rng,
    flaw: Option<Flaw>,
    now: Duration,
    network: BTreeMap<(Duration, u64), Message>,
    enforcers: Vec<Enforcer>,
    stored: OrderSet,
    freeze_down_until: Duration,
    /// For the observer: when each order was first stored, and every order and token made.
    stored_at: BTreeMap<OrderId, Duration>,
    signed: Vec<Order>,
    tokens: Vec<(RunToken, Duration)>,
    effects: u64,
}

impl World {
    fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let enforcer = |_| Enforcer {
            state: Enforcement::start(OrderSet::default()),
            journal: Vec::new(),
            life: 0,
            clock_offset: Duration::from_secs(rng.random_range(0..1_000_000)),
            lists_its_orders: false,
            wanted: Vec::new(),
            suspended_until: Duration::ZERO,
            cut_off_until: Duration::ZERO,
            confirmed: Vec::new(),
            last_answered: None,
            revoked: BTreeSet::new(),
        };
        let enforcers = (0..ENFORCERS).map(enforcer).collect();
        Self {
            rng,
            flaw,
            now: Duration::ZERO,
            network: BTreeMap::new(),
            enforcers,
            stored: OrderSet::default(),
            freeze_down_until: Duration::ZERO,
            stored_at: BTreeMap::new(),
            signed: Vec::new(),
            tokens: Vec::new(),
            effects: 0,
        }
    }

    fn stormy(&mut self, chance: f64) -> bool {
        self.now < STORM && self.rng.random_bool(chance)
    }

    fn soon(&mut self, most_ms: u64) -> Duration {
        self.now + Duration::from_millis(self.rng.random_range(0..=most_ms))
    }

    fn send(&mut self, message: Message) {
        let copies = if self.stormy(0.2) { 0 } else { 1 + u8::from(self.stormy(0.1)) };
        for _ in 0..copies {
            let most_ms = if self.stormy(0.15) { 5000 } else { 150 };
            let arrival = (self.soon(most_ms), self.rng.random());
            self.network.insert(arrival, message.clone());
        }
    }

    fn sign(&mut self, action: Action, scope: Scope) -> Order {
        // The signer's wall clock is anywhere within decades of the truth.
        let time = jiff::Timestamp::from_second(self.rng.random_range(0..4_000_000_000)).unwrap();
        let terms = Terms { action, scope, reason: String::new(), time, nonce: String::new() };
        let id = format!("{:x}", self.rng.random::<u64>());
        let order = Order { id, by: "operator".into(), terms, jwt: String::new(), receipt: None };
        self.signed.push(order.clone());
        order
    }

    fn some_scope(&mut self) -> Scope {
        SCOPES.choose(&mut self.rng).unwrap().parse().unwrap()
    }

    fn operate(&mut self) {
        if self.stormy(0.015) {
            let scope = self.some_scope();
            let order = self.sign(Action::Freeze, scope);
            self.send(Message::Submit(order.clone()));
            for to in 0..ENFORCERS {
                self.send(Message::Deliver { to, order: order.clone() });
            }
        }
        let standing: Vec<Order> = self.stored.standing().cloned().collect();
        if let Some(freeze) = standing.choose(&mut self.rng).filter(|_| self.stormy(0.04)) {
            // Some thaws come from a key with too narrow a scope.
            let scope =
                if self.stormy(0.3) { self.some_scope() } else { freeze.terms.scope.clone() };
            let thaw = self.sign(Action::Thaw { lifts: freeze.id.clone() }, scope);
            self.send(Message::Submit(thaw));
        }
    }

    fn inject_faults(&mut self) {
        if self.stormy(0.005) {
            self.freeze_down_until = self.soon(4000);
            if self.flaw == Some(Flaw::FreezeKeepsNoJournal) {
                self.stored = OrderSet::default();
            }
        }
        for index in 0..ENFORCERS {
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
                let enforcer = &mut self.enforcers[index];
                if self.flaw == Some(Flaw::EnforcerKeepsNoJournal) {
                    enforcer.journal.clear();
                }
                enforcer.state = Enforcement::start(enforcer.journal.iter().cloned().collect());
                // The whole host may have restarted, and its boot-time clock with it.
                enforcer.clock_offset = Duration::from_secs(self.rng.random_range(0..1000));
                enforcer.life += 1;
                enforcer.last_answered = None;
            }
        }
    }

    fn ask(&mut self, from: usize) {
        let enforcer = &self.enforcers[from];
        if self.now < enforcer.suspended_until.max(enforcer.cut_off_until) {
            return;
        }
        let orders = &enforcer.state.orders;
        self.send(Message::Ask {
            from,
            life: enforcer.life,
            asked: self.now,
            digest: orders.digest().to_owned(),
            inventory: enforcer.lists_its_orders.then(|| orders.ids()),
            offered: enforcer.wanted.iter().filter_map(|id| orders.get(id)).cloned().collect(),
        });
    }

    fn store(&mut self, order: Order) {
        if self.stored.insert(order.clone()) {
            self.stored_at.entry(order.id.clone()).or_insert(self.now);
            for to in 0..ENFORCERS {
                self.send(Message::Deliver { to, order: order.clone() });
            }
        }
    }

    fn receive(&mut self, message: Message) {
        if let Message::Deliver { to, .. } | Message::Answer { to, .. } = message {
            if self.now < self.enforcers[to].suspended_until {
                let later = (self.enforcers[to].suspended_until, self.rng.random());
                self.network.insert(later, message);
                return;
            }
            if self.now < self.enforcers[to].cut_off_until {
                return;
            }
        } else if self.now < self.freeze_down_until {
            return;
        }
        match message {
            Message::Submit(order) => self.store(order),
            Message::Ask { from, life, asked, digest, inventory, offered } => {
                offered.into_iter().for_each(|order| self.store(order));
                let difference = self.stored.compare(&digest, inventory.as_ref());
                let mut grant = difference.map(|Difference { missing, wanted }| (missing, wanted));
                if self.flaw == Some(Flaw::LeaseWithoutItsOrders) {
                    grant = grant.or(Some(Default::default()));
                }
                self.send(Message::Answer { to: from, life, asked, grant });
            }
            Message::Deliver { to, order } => {
                let enforcer = &mut self.enforcers[to];
                enforcer.state.orders.insert(order.clone());
                enforcer.journal.push(order.clone());
                enforcer.confirmed.extend(Some(order).filter(Order::is_freeze));
            }
            Message::Answer { to, life, .. } if life != self.enforcers[to].life => {}
            Message::Answer { to, grant: None, .. } => {
                self.enforcers[to].lists_its_orders = true;
                self.ask(to);
            }
            Message::Answer { to, asked, grant: Some((missing, wanted)), .. } => {
                let from = if self.flaw == Some(Flaw::LeaseCountedFromTheAnswer) {
                    self.now
                } else {
                    asked
                };
                let enforcer = &mut self.enforcers[to];
                // A clock that jumped since the asking makes this reading later than the real one
                // was, which is the worse case.
                enforcer.state.renew(from + enforcer.clock_offset, LEASE, missing.clone());
                enforcer.journal.extend(missing);
                enforcer.lists_its_orders = !wanted.is_empty();
                enforcer.wanted = wanted;
                enforcer.last_answered = enforcer.last_answered.max(Some(asked));
            }
        }
    }

    fn launch(&mut self) -> Result<(), String> {
        let id = format!("r{}", self.tokens.len());
        let scope = self.some_scope().child(&id).unwrap();
        let release = &self.enforcers[RELEASE];
        let Ok(freezes) = release.state.issue(&scope, self.now + release.clock_offset) else {
            return Ok(());
        };
        if self
            .binding(release)
            .any(|freeze| freeze.terms.scope.covers(&scope) && !self.thawed(freeze))
        {
            return Err(format!("P5: a token for {scope} was issued under a standing freeze"));
        }
        let (profile, launched_by, signed_by) = Default::default();
        let token =
            RunToken { jti: id.clone(), run: id, scope, profile, launched_by, signed_by, freezes };
        self.tokens.push((token, self.now));
        Ok(())
    }

    /// The freezes under which the operator has been told that this enforcer has stopped.
    fn binding<'a>(&'a self, enforcer: &'a Enforcer) -> impl Iterator<Item = &'a Order> {
        let silence = counts_as_stopped_after(Service::Egress, LEASE).unwrap();
        let lapsed = move |order: &&Order| {
            self.stored_at.get(&order.id).is_some_and(|at| *at + silence <= self.now)
        };
        self.signed
            .iter()
            .filter(|order| order.is_freeze())
            .filter(lapsed)
            .chain(&enforcer.confirmed)
    }

    /// When a thaw with enough authority was first stored, judged without the code under test.
    fn thawed_at(&self, freeze: &Order) -> Option<Duration> {
        let lifts = Action::Thaw { lifts: freeze.id.clone() };
        let valid = |thaw: &&Order| {
            thaw.terms.action == lifts && thaw.terms.scope.covers(&freeze.terms.scope)
        };
        self.signed
            .iter()
            .filter(valid)
            .filter_map(|thaw| self.stored_at.get(&thaw.id).copied())
            .min()
    }

    fn thawed(&self, freeze: &Order) -> bool {
        self.thawed_at(freeze).is_some()
    }

    fn attempt_effects(&mut self, index: usize) -> Result<(), String> {
        for position in 0..self.tokens.len() {
            let (enforcer, (token, issued)) = (&self.enforcers[index], &self.tokens[position]);
            let mut verdict = enforcer.state.verdict(token, self.now + enforcer.clock_offset);
            if let (Some(Flaw::ThawRestoresTokens), Verdict::Frozen(_)) = (self.flaw, &verdict)
                && enforcer.state.issue(&token.scope, self.now + enforcer.clock_offset).is_ok()
            {
                verdict = Verdict::Go;
            }
            match verdict {
                Verdict::Hold => {}
                Verdict::Frozen(_) => drop(self.enforcers[index].revoked.insert(token.jti.clone())),
                Verdict::Go => {
                    if enforcer.revoked.contains(&token.jti) {
                        return Err(format!("P5: revoked token {} works again", token.jti));
                    }
                    if enforcer.last_answered.is_none_or(|asked| asked + LEASE <= self.now) {
                        return Err(format!("P4: enforcer {index} acts without a lease"));
                    }
                    let issued_after_thaw =
                        |freeze: &Order| self.thawed_at(freeze).is_some_and(|at| at <= *issued);
                    if self
                        .binding(enforcer)
                        .any(|f| f.terms.scope.covers(&token.scope) && !issued_after_thaw(f))
                    {
                        return Err(format!(
                            "P3: enforcer {index} acts for {} after it stopped",
                            token.scope
                        ));
                    }
                    self.effects += 1;
                }
            }
        }
        Ok(())
    }

    fn run(&mut self) -> Result<(), String> {
        for tick in 0..(STORM + CALM).as_millis() / TICK.as_millis() {
            self.now += TICK;
            self.inject_faults();
            self.operate();
            while let Some(entry) =
                self.network.first_entry().filter(|entry| entry.key().0 <= self.now)
            {
                let message = entry.remove();
                self.receive(message);
            }
            if self.stormy(0.04) {
                self.launch()?;
            }
            for index in 0..ENFORCERS {
                if tick % 5 == 0 {
                    self.ask(index);
                }
                if self.now >= self.enforcers[index].suspended_until {
                    self.attempt_effects(index)?;
                }
            }
        }
        // In the calm, everyone must come to the same orders and get a lease back.
        for enforcer in &self.enforcers {
            let state = &enforcer.state;
            if state.orders.ids() != self.stored.ids()
                || !state.leased(self.now + enforcer.clock_offset)
            {
                return Err("the enforcers did not converge".into());
            }
        }
        Ok(())
    }
}

/// `SIMULATION_SEEDS` asks for a longer run.
fn seeds() -> u64 {
    std::env::var("SIMULATION_SEEDS").map_or(400, |count| count.parse().unwrap())
}

#[test]
fn p3_p4_and_p5_hold_under_loss_delay_reordering_restarts_and_clock_jumps() {
    let (mut effects, mut revoked, mut thaws) = (0, 0, 0);
    for seed in 0..seeds() {
        let mut world = World::new(seed, None);
        assert_eq!(world.run(), Ok(()), "seed {seed}, at {:?}", world.now);
        effects += world.effects;
        revoked += world.enforcers[1].revoked.len() as u64;
        thaws += world.stored.iter().filter(|order| !order.is_freeze()).count() as u64;
    }
    assert!(
        effects > 100 * seeds() && revoked > seeds() && thaws > seeds(),
        "the runs did too little"
    );
}

#[test]
fn the_observer_notices_each_safeguard_left_out() {
    let flaws = [
        (Flaw::LeaseCountedFromTheAnswer, "P4"),
        (Flaw::LeaseWithoutItsOrders, "P3"),
        (Flaw::EnforcerKeepsNoJournal, "P"),
        (Flaw::FreezeKeepsNoJournal, "P"),
        (Flaw::ThawRestoresTokens, "P5"),
    ];
    for (flaw, promise) in flaws {
        let caught = |seed| {
            World::new(seed, Some(flaw)).run().is_err_and(|error| error.starts_with(promise))
        };
        assert!((0..2000).any(caught), "{flaw:?} went unnoticed");
    }
}
