//! `emergency_freeze` and `thaw`, and the sending of any order.

mod amend;
mod kept;
mod report;
mod send;

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use redoubt_chassis::{home::Home, live_runs, order_journal::OrderJournal, orders, trust::Trust};
use redoubt_model::{freeze::Action, identity::Role, scope::Scope, text};
use redoubt_proto::{SignedOrder, StateResponse};
use serde_json::json;

pub use self::{
    amend::{AWAITS_SECOND_KEY, Amended, amend},
    kept::{kept_ids, remember_roster, resend_kept, roster},
    send::send,
};
use crate::{
    args::{FreezeArgs, OrderArgs, ThawArgs},
    client::Client,
    print::{self, Printer, count},
    runs, scopes, status,
};

pub const NOT_ACCEPTED: u8 = 1;
pub const UNCONFIRMED: u8 = 3;
const NOTHING_MATCHED: u8 = 4;

/// Names the deployment before anything is done to it.
pub fn open(
    order: &OrderArgs,
    connect: fn(Home, PathBuf) -> Result<Client>,
    out: Printer,
) -> Result<Client> {
    let home = Home::from_env()?;
    let key = order.key.clone().unwrap_or_else(|| home.emergency_key());
    let client = connect(home, key)?;
    let name = client.name();
    if out.json {
        print::note(&name);
    } else {
        let _ = out.result(json!(null), || name);
    }
    Ok(client)
}

/// A run's id stands for that run's own scope. The runners are asked only for one that this home has
/// not heard of.
async fn target(client: &Client, text: &str) -> Result<Scope> {
    let is_it = |(id, _): &(String, Scope)| id == text.trim();
    let mut run = live_runs::read(&client.home).into_iter().find(is_it);
    if run.is_none() && text.trim().starts_with("run-") && !text.contains('/') {
        let listed = client.runs(false).await.unwrap_or_default().into_iter();
        run = listed.filter_map(|run| Some((run.id, run.scope.parse().ok()?))).find(is_it);
    }
    run.map_or_else(
        || text.parse().map_err(|reason| anyhow!("nothing is frozen: {reason}")),
        |(_, scope)| Ok(scope),
    )
}

/// The live scopes and runs that `scope` could be a slip for.
fn near_matches(client: &Client, scope: &Scope) -> Vec<String> {
    let runs = live_runs::read(&client.home);
    let above = runs.iter().flat_map(|(_, own)| own.lineage().filter(move |scope| scope != own));
    let known: Vec<String> =
        above.map(|scope| scope.to_string()).chain(runs.iter().map(|(id, _)| id.clone())).collect();
    let mut near = text::near(&scope.to_string(), known.iter().map(String::as_str));
    if ["all", "everything"].contains(&scope.to_string().to_lowercase().as_str()) {
        near.insert(0, "--all");
    }
    near.into_iter().take(5).map(str::to_owned).collect()
}

async fn offer_scopes(client: &Client, out: Printer) -> Result<u8> {
    let tree = scopes::gather(client).await;
    scopes::show(&tree, out)?;
    let command = |(scope, branch): (&Scope, &scopes::Branch)| {
        let scope = if *scope == Scope::ALL { "--all".to_owned() } else { scope.to_string() };
        format!("\n  redoubt emergency_freeze {scope:30} # {}", count(branch.runs_below, "run"))
    };
    let commands: String = tree
        .iter()
        .filter(|(scope, branch)| **scope == Scope::ALL || branch.runs_below > 0)
        .map(command)
        .collect();
    let offer = format!("Nothing is frozen by this command until it names a scope:{commands}");
    if out.json {
        print::note(&offer);
    } else {
        out.result(json!(null), || format!("\n{offer}"))?;
    }
    Ok(NOT_ACCEPTED)
}

/// `freeze` knows of the keys that were added or revoked by orders, and so do a local home's journals.
async fn check_key(client: &Client, scope: &Scope, order: &SignedOrder) -> Result<()> {
    let key = match client.freeze_state().await {
        Ok(StateResponse { caller: Some(key), .. }) => key,
        Err(error) if client.home.is_remote() => return Err(error),
        _ => {
            let trust = Trust::load(&client.home)?;
            OrderJournal::read_all(&client.home).iter().for_each(|order| trust.learn(order));
            let judged = orders::accept(&trust, order, orders::Source::Stranger);
            return judged.map(drop).map_err(|refusal| anyhow!(refusal.reason));
        }
    };
    let covers =
        key.scopes.iter().any(|own| own.parse::<Scope>().is_ok_and(|own| own.covers(scope)));
    ensure!(
        covers && key.roles.contains(&Role::Emergency.to_string()),
        "{}'s key does not have the emergency role over {scope}",
        key.name
    );
    Ok(())
}

