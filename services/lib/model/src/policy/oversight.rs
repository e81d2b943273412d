//! Whether a permitted crossing must first be approved.

use crate::{
    autonomy::Rung,
    profile::{Effect, Label, Oversight, Profile},
};

/// A profile's yes, with what it depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruling {
    pub rule: String,
    pub effect: Effect,
    /// Each reason why a person must approve first.
    pub holds: Vec<String>,
    /// The least that the scope must have earned.
    pub rung: Rung,
}

impl Ruling {
    /// One that no profile holds back.
    pub fn plain(rule: impl Into<String>) -> Self {
        Self { rule: rule.into(), effect: Effect::Read, holds: Vec::new(), rung: Rung::Route }
    }

    pub(super) fn under(profile: &Profile, rule: String, effect: Effect, approval: bool) -> Self {
        let by_effect = match (effect, profile.oversight) {
            (Effect::Irreversible, _) => Some("its effect is irreversible"),
            (Effect::Write, Oversight::InTheLoop) => {
                Some("it writes, and oversight is in-the-loop")
            }
            _ => None,
        };
        let holds = approval.then_some("its grant requires approval").into_iter().chain(by_effect);
        Self { rule, effect, holds: holds.map(str::to_owned).collect(), rung: Rung::Route }
    }

    /// Adds what the labels of a destination call for. Where they differ, each must allow the
    /// data; a destination with none is public, and could be anywhere.
    pub(super) fn sending_to(self, profile: &Profile, labels: &[Label]) -> Self {
        self.cleared_by(profile, labels).placed_by(profile, labels)
    }

    pub(super) fn cleared_by(mut self, profile: &Profile, labels: &[Label]) -> Self {
        let cleared = labels.iter().filter_map(|it| it.classification).min().unwrap_or_default();
        let class = profile.class();
        if cleared < class {
            self.holds.push(format!(
                "the run's class is {class}, and this is cleared only for {cleared}"
            ));
        }
        self
    }

    pub(super) fn placed_by(mut self, profile: &Profile, labels: &[Label]) -> Self {
        let places: Vec<_> = labels.iter().filter_map(|it| it.jurisdiction.as_ref()).collect();
        if let Some(allowed) = profile.allowed_jurisdictions() {
            match places.iter().find(|place| !allowed.contains(place)) {
                Some(place) => {
                    self.holds.push(format!("{place} is outside the allowed jurisdictions"))
                }
                None if places.is_empty() => {
                    self.holds.push("its jurisdiction is not stated".into())
                }
                None => {}
            }
        }
        self
    }
}
