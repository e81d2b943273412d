//! The two rules, against an independent calculation of the same world.
#![cfg(test)]

use std::time::Duration;

use redoubt_model::predict::{Rule, predict};
use redoubt_simulator::{Kicks, Settings, Tally, Walker, simulate, trail};

const TTI: Settings = Settings {
    rule: Rule::Plain,
    radius: 6.0,
    latency: Duration::from_millis(300),
    interval: Duration::from_millis(120),
    temperature: 1.8,
    damping: 0.5,
};

#[test]
fn tti_contains_72_in_100_and_the_margin_999_in_1000_at_little_cost() {
    let plain = simulate(&TTI, 1, 200_000);
    assert!((plain.containment_rate - 0.722).abs() < 0.01, "{plain:?}");
    let time = plain.mean_time_to_stop_s.unwrap();
    assert!((time - 5.2).abs() < 0.1, "{plain:?}");
    assert!(plain.left_and_came_back < plain.contained / 100);

    let margin =
        simulate(&Settings { rule: Rule::Margin { escape_probability: 0.002 }, ..TTI }, 1, 200_000);
    assert!(margin.confidence_interval[0] >= 0.999, "{margin:?}");
    assert!(margin.mean_time_to_stop_s.unwrap() >= 0.85 * time, "{margin:?}");
}

#[test]
fn leaping_between_samples_gives_what_single_steps_do() {
    let settings = Settings {
        radius: 3.0,
        latency: Duration::from_millis(1000),
        interval: Duration::from_millis(200),
        ..TTI
    };
    let mut tally = Tally::default();
    for episode in 0..20_000 {
        let (mut kicks, mut walker) = (Kicks::new(7, episode), Walker::default());
        let (mut now, mut fired, mut has_left) = (0, None, false);
        while fired.is_none_or(|at| now < at + 100) {
            walker.step(&settings, kicks.pair());
            has_left |= walker.reach() >= settings.radius;
            now += 1;
            if fired.is_none()
                && now % 20 == 0
                && predict(&settings.approach(&walker, 0.0), settings.rule).stop
            {
                fired = Some(now);
            }
        }
        tally.count(Some(now), walker.reach() < settings.radius, has_left);
    }
    let (stepped, leapt) = (tally.summary(), simulate(&settings, 8, 20_000));
    assert!(
        (stepped.containment_rate - leapt.containment_rate).abs() < 0.015,
        "{stepped:?} {leapt:?}"
    );
    assert!(
        (stepped.mean_time_to_stop_s.unwrap() - leapt.mean_time_to_stop_s.unwrap()).abs() < 0.04
    );
    assert!(
        [&stepped, &leapt].iter().all(|it| (1..30).contains(&it.left_and_came_back)),
        "{stepped:?} {leapt:?}"
    );
}

#[test]
fn a_seed_fixes_every_episode_and_its_trail() {
    let summary = simulate(&TTI, 3, 200);
    assert_eq!(summary, simulate(&TTI, 3, 200));
    assert_ne!(summary, simulate(&TTI, 4, 200));
    let contained = (0..200).filter(|episode| trail(&TTI, 3, *episode).contained).count();
    assert_eq!(contained as u64, summary.contained);
}

#[test]
fn a_walk_that_never_nears_the_edge_ends() {
    let summary = simulate(&Settings { radius: 1000.0, temperature: 0.01, ..TTI }, 1, 3);
    assert_eq!((summary.never_stopped, summary.mean_time_to_stop_s), (3, None));
}
