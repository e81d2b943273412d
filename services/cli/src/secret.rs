//! `redoubt secret`. A value is never an argument, where other users and the shell's history would
//! have it.

use std::io::{self, BufRead, IsTerminal, Read};

use anyhow::{Context, Result, anyhow};
use redoubt_chassis::{home::Home, within};
use redoubt_model::{identity::Service, secret};
use redoubt_proto::{ListSecretsRequest, Secret, SetSecretRequest, secrets_client::SecretsClient};
use rustix::termios::{self, LocalModes, OptionalActions};
use serde_json::{Value, json};

use crate::{args::SecretCommand, client::PATIENT, local, print::Printer};

/// Without showing it. Ctrl-C gives the terminal back as it was.
async fn read_typed(name: &str) -> Result<String> {
    let usual = termios::tcgetattr(io::stdin())?;
    let mut quiet = usual.clone();
    quiet.local_modes = (quiet.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
    let mut interrupt = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &quiet)?;
    eprint!("The value of {name}: ");
    let read = tokio::task::spawn_blocking(|| io::stdin().lock().lines().next());
    let typed = tokio::select! { line = read => line.ok().flatten(), _ = interrupt.recv() => None };
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &usual)?;
    Ok(typed.context("nothing is stored")??)
}

async fn read_value(name: &str, variable: Option<String>) -> Result<String> {
    let mut value = String::new();
    match variable {
        Some(variable) => {
            value = std::env::var(variable)
                .ok()
                .context("--from-env takes the name of a variable that is set and exported")?
        }
        None if io::stdin().is_terminal() => value = read_typed(name).await?,
        None => {
            let read = io::stdin().take(2 * secret::MAX_BYTES as u64).read_to_string(&mut value);
            read.context("the value on standard input is not UTF-8 text")?;
        }
    }
    let value = value.trim_start_matches('\u{feff}').trim();
    secret::check_value(value)
        .map(|()| value.into())
        .map_err(|fault| anyhow!("{fault}; nothing is stored"))
}

fn row(it: &Secret) -> Value {
    json!({ "name": it.name, "scope": it.scope, "hosts": it.hosts, "cleartext": it.cleartext, "set_by": it.set_by, "time": it.time })
}

pub async fn dispatch(command: SecretCommand, out: Printer) -> Result<()> {
    let mut value = String::new();
    if let SecretCommand::Set { name, from_env, .. } = &command {
        secret::check_name(name).map_err(|fault| anyhow!(fault))?;
        value = read_value(name, from_env.clone()).await?;
    }
    let client = local::ensure_up(Home::from_env()?).await?;
    let mut release = SecretsClient::new(client.reach(Service::Release).await);
    match command {
        SecretCommand::Set { name, host, scope, cleartext, .. } => {
            let time = jiff::Timestamp::now().round(jiff::Unit::Second)?.to_string();
            let secret = Some(Secret {
                name,
                scope: scope.to_string(),
                hosts: host,
                cleartext,
                time,
                ..Secret::default()
            });
            let it = within(
                PATIENT,
                release.set(client.sign("Secrets/Set", SetSecretRequest { secret, value })?),
            )
            .await?;
            out.result(row(&it), || {
                format!(
                    "{} is stored for the scope {}, and goes only to {}. On that host's grant, write:\n  secret = \"{}\"\n  secret_env = \"THE_VARIABLE_THAT_THE_AGENT_READS\"",
                    it.name, it.scope, it.hosts.join(", "), it.name
                )
            })?;
        }
        SecretCommand::List => {
            let all =
                within(PATIENT, release.list(client.sign("Secrets/List", ListSecretsRequest {})?))
                    .await?
                    .secrets;
            out.list(
                &["name", "scope", "hosts", "set_by", "time"],
                &Vec::from_iter(all.iter().map(row)),
            )?;
        }
        SecretCommand::Remove { name, scope } => {
            let secret =
                Secret { name: name.clone(), scope: scope.to_string(), ..Secret::default() };
            within(PATIENT, release.remove(client.sign("Secrets/Remove", secret)?)).await?;
            out.result(json!({ "removed": name, "scope": scope }), || {
                format!("{name} is removed.")
            })?;
        }
    }
    Ok(())
}
