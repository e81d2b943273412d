//! The keys of a request to OpenAI's or Anthropic's API that bear on its cost.

use serde_json::{Value, json};

use super::{
    Call, Endpoint,
    content::{Elsewhere, TOOL_PROMPT_TOKENS, is_search},
    prices::PRIORITY,
    request::{STANDARD, Search, whole_number},
};

/// Each has the provider do, and bill, work that no cap bounds. Those from `models` on are not the
/// makers', but OpenRouter's, xAI's, Alibaba's and local servers'.
const UNBOUNDED: [&str; 18] = [
    "audio",
    "background",
    "background_options",
    "container",
    "mcp_servers",
    "multi_agent/enabled",
    "reasoning/experimental/persistent",
    "web_search_options",
    "models",
    "plugins",
    "preset",
    "search_parameters",
    "enable_search",
    "best_of",
    "max_new_tokens",
    "n_predict",
    "num_predict",
    "extra_body",
];
/// Each brings in input that may change before the call is made.
const REFERENCES: [&str; 3] = ["conversation", "prompt", "resumption/token"];
const OTHERS: [&str; 19] = [
    "store",
    "model",
    "n",
    "tools",
    "stream",
    "messages",
    "input",
    "system",
    "instructions",
    "prediction",
    "modalities",
    "service_tier",
    "speed",
    "inference_geo",
    "context_management",
    "fallbacks",
    "thread",
    "previous_response_id",
    "max_tool_calls",
];
const STANDARD_TIERS: [&str; 5] = ["default", STANDARD, "standard_only", "on_demand", "scale"];
/// Anthropic takes no more.
const MAX_FALLBACKS: usize = 3;

/// The keys at the top of a body that the meter goes by.
pub fn decisive() -> impl Iterator<Item = &'static str> {
    let all = UNBOUNDED.into_iter().chain(REFERENCES).chain(OTHERS);
    all.filter_map(|it| it.split('/').next())
}

/// The name under which a price lists it. `None` leaves the choice to the account's settings.
pub fn tier(endpoint: Endpoint, name: &str) -> Option<String> {
    let name = name.to_lowercase();
    match name.strip_prefix("on_demand_").unwrap_or(&name) {
        "auto" => None,
        "fast" if endpoint != Endpoint::Messages => Some(PRIORITY.into()),
        own if STANDARD_TIERS.contains(&own) || own.ends_with("unspecified") => {
            Some(STANDARD.into())
        }
        own => Some(crate::text::clip(own, 32).into_owned()),
    }
}

fn is_given(body: &Value, path: &str) -> bool {
    body.pointer(&format!("/{path}"))
        .is_some_and(|it| ![Value::Null, json!(false), json!([])].contains(it))
}

impl Call {
    pub(super) fn read_options(&mut self, body: &Value) -> Result<(), String> {
        ["messages", "input", "system", "instructions"]
            .iter()
            .for_each(|key| self.content.read_items(&body[key]));
        self.read_tools(body)?;
        self.read_unbounded(body);
        if REFERENCES.iter().any(|it| is_given(body, it)) {
            self.content.refer(Elsewhere::Changing);
        }
        let earlier = [&body["previous_response_id"], &body["thread"]["previous_message_id"]];
        match earlier.map(|it| (!it.is_null()).then(|| it.as_str().unwrap_or_default())) {
            [None, None] => {}
            [Some(id), None] | [None, Some(id)] => self.earlier = Some(id.to_owned()),
            _ => self.content.refer(Elsewhere::Changing),
        }
        self.choices = whole_number(&body["n"], "n")?.unwrap_or(1).max(1);
        self.least_output = match self.endpoint {
            Endpoint::Responses => 16,
            _ => body["thinking"]["budget_tokens"].as_u64().unwrap_or(0).saturating_add(1),
        };
        self.lacks_usage = self.endpoint == Endpoint::Chat
            && body["stream"] == true
            && body["stream_options"]["include_usage"] != true;
        self.is_warm_up = body["generate"] == false;
        if self.endpoint == Endpoint::Search {
            let count = |key| body["commands"][key].as_array().map_or(0, Vec::len) as u64;
            self.queries = (count("search_query") + count("image_query")).max(1);
        }
        if self.endpoint == Endpoint::Messages {
            return self.read_anthropics(body);
        }
        if is_given(body, "fallbacks") {
            self.content.refuse("what `fallbacks` asks for".into());
        }
        self.tier = body["service_tier"].as_str().and_then(|it| tier(self.endpoint, it));
        Ok(())
    }