async fn dry_run(client: &Client, scope: &Scope, order: &SignedOrder, out: Printer) -> Result<u8> {
    check_key(client, scope, order).await.context("this would be refused")?;
    let mut runs = client.runs(false).await?;
    runs.retain(|run| runs::is_within(run, scope));
    let devices = send::devices_under(client, scope);
    let is_empty = runs.is_empty() && devices.is_empty();
    let near = if is_empty { near_matches(client, scope) } else { Vec::new() };
    let ids: Vec<_> = runs.iter().map(|run| &run.id).collect();
    let json = json!({
        "dry_run": true, "scope": scope, "runs": runs.len(), "run_ids": ids, "devices": devices, "near": near,
    });
    out.result(json, || {
        let fate = |run: &redoubt_proto::Run| {
            format!(
                "\n  {} would be {}",
                run.scope,
                if run.risk == "low" { "paused" } else { "ended" }
            )
        };
        let fates: String = runs
            .iter()
            .map(fate)
            .chain(devices.iter().map(|it| format!("\n  {it} would turn its fan off")))
            .collect();
        format!(
            "Dry run: nothing is frozen. {scope} covers {}.{fates}{}",
            count(runs.len(), "run"),
            report::suggestions(&near)
        )
    })?;
    Ok(if is_empty { NOTHING_MATCHED } else { 0 })
}

pub async fn emergency_freeze(args: FreezeArgs, out: Printer) -> Result<u8> {
    let started = Instant::now();
    let client = open(&args.order, Client::for_stopping, out)?;
    let scope = match args.scope {
        Some(text) => target(&client, &text).await?,
        None if args.all => Scope::ALL,
        None => return offer_scopes(&client, out).await,
    };
    let jwt = orders::sign(
        &client.key,
        &client.deployment,
        Action::Freeze,
        scope.clone(),
        &args.order.reason,
    )?;
    let order = SignedOrder { jwt, receipt: None };
    if args.dry_run {
        return dry_run(&client, &scope, &order, out).await;
    }
    let sent = send(&client, order, started).await?;
    let code = match () {
        () if !sent.is_whole() => UNCONFIRMED,
        () if sent.matched_nothing() => NOTHING_MATCHED,
        () => 0,
    };
    if sent.matched_nothing() && sent.is_whole() && client.home.is_remote() {
        let _ = client.runs(false).await;
    }
    let near = if sent.matched_nothing() { near_matches(&client, &scope) } else { Vec::new() };
    // The exit code must tell the truth even if nobody reads the report.
    let _ = report::show(&client, &scope, &sent, &near, out);
    if sent.stored_ms.is_some() {
        let _ = resend_kept(&client).await;
    }
    Ok(code)
}

pub async fn thaw(args: ThawArgs, out: Printer) -> Result<u8> {
    let client = open(&args.order, Client::with_key, out)?;
    resend_kept(&client).await?;
    // A key that is refused here is refused, and recorded, for the thaw itself below.
    let standing = status::standing_freezes(&client).await;
    let (known, standing) = (standing.is_some(), standing.unwrap_or_default());
    let scope = match standing.iter().find(|freeze| freeze.id == args.id) {
        Some(freeze) => freeze.scope.parse().map_err(|reason: String| anyhow!(reason))?,
        None if known && standing.is_empty() && args.order.key.is_none() => {
            bail!("no freeze stands")
        }
        None => Scope::ALL,
    };
    let terms =
        orders::terms(Action::Thaw { lifts: args.id.clone() }, scope.clone(), &args.order.reason);
    let thawed = amend(&client, &terms).await;
    let others = |freezes: &[redoubt_proto::StandingFreeze]| -> String {
        freezes.iter().map(|it| format!("\n  redoubt thaw {}   # {}", it.id, it.scope)).collect()
    };
    let still = match thawed {
        Ok(Amended::Done { still_standing, .. }) => still_standing,
        Ok(Amended::Waiting(notice)) => {
            let json =
                json!({ "thawed": null, "pending": args.id, "scope": scope, "detail": notice });
            out.result(json, || format!("NOT YET THAWED: {notice}:\n  redoubt thaw {}", args.id))?;
            return Ok(AWAITS_SECOND_KEY);
        }
        Err(error) => {
            match error.downcast_ref::<tonic::Status>().map(|it| (it.code(), it.message())) {
                Some((tonic::Code::NotFound, said)) => {
                    bail!("{said}. These stand:{}", others(&standing))
                }
                Some((tonic::Code::DataLoss, _)) => return Err(error),
                _ => return Err(error.context("nothing is thawed")),
            }
        }
    };
    let rows: Vec<_> = still.iter().map(status::freeze_row).collect();
    out.result(json!({ "thawed": args.id, "scope": scope, "still_frozen_by": rows }), || {
        let rest = if still.is_empty() {
            format!("Nothing restarts by itself; `redoubt resume --scope {scope}` continues paused runs.")
        } else {
            format!("It is still frozen, in whole or in part, by:{}", others(&still))
        };
        format!("Thawed {} of {scope}. {rest}", args.id)
    })?;
    Ok(0)
}
