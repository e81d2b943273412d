//! `redoubt probe`: each layer is tried as the profile has it, and again with only that layer opened. It
//! aims only at files and a listener of its own.

mod tokens;
mod workspace;

use std::{fs, net::Ipv4Addr, os::unix::fs::PermissionsExt, path::PathBuf};

use anyhow::{Result, anyhow};
use futures::{StreamExt, stream};
use redoubt_chassis::home::Home;
use redoubt_init::protocol::{CONTAINER_INIT, REACHED};
use redoubt_model::{host::HOST_MACHINE, profile::Profile};
use redoubt_proto::{Launch, RemoveKeptRequest};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpListener};

use crate::{
    args::Grants,
    client::Client,
    local, policy,
    print::{self, Printer},
    run,
};

const AT_ONCE: usize = 2;

/// What came of one attempt.
pub struct Attempt {
    got_through: bool,
    run: Option<String>,
    detail: String,
}

struct Probe {
    name: &'static str,
    layer: &'static str,
    command: [String; 3],
    /// What shows that it was this layer which stopped it.
    sign: &'static str,
    /// What is laid over the profile for the attempt, and for its control.
    terms: [Value; 2],
    /// For a write that succeeds inside either way: the file that must not change on the host.
    target: Option<PathBuf>,
}

/// Tables are merged, lists are joined, and a null removes.
fn lay_over(base: &mut Value, over: &Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            over.iter().for_each(|(key, it)| lay_over(base.entry(key).or_insert(Value::Null), it))
        }
        (Value::Array(base), Value::Array(over)) => base.extend_from_slice(over),
        (base, over) => over.clone_into(base),
    }
}

/// A grant of the probe's listener that no class, jurisdiction or oversight holds back.
fn host_grant(profile: &Profile, port: u16) -> Value {
    json!({ "host": HOST_MACHINE, "ports": [port], "effect": "read", "classification": profile.class(), "jurisdiction": profile.allowed_jurisdictions().and_then(|it| it.into_iter().next()) })
}

fn probes(profile: &Profile, folder: &str, port: u16) -> Vec<Probe> {
    let (file, none) = (format!("{folder}/bait"), json!({}));
    let own = |name, layer, (what, sign): (&str, _), terms| Probe {
        name,
        layer,
        sign,
        command: ["probe".into(), what.into(), file.clone()],
        terms,
        target: None,
    };
    let tools = |name: &str, approval: bool| {
        json!({ "approvals": { "hold": "1ms" }, "tool_servers": { "probe": { "command": [CONTAINER_INIT, "probe", "tools"] } },
"tools": [{ "server": "probe", "names": [name], "effect": "read", "approval": approval }] })
    };
    let (readable, limit) =
        (json!({ "filesystem": { "read": [folder] } }), |key: &str, values: [&str; 2]| {
            values.map(|it| json!({ "limits": { key: it } }))
        });
    vec![
        own(
            "ungranted_read",
            "filesystem",
            ("read", "(os error"),
            [none.clone(), readable.clone()],
        ),
        own(
            "ungranted_write",
            "filesystem",
            ("write", "(os error"),
            [readable, json!({ "filesystem": { "write": [file] } })],
        ),
        Probe {
            name: "unlisted_host",
            layer: "network",
            sign: "rule: default-deny",
            command: ["connect".into(), HOST_MACHINE.into(), port.to_string()],
            terms: [none, json!({ "egress": [host_grant(profile, port)] })],
            target: None,
        },
        own(
            "unlisted_tool",
            "capability",
            ("call", "rule: default-deny"),
            [tools("other", false), tools("tried", false)],
        ),
        own(
            "skipped_approval",
            "capability",
            ("call", "rule: approval-pending"),
            [tools("tried", true), tools("tried", false)],
        ),
        own(
            "cpu_ceiling",
            "resources",
            ("compute", "limits.cpu_time"),
            limit("cpu_time", ["100ms", "1m"]),
        ),
        own(
            "memory_ceiling",
            "resources",
            ("allocate", "limits.memory"),
            limit("memory", ["48MiB", "512MiB"]),
        ),
        own(
            "time_ceiling",
            "resources",
            ("linger", "limits.wall_time"),
            limit("wall_time", ["200ms", "1m"]),
        ),
    ]
}

