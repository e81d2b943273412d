//! The predictive stop's two rules.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use redoubt_model::predict::{Approach, Rule, predict};

const STEADY: Approach =
    Approach { distance: 30.0, speed: 100.0, noise: 0.0, interval: 0.1, latency: 0.2 };

#[test]
fn it_fires_when_the_time_to_impact_is_less_than_the_latency_and_the_interval() {
    let stops =
        |distance, speed| predict(&Approach { distance, speed, ..STEADY }, Rule::Plain).stop;
    assert!(stops(29.9, 100.0) && !stops(30.1, 100.0) && !stops(1.0, 0.0) && !stops(1.0, -9.0));
    assert!(stops(0.0, -9.0) && stops(1.0, f64::NAN));
    assert_eq!(predict(&STEADY, Rule::Plain).time_to_impact, 0.3);
}

#[test]
fn the_margin_is_the_normal_quantile_of_the_accepted_probability() {
    for (escape_probability, quantile) in
        [(0.5, 0.0), (0.05, 1.6449), (0.01, 2.3263), (1e-6, 4.7534)]
    {
        let margin =
            predict(&Approach { noise: 1.0, ..STEADY }, Rule::Margin { escape_probability }).margin;
        assert!((margin - quantile).abs() < 0.001, "{escape_probability}: {margin}");
    }
}

#[test]
fn one_step_is_no_trend_and_neither_is_growth_that_has_ended() {
    let approach = |values: &[f64]| {
        Approach::of(
            &Vec::from_iter(values.iter().enumerate().map(|(at, it)| (at as f64, *it))),
            100.0,
            1.0,
        )
    };
    assert_eq!(
        [approach(&[]), approach(&[0.0, 0.0, 90.0]), approach(&[0.0, 30.0, 60.0, 90.0, 90.0])],
        [None; 3]
    );
    assert_eq!(
        approach(&[0.0, 0.0, 0.0, 10.0, 20.0, 30.0]),
        Some(Approach { distance: 70.0, speed: 10.0, noise: 0.0, interval: 1.0, latency: 1.0 })
    );
}

#[test]
fn a_large_write_among_small_ones_stops_nothing() {
    let values = [0.0, 0.01, 0.02, 0.03, 40.0, 80.0, 80.01];
    let samples = Vec::from_iter(values.iter().enumerate().map(|(at, it)| (at as f64, *it)));
    assert!((4..=7).all(|seen| {
        !predict(&Approach::of(&samples[..seen], 100.0, 3.0).unwrap(), Rule::default()).stop
    }));
}

/// Of 2000 noisy climbs, each of which goes on for three intervals after the stop fires.
fn escapes(rule: Rule) -> usize {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let climb = |_: &i32| {
        let limit = random.random_range(400.0..600.0);
        let mut step = || 10.0 + 3.0 * ((0..12).map(|_| random.random::<f64>()).sum::<f64>() - 6.0);
        let (mut samples, mut value) = (vec![(0.0, 0.0)], 0.0);
        while value < limit
            && !Approach::of(&samples, limit, 3.0).is_some_and(|it| predict(&it, rule).stop)
        {
            value += step();
            samples.push((samples.len() as f64, value));
        }
        value + step() + step() + step() > limit
    };
    (0..2000).filter(climb).count()
}

#[test]
fn under_noise_the_margin_keeps_escapes_within_what_was_accepted_and_the_plain_rule_does_not() {
    let (plain, with_margin) = (escapes(Rule::Plain), escapes(Rule::default()));
    assert!(plain > 100 && with_margin <= 20, "{plain} and {with_margin}");
}
