//! A federated round: each participant's job makes a part, and one more job makes a candidate of them all.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::freeze::OrderId;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Round {
    /// The digest of the release that every job begins with.
    pub parent: String,
    /// By a person's name, the digest of their part once it is in.
    pub participants: BTreeMap<String, Option<String>>,
    pub deadline: Timestamp,
    /// As on a rollout, any other freeze pauses it.
    pub freezes: BTreeSet<OrderId>,
}

impl Round {
    pub fn missing(&self) -> Vec<&str> {
        self.participants.iter().filter(|it| it.1.is_none()).map(|it| it.0.as_str()).collect()
    }

    /// Why no job of it may start, if none may.
    pub fn halt(&self, freezes: &BTreeSet<OrderId>, now: Timestamp) -> Option<&'static str> {
        match () {
            () if self.freezes != *freezes => Some(
                "a freeze has paused the round; after a thaw, `redoubt candidate round` goes on with it",
            ),
            () if now > self.deadline && !self.missing().is_empty() => {
                Some("the round's deadline has passed; `redoubt candidate round` gives it another")
            }
            () => None,
        }
    }

    pub fn expects(&self, name: &str) -> Result<(), String> {
        match self.participants.get(name) {
            Some(None) => Ok(()),
            Some(Some(_)) => Err(format!("{name}'s part of the round is in already")),
            None => Err(format!("{name} is no participant of the round")),
        }
    }

    pub fn parts(&self) -> Result<BTreeMap<String, String>, String> {
        let parts =
            self.participants.iter().map(|(name, digest)| Some((name.clone(), digest.clone()?)));
        parts
            .collect::<Option<_>>()
            .ok_or_else(|| format!("the round waits for {}", self.missing().join(", ")))
    }
}
