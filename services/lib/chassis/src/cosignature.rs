//! A witness's word that a checkpoint extends every other that it has seen: C2SP's `cosignature/v1`.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde::Deserialize;
use signed_note::Signature;

use crate::keys::SigningKey;

/// The signed-note algorithm byte for an Ed25519 cosignature.
const ALGORITHM: u8 = 4;

/// Written as `NAME+ID+KEY`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct WitnessKey {
    pub name: String,
    typed: Vec<u8>,
}

fn message(seconds: u64, note: &str) -> Option<String> {
    Some(format!("cosignature/v1\ntime {seconds}\n{}\n", note.rsplit_once("\n\n")?.0))
}

impl WitnessKey {
    pub fn new(name: &str, key: &SigningKey) -> Result<Self> {
        ensure!(
            signed_note::is_key_name_valid(name),
            "a witness's name has no space and no `+`, as in witness.example.com"
        );
        Ok(Self { name: name.into(), typed: [&[ALGORITHM], key.public().bytes()].concat() })
    }

    fn id(&self) -> u32 {
        signed_note::key_id(&self.name, &self.typed)
    }

    /// The line to add to the checkpoint.
    pub fn cosign(&self, key: &SigningKey, note: &str, now: Timestamp) -> Result<String> {
        let seconds = now.as_second().unsigned_abs();
        let signed = key.sign_bytes(message(seconds, note).context("it is not a note")?.as_bytes());
        Ok(String::from_utf8(
            Signature::new(
                self.name.clone(),
                self.id(),
                [&seconds.to_be_bytes(), &*signed].concat(),
            )?
            .to_bytes(),
        )?)
    }

    /// When this witness cosigned the checkpoint, if it did.
    pub fn cosigned(&self, note: &str) -> Option<Timestamp> {
        let lines = note
            .rsplit_once("\n\n")?
            .1
            .lines()
            .filter_map(|it| Signature::from_bytes(it.as_bytes()).ok());
        lines.filter(|it| it.name() == self.name && it.id() == self.id()).find_map(|line| {
            let (seconds, signed) = line
                .signature()
                .split_first_chunk()
                .map(|(time, rest)| (u64::from_be_bytes(*time), rest))?;
            UnparsedPublicKey::new(&ED25519, &self.typed[1..])
                .verify(message(seconds, note)?.as_bytes(), signed)
                .ok()?;
            Timestamp::from_second(seconds.try_into().ok()?).ok()
        })
    }
}

impl std::fmt::Display for WitnessKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}+{:08x}+{}", self.name, self.id(), BASE64_STANDARD.encode(&self.typed))
    }
}

impl TryFrom<String> for WitnessKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (text, mut parts) = (text.trim(), text.trim().splitn(3, '+'));
        let key = parts
            .next()
            .zip(parts.nth(1).and_then(|it| BASE64_STANDARD.decode(it).ok()))
            .map(|(name, typed)| Self { name: name.into(), typed });
        key.filter(|it| it.typed.len() == 33 && it.typed[0] == ALGORITHM && it.to_string() == text)
            .ok_or("this is not a witness's key, as `redoubt serve witness` prints")
    }
}
