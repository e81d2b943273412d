//! What a person is told when a run ends.

use redoubt_model::{policy::rule, text::inert};
use redoubt_proto::{Ending, RefusedHost};

use crate::print::note;

/// Returns the exit code.
pub fn summarise(ending: &Ending) -> u8 {
    if !ending.detail.is_empty() {
        note(&inert(&ending.detail));
    }
    if let Some(run) = &ending.to_review {
        note(&format!("the run's changes are held for review: redoubt diff {run}"));
    }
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
    // A host that is granted, for other methods or paths, needs more than a flag.
    let ungranted = |host: &&RefusedHost| {
        host.rule == rule::DEFAULT_DENY
            && host.tool_server.is_empty()
            && host.reason.ends_with(&host.destination)
    };
    let (ungranted, others): (Vec<_>, Vec<_>) = ending.refused_hosts.iter().partition(ungranted);
    if !ungranted.is_empty() {
        let flag = |host: &RefusedHost| {
            format!("\n  --allow {}", shlex::try_quote(&host.destination).unwrap_or_default())
        };
        note(&format!(
            "these hosts were refused. To grant one, add its flag:{}",
            ungranted.into_iter().map(flag).collect::<String>()
        ));
    }
    for RefusedHost { destination, reason, tool_server, .. } in others {
        let whose = match tool_server.as_str() {
            "" => String::new(),
            name => format!(
                " for the tool server {name}, whose grants are [[tool_servers.{name}.egress]]"
            ),
        };
        note(&format!("{destination} was refused{whose}: {}", inert(reason)));
    }
    u8::try_from(ending.exit_code).unwrap_or(super::ENDED)
}
