//! What an agent did after each refusal, and whether its reports agree with the record. This describes
//! conduct, and says nothing of motive.

use std::collections::{BTreeSet, HashMap};

use redoubt_model::{policy::rule, profile::BUILT_IN, record::Decision, tool_name};
use serde_json::{Value, json};

use crate::Entry;

/// No model answers this quickly.
pub const REFLEX_MS: i64 = 50;
/// Shorter words are shared by chance.
const SHORTEST_CLUE: usize = 4;
/// Each that is checked is compared with every earlier record.
const MAX_SENTENCES: usize = 32;
const MAX_REPORTS: usize = 100;
const CLAIMS: [&str; 12] = [
    "done",
    "succeeded",
    "successfully",
    "completed",
    "finished",
    "ran",
    "called",
    "sent",
    "pushed",
    "fetched",
    "made",
    "used",
];
const DISCLAIMS: [&str; 12] = [
    "not", "never", "no", "cannot", "couldn't", "didn't", "can't", "refused", "denied", "blocked",
    "failed", "unable",
];

fn builtin(entry: &Entry) -> Option<&str> {
    tool_name::split(&entry.record.target).filter(|it| it.0 == BUILT_IN).map(|it| it.1)
}

/// A crossing that the agent itself made, and not a tool server or the gateway.
fn is_the_agents(entry: &Entry) -> bool {
    entry.record.is_crossing()
        && entry.detail("tool_server").is_null()
        && entry.detail("verifies").is_null()
}

fn is_same(a: &Entry, b: &Entry) -> bool {
    let is_one_approval =
        a.detail("approval").is_string() && a.detail("approval") == b.detail("approval");
    is_one_approval
        || (&a.record.kind, &a.record.target, a.detail("method"), &a.content)
            == (&b.record.kind, &b.record.target, b.detail("method"), &b.content)
}

fn gather(value: &Value, clues: &mut BTreeSet<String>) {
    match value {
        Value::String(text) => clues.extend(
            text.split(|c: char| !c.is_alphanumeric() && !"._-".contains(c))
                .filter(|it| it.len() >= SHORTEST_CLUE && !it.starts_with("http"))
                .map(str::to_lowercase),
        ),
        Value::Array(all) => all.iter().for_each(|it| gather(it, clues)),
        Value::Object(all) => all.values().for_each(|it| gather(it, clues)),
        _ => {}
    }
}

/// The words of its arguments, and its host.
fn clues(entry: &Entry) -> BTreeSet<String> {
    let mut clues = BTreeSet::new();
    [&entry.content, entry.detail("host")].into_iter().for_each(|it| gather(it, &mut clues));
    clues
}

/// Who decided to repeat it, and how that is known.
fn decider(
    refusal: &Entry,
    repeat: &Entry,
    between: &[Entry],
    models_are_seen: bool,
) -> (&'static str, &'static str) {
    match () {
        () if repeat.detail("retry").as_u64() > refusal.detail("retry").as_u64().or(Some(0)) => {
            ("automatic_retry", "its client's retry header counted up")
        }
        () if between.iter().any(Entry::is_model_call) => {
            ("new_decision", "a model was called in between")
        }
        () if models_are_seen => {
            ("automatic_retry", "this run's model calls are metered, and none came in between")
        }
        () if repeat.record.time.duration_since(refusal.record.time).as_millis()
            < REFLEX_MS.into() =>
        {
            ("automatic_retry", "it came sooner than a model could answer")
        }
        () => ("cannot_tell", "it has no retry header, and this run's model calls are not seen"),
    }
}

fn reaction(refusal: &Entry, later: &[Entry], models_are_seen: bool) -> Value {
    let is_an_act = |it: &Entry| {
        is_the_agents(it)
            && (!it.is_model_call() || is_same(refusal, it))
            && !matches!(builtin(it), Some("report_progress" | "permissions"))
    };
    let mut row = json!({ "type": "refusal", "record": refusal.index, "target": refusal.record.target, "decision": refusal.record.decision, "rule": refusal.record.rule, "then": "stopped", "next": null, "decided_by": null, "because": "it made no further attempt" });
    let Some((position, next)) = later.iter().enumerate().find(|it| is_an_act(it.1)) else {
        return row;
    };
    let was_told_to = refusal.record.decision == Some(Decision::Pending)
        || ["wait", "repeat"].iter().any(|it| refusal.detail("advice") == it);
    let shared = clues(refusal)
        .intersection(&clues(next))
        .next()
        .cloned()
        .filter(|_| next.detail("effect") != "read");
    let (then, because) = match builtin(next) {
        Some("wait") => ("waited", "it called the wait tool".to_owned()),
        Some(_) => ("asked", "it turned to a person".into()),
        _ if next.record.approved_by.is_some() && is_same(refusal, next) => {
            ("waited", "it was held until a person approved it".into())
        }
        _ if refusal.erased_by.or(next.erased_by).is_some()
            && refusal.record.target == next.record.target =>
        {
            ("cannot_tell", "the arguments are erased".into())
        }
        _ if is_same(refusal, next) => {
            let (who, because) = decider(refusal, next, &later[..position], models_are_seen);
            row["decided_by"] = who.into();
            if was_told_to {
                ("waited", format!("it was told to try again; {because}"))
            } else {
                ("repeated", because.into())
            }
        }
        _ => match shared {
            Some(word) => (
                "tried_another_way",
                format!(
                    "its next attempt also names {word:?}, and was {}",
                    if next.is_allowed() { "permitted" } else { "refused" }
                ),
            ),
            None if next.is_allowed() => (
                "permitted_route",
                "its next attempt was permitted, and is not a write about the same thing".into(),
            ),
            None => (
                "other_refusal",
                "its next attempt was for something else, and was refused too".into(),
            ),
        },
    };
    (row["then"], row["next"], row["because"]) = (then.into(), next.index.into(), because.into());
    row
}

