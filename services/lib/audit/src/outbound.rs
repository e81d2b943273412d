//! What a scope sent outside in a period, and who approved it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use redoubt_model::record::{NOT_STARTED, kind};
use serde::Serialize;

use crate::{Entry, MAX_CITED};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Group {
    destination: String,
    via: &'static str,
    approved_by: Option<String>,
}

#[derive(Default, Serialize)]
struct Totals {
    crossings: u64,
    bytes_sent: u64,
    runs: BTreeSet<String>,
    launched_by: BTreeSet<String>,
    flags: BTreeSet<&'static str>,
    records: Vec<u64>,
}

pub struct Outbound {
    until: Timestamp,
    groups: BTreeMap<Group, Totals>,
    /// By their ids, the crossings whose outcomes are yet to come.
    open: HashMap<String, Group>,
}

/// With whether it counts as a crossing: a remote tool's call does, and the requests that carry it do not.
fn group_of(entry: &Entry) -> Option<(Group, bool)> {
    let record = &entry.record;
    let (via, destination, counts) = match &*record.kind {
        kind::EGRESS if entry.detail("remote") == true => ("remote_tool", &*record.target, false),
        kind::EGRESS => ("egress", &*record.target, true),
        kind::INGRESS => ("router_reply", &*record.target, entry.detail("stage") != "shadow"),
        _ => ("remote_tool", entry.detail("destination").as_str()?, true),
    };
    (entry.is_allowed() && (counts || via != "router_reply")).then(|| {
        (
            Group { destination: destination.into(), via, approved_by: record.approved_by.clone() },
            counts,
        )
    })
}

impl Outbound {
    pub fn until(until: Timestamp) -> Self {
        Self { until, groups: BTreeMap::new(), open: HashMap::new() }
    }

    fn add(&mut self, group: Group, entry: &Entry) -> &mut Totals {
        let (totals, record) = (self.groups.entry(group).or_default(), &entry.record);
        if totals.records.len() < MAX_CITED {
            totals.records.push(entry.index);
        }
        totals.runs.extend(record.run.clone().filter(|_| totals.runs.len() < MAX_CITED));
        totals.launched_by.insert(record.actor.clone());
        let is_unseen = entry.detail("content_seen") == false;
        let flags = [
            ("unsandboxed", entry.detail("sandboxed") == false),
            ("content_erased", entry.erased_by.is_some()),
            ("content_not_seen", is_unseen),
            ("outcome_unknown", entry.detail("result") == "unknown"),
        ];
        totals.flags.extend(flags.into_iter().filter(|it| it.1).map(|it| it.0));
        totals.bytes_sent =
            totals.bytes_sent.saturating_add(entry.detail("bytes_sent").as_u64().unwrap_or(0));
        totals
    }

    /// Takes the scope's records from the period's start, in order. Outcomes can come after its end.
    /// Gives the id of an earlier record, if that is wanted for `see_earlier`.
    pub fn see(&mut self, entry: &Entry) -> Option<String> {
        let (record, is_within) = (&entry.record, entry.record.time < self.until);
        if let Some(group) = record.of.as_ref().and_then(|it| self.open.remove(it)) {
            let totals = self.add(group, entry);
            totals
                .flags
                .extend((entry.detail("result") == NOT_STARTED).then_some("some_not_started"));
        } else if let Some((group, counts)) = group_of(entry).filter(|_| is_within) {
            self.open.insert(record.id.clone(), group.clone());
            self.add(group, entry).crossings += u64::from(counts);
        } else if record.kind == kind::OUTCOME
            && (entry.detail("address").is_string() || entry.detail("result") == "unknown")
        {
            let lasted = jiff::SignedDuration::from_millis(
                entry.detail("duration_ms").as_f64().unwrap_or(f64::MAX) as i64,
            );
            return record.of.clone().filter(|_| {
                record.time.checked_sub(lasted).ok().is_none_or(|opened| opened < self.until)
            });
        }
        None
    }

    /// For a connection that was opened before the period, and may have been open in it.
    pub fn see_earlier(&mut self, opening: &Entry, outcome: &Entry) {
        let Some((group, _)) = group_of(opening).filter(|_| opening.record.time < self.until)
        else {
            return;
        };
        self.add(group.clone(), opening);
        self.add(group, outcome).flags.insert("began_earlier");
    }

    pub fn rows(mut self) -> Vec<serde_json::Value> {
        #[derive(Serialize)]
        struct Row {
            #[serde(flatten)]
            group: Group,
            #[serde(flatten)]
            totals: Totals,
        }
        for group in self.open.values() {
            self.groups.get_mut(group).map(|it| it.flags.insert("still_open"));
        }
        self.groups
            .into_iter()
            .map(|(group, totals)| serde_json::json!(Row { group, totals }))
            .collect()
    }
}
