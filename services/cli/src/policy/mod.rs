//! Reads profiles, and says what they would decide.

mod history;
mod init;

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use redoubt_model::{
    host::{HOST_MACHINE, Host, HostPattern, parse_with_port},
    policy::{Denial, egress, tools},
    profile::{self, EgressGrant, Profile, Source},
    tool_name,
};
use serde_json::{Value, json};

pub use self::init::init;
use crate::{
    args::{Grants, PolicyCommand},
    print::{self, Printer, count},
};

const DENIED: u8 = 3;

fn read(path: &Path) -> Result<Source> {
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(profile::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the profile {}", path.display()))?;
    if bytes.trim_ascii().is_empty() {
        print::note(&format!("{} is empty, so every key has its default", path.display()));
    }
    Ok(Source { name: path.to_string_lossy().into_owned(), bytes })
}

fn expand(path: &str) -> std::path::PathBuf {
    let in_home = Path::new(path).strip_prefix("~").ok().zip(std::env::home_dir());
    in_home.map_or_else(|| path.into(), |(rest, home)| home.join(rest))
}

fn load(path: &Path) -> Result<Profile> {
    let find = |from: &str, name: &str| {
        // Beside the file itself, and not beside a link to it.
        let from = Path::new(from).canonicalize().unwrap_or_else(|_| from.into());
        let named = from.with_file_name("").join(expand(name));
        // The first file keeps the name that its user gave it.
        let named = match named.canonicalize() {
            Ok(real) if path.canonicalize().is_ok_and(|first| first == real) => path.to_owned(),
            real => real.unwrap_or(named),
        };
        read(&named).map_err(|error| format!("{error:#}"))
    };
    Ok(Profile::compose(read(path)?, &find)?)
}

fn is_here(path: &str) -> bool {
    expand(path)
        .canonicalize()
        .is_ok_and(|path| std::env::current_dir().is_ok_and(|here| here == path))
}

/// The profile with the flags added: what is signed and run.
pub fn effective(grants: Grants) -> Result<Profile> {
    let mut profile = grants.profile.as_deref().map(load).transpose()?.unwrap_or_default();
    profile.scope = grants.scope.unwrap_or(profile.scope);
    profile.home = grants.home.or(profile.home);
    profile.image = grants.image.or(profile.image);
    let files = &mut profile.filesystem;
    files.read.extend(grants.read);
    if !grants.write.is_empty() {
        files.write = Some([files.writable(is_here), grants.write].concat());
    }
    for name in grants.env {
        if let Some((name, _)) = name.split_once('=') {
            return Err(anyhow!(
                "--env takes a name, so that no value is recorded: {name}=… redoubt run --env {name} …"
            ));
        }
        profile::check_variable(&name).map_err(|reason| anyhow!("--env: {reason}"))?;
        profile.pass_env.push(name);
    }
    for allowed in grants.allow {
        let (host, port): (HostPattern, _) =
            parse_with_port(&allowed).map_err(|reason| anyhow!("--allow: {reason}"))?;
        if ["localhost", "127.0.0.1"].contains(&host.to_string().as_str()) {
            print::note(&format!(
                "in the sandbox, {host} is the sandbox itself; this machine is {HOST_MACHINE}"
            ));
            profile
                .egress
                .push(EgressGrant::new(HostPattern::Exact(Host::Name(HOST_MACHINE.into())), port));
        }
        profile.egress.push(EgressGrant::new(host, port));
    }
    Ok(profile)
}

/// The deciding rule, and what else would be checked.
fn decide(
    profile: &Profile,
    target: &str,
    args: &str,
) -> Result<Result<(String, &'static str), Denial>> {
    if let Some((server, tool)) = tool_name::split(target) {
        let args: Value = serde_json::from_str(args).context("--args is not JSON")?;
        ensure!(args.is_object(), r#"--args takes an object, as in '{{"path": "a"}}'"#);
        return Ok(tools::decide(&profile.tools, server, tool, &args).map(|rule| (rule, "")));
    }
    if let Some(grant) =
        profile.tools.first().filter(|_| target.contains('_') && !target.contains(['.', ':']))
    {
        bail!("name a tool as the agent sees it, with its server: {}__{target}", grant.server);
    }
    let (host, port) = parse_with_port::<Host>(target).map_err(|reason| anyhow!(reason))?;
    let proviso = |route: &egress::Route| {
        if route.address.is_some() { "" } else { ", if its name passes the address check" }
    };
    Ok(egress::decide(&profile.egress, &host, port.unwrap_or(443))
        .map(|route| (route.rule.clone(), proviso(&route))))
}

pub async fn dispatch(command: PolicyCommand, out: Printer) -> Result<u8> {
    match command {
        PolicyCommand::Check { file } => {
            let profile = load(&file)?;
            profile.to_json().map_err(|reason| anyhow!(reason))?;
            let grants = [
                count(profile.egress.len(), "egress grant"),
                count(profile.tools.len(), "tool grant"),
            ]
            .join(", ");
            out.result(json!({ "valid": true, "profile": profile }), || {
                format!("{} is valid: scope {}, {grants}.", file.display(), profile.scope)
            })?;
            Ok(0)
        }
        PolicyCommand::Schema => {
            let (schema, text) =
                (Profile::schema(), serde_json::to_string_pretty(&Profile::schema())?);
            out.result(schema, || text)?;
            Ok(0)
        }
        PolicyCommand::Learn { run } => history::learn(run, out).await.map(|()| 0),
        PolicyCommand::Replay { file, run, scope, since } => {
            let changed = history::replay(&load(&file)?, run, scope, since, out).await?;
            Ok(if changed { DENIED } else { 0 })
        }
        PolicyCommand::Explain { grants, target, args } => {
            match decide(&effective(*grants)?, &target, &args)? {
                Ok((rule, proviso)) => {
                    out.result(
                        json!({ "target": target, "decision": "allow", "rule": rule }),
                        || format!("allow: {target}, by {rule}{proviso}"),
                    )?;
                    Ok(0)
                }
                Err(Denial { rule, reason, .. }) => {
                    let json = json!({ "target": target, "decision": "deny", "rule": rule, "reason": reason });
                    out.result(json, || format!("deny: {target}, by {rule}: {reason}"))?;
                    Ok(DENIED)
                }
            }
        }
    }
}
