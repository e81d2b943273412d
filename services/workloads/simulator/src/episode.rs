//! One walk, from rest until the stop has landed.

use redoubt_model::predict::predict;
use serde::Serialize;

use crate::{
    Kicks, LONGEST_EPISODE_STEPS, Settings, Walker,
    settings::{DT, steps},
    walk::Leap,
};

const MAX_POINTS: usize = 400;

pub(crate) struct Ending {
    /// The step at which the stop landed.
    pub stopped: Option<u32>,
    pub contained: bool,
    pub has_left: bool,
}

/// `see` is shown the walker at each sample, and where it was stopped.
pub(crate) fn play(
    settings: &Settings,
    (leap, noise): (&Leap, f64),
    mut kicks: Kicks,
    mut see: impl FnMut(u32, &Walker),
) -> Ending {
    let (mut walker, mut has_left, mut now) = (Walker::default(), false, 0);
    let mut walk = |walker: &mut Walker, kicks: &mut Kicks, steps| {
        for _ in 0..steps {
            walker.step(settings, kicks.pair());
            has_left |= walker.is_beyond(settings.radius);
        }
    };
    let stopped = loop {
        see(now, &walker);
        let approach = settings.approach(&walker, noise);
        if predict(&approach, settings.rule).stop {
            walk(&mut walker, &mut kicks, steps(settings.latency));
            now += steps(settings.latency);
            see(now, &walker);
            break Some(now);
        } else if now >= LONGEST_EPISODE_STEPS {
            break None;
        }
        // Near the edge every step is taken, since any of them could cross it.
        if leap.stride(&walker) < approach.distance {
            walker.leap(leap, &mut kicks);
        } else {
            walk(&mut walker, &mut kicks, settings.interval_steps());
        }
        now += settings.interval_steps();
    };
    Ending { stopped, contained: !walker.is_beyond(settings.radius), has_left }
}

#[derive(Debug, Serialize)]
pub struct Point {
    pub time: f64,
    pub position: [f64; 2],
    pub distance: f64,
    /// Infinite, and so null in JSON, while the edge is not coming nearer.
    pub time_to_impact: f64,
}

#[derive(Debug, Serialize)]
pub struct Trail {
    pub contained: bool,
    pub fired_at: Option<f64>,
    /// The samples, thinned if there are many, and then where it stopped.
    pub points: Vec<Point>,
}

/// The very walk that [`crate::simulate`] counts as this episode.
pub fn trail(settings: &Settings, seed: u64, episode: u64) -> Trail {
    let (leap, mut points) = (Leap::new(settings, settings.interval_steps()), Vec::new());
    let noise = settings.noise();
    let ending = play(settings, (&leap, noise), Kicks::new(seed, episode), |now, walker| {
        let (approach, round) =
            (settings.approach(walker, noise), |it: f64| (it * 1000.0).round() / 1000.0);
        points.push(Point {
            time: round(f64::from(now) * DT),
            position: walker.position.map(round),
            distance: round(approach.distance),
            time_to_impact: round(predict(&approach, settings.rule).time_to_impact),
        });
    });
    let (every, last) = (points.len().div_ceil(MAX_POINTS), points.len().saturating_sub(2));
    let kept =
        points.into_iter().enumerate().filter(|(place, _)| place % every == 0 || *place >= last);
    Trail {
        contained: ending.contained,
        fired_at: ending.stopped.map(|it| f64::from(it - steps(settings.latency)) / 100.0),
        points: kept.map(|it| it.1).collect(),
    }
}
