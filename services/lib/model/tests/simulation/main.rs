//! A seeded simulation of `freeze` as one or three replicas, three enforcers and an operator, on the
//! real state machines.
//!
//! Messages are lost, delayed, duplicated and reordered. Nodes restart with only their journals,
//! are cut off, and are suspended while their boot-time clocks run on; wall clocks jump at random.
//! One of three replicas may lose its journal. An observer with the true time checks P3 to P5 at
//! every tick. Each safeguard can be left out, which shows that the observer notices.
//!
//! A write to a journal is instant and never fails, and every replica knows every enforcer.
#![cfg(test)]

mod enforcer;
mod faults;
mod network;
mod observer;
mod operator;
mod replica;
mod world;

use std::time::Duration;

use redoubt_model::freeze::Action;

use network::{Message, Node};
use world::{CALM, ENFORCERS, Flaw, LEASE, World};

/// `SIMULATION_SEEDS` asks for a longer run.
fn seeds() -> u64 {
    std::env::var("SIMULATION_SEEDS").map_or(400, |count| count.parse().unwrap())
}

#[test]
fn p3_p4_and_p5_hold_under_loss_delay_reordering_restarts_and_clock_jumps() {
    for replicas in [1, 3] {
        let (mut effects, mut revoked, mut thaws, mut prunes, mut journals_lost) = (0, 0, 0, 0, 0);
        for seed in 0..seeds() {
            let mut world = World::new(seed, replicas, None);
            assert_eq!(world.run(), Ok(()), "{replicas} replicas, seed {seed}, at {:?}", world.now);
            effects += world.observer.effects;
            revoked += world.observer.enforcers[1].revoked.len() as u64;
            thaws += world.observer.thaws();
            prunes += world.replicas[0].orders.iter().filter(|it| it.is_prune()).count() as u64;
            journals_lost += world.observer.journals_lost;
        }
        assert!(
            effects > 100 * seeds()
                && revoked > seeds()
                && thaws > seeds()
                && prunes > seeds()
                && (replicas == 1 || journals_lost > seeds()),
            "the runs with {replicas} replicas did too little"
        );
    }
}

#[test]
fn the_observer_notices_each_safeguard_left_out() {
    let flaws: [(Flaw, &str, &[usize]); 8] = [
        (Flaw::LeaseCountedFromTheAnswer, "P4", &[1, 3]),
        (Flaw::LeaseWithoutItsOrders, "P3", &[1, 3]),
        (Flaw::EnforcerKeepsNoJournal, "P", &[1, 3]),
        (Flaw::FreezeKeepsNoJournal, "P", &[1, 3]),
        (Flaw::ThawRestoresTokens, "P5", &[1, 3]),
        (Flaw::OneReplicasLeaseIsEnough, "P4", &[3]),
        (Flaw::StoredOnceOneReplicaHasIt, "P3", &[3]),
        (Flaw::GrantsBeforeMerging, "P3", &[3]),
    ];
    for (flaw, promise, sizes) in flaws {
        for &replicas in sizes {
            let caught = |seed| {
                let outcome = World::new(seed, replicas, Some(flaw)).run();
                outcome.is_err_and(|error| error.starts_with(promise))
            };
            assert!((0..2000).any(caught), "{flaw:?} went unnoticed with {replicas} replicas");
        }
    }
}

/// A calm world of three replicas, from the moment that those in `lost` go for good.
fn after_losing(seed: u64, lost: &[usize]) -> World {
    let mut world = World::new(seed, 3, None);
    world.storm_ends = Duration::ZERO;
    // The replicas' first merge takes all three. The loss then falls anywhere between renewals.
    let moment = LEASE + world.soon(1000);
    world.run_until(moment).unwrap();
    assert_eq!(leased(&world), ENFORCERS, "seed {seed}");
    for &index in lost {
        world.replicas[index].down_until = Duration::MAX;
    }
    world
}

fn leased(world: &World) -> usize {
    world.enforcers.iter().filter(|it| it.state.leased(it.clock(world.now))).count()
}

/// Gives a freeze to one replica, and returns its id.
fn submit_freeze(world: &mut World, to: usize) -> String {
    let order = world.sign(Action::Freeze, "a".parse().unwrap());
    world.send(Node::Operator, Node::Replica(to), Message::Submit(order.clone()));
    order.id
}

#[test]
fn losing_any_one_of_three_replicas_holds_no_enforcer_and_losing_two_holds_all() {
    for seed in 0..10 {
        for first in 0..3 {
            let (second, third) = ((first + 1) % 3, (first + 2) % 3);

            let mut world = after_losing(seed, &[first]);
            let freeze = submit_freeze(&mut world, third);
            while world.now < CALM {
                world.tick().unwrap();
                assert_eq!(leased(&world), ENFORCERS, "seed {seed}, without {first}");
            }
            assert!(world.observer.is_stored(&freeze), "seed {seed}, without {first}");

            let mut world = after_losing(seed, &[first, second]);
            let freeze = submit_freeze(&mut world, third);
            world.run_until(world.now + LEASE).unwrap();
            while world.now < CALM {
                assert_eq!(leased(&world), 0, "seed {seed}, with only {third}");
                world.tick().unwrap();
            }
            assert!(!world.observer.is_stored(&freeze), "seed {seed}, with only {third}");
        }
    }
}
