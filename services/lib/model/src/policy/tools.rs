//! Decisions about tool calls.

use serde_json::Value;
use wildmatch::WildMatch;

use super::{Advice, Denial, rule};
use crate::{profile::ToolGrant, tool_name};

/// The grants that name a tool, each with its rule's name.
pub(super) fn naming<'a>(
    grants: &'a [ToolGrant],
    server: &'a str,
    tool: &'a str,
) -> impl Iterator<Item = (String, &'a ToolGrant)> {
    grants.iter().filter(move |grant| grant.server == server).filter_map(move |grant| {
        let name = grant.names.iter().filter(|name| WildMatch::new(name).matches(tool)).max()?;
        let when = grant.when.as_ref().map(|when| format!(" when {when}")).unwrap_or_default();
        Some((format!("tools[{server}: {name}{when}]"), grant))
    })
}

/// Whether some call to this tool could be permitted.
pub fn is_listed(grants: &[ToolGrant], server: &str, tool: &str) -> bool {
    naming(grants, server, tool).next().is_some()
}

/// The names in a server's grants that match none of its `tools`, and so grant nothing.
pub fn unmatched<'a>(grants: &'a [ToolGrant], server: &str, tools: &[&str]) -> Vec<&'a str> {
    let names = grants.iter().filter(|grant| grant.server == server).flat_map(|grant| &grant.names);
    names
        .filter(|name| !tools.iter().any(|tool| WildMatch::new(name).matches(tool)))
        .map(String::as_str)
        .collect()
}

/// Reads the same whether or not the tool exists, so that it reveals nothing.
pub fn not_granted(exposed: &str) -> Denial {
    let reason = format!("no tool grant covers {}", crate::text::clip(exposed, 128));
    Denial::new(rule::DEFAULT_DENY, Advice::Ask, reason)
}

/// The rule that permits the call. A condition that cannot be evaluated denies it, whatever the
/// other grants say.
pub fn decide(
    grants: &[ToolGrant],
    server: &str,
    tool: &str,
    args: &Value,
) -> Result<String, Denial> {
    let mut named: Vec<_> = naming(grants, server, tool).collect();
    named.sort_by(|a, b| b.0.cmp(&a.0));
    let (mut permitting, mut unmet) = (None, Vec::new());
    for (name, grant) in named {
        match grant.when.as_ref().map_or(Ok(true), |when| when.holds(args)) {
            Ok(true) => permitting = permitting.or(Some(name)),
            Ok(false) => unmet.push(name),
            // The cause may quote the arguments, which belong only in erasable content.
            Err(_) => {
                let reason = format!(
                    "{name} cannot be evaluated: an argument that it reads is missing or has another type"
                );
                return Err(Denial::new(rule::CONDITION, Advice::Ask, reason));
            }
        }
    }
    permitting.ok_or_else(|| {
        if unmet.is_empty() {
            return not_granted(&tool_name::exposed(server, tool));
        }
        let reason = format!("the arguments do not satisfy {}", unmet.join(" or "));
        Denial::new(rule::CONDITION, Advice::Ask, reason)
    })
}
