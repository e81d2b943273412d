//! From one sensor's levels to what is believed of it. It reads levels and not edges, so none can
//! be lost.

use std::time::Duration;

use serde::Serialize;

use crate::{Config, Reading, Sensor, TICK};

/// Evidence of presence fades this much more slowly than it grows, so a chattering line trips too.
const FADING: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Clear,
    Present,
    /// Present for so long that the line is suspect.
    Stuck,
    Stale,
    Failed,
}

pub(crate) struct Filter {
    pub state: State,
    pub spikes: u64,
    pub fault: Option<String>,
    evidence: Duration,
    present_since: Option<Duration>,
    /// For how long it has given readings without a break.
    watched: Duration,
}

impl Filter {
    pub fn new() -> Self {
        Self {
            state: State::Stale,
            spikes: 0,
            fault: None,
            evidence: Duration::ZERO,
            present_since: None,
            watched: Duration::ZERO,
        }
    }

    pub fn take(
        &mut self,
        config: &Config,
        sensor: &Sensor,
        (now, elapsed): (Duration, Duration),
        reading: Result<Reading, String>,
    ) {
        self.fault = reading.as_ref().err().cloned();
        self.state = match reading {
            Err(_) => State::Failed,
            Ok(reading) if now.saturating_sub(reading.taken) > config.stale_after.0 => State::Stale,
            Ok(reading) => {
                self.weigh(sensor.debounce.0, now, elapsed, reading.is_active);
                match self.present_since {
                    None => State::Clear,
                    Some(since) if now - since < config.stuck_after.0 => State::Present,
                    Some(_) => State::Stuck,
                }
            }
        };
        if matches!(self.state, State::Failed | State::Stale) {
            self.watched = Duration::ZERO;
        }
    }

    /// Before that, `Clear` may only mean that the evidence is still coming in.
    pub fn has_settled(&self, sensor: &Sensor) -> bool {
        self.watched >= 2 * sensor.debounce.0
    }

    /// A late look counts in full for presence, and as one tick against it.
    fn weigh(&mut self, debounce: Duration, now: Duration, elapsed: Duration, is_active: bool) {
        self.watched += elapsed.min(TICK);
        let had_evidence = !self.evidence.is_zero();
        self.evidence = match is_active {
            true => debounce.min(self.evidence + elapsed),
            false => self.evidence.saturating_sub(elapsed.min(TICK) / FADING),
        };
        if self.evidence == debounce {
            self.present_since.get_or_insert(now);
        } else if self.evidence.is_zero() && self.present_since.take().is_none() && had_evidence {
            self.spikes += 1;
        }
    }
}
