//! Finds the usage in a model's reply, as the reply goes by.

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Map, Value};

use super::Endpoint;

/// A longer event, or a longer reply that is not streamed, passes unread.
const MAX_BYTES: usize = 8 << 20;

/// No token is in two of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tokens {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub cache_write_long: u64,
    pub output: u64,
}

impl Tokens {
    pub fn all_input(&self) -> u64 {
        [self.cache_read, self.cache_write, self.cache_write_long]
            .into_iter()
            .fold(self.input, u64::saturating_add)
    }

    pub fn total(&self) -> u64 {
        self.all_input().saturating_add(self.output)
    }
}

/// All that is looked at in a reply or an event.
#[derive(Deserialize)]
struct Said {
    #[serde(rename = "type")]
    kind: Option<String>,
    status: Option<String>,
    usage: Option<Map<String, Value>>,
    choices: Option<Vec<IgnoredAny>>,
    #[serde(alias = "message")]
    response: Option<Inner>,
}

#[derive(Deserialize)]
struct Inner {
    usage: Option<Map<String, Value>>,
}

pub struct Reader {
    endpoint: Endpoint,
    is_stream: bool,
    hides_usage: bool,
    /// The event that has yet to end, or the whole reply.
    pending: Vec<u8>,
    has_given_up: bool,
    usage: Map<String, Value>,
    is_final: bool,
}

impl Reader {
    pub fn new(endpoint: Endpoint, is_stream: bool, hides_usage: bool) -> Self {
        let hides_usage = is_stream && hides_usage;
        Self {
            endpoint,
            is_stream,
            hides_usage,
            pending: Vec::new(),
            has_given_up: false,
            usage: Map::new(),
            is_final: false,
        }
    }

    /// What to pass on in place of `piece`, if not the piece itself.
    pub fn feed(&mut self, piece: &[u8]) -> Option<Vec<u8>> {
        if self.has_given_up {
            return None;
        }
        let mut passed = Vec::new();
        for line in piece.split_inclusive(|byte| *byte == b'\n') {
            self.pending.extend(line);
            if self.is_stream
                && (self.pending.ends_with(b"\n\n") || self.pending.ends_with(b"\n\r\n"))
            {
                let event = std::mem::take(&mut self.pending);
                if !self.read_event(&event) {
                    passed.extend(event);
                }
            }
        }
        if self.pending.len() > MAX_BYTES {
            (self.has_given_up, self.is_final) = (true, false);
            passed.append(&mut self.pending);
        }
        self.hides_usage.then_some(passed)
    }

    /// At the true end of the reply. Gives what was still kept back.
    pub fn finish(&mut self) -> Vec<u8> {
        let rest = std::mem::take(&mut self.pending);
        if self.is_stream {
            self.read_event(&rest);
        } else {
            self.read(&rest);
        }
        // Some servers give a running count with every choice, of which the last is the whole.
        self.is_final |= self.endpoint == Endpoint::Chat && !self.has_given_up;
        if self.hides_usage { rest } else { Vec::new() }
    }

    /// Whether the event holds usage and nothing else.
    fn read_event(&mut self, event: &[u8]) -> bool {
        let data =
            event.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
        let data = Vec::from_iter(data).join(&b'\n');
        // A client may hang up as soon as it has this.
        self.is_final |= self.endpoint == Endpoint::Chat && data.trim_ascii() == b"[DONE]";
        self.read(&data)
    }

    fn read(&mut self, json: &[u8]) -> bool {
        let Ok(said) = serde_json::from_slice::<Said>(json) else { return false };
        let usage = said.usage.or(said.response.and_then(|it| it.usage));
        let is_bare = usage.is_some() && said.choices.is_some_and(|it| it.is_empty());
        // Counts are cumulative, so each replaces the one before.
        self.usage.extend(usage.into_iter().flatten().filter(|(_, count)| !count.is_null()));
        self.is_final |= match (self.is_stream, said.kind.as_deref()) {
            (false, _) => !matches!(said.status.as_deref(), Some("queued" | "in_progress")),
            (
                true,
                Some(
                    "message_stop"
                    | "response.completed"
                    | "response.incomplete"
                    | "response.failed",
                ),
            ) => true,
            (true, _) => is_bare,
        };
        is_bare
    }

    /// What the provider has reported, and whether that was its last word.
    pub fn tokens(&self) -> Option<(Tokens, bool)> {
        let usage = Value::Object(self.usage.clone());
        let count = |pointer: &str| usage.pointer(pointer).and_then(Value::as_u64);
        let (input, output) = match self.endpoint {
            Endpoint::Chat | Endpoint::Embeddings => ("/prompt_tokens", "/completion_tokens"),
            Endpoint::Responses | Endpoint::Messages => ("/input_tokens", "/output_tokens"),
        };
        let detail = |name: &str| count(&format!("{input}_details/{name}"));
        let is_anthropic = self.endpoint == Endpoint::Messages;
        let [cache_read, written, long] = match is_anthropic {
            true => [
                "/cache_read_input_tokens",
                "/cache_creation_input_tokens",
                "/cache_creation/ephemeral_1h_input_tokens",
            ]
            .map(count),
            false => {
                ["cached_tokens", "cache_write_tokens", "cache_write_tokens_details/ttl_12h_tokens"]
                    .map(detail)
            }
        }
        .map(Option::unwrap_or_default);
        // OpenAI counts cached tokens among the input, and Anthropic apart from it.
        let cached = if is_anthropic { 0 } else { cache_read.saturating_add(written) };
        let output = count(output).or((self.endpoint == Endpoint::Embeddings).then_some(0));
        // Some providers count reasoning only in the total.
        let beyond_input = count("/total_tokens")
            .filter(|_| !is_anthropic)
            .unwrap_or(0)
            .saturating_sub(count(input)?);
        let output = output.map(|it| it.max(beyond_input));
        let tokens = Tokens {
            input: count(input)?.saturating_sub(cached),
            cache_read,
            cache_write: written.saturating_sub(long),
            cache_write_long: long,
            output: output.unwrap_or(0),
        };
        // No call takes nothing, so a count of nothing is a stand-in for none.
        (tokens.total() > 0).then_some((tokens, self.is_final && output.is_some()))
    }
}
