//! What a provider says that a call used, in whichever words it says it.

use serde::Serialize;
use serde_json::Value;

use super::Endpoint;

/// No token is in two of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tokens {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub cache_write_long: u64,
    pub output: u64,
}

/// All that a reply has said so far that bears on its cost.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub id: Option<String>,
    pub model: Option<String>,
    pub tokens: Option<Tokens>,
    /// Each pass that Anthropic lists, with its model if it names one.
    pub passes: Vec<(Option<String>, Tokens)>,
    /// This was the provider's last word.
    pub is_final: bool,
    pub is_stream: bool,
    /// The searches that are billed.
    pub searches: u64,
    /// The uses of hosted tools, and the fallbacks, that were seen to start.
    pub tool_uses: u64,
    pub fallbacks: u64,
    /// The provider ended the stream with an error before the model had written anything.
    pub has_failed_early: bool,
    pub tier: Option<String>,
    pub is_regional: Option<bool>,
    /// In dollars, from a provider that says so.
    pub cost: Option<f64>,
}

/// Where compatible providers count the input that came from a cache, and that went into one.
const CACHE_READS: [&str; 8] = [
    "/prompt_tokens_details/cached_tokens",
    "/input_tokens_details/cached_tokens",
    "/input_tokens_details/cache_read_input_tokens",
    "/prompt_cache_hit_tokens",
    "/cached_tokens",
    "/num_cached_tokens",
    "/cache_read_input_tokens",
    "/cachedContentTokenCount",
];
const CACHE_WRITES: [&str; 4] = [
    "/prompt_tokens_details/cache_write_tokens",
    "/input_tokens_details/cache_write_tokens",
    "/prompt_tokens_details/cache_creation_tokens",
    "/cache_creation_input_tokens",
];
const LONG_CACHE_WRITES: [&str; 3] = [
    "/prompt_tokens_details/cache_write_tokens_details/ttl_12h_tokens",
    "/input_tokens_details/cache_write_tokens_details/ttl_12h_tokens",
    "/cache_creation/ephemeral_1h_input_tokens",
];

impl Tokens {
    /// With whether the output was among the counts.
    pub(super) fn read(endpoint: Endpoint, usage: &Value) -> Option<(Self, bool)> {
        let count = |pointers: &[&str]| {
            let number = |it: &Value| it.as_u64().or(it.as_f64().map(|it| it.ceil() as u64));
            pointers.iter().filter_map(|it| usage.pointer(it).and_then(number)).max()
        };
        let [cache_read, written, long, thoughts, for_tools] = [
            &CACHE_READS[..],
            &CACHE_WRITES,
            &LONG_CACHE_WRITES,
            &["/thoughtsTokenCount"],
            &["/toolUsePromptTokenCount"],
        ]
        .map(|it| count(it).unwrap_or(0));
        let total = count(&["/total_tokens", "/totalTokenCount"]);
        let input = count(&["/prompt_tokens", "/input_tokens", "/promptTokenCount"])
            .or(total.filter(|_| endpoint.embeds()))?
            .saturating_add(for_tools);
        let output = count(&["/completion_tokens", "/output_tokens", "/candidatesTokenCount"]);
        // Anthropic counts cached tokens apart from the input, and the others among it.
        let (cached, total) = match endpoint {
            Endpoint::Messages => (0, None),
            _ => (cache_read.saturating_add(written), total),
        };
        let tokens = Self {
            input: input.checked_sub(cached).unwrap_or(input),
            cache_read,
            cache_write: written.saturating_sub(long),
            cache_write_long: long,
            // Some providers count reasoning only in the total.
            output: (output.unwrap_or(0).saturating_add(thoughts))
                .max(total.unwrap_or(0).saturating_sub(input)),
        };
        // Google leaves out a count of zero, and any that a field mask does not name.
        let is_whole = match endpoint {
            Endpoint::GenerateContent => total.is_some(),
            _ => output.is_some() || !endpoint.writes(),
        };
        Some((tokens, is_whole))
    }

    pub fn all_input(&self) -> u64 {
        [self.cache_read, self.cache_write, self.cache_write_long]
            .into_iter()
            .fold(self.input, u64::saturating_add)
    }

    pub fn total(&self) -> u64 {
        self.all_input().saturating_add(self.output)
    }

    /// Joins each count with the same count of `other`.
    pub(super) fn join(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            input: join(self.input, other.input),
            cache_read: join(self.cache_read, other.cache_read),
            cache_write: join(self.cache_write, other.cache_write),
            cache_write_long: join(self.cache_write_long, other.cache_write_long),
            output: join(self.output, other.output),
        }
    }
}
