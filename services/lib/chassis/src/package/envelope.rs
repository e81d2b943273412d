//! DSSE, the Dead Simple Signing Envelope, with Ed25519.

use anyhow::{Context, Result, anyhow, ensure};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE},
};
use redoubt_model::release::Manifest;
use serde::{Deserialize, Serialize};

use crate::{
    keys::{PublicKey, SigningKey},
    trust::{Signer, Trust},
};

const TYPE: &str = "application/vnd.redoubt.release+json";
const MAX_SIGNATURES: usize = 16;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Envelope {
    payload: String,
    payload_type: String,
    signatures: Vec<Signature>,
}

#[derive(Serialize, Deserialize)]
struct Signature {
    #[serde(default)]
    keyid: String,
    sig: String,
}

/// DSSE allows either alphabet.
fn decode(text: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD
        .decode(text)
        .or_else(|_| BASE64_URL_SAFE.decode(text))
        .context("the envelope is damaged")
}

/// What is signed: DSSE's pre-authentication encoding.
fn message(payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {TYPE} {} ", TYPE.len(), payload.len()).as_bytes(), payload].concat()
}

impl Envelope {
    /// With no signature.
    pub fn of(manifest: &Manifest) -> Result<Self> {
        Ok(Self {
            payload: BASE64_STANDARD.encode(serde_json::to_vec(manifest)?),
            payload_type: TYPE.into(),
            signatures: Vec::new(),
        })
    }

    pub fn signed(self, key: &SigningKey) -> Result<Self> {
        let signature = Signature {
            keyid: key.public().id(),
            sig: BASE64_STANDARD.encode(key.sign_bytes(&message(&decode(&self.payload)?))),
        };
        Ok(Self { signatures: vec![signature], ..self })
    }

    pub fn text(&self) -> String {
        format!("{:#}\n", serde_json::json!(self))
    }

    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        let has_signed = |it: &Signature| {
            anyhow::Ok(key.has_signed(&message(&decode(&self.payload)?), &decode(&it.sig)?))
        };
        self.signatures.iter().any(|it| has_signed(it).unwrap_or(false))
    }

    pub fn read(json: &str) -> Result<Self> {
        let envelope: Self = serde_json::from_str(json).context("this is not a DSSE envelope")?;
        ensure!(
            envelope.payload_type == TYPE && envelope.signatures.len() <= MAX_SIGNATURES,
            "this envelope does not hold a release"
        );
        Ok(envelope)
    }

    /// With the release's digest, on nobody's authority.
    pub fn manifest(&self) -> Result<(Manifest, String)> {
        let payload = decode(&self.payload)?;
        Ok((
            Manifest::read(&payload).map_err(|fault| anyhow!(fault))?,
            redoubt_model::digest(&payload),
        ))
    }

    /// Each key that has signed it and that the deployment knows, revoked or not. There is at least one.
    pub fn signers(&self, trust: &Trust) -> Result<Vec<Signer>> {
        ensure!(
            !self.signatures.is_empty(),
            "it is unsigned, and goes no further until an owner gives `redoubt candidate sign`"
        );
        let message = message(&decode(&self.payload)?);
        let signatures =
            self.signatures.iter().map(|it| decode(&it.sig)).collect::<Result<Vec<_>>>()?;
        let mut keys = trust.keys()?;
        keys.retain(|key| signatures.iter().any(|it| key.public.has_signed(&message, it)));
        let named =
            redoubt_model::text::clip(self.signatures.first().map_or("", |it| &it.keyid), 64);
        ensure!(
            !keys.is_empty(),
            "its signer is unknown: the key {named:?} is not this deployment's, or the manifest has been altered"
        );
        Ok(keys)
    }
}
