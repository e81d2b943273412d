//! `redoubt diff`: what a run changed in its reviewed workspace.

use std::{
    io::{IsTerminal, stdin},
    time::Duration,
};

use anyhow::{Result, bail};
use redoubt_chassis::within;
use redoubt_model::text::inert;
use redoubt_proto::{ApplyRequest, Change, RunRequest, runner_client::RunnerClient};
use serde_json::json;
use tonic::{Code, transport::Channel};

use crate::{
    approvals,
    args::DiffArgs,
    client::Client,
    print::{self, Printer, count},
};

const AWAITS_APPROVAL: u8 = 3;
/// Every file is read.
const CALL_LIMIT: Duration = Duration::from_secs(600);

/// Asks each runner in turn, since a workspace outlasts its runner's memory of the run.
async fn at_its_runner<T, F>(
    client: &Client,
    call: impl Fn(RunnerClient<Channel>) -> Result<F>,
) -> Result<(RunnerClient<Channel>, T)>
where
    F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
{
    let mut failure: Option<tonic::Status> = None;
    for runner in client.runners().await.iter().map(|it| client.runner(it)) {
        match within(CALL_LIMIT, call(runner.clone())?).await {
            Ok(answer) => return Ok((runner, answer)),
            Err(status) => {
                failure = failure.filter(|it| it.code() != Code::NotFound).or(Some(status))
            }
        }
    }
    match failure {
        Some(status) => Err(status.into()),
        None => bail!("no runner is known; see `redoubt status`"),
    }
}

fn in_full(it: &Change) -> String {
    let entry =
        if it.entry.is_empty() { String::new() } else { format!(" ({})", inert(&it.entry)) };
    let conflict =
        if it.conflict { "\n! CONFLICT: the workspace has changed here too" } else { "" };

    let patch = it
        .patch
        .as_deref()
        .unwrap_or("! Its content is not shown: it is not text, or is too large.")
        .trim_end_matches('\n');
    format!(
        "=== {} {}{entry}{conflict}{}{}",
        it.change,
        inert(&it.path),
        if patch.is_empty() { "" } else { "\n" },
        patch.replace('\t', "    ")
    )
}

pub async fn diff(
    client: &Client,
    DiffArgs { run, apply, discard }: DiffArgs,
    out: Printer,
) -> Result<u8> {
    let request = |rpc| client.sign(rpc, RunRequest { run: run.clone() });
    if discard {
        at_its_runner(client, |mut it| {
            request("Runner/Discard").map(|request| async move { it.discard(request).await })
        })
        .await?;
        out.result(json!({ "run": run, "discarded": true }), || {
            "Its changes are discarded.".into()
        })?;
        return Ok(0);
    }
    let (mut runner, held) = at_its_runner(client, |mut it| {
        request("Runner/Diff").map(|request| async move { it.diff(request).await })
    })
    .await?;
    for it in held.changes.iter().filter(|_| !(apply && out.json)) {
        let json = json!({ "path": it.path, "change": it.change, "entry": it.entry, "patch": it.patch, "conflict": it.conflict });
        out.result(json, || in_full(it))?;
    }
    let summary = format!("{} to {}", count(held.changes.len(), "change"), inert(&held.workspace));
    if !apply {
        print::note(&format!("{summary}. Next, --apply or --discard"));
        return Ok(0);
    }
    loop {
        let request = client
            .sign("Runner/Apply", ApplyRequest { run: run.clone(), digest: held.digest.clone() })?;
        let answer = within(CALL_LIMIT, runner.apply(request)).await?;
        let json = json!({ "run": run, "applied": answer.applied, "pending": answer.pending });
        let Some(id) = answer.pending else {
            out.result(json, || format!("Applied {summary}."))?;
            return Ok(0);
        };
        if !out.json
            && stdin().is_terminal()
            && print::ask(format!("Approve {summary}? y or n:")).await?.is_some_and(|it| it == "y")
        {
            match approvals::decide(client, &id, true, "").await {
                Ok(_) => continue,
                Err(error) => print::note(&print::explain(&error)),
            }
        }
        out.result(json, || format!("Nothing is applied yet. After `redoubt approvals approve {id}`, give this command again."))?;
        return Ok(AWAITS_APPROVAL);
    }
}
