//! `redoubt monitor`.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use redoubt_chassis::{home::Home, within};
use redoubt_model::{
    identity::Service,
    profile::read_toml,
    scope::Scope,
    tripwire::{self, Response, Tripwire},
};
use redoubt_proto::{
    Alert, AlertsRequest, LARGE_MESSAGE_BYTES, MonitorState, PulseRequest, ReviewRequest,
    monitor_client::MonitorClient,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::transport::Channel;

use crate::{
    args::MonitorCommand,
    client::{Client, PATIENT, QUICK},
    local, policy,
    print::{self, Printer},
    setting,
};

/// An order holds 16 KiB, once it is encoded and signed.
const MAX_BYTES: usize = 8 << 10;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    version: Option<u32>,
    scope: Option<Scope>,
    tripwire: Vec<Tripwire>,
}

async fn connect(client: &Client) -> MonitorClient<Channel> {
    MonitorClient::new(client.reach(Service::Monitor).await)
        .max_decoding_message_size(LARGE_MESSAGE_BYTES)
}

async fn state(client: &Client) -> Result<MonitorState> {
    Ok(within(QUICK, connect(client).await.state(client.sign("Monitor/State", PulseRequest {})?))
        .await?)
}

fn alert_row(it: &Alert) -> Value {
    json!({
    "index": it.index, "time": it.time, "scope": it.scope, "run": it.run, "tripwire": it.tripwire, "state": it.state,
    "reason": it.reason, "freeze": it.freeze, "reviewed_by": it.reviewed_by,
    })
}

pub async fn dispatch(command: Option<MonitorCommand>, out: Printer) -> Result<()> {
    let client = || Client::open(Home::from_env()?);
    match command.unwrap_or(MonitorCommand::Show) {
        MonitorCommand::Show => show(&client()?, out).await?,
        MonitorCommand::Set { file, scope, observe, why } => {
            set(&file, scope, observe, &why.reason, out).await?
        }
        MonitorCommand::Unset { scope, why } => {
            setting::set(&client()?, &scope, tripwire::SETTING, Value::Null, &why.reason).await?;
            out.result(json!({ "scope": scope, "tripwires": [] }), || {
                format!("The tripwires of {scope} are removed.")
            })?
        }
        MonitorCommand::Alerts { pending } => {
            let client = client()?;
            let all = within(
                PATIENT,
                connect(&client).await.alerts(client.sign("Monitor/Alerts", AlertsRequest {})?),
            )
            .await?
            .alerts;
            let rows = Vec::from_iter(
                all.iter().filter(|it| !pending || it.state == "pending").map(alert_row),
            );
            out.list(&["index", "time", "run", "tripwire", "state", "reason"], &rows)?
        }
        MonitorCommand::Review { index, note } => {
            let client = client()?;
            let alert = within(
                PATIENT,
                connect(&client)
                    .await
                    .review(client.sign("Monitor/Review", ReviewRequest { index, note })?),
            )
            .await?;
            out.result(alert_row(&alert), || format!("Alert {index} is reviewed."))?
        }
    }
    Ok(())
}

fn lines(tripwires: &Value) -> String {
    let line = |it: &Value| {
        let tense = if it["observe"] == true { " (only observed)" } else { "" };
        format!(
            "\n  {}: on {}, {}{tense}",
            print::cell(&it["name"]),
            print::cell(&it["on"]),
            print::cell(&it["action"])
        )
    };
    tripwires.as_array().into_iter().flatten().map(line).collect()
}

async fn show(client: &Client, out: Printer) -> Result<()> {
    let (state, mut standing) =
        (state(client).await.unwrap_or_default(), setting::standing(client).await?);
    standing.retain(|it| it.name == tripwire::SETTING);
    let rows = standing.iter().map(|it| json!({ "id": it.order.id, "scope": it.scope, "by": it.order.by, "time": it.order.time, "tripwires": it.value }));
    let json = json!({ "live": state.live_ms > 0, "scopes": state.scopes, "judges": state.judges, "standing": Vec::from_iter(rows) });
    Ok(out.result(json, || {
        let head = match (state.live_ms, state.scopes.is_empty()) {
            (0, _) => {
                "THE MONITOR IS NOT LIVE: no tripwire trips until it is. See `redoubt status`."
                    .into()
            }
            (_, true) => {
                "The monitor is live, and MAY FREEZE NOTHING: see trust/monitor.toml.".into()
            }
            _ => format!("The monitor is live, and may freeze {}.", state.scopes.join(", ")),
        };
        let each = standing.iter().map(|it| {
            format!(
                "\nOver {}, by {} at {}:{}",
                it.scope,
                it.order.by,
                it.order.time,
                lines(&it.value)
            )
        });
        head + &each.collect::<String>()
    })?)
}

/// A tripwire that the monitor could not carry out would only seem to protect.
fn check_against(state: &MonitorState, scope: &Scope, wire: &Tripwire) -> Result<()> {
    let may_freeze =
        state.scopes.iter().flat_map(|it| it.parse::<Scope>()).any(|own| own.covers(scope));
    let freezes =
        matches!(wire.action, Response::FreezeRun | Response::FreezeScope) && !wire.observe;
    ensure!(
        may_freeze || !freezes,
        "the monitor may not freeze {scope}; add that to its scopes in trust/monitor.toml"
    );
    ensure!(
        wire.judge.iter().all(|it| state.judges.contains(it)),
        "the monitor's settings have no such judge; add it there as [judges.NAME], and restart the monitor"
    );
    Ok(())
}

async fn set(
    path: &Path,
    scope: Option<Scope>,
    observe: bool,
    reason: &str,
    out: Printer,
) -> Result<()> {
    let source = policy::read(path)?;
    let File { version, scope: own, tripwire: mut all } = read_toml(&source.name, &source.bytes)?;
    let file = &source.name;
    ensure!(version.is_none_or(|it| it == 1), "{file}: this Redoubt reads version = 1");
    all.iter_mut().for_each(|it| it.observe |= observe);
    let value = json!(all);
    Tripwire::read_all(&value).map_err(|fault| anyhow!("{file}: {fault}"))?;
    ensure!(
        value.to_string().len() <= MAX_BYTES,
        "{file}: a scope's tripwires have at most 8 KiB; give some to the scopes below it"
    );
    let scope = scope.or(own).with_context(|| {
        format!("{file} names no scope; add scope = \"/\" for everything, or give --scope")
    })?;
    let client = local::ensure_up(Home::from_env()?).await?;
    match state(&client).await {
        Ok(state) => all.iter().try_for_each(|it| {
            check_against(&state, &scope, it).with_context(|| format!("{file}: {}", it.name))
        })?,
        Err(_) => print::note("the monitor does not answer, so nothing trips until it does"),
    }
    setting::set(&client, &scope, tripwire::SETTING, value.clone(), reason).await?;
    Ok(out.result(json!({ "scope": scope, "tripwires": value }), || {
        format!("In force over {scope}:{}", lines(&value))
    })?)
}
