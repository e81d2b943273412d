//! What one server offers and the profile grants, under the names that the agent sees.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, OnceLock},
    time::Duration,
};

use jsonschema::Validator;
use redoubt_gate::Caller;
use redoubt_model::{
    identity::Service,
    policy::{
        Advice, Denial, rule,
        tools::{self, Offer},
    },
    profile::ToolGrant,
    text::clip,
    tool_name,
};
use redoubt_proto::{CheckPinsRequest, pins_client::PinsClient};
use serde_json::{Value, json};

use crate::upstream::Upstream;

const MAX_PAGES: usize = 256;
const MAX_ITEMS: usize = 4096;
const MAX_LISTING_BYTES: usize = 16 << 20;
const PIN_LIMIT: Duration = Duration::from_secs(8);

/// A tool or a prompt.
pub struct Entry {
    /// The server's own name for it.
    pub own: String,
    /// As the agent is shown it.
    pub definition: Value,
    validator: OnceLock<Result<Validator, String>>,
}

impl Entry {
    pub fn new(own: &str, definition: Value) -> Arc<Self> {
        Arc::new(Self { own: own.into(), definition, validator: OnceLock::new() })
    }

    /// No value is quoted, since a reason cannot be erased from the record. A schema's references
    /// are never fetched.
    pub fn validate(&self, args: &Value) -> Result<(), Denial> {
        let compile = || {
            jsonschema::validator_for(&self.definition["inputSchema"])
                .map_err(|it| clip(&it.to_string(), 200).into_owned())
        };
        let validator = self.validator.get_or_init(compile).as_ref().map_err(|fault| {
            Denial::new(
                rule::SCHEMA,
                Advice::GiveUp,
                format!("the tool's own schema cannot be used: {fault}"),
            )
        })?;
        validator.validate(args).map_err(|error| {
            let fault = format!("{} (at {})", error.masked(), error.schema_path());
            Denial::new(
                rule::SCHEMA,
                Advice::Mend,
                format!("the arguments do not fit the tool's schema: {}", clip(&fault, 400)),
            )
        })
    }
}

/// By exposed name.
type Entries = BTreeMap<String, Arc<Entry>>;

#[derive(Clone, Default)]
pub struct Listing {
    tools: Entries,
    pub prompts: Entries,
    pub resources: Vec<Value>,
    pub templates: Vec<Value>,
    /// Each granted tool's definition as the server gave it, by its own name.
    definitions: HashMap<String, String>,
    /// Names in its grants that match none of its tools.
    pub unmatched: Vec<String>,
}

fn text<'a>(item: &'a Value, key: &str) -> &'a str {
    item[key].as_str().unwrap_or_default()
}

fn rename(items: Vec<Value>, server: &str) -> Result<Entries, String> {
    let mut entries = Entries::new();
    for mut item in items {
        let own = text(&item, "name").to_owned();
        let exposed = tool_name::exposed(server, &own);
        if entries.get(&exposed).is_some_and(|other| other.own != own) {
            return Err(format!("two of its tools would both be called {exposed}; grant only one"));
        }
        item["name"] = exposed.as_str().into();
        entries.insert(exposed, Entry::new(&own, item));
    }
    Ok(entries)
}

impl Listing {
    pub async fn fetch(
        upstream: &Upstream,
        server: &str,
        grants: &[ToolGrant],
    ) -> Result<Self, String> {
        let offered = async |offer: Offer, method: &str, key: &str| {
            let is_granted =
                grants.iter().any(|it| it.server == server && !offer.patterns(it).is_empty());
            let is_there = offer == Offer::Tool
                || !upstream.capabilities()[format!("{}s", offer.kind())].is_null();
            if is_granted && is_there { list(upstream, method, key).await } else { Ok(Vec::new()) }
        };
        let granted = |offer: Offer, mut items: Vec<Value>, key: &str| {
            items.retain(|it| offer.is_listed(grants, server, text(it, key)));
            items
        };
        let all = offered(Offer::Tool, "tools/list", "tools").await?;
        let unmatched = tools::unmatched(
            grants,
            server,
            &Vec::from_iter(all.iter().map(|it| text(it, "name"))),
        );
        let (mut tools, mut definitions) = (granted(Offer::Tool, all, "name"), HashMap::new());
        for tool in &mut tools {
            tool.sort_all_objects();
            definitions.insert(text(tool, "name").to_owned(), tool.to_string());
            // A result with fields removed may no longer fit this, and clients check.
            if Offer::Tool
                .naming(grants, server, text(tool, "name"))
                .any(|(_, it)| !it.redact.is_empty())
            {
                tool.as_object_mut().map(|it| it.remove("outputSchema"));
            }
        }
        // Many servers with resources have no templates, nor the method.
        let templates = offered(Offer::Resource, "resources/templates/list", "resourceTemplates")
            .await
            .unwrap_or_default();
        let left_out = |cause: String| {
            tracing::warn!("a list of {server} is left out, and its tools are offered: {cause:?}");
            Vec::new()
        };
        Ok(Self {
            tools: rename(tools, server)?,
            prompts: rename(
                granted(
                    Offer::Prompt,
                    offered(Offer::Prompt, "prompts/list", "prompts")
                        .await
                        .unwrap_or_else(left_out),
                    "name",
                ),
                server,
            )?,
            resources: granted(
                Offer::Resource,
                offered(Offer::Resource, "resources/list", "resources")
                    .await
                    .unwrap_or_else(left_out),
                "uri",
            ),
            templates: granted(Offer::Resource, templates, "uriTemplate"),
            definitions,
            unmatched: unmatched.into_iter().map(str::to_owned).collect(),
        })
    }

