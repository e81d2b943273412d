//! `redoubt candidate`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use redoubt_chassis::home::Home;
use redoubt_proto::{ChangeRequest, Route, change_request::Kind, route::Purpose};
use serde_json::Value;

use super::{aliases, change, package, request, status};
use crate::{
    args::{CandidateCommand, JobArgs, Named, RunArgs, Versioned},
    client::Client,
    print::{self, Printer, cell},
    run,
};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

async fn alias(client: &Client, name: &str) -> Result<Value> {
    Ok(aliases(client, Some(name.into())).await?.pop().unwrap_or_default())
}

async fn launch(
    client: &Client,
    JobArgs { candidate: Versioned(Named { name, version }), mut grants, detach, runner, command }: JobArgs,
    purpose: Purpose,
    out: Printer,
) -> Result<u8> {
    if !(grants.write.is_empty()
        && grants.allow.is_empty()
        && grants.secret.is_empty()
        && grants.env.is_empty()
        && grants.home.is_none()
        && grants.mcp_config.is_none()
        && grants.agent.is_none()
        && !grants.review)
    {
        bail!(
            "a job runs in research, with no hosts, secrets or variables of yours, and writes only to $REDOUBT_CANDIDATE; --read gives it files"
        );
    }
    let scope = cell(&alias(client, &name).await?["scope"])
        .parse()
        .map_err(|fault: String| anyhow!(fault))?;
    grants.scope.get_or_insert(scope);
    let route = Route { alias: name, version, purpose: purpose.into(), ..Route::default() };
    run::launch(
        RunArgs {
            grants,
            detach,
            runner,
            command,
            alias: None,
            routing_key: None,
            release: None,
            holdout: Vec::new(),
        },
        Some(route),
        out,
    )
    .await
}

async fn await_parts(client: &Client, Named { name, version }: &Named) -> Result<()> {
    let mut told = Value::Null;
    loop {
        let alias = alias(client, name).await?;
        let round = alias["rounds"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|it| it["version"].as_str() == version.as_deref())
            .context("the round is over")?;
        if let Some(why) = round["halted"].as_str() {
            bail!("{why}. The parts that are in are kept");
        }
        let missing = Vec::from_iter(round["waits_for"].as_array().into_iter().flatten().map(cell));
        if missing.is_empty() {
            return Ok(());
        }
        if std::mem::replace(&mut told, round["waits_for"].clone()) != told {
            print::note(&format!(
                "waiting for {} to give: redoubt candidate join {name}@{} -- COMMAND",
                missing.join(", "),
                cell(&round["version"])
            ));
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}

pub async fn dispatch(command: CandidateCommand, out: Printer) -> Result<u8> {
    let client = Client::open(Home::from_env()?)?;
    let asked = match command {
        CandidateCommand::Make(job) => return launch(&client, job, Purpose::Candidate, out).await,
        CandidateCommand::Join(job) => {
            return launch(&client, job, Purpose::Contribution, out).await;
        }
        CandidateCommand::Round { participant, deadline, job } => {
            let round = request(Kind::Convene, job.candidate.0.clone(), String::new());
            change(
                &client,
                ChangeRequest {
                    participants: participant,
                    deadline_seconds: deadline.0.as_secs(),
                    ..round
                },
            )
            .await?;
            await_parts(&client, &job.candidate.0).await?;
            return launch(&client, job, Purpose::Candidate, out).await;
        }
        CandidateCommand::Cancel { candidate, why } => {
            request(Kind::CancelRound, candidate.0, why.reason)
        }
        CandidateCommand::Sign { candidate, why } => {
            let envelope =
                package::inspect(&client, candidate.clone()).await?.0.signed(&client.key)?.text();
            let state = change(
                &client,
                ChangeRequest { envelope, ..request(Kind::Sign, candidate.0.clone(), why.reason) },
            )
            .await?;
            return super::show_submitted(&state, &candidate.0.version.unwrap_or_default(), out)
                .map(|()| 0);
        }
    };
    status::print(&change(&client, asked).await?, out).map(|()| 0)
}
