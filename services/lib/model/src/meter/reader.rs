//! Finds the usage in a model's reply, as the reply goes by.

use std::collections::BTreeMap;

use serde_json::{Map, Value, value::RawValue};

use super::{Endpoint, Report, Tokens, options::tier};
use crate::text::clip;

/// A longer event, or a longer reply that is not streamed, passes unread.
const MAX_BYTES: usize = 8 << 20;
const MAX_NAME_BYTES: usize = 512;
const LAST_EVENTS: [&str; 4] =
    ["message_stop", "response.completed", "response.incomplete", "response.failed"];

/// An object whose values are parsed only if they are asked for, since most are the answer itself.
#[derive(Default)]
struct Said<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Said<'a> {
    fn parse(json: &'a [u8]) -> Self {
        Self(serde_json::from_slice(json).unwrap_or_default())
    }

    fn get<T: serde::Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.0.get(key)?.get()).ok()
    }

    fn text(&self, key: &str) -> Option<String> {
        self.get::<String>(key).map(|it| clip(&it, MAX_NAME_BYTES).into_owned())
    }

    fn object(&self, key: &str) -> Option<Self> {
        self.get(key).map(Self)
    }

    fn list(&self, key: &str) -> Option<Vec<Self>> {
        Some(self.get::<Vec<_>>(key)?.into_iter().map(Self).collect())
    }

    fn is(&self, kind: &str) -> bool {
        self.text("type").as_deref() == Some(kind)
    }

    /// Opening a page is a use of the search tool that is not billed.
    fn is_billed_search(&self) -> bool {
        self.is("web_search_call") && self.object("action").is_none_or(|it| it.is("search"))
    }
}

pub struct Reader {
    endpoint: Endpoint,
    hides_usage: bool,
    /// The event that has yet to end, or the whole reply.
    pending: Vec<u8>,
    has_given_up: bool,
    usage: Map<String, Value>,
    /// The provider's own count of searches, where the report has those that were seen.
    billed_searches: Option<u64>,
    has_output: bool,
    /// How often the model has stopped to use hosted tools. Claude can ask for several at one stop.
    tool_rounds: u64,
    is_within_round: bool,
    report: Report,
}

impl Reader {
    pub fn new(endpoint: Endpoint, is_stream: bool, hides_usage: bool) -> Self {
        Self {
            endpoint,
            hides_usage: is_stream && hides_usage,
            pending: Vec::new(),
            has_given_up: false,
            usage: Map::new(),
            billed_searches: None,
            has_output: false,
            tool_rounds: 0,
            is_within_round: false,
            report: Report { is_stream, ..Report::default() },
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
            if self.report.is_stream
                && (self.pending.ends_with(b"\n\n") || self.pending.ends_with(b"\n\r\n"))
            {
                let event = std::mem::take(&mut self.pending);
                if !self.read_event(&event) {
                    passed.extend(event);
                }
            }
        }
        if self.pending.len() > MAX_BYTES {
            // What follows is not seen, so the reply counts as one that was not streamed.
            (self.has_given_up, self.report.is_final, self.report.is_stream) = (true, false, false);
            passed.append(&mut self.pending);
        }
        self.hides_usage.then_some(passed)
    }

    /// At the true end of the reply. Gives what was still kept back.
    pub fn finish(&mut self) -> Vec<u8> {
        let rest = std::mem::take(&mut self.pending);
        if self.report.is_stream {
            self.read_event(&rest);
        } else if let Ok(pieces) = serde_json::from_slice::<Vec<&RawValue>>(&rest) {
            // Google streams a list unless it is asked for events.
            pieces.iter().for_each(|it| _ = self.read(it.get().as_bytes()));
        } else if !self.has_given_up {
            self.read(&rest);
        }
        // Some servers give a running count with every piece, of which the last is the whole.
        let has_no_last_event = matches!(self.endpoint, Endpoint::Chat | Endpoint::GenerateContent);
        self.report.is_final |= has_no_last_event && !self.has_given_up;
        if self.hides_usage { rest } else { Vec::new() }
    }

    /// Whether the event holds usage and nothing else.
    fn read_event(&mut self, event: &[u8]) -> bool {
        let data =
            event.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
        let data = Vec::from_iter(data).join(&b'\n');
        // A client may hang up as soon as it has this.
        self.report.is_final |= self.endpoint == Endpoint::Chat && data.trim_ascii() == b"[DONE]";
        self.read(&data)
    }

