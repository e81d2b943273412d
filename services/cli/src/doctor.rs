//! Says what this host can enforce, by trying it.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use redoubt_chassis::{config::Config, home::Home, trust::Trust};
use redoubt_runner::inspect::{Check, Health, inspect};
use serde_json::json;

use crate::{
    local::{self, Programs},
    print::Printer,
};

/// Looks from where the runner would stand: in a cgroup of its own, if one can be had.
async fn host_checks(home: &Home) -> Result<Vec<Check>> {
    let scope = local::in_own_cgroup();
    let Some((program, words)) = scope.split_first() else { return inspect(home).await };
    let mut command = Command::new(program);
    command
        .args(words)
        .arg(std::env::current_exe()?)
        .args(["doctor", "--host-only"])
        .stderr(Stdio::inherit());
    serde_json::from_slice(&command.output()?.stdout).context("the host could not be inspected")
}

fn deployment(home: &Home) -> Result<String> {
    Config::load(home)?;
    if home.trust().exists() {
        Trust::load(home)?.check_people()?;
    }
    Ok(format!("the settings and trust files in {} can be read", home.path().display()))
}

/// Exits 1 if runs cannot work here.
pub async fn doctor(host_only: bool, out: Printer) -> Result<u8> {
    let home = Home::from_env()?;
    if host_only {
        Printer { json: true }.result(json!(inspect(&home).await?), String::new)?;
        return Ok(0);
    }
    local::require_local(&home)
        .context("`redoubt status` and `redoubt drill` check a remote deployment")?;
    let mut checks = host_checks(&home)
        .await
        .unwrap_or_else(|error| vec![Check::of("sandbox", Err(error), Health::Failed)]);
    checks.push(Check::of(
        "postgres",
        Programs::find(&home).and_then(|programs| programs.version()),
        Health::Failed,
    ));
    checks.push(Check::of("home", deployment(&home), Health::Failed));
    for check in &checks {
        let state = match check.state {
            Health::Ok => "ok",
            Health::Limited => "limited",
            Health::Failed => "FAILED",
        };
        out.result(json!(check), || format!("{state:8} {}: {}", check.name, check.detail))?;
    }
    Ok(checks.iter().any(|check| check.state == Health::Failed).into())
}
