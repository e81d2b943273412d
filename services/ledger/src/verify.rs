//! Checks a ledger row by row, trusting only a public key and any checkpoints that were kept
//! elsewhere. All that it remembers is the index of each erased record until it meets that erasure.

use std::collections::BTreeMap;

use redoubt_model::record::kind;
use redoubt_proto::Row;
use tlog_tiles::HASH_SIZE;

use crate::{
    checkpoint::{Checkpoint, LedgerKey},
    leaf::{self, Leaf, Unreadable},
    tree::Edge,
};

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The first bad record is one of `first..=last`. Those differ only when hashes were forged to
    /// match, so that nothing but a checkpoint shows it.
    #[error("{}: {reason}", span(*first, *last))]
    Tampered { first: u64, last: u64, reason: String },
    /// The tree is sound, but this Redoubt cannot read all that it holds.
    #[error("record {index}: {}", Unreadable::Unsupported(*version))]
    Unsupported { index: u64, version: u64 },
}

const UNRECORDED: &str = "its content was removed, and no record of an erasure lists it";

fn span(first: u64, last: u64) -> String {
    if first == last { format!("record {first}") } else { format!("records {first} to {last}") }
}

pub fn at(index: u64, reason: impl Into<String>) -> Fault {
    Fault::Tampered { first: index, last: index, reason: reason.into() }
}

pub struct Verifier {
    key: LedgerKey,
    /// Each with the name of where it was kept.
    earlier: Vec<(String, Checkpoint)>,
    edge: Edge,
    latest: Option<Checkpoint>,
    unsupported: Option<Fault>,
    /// By the index of the record that must list them.
    erased: BTreeMap<u64, Vec<u64>>,
}

impl Verifier {
    pub fn new(key: LedgerKey, earlier: Vec<(String, Checkpoint)>) -> Self {
        Self {
            key,
            earlier,
            edge: Edge::default(),
            latest: None,
            unsupported: None,
            erased: BTreeMap::new(),
        }
    }

    fn signed_size(&self) -> u64 {
        self.latest.as_ref().map_or(0, |latest| latest.size)
    }

    pub fn push(&mut self, row: &Row) -> Result<(), Fault> {
        let index = self.edge.size();
        if row.index < index as i64 {
            return Err(at(
                row.index.max(0) as u64,
                format!("a row was added with index {}", row.index),
            ));
        }
        if row.index > index as i64 {
            return Err(at(index, format!("it is missing; the next row has index {}", row.index)));
        }
        let nodes = self.edge.append(&row.leaf).map_err(|error| at(index, error.to_string()))?;
        if row.nodes.get(..HASH_SIZE) != nodes.get(..HASH_SIZE) {
            return Err(at(
                index,
                "it was edited: its bytes do not have the hash stored with them",
            ));
        }
        let since_signed = |reason: &str| Fault::Tampered {
            first: self.signed_size(),
            last: index,
            reason: reason.into(),
        };
        if row.nodes != nodes {
            return Err(since_signed(
                "a record or a stored hash was edited: the tree does not add up",
            ));
        }
        let root = || self.edge.root().map_err(|error| at(index, error.to_string()));
        if let Some(note) = &row.checkpoint {
            let checkpoint = self
                .key
                .open(note)
                .map_err(|error| since_signed(&format!("bad checkpoint: {error}")))?;
            if checkpoint.size != index + 1 || checkpoint.root != root()? {
                return Err(since_signed("this is not what the ledger signed"));
            }
            self.latest = Some(checkpoint);
        }
        for (name, checkpoint) in
            self.earlier.iter().filter(|(_, earlier)| earlier.size == index + 1)
        {
            if checkpoint.root != root()? {
                let matched = self
                    .earlier
                    .iter()
                    .map(|(_, earlier)| earlier.size)
                    .filter(|size| *size <= index);
                let reason = format!("history was rewritten: it contradicts {name}");
                return Err(Fault::Tampered {
                    first: matched.max().unwrap_or(0),
                    last: index,
                    reason,
                });
            }
        }
        self.check_fields(index, row)
    }

    fn check_fields(&mut self, index: u64, row: &Row) -> Result<(), Fault> {
        let leaf = match Leaf::parse(&row.leaf) {
            Ok(leaf) => leaf,
            Err(Unreadable::Unsupported(version)) => {
                self.unsupported.get_or_insert(Fault::Unsupported { index, version });
                return Ok(());
            }
            Err(malformed) => return Err(at(index, malformed.to_string())),
        };
        if leaf.index != index {
            return Err(at(index, format!("it was moved: this is record {}", leaf.index)));
        }
        if row.columns.as_ref().is_some_and(|columns| *columns != leaf.columns()) {
            return Err(at(index, "it was edited: a column differs from the hashed record"));
        }
        if let Some(by) = row.erased_by {
            self.erased.entry(by).or_default().push(index);
        }
        let listed = leaf
            .record
            .detail
            .get("indexes")
            .filter(|_| leaf.record.kind == kind::ERASURE && leaf.sender == "ledger");
        let listed = Vec::from_iter(
            listed.and_then(|it| it.as_array()).into_iter().flatten().filter_map(|it| it.as_u64()),
        );
        if let Some(unlisted) = self
            .erased
            .remove(&index)
            .into_iter()
            .flatten()
            .find(|it| listed.binary_search(it).is_err())
        {
            return Err(at(unlisted, UNRECORDED));
        }
        if row.content.as_ref().map(leaf::content_digest)
            != leaf.content_sha256.filter(|_| row.erased_by.is_none()).map(Some)
        {
            return Err(at(index, "its content was edited, added or removed"));
        }
        Ok(())
    }

