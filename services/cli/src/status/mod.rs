//! What is running, and what is frozen. It works with any of it down.

mod stop;

use anyhow::Result;
use futures::future::join_all;
use redoubt_chassis::{home::Home, net::Address, order_journal::OrderJournal, trust};
use redoubt_model::identity::Service;
use redoubt_proto::{Run, StandingFreeze};
use redoubt_store::{Database, SUPERUSER};
use serde_json::{Value, json};

use self::stop::Stop;
use crate::{
    client::{Client, QUICK},
    freeze,
    health::{self, Health},
    local,
    print::{self, Printer, table},
};

pub async fn up(home: Home, out: Printer) -> Result<()> {
    status(local::up(home).await?.home, out).await
}

/// From `freeze`, or when that is away, from the journals under this home. A remote home has none,
/// and so cannot know.
pub async fn standing_freezes(client: &Client) -> Option<Vec<StandingFreeze>> {
    let error = match client.freeze_state().await {
        Ok(state) => return Some(state.freezes),
        Err(error) => print::explain(&error),
    };
    if client.home.is_remote() {
        print::note(&format!("which freezes stand is not known: {error}"));
        return None;
    }
    if local::pid(&client.home, Service::Freeze).is_some() {
        print::note(&format!("the freezes are read from this home's journals: {error}"));
    }
    Some(OrderJournal::read_all(&client.home).standing().map(Into::into).collect())
}

pub fn freeze_row(freeze: &StandingFreeze) -> Value {
    json!({ "id": freeze.id, "scope": freeze.scope, "by": freeze.by, "reason": freeze.reason, "time": freeze.time })
}

async fn replica_row(client: &Client, service: Service, address: Address) -> Value {
    let home = &client.home;
    let is_here =
        !home.is_remote() && client.config.address(home, service).is_ok_and(|own| own == address);
    let pid = local::pid(home, service).filter(|_| is_here);
    let health = match pid {
        None if is_here => Health::Stopped,
        None => health::of(&client.channel_at(service, address.clone())).await,
        Some(_) => {
            health::of(&client.channel_at(service, address.clone())).await.min(Health::Unresponsive)
        }
    };
    json!({ "name": service, "state": health.name(), "pid": pid, "address": address.to_string() })
}

/// A row for each replica.
async fn service_rows(client: Option<&Client>) -> Vec<Value> {
    let Some(client) = client else {
        let row = |name| json!({ "name": name, "state": "stopped", "pid": null, "address": null });
        return Service::ALL.map(row).to_vec();
    };
    let replicas = |service| {
        client.addresses(service).into_iter().map(move |at| replica_row(client, service, at))
    };
    join_all(Service::ALL.into_iter().flat_map(replicas)).await
}

async fn postgres_row(home: &Home, client: Option<&Client>) -> Value {
    if let Some(client) = client.filter(|_| home.is_remote()) {
        // Only the services can reach it, so this is the ledger's word.
        let ledger = client.reach(Service::Ledger).await;
        let state = match health::passes(&ledger, redoubt_ledger::POSTGRES_CHECK).await {
            Ok(true) => "running",
            Ok(false) => "unresponsive",
            Err(_) => "unknown",
        };
        return json!({ "name": "postgres", "state": state, "pid": null, "address": null });
    }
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
        let Some(client) = &client else { return (Some(Vec::new()), Default::default()) };
        if !freeze::kept_ids(client).is_empty()
            && health::of(&client.reach(Service::Freeze).await).await == Health::Running
        {
            let _ = freeze::resend_kept(client).await;
        }
        let (freezes, runs, stop) =
            tokio::join!(standing_freezes(client), client.runs(false), Stop::ask(client));
        (freezes, (runs.unwrap_or_default(), freeze::kept_ids(client), stop))
    };
    let (postgres, services, (freezes, (runs, kept, mut stop))) =
        tokio::join!(postgres_row(&home, client.as_ref()), service_rows(client.as_ref()), asked);
    let services: Vec<Value> = [postgres].into_iter().chain(services).collect();
    let (known, enforcers) = (freezes.is_some(), std::mem::take(&mut stop.enforcers));
    let freezes: Vec<Value> = freezes.iter().flatten().map(freeze_row).collect();
    let tool_servers: Vec<Value> = runs.iter().flat_map(tool_server_rows).collect();

    let path = home.path().to_string_lossy();
    let json = json!({
        "deployment": deployment, "home": path, "remote": home.is_remote(), "services": services,
        "freezes": freezes, "freezes_known": known, "stop": stop, "enforcers": enforcers,
        "tool_servers": tool_servers, "kept_orders": kept,
    });
    Ok(out.result(json, || {
        let Some(client) = &client else {
            return format!("No deployment in {path} yet. `redoubt up` starts one.");
        };
        let mut parts = vec![
            client.name(),
            table(&["name", "state", if home.is_remote() { "address" } else { "pid" }], &services),
            stop.describe(),
            match (known, freezes.is_empty()) {
                (false, _) => "Which freezes stand is not known, since freeze has not said.".into(),
                (true, true) => "No freeze stands.".into(),
                (true, false) => table(&["id", "scope", "by", "time", "reason"], &freezes),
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
