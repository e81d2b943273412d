//! A deployment's settings: the optional `config.toml`, with `REDOUBT_SETTINGS` laid over it.

use std::{
    collections::{BTreeMap, HashSet},
    env,
    ffi::OsString,
    net::SocketAddr,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use redoubt_model::{amount::Span, identity::Service, scope::Scope, url::Url};
use serde::Deserialize;

use crate::{files, home::Home, net::Address, web::UpstreamProxy};

const SHORTEST_LEASE: Duration = Duration::from_millis(500);
const LONGEST_LEASE: Duration = Duration::from_secs(60);
const NAMED_FILE: &str = "REDOUBT_CONFIG";
const OVERLAY: &str = "REDOUBT_SETTINGS";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub lease: Span,
    /// How many people must sign a thaw, or the addition of an emergency key.
    pub thaw_keys: usize,
    /// Name servers for `egress`, in place of the system's.
    pub dns: Vec<SocketAddr>,
    /// Where each replica of a service is reached, in place of its Unix socket.
    addresses: BTreeMap<Service, Addresses>,
    pub serve: BTreeMap<Service, Serving>,
    /// A service's Postgres URL, in place of the private Postgres's socket.
    pub database: BTreeMap<Service, String>,
    pub log_format: LogFormat,
    /// An OTLP/gRPC collector's URL. Empty for none.
    pub otlp: String,
    /// For runs that name no image. Empty for the process backend.
    pub default_image: String,
    pub docker_socket: PathBuf,
    /// A PEM file of authorities to trust besides the system's.
    pub extra_ca: Option<PathBuf>,
    pub upstream_proxy: Option<UpstreamProxy>,
    /// A name that does not resolve here is left to that proxy, with no check of its address.
    pub upstream_proxy_resolves: bool,
    pub webhooks: Vec<Webhook>,
    /// Outside judges, by the names that tripwires know them by.
    pub judges: BTreeMap<String, Webhook>,
    /// How long after a door last spoke of a hold it expires.
    pub hold_life: Span,
    /// The folder of the NVIDIA driver's device files.
    pub gpu_devices: PathBuf,
    /// How long a scope's record must be clean before it climbs a rung, and over how many tasks.
    pub clean_period: Span,
    pub clean_tasks: u64,
    /// Who is asked to cosign the ledger's checkpoints.
    pub witnesses: Vec<Witness>,
    /// How long records keep their content. For ever, without it.
    pub retain_content: Option<Span>,
    /// How long a release's files are kept once it was rolled back, or long superseded.
    pub retain_packages: Span,
    /// Whether a local service that dies is started again.
    pub restart: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Witness {
    pub url: Url,
    pub key: crate::cosignature::WitnessKey,
}

/// Where people are told of approvals that wait, and of alerts, freezes and holds.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    pub url: Url,
    pub secret: WebhookKey,
    /// Only for runs in this scope.
    pub scope: Option<Scope>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct WebhookKey(pub Vec<u8>);

impl TryFrom<String> for WebhookKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let key = text.strip_prefix("whsec_").and_then(|it| BASE64_STANDARD.decode(it).ok());
        key.filter(|key| key.len() >= 24)
            .map(Self)
            .ok_or("this is whsec_ and then the output of `openssl rand -base64 32`")
    }
}

/// Where one service listens, and what it tells others.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Serving {
    /// Where other services reach this replica.
    pub address: Option<Address>,
    /// What it binds, and where people reach it, if those are not `address`.
    pub listen: Option<Address>,
    pub public: Option<Address>,
    /// What a door binds for agents with a token, and where they reach that.
    pub door: Option<SocketAddr>,
    pub public_door: Option<Address>,
    /// A key and its chain for that port, in place of a certificate from `release`.
    pub door_certificate: Option<PathBuf>,
    /// Something on another host does TLS for it.
    pub plain_door: bool,
    pub metrics: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

/// One address, or a list.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
struct Addresses(Vec<Address>);

