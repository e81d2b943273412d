//! The ledger, or a part of it, as one file of JSON Lines: a header, a line for each record, and for a
//! part its seal.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use redoubt_proto::{Content, Row, export_response::Head};
use serde::{Deserialize, Serialize};

/// A whole ledger with nothing erased, which every Redoubt reads; and any other bundle.
pub const PLAIN_FORMAT: u64 = 1;
pub const FORMAT: u64 = 2;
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cosigned: Vec<String>,
    /// For a part: the checkpoint that its proofs lead to, and by size, the proofs that it extends others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    consistency: BTreeMap<u64, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Trailer {
    pub seal: String,
}

impl Header {
    pub fn new(head: &Head, key: &str) -> Self {
        let is_plain = head.checkpoint.is_none() && !head.has_erasures;
        Self {
            redoubt_bundle: if is_plain { PLAIN_FORMAT } else { FORMAT },
            records: head.size,
            key: key.into(),
            cosigned: head.cosigned.clone(),
            checkpoint: head.checkpoint.clone(),
            consistency: head
                .consistency
                .iter()
                .map(|(size, proof)| (*size, BASE64_STANDARD.encode(proof)))
                .collect(),
        }
    }

    pub fn proof_from(&self, size: u64) -> Option<Vec<u8>> {
        Some(BASE64_STANDARD.decode(self.consistency.get(&size)?).unwrap_or_default())
    }
}

/// Bytes are in base64.
#[derive(Serialize, Deserialize)]
pub struct Line {
    index: i64,
    leaf: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    nodes: String,
    /// In a part: its place among the lines, from 0, which shows where one is missing; and its proof.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<u64>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    proof: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    erased_by: Option<u64>,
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
            place: None,
            proof: text(row.proof),
            erased_by: row.erased_by,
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
            proof: bytes(line.proof)?,
            erased_by: line.erased_by,
            checkpoint: line.checkpoint,
            columns: None,
            content: content.transpose()?,
        })
    }
}
