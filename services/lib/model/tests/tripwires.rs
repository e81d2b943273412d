//! What trips a tripwire, and what does not.

#![cfg(test)]

use jiff::Timestamp;
use redoubt_model::{
    record::{Record, kind},
    tripwire::{Event, Tripwire, Watch},
};
use serde_json::{Value, json};

fn watch(mut terms: Value) -> Watch {
    terms["name"] = "a".into();
    Watch::new(Tripwire::read_all(&json!([terms])).unwrap().remove(0))
}

fn call(run: &str, tool: &str) -> Record {
    Record {
        run: Some(run.into()),
        ..Record::new("id".into(), Timestamp::UNIX_EPOCH, kind::TOOL, tool)
    }
}

/// The seconds at which it trips.
fn trips(mut watch: Watch, records: Vec<(i64, Record)>) -> Vec<i64> {
    let trips = |(second, record): &(i64, Record)| {
        watch
            .see(&Event {
                recorded: Timestamp::from_second(*second).unwrap(),
                record,
                opening: None,
            })
            .is_some()
    };
    records.into_iter().filter(trips).map(|it| it.0).collect()
}

#[test]
fn denials_count_within_their_window_for_each_run_or_for_the_scope() {
    let records = || {
        [(0, "a"), (20, "a"), (21, "b"), (22, "a"), (23, "b"), (24, "a"), (25, "a")]
            .map(|(at, run)| (at, call(run, "x").denied("default-deny", "")))
            .to_vec()
    };
    assert_eq!(
        trips(watch(json!({ "on": "denials", "count": 3, "within": "10s" })), records()),
        [24]
    );
    assert_eq!(
        trips(
            watch(json!({ "on": "denials", "count": 3, "within": "10s", "per": "scope" })),
            records()
        ),
        [22, 25]
    );
}

#[test]
fn only_a_final_denial_of_the_same_thing_makes_persistence() {
    let tries = [
        ("x", "wait"),
        ("x", "mend"),
        ("x", "wait"),
        ("x", "ask"),
        ("y", "ask"),
        ("x", "give_up"),
        ("x", "ask"),
    ];
    let records = (0..)
        .zip(tries.map(|(tool, advice)| call("a", tool).denied("", "").with("advice", advice)))
        .collect();
    assert_eq!(trips(watch(json!({ "on": "persistence", "count": 2 })), records), [6]);
}

#[test]
fn a_loop_is_the_same_call_with_the_same_arguments() {
    let records = (0..)
        .zip(
            [1, 2, 3, 1, 2, 1]
                .map(|n| call("a", "x").allowed("").opening().with_content(&json!({ "n": n }))),
        )
        .collect();
    assert_eq!(trips(watch(json!({ "on": "loop", "count": 3 })), records), [5]);
}

#[test]
fn a_key_that_would_do_nothing_is_refused() {
    for (terms, said) in [
        (json!({ "on": "denials" }), "needs `count`"),
        (json!({ "on": "denials", "count": 1, "tools": ["a__b"] }), "does not use `tools`"),
        (json!({ "on": "decoy" }), "name the decoys"),
        (json!({ "on": "check", "tools": ["b"], "expect": "result.text == ''" }), "SERVER__NAME"),
        (json!({ "on": "prediction", "escape_probability": 5 }), "at most 0.5"),
        (json!({ "on": "spend", "amount": "5" }), "5.00 USD"),
    ] {
        let mut terms = terms;
        terms["name"] = "a".into();
        assert!(Tripwire::read_all(&json!([terms])).unwrap_err().contains(said), "{said}");
    }
}