    fn read_anthropics(&mut self, body: &Value) -> Result<(), String> {
        let entries = body["fallbacks"].as_array().map(Vec::as_slice).unwrap_or_default();
        if entries.len() > MAX_FALLBACKS {
            return Err(format!("it has over {MAX_FALLBACKS} fallbacks"));
        }
        self.fallbacks = match body["fallbacks"] {
            Value::Null | Value::Array(_) => {
                entries.iter().map(|it| it["model"].as_str().map(str::to_owned)).collect()
            }
            _ => vec![None],
        };
        let speeds = [body].into_iter().chain(entries).filter_map(|it| it["speed"].as_str());
        let dearer = speeds.filter_map(|it| tier(self.endpoint, it)).find(|it| it != STANDARD);
        self.tier = dearer.or(Some(STANDARD.into()));
        // The workspace's own setting applies to a request that does not say.
        self.may_be_regional = body["inference_geo"] != "global";
        let tools = body["tools"].as_array().filter(|it| !it.is_empty());
        let prompts =
            tools.map_or(0, |all| 1 + all.iter().filter(|it| it["input_schema"].is_null()).count());
        self.content.added_tokens += prompts as u64 * TOOL_PROMPT_TOKENS;
        if is_given(body, "compaction") {
            self.content.added_tokens += TOOL_PROMPT_TOKENS;
        }
        Ok(())
    }

    fn read_tools(&mut self, body: &Value) -> Result<(), String> {
        self.content.read_tools(&body["tools"]);
        if self.content.searches == 0 {
            return Ok(());
        }
        let tools = body["tools"].as_array().map(Vec::as_slice).unwrap_or_default();
        let on_top = Vec::from_iter(tools.iter().filter(|it| is_search(it)));
        let is_only_on_top = on_top.len() as u64 == self.content.searches;
        let asked = match (self.endpoint, &on_top[..]) {
            (Endpoint::Responses, _) => whole_number(&body["max_tool_calls"], "max_tool_calls")?,
            (Endpoint::Messages, [tool]) if is_only_on_top => {
                whole_number(&tool["max_uses"], "max_uses")?
            }
            // A summary runs no tools.
            (Endpoint::Compact, _) => return Ok(()),
            _ => {
                self.content.refuse("the hosted tool web_search, declared in this way,".into());
                return Ok(());
            }
        };
        let is_chosen = body["tool_choice"].to_string().contains("web_search");
        let is_optional = is_only_on_top && tools.len() > on_top.len() && !is_chosen;
        self.search = Some(Search { asked, is_optional });
        self.searches_in_input = !is_only_on_top;
        Ok(())
    }

    fn read_unbounded(&mut self, body: &Value) {
        let others = [
            ("reasoning/mode", body["reasoning"]["mode"].as_str().is_some_and(|it| it != STANDARD)),
            ("context_management", body["context_management"].to_string().contains("compact")),
            ("modalities", is_given(body, "modalities") && body["modalities"] != json!(["text"])),
            // A stored prompt may bring hosted tools of its own.
            ("prompt", body["prompt"].is_object() && !is_given(body, "tools")),
        ];
        let given = UNBOUNDED.into_iter().find(|it| is_given(body, it));
        if let Some(key) = given.or(others.iter().find(|it| it.1).map(|it| it.0)) {
            self.content.refuse(format!("what `{}` asks for", key.replace('/', ".")));
        }
        if ["-search-", ":online", "@preset"].iter().any(|it| self.model.contains(it)) {
            self.content.refuse("a model that searches by itself".into());
        }
    }
}
