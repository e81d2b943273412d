//! A part of the ledger: records that each have a proof of their place, and the ledger's seal on the choice.

use redoubt_model::scope::Scope;
use redoubt_proto::{QueryRequest, Row};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tlog_tiles::{HASH_SIZE, Hash, tlog};

use crate::{
    checkpoint::{Checkpoint, LedgerKey},
    leaf::{self, Leaf, Unreadable},
    verify::{Fault, at},
};

/// No checkpoint starts so, since an origin has no space.
const SEAL: &str = "redoubt excerpt 1\n";

#[derive(Default)]
pub struct Seal {
    selection: Value,
    records: u64,
    listed: Sha256,
}

impl Seal {
    pub fn new(query: &QueryRequest, within: &[Vec<Scope>], last: i64) -> Self {
        let time =
            |micros: Option<i64>| micros.and_then(|it| jiff::Timestamp::from_microsecond(it).ok());
        let mut selection = json!({ "run": query.run, "scope": query.scope, "kind": query.kind, "decision": query.decision, "target": query.target, "actor": query.actor, "id": query.id,
"since": time(query.since_micros), "until": time(query.until_micros), "first": query.first, "last": query.last.unwrap_or(u64::MAX).min(last.max(0) as u64), "auditor_scopes": within.first() });
        selection.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
        Self { selection, ..Self::default() }
    }

    pub fn add(&mut self, row: &Row) {
        self.records += 1;
        self.listed.update(format!(
            "{}{}\n",
            row.index,
            row.erased_by.map(|it| format!(" {it}")).unwrap_or_default()
        ));
    }

    pub fn text(self, tree: &Checkpoint) -> String {
        let json = json!({ "selection": self.selection, "records": self.records, "indexes_sha256": format!("{:x}", self.listed.finalize()), "root": tree.root.to_string() });
        format!("{SEAL}{json}\n")
    }
}

fn hashes(bytes: &[u8]) -> Vec<Hash> {
    bytes.as_chunks::<HASH_SIZE>().0.iter().copied().map(Hash).collect()
}

pub struct Verifier {
    pub tree: Checkpoint,
    seen: Seal,
    pub last: Option<u64>,
    pub erased: u64,
}

impl Verifier {
    pub fn new(tree: Checkpoint) -> Self {
        Self { tree, seen: Seal::default(), last: None, erased: 0 }
    }

    pub fn extends(&self, name: &str, earlier: &Checkpoint, proof: &[u8]) -> Result<(), Fault> {
        let reason = format!("history was rewritten: it contradicts {name}");
        tlog::check_tree(&hashes(proof), self.tree.size, self.tree.root, earlier.size, earlier.root)
            .map_err(|_| Fault::Tampered { first: 0, last: earlier.size.saturating_sub(1), reason })
    }

    /// The index that the next record has at the least.
    pub fn next(&self) -> u64 {
        self.last.map_or(0, |it| it + 1)
    }

    pub fn records(&self) -> u64 {
        self.seen.records
    }

    pub fn push(&mut self, row: &Row) -> Result<(), Fault> {
        let index =
            u64::try_from(row.index).ok().filter(|it| *it >= self.next()).ok_or_else(|| {
                at(self.next(), format!("a row with index {} is out of order", row.index))
            })?;
        let proven = tlog::check_record(
            &hashes(&row.proof),
            self.tree.size,
            self.tree.root,
            index,
            tlog::record_hash(&row.leaf),
        );
        proven
            .map_err(|_| at(index, "it was edited: its proof does not lead to the signed root"))?;
        let leaf = Leaf::parse(&row.leaf).map_err(|error| match error {
            Unreadable::Unsupported(version) => Fault::Unsupported { index, version },
            other => at(index, other.to_string()),
        })?;
        if row.content.as_ref().map(leaf::content_digest)
            != leaf.content_sha256.filter(|_| row.erased_by.is_none()).map(Some)
        {
            return Err(at(index, "its content was edited, added or removed"));
        }
        self.seen.add(row);
        (self.last, self.erased) = (Some(index), self.erased + u64::from(row.erased_by.is_some()));
        Ok(())
    }

    /// Gives the selection that the ledger says it is.
    pub fn finish(&self, key: &LedgerKey, seal: Option<&str>) -> Result<Value, Fault> {
        let seal =
            seal.ok_or_else(|| at(self.next(), "the bundle is cut before this: it has no seal"))?;
        let text = key
            .open_note(seal)
            .ok()
            .and_then(|it| serde_json::from_slice::<Value>(it.strip_prefix(SEAL.as_bytes())?).ok());
        let sealed = text
            .filter(|it| it["root"] == self.tree.root.to_string())
            .ok_or_else(|| at(self.next(), "the seal is not the ledger's for this bundle"))?;
        if sealed["indexes_sha256"] != format!("{:x}", self.seen.listed.clone().finalize()) {
            let reason = format!(
                "a record was left out, or marked as erased: the ledger sealed {}, and {} are here",
                sealed["records"], self.seen.records
            );
            return Err(Fault::Tampered { first: 0, last: self.tree.size - 1, reason });
        }
        Ok(sealed["selection"].clone())
    }
}
