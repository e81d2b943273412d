//! A request to a model, and the most tokens that it can take.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde_json::{Value, value::RawValue};

use super::{
    Endpoint, Price, Target,
    content::{Content, Elsewhere},
    options,
};
use crate::{json::has_duplicate_key, text::clip};

pub(super) const STANDARD: &str = "standard";
pub(super) const MAX_VALUES: usize = 1_000_000;
const MAX_MODEL_BYTES: usize = 512;
/// For a model whose own most is not known, when the request names none.
const DEFAULT_OUTPUT_TOKENS: u64 = 16_384;

/// Each as it was written, since the order of a schema's keys matters to a model.
pub(super) type Fields = BTreeMap<String, Box<RawValue>>;

/// The provider's web search, offered to the model.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Search {
    /// The most uses that the request allows.
    pub asked: Option<u64>,
    /// It is one tool among others, so the call makes sense without it.
    pub is_optional: bool,
}

/// What a reply leaves with the provider, for a later call to go on from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Earlier {
    pub(super) input: u64,
    /// Of every reply so far, since thoughts that one turn left out can return in the next.
    pub(super) output: u64,
    pub(super) searches: bool,
    /// A hash of its name. Another model could count the same conversation as more tokens.
    pub(super) model: u64,
}

#[derive(Debug)]
pub struct Call {
    pub endpoint: Endpoint,
    pub model: String,
    /// The model is a name that its owner gave to one of Azure's.
    pub(super) is_deployment: bool,
    /// The models that may answer in its place. `None` is one of the provider's choosing.
    pub fallbacks: Vec<Option<String>>,
    /// The id of the reply that it goes on from.
    pub earlier: Option<String>,
    pub(super) recalled: Option<Earlier>,
    /// `None` leaves it to the account's settings.
    pub tier: Option<String>,
    pub(super) may_be_regional: bool,
    pub(super) content: Content,
    pub(super) search: Option<Search>,
    /// The search tool is among its items, where the provider keeps it for later calls.
    pub(super) searches_in_input: bool,
    /// Its items can be taken up again by any call, through any door.
    pub(super) is_stored: bool,
    /// For a request that is nothing but searches.
    pub(super) queries: u64,
    /// It is a stream that did not ask for its usage.
    pub(super) lacks_usage: bool,
    /// It only has the provider get ready, which may cost nothing.
    pub(super) is_warm_up: bool,
    /// How many answers it asks for.
    pub(super) choices: u64,
    pub(super) least_output: u64,
    pub(super) asked_output: Option<u64>,
    /// Predicted output, which is billed as output whether or not it is used.
    pub(super) predicted: u64,
    pub(super) caches: bool,
    pub(super) caches_long: bool,
    pub(super) bytes: u64,
    /// The provider's count of its input.
    pub(super) counted: Option<u64>,
    pub(super) fields: Fields,
}

/// A key as the most forgiving provider reads it.
pub(super) fn folded(key: &str) -> String {
    key.to_uppercase().to_lowercase().replace('_', "")
}

pub(super) fn whole_number(value: &Value, key: &str) -> Result<Option<u64>, String> {
    match value {
        Value::Null => Ok(None),
        given => given.as_u64().map(Some).ok_or_else(|| format!("its {key} is not a whole number")),
    }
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
    /// The keys at the top of a body that cap its output.
    pub(super) fn cap_keys(self) -> &'static [&'static str] {
        match self {
            Self::Chat => &["max_completion_tokens", "max_tokens"],
            Self::Responses => &["max_output_tokens"],
            Self::Messages => &["max_tokens"],
            _ => &[],
        }
    }
}

