//! What is running, and what is frozen. It works with any of it down.

use anyhow::Result;
use futures::future::join_all;
use redoubt_chassis::{home::Home, order_journal::OrderJournal, trust};
use redoubt_model::identity::Service;
use redoubt_proto::{Run, StandingFreeze};
use redoubt_store::{Database, SUPERUSER};
use serde_json::{Value, json};

use crate::{
    client::{Client, QUICK},
    freeze,
    local::{self, Health},
    print::{self, Printer, table},
};

pub async fn up(home: Home, out: Printer) -> Result<()> {
    status(local::up(home).await?.home, out).await
}

/// From `freeze`, or when that is away, from the journals under this home.
pub async fn standing_freezes(client: &Client) -> Vec<StandingFreeze> {
    match client.freeze_state().await {
        Ok(state) => state.freezes,
        Err(error) => {
            if local::pid(&client.home, Service::Freeze).is_some() {
                print::note(&format!(
                    "the freezes are read from this home's journals: {}",
                    print::explain(&error)
                ));
            }
            OrderJournal::read_all(&client.home).standing().map(Into::into).collect()
        }
    }
}

pub fn freeze_row(freeze: &StandingFreeze) -> Value {
    json!({ "id": freeze.id, "scope": freeze.scope, "by": freeze.by, "reason": freeze.reason, "time": freeze.time })
}

async fn service_row(home: &Home, client: Option<&Client>, service: Service) -> Value {
    let pid = local::pid(home, service);
    let state = match client.filter(|_| pid.is_some()) {
        None => "stopped",
        Some(client) => match local::health(client, service).await {
            Health::Running => "running",
            Health::Waiting => "waiting",
            Health::Refusing => "refusing",
            Health::Unresponsive => "unresponsive",
        },
    };
    let address = client.map(|client| client.config.address(home, service).to_string());
    json!({ "name": service, "state": state, "pid": pid, "address": address })
}

async fn postgres_row(home: &Home) -> Value {
    let pid = local::postgres_pid(home);
    let connect = async { anyhow::Ok(Database::private(home, SUPERUSER)?.connect().await?) };
    let state = match pid {
        None => "stopped",
        Some(_) => match tokio::time::timeout(QUICK, connect).await {
            Ok(Ok(_)) => "running",
            Ok(Err(_)) => "waiting",
            Err(_) => "unresponsive",
        },
    };
    json!({ "name": "postgres", "state": state, "pid": pid, "address": local::postgres_socket_folder(home) })
}

fn tool_server_rows(run: &Run) -> impl Iterator<Item = Value> {
    run.tool_servers
        .iter()
        .map(|it| json!({ "run": run.id, "name": it.name, "state": it.state, "detail": it.detail }))
}

pub async fn status(home: Home, out: Printer) -> Result<()> {
    let deployment = trust::deployment_id(&home).ok();
    let client = deployment.as_ref().map(|_| Client::open(home.clone())).transpose()?;
    let asked = async {
        let Some(client) = &client else { return Default::default() };
        if local::health(client, Service::Freeze).await == Health::Running {
            let _ = freeze::resend_kept(client).await;
        }
        let (freezes, runs) = tokio::join!(standing_freezes(client), client.runs(false));
        (freezes, runs.unwrap_or_default(), freeze::kept_ids(client))
    };
    let services =
        join_all(Service::ALL.map(|service| service_row(&home, client.as_ref(), service)));
    let (postgres, services, (freezes, runs, kept)) =
        tokio::join!(postgres_row(&home), services, asked);
    let services: Vec<Value> = [postgres].into_iter().chain(services).collect();
    let freezes: Vec<Value> = freezes.iter().map(freeze_row).collect();
    let tool_servers: Vec<Value> = runs.iter().flat_map(tool_server_rows).collect();

    let path = home.path().to_string_lossy();
    let json = json!({
        "deployment": deployment, "home": path, "services": services, "freezes": freezes,
        "tool_servers": tool_servers, "kept_orders": kept,
    });
    Ok(out.result(json, || {
        let mut parts = vec![
            deployment.map_or(format!("No deployment in {path} yet."), |id| {
                format!("Deployment {id}, in {path}")
            }),
            table(&["name", "state", "pid"], &services),
            if freezes.is_empty() {
                "No freeze stands.".into()
            } else {
                table(&["id", "scope", "by", "time", "reason"], &freezes)
            },
        ];
        if !kept.is_empty() {
            parts.push(format!(
                "Kept here until the freeze service has stored them: {}",
                kept.join(", ")
            ));
        }
        if !tool_servers.is_empty() {
            parts.push(format!(
                "Tool servers:\n{}",
                table(&["run", "name", "state", "detail"], &tool_servers)
            ));
        }
        parts.join("\n\n")
    })?)
}
