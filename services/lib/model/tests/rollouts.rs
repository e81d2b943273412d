//! How often the default plan is wrong, over seeded rollouts that are looked at after every task.
//! `ROLLOUTS` asks for more than 100 of each.

#![cfg(test)]

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use redoubt_model::release::{Counts, Plan, Verdict};

/// Whether it is promoted, and how many tasks it was given as a canary. One that uses up its cap is
/// rolled back by its deadline. `rates` are those of each gate, for the stable side and the new one.
fn roll_out(plan: &Plan, rates: [[f64; 2]; 3], seed: u64) -> (bool, u64) {
    let (mut random, mut given) = (ChaCha8Rng::seed_from_u64(seed), [0, 0]);
    for (position, step) in plan.steps.iter().enumerate() {
        let mut counts = [[Counts::default(); 2]; 3];
        loop {
            let is_new = random.random_ratio(step.weight.into(), 100);
            for side in [0, 1]
                .into_iter()
                .filter(|side| if step.shadow { is_new } else { is_new == (*side == 1) })
            {
                for (counts, rates) in counts.iter_mut().zip(rates) {
                    counts[side].tasks += 1;
                    counts[side].bad += u64::from(random.random_bool(rates[side]));
                }
            }
            given[usize::from(step.shadow)] += u64::from(is_new);
            let verdict = plan
                .gates
                .iter()
                .zip(counts)
                .map(|(gate, [stable, new])| plan.compare(gate, new, stable))
                .min()
                .unwrap();
            match verdict {
                Verdict::Pass => break,
                Verdict::Inconclusive
                    if given[usize::from(step.shadow)] < plan.cap_at(position) => {}
                _ => return (false, given[0]),
            }
        }
    }
    (true, given[0])
}

/// The share that is promoted.
fn promoted(name: &str, plan: &Plan, rates: [[f64; 2]; 3]) -> f64 {
    let rollouts = std::env::var("ROLLOUTS").map_or(100, |it| it.parse().unwrap());
    let mut all = Vec::from_iter((0..rollouts).map(|seed| roll_out(plan, rates, seed)));
    all.sort_by_key(|it| it.1);
    let count = all.iter().filter(|it| it.0).count();
    println!(
        "{name}: {count} of {rollouts} promoted; as a canary it had {} tasks at the median",
        all[all.len() / 2].1
    );
    count as f64 / rollouts as f64
}

#[test]
fn a_release_equal_to_the_stable_one_is_rolled_back_in_at_most_one_rollout_of_twenty() {
    assert!(promoted("equal, failing 1%", &Plan::default(), [[0.01; 2]; 3]) >= 0.95);
}

#[test]
#[ignore = "long; `tests/bench rollouts` runs it"]
fn that_holds_where_failure_is_common() {
    assert!(
        promoted("equal, failing 10%", &Plan::default(), [[0.1; 2], [0.01; 2], [0.01; 2]]) >= 0.95
    );
}

#[test]
fn one_that_fails_a_tenth_against_a_hundredth_is_promoted_in_at_most_one_of_a_hundred() {
    let (rates, mut plan) = ([[0.01, 0.1], [0.01; 2], [0.01; 2]], Plan::default());
    assert!(promoted("10% against 1%", &plan, rates) <= 0.01);
    plan.steps.retain(|it| !it.shadow);
    assert!(promoted("10% against 1%, with no shadow", &plan, rates) <= 0.01);
}