impl TryFrom<toml::Value> for Addresses {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let list = if value.is_array() { value } else { vec![value].into() };
        let list: Vec<Address> = list.try_into().map_err(|error| error.message().to_owned())?;
        if list.is_empty() || HashSet::<&Address>::from_iter(&list).len() < list.len() {
            return Err("list each replica once, and at least one".into());
        }
        Ok(Self(list))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            lease: Span(Duration::from_secs(2)),
            thaw_keys: 1,
            dns: Vec::new(),
            addresses: BTreeMap::new(),
            serve: BTreeMap::new(),
            database: BTreeMap::new(),
            log_format: LogFormat::Text,
            otlp: String::new(),
            default_image: String::new(),
            docker_socket: "/var/run/docker.sock".into(),
            extra_ca: None,
            upstream_proxy: None,
            upstream_proxy_resolves: false,
            webhooks: Vec::new(),
            judges: BTreeMap::new(),
            hold_life: Span(Duration::from_secs(60)),
            gpu_devices: "/dev".into(),
            clean_period: Span(Duration::from_secs(7 * 86_400)),
            clean_tasks: 100,
            witnesses: Vec::new(),
            retain_content: None,
            retain_packages: Span(Duration::from_secs(90 * 86_400)),
            restart: true,
        }
    }
}

fn lay_over(base: &mut toml::Table, over: toml::Table) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(over)) => lay_over(base, over),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}

/// Without the line's own text, which may hold a password.
fn at_line(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let line = error.span().map(|span| format!("line {}: ", line_at(text, span.start)));
    anyhow!("{}{}", line.unwrap_or_default(), error.message().trim())
}

/// The line of the setting that an error starts by naming.
fn line_of(text: &str, error: &anyhow::Error) -> Option<usize> {
    let (message, root) = (error.to_string(), toml::de::DeTable::parse(text).ok()?);
    let (mut table, mut found) = (Some(root.get_ref()), None);
    for name in message.split([':', ' ', ',']).next()?.split(['.', '[']) {
        let Some((key, value)) = table.and_then(|it| it.get_key_value(name)) else { break };
        (table, found) = (value.get_ref().as_table(), Some(key.span().start));
    }
    found.map(|offset| line_at(text, offset))
}

impl Config {
    /// Each text that the settings come from, by its name, in the order in which they are laid.
    fn layers(home: &Home) -> Vec<(String, Result<String>)> {
        let file = match env::var_os(NAMED_FILE).map(PathBuf::from) {
            Some(path) => (path.display().to_string(), files::read(&path).context(NAMED_FILE)),
            None => {
                let text = files::read_if_present(&home.config()).map(Option::unwrap_or_default);
                (home.config().display().to_string(), text)
            }
        };
        // By name, so that REDOUBT_SETTINGS_OWN comes after REDOUBT_SETTINGS.
        let overlays = env::vars_os().filter_map(|(name, text)| {
            let name = name.into_string().ok().filter(|name| name.starts_with(OVERLAY))?;
            Some((name, Ok(text.to_string_lossy().into_owned())))
        });
        [file].into_iter().chain(BTreeMap::from_iter(overlays)).collect()
    }

    /// The variables that give this process its settings, as another needs them that starts elsewhere.
    pub fn variables() -> Vec<(OsString, OsString)> {
        let overlays = env::vars_os().filter(|it| it.0.to_string_lossy().starts_with(OVERLAY));
        let file = env::var_os(NAMED_FILE).and_then(|path| std::path::absolute(path).ok());
        overlays.chain(file.map(|path| (NAMED_FILE.into(), path.into()))).collect()
    }

    pub fn load(home: &Home) -> Result<Self> {
        let (mut table, mut config) = (toml::Table::new(), Self::default());
        for (source, text) in Self::layers(home) {
            let text = text?;
            let lay = || {
                lay_over(&mut table, toml::from_str(&text).map_err(|it| at_line(&text, &it))?);
                Self::from_table(table.clone()).map_err(|error| match line_of(&text, &error) {
                    Some(line) => error.context(format!("line {line}")),
                    None => error,
                })
            };
            config = { lay }().with_context(|| format!("{source} is wrong"))?;
        }
        Ok(config)
    }

