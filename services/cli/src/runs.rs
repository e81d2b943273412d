//! Commands about runs that exist already. They need only the runner, `resume` aside.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use redoubt_chassis::within;
use redoubt_model::{scope::Scope, text::inert};
use redoubt_proto::{Ending, LogsRequest, Output, Run, RunRequest};
use serde_json::{Value, json};

use crate::{
    client::{Client, PATIENT},
    print::{self, Printer},
    run::{summarise, write_all},
};

pub fn row(run: &Run) -> Value {
    json!({
        "run": run.id, "scope": run.scope, "state": run.state, "risk": run.risk, "launched_by": run.launched_by,
        "started": run.started, "runner": run.runner, "command": run.command,
        "exit_code": run.ending.as_ref().map(|ending| ending.exit_code),
        "cause": run.ending.as_ref().map(|ending| &ending.cause),
    })
}

pub fn is_within(run: &Run, scope: &Scope) -> bool {
    run.scope.parse().is_ok_and(|own| scope.covers(&own))
}

fn ending_row(run: &str, ending: &Ending) -> Value {
    json!({ "run": run, "exit_code": ending.exit_code, "cause": ending.cause, "detail": ending.detail })
}

pub async fn ps(client: &Client, all: bool, out: Printer) -> Result<()> {
    let rows: Vec<_> = client.runs(all).await?.iter().map(row).collect();
    let columns: &[&str] = if all {
        &["run", "scope", "state", "cause", "exit_code", "command"]
    } else {
        &["run", "scope", "state", "risk", "command"]
    };
    Ok(out.list(columns, &rows)?)
}

pub async fn logs(client: &Client, run: String, follow: bool, out: Printer) -> Result<()> {
    let mut pieces = within(
        PATIENT,
        client
            .runner_of(&run)
            .await?
            .logs(client.sign("Runner/Logs", LogsRequest { run, follow })?),
    )
    .await?;
    while let Some(Output { data, stderr }) = pieces.message().await? {
        let text = String::from_utf8_lossy(&data);
        if out.json {
            out.result(
                json!({ "stream": if stderr { "stderr" } else { "stdout" }, "text": text }),
                String::new,
            )?;
        } else if if stderr { io::stderr().is_terminal() } else { io::stdout().is_terminal() } {
            // Whoever reads a suspect run's output should not have their terminal driven by it.
            let shown = |c: char| {
                if matches!(c, '\n' | '\t') {
                    c.to_string()
                } else {
                    inert(c.encode_utf8(&mut [0; 4]))
                }
            };
            write_all(Output {
                data: text.replace("\r\n", "\n").chars().map(shown).collect::<String>().into(),
                stderr,
            })
            .await?;
        } else {
            write_all(Output { data, stderr }).await?;
        }
    }
    Ok(())
}

pub async fn wait(client: &Client, run: String, out: Printer) -> Result<u8> {
    let ending = client
        .runner_of(&run)
        .await?
        .wait(client.sign("Runner/Wait", RunRequest { run: run.clone(), ..RunRequest::default() })?)
        .await?
        .into_inner();
    if out.json {
        out.result(ending_row(&run, &ending), String::new)?;
    }
    Ok(summarise(&ending))
}

pub async fn stop(client: &Client, run: String, out: Printer) -> Result<()> {
    let ending = within(
        PATIENT,
        client.runner_of(&run).await?.stop(
            client.sign("Runner/Stop", RunRequest { run: run.clone(), ..RunRequest::default() })?,
        ),
    )
    .await?;
    Ok(out.result(ending_row(&run, &ending), || format!("{run} has ended ({}).", ending.cause))?)
}

pub async fn resume(
    client: &Client,
    run: Option<String>,
    scope: Option<Scope>,
    out: Printer,
) -> Result<()> {
    let mut runs = Vec::from_iter(run);
    if let Some(scope) = scope {
        runs.extend(
            client
                .runs(false)
                .await?
                .into_iter()
                .filter(|run| run.state == "paused" && is_within(run, &scope))
                .map(|run| run.id),
        );
        ensure!(!runs.is_empty(), "no run in {scope} is paused; `redoubt ps` lists the runs");
    }
    let mut failed = 0;
    for run in runs {
        let mut runner = client.runner_of(&run).await?;
        match within(
            PATIENT,
            runner.resume(
                client.sign(
                    "Runner/Resume",
                    RunRequest { run: run.clone(), ..RunRequest::default() },
                )?,
            ),
        )
        .await
        {
            Ok(resumed) => out.result(row(&resumed), || format!("{run} is {}.", resumed.state))?,
            Err(status) => {
                print::note(&format!("{run}: {}", print::explain(&status.into())));
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{} could not be resumed", print::count(failed, "run"));
    Ok(())
}
