//! The free request with which a provider counts a call's input, where its bytes are too many.

use std::collections::BTreeMap;

use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{Call, Endpoint, content::Elsewhere, request::folded};

/// Below this, a count would free too little to be worth a request.
const WORTH_COUNTING: u64 = 4096;
/// For each JSON value of a chat's messages: more than the marks that a model gets around one.
const FRAMING_TOKENS: u64 = 4;
/// The keys that the counting endpoints take, folded.
const COUNTED: [&str; 16] = [
    "model",
    "messages",
    "system",
    "thinking",
    "contextmanagement",
    "tools",
    "toolchoice",
    "outputconfig",
    "anthropicversion",
    "input",
    "instructions",
    "previousresponseid",
    "reasoning",
    "text",
    "contents",
    "systeminstruction",
];

/// Every key and value, a line each.
fn spell_out(value: &Value, text: &mut String) {
    match value {
        Value::Array(items) => items.iter().for_each(|it| spell_out(it, text)),
        Value::Object(object) => object.iter().for_each(|(key, inner)| {
            text.extend([key, "\n"]);
            spell_out(inner, text)
        }),
        Value::String(own) => text.extend([own, "\n"]),
        other => text.extend([&other.to_string(), "\n"]),
    }
}

impl Call {
    fn is_counted(&self, key: &str) -> bool {
        match self.endpoint {
            Endpoint::Chat => key == "messages",
            _ => COUNTED.contains(&&*folded(key)),
        }
    }

    fn can_be_counted(&self) -> bool {
        let is_all_text =
            self.content.elsewhere == Elsewhere::Nothing && self.content.added_tokens == 0;
        self.content.elsewhere != Elsewhere::Changing
            && self.own_input().is_none_or(|it| it >= WORTH_COUNTING)
            && match self.endpoint {
                Endpoint::Chat => is_all_text && self.earlier.is_none() && !self.is_deployment,
                // Anthropic's count takes no thread.
                Endpoint::Messages => self.earlier.is_none(),
                _ => true,
            }
    }

    /// Its path and its body, if the call's API has such a request. `path` is the call's own.
    pub fn count_request(&self, path: &str) -> Option<(String, Vec<u8>)> {
        if !self.can_be_counted() {
            return None;
        }
        let counted = self.fields.iter().filter(|it| self.is_counted(it.0));
        let mut body: BTreeMap<&str, Box<RawValue>> =
            counted.map(|(key, it)| (key.as_str(), it.clone())).collect();
        let (model, named) = (to_raw_value(&self.model).ok()?, path.rsplit_once(':'));
        let path = match (self.endpoint, named.and_then(|it| it.0.rsplit_once('/'))) {
            // Chat completions have no count of their own, so their words are counted as one text.
            (Endpoint::Chat, _) => {
                let mut text = String::new();
                spell_out(&serde_json::from_str(body.get("messages")?.get()).ok()?, &mut text);
                body = [("model", model), ("input", to_raw_value(&text).ok()?)].into();
                format!("{}responses/input_tokens", path.strip_suffix("chat/completions")?)
            }
            (Endpoint::Responses, _) => format!("{path}/input_tokens"),
            (Endpoint::Compact, _) => format!("{}input_tokens", path.strip_suffix("compact")?),
            (Endpoint::Messages, Some((models, _))) if path.ends_with("Predict") => {
                body.insert("model", model);
                format!("{models}/count-tokens:rawPredict")
            }
            (Endpoint::Messages, _) => format!("{path}/count_tokens"),
            (Endpoint::GenerateContent, _) => {
                // Vertex takes the keys as they are, and the Gemini API only inside another.
                if !path.contains("/publishers/") {
                    body.insert("model", to_raw_value(&format!("models/{}", self.model)).ok()?);
                    body = [("generateContentRequest", to_raw_value(&body).ok()?)].into();
                }
                format!("{}:countTokens", named?.0)
            }
            _ => return None,
        };
        Some((path, serde_json::to_vec(&body).ok()?))
    }

    /// Takes in the answer to `count_request`. What that left out stays at a token a byte, and
    /// the count gets a margin, since providers say that the bill may differ from it by a little.
    pub fn take_count(&mut self, reply: &[u8]) {
        let reply: Value = serde_json::from_slice(reply).unwrap_or_default();
        let count = reply["input_tokens"].as_u64().or(reply["totalTokens"].as_u64());
        let beside_the_count = |key: &str, raw: &RawValue| match self.is_counted(key) {
            false => raw.get().len() as u64,
            true if self.endpoint == Endpoint::Chat => {
                crate::json::values(raw.get().as_bytes()) as u64 * FRAMING_TOKENS
            }
            true => 0,
        };
        let rest: u64 = self.fields.iter().map(|it| beside_the_count(it.0, it.1)).sum();
        self.counted = count.filter(|it| *it > 0).map(|it| it.saturating_add(it / 50 + 64 + rest));
    }
}