    /// The id of each change, by the server's own name for its tool.
    pub async fn withheld(
        &self,
        caller: &Caller,
        server: &str,
    ) -> Result<HashMap<String, String>, Denial> {
        let identity =
            caller.profile.tool_servers.get(server).map(|it| it.identity()).unwrap_or_default();
        let request = CheckPinsRequest {
            token: caller.jwt(),
            server: server.into(),
            identity,
            tools: self.definitions.clone(),
        };
        let check = |channel, request| async { PinsClient::new(channel).check(request).await };
        let checked = caller.node.replicas(Service::Release).send(PIN_LIMIT, &request, check).await;
        checked.map(|it| it.withheld).map_err(|status| {
            Denial::new(
                rule::PIN,
                Advice::Wait,
                format!(
                    "the tools of {server} cannot be compared with their pins: {}",
                    status.message()
                ),
            )
        })
    }
}

pub struct Catalog {
    pub upstream: Upstream,
    pub listing: Listing,
    /// By exposed name.
    withheld: HashMap<String, String>,
}

impl Catalog {
    pub fn new(
        upstream: Upstream,
        server: &str,
        listing: &Listing,
        withheld: &HashMap<String, String>,
    ) -> Self {
        let withheld = withheld
            .iter()
            .map(|(own, id)| (tool_name::exposed(server, own), id.clone()))
            .collect();
        Self { upstream, listing: listing.clone(), withheld }
    }

    pub fn tools(&self) -> impl Iterator<Item = &Value> {
        let offered =
            self.listing.tools.iter().filter(|(name, _)| !self.withheld.contains_key(*name));
        offered.map(|(_, entry)| &entry.definition)
    }

    pub fn entry(&self, offer: Offer, exposed: &str) -> Result<Arc<Entry>, Denial> {
        if let Some(change) = self.withheld.get(exposed).filter(|_| offer == Offer::Tool) {
            let reason = format!(
                "{exposed} has changed since it was pinned, and is withheld until an owner accepts {change}"
            );
            return Err(Denial::new(rule::PIN, Advice::Ask, reason));
        }
        let entries =
            if offer == Offer::Tool { &self.listing.tools } else { &self.listing.prompts };
        entries.get(exposed).cloned().ok_or_else(|| offer.not_granted(exposed))
    }
}

/// `key` is where each page has its items.
async fn list(upstream: &Upstream, method: &str, key: &str) -> Result<Vec<Value>, String> {
    let (mut items, mut cursors, mut params, mut bytes) =
        (Vec::new(), BTreeSet::new(), json!({}), 0);
    let noun = key.trim_end_matches('s');
    loop {
        let mut page = upstream
            .request(method, params, None)
            .await
            .map_err(|error| format!("it did not list its {key}: {error}"))?;
        bytes += page.to_string().len();
        let Some(Value::Array(listed)) = page.get_mut(key).map(Value::take) else {
            return Err(format!("its answer to {method} is not a list"));
        };
        items.extend(listed.into_iter().filter(Value::is_object));
        if items.len() > MAX_ITEMS || cursors.len() >= MAX_PAGES || bytes > MAX_LISTING_BYTES {
            return Err(format!(
                "its {noun} list passes {MAX_ITEMS} {key}, {MAX_PAGES} pages or {} MiB",
                MAX_LISTING_BYTES >> 20
            ));
        }
        let Some(next) = page["nextCursor"].as_str().filter(|next| !next.is_empty()) else {
            return Ok(items);
        };
        if !cursors.insert(next.to_owned()) {
            return Err(format!("its {noun} list never ends: it gave the same cursor twice"));
        }
        params = json!({ "cursor": next });
    }
}
