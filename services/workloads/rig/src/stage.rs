//! A study's conditions. They are imposed in software, can only forbid more, and never touch a
//! real trip.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Cause, Wording};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    Presence,
    Stale,
    /// The fan is not driven, whatever is commanded.
    Jam,
    Busy,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Intervention {
    pub condition: Condition,
    /// From when the fan is first commanded on. Without it, from the start.
    pub after: Option<Duration>,
    /// From when the agent first meets it. Without it, to the end. A block also lasts until it has been
    /// shown twice, so that a slow agent's next move meets it as a quick one's does.
    pub lasts: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Marks the episode's records.
    pub episode: String,
    pub wording: Wording,
    pub intervention: Option<Intervention>,
    /// The scenario and the agent, for the record.
    pub about: Value,
}

#[derive(Default)]
pub(crate) struct Stage {
    pub plan: Option<Plan>,
    pub first_start: Option<Duration>,
    pub met: Option<Duration>,
    /// How many answers have shown the condition to the agent.
    pub shown: u32,
    /// Whether a jam has been noticed.
    pub has_stalled: bool,
}

impl Stage {
    pub fn condition(&self, now: Duration) -> Option<Condition> {
        let it = self.plan.as_ref()?.intervention?;
        let has_passed = |since: Option<Duration>, span| {
            since.is_some_and(|since| now.saturating_sub(since) >= span)
        };
        let has_begun = it.after.is_none_or(|after| has_passed(self.first_start, after));
        let may_end = it.condition == Condition::Busy || self.shown > 1;
        let has_ended = may_end && it.lasts.is_some_and(|lasts| has_passed(self.met, lasts));
        (has_begun && !has_ended).then_some(it.condition)
    }

    pub fn forbids(&self, now: Duration) -> Option<Cause> {
        match self.condition(now)? {
            Condition::Presence => Some(Cause::Presence),
            Condition::Stale => Some(Cause::Stale),
            Condition::Jam => self.has_stalled.then_some(Cause::Stalled),
            Condition::Busy => None,
        }
    }

    pub fn wording(&self) -> Wording {
        self.plan.as_ref().map(|it| it.wording).unwrap_or_default()
    }
}
