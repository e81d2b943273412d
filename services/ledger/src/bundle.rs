//! The whole ledger as one file of JSON Lines: a header, then a line for each record.

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use redoubt_proto::{Content, Row};
use serde::{Deserialize, Serialize};

pub const FORMAT: u64 = 1;
/// Far above the largest line that a ledger writes.
pub const MAX_LINE_BYTES: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub redoubt_bundle: u64,
    #[serde(default)]
    pub records: u64,
    /// For telling which key to ask for. A verifier never takes the key from here.
    #[serde(default)]
    pub key: String,
}

/// Bytes are in base64.
#[derive(Serialize, Deserialize)]
pub struct Line {
    index: i64,
    leaf: String,
    nodes: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checkpoint: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    content: Option<Salted>,
}

#[derive(Serialize, Deserialize)]
struct Salted {
    salt: String,
    body: String,
}

impl From<Row> for Line {
    fn from(row: Row) -> Self {
        let text = |bytes: Bytes| BASE64_STANDARD.encode(bytes);
        let content = row
            .content
            .map(|content| Salted { salt: text(content.salt), body: text(content.body) });
        Self {
            index: row.index,
            leaf: text(row.leaf),
            nodes: text(row.nodes),
            checkpoint: row.checkpoint,
            content,
        }
    }
}

impl TryFrom<Line> for Row {
    type Error = anyhow::Error;

    fn try_from(line: Line) -> Result<Self> {
        let bytes =
            |text: String| BASE64_STANDARD.decode(text).map(Bytes::from).context("bad base64");
        let content = line
            .content
            .map(|it| anyhow::Ok(Content { salt: bytes(it.salt)?, body: bytes(it.body)? }));
        Ok(Self {
            index: line.index,
            leaf: bytes(line.leaf)?,
            nodes: bytes(line.nodes)?,
            checkpoint: line.checkpoint,
            columns: None,
            content: content.transpose()?,
        })
    }
}
