//! A record for a spreadsheet, and for a SIEM.

use redoubt_model::{
    record::{Decision, kind},
    text::inert,
};
use serde_json::{Value, json};

use crate::Entry;

pub const CSV_COLUMNS: [&str; 14] = [
    "index",
    "time",
    "kind",
    "scope",
    "run",
    "actor",
    "target",
    "decision",
    "rule",
    "approved_by",
    "signed_by",
    "erased_by",
    "detail",
    "content",
];
const OCSF_VERSION: &str = "1.3.0";

/// A spreadsheet runs a cell that starts as a formula does, so such a one gets an apostrophe first.
fn cell(value: &Value) -> String {
    let text = inert(&match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    });
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) {
        "'"
    } else {
        ""
    };
    format!("\"{guard}{}\"", text.replace('"', "\"\""))
}

pub fn csv(entry: &Entry) -> String {
    let json = entry.to_json();
    CSV_COLUMNS.map(|it| cell(&json[it])).join(",")
}

/// A connection is OCSF's Network Activity, and all else its API Activity. `unmapped` has the whole record.
pub fn ocsf(entry: &Entry) -> Value {
    const OTHER: u32 = 99;
    let (record, is_denied) = (&entry.record, entry.record.decision == Some(Decision::Deny));
    let is_connection = record.kind == kind::EGRESS;
    let (category, class, activity) = match () {
        () if !is_connection => (6, 6003, OTHER),
        () if is_denied => (4, 4001, 5),
        () => (4, 4001, 1),
    };
    let status = match (record.decision, entry.detail("result").as_str()) {
        (Some(Decision::Allow), _) | (_, Some("completed")) => 1,
        (Some(Decision::Deny), _) | (_, Some("failed")) => 2,
        (_, Some("unknown")) => 0,
        _ => OTHER,
    };
    let severity = match &*record.kind {
        kind::EMERGENCY_FREEZE | kind::ALERT => 4,
        _ if is_denied => 2,
        _ => 1,
    };
    let mut event = json!({
    "category_uid": category, "class_uid": class, "activity_id": activity, "type_uid": class * 100 + activity, "severity_id": severity,
    "time": record.time.as_millisecond(), "status_id": status, "status_detail": record.rule.as_deref().or(entry.detail("result").as_str()).unwrap_or_default(),
    "message": format!("{} {}", record.kind, inert(&record.target)), "src_endpoint": { "name": record.run.as_ref().unwrap_or(&entry.sender) },
    "metadata": { "version": OCSF_VERSION, "uid": format!("{}/{}", entry.sender, record.id), "sequence": entry.index, "logged_time": entry.recorded.as_millisecond(), "product": { "name": "Redoubt", "vendor_name": "Redoubt" } },
    "unmapped": entry.to_json(),
    });
    if is_connection {
        event["dst_endpoint"] = json!({ "name": record.target });
    } else {
        (event["activity_name"], event["actor"]) =
            (json!(record.kind), json!({ "user": { "name": record.actor } }));
        (event["api"], event["resources"]) = (
            json!({ "operation": record.kind, "service": { "name": entry.sender } }),
            json!([{ "name": record.target }]),
        );
    }
    event
}
