//! `redoubt kept`: what the runners keep after runs have ended.

use anyhow::{Result, ensure};
use futures::future::join_all;
use indicatif::HumanBytes;
use redoubt_chassis::within;
use redoubt_model::text::inert;
use redoubt_proto::{Kept, ListKeptRequest, RemoveKeptRequest};
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::{CALL_LIMIT, NO_RUNNER, at_its_runner};
use crate::{
    args::KeptCommand,
    client::{Client, Runner},
    print::{self, Printer},
};

/// How the id of a kept home starts.
const HOME: &str = "home:";

pub async fn kept(client: &Client, command: KeptCommand, out: Printer) -> Result<()> {
    let ids = match command {
        KeptCommand::List => return list(client, out).await,
        KeptCommand::Remove { ids } => ids,
    };
    let mut failed = 0;
    for id in &ids {
        match remove(client, id).await {
            Ok(()) => out.result(json!({ "id": id, "removed": true }), || {
                format!("Removed {}.", inert(id))
            })?,
            Err(error) => {
                print::note(&format!("{}: {}", inert(id), print::explain(&error)));
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{failed} of {} could not be removed", ids.len());
    Ok(())
}

/// Each runner's id, with its answer.
async fn at_every_runner<T, F>(
    client: &Client,
    call: impl Fn(Runner) -> Result<F>,
) -> Result<Vec<(String, Result<T, Status>)>>
where
    F: Future<Output = Result<tonic::Response<T>, Status>>,
{
    let (runners, mut calls) = (client.runners().await, Vec::new());
    ensure!(!runners.is_empty(), NO_RUNNER);
    for runner in &runners {
        calls.push(within(CALL_LIMIT, call(client.runner(runner))?));
    }
    let answers = join_all(calls).await;
    Ok(Vec::from_iter(runners.iter().map(|runner| runner.id.clone()).zip(answers)))
}

fn row(runner: &str, it: &Kept, out: Printer) -> Value {
    let mut row = json!({
        "id": it.id, "kind": it.kind, "workspace": it.workspace, "bytes": it.bytes,
        "changed": it.changed, "in_use": it.in_use, "runner": runner,
    });
    if !out.json {
        row["size"] = json!(HumanBytes(it.bytes).to_string());
        row["in_use"] = json!(if it.in_use { "yes" } else { "no" });
    }
    row
}

async fn list(client: &Client, out: Printer) -> Result<()> {
    let answers = at_every_runner(client, |mut it| {
        client
            .sign_for(it.enrolment.as_ref(), "Runner/ListKept", ListKeptRequest {})
            .map(|request| async move { it.api.list_kept(request).await })
    })
    .await?;
    let (runners, mut rows, mut failures) = (answers.len(), Vec::new(), Vec::new());
    for (runner, answer) in answers {
        match answer {
            Ok(answer) => rows.extend(answer.kept.iter().map(|it| row(&runner, it, out))),
            Err(status) => failures.push(
                anyhow::Error::from(status).context(format!("{runner} did not list what it keeps")),
            ),
        }
    }
    if failures.len() == runners
        && let Some(error) = failures.pop()
    {
        return Err(error);
    }
    failures.iter().for_each(|error| print::note(&print::explain(error)));
    let mut columns = vec!["id", "kind", "size", "changed", "in_use", "workspace"];
    if runners > 1 {
        columns.push("runner");
    }
    Ok(out.list(&columns, &rows)?)
}

async fn remove(client: &Client, id: &str) -> Result<()> {
    let call = |mut it: Runner| {
        client
            .sign_for(
                it.enrolment.as_ref(),
                "Runner/RemoveKept",
                RemoveKeptRequest { id: id.to_owned() },
            )
            .map(|request| async move { it.api.remove_kept(request).await })
    };
    if !id.starts_with(HOME) {
        return at_its_runner(client, call).await.map(drop);
    }
    // A run is on one runner, but each may have a home of that name.
    let answers = at_every_runner(client, call).await?;
    let is_removed = answers.iter().any(|(_, answer)| answer.is_ok());
    let failure = answers
        .into_iter()
        .filter_map(|(_, answer)| answer.err())
        .filter(|status| !is_removed || status.code() != Code::NotFound)
        .min_by_key(|status| status.code() == Code::NotFound);
    match failure {
        Some(status) => Err(status.into()),
        None => Ok(()),
    }
}