    /// Only for a stop: the addresses and the lease, as far as they can be read.
    pub fn salvage(home: &Home) -> Self {
        let mut table = toml::Table::new();
        for text in Self::layers(home).into_iter().filter_map(|it| it.1.ok()) {
            let is_whole = |line: &&str| toml::de::DeTable::parse(line).is_ok();
            let whole_lines = Vec::from_iter(text.lines().filter(is_whole)).join("\n");
            for text in [&whole_lines, &text] {
                let mut readable = toml::de::DeTable::parse_recoverable(text).0;
                *readable.get_mut() = std::mem::take(readable.get_mut())
                    .into_iter()
                    .filter(|(key, _)| ["addresses", "lease"].contains(&&**key.get_ref()))
                    .collect();
                let read = toml::Table::deserialize(toml::de::Deserializer::from(readable));
                let mut read = read.unwrap_or_default();
                if let Some(toml::Value::Table(addresses)) = read.get_mut("addresses") {
                    addresses.retain(|name, at| {
                        name.parse::<Service>().is_ok()
                            && at.clone().try_into::<Addresses>().is_ok()
                    });
                }
                lay_over(&mut table, read);
            }
        }
        let addresses = table.clone().into_iter().filter(|it| it.0 == "addresses").collect();
        Self::from_table(table).or_else(|_| Self::from_table(addresses)).unwrap_or_default()
    }

    fn from_table(table: toml::Table) -> Result<Self> {
        let config: Self = serde_path_to_error::deserialize(table).map_err(|error| {
            // A value in the wrong place may be a URL with a password.
            let message = error.inner().message();
            let misplaced = message
                .strip_prefix("invalid type: string ")
                .and_then(|it| it.rsplit_once(", expected "));
            anyhow!(
                "{}: {}",
                error.path(),
                misplaced
                    .map_or(message.into(), |it| format!("this is text, and must be {}", it.1))
            )
        })?;
        ensure!(
            (SHORTEST_LEASE..=LONGEST_LEASE).contains(&config.lease.0),
            "lease must be from {SHORTEST_LEASE:?} to {LONGEST_LEASE:?}"
        );
        ensure!((1..=2).contains(&config.thaw_keys), "thaw_keys must be 1 or 2");
        ensure!(
            (2..=3600).contains(&config.hold_life.0.as_secs()),
            "hold_life must be from 2s to 1h"
        );
        ensure!(
            config.addresses.get(&Service::Monitor).is_none_or(|all| all.0.len() == 1),
            "addresses.monitor takes one address: a second monitor would raise each alert again"
        );
        ensure!(
            config.clean_tasks > 0 && config.clean_period.0 <= Duration::from_secs(366 * 86_400),
            "clean_tasks must be 1 or more, and clean_period at most a year"
        );
        let is_url = config.otlp.starts_with("http://") && config.otlp.parse::<http::Uri>().is_ok();
        ensure!(
            config.otlp.is_empty() || is_url,
            "otlp must be a collector's gRPC port without TLS, as in \"http://collector:4317\""
        );
        ensure!(
            config.addresses.get(&Service::Freeze).is_none_or(|all| all.0.len() % 2 == 1),
            "addresses.freeze must list 1, 3 or 5 replicas: an even number survives no more losses"
        );
        Ok(config)
    }

    /// Every address that the settings give to a service.
    pub fn all_addresses(&self) -> Vec<String> {
        let replicas = self.addresses.values().flat_map(|all| &all.0);
        let served = self
            .serve
            .values()
            .flat_map(|own| [&own.address, &own.listen, &own.public, &own.public_door]);
        let bound = self.serve.values().flat_map(|own| [own.door, own.metrics]).flatten();
        replicas
            .chain(served.flatten())
            .map(ToString::to_string)
            .chain(bound.map(|it| it.to_string()))
            .collect()
    }

    /// Never empty.
    pub fn addresses(&self, home: &Home, service: Service) -> Vec<Address> {
        let socket = || vec![Address::Unix(home.run().join(format!("{service}.sock")))];
        self.addresses.get(&service).map_or_else(socket, |all| all.0.clone())
    }

    /// Where other services reach the replica of `service` that these settings are for.
    pub fn address(&self, home: &Home, service: Service) -> Result<Address> {
        let own = self.serve.get(&service).and_then(|own| own.address.clone());
        match (own, &self.addresses(home, service)[..]) {
            (Some(own), _) => Ok(own),
            (None, [only]) => Ok(only.clone()),
            _ => bail!(
                "addresses.{service} lists replicas; name this one in serve.{service}.address"
            ),
        }
    }
}
