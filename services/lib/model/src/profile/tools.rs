//! Tool servers, and grants of what they offer.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{Class, Effect, EgressGrant, Jurisdiction, Label, is_default};
use crate::{
    autonomy::Rung, condition::Condition, host::HostPattern, money::Money, secret, url::Url,
};

/// What a remote server's placeholders are made for, in place of a variable.
const IN_A_HEADER: &str = "header";
/// What a tool server may ask of the agent's client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ClientRequest {
    Sampling,
    Elicitation,
    Roots,
}

impl ClientRequest {
    pub fn method(self) -> &'static str {
        match self {
            Self::Sampling => "sampling/createMessage",
            Self::Elicitation => "elicitation/create",
            Self::Roots => "roots/list",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolServer {
    /// A program that speaks MCP on its standard input and output.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// Variables for `command`.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Paths that it may read, besides the run's.
    #[serde(default)]
    pub read: Vec<String>,
    /// The hosts that `command` may reach.
    #[serde(default)]
    pub egress: Vec<EgressGrant>,
    /// The command of a stand-in, which takes its place for a release in research.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub simulate: Vec<String>,
    /// In place of `command`: a server that speaks streamable HTTP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub url: Option<Url>,
    /// In place of `command`: the address of an enrolled interlock, as HOST:PORT.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// The name of a secret that is sent to `url` as a bearer token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// Sent to `url`. A value may hold ${secret:NAME}.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// As on an egress grant, for `url`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// As on an egress grant, for `url`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub private: bool,
    /// What it may ask of the agent's client.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub client_requests: Vec<ClientRequest>,
}

impl ToolServer {
    /// Whether the runner starts it, inside the boundary.
    pub fn is_program(&self) -> bool {
        self.url.is_none() && self.device.is_none()
    }

    /// With those that `url` implies: its own path, and each of its secrets.
    pub fn all_egress(&self) -> Cow<'_, [EgressGrant]> {
        let Some(url) = &self.url else { return Cow::Borrowed(&self.egress) };
        let own = EgressGrant {
            address: self.address,
            private: self.private,
            effect: Some(Effect::Read),
            paths: Some(Vec::from_iter(url.path().parse())),
            secret: self.secret.clone(),
            ..EgressGrant::new(HostPattern::Exact(url.host.clone()), Some(url.port))
        };
        let named: BTreeSet<_> =
            self.headers.values().flat_map(|it| secret::referenced(it)).collect();
        let for_header = |name: &str| EgressGrant {
            secret: Some(name.into()),
            secret_env: Some(IN_A_HEADER.into()),
            ..own.clone()
        };
        named.into_iter().map(for_header).chain([own.clone()]).collect()
    }

    /// As the gateway sends them, with placeholders for `egress` to swap.
    pub fn headers_to_send(&self) -> impl Iterator<Item = (&str, String)> {
        self.headers.iter().map(|(name, value)| {
            let fill = |text: String, name: &str| {
                text.replace(&secret::reference(name), &secret::placeholder(name, IN_A_HEADER))
            };
            (name.as_str(), secret::referenced(value).fold(value.clone(), fill))
        })
    }

    /// Tells apart servers of one name whose tools are pinned separately.
    pub fn identity(&self) -> String {
        let source = self.device.as_ref().map_or_else(
            || serde_json::json!([self.command, self.url]),
            |it| serde_json::json!(it),
        );
        crate::digest(source.to_string())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolGrant {
    /// Its name under `tool_servers`.
    pub server: String,
    /// `*` stands for any run of characters, and `?` for one.
    #[serde(default)]
    pub names: Vec<String>,
    /// Tools that `names` matches and this grant leaves out, with the same wildcards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<String>,
    /// A CEL condition over `args`.
    #[serde(default)]
    #[schemars(with = "Option<String>")]
    pub when: Option<Condition>,
    /// By default "write".
    #[serde(default)]
    pub effect: Effect,
    /// Each call waits for a person.
    #[serde(default)]
    pub approval: bool,
    /// URIs of resources that may be read, with the same wildcards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
    /// Names of prompts that may be fetched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prompts: Vec<String>,
    /// Fields to remove from results.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub redact: Vec<String>,
    /// A read that checks each write.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verify>,
    /// What each call costs, as "0.01 USD".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub price: Option<Money>,
    /// The rung of autonomy that the scope must have earned for this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rung: Rung,
    /// What these tools give, and so are cleared for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub classification: Option<Class>,
    /// Where their data is, as "EU".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub jurisdiction: Option<Jurisdiction>,
}

impl ToolGrant {
    pub fn label(&self) -> Label {
        Label { classification: self.classification, jurisdiction: self.jurisdiction.clone() }
    }
}

/// A read tool of the same server, called after each write.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Verify {
    /// The tool that reads, on the same server.
    pub tool: String,
    /// A value "$args.NAME" stands for that argument of the write.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", serialize_with = "plainly")]
    pub args: BTreeMap<String, Value>,
    /// A CEL condition over the write's `args` and the text that was `observed`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub expect: Option<Condition>,
}

fn plainly<S: Serializer>(args: &BTreeMap<String, Value>, output: S) -> Result<S::Ok, S::Error> {
    output.collect_map(args.iter().map(|(name, value)| (name, crate::json::Plain(value))))
}

impl Verify {
    pub fn args_after(&self, write: &Value) -> Value {
        let fill = |(name, value): (&String, &Value)| {
            let value = match value.as_str().and_then(|text| text.strip_prefix("$args.")) {
                Some(path) => path.split('.').try_fold(write, |inner, key| inner.get(key))?,
                None => value,
            };
            Some((name.clone(), value.clone()))
        };
        self.args.iter().filter_map(fill).collect::<Map<_, _>>().into()
    }
}
