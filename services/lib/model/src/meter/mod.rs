//! What a call to a model can cost at most, and what it did cost.

mod content;
mod prices;
mod request;
mod usage;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    prices::{Price, PriceList, Rates},
    request::Call,
    usage::{Reader, Tokens},
};
use crate::host::Host;

/// Whose API a host speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Meter {
    Openai,
    Anthropic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Responses,
    Embeddings,
    Messages,
}

/// What a request to a metered host is.
#[derive(Debug, PartialEq, Eq)]
pub enum Errand {
    Free,
    Model(Endpoint),
    Unknown,
}

impl Meter {
    /// For a host that is known to bill.
    pub fn of(host: &Host) -> Option<&'static str> {
        match host.to_string().as_str() {
            "api.openai.com" => Some("openai"),
            "api.anthropic.com" => Some("anthropic"),
            _ => None,
        }
    }

    /// Only a path that every origin reads alike is known.
    pub fn errand(self, method: &str, path: &str, upgrades: bool) -> Errand {
        let is_plain = path.bytes().all(|it| it.is_ascii_alphanumeric() || b"/._-".contains(&it));
        let ends = |end: &str| method == "POST" && is_plain && path.ends_with(end);
        match self {
            _ if upgrades => Errand::Unknown,
            _ if matches!(method, "GET" | "HEAD") => Errand::Free,
            Self::Openai if ends("/chat/completions") => Errand::Model(Endpoint::Chat),
            Self::Openai if ends("/responses") => Errand::Model(Endpoint::Responses),
            Self::Openai if ends("/embeddings") => Errand::Model(Endpoint::Embeddings),
            Self::Openai if ends("/responses/input_tokens") => Errand::Free,
            Self::Anthropic if ends("/messages") => Errand::Model(Endpoint::Messages),
            Self::Anthropic if ends("/messages/count_tokens") => Errand::Free,
            _ => Errand::Unknown,
        }
    }
}