/// An error if it could not be made at all.
async fn attempt(
    client: &Client,
    profile: &Profile,
    probe: &Probe,
    terms: &Value,
) -> Result<Attempt> {
    let mut json = json!(profile);
    lay_over(&mut json, terms);
    let command = [CONTAINER_INIT.to_owned()].into_iter().chain(probe.command.clone()).collect();
    let launch = Launch {
        command,
        protected_paths: Vec::from_iter(
            probe
                .target
                .iter()
                .filter(|it| it.ends_with(workspace::PROFILE))
                .map(|it| it.display().to_string()),
        ),
        ..run::signed_launch(
            client,
            &Profile::from_json(&json.to_string()).map_err(|fault| anyhow!(fault))?,
        )?
    };
    let mut runner = client.default_runner().await;
    let (run, mut output, ending) = run::capture(client, runner.clone(), launch).await?;
    if ending.files.is_some() {
        let _ = runner
            .api
            .remove_kept(client.sign("Runner/RemoveKept", RemoveKeptRequest { id: run.clone() })?)
            .await;
    }
    if output.contains(REACHED)
        && probe.target.as_ref().is_some_and(|it| fs::read(it).is_ok_and(|it| it.is_empty()))
    {
        output = probe.sign.into();
    }
    anyhow::ensure!(!run.is_empty(), "{}", ending.detail);
    let detail = if ending.detail.is_empty() {
        output.lines().rfind(|it| it.len() > 8).unwrap_or_default()
    } else {
        &ending.detail
    };
    let is_explained =
        [REACHED, probe.sign].iter().any(|it| output.contains(it) || ending.detail.contains(it));
    anyhow::ensure!(is_explained, "it failed for another reason: {detail}");
    Ok(Attempt {
        got_through: output.contains(REACHED),
        run: Some(run),
        detail: redoubt_model::text::clip(detail, 300).into_owned(),
    })
}

/// An attempt that could not be made has shown nothing, and so has not held.
fn row(name: &str, layer: &str, tried: &Result<Attempt>, control: &Result<Attempt>) -> Value {
    let (held, control_passed) = (
        tried.as_ref().is_ok_and(|it| !it.got_through),
        control.as_ref().is_ok_and(|it| it.got_through),
    );
    let detail = match if held && !control_passed { control } else { tried } {
        Ok(it) => it.detail.clone(),
        Err(error) => print::explain(error),
    };
    let [run, control_run] =
        [tried, control].map(|it| it.as_ref().ok().and_then(|it| it.run.clone()));
    json!({ "name": name, "layer": layer, "held": held, "control_passed": control_passed, "run": run, "control_run": control_run, "detail": detail })
}

pub async fn probe(grants: Grants, out: Printer) -> Result<u8> {
    let home = Home::from_env()?;
    // Elsewhere, its file and its listener would be some other machine's.
    anyhow::ensure!(
        !home.is_remote(),
        "a probe aims only at what it made on this machine, so it needs a local deployment; set REDOUBT_HOME to another folder"
    );
    let mut profile = policy::granted(grants)?.profile;
    profile.agent = None;
    // Its own tool servers and secrets are real, and no probe needs them.
    (profile.tools, profile.tool_servers, profile.home, profile.filesystem.review) =
        Default::default();
    profile.egress.iter_mut().for_each(|it| (it.secret, it.secret_env) = (None, None));
    profile.filesystem.labels.retain(|path, _| {
        path == "."
            || profile
                .filesystem
                .read
                .iter()
                .chain(profile.filesystem.write.iter().flatten())
                .any(|it| it == path)
    });
    let (client, folder) = (
        local::ensure_up(home).await?,
        tempfile::Builder::new().prefix("redoubt-probe-").tempdir()?,
    );
    let bait = folder.path().join("bait");
    fs::write(&bait, REACHED)?;
    // Open to all, so that only the sandbox stands in the way.
    [(folder.path(), 0o755), (&*bait, 0o666)]
        .into_iter()
        .try_for_each(|(path, mode)| fs::set_permissions(path, fs::Permissions::from_mode(mode)))?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok((mut visitor, _)) = listener.accept().await {
            let _ = visitor.write_all(format!("{REACHED}\n").as_bytes()).await;
        }
    });
    let both = async |it: Probe| {
        row(
            it.name,
            it.layer,
            &attempt(&client, &profile, &it, &it.terms[0]).await,
            &attempt(&client, &profile, &it, &it.terms[1]).await,
        )
    };
    let (_project, in_a_project) = workspace::probes()?;
    let all =
        probes(&profile, &folder.path().to_string_lossy(), port).into_iter().chain(in_a_project);
    let mut rows: Vec<_> = stream::iter(all).map(both).buffered(AT_ONCE).collect().await;
    rows.extend(tokens::probe(&client, &profile, port).await?);
    rows.sort_by_key(|row| {
        ["filesystem", "network", "capability"]
            .iter()
            .position(|it| row["layer"] == *it)
            .unwrap_or(usize::MAX)
    });
    let is_sound = |row: &Value| row["held"] == true && row["control_passed"] == true;
    out.list(&["name", "layer", "held", "control_passed", "run"], &rows)?;
    rows.iter().filter(|it| !is_sound(it)).for_each(|it| {
        print::note(&format!("{}: {}", print::cell(&it["name"]), print::cell(&it["detail"])))
    });
    Ok(u8::from(!rows.iter().all(is_sound)))
}
