//! What a run did to its files, from its `files` and `workspace` records.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use redoubt_model::record::kind;
use serde_json::{Map, Value, json};

use crate::{Entry, MAX_CITED};

/// Of each list in a report. The records have the rest.
const MAX_LISTED: usize = 200;
const COLUMNS: [&str; 5] = ["path", "change", "held", "before", "after"];

/// The keys of a row, in the order to show them. By the alphabet, a file's digests would come before its path.
pub fn columns(row: &Map<String, Value>) -> Vec<&str> {
    let mut keys = Vec::from_iter(row.keys().map(String::as_str));
    if row.contains_key("change") {
        keys.sort_by_key(|key| COLUMNS.iter().position(|own| own == key).unwrap_or(COLUMNS.len()));
    }
    keys
}

fn is_undo(entry: &Entry) -> bool {
    entry.record.kind == kind::WORKSPACE && entry.detail("action") == "undo"
}

fn number(entry: &Entry, key: &str) -> u64 {
    entry.detail(key).as_u64().unwrap_or(0)
}

/// A few words for a list of records, from details that outlast an erasure.
pub fn in_brief(entry: &Entry) -> Option<String> {
    if is_undo(entry) {
        return Some(format!("undo: {} put back", number(entry, "changes")));
    }
    (entry.record.kind == kind::FILES).then(|| {
        format!("{} changed, {} held back", number(entry, "changed"), number(entry, "held"))
    })
}

fn listed<'a>(entry: &'a Entry, key: &str) -> &'a [Value] {
    entry.content[key].as_array().map(Vec::as_slice).unwrap_or_default()
}

pub(crate) struct Files<'a> {
    lists: Vec<&'a Entry>,
    /// Held changes that were asked for or discarded, and a shadow's.
    reviews: Vec<&'a Entry>,
    undos: Vec<&'a Entry>,
}

impl<'a> Files<'a> {
    pub fn of(entries: &'a [Entry]) -> Self {
        let lists = Vec::from_iter(entries.iter().filter(|it| it.record.kind == kind::FILES));
        let (undos, reviews): (Vec<&Entry>, Vec<&Entry>) = entries
            .iter()
            .filter(|it| it.record.kind == kind::WORKSPACE)
            .partition(|it| is_undo(it));
        Self { lists, reviews, undos }
    }

    pub fn cited(&self) -> Vec<&'a Entry> {
        self.lists.iter().chain(&self.reviews).chain(&self.undos).copied().collect()
    }

    pub fn answer(&self) -> Value {
        let workspace = self.lists.first().map(|it| it.record.target.as_str());
        let sum =
            |key: &str| self.lists.iter().map(|it| number(it, key)).fold(0, u64::saturating_add);
        let mut files: Vec<(&String, &Value)> = Vec::new();
        for entry in &self.lists {
            files.extend(listed(entry, "files").iter().map(|file| (&entry.record.target, file)));
        }
        // What was held back is what an auditor looks for, so it must not be crowded out.
        files.sort_by_key(|(_, file)| file["held"] != true);
        let rows = files.iter().take(MAX_LISTED).map(|(folder, file)| {
            let path = file["path"].as_str().unwrap_or_default();
            let from = if workspace == Some(folder.as_str()) { "" } else { folder.as_str() };
            json!({ "path": Path::new(from).join(path).to_string_lossy(), "change": file["change"], "held": file["held"] == true, "before": file["before"], "after": file["after"] })
        });
        let folders = self.lists.iter().flat_map(|it| listed(it, "output_folders"));
        let folders = BTreeSet::from_iter(folders.filter_map(Value::as_str));
        let undone = self.undos.iter().take(MAX_CITED).map(|it| {
            json!({ "by": it.record.actor, "changes": it.detail("changes"), "time": it.record.time })
        });
        let reviewed = self.reviewed();
        let left_out = [files.len(), reviewed.len()].map(|all| all.saturating_sub(MAX_LISTED));
        json!({
            "workspace": workspace,
            "counts": workspace.map(|_| json!({ "changed": sum("changed"), "held": sum("held") })),
            "files": Vec::from_iter(rows),
            "more_in_the_records": Some(left_out[0] + left_out[1]).filter(|more| *more > 0),
            "output_folders": Vec::from_iter(folders.into_iter().take(MAX_CITED)),
            "reviewed": Vec::from_iter(reviewed.into_iter().take(MAX_LISTED)),
            "undone": Vec::from_iter(undone),
        })
    }

    /// A change that was held has a record for each time that it was asked for, and the last one stands.
    fn reviewed(&self) -> Vec<Value> {
        let mut latest = BTreeMap::new();
        for entry in &self.reviews {
            for it in listed(entry, "changes") {
                let row = json!({ "path": it["path"], "change": it["change"], "decision": entry.record.decision });
                latest.insert((entry.record.target.as_str(), it["path"].as_str()), row);
            }
        }
        latest.into_values().collect()
    }

    /// Each thing that the records cannot say, with whether that is so for this run.
    pub fn unknown(&self, is_reviewed: bool, may_write: bool) -> [(&'static str, bool); 4] {
        let is_copy = is_reviewed || !self.reviews.is_empty();
        let has_whole_review = self.reviews.iter().any(|it| {
            it.content["changes"].is_array() && it.content["more_in_redoubt_diff"].is_null()
        });
        [
            (
                "No changed file is on record: it changed none, has not ended, or ran where files are not recorded.",
                self.lists.is_empty() && may_write && !is_copy,
            ),
            (
                "What it changed in its copy of the workspace is not all here: it was never applied, was too large, or is erased.",
                self.lists.is_empty() && is_copy && !has_whole_review,
            ),
            (
                "Some files are counted and not listed, since their record's content is erased or withheld.",
                self.lists.iter().any(|it| !it.content["files"].is_array()),
            ),
            (
                "The files in its folders of build output are not recorded.",
                self.lists.iter().any(|it| !listed(it, "output_folders").is_empty()),
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use redoubt_model::record::Record;

    use super::*;

    fn entry(kind: &str, detail: &[(&str, Value)], content: Value) -> Entry {
        let recorded = Timestamp::UNIX_EPOCH;
        let mut record = Record::new("id".into(), recorded, kind, "/work");
        detail.iter().for_each(|(key, value)| record.add(key, value.clone()));
        Entry { index: 0, sender: "runner".into(), recorded, record, content, erased_by: None }
    }

    #[test]
    fn the_list_is_bounded_with_what_was_held_first_and_an_erased_record_still_counts() {
        let file = |place: usize| json!({ "path": place.to_string(), "change": "added", "after": "ab", "held": place == 299 });
        let content = json!({ "files": Vec::from_iter((0..300).map(file)) });
        let entries = [
            entry(kind::FILES, &[("changed", json!(299)), ("held", json!(1))], content),
            entry(kind::FILES, &[("changed", json!(5)), ("held", json!(0))], Value::Null),
            entry(
                kind::WORKSPACE,
                &[("action", json!("undo")), ("changes", json!(2))],
                Value::Null,
            ),
        ];
        let files = Files::of(&entries);
        let answer = files.answer();
        assert_eq!(answer["counts"], json!({ "changed": 304, "held": 1 }));
        assert_eq!(answer["files"][0]["path"], "299");
        assert_eq!(answer["more_in_the_records"], 100);
        assert_eq!(answer["undone"][0]["changes"], 2);
        assert_eq!(columns(answer["files"][0].as_object().unwrap()), COLUMNS);
        assert_eq!(files.unknown(false, true).map(|it| it.1), [false, false, true, false]);
    }
}
