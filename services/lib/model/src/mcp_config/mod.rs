//! The `mcpServers` file that MCP clients share. Its servers join the profile, its
//! values stay off the record, and the agent is shown a file that names only the gateway.

mod restrictions;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use self::restrictions::Restrictions;
use crate::{
    host::{Host, HostPattern, parse_with_port},
    profile::{EgressGrant, Profile, ToolGrant, ToolServer, check_variable},
    secret,
    text::inert,
    tool_name,
    url::Url,
};

pub const MAX_BYTES: usize = 2 << 20;
/// The second is what some editors call it.
const KEYS: [&str; 2] = ["mcpServers", "servers"];
/// Any other header may be a credential, and is scrubbed from replies.
const PLAIN_HEADERS: [&str; 3] = ["accept", "content-type", "user-agent"];

pub type Secrets = HashMap<String, String>;

/// The person whose file it is, and their machine.
pub trait Caller {
    fn variable(&self, name: &str) -> Option<String>;
    /// The folders to grant so that `program` runs, when it is sought along `path`.
    fn installation(&self, program: &str, path: &str) -> Result<Vec<String>>;
    fn note(&self, text: &str);
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    #[serde(rename = "type", alias = "transport")]
    kind: String,
    command: Option<String>,
    args: Vec<String>,
    env: BTreeMap<String, Value>,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
    headers: BTreeMap<String, String>,
}

/// Fills in `${NAME}`, `${env:NAME}` and `${NAME:-default}`.
fn expand(text: &str, caller: &dyn Caller) -> Result<String> {
    let mut pieces = text.split("${");
    let mut out = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (reference, rest) = piece.split_once('}').context("a ${ is not closed")?;
        let (name, default) = reference
            .split_once(":-")
            .map_or((reference, None), |(name, default)| (name, Some(default)));
        let name = name.strip_prefix("env:").unwrap_or(name);
        let value = caller.variable(name).or(default.map(str::to_owned));
        out += &value.with_context(|| {
            format!("it reads the variable {}, which is not set; export it first", inert(name))
        })?;
        out += rest;
    }
    Ok(out)
}

fn keep(secrets: &mut Secrets, server: &str, key: &str, value: &str) -> Result<String> {
    secret::check_value(value).map_err(|fault| anyhow!("{}: {fault}", inert(key)))?;
    let name = format!("{}mcp.{server}.{key}", secret::FROM_CALLER);
    secrets.insert(name.clone(), value.into());
    Ok(name)
}

/// What stands in the profile for a value that its server gets as it is.
fn withhold(secrets: &mut Secrets, server: &str, key: &str, value: String) -> String {
    if value.is_empty() {
        return value;
    }
    let name = format!("{}{server}.{key}", secret::UNRECORDED);
    let reference = secret::reference(&name);
    secrets.insert(name, value);
    reference
}

/// A command line and a URL are recorded, and a credential in one cannot be swapped on its way out.
fn refuse_credentials(words: &[String], place: &str) -> Result<()> {
    let holds_one = |(at, word): (usize, &String)| {
        let (name, value) =
            word.split_once('=').unwrap_or((words[..at].last().map_or("", String::as_str), word));
        let has_password = word
            .split_once("://")
            .and_then(|it| it.1.split(['/', '?']).next()?.split_once('@'))
            .is_some_and(|it| it.0.contains(':'));
        let is_given = name.starts_with('-')
            && secret::names_a_credential(name)
            && value.len() >= secret::MIN_BYTES
            && !word.starts_with(['/', '~', '.'])
            && (word.contains('=') || !word.starts_with('-'))
            && !value.contains("=/");
        has_password || is_given || secret::looks_like_a_key(name, value)
    };
    ensure!(
        !words.iter().enumerate().any(holds_one),
        "{place} seems to hold a credential, which Redoubt cannot keep from the record or the server. Give the server its key in `headers` or `env`"
    );
    Ok(())
}

