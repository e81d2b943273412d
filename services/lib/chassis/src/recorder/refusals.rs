//! A refusal costs its sender nothing, so past an allowance they are counted and not each recorded.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use redoubt_model::record::{COUNT, PLACEHOLDERS, Record};
use serde_json::json;

use super::spool::run_of;

/// For each run, and for all that are of no run together: how many refusals are recorded whole in a day.
const ALLOWANCE: usize = 1000;
const DAY: Duration = Duration::from_secs(86_400);
/// After that, how many targets are still told apart.
const MAX_TARGETS: usize = 256;
const OTHER_TARGETS: &str = "other targets";
/// Each count waits twice as long as the last, between these two.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(3600)];
/// Past this many, runs with nothing to count get their allowance back.
const MAX_RUNS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Refusals(HashMap<String, OfRun>);

struct OfRun {
    since: Instant,
    whole: usize,
    /// By what their refusals have in common.
    counts: HashMap<String, Count>,
}

struct Count {
    like: Record,
    pause: Duration,
    /// How many have yet to be recorded, when the first of them came, and when they are due.
    owed: Option<(u64, Timestamp, Instant)>,
}

impl Count {
    fn take(&mut self) -> Option<Record> {
        let (count, first, _) = self.owed.take()?;
        self.pause = (self.pause * 2).min(PAUSES[1]);
        Some(self.like.clone().with(COUNT, count).with("first", first.to_string()))
    }
}

/// What a count says of its refusals.
fn likeness(refusal: &Record, is_told_apart: bool) -> Record {
    let mut like = Record { id: String::new(), content: None, ..refusal.clone() };
    like.detail.retain(|key, _| ["advice", "sandboxed", PLACEHOLDERS].contains(&&**key));
    match (is_told_apart, &like.run) {
        (true, _) => like,
        (false, Some(_)) => Record { target: OTHER_TARGETS.into(), ..like },
        (false, None) => Record { target: OTHER_TARGETS.into(), ..like }
            .by("unknown", &redoubt_model::scope::Scope::ALL),
    }
}

impl Refusals {
    /// Gives the refusal back if it is to be recorded now, as the first of each sort is while the queue
    /// has room. Two with different marks are never of one sort.
    pub fn take(
        &mut self,
        refusal: Record,
        mark: &str,
        has_room: bool,
        now: Instant,
    ) -> Option<Record> {
        if self.0.len() >= MAX_RUNS {
            self.0.retain(|_, own| !own.counts.is_empty());
        }
        let fresh = || OfRun { since: now, whole: 0, counts: HashMap::new() };
        let own = self.0.entry(run_of(&refusal).into()).or_insert_with(fresh);
        if has_room && own.whole < ALLOWANCE {
            own.whole += 1;
            return Some(refusal);
        }
        let sort = |it: &Record| {
            json!([it.kind, it.rule, it.target, it.actor, it.scope, it.detail, mark]).to_string()
        };
        let mut like = likeness(&refusal, true);
        if own.counts.len() >= MAX_TARGETS && !own.counts.contains_key(&sort(&like)) {
            like = likeness(&refusal, false);
        }
        let key = sort(&like);
        let is_first = !own.counts.contains_key(&key);
        let count = own.counts.entry(key).or_insert(Count { like, pause: PAUSES[0], owed: None });
        if is_first && has_room {
            return Some(refusal);
        }
        count.like.time = refusal.time;
        count.owed.get_or_insert((0, refusal.time, now + count.pause)).0 += 1;
        None
    }

    /// The counts that have waited long enough, of the runs that have room for them.
    pub fn due(&mut self, now: Instant, has_room: impl Fn(&str) -> bool) -> Vec<Record> {
        let mut due = Vec::new();
        self.0.retain(|run, own| {
            let is_over = now.duration_since(own.since) >= DAY;
            let ripe = |it: &&mut Count| it.owed.is_some_and(|it| is_over || it.2 <= now);
            if !own.counts.is_empty() && !has_room(run) {
                return true;
            }
            due.extend(own.counts.values_mut().filter(ripe).filter_map(Count::take));
            !is_over
        });
        due
    }

    /// All that is owed for a run that has ended, or with `None` for every run.
    pub fn conclude(&mut self, run: Option<&str>) -> Vec<Record> {
        let ended = match run {
            Some(run) => Vec::from_iter(self.0.remove(run)),
            None => self.0.drain().map(|it| it.1).collect(),
        };
        ended
            .into_iter()
            .flat_map(|it| it.counts.into_values())
            .filter_map(|mut it| it.take())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(run: &str, target: usize) -> Record {
        let record =
            Record::new("id".into(), Timestamp::UNIX_EPOCH, "egress", &format!("{target}.test"));
        Record { run: Some(run.into()), ..record }.denied("default-deny", "no grant")
    }

    #[test]
    fn c13_a_day_of_refusals_makes_few_records_that_add_up_and_takes_nothing_from_a_neighbour() {
        let (mut refusals, start, mut records) = (Refusals::default(), Instant::now(), Vec::new());
        for turn in 0..43_000 {
            let now = start + Duration::from_secs(2 * turn as u64);
            records.extend(refusals.take(refusal("flood", turn % 500), "", true, now));
            records.extend(refusals.due(now, |_| true));
        }
        assert!(refusals.take(refusal("neighbour", 1), "", true, start).is_some());
        assert!(refusals.take(refusal("flood", 999), "decoy", true, start).is_some());
        assert!(refusals.take(refusal("flood", 999), "", true, start).is_none());
        records.extend(refusals.conclude(Some("flood")));
        assert_eq!(records.iter().map(Record::times).sum::<u64>(), 43_001);
        assert!(records.len() < 11_000, "{}", records.len());
    }
}
