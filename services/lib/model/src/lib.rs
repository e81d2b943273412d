//! What Redoubt decides, as pure functions: no I/O, no clock, no async.

pub mod address;
pub mod amount;
pub mod autonomy;
pub mod budget;
pub mod condition;
pub mod freeze;
pub mod host;
pub mod identity;
pub mod json;
pub mod mcp_config;
pub mod meter;
pub mod money;
pub mod path;
pub mod policy;
pub mod predict;
pub mod preset;
pub mod profile;
pub mod rate;
pub mod record;
pub mod redact;
pub mod release;
pub mod scope;
pub mod secret;
pub mod text;
pub mod token;
pub mod tool_name;
pub mod tripwire;
pub mod url;

pub use redoubt_credentials as credentials;
use sha2::{Digest, Sha256};

/// SHA-256 in lower-case hex.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Makes a type with `FromStr` and `Display` a string in TOML and JSON.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;
