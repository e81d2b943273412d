//! One entry in the ledger, as its sender states it.

pub mod kind;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{identity::Role, policy::rule, scope::Scope, text::clip, token::RunToken};

/// Keeps a record far inside the size of a leaf, even if every byte needs escaping.
const MAX_FIELD_BYTES: usize = 1024;
const MAX_REFUSED_CONTENT_BYTES: usize = 8 << 10;
const MAX_DETAIL_BYTES: usize = 24 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Allow,
    Deny,
    Pending,
}

impl Decision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Pending => "pending",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Unique for its sender. A resent record is stored once.
    pub id: String,
    /// When it happened, by the sender's clock.
    pub time: Timestamp,
    pub kind: String,
    pub scope: Scope,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// The person behind it. For a crossing, whoever launched the run.
    pub actor: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approved_by: Option<String>,
    pub target: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decision: Option<Decision>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// An effect follows, and with it an outcome.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub opens: bool,
    /// In an outcome, the id of the record that it closes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub of: Option<String>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub detail: Map<String, Value>,
    /// Arguments and the like. The ledger keeps it beside the leaf, so that it can be erased.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
}

impl Record {
    pub fn new(id: String, time: Timestamp, kind: &str, target: &str) -> Self {
        Self {
            id,
            time,
            kind: kind.to_owned(),
            scope: Scope::ALL,
            run: None,
            actor: String::new(),
            signed_by: None,
            approved_by: None,
            target: bounded(target),
            decision: None,
            rule: None,
            opens: false,
            of: None,
            detail: Map::new(),
            content: None,
        }
    }

    pub fn by(self, actor: &str, scope: &Scope) -> Self {
        Self { actor: bounded(actor), scope: scope.clone(), ..self }
    }

    pub fn in_run(self, token: &RunToken) -> Self {
        let record = Self {
            run: Some(token.run.clone()),
            signed_by: Some(token.signed_by.clone()),
            ..self.by(&token.launched_by, &token.scope)
        };
        if token.unsandboxed.is_some() { record.with("sandboxed", false) } else { record }
    }

    /// Names the span that the record is made in, if there is one.
    pub fn traced(self, traceparent: Option<String>) -> Self {
        match traceparent {
            Some(traceparent) => self.with(TRACEPARENT, traceparent),
            None => self,
        }
    }

    pub fn traceparent(&self) -> Option<&str> {
        self.detail.get(TRACEPARENT)?.as_str()
    }

    pub fn is_crossing(&self) -> bool {
        [kind::TOOL, kind::RESOURCE, kind::PROMPT, kind::EGRESS].contains(&&*self.kind)
    }

    /// Whether it refuses a crossing for something that the agent did. A rate, a freeze, a shadow's
    /// write, or an outage of Redoubt's own is not that.
    pub fn is_agents_denial(&self) -> bool {
        let is_passing = self.detail.get("advice").is_some_and(|it| it == "wait")
            || matches!(
                self.rule.as_deref(),
                Some(rule::FREEZE | rule::DOOR_UNAVAILABLE | rule::SHADOW)
            );
        self.is_crossing() && self.decision == Some(Decision::Deny) && !is_passing
    }

    /// How many times it happened. Only a count of refusals stands for more than one.
    pub fn times(&self) -> u64 {
        let count = self.detail.get(COUNT).filter(|_| self.decision == Some(Decision::Deny));
        count.and_then(Value::as_u64).unwrap_or(1)
    }

    /// In billionths of a dollar: what an outcome was charged, or what a hold expired as.
    pub fn cost(&self) -> Option<u64> {
        self.detail
            .get("cost_nano_usd")
            .or_else(|| self.detail.get("spent")?.get("spend"))?
            .as_u64()
    }

    pub fn allowed(self, rule: &str) -> Self {
        Self { decision: Some(Decision::Allow), rule: Some(bounded(rule)), ..self }
    }

    /// By the role of whoever asked.
    pub fn allowed_as(self, role: Role) -> Self {
        self.allowed(&format!("role[{role}]"))
    }

    pub fn denied(self, rule: &str, reason: &str) -> Self {
        Self { decision: Some(Decision::Deny), rule: Some(bounded(rule)), opens: false, ..self }
            .with("reason", bounded(reason))
    }

    pub fn opening(self) -> Self {
        Self { opens: true, ..self }
    }

    /// Adds a detail. One that would crowd the leaf is replaced by its digest.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.add(key, value);
        self
    }

    /// The same, in place.
    pub fn add(&mut self, key: &str, value: impl Into<Value>) {
        let mut value = value.into();
        if self.detail.values().chain([&value]).map(crate::json::length).sum::<usize>()
            > MAX_DETAIL_BYTES
        {
            let text = value.to_string();
            value = serde_json::json!({ "too_large": text.len(), "sha256": crate::digest(text) });
        }
        self.detail.insert(key.to_owned(), value);
    }

    pub fn with_content(self, content: &Value) -> Self {
        Self { content: Some(content.to_string()), ..self }
    }

    /// For a refusal, which costs its sender nothing and so must not be able to fill the disk.
    pub fn abridged(mut self) -> Self {
        let Some(whole) = self.content.take_if(|content| content.len() > MAX_REFUSED_CONTENT_BYTES)
        else {
            return self;
        };
        self.with_content(&clip(&whole, MAX_REFUSED_CONTENT_BYTES).into())
            .with("content_bytes", whole.len())
    }

    /// Its id follows from this record's, so only the first outcome offered is stored.
    pub fn outcome(&self, time: Timestamp, result: &str) -> Self {
        Self {
            scope: self.scope.clone(),
            run: self.run.clone(),
            actor: self.actor.clone(),
            signed_by: self.signed_by.clone(),
            of: Some(self.id.clone()),
            ..Self::new(format!("{}{OUTCOME_SUFFIX}", self.id), time, kind::OUTCOME, &self.target)
        }
        .with("result", result)
    }
}

/// The result of an effect that was recorded, or may have been, and then did not happen.
pub const NOT_STARTED: &str = "not_started";
pub const TRACEPARENT: &str = "traceparent";
/// The detail that names the secrets whose placeholders a crossing holds, wherever it was going.
pub const PLACEHOLDERS: &str = "placeholders";
/// The detail of a refusal that stands for that many.
pub const COUNT: &str = "count";
pub const OUTCOME_SUFFIX: &str = ".outcome";

fn bounded(text: &str) -> String {
    clip(text, MAX_FIELD_BYTES).into_owned()
}
