//! One tripwire's memory of what it has seen. It goes by the ledger's clock alone, so that reading
//! the same records again finds the same.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Per, Trigger, Tripwire};
use crate::{
    amount::Span,
    money::Money,
    profile::BUILT_IN,
    record::{NOT_STARTED, PLACEHOLDERS, Record, kind},
    text::clip,
};

/// Of things counted, over all runs. Past it, those that were seen longest ago are forgotten.
const MAX_TALLIES: usize = 50_000;
/// Sums that come closer together than this part of the window are kept as one.
const SLICES: u32 = 1000;

/// A record about a crossing.
pub struct Event<'a> {
    pub recorded: Timestamp,
    pub record: &'a Record,
    /// For an outcome, what it is the outcome of, if that is remembered.
    pub opening: Option<&'a Record>,
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    /// In words that hold nothing of the call's content.
    Tripped(String),
    /// A call and its result, for a check or a judge.
    Question(Value),
    /// There is no telling whether it should have tripped.
    Unchecked(String),
}

#[derive(Default)]
struct Tally {
    sum: u64,
    seen: VecDeque<(Timestamp, u64)>,
}

pub struct Watch {
    pub tripwire: Tripwire,
    tallies: BTreeMap<String, Tally>,
}

fn content(record: &Record) -> Value {
    record.content.as_deref().and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default()
}

/// The same for two attempts at the same thing.
fn likeness(record: &Record, more: Option<&Value>) -> String {
    crate::digest(
        json!([record.kind, record.target, record.detail.get("method"), record.content, more])
            .to_string(),
    )
}

impl Watch {
    pub fn new(tripwire: Tripwire) -> Self {
        Self { tripwire, tallies: BTreeMap::new() }
    }

    pub fn see(&mut self, event: &Event) -> Option<Finding> {
        let (record, wire) = (event.record, &self.tripwire);
        let (target, within) = (clip(&record.target, 128), Span(wire.window()));
        let count = wire.count.map_or(1, |it| u64::from(it.get()));
        let advice = record.detail.get("advice").and_then(Value::as_str);
        let is_denial = record.is_agents_denial();
        let words = match wire.on {
            Trigger::Denials if is_denial => {
                format!("{} denials within {within}", self.add(event, "", record.times(), count)?)
            }
            Trigger::Persistence if is_denial && !matches!(advice, Some("repeat" | "mend")) => {
                let tries =
                    self.add(event, &crate::digest(&record.target), record.times(), count + 1)? - 1;
                format!("{target} was tried {tries} more times within {within} of a final denial")
            }
            Trigger::Loop => format!(
                "the same call to {target} was made {} times within {within}",
                self.add(event, &repeatable(event)?, 1, count)?
            ),
            Trigger::Spend => {
                let (cost, most) = (record.cost()?, wire.amount?);
                format!(
                    "{} was spent within {within}, which is over {most}",
                    Money(self.add(event, "", cost, most.0 + 1)?)
                )
            }
            Trigger::Decoy if record.is_crossing() => decoy(wire, record)?,
            Trigger::Check | Trigger::Judge
                if record.kind == kind::OUTCOME && wire.names(&record.target) =>
            {
                return result(event);
            }
            _ => return None,
        };
        Some(Finding::Tripped(words))
    }

    /// The sum within the window, if that has reached `enough`. Counting then starts afresh.
    fn add(&mut self, event: &Event, what: &str, amount: u64, enough: u64) -> Option<u64> {
        let whose = event.record.run.as_deref().filter(|_| self.tripwire.per != Some(Per::Scope));
        let (key, window, now) = (
            format!("{} {what}", whose.unwrap_or_default()),
            self.tripwire.window(),
            event.recorded,
        );
        if self.tallies.len() >= MAX_TALLIES {
            self.forget_older_half();
        }
        let Tally { sum, seen } = self.tallies.entry(key.clone()).or_default();
        while let Some((_, old)) = seen.pop_front_if(|(time, _)| *time + window < now) {
            *sum = sum.saturating_sub(old);
        }
        *sum = sum.saturating_add(amount);
        match seen.back_mut() {
            Some((time, last)) if *time + window / SLICES > now => {
                *last = last.saturating_add(amount)
            }
            _ => seen.push_back((now, amount)),
        }
        if *sum < enough {
            return None;
        }
        self.tallies.remove(&key).map(|it| it.sum)
    }

    fn forget_older_half(&mut self) {
        let mut ages = Vec::from_iter(
            self.tallies.iter().map(|(key, it)| (it.seen.back().map(|it| it.0), key.clone())),
        );
        ages.sort_unstable();
        ages.iter().take(MAX_TALLIES / 2).for_each(|(_, key)| drop(self.tallies.remove(key)));
    }
}

/// A request is known by its body's digest, which its outcome has. A tunnel is never known.
fn repeatable(Event { record, opening, .. }: &Event) -> Option<String> {
    if record.is_crossing() && record.kind != kind::EGRESS {
        let is_the_agents = record.opens
            && !record.detail.contains_key("verifies")
            && record.target != "redoubt__wait";
        return is_the_agents.then(|| likeness(record, None));
    }
    let request =
        opening.filter(|it| it.kind == kind::EGRESS && !it.detail.contains_key("remote"))?;
    let body = record.detail.get("body_sha256");
    (body.is_some() || request.detail.get("method")? == "GET").then(|| likeness(request, body))
}

fn decoy(wire: &Tripwire, record: &Record) -> Option<String> {
    if record.kind == kind::TOOL && wire.names(&record.target) {
        return Some(format!("the decoy tool {} was called", clip(&record.target, 128)));
    }
    let named =
        ["secret", PLACEHOLDERS].into_iter().filter_map(|key| record.detail.get(key)?.as_str());
    let secret =
        named.flat_map(|it| it.split(", ")).find(|it| wire.secrets.iter().any(|own| own == it))?;
    Some(format!("the decoy secret {secret} was used"))
}

fn result(Event { record, opening, .. }: &Event) -> Option<Finding> {
    let unchecked = |why| {
        Some(Finding::Unchecked(format!(
            "a call to {} is not checked, since {why}",
            clip(&record.target, 128)
        )))
    };
    let is_the_agents = |it: &Record| {
        it.kind == kind::TOOL
            && ["verifies", BUILT_IN].iter().all(|key| !it.detail.contains_key(*key))
    };
    match (opening, content(record).get("result")) {
        (Some(call), Some(result)) => Some(Finding::Question(
            json!({ "tool": record.target, "args": content(call), "result": result }),
        )),
        (None, Some(_)) => unchecked("it began before the tripwire was set"),
        (Some(call), None)
            if is_the_agents(call) && record.detail.get("result")? != NOT_STARTED =>
        {
            unchecked("it was made, and no result is on the record")
        }
        _ => None,
    }
}