    /// One event's data, one message of a WebSocket, or a whole reply. Says as `read_event` does.
    pub fn read(&mut self, json: &[u8]) -> bool {
        let said = Said::parse(json);
        let inner = said.object("response").or_else(|| said.object("message"));
        let (reply, choices) = (inner.as_ref().unwrap_or(&said), said.list("choices"));
        // Groq and Moonshot each have a place of their own for a stream's usage.
        let groq = said.object("x_groq");
        let holders = [&said, reply].into_iter().chain(&groq).chain(choices.iter().flatten());
        let usage: Option<Map<String, Value>> =
            { holders }.find_map(|it| it.get("usage").or_else(|| it.get("usageMetadata")));
        let is_bare = usage.is_some() && choices.is_some_and(|it| it.is_empty());
        // Counts are cumulative, so each replaces the one before.
        self.usage.extend(usage.into_iter().flatten().filter(|(_, count)| !count.is_null()));
        self.read_tools(&said, reply);
        let report = &mut self.report;
        self.has_output |=
            ["content_block", "item", "delta"].iter().any(|key| said.0.contains_key(*key));
        let has_failed = said.is("error") || said.is("response.failed");
        let names_its_events = matches!(self.endpoint, Endpoint::Messages | Endpoint::Responses);
        report.has_failed_early = (report.has_failed_early || has_failed)
            && report.is_stream
            && names_its_events
            && !self.has_output;
        report.id = report.id.take().or_else(|| reply.text("id"));
        report.model = report.model.take().or_else(|| reply.text("model"));
        report.tier = reply.text("service_tier").or(report.tier.take());
        report.is_final |= match said.text("type") {
            _ if !report.is_stream => {
                !matches!(said.text("status").as_deref(), Some("queued" | "in_progress"))
            }
            Some(kind) if LAST_EVENTS.contains(&&*kind) => true,
            _ => is_bare,
        };
        is_bare
    }

    fn read_tools(&mut self, said: &Said, reply: &Said) {
        let report = &mut self.report;
        if let Some(block) = said.object("content_block") {
            let is_use = block.is("server_tool_use");
            report.tool_uses += u64::from(is_use);
            self.tool_rounds += u64::from(is_use && !self.is_within_round);
            self.is_within_round = is_use;
            report.fallbacks += u64::from(block.is("fallback"));
        }
        if let Some(item) = said.object("item") {
            let has_begun = said.is("response.output_item.added") && item.is("web_search_call");
            let has_ended = said.is("response.output_item.done") && item.is_billed_search();
            report.tool_uses += u64::from(has_begun);
            self.tool_rounds += u64::from(has_begun);
            report.searches += u64::from(has_ended);
        }
        let listed = reply.list("output").into_iter().flatten().filter(Said::is_billed_search);
        report.searches = report.searches.max(listed.count() as u64);
        let billed = reply.object("tool_usage").and_then(|it| it.object("web_search"));
        // The first events of a stream have a count of none.
        let billed = billed.and_then(|it| it.get("num_requests"));
        let is_last = said.text("type").is_none_or(|it| LAST_EVENTS.contains(&&*it));
        self.billed_searches = billed.filter(|_| is_last).or(self.billed_searches);
    }

    pub fn is_final(&self) -> bool {
        self.report.is_final
    }

    pub fn tool_rounds(&self) -> u64 {
        self.tool_rounds
    }

    pub fn report(&self) -> Report {
        let (usage, seen) = (Value::Object(self.usage.clone()), self.report.clone());
        let counts = Tokens::read(self.endpoint, &usage);
        let pass = |it: &Value| {
            let model = it["model"].as_str().map(|it| clip(it, MAX_NAME_BYTES).into_owned());
            Some((model, Tokens::read(self.endpoint, it)?.0))
        };
        // Anthropic's `service_tier` is about capacity that was paid for beforehand.
        let named = match self.endpoint {
            Endpoint::Messages => usage["speed"].as_str(),
            _ => usage["serviceTier"].as_str().or(usage["trafficType"].as_str()),
        };
        let searches = usage["server_tool_use"]["web_search_requests"].as_u64();
        Report {
            tokens: counts.map(|it| it.0),
            passes: usage["iterations"].as_array().into_iter().flatten().filter_map(pass).collect(),
            is_final: seen.is_final && counts.is_none_or(|it| it.1),
            searches: searches.or(self.billed_searches).unwrap_or(seen.searches),
            tier: named.or(seen.tier.as_deref()).and_then(|it| tier(self.endpoint, it)),
            is_regional: usage["inference_geo"]
                .as_str()
                .map(|it| !["global", "not_available", ""].contains(&it)),
            cost: usage["cost"].as_f64().filter(|_| usage["is_byok"] != true),
            ..seen
        }
    }
}
