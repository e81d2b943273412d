//! Ed25519 keys, and the JWTs that they sign.

use std::{fmt, path::Path, str::FromStr};

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_STANDARD};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::files;

/// How a SubjectPublicKeyInfo starts when it holds an Ed25519 key.
const SPKI_PREFIX: [u8; 12] =
    [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];
/// How far a person's clock may be from a service's.
pub(crate) const CLOCK_LEEWAY_SECONDS: u64 = 60;

/// What a JWT says. Each kind has its own `typ`, so that none can pass for another.
pub trait Claims: Serialize + DeserializeOwned {
    const TYPE: &'static str;
    /// Whether its `exp` is checked with its signature.
    const LAPSES: bool = true;
}

impl Claims for redoubt_model::token::RunToken {
    const TYPE: &'static str = "redoubt-run+jwt";
}

/// An owner's word that a profile may be run.
#[derive(Serialize, Deserialize)]
pub struct ProfileSignature {
    pub digest: String,
}

impl Claims for ProfileSignature {
    const TYPE: &'static str = "redoubt-profile+jwt";
}

/// The word of `release` that a scope has the evidence for a move.
#[derive(Serialize, Deserialize)]
pub struct Climb {
    pub to: redoubt_model::autonomy::Move,
    pub exp: i64,
}

impl Claims for Climb {
    const TYPE: &'static str = "redoubt-climb+jwt";
}

/// An outside evaluator's word on one check of a release.
#[derive(Serialize, Deserialize)]
pub struct Evaluation {
    pub digest: String,
    pub check: String,
    pub passed: bool,
}

impl Claims for Evaluation {
    const TYPE: &'static str = "redoubt-evaluation+jwt";
}

/// The audience is the deployment, so that nothing signed for one works in another.
#[derive(Serialize)]
struct Addressed<'a, C> {
    aud: &'a str,
    #[serde(flatten)]
    claims: &'a C,
}

pub struct SigningKey {
    pair: Ed25519KeyPair,
    pkcs8: Vec<u8>,
}

impl SigningKey {
    pub fn generate() -> Result<Self> {
        let pair = Ed25519KeyPair::generate()?;
        Ok(Self { pkcs8: pair.to_pkcs8v1()?.as_ref().to_vec(), pair })
    }

    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&files::read(path)?).with_context(|| {
            let path = path.display();
            format!("{path} is not an Ed25519 private key in PEM, as `openssl genpkey -algorithm ed25519` writes")
        })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let pkcs8 = pem::parse(text).ok()?.into_contents();
        Some(Self { pair: Ed25519KeyPair::from_pkcs8_maybe_unchecked(&pkcs8).ok()?, pkcs8 })
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        files::replace(path, pem::encode_config(&pem::Pem::new("PRIVATE KEY", &*self.pkcs8), lines))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.pair.public_key().as_ref().to_vec())
    }

    pub fn sign_bytes(&self, message: &[u8]) -> Vec<u8> {
        self.pair.sign(message).as_ref().to_vec()
    }

    /// A key for another purpose, which every holder of this one derives alike.
    pub fn derive(&self, purpose: &str) -> aws_lc_rs::hmac::Tag {
        use aws_lc_rs::hmac;
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.pkcs8), purpose.as_bytes())
    }

    pub fn sign<C: Claims>(&self, deployment: &str, claims: &C) -> Result<String> {
        let (typ, kid) = (Some(C::TYPE.into()), Some(self.public().id()));
        let header = Header { typ, kid, ..Header::new(Algorithm::EdDSA) };
        let key = EncodingKey::from_ed_der(&self.pkcs8);
        Ok(jsonwebtoken::encode(&header, &Addressed { aud: deployment, claims }, &key)?)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct PublicKey(Vec<u8>);

impl PublicKey {
    pub fn load(path: &Path) -> Result<Self> {
        files::read(path)?.parse().with_context(|| path.display().to_string())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The `kid` of the JWTs that this key verifies.
    pub fn id(&self) -> String {
        redoubt_model::digest(&self.0)[..32].to_owned()
    }

    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, &self.0).verify(message, signature).is_ok()
    }

    /// An expiry is checked where there is one; the kinds that need one require it in their type.
    pub fn verify<C: Claims>(&self, deployment: &str, jwt: &str) -> Result<C> {
        let mut validation = Validation::new(Algorithm::EdDSA);
        validation.set_audience(&[deployment]);
        validation.set_required_spec_claims(&["aud"]);
        validation.validate_exp = C::LAPSES;
        validation.leeway = CLOCK_LEEWAY_SECONDS;
        let token = jsonwebtoken::decode::<C>(jwt, &DecodingKey::from_ed_der(&self.0), &validation)
            .map_err(|error| anyhow!("the signature is not valid for this deployment: {error}"))?;
        ensure!(token.header.typ.as_deref() == Some(C::TYPE), "this is not a {}", C::TYPE);
        Ok(token.claims)
    }
}

impl FromStr for PublicKey {
    type Err = anyhow::Error;

    /// Takes what `openssl pkey -pubout` prints, with or without its first and last lines.
    fn from_str(text: &str) -> Result<Self> {
        let body: String =
            text.lines().map(str::trim).filter(|line| !line.starts_with("-----")).collect();
        let der = BASE64_STANDARD.decode(body).unwrap_or_default();
        let key = der.strip_prefix(&SPKI_PREFIX).filter(|key| key.len() == 32);
        key.map(|key| Self(key.to_vec()))
            .context("this is not an Ed25519 public key, as `openssl pkey -in KEY -pubout` prints")
    }
}

impl TryFrom<String> for PublicKey {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode([&SPKI_PREFIX, &*self.0].concat()))
    }
}

/// The id of the key that a JWT says it was signed with.
pub fn signer_id(jwt: &str) -> Result<String> {
    jsonwebtoken::decode_header(jwt)
        .ok()
        .and_then(|header| header.kid)
        .context("this is not a signed JWT")
}

/// What a JWT says, on nobody's authority.
pub fn unverified<C: Claims>(jwt: &str) -> Result<C> {
    Ok(jsonwebtoken::dangerous::insecure_decode_claims(jwt)?)
}
