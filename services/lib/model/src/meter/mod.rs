//! What a call to a model can cost at most, and what it did cost.

mod bound;
mod catalogue;
mod content;
mod count;
mod dialect;
mod errand;
mod gemini;
mod list;
mod litellm;
mod options;
mod prices;
mod provider;
mod reader;
mod request;
mod rewrite;
mod usage;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    bound::{Bill, Bound, Plan},
    catalogue::{Catalogue, Quote},
    dialect::Dialect,
    errand::{Errand, Shape, Target},
    list::{MAX_LIST_BYTES, PriceList, Updates},
    prices::{Price, Rates},
    provider::Provider,
    reader::Reader,
    request::{Call, Earlier},
    usage::{Report, Tokens},
};

/// Whose API a host speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Meter {
    Openai,
    Anthropic,
    Gemini,
    #[serde(rename = "none")]
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Responses,
    /// OpenAI's summary of a conversation, whose length cannot be capped.
    Compact,
    /// The web search that Codex runs as a request of its own.
    Search,
    Embeddings,
    Messages,
    GenerateContent,
    EmbedContent,
}

impl Endpoint {
    pub const ALL: [Self; 8] = [
        Self::Chat,
        Self::Responses,
        Self::Compact,
        Self::Search,
        Self::Embeddings,
        Self::Messages,
        Self::GenerateContent,
        Self::EmbedContent,
    ];

    /// The maker whose API this is, as the price list names it.
    fn maker(self) -> &'static str {
        match self {
            Self::Messages => provider::ANTHROPIC,
            Self::GenerateContent | Self::EmbedContent => provider::GEMINI,
            _ => provider::OPENAI,
        }
    }

    fn embeds(self) -> bool {
        matches!(self, Self::Embeddings | Self::EmbedContent)
    }

    fn writes(self) -> bool {
        !self.embeds() && self != Self::Search
    }
}
