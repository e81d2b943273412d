//! What a person is told when a run ends.

use std::{cmp::Reverse, collections::BTreeMap};

use redoubt_model::{money::Money, policy::rule, text::inert};
use redoubt_proto::{Ending, RefusedHost, RunUsage};

use crate::print::{count, note};

/// Of those that were used, and of models with no price.
const MAX_HOSTS: usize = 6;

/// Returns the exit code.
pub fn summarise(ending: &Ending) -> u8 {
    if !ending.detail.is_empty() {
        note(&inert(&ending.detail));
    }
    super::files::lines(ending).iter().for_each(|line| note(line));
    ending.limits_reached.iter().for_each(|limit| note(&inert(&limit.reason)));
    if ending.process_limit_reached {
        note("the run was refused a new process at its limit; the key is limits.processes");
    }
    for server in ending.tool_servers.iter().filter(|server| server.state == "failed") {
        note(&format!("the tool server {} failed: {}", server.name, inert(&server.detail)));
    }
    for server in ending.tool_servers.iter().filter(|server| !server.unmatched.is_empty()) {
        let names = inert(&server.unmatched.join(", "));
        note(&format!(
            "the tool server {} has no tool for these granted names, which must be its own: {names}",
            server.name
        ));
    }
    let refusals = refusal_lines(ending);
    let usage = ending.usage.iter().flat_map(|usage| usage_lines(ending, usage));
    usage.chain(refusals).for_each(|line| note(&line));
    if !ending.unused_secrets.is_empty() {
        // A run that sent another key has most likely chosen another provider.
        let has_sent_one = ending.usage.iter().any(|usage| !usage.secrets.is_empty());
        let advice = if has_sent_one {
            ""
        } else {
            " If the run needed a key, check which variable and which host its program uses"
        };
        note(&format!("never sent: {}.{advice}", inert(&ending.unused_secrets.join(", "))));
    }
    u8::try_from(ending.exit_code).unwrap_or(super::ENDED)
}

/// As `1,234,567`.
fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// Rounded up to a hundredth of a cent, so that a cost never reads as nothing.
fn dollars(nanos: u64) -> Money {
    Money(nanos.checked_next_multiple_of(100_000).unwrap_or(nanos))
}

fn usage_lines(ending: &Ending, usage: &RunUsage) -> Vec<String> {
    let (run, mut lines) = (&ending.run, Vec::new());
    let at_least = if usage.is_partial { "at least " } else { "" };
    let mut hosts = Vec::from_iter(&usage.hosts);
    hosts.sort_by_key(|(host, requests)| (Reverse(**requests), *host));
    let mut named = Vec::from_iter(hosts.iter().take(MAX_HOSTS).map(|(host, requests)| {
        let failed = usage
            .failures
            .get(*host)
            .map(|failures| format!(", {failures} failed"))
            .unwrap_or_default();
        format!(
            "{} ({}{failed})",
            inert(host.strip_suffix(":443").unwrap_or(host)),
            count(**requests as usize, "request")
        )
    }));
    named.extend((hosts.len() > MAX_HOSTS).then(|| format!("{} more", hosts.len() - MAX_HOSTS)));
    if !named.is_empty() {
        lines.push(format!(
            "used {at_least}{}. To list them: redoubt audit log --run {run}",
            named.join(", ")
        ));
    } else if usage.is_partial {
        lines.push(format!("egress could not say what the run used. The record has it: redoubt audit log --run {run}"));
    }
    if usage.model_calls > 0 {
        let is_priced = usage.unlisted_models.values().all(|stand_in| !stand_in.is_empty());
        let at_least = if is_priced { at_least } else { "at least " };
        let about = if usage.estimated_nano_usd > 0 { "an estimated " } else { "" };
        let mut line = format!(
            "{}, {about}{} tokens, {at_least}{}",
            count(usage.model_calls as usize, "model call"),
            grouped(usage.tokens),
            dollars(usage.cost_nano_usd)
        );
        line.extend(ending.spend_limit_nano_usd.map(|limit| format!(" of {}", Money(limit))));
        if usage.estimated_nano_usd > 0 {
            line += &format!(" ({} of it estimated)", dollars(usage.estimated_nano_usd));
        }
        lines.push(match ending.spend_limit_nano_usd {
            Some(_) => format!("{line}. To see the budget: redoubt quota show {run}"),
            None => format!("{line}. To set a budget: --spend 5"),
        });
    }
    for (model, stand_in) in BTreeMap::from_iter(&usage.unlisted_models).into_iter().take(MAX_HOSTS)
    {
        let charged = match stand_in.as_str() {
            "" => "its cost is not known".into(),
            other => format!("it was charged as {}", inert(other)),
        };
        lines.push(format!(
            "{0} has no listed price, so {charged}. To set it, write [prices.\"{0}\"] with input and output in a file, and then: redoubt quota prices --update FILE",
            inert(model)
        ));
    }
    lines
}

fn request_of(refused: &RefusedHost) -> String {
    inert(format!("{} {}{}", refused.method, refused.destination, refused.path).trim_start())
}

fn refusal_lines(ending: &Ending) -> Vec<String> {
    // A host that is granted, for other methods or paths, needs more than a flag.
    let is_ungranted = |host: &&RefusedHost| {
        host.rule == rule::DEFAULT_DENY
            && host.tool_server.is_empty()
            && host.reason.ends_with(&host.destination)
    };
    let (ungranted, others): (Vec<_>, Vec<_>) = ending.refused_hosts.iter().partition(is_ungranted);
    let mut requests = BTreeMap::<_, Vec<_>>::new();
    for refused in ungranted {
        let seen = (!refused.method.is_empty())
            .then(|| inert(&format!("{} {}", refused.method, refused.path)));
        requests.entry(&refused.destination).or_default().extend(seen);
    }
    let flags = String::from_iter(requests.iter().map(|(destination, seen)| {
        let seen =
            if seen.is_empty() { String::new() } else { format!("\n  # {}", seen.join(", ")) };
        format!("{seen}\n  --allow {}", shlex::try_quote(destination).unwrap_or_default())
    }));
    let mut lines = Vec::from_iter(
        (!flags.is_empty())
            .then(|| format!("these hosts were refused. To grant one, add its flag:{flags}")),
    );
    for refused in &others {
        let whose = match refused.tool_server.as_str() {
            "" => String::new(),
            name => format!(
                " for the tool server {name}, whose grants are [[tool_servers.{name}.egress]]"
            ),
        };
        lines.push(format!(
            "{} was refused{whose}: {}",
            request_of(refused),
            inert(&refused.reason)
        ));
    }
    if others.iter().any(|refused| refused.rule == rule::DEFAULT_DENY) {
        lines.push(format!(
            "to draft a profile that grants what was refused: redoubt policy learn {}",
            ending.run
        ));
    }
    if ending.has_more_refusals {
        lines.push(format!(
            "more was refused. To list it all: redoubt audit log --run {} --decision deny",
            ending.run
        ));
    }
    lines
}