fn remote(
    name: &str,
    entry: &Entry,
    url: &str,
    caller: &dyn Caller,
    secrets: &mut Secrets,
) -> Result<ToolServer> {
    ensure!(
        entry.kind != "sse",
        "the old SSE transport is not carried; give the server's streamable HTTP URL, with \"type\": \"http\""
    );
    let text = expand(url, caller)?;
    refuse_credentials(&Vec::from_iter(text.split(['?', '&']).map(str::to_owned)), "its URL")?;
    let url: Url = text.parse().map_err(|fault: String| anyhow!(fault))?;
    let mut headers = BTreeMap::new();
    for (header, value) in &entry.headers {
        let mut value = expand(value, caller)?.trim().to_owned();
        let is_plain = PLAIN_HEADERS.contains(&&*header.to_lowercase())
            || value.len() < secret::MIN_BYTES && !secret::names_a_credential(header);
        if is_plain {
            value = withhold(secrets, name, header, value);
        } else {
            // The scheme stays outside, so that the bare key is what is scrubbed from replies.
            let start = ["Bearer ", "Basic ", "Token ", "token "]
                .iter()
                .find(|it| value.starts_with(**it))
                .map_or(0, |it| it.len());
            value = format!(
                "{}{}",
                &value[..start],
                secret::reference(&keep(secrets, name, header, &value[start..])?)
            );
        }
        headers.insert(header.clone(), value);
    }
    // A name without a dot is on this network, as its author knew.
    let private = matches!(&url.host, Host::Name(name) if !name.contains('.'));
    Ok(ToolServer { url: Some(url), headers, private, ..ToolServer::default() })
}

fn program(
    name: &str,
    entry: &Entry,
    command: &str,
    hosts: &[EgressGrant],
    caller: &dyn Caller,
    secrets: &mut Secrets,
) -> Result<ToolServer> {
    let command = [command]
        .into_iter()
        .chain(entry.args.iter().map(String::as_str))
        .map(|word| expand(word, caller))
        .collect::<Result<Vec<_>>>()?;
    refuse_credentials(&command, "its command line")?;
    let mut server = ToolServer { egress: hosts.to_vec(), ..ToolServer::default() };
    let mut path = caller.variable("PATH");
    for (variable, value) in
        entry.env.iter().filter(|(variable, _)| check_variable(variable).is_ok())
    {
        let value =
            expand(&value.as_str().map_or_else(|| value.to_string(), str::to_owned), caller)?;
        let is_secret = secret::names_a_credential(variable)
            && !value.is_empty()
            && !value.starts_with(['/', '~'])
            || secret::looks_like_a_key(variable, &value);
        if !is_secret {
            refuse_credentials(std::slice::from_ref(&value), &inert(variable))?;
            if variable == "PATH" {
                path = Some(value.clone());
            }
            server.env.insert(variable.clone(), withhold(secrets, name, variable, value));
        } else if hosts.is_empty() {
            caller.note(&format!(
                "{name} has only a placeholder for {variable}, and no host to send it to. Add: --mcp-allow {name}=HOST"
            ));
            server.env.insert(variable.clone(), secret::placeholder(name, variable));
        } else {
            let (secret, secret_env) =
                (Some(keep(secrets, name, variable, value.trim())?), Some(variable.clone()));
            server.egress.extend(hosts.iter().map(|it| EgressGrant {
                secret: secret.clone(),
                secret_env: secret_env.clone(),
                ..it.clone()
            }));
        }
    }
    server.read = caller.installation(&command[0], &path.unwrap_or_default())?;
    let redacted = redoubt_credentials::remove_from_command(&command);
    let words = command.into_iter().zip(redacted).enumerate().map(|(place, (word, redacted))| {
        if word == redacted { word } else { withhold(secrets, name, &place.to_string(), word) }
    });
    Ok(ToolServer { command: words.collect(), ..server })
}

/// As a profile can name it.
fn plain(name: &str) -> String {
    let words = name
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '-')
        .filter(|word| !word.is_empty());
    Vec::from_iter(words).join("_")
}

/// Some files keep more lists of servers further in, with credentials of their own.
fn empty_lists(value: &mut Value) {
    match value {
        Value::Object(object) => object.iter_mut().for_each(|(key, inner)| {
            if KEYS.contains(&key.as_str()) && inner.is_object() {
                *inner = json!({})
            } else {
                empty_lists(inner)
            }
        }),
        Value::Array(items) => items.iter_mut().for_each(empty_lists),
        _ => {}
    }
}

