//! Answers an auditor's questions from records. It reads nothing itself, and believes no workload.

pub mod behaviour;
pub mod files;
pub mod formats;
pub mod outbound;
pub mod page;
pub mod report;

use jiff::Timestamp;
use redoubt_model::record::{Decision, Record};
use serde_json::{Value, json};

/// How many records one answer names.
const MAX_CITED: usize = 50;

/// A record, as the ledger holds it.
pub struct Entry {
    pub index: u64,
    pub sender: String,
    pub recorded: Timestamp,
    pub record: Record,
    /// Null if it has none, or no longer has.
    pub content: Value,
    /// The index of the record of its content's erasure.
    pub erased_by: Option<u64>,
}

impl Entry {
    pub fn is_model_call(&self) -> bool {
        self.is_allowed() && self.detail("model").is_string()
    }

    pub fn detail(&self, key: &str) -> &Value {
        self.record.detail.get(key).unwrap_or(&Value::Null)
    }

    pub fn is_allowed(&self) -> bool {
        self.record.decision == Some(Decision::Allow)
    }

    /// As `audit log` prints it.
    pub fn to_json(&self) -> Value {
        let record = &self.record;
        json!({ "index": self.index, "time": record.time, "kind": record.kind, "scope": record.scope, "run": record.run,
"actor": record.actor, "target": record.target, "decision": record.decision, "rule": record.rule, "approved_by": record.approved_by,
"signed_by": record.signed_by, "sender": self.sender, "recorded": self.recorded, "id": record.id, "of": record.of,
"detail": record.detail, "content": self.content, "erased_by": self.erased_by })
    }
}
