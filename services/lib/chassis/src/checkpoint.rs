//! Checkpoints as C2SP signed notes, which other transparency-log tools can read.

use crate::{keys::SigningKey, trust::Trust};
use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use signed_note::{Note, Signature, StandardVerifier, Verifier, VerifierList};
use tlog_tiles::Hash;

/// The signed-note algorithm byte for Ed25519.
const ED25519: u8 = 1;

/// A checkpoint whose signature has been checked, or just made.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub size: u64,
    pub root: Hash,
    pub note: String,
}

/// The ledger's public key, as a signed-note verifier key: `ORIGIN+ID+KEY`.
#[derive(Clone)]
pub struct LedgerKey {
    text: String,
    verifier: StandardVerifier,
}

impl LedgerKey {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let verifier = StandardVerifier::new(text)
            .context("this is not a ledger key, as `redoubt audit key` prints")?;
        Ok(Self { text: text.to_owned(), verifier })
    }

    pub fn new(deployment: &str, public: &[u8]) -> Result<Self> {
        let (origin, key) = (format!("redoubt/{deployment}"), [&[ED25519], public].concat());
        Self::parse(&format!(
            "{origin}+{:08x}+{}",
            signed_note::key_id(&origin, &key),
            BASE64_STANDARD.encode(&key)
        ))
    }

    pub fn of(trust: &Trust) -> Result<Self> {
        Self::new(&trust.deployment, trust.ledger.bytes())
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn sign(&self, key: &SigningKey, size: u64, root: Hash) -> Result<Checkpoint> {
        let origin = self.verifier.name();
        let text = tlog_tiles::Checkpoint::new(origin, size, root, "")
            .map_err(|error| anyhow!("{error}"))?
            .to_bytes();
        Ok(Checkpoint { size, root, note: self.sign_note(key, &text)? })
    }

    pub fn origin(&self) -> &str {
        self.verifier.name()
    }

    pub fn sign_note(&self, key: &SigningKey, text: &[u8]) -> Result<String> {
        let signature =
            Signature::new(self.origin().to_owned(), self.verifier.key_id(), key.sign_bytes(text))?;
        Ok(String::from_utf8(Note::new(text, &[signature])?.to_bytes())?)
    }

    /// Gives its text.
    pub fn open_note(&self, note: &str) -> Result<Vec<u8>> {
        let parsed = Note::from_bytes(note.as_bytes())
            .map_err(|_| anyhow!("it is not a signed checkpoint"))?;
        parsed
            .verify(&VerifierList::new(vec![Box::new(self.verifier.clone())]))
            .map_err(|_| anyhow!("it is not signed by the ledger's key"))?;
        Ok(parsed.text().to_vec())
    }

    pub fn open(&self, note: &str) -> Result<Checkpoint> {
        let body = tlog_tiles::Checkpoint::from_bytes(&self.open_note(note)?)
            .map_err(|error| anyhow!("{error}"))?;
        ensure!(body.origin() == self.verifier.name(), "it is a checkpoint of another log");
        Ok(Checkpoint { size: body.size(), root: *body.hash(), note: note.to_owned() })
    }
}
