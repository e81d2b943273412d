//! Whether a request is a call to a model, by its host, its path and the shape of its body.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::{
    Endpoint, Meter, Provider,
    provider::ANTHROPIC,
    request::{MAX_VALUES, folded},
};
use crate::policy::egress::Seen;

/// How each metered path ends. Every maker also serves chat completions.
const ENDPOINTS: [(&str, Endpoint, Option<Meter>); 12] = [
    ("/chat/completions", Endpoint::Chat, None),
    ("/responses", Endpoint::Responses, Some(Meter::Openai)),
    ("/responses/compact", Endpoint::Compact, Some(Meter::Openai)),
    ("/alpha/search", Endpoint::Search, Some(Meter::Openai)),
    ("/embeddings", Endpoint::Embeddings, Some(Meter::Openai)),
    ("/messages", Endpoint::Messages, Some(Meter::Anthropic)),
    (":rawPredict", Endpoint::Messages, None),
    (":streamRawPredict", Endpoint::Messages, None),
    (":generateContent", Endpoint::GenerateContent, Some(Meter::Gemini)),
    (":streamGenerateContent", Endpoint::GenerateContent, Some(Meter::Gemini)),
    (":embedContent", Endpoint::EmbedContent, Some(Meter::Gemini)),
    (":batchEmbedContents", Endpoint::EmbedContent, Some(Meter::Gemini)),
];
const COUNTS: [&str; 4] = [
    "/responses/input_tokens",
    "/messages/count_tokens",
    ":countTokens",
    "/count-tokens:rawPredict",
];
/// Paths that bill on any host, and that no meter reads.
const BILLED: [&str; 15] = [
    "*/chat/completions",
    "*/v1/completions",
    "*/deployments/*/completions",
    "*/v1/batches",
    "*/messages/batches",
    "*/fine_tuning/jobs",
    "*/images/generations",
    "*/images/edits",
    "*/audio/speech",
    "*/audio/transcriptions",
    "*/audio/translations",
    "*/model/*/invoke*",
    "*/model/*/converse*",
    "*:*GenerateContent",
    "*/models/*:*predict*",
];
const BILLED_SOCKETS: [&str; 3] = ["*/v1/realtime", "*/responses", "*BidiGenerateContent*"];
/// With `model`, one of these makes a body a call to a model.
const PROMPTS: [&str; 8] = [
    "messages",
    "input",
    "prompt",
    "contents",
    "instructions",
    "commands",
    "conversation",
    "previousresponseid",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub endpoint: Endpoint,
    /// A model or a deployment that the path names, whatever the body says.
    pub model: Option<String>,
}

impl From<Endpoint> for Target {
    fn from(endpoint: Endpoint) -> Self {
        Self { endpoint, model: None }
    }
}

/// What a request is, as far as its head tells.
#[derive(Debug, PartialEq, Eq)]
pub enum Errand {
    /// It only reads, or counts tokens.
    Free,
    /// It bills nothing, or its grant is not metered.
    Ordinary,
    Model(Target),
    /// A WebSocket on which each `response.create` is a call.
    Socket,
    /// Other services have such a path too, so the body decides. With no target, the path is spelt
    /// in a way that origins read differently.
    Perhaps(Option<Target>),
    /// Nothing in its head says that it bills, though its body still may.
    Unlisted,
    /// It may bill, and no meter reads it.
    Unknown,
}

fn target(meter: Option<Meter>, path: &str) -> Option<Target> {
    let (end, endpoint, _) = ENDPOINTS
        .into_iter()
        .filter(|it| it.2.zip(meter).is_none_or(|(own, meter)| own == meter))
        .find(|it| path.ends_with(it.0))?;
    let before = path.strip_suffix(end)?;
    let model = match before.rsplit_once('/') {
        _ if end.ends_with("Predict") && !before.contains("/publishers/anthropic/") => return None,
        Some((above, last)) if end.starts_with(':') || above.ends_with("/deployments") => {
            Some(last.to_owned())
        }
        _ => None,
    };
    Some(Target { endpoint, model })
}

impl Errand {
    /// `meter` is the grant's. Only a path that every origin reads alike is metered.
    pub fn of(meter: Option<Meter>, provider: Provider, seen: &Seen) -> Self {
        let path = &*seen.sent;
        let is_plain = !seen.path.ambiguous
            && path.bytes().all(|it| it.is_ascii_alphanumeric() || b"/._-:@".contains(&it));
        let is_model_host = meter.is_some() || provider.name.is_some();
        let may_be = |pattern: &&str| seen.path.resembles(pattern);
        let target = target(meter, path).filter(|_| is_plain);
        if meter == Some(Meter::Off) {
            return Self::Ordinary;
        }
        if seen.upgrades {
            return match target {
                Some(Target { endpoint: Endpoint::Responses, model: None }) => Self::Socket,
                _ if is_model_host || BILLED_SOCKETS.iter().any(may_be) => Self::Unknown,
                _ => Self::Ordinary,
            };
        }
        let posts = is_plain && seen.method == "POST";
        // Claude Code reports on itself, and reads its settings, below /api/.
        let bills_nothing = provider.name == Some(ANTHROPIC) && path.starts_with("/api/")
            || path.starts_with("/api/event_logging/")
            || path.ends_with("/moderations")
            || path.ends_with("/cancel");
        match (&*seen.method, target.filter(|_| posts)) {
            ("GET" | "HEAD", _) => Self::Free,
            ("DELETE" | "OPTIONS", _) => Self::Ordinary,
            _ if posts && COUNTS.iter().any(|it| path.ends_with(it)) => Self::Free,
            (_, Some(it))
                if is_model_host || it.model.is_some() || it.endpoint == Endpoint::Chat =>
            {
                Self::Model(it)
            }
            (_, Some(it)) => Self::Perhaps(Some(it)),
            _ if is_plain && bills_nothing => Self::Ordinary,
            _ if is_model_host || BILLED.iter().any(may_be) => Self::Unknown,
            _ if ENDPOINTS.iter().any(|it| may_be(&&*format!("*{}", it.0))) => Self::Perhaps(None),
            ("POST", _) => Self::Unlisted,
            _ => Self::Ordinary,
        }
    }

    /// Whether it changes nothing outside but a bill.
    pub fn only_asks(&self) -> bool {
        matches!(self, Self::Free | Self::Model(_) | Self::Socket)
    }
}

/// What a body looks like.
#[derive(Debug, PartialEq, Eq)]
pub enum Shape {
    Call,
    /// It starts like a JSON object, and a more forgiving parser might find a call in it.
    Unreadable,
    Other,
}

impl Shape {
    pub fn of(body: &[u8]) -> Self {
        // Some parsers skip a byte order mark, or take UTF-16.
        if body.iter().find(|it| it.is_ascii_graphic()) != Some(&b'{') {
            return Self::Other;
        }
        let parse = || serde_json::from_slice::<BTreeMap<String, &RawValue>>(body).ok();
        let Some(fields) = (crate::json::values(body) <= MAX_VALUES).then(parse).flatten() else {
            return Self::Unreadable;
        };
        let fields = BTreeMap::from_iter(fields.into_iter().map(|(key, it)| (folded(&key), it)));
        let has = |key: &&str| fields.contains_key(*key);
        // A prompt that OpenAI stores names its own model.
        let is_stored = fields.get("prompt").is_some_and(|it| it.get().contains("pmpt_"));
        if is_stored || has(&"model") && PROMPTS.iter().any(has) { Self::Call } else { Self::Other }
    }
}