impl Call {
    /// The error says why the provider could read the body otherwise.
    pub fn read(Target { endpoint, model }: Target, bytes: &[u8]) -> Result<Self, String> {
        if crate::json::values(bytes) > MAX_VALUES {
            return Err(format!("its body has over {MAX_VALUES} JSON values"));
        }
        if has_duplicate_key(bytes) {
            return Err("a key stands twice in one object of its body".into());
        }
        let unreadable = |_| "its body is not a JSON object".to_owned();
        let fields: Fields = serde_json::from_slice(bytes).map_err(unreadable)?;
        let body: Value = serde_json::from_slice(bytes).map_err(unreadable)?;
        let is_googles = matches!(endpoint, Endpoint::GenerateContent | Endpoint::EmbedContent);
        let is_deployment = model.is_some() && !is_googles && endpoint != Endpoint::Messages;
        let model = model.as_deref().or(body["model"].as_str()).ok_or("it names no model")?;
        if model.len() > MAX_MODEL_BYTES {
            return Err(format!("its model's name has over {MAX_MODEL_BYTES} bytes"));
        }
        let asked = endpoint.cap_keys().iter().map(|key| whole_number(&body[key], key));
        let mut call = Self {
            endpoint,
            model: model.to_owned(),
            is_deployment,
            fallbacks: Vec::new(),
            earlier: None,
            recalled: None,
            tier: None,
            may_be_regional: false,
            content: Content::default(),
            search: None,
            searches_in_input: false,
            is_stored: body["store"] != false || !body["conversation"].is_null(),
            queries: 0,
            lacks_usage: false,
            is_warm_up: false,
            choices: 1,
            least_output: 1,
            asked_output: asked
                .collect::<Result<Vec<_>, _>>()?
                .into_iter()
                .flatten()
                .filter(|cap| *cap > 0 || endpoint != Endpoint::Chat)
                .min(),
            predicted: fields.get("prediction").map_or(0, |it| it.get().len() as u64),
            caches: endpoint != Endpoint::Messages || has_key(&body, "cache_control"),
            caches_long: has_key(&body, "ttl") || has_key(&body, "prompt_cache_retention"),
            bytes: bytes.len() as u64,
            counted: None,
            fields,
        };
        if is_googles {
            call.read_googles(&body)?;
        } else {
            call.check_spellings()?;
            call.read_options(&body)?;
        }
        // The turns that a thread holds may have asked for any kind of cache.
        if endpoint == Endpoint::Messages && call.earlier.is_some() {
            (call.caches, call.caches_long) = (true, true);
        }
        Ok(call)
    }

    fn check_spellings(&self) -> Result<(), String> {
        let decisive = options::decisive().chain(self.endpoint.cap_keys().iter().copied());
        let decisive = BTreeMap::from_iter(decisive.map(|it| (folded(it), it)));
        self.fields.keys().try_for_each(|key| match decisive.get(&folded(key)) {
            Some(own) if own != key => {
                Err(format!("some providers read the key {} as {own}", clip(key, 64)))
            }
            _ => Ok(()),
        })
    }

    /// Something that it asks for, whose cost has no bound.
    pub fn unpriceable(&self) -> Option<&str> {
        // A later call could use such a tool without declaring it, and so with no hold for it.
        let stored = (self.searches_in_input && self.is_stored)
            .then_some("the hosted tool web_search among input items that are stored");
        self.content.unpriceable.as_deref().or(stored)
    }

    pub(super) fn model_hash(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.model.hash(&mut hasher);
        hasher.finish()
    }

    /// Takes in what is known of the reply that it goes on from.
    pub fn recall(&mut self, earlier: Earlier) {
        self.recalled = Some(earlier).filter(|it| it.model == self.model_hash());
        if earlier.searches && self.endpoint == Endpoint::Responses {
            self.search.get_or_insert_default().is_optional = false;
            self.searches_in_input = true;
        }
    }

    /// A token a byte. `None` if the body does not hold all of the input.
    pub(super) fn own_input(&self) -> Option<u64> {
        let earlier = match (&self.earlier, self.recalled) {
            (None, _) => 0,
            (Some(_), recalled) => recalled.map(|it| it.input.saturating_add(it.output))?,
        };
        (self.content.elsewhere == Elsewhere::Nothing).then(|| {
            earlier.saturating_add(
                self.bytes.saturating_sub(self.content.picture_bytes) + self.content.added_tokens,
            )
        })
    }

    /// `None` if it refers to content elsewhere, and the model's context is not known.
    pub fn most_input(&self, price: Option<&Price>) -> Option<u64> {
        let context = price.and_then(Price::whole_context).map(|it| u64::from(it.get()));
        // Many texts can be embedded at once, and the context bounds only each.
        let context = context.filter(|_| !self.endpoint.embeds());
        [self.own_input(), self.counted, context].into_iter().flatten().min()
    }

    /// For each choice.
    pub fn most_output(&self, price: Option<&Price>) -> u64 {
        let model = price.and_then(|it| it.max_output).map(|it| u64::from(it.get()));
        if !self.endpoint.writes() {
            return 0;
        }
        if let Some(asked) = self.asked_output {
            return model.map_or(asked, |most| asked.min(most));
        }
        // Some providers refuse a cap that does not fit in the context beside the input. Here a guess
        // will do for the input, since it can only lower the cap.
        let context = price.and_then(Price::whole_context);
        let room = context.filter(|_| self.endpoint != Endpoint::Compact).map_or(u64::MAX, |it| {
            let context = u64::from(it.get());
            context
                .saturating_sub(self.own_input().unwrap_or(0) / 3)
                .max(DEFAULT_OUTPUT_TOKENS.min(context / 4))
        });
        model.unwrap_or(DEFAULT_OUTPUT_TOKENS).min(room)
    }
}