pub fn parse(bytes: &[u8]) -> Result<Value> {
    ensure!(
        bytes.len() <= MAX_BYTES,
        "it is over 2 MiB; copy its mcpServers to a file of their own"
    );
    let text =
        crate::profile::decode(bytes).ok().context("it is not UTF-8 text; save it as UTF-8")?;
    ensure!(
        !crate::json::has_duplicate_key(text.as_bytes()),
        "a key stands twice in one object; keep one"
    );
    serde_json::from_str(&text).map_err(|error| anyhow!("{error}; it must be plain JSON, with straight quotes and no comments or trailing commas"))
}

fn add_server(
    name: &str,
    (entry, restrictions): (&Value, Restrictions),
    hosts: &[EgressGrant],
    caller: &dyn Caller,
    profile: &mut Profile,
    secrets: &mut Secrets,
) -> Result<()> {
    // serde's own words would quote the value.
    let entry = Entry::deserialize(entry).ok().context("it takes a \"command\" with a list of \"args\" and an \"env\", or a \"url\" with \"headers\", all of them text")?;
    let Restrictions { only, except, mut ignored } = restrictions;
    let reserved = entry.env.keys().filter(|variable| check_variable(variable).is_err());
    ignored.extend(reserved.map(|variable| format!("env.{}", inert(variable))));
    if !ignored.is_empty() {
        caller.note(&format!(
            "these keys of the server {name} have no effect here: {}",
            ignored.join(", ")
        ));
    }
    tool_name::check_server(name).map_err(|fault| anyhow!(fault))?;
    ensure!(
        !profile.tool_servers.contains_key(name),
        "the profile, or this file, has another server of that name; rename one"
    );
    let server = match (&entry.command, &entry.url) {
        (Some(command), None) => program(name, &entry, command, hosts, caller, secrets)?,
        (None, Some(url)) => remote(name, &entry, url, caller, secrets)?,
        _ => bail!("it needs either a \"command\" or a \"url\""),
    };
    let all = || vec!["*".to_owned()];
    let others = if only.is_some() { Vec::new() } else { all() };
    let names = only.unwrap_or_else(all);
    profile.tools.push(ToolGrant {
        server: name.into(),
        names,
        except,
        resources: others.clone(),
        prompts: others,
        ..ToolGrant::default()
    });
    profile.tool_servers.insert(name.into(), server);
    Ok(())
}

/// Returns the file to show, whose one server is the program `bridge`. `allowed` holds the values of
/// `--mcp-allow`.
pub fn take(
    file: &str,
    mut config: Value,
    allowed: &[String],
    bridge: &str,
    caller: &dyn Caller,
    profile: &mut Profile,
    secrets: &mut Secrets,
) -> Result<Value> {
    let key = KEYS
        .into_iter()
        .find(|key| config[key].is_object())
        .with_context(|| format!("{file} has no \"mcpServers\" object"))?;
    let servers = config[key].as_object().cloned().unwrap_or_default();
    let mut hosts: BTreeMap<String, Vec<EgressGrant>> = BTreeMap::new();
    for flag in allowed {
        let is_a_program = |(name, _): &(&str, &str)| {
            servers.iter().any(|(own, it)| plain(own) == plain(name) && it.get("command").is_some())
        };
        let (name, place) = flag.split_once('=').filter(is_a_program).with_context(|| {
            format!("--mcp-allow takes SERVER=HOST, for a server of {file} that has a command")
        })?;
        let (host, port) = parse_with_port::<HostPattern>(place)
            .map_err(|reason| anyhow!("--mcp-allow: {reason}"))?;
        hosts.entry(plain(name)).or_default().push(EgressGrant::new(host, port));
    }
    for (name, entry) in &servers {
        let hosts = hosts.remove(&plain(name)).unwrap_or_default();
        let added = Restrictions::of(name, entry, &config).and_then(|own| match own {
            Some(own) => add_server(&plain(name), (entry, own), &hosts, caller, profile, secrets),
            None => Ok(()),
        });
        added.with_context(|| format!("{file}: the server {:?}", name))?;
    }
    if let Some(other) = KEYS
        .iter()
        .find(|it| **it != key && config[it].as_object().is_some_and(|it| !it.is_empty()))
    {
        caller.note(&format!(
            "only the servers under {key:?} are taken from {file}, and not those under {other:?}"
        ));
    }
    restrictions::forget_lists_of_servers(&mut config);
    profile.builtin_tools.get_or_insert(true);
    empty_lists(&mut config);
    // Every client can start a command.
    config[key] = json!({ "redoubt": { "type": "stdio", "command": bridge, "args": ["mcp"] } });
    Ok(config)
}
