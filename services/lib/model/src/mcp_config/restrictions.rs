//! The many ways in which MCP clients let a user rule out a server or a tool.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;
use wildmatch::WildMatch;

use crate::text::{clip, inert};

/// A server's keys, here in lower case and with no `_` or `-`.
const ONLY: [&str; 4] = ["tools", "includetools", "allowedtools", "enabledtools"];
const EXCEPT: [&str; 6] = [
    "excludetools",
    "excludedtools",
    "disabledtools",
    "disallowedtools",
    "deniedtools",
    "blockedtools",
];
/// Those that say how to reach it, spelt as they must be.
const READ: [&str; 9] =
    ["type", "transport", "command", "args", "env", "url", "serverUrl", "httpUrl", "headers"];
/// Those that only name it, or spare the user a question.
const HARMLESS: [&str; 6] =
    ["name", "description", "source", "alwaysallow", "autoapprove", "trust"];
/// A key that is not known and has one of these in it may well forbid something.
const TELLING: [&str; 11] = [
    "tool", "allow", "deny", "denied", "block", "clude", "abled", "active", "permi", "readonly",
    "restrict",
];

/// The file's own lists, by where they stand.
const ONLY_SERVERS: [&str; 2] = ["/mcp/allowed", "/allowMCPServers"];
const EXCEPT_SERVERS: [&str; 4] =
    ["/mcp/excluded", "/excludeMCPServers", "/disabledMcpServers", "/disabledMcpjsonServers"];
const EXCEPT_TOOLS: [&str; 3] = ["/excludeTools", "/tools/exclude", "/permissions/deny"];

/// What a server may be used for.
pub struct Restrictions {
    /// `None` for all that it offers.
    pub only: Option<Vec<String>>,
    pub except: Vec<String>,
    /// The keys that are not understood, and do not look like restrictions.
    pub ignored: Vec<String>,
}

fn names(key: &str, value: &Value) -> Result<Vec<String>> {
    let names = Option::<Vec<String>>::deserialize(value).ok().map(Option::unwrap_or_default);
    names.with_context(|| format!("{:?} takes a list of names", key.trim_start_matches('/')))
}

/// The lists that the file has at any of these places.
fn lists(file: &Value, places: &[&str]) -> Result<Vec<Vec<String>>> {
    let there = places.iter().filter_map(|place| Some((place, file.pointer(place)?)));
    there.filter(|it| !it.1.is_null()).map(|(place, list)| names(place, list)).collect()
}

impl Restrictions {
    /// `None` if the whole server is ruled out.
    pub fn of(name: &str, entry: &Value, file: &Value) -> Result<Option<Self>> {
        let has_it = |list: &Vec<String>| list.iter().any(|it| WildMatch::new(it).matches(name));
        let mut is_on = lists(file, &ONLY_SERVERS)?.iter().all(has_it)
            && !lists(file, &EXCEPT_SERVERS)?.iter().any(has_it);
        let mut own = Self { only: None, except: Vec::new(), ignored: Vec::new() };
        for listed in lists(file, &EXCEPT_TOOLS)?.concat() {
            let rest = listed.strip_prefix("mcp__").unwrap_or(&listed);
            match rest.split_once("__") {
                Some((server, tool)) if WildMatch::new(server).matches(name) => {
                    own.except.push(tool.into())
                }
                None if rest != listed => is_on &= !WildMatch::new(rest).matches(name),
                // With an argument, it is a rule about one of the client's own tools.
                None if !listed.contains('(') => own.except.push(listed),
                _ => {}
            }
        }
        let mut unknown = None;
        for (key, value) in entry.as_object().into_iter().flatten().filter(|it| !it.1.is_null()) {
            let word = key.to_lowercase().replace(['_', '-'], "");
            let switch = || value.as_bool().with_context(|| format!("{key:?} is true or false"));
            match &*word {
                "enabled" | "isactive" => is_on &= switch()?,
                "disabled" => is_on &= !switch()?,
                word if ONLY.contains(&word) => own.keep_only(names(key, value)?),
                word if EXCEPT.contains(&word) => own.except.extend(names(key, value)?),
                word if READ.contains(&&**key) || HARMLESS.contains(&word) => {}
                word if TELLING.iter().any(|it| word.contains(it)) => unknown = Some(key),
                _ => own.ignored.push(inert(&clip(key, 64))),
            }
        }
        if let Some(key) = unknown.filter(|_| is_on) {
            bail!(
                "{:?} may restrict it, and is not understood. Remove it, and use \"includeTools\" or \"excludeTools\"",
                clip(key, 64)
            );
        }
        Ok((is_on && own.only.as_ref().is_none_or(|it| !it.is_empty())).then_some(own))
    }

    /// A tool must be on every such list.
    fn keep_only(&mut self, names: Vec<String>) {
        match &mut self.only {
            _ if names.iter().any(|it| it == "*") => {}
            Some(known) => known.retain(|it| names.contains(it)),
            None => self.only = Some(names),
        }
    }
}

/// In the file that the agent is shown, they would rule out the gateway.
pub fn forget_lists_of_servers(file: &mut Value) {
    for (parent, key) in ONLY_SERVERS.iter().filter_map(|place| place.rsplit_once('/')) {
        file.pointer_mut(parent).and_then(Value::as_object_mut).map(|it| it.remove(key));
    }
}
