//! A request to a model: the most that it can take, and the same request with a cap.

use std::collections::BTreeMap;

use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{
    Endpoint, Price, Tokens,
    content::{Content, EXTRAS, TIERS, extra, hosted},
};
use crate::json::has_duplicate_key;

/// A small picture can hold many tokens. No listed model counts more than this for one.
const IMAGE_TOKENS: u64 = 50_000;
/// Anthropic adds a prompt of its own for tools, and more for each tool that it defines.
const TOOL_PROMPT_TOKENS: u64 = 1000;
/// For a model whose own most is not known, when the request names none.
const DEFAULT_OUTPUT_TOKENS: u64 = 16_384;
const MAX_VALUES: usize = 1_000_000;

/// Keys that bring in content which the body does not hold.
const REFERENCES: [&str; 5] =
    ["previous_response_id", "conversation", "prompt", "thread", "resumption"];
#[derive(Debug)]
pub struct Call {
    pub endpoint: Endpoint,
    pub model: String,
    /// Something that it asks for, whose cost no list of token prices gives.
    pub unpriceable: Option<String>,
    /// The client did not ask for usage, so the door does, and keeps the answer to itself.
    pub hides_usage: bool,
    /// How many answers it asks for.
    pub choices: u64,
    /// Predicted output, which is billed as output whether or not it is used.
    pub predicted: u64,
    pub least_output: u64,
    asked_output: Option<u64>,
    /// `None` if it refers to content elsewhere.
    own_input: Option<u64>,
    caches: bool,
    caches_long: bool,
    /// Each as it was written, since the order of a schema's keys matters to a model.
    fields: BTreeMap<String, Box<RawValue>>,
}

fn has_key(value: &Value, key: &str) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| has_key(item, key)),
        Value::Object(object) => {
            object.iter().any(|(own, inner)| own == key || has_key(inner, key))
        }
        _ => false,
    }
}

impl Endpoint {
    /// The first is the one to add.
    fn cap_keys(self) -> &'static [&'static str] {
        match self {
            Self::Chat => &["max_completion_tokens", "max_tokens"],
            Self::Responses => &["max_output_tokens"],
            Self::Messages => &["max_tokens"],
            Self::Embeddings => &[],
        }
    }
}

impl Call {
    /// The error says why the provider could read the body otherwise.
    pub fn read(endpoint: Endpoint, bytes: &[u8]) -> Result<Self, String> {
        if crate::json::values(bytes) > MAX_VALUES {
            return Err(format!("its body has over {MAX_VALUES} JSON values"));
        }
        if has_duplicate_key(bytes) {
            return Err("a key stands twice in one object of its body".into());
        }
        let unreadable = |_| "its body is not a JSON object, or is compressed".to_owned();
        let fields: BTreeMap<String, Box<RawValue>> =
            serde_json::from_slice(bytes).map_err(unreadable)?;
        let body: Value = serde_json::from_slice(bytes).map_err(unreadable)?;
        let decisive =
            [&["model", "n", "tools", "stream"], endpoint.cap_keys(), &REFERENCES, &EXTRAS, &TIERS]
                .concat();
        if let Some(key) = fields.keys().find(|key| {
            !decisive.contains(&key.as_str())
                && decisive.iter().any(|it| it.to_uppercase() == key.to_uppercase())
        }) {
            return Err(format!("some providers read the key {key} in lower case"));
        }
        let count = |key: &str| match &body[key] {
            Value::Null => Ok(None),
            given => {
                given.as_u64().map(Some).ok_or_else(|| format!("its {key} is not a whole number"))
            }
        };
        let asked =
            endpoint.cap_keys().iter().map(|key| count(key)).collect::<Result<Vec<_>, _>>()?;
        let mut content = Content::default();
        ["messages", "input", "system", "instructions"]
            .iter()
            .for_each(|key| content.search(&body[key]));
        let refers = content.refers || REFERENCES.iter().any(|key| !body[key].is_null());
        let tools =
            body["tools"].as_array().filter(|it| endpoint == Endpoint::Messages && !it.is_empty());
        let prompts = tools.map_or(0, |all| {
            1 + all.iter().filter(|it| it["input_schema"].is_null()).count() as u64
        });
        let is_anthropic = endpoint == Endpoint::Messages;
        Ok(Self {
            endpoint,
            model: body["model"].as_str().ok_or("it names no model")?.to_owned(),
            unpriceable: hosted(&body["tools"]).or(extra(&body)).or(content.unpriceable),
            hides_usage: endpoint == Endpoint::Chat
                && body["stream"] == true
                && body["stream_options"]["include_usage"] != true,
            choices: count("n")?.unwrap_or(1).max(1),
            predicted: fields.get("prediction").map_or(0, |it| it.get().len() as u64),
            least_output: match endpoint {
                Endpoint::Embeddings => 0,
                Endpoint::Responses => 16,
                _ => body["thinking"]["budget_tokens"].as_u64().unwrap_or(0).saturating_add(1),
            },
            asked_output: asked.into_iter().flatten().min(),
            own_input: (!refers).then_some(
                bytes.len() as u64
                    + content.images * IMAGE_TOKENS
                    + (prompts + 2 * content.tools) * TOOL_PROMPT_TOKENS,
            ),
            caches: !is_anthropic || has_key(&body, "cache_control"),
            caches_long: has_key(&body, "ttl") || has_key(&body, "prompt_cache_retention"),
            fields,
        })
    }