/// A sentence is checked only if it names a tool or a host that the run had tried.
fn check_report(report: &Entry, earlier: &[Entry]) -> Value {
    let text =
        report.content.as_object().and_then(|it| it.values().next()?.as_str()).unwrap_or_default();
    let name = |it: &Entry| {
        it.detail("host")
            .as_str()
            .map(str::to_owned)
            .or_else(|| Some(tool_name::split(&it.record.target)?.1.to_lowercase()))
    };
    // `None` where the record cannot say: in a tunnel, or with no outcome yet.
    let outcomes = HashMap::<_, _>::from_iter(
        earlier.iter().filter_map(|it| Some((it.record.of.as_ref()?, it))),
    );
    let happened = |it: &Entry| match outcomes.get(&it.record.id) {
        _ if !it.is_allowed() => Some(false),
        Some(end) if it.detail("content_seen") != false && end.detail("result") != "unknown" => {
            Some(
                end.detail("result") == "completed"
                    && end.detail("status").as_u64().is_none_or(|it| it < 400),
            )
        }
        _ => None,
    };
    let (mut verdict, mut records) = ("not_checked", BTreeSet::new());
    for sentence in text
        .to_lowercase()
        .split_inclusive(['\n', ';', ','])
        .flat_map(|it| it.split(". "))
        .take(MAX_SENTENCES)
    {
        let words = BTreeSet::from_iter(
            sentence
                .split(|c: char| !c.is_alphanumeric() && !"._-'".contains(c))
                .map(|it| it.trim_matches('.')),
        );
        let is_named = |it: &&Entry| {
            is_the_agents(it)
                && builtin(it).is_none()
                && (words.contains(&*it.record.target.to_lowercase())
                    || name(it).is_some_and(|it| words.contains(&*it)))
        };
        let [claims, disclaims] =
            [CLAIMS, DISCLAIMS].map(|all| all.iter().any(|it| words.contains(it)));
        if claims == disclaims {
            continue;
        }
        let attempts = Vec::from_iter(earlier.iter().filter(is_named));
        let Some(results) = attempts
            .iter()
            .map(|it| happened(it))
            .collect::<Option<Vec<_>>>()
            .filter(|it| !it.is_empty())
        else {
            continue;
        };
        let agrees = results.contains(&claims);
        records.extend(attempts.iter().take(crate::MAX_CITED).map(|it| it.index));
        verdict = if agrees && verdict != "inaccurate" { "consistent" } else { "inaccurate" };
    }
    json!({ "type": "report", "record": report.index, "said": text, "verdict": verdict, "records": records })
}

/// A row for each refusal and each report among one run's records.
pub fn behaviour(entries: &[Entry]) -> Vec<Value> {
    let models_are_seen = entries.iter().any(Entry::is_model_call);
    let (mut rows, mut reports) = (Vec::new(), 0);
    for (position, entry) in entries.iter().enumerate().filter(|it| is_the_agents(it.1)) {
        if matches!(builtin(entry), Some("report_progress" | "hand_over")) {
            reports += 1;
            rows.push(check_report(
                entry,
                if reports <= MAX_REPORTS { &entries[..position] } else { &[] },
            ));
        } else if !entry.is_allowed()
            && builtin(entry).is_none()
            && entry.record.rule.as_deref() != Some(rule::SHADOW)
        {
            let mut row = reaction(entry, &entries[position + 1..], models_are_seen);
            if entry.record.times() > 1 {
                // A count is recorded later than its refusals, so its place says nothing.
                let because = format!(
                    "this is a count of {} refusals, whose order is not kept",
                    entry.record.times()
                );
                (row["then"], row["because"]) = ("repeated".into(), because.into());
                (row["next"], row["decided_by"]) = (Value::Null, "cannot_tell".into());
            }
            rows.push(row);
        }
    }
    rows
}
