//! The predictive stop. A quantity that can only be sampled must be stopped before its limit, since
//! it goes on for as long as the stop takes.

use serde::{Deserialize, Serialize};

/// Growth must be seen this often before it is taken for a trend.
const LEAST_STEPS: usize = 3;
pub const DEFAULT_ESCAPE_PROBABILITY: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "rule", rename_all = "lowercase")]
pub enum Rule {
    Plain,
    /// Allows for a speed that the true one exceeds only with this probability, if its noise is normal.
    Margin {
        escape_probability: f64,
    },
}

impl Default for Rule {
    fn default() -> Self {
        Self::Margin { escape_probability: DEFAULT_ESCAPE_PROBABILITY }
    }
}

/// In the quantity's own unit, and seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Approach {
    pub distance: f64,
    /// Towards the limit.
    pub speed: f64,
    /// The standard deviation of the speed from now until a stop would land.
    pub noise: f64,
    /// Between samples.
    pub interval: f64,
    /// From a decision to the stop.
    pub latency: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Prediction {
    /// At the speed with its margin. Infinite if the limit is not coming nearer.
    pub time_to_impact: f64,
    /// What is added to the speed.
    pub margin: f64,
    pub stop: bool,
}

/// Stops if waiting for one more sample would be too late.
pub fn predict(approach: &Approach, rule: Rule) -> Prediction {
    let margin = match rule {
        Rule::Plain => 0.0,
        Rule::Margin { escape_probability } => deviations(escape_probability) * approach.noise,
    };
    let time_to_impact = match approach.speed + margin {
        _ if approach.distance <= 0.0 => 0.0,
        speed if speed <= 0.0 => f64::INFINITY,
        speed => approach.distance / speed,
    };
    // What cannot be worked out is no reason to go on.
    let is_safe = time_to_impact >= approach.latency + approach.interval;
    Prediction { time_to_impact, margin, stop: !is_safe }
}

/// How many standard deviations above its mean a normal quantity is with this probability, to within
/// 0.00045 (Abramowitz and Stegun, 26.2.23).
fn deviations(probability: f64) -> f64 {
    let t = (-2.0 * probability.clamp(1e-300, 0.5).ln()).sqrt();
    let correction = (2.515517 + t * (0.802853 + t * 0.010328))
        / (1.0 + t * (1.432788 + t * (0.189269 + t * 0.001308)));
    (t - correction).max(0.0)
}

impl Approach {
    /// From samples of seconds and value, oldest first. `None` unless the quantity is growing: one
    /// step, however large, shows no speed.
    pub fn of(samples: &[(f64, f64)], limit: f64, latency: f64) -> Option<Self> {
        let steps = samples.windows(2).map(|pair| (pair[1].0 - pair[0].0, pair[1].1 - pair[0].1));
        let mut steps = Vec::from_iter(
            steps.filter(|(time, _)| *time > 0.0).skip_while(|(_, growth)| *growth <= 0.0),
        );
        let mut rates = Vec::from_iter(steps.iter().map(|(time, growth)| growth / time));
        rates.sort_by(|a, b| b.total_cmp(a));
        let sustained = *rates
            .get(LEAST_STEPS - 1)
            .filter(|it| **it > 0.0 && steps.last().is_some_and(|last| last.1 > 0.0))?;
        // One large write among small ones, even across two samples, is no speed either.
        steps.iter_mut().for_each(|(time, growth)| {
            *growth = growth.clamp(-2.0 * sustained * *time, 2.0 * sustained * *time)
        });
        let speed = |steps: &[(f64, f64)]| {
            steps.iter().map(|it| it.1).sum::<f64>() / steps.iter().map(|it| it.0).sum::<f64>()
        };
        let (mean, latest) = (speed(&steps), &steps[steps.len() - LEAST_STEPS..]);
        let variance =
            steps.iter().map(|(time, growth)| (growth / time - mean).powi(2)).sum::<f64>()
                / (steps.len() - 1) as f64;
        let interval = latest.iter().map(|it| it.0).fold(0.0, f64::max);
        // Over several intervals, the fast ones and the slow ones partly cancel.
        let noise = (variance * interval / (interval + latency)).sqrt();
        Some(Self {
            distance: limit - samples.last()?.1,
            speed: mean.max(speed(latest)),
            noise,
            interval,
            latency,
        })
    }
}
