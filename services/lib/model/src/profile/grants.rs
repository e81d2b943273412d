//! The grant of a host.

use std::{net::IpAddr, num::NonZeroU16};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Class, Effect, Jurisdiction, Label, is_default};
use crate::{
    autonomy::Rung, host::HostPattern, meter::Meter, path::PathPattern, secret, url::Method,
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EgressGrant {
    /// A name, an address, or *.example.com, which leaves out example.com itself.
    #[schemars(with = "String")]
    pub host: HostPattern,
    /// By default 80 and 443.
    #[serde(default = "web_ports")]
    pub ports: Vec<NonZeroU16>,
    /// Connects here, with no lookup.
    #[serde(default)]
    pub address: Option<IpAddr>,
    /// Lets the name resolve to a private or loopback address.
    #[serde(default)]
    pub private: bool,
    /// By default "read" for an inspected GET or HEAD, and "write" for all else.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
    /// Each crossing waits for a person.
    #[serde(default)]
    pub approval: bool,
    /// Only these methods. This, `paths`, `secret`, `meter` and `capture` turn on TLS inspection.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<String>>")]
    pub methods: Option<Vec<Method>>,
    /// Only these paths. `*` stands for any run of characters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<String>>")]
    pub paths: Option<Vec<PathPattern>>,
    /// The name of a secret to send here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// The variable that holds its placeholder. Without one, it is sent as a bearer token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_env: Option<String>,
    /// Counts the tokens and the cost of model calls, in this maker's API. By default it is chosen
    /// from the host and the request. "none" counts nothing, and spares the host a budget's inspection.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub meter: Option<Meter>,
    /// Keeps the start of each request's body in the record, as erasable content.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capture: bool,
    /// A port on the sandbox's own loopback that leads here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forward: Option<NonZeroU16>,
    /// The rung of autonomy that the scope must have earned for this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rung: Rung,
    /// What this destination holds, and so is cleared for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub classification: Option<Class>,
    /// Where it is, as "EU".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub jurisdiction: Option<Jurisdiction>,
}

fn web_ports() -> Vec<NonZeroU16> {
    [80, 443].into_iter().filter_map(NonZeroU16::new).collect()
}

impl EgressGrant {
    /// The grant that `--allow` makes.
    pub fn new(host: HostPattern, port: Option<u16>) -> Self {
        Self {
            host,
            ports: port.and_then(NonZeroU16::new).map_or_else(web_ports, |port| vec![port]),
            address: None,
            private: false,
            effect: None,
            approval: false,
            methods: None,
            paths: None,
            secret: None,
            secret_env: None,
            meter: None,
            capture: false,
            forward: None,
            rung: Rung::Route,
            classification: None,
            jurisdiction: None,
        }
    }

    pub fn inspects(&self) -> bool {
        self.methods.is_some()
            || self.paths.is_some()
            || self.secret.is_some()
            || self.names_a_meter()
            || self.capture
    }

    pub fn may_be_metered(&self) -> bool {
        self.meter != Some(Meter::Off)
    }

    pub fn names_a_meter(&self) -> bool {
        self.meter.is_some() && self.may_be_metered()
    }

    pub fn placeholder(&self) -> Option<String> {
        Some(secret::placeholder(self.secret.as_ref()?, self.secret_env.as_ref()?))
    }

    pub fn label(&self) -> Label {
        Label { classification: self.classification, jurisdiction: self.jurisdiction.clone() }
    }

    pub fn shares_a_port_with(&self, other: &Self) -> bool {
        self.host.overlaps(&other.host) && self.ports.iter().any(|port| other.ports.contains(port))
    }
}
