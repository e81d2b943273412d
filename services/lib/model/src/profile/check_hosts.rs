//! What must hold of the keys that name hosts: egress grants, and a tool server's source.

use super::{
    EgressGrant, ToolServer,
    check::{Checked, MAX_GRANTS, MAX_PATHS, Problem, at_most, check_variable, require},
};
use crate::{host::HostPattern, path::PathPattern, secret};

const MAX_FORWARDS: usize = 16;
/// The sandbox has no privilege to listen lower, and the doors' own ports lie higher.
pub const FORWARD_PORTS: std::ops::RangeInclusive<u16> = 1024..=61_000;

/// A variable holds one thing.
pub(super) fn check_placeholders<'a>(
    grants: &[EgressGrant],
    set: impl Iterator<Item = &'a String> + Clone,
    parent: &[&str],
) -> Checked {
    for (position, grant) in grants.iter().enumerate() {
        let Some(name) = &grant.secret_env else { continue };
        let index = position.to_string();
        let path = [parent, &["egress", &index]].concat();
        check_variable(name).map_err(|message| Problem::at(&path, "secret_env", message))?;
        require(
            grant.secret.is_some(),
            &path,
            "secret_env",
            r#"add secret = "NAME", whose placeholder it is to hold"#,
        )?;
        let is_taken = set.clone().any(|it| it == name)
            || grants
                .iter()
                .any(|it| it.secret_env == grant.secret_env && it.secret != grant.secret);
        require(
            !is_taken,
            &path,
            "secret_env",
            format!("{name} is given another value too; keep one"),
        )?;
    }
    Ok(())
}

/// Whether one request could match both.
fn overlap(a: &EgressGrant, b: &EgressGrant) -> bool {
    fn meet<T>(a: &Option<Vec<T>>, b: &Option<Vec<T>>, test: impl Fn(&T, &T) -> bool) -> bool {
        a.as_ref()
            .zip(b.as_ref())
            .is_none_or(|(a, b)| a.iter().any(|a| b.iter().any(|b| test(a, b))))
    }
    a.shares_a_port_with(b)
        && meet(&a.methods, &b.methods, PartialEq::eq)
        && meet(&a.paths, &b.paths, PathPattern::may_overlap)
}

/// Whether one request could be due two secrets. Those from the caller's variables may share one.
fn secrets_conflict(a: &EgressGrant, b: &EgressGrant) -> bool {
    let is_callers = |it: &EgressGrant| {
        it.secret_env.is_some()
            && it.secret.iter().any(|name| name.starts_with(secret::FROM_CALLER))
    };
    a.secret.as_ref().zip(b.secret.as_ref()).is_some_and(|(a, b)| a != b)
        && !(is_callers(a) && is_callers(b))
        && overlap(a, b)
}

fn check_forward(grant: &EgressGrant, earlier: &[EgressGrant], path: &[&str]) -> Checked {
    let Some(port) = grant.forward else { return Ok(()) };
    let is_one_place = matches!((&grant.host, &grant.ports[..]), (HostPattern::Exact(_), [_]));
    require(
        is_one_place,
        path,
        "forward",
        "a forward leads to one place: name one host and one port",
    )?;
    require(
        FORWARD_PORTS.contains(&port.get()),
        path,
        "forward",
        "this is a port from 1024 to 61000",
    )?;
    let leads_elsewhere = |it: &&EgressGrant| {
        (&it.host, &it.ports, it.forward) != (&grant.host, &grant.ports, grant.forward)
    };
    let taken = std::collections::BTreeSet::from_iter(
        earlier.iter().filter(leads_elsewhere).filter_map(|it| it.forward),
    );
    require(
        !taken.contains(&port),
        path,
        "forward",
        "another grant forwards this port; choose another",
    )?;
    at_most(taken.len() + 1, MAX_FORWARDS, path, "forward")
}