    /// `None` if it refers to content elsewhere, and the model's context is not known.
    pub fn most_input(&self, price: Option<&Price>) -> Option<u64> {
        let context = price.and_then(Price::whole_context).map(|it| u64::from(it.get()));
        // Many texts can be embedded at once, and the context bounds only each.
        let bounded = |own: u64| {
            context.filter(|_| self.endpoint != Endpoint::Embeddings).map_or(own, |it| own.min(it))
        };
        self.own_input.map(bounded).or(context)
    }

    /// For each choice.
    pub fn most_output(&self, price: Option<&Price>) -> u64 {
        let model = price.and_then(|it| it.max_output).map(|it| u64::from(it.get()));
        if self.endpoint == Endpoint::Embeddings {
            return 0;
        }
        if let Some(asked) = self.asked_output {
            return model.map_or(asked, |most| asked.min(most));
        }
        // Some providers refuse a cap that does not fit in the context beside the input. Here a guess
        // will do for the input, since it can only lower the cap.
        let room = price.and_then(Price::whole_context).map_or(u64::MAX, |context| {
            let context = u64::from(context.get());
            context
                .saturating_sub(self.own_input.unwrap_or(0) / 3)
                .max(DEFAULT_OUTPUT_TOKENS.min(context / 4))
        });
        model.unwrap_or(DEFAULT_OUTPUT_TOKENS).min(room)
    }

    /// The dearest way in which `input` tokens and a cap of `output` could be billed.
    pub fn worst(&self, price: Option<&Price>, input: u64, output: u64) -> Tokens {
        let none = Tokens {
            output: output.saturating_add(self.predicted).saturating_mul(self.choices),
            ..Tokens::default()
        };
        let ways = [
            Some(Tokens { cache_read: input, ..none }),
            self.caches.then_some(Tokens { cache_write: input, ..none }),
            (self.caches && self.caches_long).then_some(Tokens { cache_write_long: input, ..none }),
            Some(Tokens { input, ..none }),
        ];
        ways.into_iter()
            .flatten()
            .max_by_key(|it| price.map(|price| price.cost(self.endpoint, it)))
            .unwrap_or(none)
    }

    /// The body to send, or `None` if the one that came will do.
    pub fn rewrite(&mut self, cap: Option<u64>) -> serde_json::Result<Option<Vec<u8>>> {
        let mut fields = std::mem::take(&mut self.fields);
        let number = |raw: &RawValue| raw.get().parse::<u64>().ok();
        let (keys, mut changes) = (self.endpoint.cap_keys(), Vec::new());
        if let Some(cap) = cap {
            let is_over = |key: &&&str| {
                fields.get(**key).and_then(|it| number(it)).is_some_and(|own| own > cap)
            };
            let added = keys.first().filter(|_| self.asked_output.is_none());
            changes.extend(keys.iter().filter(is_over).chain(added).map(|key| (*key, json!(cap))));
        }
        if self.hides_usage {
            let own =
                fields.get("stream_options").and_then(|it| serde_json::from_str(it.get()).ok());
            let mut options: serde_json::Map<_, _> = own.unwrap_or_default();
            options.insert("include_usage".into(), true.into());
            changes.push(("stream_options", options.into()));
        }
        for (key, value) in &changes {
            fields.insert((*key).into(), to_raw_value(value)?);
        }
        (!changes.is_empty()).then(|| serde_json::to_vec(&fields)).transpose()
    }
}