    /// `claimed` is the size that the source itself gave. The result covers every record.
    pub fn finish(self, claimed: u64) -> Result<Option<Checkpoint>, Fault> {
        let size = self.edge.size();
        if let Some((name, longest)) = self.earlier.iter().max_by_key(|(_, earlier)| earlier.size)
            && longest.size > size
        {
            return Err(at(
                size,
                format!("it and all after it are missing: {name} covers {} records", longest.size),
            ));
        }
        if self.signed_size() < size {
            let reason = "no checkpoint covers this".into();
            return Err(Fault::Tampered { first: self.signed_size(), last: size - 1, reason });
        }
        if let Some(index) = self.erased.values().flatten().min() {
            return Err(at(*index, UNRECORDED));
        }
        if claimed != size {
            return Err(at(
                size.min(claimed),
                format!("there are {size} records, and the head says {claimed}"),
            ));
        }
        self.unsupported.map_or(Ok(self.latest), Err)
    }
}

#[cfg(test)]
mod tests {
    use redoubt_chassis::keys::SigningKey;
    use redoubt_model::record::Record;

    use super::*;

    struct Log {
        signer: SigningKey,
        key: LedgerKey,
    }

    fn leaves(count: u64) -> Vec<Vec<u8>> {
        let record =
            |index: u64| Record::new(index.to_string(), jiff::Timestamp::UNIX_EPOCH, "tool", "old");
        (0..count)
            .map(|index| serde_json::to_vec(&Leaf::new(index, "gateway", record(index)).0).unwrap())
            .collect()
    }

    fn edited(leaves: &[Vec<u8>], index: usize, from: &str, to: &str) -> Vec<Vec<u8>> {
        let mut leaves = leaves.to_vec();
        leaves[index] = String::from_utf8_lossy(&leaves[index]).replace(from, to).into_bytes();
        leaves
    }

    impl Log {
        fn new() -> Self {
            let signer = SigningKey::generate().unwrap();
            Self { key: LedgerKey::new("test", signer.public().bytes()).unwrap(), signer }
        }

        /// Commits of four records each.
        fn rows(&self, leaves: &[Vec<u8>]) -> Vec<Row> {
            let mut edge = Edge::default();
            let row = |(index, leaf): (i64, &Vec<u8>)| {
                let nodes = edge.append(leaf).unwrap().into();
                let sign =
                    || self.key.sign(&self.signer, edge.size(), edge.root().unwrap()).unwrap().note;
                Row {
                    index,
                    leaf: leaf.clone().into(),
                    nodes,
                    checkpoint: (index % 4 == 3).then(sign),
                    ..Row::default()
                }
            };
            (0..).zip(leaves).map(row).collect()
        }

        fn verify(&self, rows: &[Row], earlier: Option<&Row>) -> Result<Option<Checkpoint>, Fault> {
            let earlier = earlier.map(|row| {
                ("ours".into(), self.key.open(row.checkpoint.as_ref().unwrap()).unwrap())
            });
            let mut verifier = Verifier::new(self.key.clone(), earlier.into_iter().collect());
            rows.iter().try_for_each(|row| verifier.push(row))?;
            verifier.finish(rows.len() as u64)
        }
    }

    #[test]
    fn forged_hashes_are_caught_by_the_next_checkpoint() {
        let (log, leaves) = (Log::new(), leaves(12));
        let honest = log.rows(&leaves);
        assert_eq!(log.verify(&honest, None).unwrap().unwrap().size, 12);
        let mut forged = log.rows(&edited(&leaves, 5, "old", "new"));
        forged
            .iter_mut()
            .zip(&honest)
            .for_each(|(row, honest)| row.checkpoint.clone_from(&honest.checkpoint));
        assert!(matches!(
            log.verify(&forged, None),
            Err(Fault::Tampered { first: 4, last: 7, .. })
        ));
        forged.iter_mut().skip(4).for_each(|row| row.checkpoint = None);
        assert!(matches!(
            log.verify(&forged, None),
            Err(Fault::Tampered { first: 4, last: 11, .. })
        ));
    }

    #[test]
    fn a_history_signed_anew_is_caught_only_by_an_earlier_checkpoint() {
        let (log, leaves) = (Log::new(), leaves(12));
        let (honest, resigned) = (log.rows(&leaves), log.rows(&edited(&leaves, 5, "old", "new")));
        assert!(log.verify(&resigned, None).is_ok());
        assert!(matches!(
            log.verify(&resigned, Some(&honest[7])),
            Err(Fault::Tampered { last: 7, .. })
        ));
        assert!(matches!(Log::new().verify(&honest, None), Err(Fault::Tampered { first: 0, .. })));
    }

    #[test]
    fn a8_an_unknown_version_is_unsupported_unless_it_was_edited_in() {
        let (log, leaves) = (Log::new(), leaves(8));
        let newer = log.rows(&edited(&leaves, 2, r#""v":1"#, r#""v":2"#));
        assert!(matches!(
            log.verify(&newer, None),
            Err(Fault::Unsupported { index: 2, version: 2 })
        ));
        let mut tampered = log.rows(&leaves);
        tampered[2].leaf = newer[2].leaf.clone();
        assert!(matches!(
            log.verify(&tampered, None),
            Err(Fault::Tampered { first: 2, last: 2, .. })
        ));
    }
}