pub(super) fn check_egress(grants: &[EgressGrant], parent: &[&str]) -> Checked {
    at_most(grants.len(), MAX_GRANTS, parent, "egress")?;
    for (position, grant) in grants.iter().enumerate() {
        let index = position.to_string();
        let path = [parent, &["egress", &index]].concat();
        require(
            !grant.ports.is_empty(),
            &path,
            "ports",
            "name a port, or leave this out for [80, 443]",
        )?;
        for (key, count) in [
            ("methods", grant.methods.as_ref().map(Vec::len)),
            ("paths", grant.paths.as_ref().map(Vec::len)),
        ] {
            require(count != Some(0), &path, key, "name at least one, or leave this out for all")?;
            at_most(count.unwrap_or_default(), MAX_PATHS, &path, key)?;
        }
        grant
            .secret
            .as_deref()
            .map_or(Ok(()), secret::check_name)
            .map_err(|message| Problem::at(&path, "secret", message))?;
        let alone = !grants[..position].iter().any(|other| secrets_conflict(grant, other));
        require(
            alone,
            &path,
            "secret",
            "an earlier grant sends another secret with the same requests; keep one, or give them different paths",
        )?;
        let differs = |other: &EgressGrant| {
            other.meter.zip(grant.meter).is_some_and(|(a, b)| a != b) && overlap(grant, other)
        };
        require(
            !grants[..position].iter().any(differs),
            &path,
            "meter",
            "an earlier grant has another meter for the same requests; keep one, or give them different paths",
        )?;
        check_forward(grant, &grants[..position], &path)?;
        let rival = grants[..position].iter().find(|other| {
            other.address.zip(grant.address).is_some_and(|(a, b)| a != b)
                && other.shares_a_port_with(grant)
        });
        if let Some(rival) = rival {
            let message = format!(
                "the grant for {} sends the same host and port to another address; keep one",
                rival.host
            );
            return Err(Problem::at(&path, "address", message));
        }
    }
    Ok(())
}

fn check_device(server: &ToolServer, address: &str, path: &[&str]) -> Checked {
    let has_port = |(host, port): (&str, &str)| {
        !host.is_empty()
            && !host.contains(['/', ' '])
            && port.parse::<std::num::NonZeroU16>().is_ok()
    };
    let is_address =
        address.starts_with("unix:/") || address.rsplit_once(':').is_some_and(has_port);
    require(is_address, path, "device", "write HOST:PORT, as `redoubt pi list` shows it")?;
    let bare = ToolServer {
        device: server.device.clone(),
        simulate: server.simulate.clone(),
        ..ToolServer::default()
    };
    require(
        serde_json::json!(server) == serde_json::json!(bare),
        path,
        "device",
        "a device takes no other key but `simulate`; remove the rest",
    )
}

pub(super) fn check_source(server: &ToolServer, path: &[&str]) -> Checked {
    if let Some(address) = &server.device {
        return check_device(server, address, path);
    }

    let Some(url) = &server.url else {
        let runnable = server.command.first().is_some_and(|program| !program.is_empty())
            && !server.command.iter().any(|word| word.contains('\0'));
        require(
            runnable,
            path,
            "command",
            r#"name a program, as in ["mcp-server-git"], or give a url"#,
        )?;
        let remote = [
            ("secret", server.secret.is_some()),
            ("headers", !server.headers.is_empty()),
            ("address", server.address.is_some()),
            ("private", server.private),
        ];
        return remote.iter().try_for_each(|(key, given)| {
            require(
                !given,
                path,
                key,
                "this goes with a url; a program has it on its own egress grant",
            )
        });
    };
    let local = [
        ("command", server.command.len()),
        ("env", server.env.len()),
        ("read", server.read.len()),
        ("egress", server.egress.len()),
    ];
    for (key, count) in local {
        require(count == 0, path, key, "a server with a url runs elsewhere, so remove this")?;
    }
    url.path().parse::<PathPattern>().map_err(|message| Problem::at(path, "url", message))?;
    for (name, value) in &server.headers {
        let is_header = !name.is_empty()
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
            && value.bytes().all(|it| it.is_ascii_graphic() || it == b' ');
        require(is_header, path, "headers", "a header has a plain name, and one line of ASCII")?;
    }
    let mut secrets = server
        .headers
        .values()
        .flat_map(|it| secret::referenced(it))
        .chain(server.secret.as_deref());
    secrets.try_for_each(secret::check_name).map_err(|message| Problem::at(path, "secret", message))
}
