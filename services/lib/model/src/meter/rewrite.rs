//! The body that the door sends: the one that came, changed to stay within its hold.

use serde::Serialize;
use serde_json::{
    Result, Value,
    value::{RawValue, to_raw_value},
};

use super::{
    Call, Dialect, Endpoint, Plan,
    content::is_search,
    dialect::{MAX_TOKENS, SERVICE_TIER, STREAM_OPTIONS},
    gemini,
    request::Fields,
};

/// The version of Anthropic's search that runs no code of its own between searches.
const PLAIN_SEARCH: &str = "web_search_20250305";

/// An object in which only what is set changes its spelling.
#[derive(Default)]
struct Object {
    fields: Fields,
    is_changed: bool,
}

impl Object {
    fn of(raw: Option<&RawValue>) -> Self {
        let fields = raw.and_then(|it| serde_json::from_str(it.get()).ok()).unwrap_or_default();
        Self { fields, is_changed: false }
    }

    fn get(&self, key: &str) -> Option<&RawValue> {
        self.fields.get(key).map(AsRef::as_ref)
    }

    fn set(&mut self, key: &str, value: impl Serialize) -> Result<()> {
        self.fields.insert(key.into(), to_raw_value(&value)?);
        self.is_changed = true;
        Ok(())
    }

    fn remove(&mut self, key: &str) {
        self.is_changed |= self.fields.remove(key).is_some();
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.get(key)?.get().parse().ok()
    }

    /// Where the key is missing or zero, a provider sets no limit.
    fn limit(&mut self, key: &str, most: u64) -> Result<()> {
        match self.number(key) {
            Some(own) if (1..=most).contains(&own) => Ok(()),
            _ => self.set(key, most),
        }
    }

    fn within(&mut self, key: &str, edit: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut inner = Self::of(self.get(key));
        edit(&mut inner)?;
        if inner.is_changed { self.set(key, inner.fields) } else { Ok(()) }
    }

    /// Edits each object of a list, and keeps those for which `edit` says so.
    fn each(&mut self, key: &str, edit: impl Fn(&mut Self) -> Result<bool>) -> Result<()> {
        let list = self.get(key).and_then(|it| serde_json::from_str(it.get()).ok());
        let (all, mut kept, mut is_changed): (Vec<Box<RawValue>>, _, _) =
            (list.unwrap_or_default(), Vec::new(), false);
        for raw in all {
            let mut item = Self::of(Some(&raw));
            let stays = edit(&mut item)?;
            is_changed |= item.is_changed || !stays;
            let raw = if item.is_changed { to_raw_value(&item.fields)? } else { raw };
            kept.extend(stays.then_some(raw));
        }
        if is_changed { self.set(key, kept) } else { Ok(()) }
    }

    fn as_search(&self) -> Option<Value> {
        let kind: Value = serde_json::from_str(self.get("type")?.get()).ok()?;
        Some(serde_json::json!({ "type": kind })).filter(is_search)
    }
}

impl Call {
    /// The body to send, or `None` if the one that came will do. `held` is the plan and the cap that
    /// a budget has room for. The body is not kept, so this is the last use of it.
    pub fn rewrite(
        &mut self,
        held: Option<(Plan, u64)>,
        dialect: Dialect,
    ) -> Result<Option<Vec<u8>>> {
        let mut body = Object { fields: std::mem::take(&mut self.fields), is_changed: false };
        if let Some((plan, cap)) = held {
            self.cap(&mut body, cap, dialect)?;
            self.follow(&mut body, plan)?;
        }
        let falls_back = held.map_or(!self.fallbacks.is_empty(), |it| it.0.falls_back);
        if self.endpoint == Endpoint::Messages && !falls_back {
            body.remove("fallbacks");
        }
        if dialect.hides_usage(self) {
            body.within(STREAM_OPTIONS, |it| it.set("include_usage", true))?;
        }
        body.is_changed.then(|| serde_json::to_vec(&body.fields)).transpose()
    }

    fn cap(&self, body: &mut Object, cap: u64, dialect: Dialect) -> Result<()> {
        let spelt = |object: &Object, key: &str| {
            gemini::spelling(object.fields.keys(), key).map_or(key, String::as_str).to_owned()
        };
        if self.endpoint == Endpoint::GenerateContent {
            let config = spelt(body, gemini::CONFIG);
            return body.within(&config, |it| it.limit(&spelt(it, gemini::CAP), cap));
        }
        let keys = self.endpoint.cap_keys();
        let given = Vec::from_iter(keys.iter().filter(|it| body.number(it).is_some()));
        for key in &given {
            // For a chat completion, some providers read zero as no cap.
            if body.number(key) > Some(cap)
                || self.endpoint == Endpoint::Chat && body.number(key) == Some(0)
            {
                body.set(key, cap)?;
            }
        }
        if self.endpoint == Endpoint::Chat && dialect.cap == MAX_TOKENS && !given.is_empty() {
            body.limit(MAX_TOKENS, cap)?;
        }
        let own = if self.endpoint == Endpoint::Chat { Some(&dialect.cap) } else { keys.first() };
        if let Some(key) = own.filter(|_| given.is_empty()) {
            keys.iter().for_each(|null| body.remove(null));
            body.set(key, cap)?;
        }
        body.each("fallbacks", |it| match it.get(MAX_TOKENS) {
            Some(_) => it.limit(MAX_TOKENS, cap).map(|()| true),
            None => Ok(true),
        })
    }

    fn follow(&self, body: &mut Object, plan: Plan) -> Result<()> {
        if plan.pins_tier {
            body.set(SERVICE_TIER, "default")?;
        }
        match (self.search, self.endpoint) {
            (None, _) => Ok(()),
            _ if plan.searches == 0 => body.each("tools", |it| Ok(it.as_search().is_none())),
            (_, Endpoint::Messages) => body.each("tools", |tool| {
                let Some(search) = tool.as_search() else { return Ok(true) };
                if search["type"] != PLAIN_SEARCH {
                    tool.set("allowed_callers", ["direct"])?;
                }
                tool.limit("max_uses", plan.searches).map(|()| true)
            }),
            _ => body.limit("max_tool_calls", plan.searches),
        }
    }
}
