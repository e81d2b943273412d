//! Everything that is simulated, and the passing of time.

use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{enforcer::Enforcer, network::Network, observer::Observer, replica::Replica};

pub const LEASE: Duration = Duration::from_secs(2);
pub const CALM: Duration = Duration::from_secs(12);
pub const ENFORCERS: usize = 3;
const STORM: Duration = Duration::from_secs(40);
const TICK: Duration = Duration::from_millis(100);
/// Renewals and pulls both come four times a lease.
const TICKS_PER_ROUND: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    LeaseCountedFromTheAnswer,
    LeaseWithoutItsOrders,
    EnforcerKeepsNoJournal,
    FreezeKeepsNoJournal,
    ThawRestoresTokens,
    OneReplicasLeaseIsEnough,
    StoredOnceOneReplicaHasIt,
    GrantsBeforeMerging,
}

pub struct World {
    pub rng: ChaCha8Rng,
    pub flaw: Option<Flaw>,
    pub now: Duration,
    ticks: usize,
    pub storm_ends: Duration,
    /// When a fault that is aimed at a freeze under way is followed by another.
    pub aftershock: Option<Duration>,
    pub network: Network,
    pub enforcers: Vec<Enforcer>,
    pub replicas: Vec<Replica>,
    pub observer: Observer,
}

impl World {
    pub fn new(seed: u64, replicas: usize, flaw: Option<Flaw>) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let counted = if flaw == Some(Flaw::OneReplicasLeaseIsEnough) { 1 } else { replicas };
        let enforcer = |_| {
            Enforcer::new(replicas, counted, Duration::from_secs(rng.random_range(0..1_000_000)))
        };
        let enforcers = (0..ENFORCERS).map(enforcer).collect();
        Self {
            rng,
            flaw,
            now: Duration::ZERO,
            ticks: 0,
            storm_ends: STORM,
            aftershock: None,
            network: Network::default(),
            enforcers,
            replicas: (0..replicas).map(|_| Replica::new(replicas)).collect(),
            observer: Observer::new(replicas),
        }
    }

    pub fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    pub fn stormy(&mut self, chance: f64) -> bool {
        self.now < self.storm_ends && self.rng.random_bool(chance)
    }

    pub fn soon(&mut self, most_ms: u64) -> Duration {
        self.now + Duration::from_millis(self.rng.random_range(0..=most_ms))
    }

    pub fn some_replica(&mut self) -> usize {
        self.rng.random_range(0..self.replicas.len())
    }

    pub fn tick(&mut self) -> Result<(), String> {
        self.now += TICK;
        self.inject_faults();
        self.operate();
        self.deliver_what_is_due();
        if self.stormy(0.04) {
            self.launch()?;
        }
        // Out of step, so that an enforcer's leases end at different times.
        for replica in 0..self.replicas.len() {
            if self.ticks % TICKS_PER_ROUND == replica {
                (0..ENFORCERS).for_each(|index| self.ask(index, replica));
                self.pull_from_peers(replica);
            }
        }
        self.ticks += 1;
        (0..ENFORCERS).try_for_each(|index| self.attempt_effects(index))
    }

    pub fn run_until(&mut self, end: Duration) -> Result<(), String> {
        while self.now < end {
            self.tick()?;
        }
        Ok(())
    }

    /// In the calm after the storm, everyone must come to the same orders and get a lease back.
    pub fn run(&mut self) -> Result<(), String> {
        self.run_until(self.storm_ends + CALM)?;
        let ids = self.replicas[0].orders.ids();
        if !self.replicas.iter().all(|it| it.has_merged() && it.orders.ids() == ids) {
            return Err("the replicas did not converge".into());
        }
        let settled =
            |it: &Enforcer| it.state.orders.ids() == ids && it.state.leased(it.clock(self.now));
        if !self.enforcers.iter().all(settled) {
            return Err("the enforcers did not converge".into());
        }
        self.observer.check_nothing_stored_is_lost(&self.replicas[0].orders)
    }
}
