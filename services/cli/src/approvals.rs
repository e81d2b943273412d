//! `redoubt approvals`.

use std::time::Duration;

use anyhow::{Context, Result};
use redoubt_chassis::{approval::crossing_digest, replicas::is_silence, within};
use redoubt_model::{
    identity::Service,
    text::{clip, inert},
};
use redoubt_proto::{
    Approval, DecideRequest, LARGE_MESSAGE_BYTES, ListApprovalsRequest,
    approvals_client::ApprovalsClient,
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    args::{ApprovalsCommand, Decision},
    client::{Client, PATIENT},
    print::{self, Printer},
};

const LOOK_INTERVAL: Duration = Duration::from_millis(400);
const MAX_REMEMBERED: usize = 1000;

async fn list(client: &Client, request: ListApprovalsRequest) -> Result<Vec<Approval>> {
    let mut release = ApprovalsClient::new(client.reach(Service::Release).await)
        .max_decoding_message_size(LARGE_MESSAGE_BYTES);
    let (mut rows, mut all) =
        (within(PATIENT, release.list(client.sign("Approvals/List", request)?)).await?, Vec::new());
    while let Some(row) =
        timeout(PATIENT, rows.message()).await.context("release stopped answering")??
    {
        all.push(row);
    }
    Ok(all)
}

async fn find(client: &Client, id: &str) -> Result<Option<Approval>> {
    let found =
        list(client, ListApprovalsRequest { id: Some(id.into()), ..Default::default() }).await?;
    Ok(found.into_iter().find(|it| it.id == id))
}

async fn one(client: &Client, id: &str) -> Result<Approval> {
    (find(client, id).await?)
        .context("no approval that you may see has that id; `redoubt approvals list` shows them")
}

pub async fn decide(client: &Client, id: &str, approve: bool, note: &str) -> Result<Approval> {
    let mut request =
        DecideRequest { id: id.into(), approve, note: note.into(), ..Default::default() };
    // For one that this person cannot see, `release` says why not.
    if approve && let Some(it) = find(client, id).await? {
        (request.digest, request.run) = (crossing_digest(&it.kind, &it.target, &it.args), it.run);
    }
    let request = client.sign("Approvals/Decide", request)?;
    Ok(within(PATIENT, ApprovalsClient::new(client.reach(Service::Release).await).decide(request))
        .await?)
}

fn row(it: &Approval) -> Value {
    json!({
        "id": it.id, "run": it.run, "target": it.target, "args": serde_json::from_str::<Value>(&it.args).unwrap_or_default(),
        "state": it.state, "decided_by": it.decided_by, "scope": it.scope, "kind": it.kind, "reason": it.reason, "note": it.note,
        "launched_by": it.launched_by, "created": it.created, "expires": it.expires, "other_approver": it.other_approver,
        "repeats": it.repeats,
    })
}

/// Each line of the agent's is behind a bar, so that none can pass for one of Redoubt's.
fn in_full(it: &Approval) -> String {
    let args = serde_json::to_string_pretty(&row(it)["args"]).unwrap_or_default();
    let args: String = args.lines().map(|line| format!("  | {}\n", inert(line))).collect();
    let again = it
        .repeats
        .as_ref()
        .map(|id| format!("\n  THE SAME CALL WAS MADE ALREADY, under {id}"))
        .unwrap_or_default();
    let by =
        it.decided_by.as_ref().map(|by| format!(" (decided by {})", inert(by))).unwrap_or_default();
    let [target, scope, person, reason] =
        [&it.target, &it.scope, &it.launched_by, &it.reason].map(|it| inert(it));
    format!(
        "{}: {} {target}\n{args}  That is {} bytes, for {target} in {scope}, launched by {person}.\n  Held since {reason}.\n  {} is {}{by}, and expires at {}.{again}",
        it.id,
        it.kind,
        it.args.len(),
        it.id,
        it.state,
        it.expires
    )
}

async fn watch(client: &Client, run: Option<String>, out: Printer) -> Result<()> {
    let (mut request, mut is_away) =
        (ListApprovalsRequest { run, pending: true, ..Default::default() }, false);
    print::note("watching for calls that wait for approval; Ctrl-C ends this");
    loop {
        let pending = match list(client, request.clone()).await {
            Err(error) if error.downcast_ref().is_none_or(is_silence) => {
                if !std::mem::replace(&mut is_away, true) {
                    print::note(&format!("{}; still trying", print::explain(&error)));
                }
                Vec::new()
            }
            listed => listed.inspect(|_| is_away = false)?,
        };
        for it in pending {
            request.known.truncate(MAX_REMEMBERED);
            request.known.insert(0, it.id.clone());
            out.result(row(&it), || in_full(&it))?;
            if out.json {
                continue;
            }
            let Some(answer) =
                print::ask(format!("Approve {}? y, n [why], or Enter to leave it:", it.id)).await?
            else {
                return Ok(());
            };
            let (word, note) = answer.split_once(' ').unwrap_or((&answer, ""));
            let decided = match &*word.to_lowercase() {
                "y" | "yes" => decide(client, &it.id, true, note).await,
                "n" | "no" => decide(client, &it.id, false, note).await,
                _ => Ok(it),
            };
            print::note(&decided.map_or_else(
                |error| print::explain(&error),
                |it| format!("{} is {}", it.id, it.state),
            ));
        }
        sleep(LOOK_INTERVAL).await;
    }
}

pub async fn dispatch(client: &Client, command: ApprovalsCommand, out: Printer) -> Result<()> {
    let (Decision { id, note }, approve) = match command {
        ApprovalsCommand::Approve(decision) => (decision, true),
        ApprovalsCommand::Deny(decision) => (decision, false),
        ApprovalsCommand::Watch { run } => return watch(client, run, out).await,
        ApprovalsCommand::Show { id } => {
            let it = one(client, &id).await?;
            return Ok(out.result(row(&it), || in_full(&it))?);
        }
        ApprovalsCommand::List { run, pending } => {
            let all =
                list(client, ListApprovalsRequest { run, pending, ..Default::default() }).await?;
            let brief = |it: &Approval| {
                if out.json {
                    row(it)
                } else {
                    row(&Approval { target: clip(&it.target, 64).into(), ..it.clone() })
                }
            };
            out.list(
                &["id", "state", "run", "target", "decided_by"],
                &Vec::from_iter(all.iter().map(brief)),
            )?;
            let mut pending = all.iter().filter(|it| it.state == "pending" && !out.json);
            return Ok(pending
                .try_for_each(|it| out.result(Value::Null, || format!("\n{}", in_full(it))))?);
        }
    };
    let decided = decide(client, &id, approve, &note).await?;
    let it =
        Approval { args: one(client, &id).await.map(|it| it.args).unwrap_or_default(), ..decided };
    Ok(out.result(row(&it), || in_full(&it))?)
}
