//! The bytes that are hashed for a record, and what is stored beside them.

use jiff::Timestamp;
use redoubt_model::record::Record;
use redoubt_proto::{Columns, Content};
use serde::{Deserialize, Serialize};

pub const VERSION: u64 = 1;
pub const MAX_BYTES: usize = 65_535;
const SALT_BYTES: usize = 32;

/// Stored as JSON exactly as it was hashed, so nothing ever needs a canonical form.
#[derive(Debug, Serialize, Deserialize)]
pub struct Leaf {
    pub v: u64,
    pub index: u64,
    /// The service that sent the record, by its certificate.
    pub sender: String,
    /// When it was stored, by the ledger's clock.
    pub recorded: Timestamp,
    /// Without its content.
    #[serde(flatten)]
    pub record: Record,
    /// Of the salt followed by the content.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content_sha256: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it has format version {0}, which this Redoubt does not support; upgrade Redoubt")]
    Unsupported(u64),
    #[error("it is not a record: {0}")]
    Malformed(#[from] serde_json::Error),
}

impl Leaf {
    pub fn new(index: u64, sender: &str, mut record: Record) -> (Self, Option<Content>) {
        let salted = |body: String| Content {
            salt: rand::random::<[u8; SALT_BYTES]>().to_vec().into(),
            body: body.into(),
        };
        let content = record.content.take().map(salted);
        let content_sha256 = content.as_ref().and_then(content_digest);
        (
            Self {
                v: VERSION,
                index,
                sender: sender.into(),
                recorded: Timestamp::now(),
                record,
                content_sha256,
            },
            content,
        )
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Versioned {
            v: u64,
        }
        match serde_json::from_slice::<Versioned>(bytes)?.v {
            VERSION => Ok(serde_json::from_slice(bytes)?),
            other => Err(Unreadable::Unsupported(other)),
        }
    }

    pub fn columns(&self) -> Columns {
        let record = &self.record;
        Columns {
            sender: self.sender.clone(),
            id: column(&record.id),
            time_micros: record.time.as_microsecond(),
            kind: column(&record.kind),
            scope: record.scope.to_string(),
            run: record.run.as_deref().map(column),
            actor: column(&record.actor),
            target: column(&record.target),
            decision: record.decision.map(|decision| decision.name().to_owned()),
            opens: record.opens,
        }
    }
}

/// Text as a column can hold it. Postgres refuses NUL, and one tool name must not fail a batch.
pub fn column(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

/// `None` for a salt of another length, which would let bytes move between salt and content.
pub fn content_digest(content: &Content) -> Option<String> {
    (content.salt.len() == SALT_BYTES)
        .then(|| redoubt_model::digest([&*content.salt, &content.body].concat()))
}
