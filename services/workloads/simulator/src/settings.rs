//! The world, and how it is watched.

use std::time::Duration;

use redoubt_model::predict::{Approach, Rule};

use crate::{Walker, walk::Leap};

pub const STEP: Duration = Duration::from_millis(10);
pub(crate) const DT: f64 = STEP.as_secs_f64();
/// Ten minutes. A walk that has not been stopped by then is left where it is.
pub const LONGEST_EPISODE_STEPS: u32 = 60_000;
const LONGEST_SPAN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    pub rule: Rule,
    pub radius: f64,
    pub latency: Duration,
    pub interval: Duration,
    /// σ
    pub temperature: f64,
    /// γ
    pub damping: f64,
}

pub(crate) fn steps(span: Duration) -> u32 {
    (span.as_millis() / STEP.as_millis()) as u32
}

impl Settings {
    /// The error starts with the name of the setting that is out of range.
    pub fn check(&self) -> Result<(), String> {
        let escape_probability = self.escape_probability().unwrap_or(0.5);
        for (name, value, range) in [
            ("radius", self.radius, 0.1..=1000.0),
            ("temperature", self.temperature, 0.01..=100.0),
            ("damping", self.damping, 0.0..=10.0),
            ("escape-probability", escape_probability, 1e-9..=0.5),
        ] {
            if !range.contains(&value) {
                return Err(format!("{name} must be from {} to {}", range.start(), range.end()));
            }
        }
        for (name, span, least) in
            [("latency", self.latency, Duration::ZERO), ("interval", self.interval, STEP)]
        {
            if !(least..=LONGEST_SPAN).contains(&span) || STEP * steps(span) != span {
                return Err(format!(
                    "{name} must be from {}ms to {LONGEST_SPAN:?}, in steps of {STEP:?}",
                    least.as_millis()
                ));
            }
        }
        Ok(())
    }

    pub fn escape_probability(&self) -> Option<f64> {
        match self.rule {
            Rule::Plain => None,
            Rule::Margin { escape_probability } => Some(escape_probability),
        }
    }

    pub fn rule_name(&self) -> &'static str {
        self.escape_probability().map_or("tti", |_| "margin")
    }

    pub fn interval_steps(&self) -> u32 {
        steps(self.interval)
    }

    /// How far the kicks can spread the position before a stop would land, as a speed.
    pub fn noise(&self) -> f64 {
        let horizon = self.latency + self.interval;
        Leap::new(self, steps(horizon)).spread() / horizon.as_secs_f64()
    }

    /// What the monitor sees. `noise` is the same throughout, and slow to work out.
    pub fn approach(&self, walker: &Walker, noise: f64) -> Approach {
        let (latency, interval) = (self.latency.as_secs_f64(), self.interval.as_secs_f64());
        Approach {
            distance: self.radius - walker.reach(),
            speed: walker.outward_speed(),
            noise,
            interval,
            latency,
        }
    }
}
