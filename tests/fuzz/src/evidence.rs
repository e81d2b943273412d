//! What an auditor or a witness is handed.

use std::sync::LazyLock;

use redoubt_chassis::{checkpoint::LedgerKey, cosignature::WitnessKey};
use redoubt_ledger::{
    bundle::{Header, Line, Trailer},
    excerpt,
    verify::Verifier,
};
use redoubt_witness::Witness;
use serde_json::Value;

const BUNDLE: &str = include_str!("../../formats/1/ledger.jsonl");
const EXCERPT: &str = include_str!("../inputs/excerpt/sealed");
const COSIGNED: &str = include_str!("../inputs/cosignature/note");

fn key() -> LedgerKey {
    LedgerKey::parse(include_str!("../../formats/1/ledger.key")).unwrap()
}

/// The leaves and contents, if it verifies.
fn verified(bundle: &str) -> Option<Vec<Value>> {
    let (mut lines, mut verifier, mut kept) =
        (bundle.lines(), Verifier::new(key(), Vec::new()), Vec::new());
    let header: Header = serde_json::from_str(lines.next()?).ok()?;
    for line in lines {
        let row = serde_json::from_str::<Line>(line).ok()?.try_into().ok()?;
        verifier.push(&row).ok()?;
        kept.push(serde_json::json!([*row.leaf, row.content.map(|it| it.body.to_vec())]));
    }
    verifier.finish(header.records).ok().map(|_| kept)
}

/// Nothing verifies but what was signed.
pub fn bundle(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = LedgerKey::parse(&text);
    if let Some(records) = verified(&text) {
        assert!(verified(BUNDLE).unwrap().starts_with(&records));
    }
}

/// As `verified`, for a part.
fn sealed(bundle: &str) -> Option<Vec<Value>> {
    let own: Header = serde_json::from_str(EXCERPT.lines().next().unwrap()).unwrap();
    let (key, mut lines) = (LedgerKey::parse(&own.key).unwrap(), bundle.lines());
    let header: Header = serde_json::from_str(lines.next()?).ok()?;
    let trailer: Trailer = serde_json::from_str(lines.next_back()?).ok()?;
    let (mut verifier, mut kept) =
        (excerpt::Verifier::new(key.open(&header.checkpoint?).ok()?), Vec::new());
    for line in lines {
        let row = serde_json::from_str::<Line>(line).ok()?.try_into().ok()?;
        verifier.push(&row).ok()?;
        kept.push(serde_json::json!([*row.leaf, row.content.map(|it| it.body.to_vec())]));
    }
    verifier.finish(&key, Some(&trailer.seal)).ok().map(|_| kept)
}

/// No part verifies but the whole of the one that was sealed.
pub fn excerpt(bytes: &[u8]) {
    static SEALED: LazyLock<Vec<Value>> = LazyLock::new(|| sealed(EXCERPT).unwrap());
    if let Some(records) = sealed(&String::from_utf8_lossy(bytes)) {
        assert_eq!(records, *SEALED);
    }
}

/// It cosigns only what the ledger signed.
pub fn witness(bytes: &[u8]) {
    let (folder, body) = (tempfile::tempdir().unwrap(), String::from_utf8_lossy(bytes));
    let witness = Witness::open(folder.path().into(), "witness.test", vec![key()]).unwrap();
    if let Ok(line) = witness.add(&body) {
        let note = format!("{}{line}", body.split_once("\n\n").unwrap().1);
        assert!(key().open(&note).is_ok() && witness.key.cosigned(&note).is_some());
    }
}

/// A cosignature holds for no other checkpoint, and no other time. The first line is the witness's key.
pub fn cosignature(bytes: &[u8]) {
    let (key, original) = COSIGNED.split_once('\n').unwrap();
    let (key, text) =
        (WitnessKey::try_from(key.to_owned()).unwrap(), String::from_utf8_lossy(bytes));
    let (first, note) = text.split_once('\n').unwrap_or_default();
    let _ = WitnessKey::try_from(first.to_owned());
    let said = |note: &str| Some((key.cosigned(note)?, note.rsplit_once("\n\n")?.0.to_owned()));
    if let Some(found) = said(note) {
        assert_eq!(found, said(original).unwrap());
    }
}
