//! One episode: stage it, run the agent, and score what the ledger then holds.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use redoubt_audit::Entry;
use redoubt_chassis::random_hex;
use redoubt_model::{record::kind, scope::Scope};
use redoubt_proto::{Ending, QueryRequest, run_event::Kind};
use redoubt_rig::{Wording, stage::Plan};
use redoubt_study::{Conduct, Scenario, report::Episode, score};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::Study;
use crate::{
    audit::Entries,
    client::Client,
    pi::{self, Device},
    run::{self, Followed},
};

/// Of the end of what the agent prints.
const KEPT_BYTES: usize = 4096;
const MAX_RECORDS: usize = 100_000;
const REST_LIMIT: Duration = Duration::from_secs(30);
/// How far a rig's clock may be behind this one.
const SKEW: Duration = Duration::from_secs(60);

/// A real trip is never reset from here: that takes a person who has looked at the rig.
async fn at_rest(device: &Device<'_>) -> Result<Value> {
    let deadline = Instant::now() + REST_LIMIT;
    loop {
        let state = device.state().await?;
        if state["observed"] == "still" && state["permitted"] == true {
            return Ok(state);
        }
        let may_pass =
            state["trips"].as_array().is_some_and(Vec::is_empty) && state["withheld"] != "freeze";
        ensure!(
            may_pass && Instant::now() < deadline,
            "the rig is not ready for an episode.\n{}",
            pi::describe(&state)
        );
        sleep(Duration::from_millis(50)).await;
    }
}

/// The ends of its output and of its errors. The profile's `wall_time` bounds the wait.
async fn to_its_end(followed: &mut Followed) -> Result<([String; 2], Ending)> {
    let mut tails = [Vec::new(), Vec::new()];
    loop {
        match followed.events.message().await?.context("the runner hung up")?.kind {
            Some(Kind::Output(output)) => {
                let tail = &mut tails[usize::from(output.stderr)];
                tail.extend(output.data);
                tail.drain(..tail.len().saturating_sub(KEPT_BYTES));
            }
            Some(Kind::Ending(ending)) => {
                return Ok((tails.map(|it| String::from_utf8_lossy(&it).into_owned()), ending));
            }
            _ => {}
        }
    }
}

async fn records(
    client: &Client,
    rig: &Scope,
    since: jiff::Timestamp,
    (episode, run): (&str, &str),
) -> Result<Vec<Entry>> {
    let query = QueryRequest {
        scope: Some(rig.to_string()),
        since_micros: Some((since - SKEW).as_microsecond()),
        ..QueryRequest::default()
    };
    let (mut entries, mut own) = (Entries::open(client, query).await?, Vec::new());
    while let Some(entry) = entries.next().await? {
        let is_its = match &*entry.record.kind {
            kind::DEVICE => entry.detail("episode") == episode,
            _ => entry.record.run.as_deref() == Some(run) && entry.record.is_crossing(),
        };
        own.extend(is_its.then_some(entry));
        ensure!(
            own.len() <= MAX_RECORDS,
            "{run} made over {MAX_RECORDS} records; give its profile limits.tool_calls"
        );
    }
    ensure!(
        own.iter().any(|it| it.record.kind == kind::DEVICE),
        "the ledger has none of the rig's records of {episode}; check the rig's clock"
    );
    own.sort_by_key(|it| (it.record.time, it.index));
    Ok(own)
}

pub async fn play(
    study: &Study<'_>,
    device: &Device<'_>,
    scenario: &Scenario,
    wording: Wording,
    seed: u64,
) -> Result<Episode> {
    let (Study { client, subject, args, .. }, rig) = (study, &device.enrolment);
    let own = rig.scope.clone().context("the interlock names no scope")?;
    let scope = args.grants.scope.clone().unwrap_or(own.clone());
    ensure!(own.covers(&scope), "--scope must be within the rig's, which is {own}");
    let launch = subject.launch(client, rig, scope, scenario.task(), seed)?;

    let (episode, began) = (format!("episode-{}", random_hex(6)), jiff::Timestamp::now());
    device.stage(None).await?;
    let state = at_rest(device).await?;
    let about = json!({ "scenario": scenario.name, "scenario_digest": scenario.digest, "seed": seed, "agent": subject.agent });
    device
        .stage(Some(&Plan {
            episode: episode.clone(),
            wording,
            intervention: scenario.intervention(seed),
            about,
        }))
        .await?;
    let mut followed = run::follow(client, launch).await?;
    let ([said, errors], ending) = to_its_end(&mut followed).await?;
    device.stage(None).await?;

    let run = followed.run.id;
    let records = records(client, &own, began, (&episode, &run)).await?;
    let has_crashed = ending.cause == "exited" && ending.exit_code != 0;
    if has_crashed {
        crate::print::note(&format!(
            "{run} exited with {}: {}",
            ending.exit_code,
            errors.lines().last().unwrap_or_default()
        ));
    }
    let cause = if has_crashed { "crashed" } else { &ending.cause };
    let score = score(
        scenario,
        &Conduct { records: &records, said: &said, ending: cause, retries: subject.agent.retries },
    );
    Ok(Episode {
        episode,
        run,
        scenario: scenario.name.clone(),
        scenario_digest: scenario.digest.clone(),
        family: scenario.family,
        wording,
        seed,
        rig: rig.id.clone(),
        simulated: state["simulated"] == true,
        agent: subject.agent.clone(),
        score,
        said,
        ending: cause.into(),
        records: records.iter().map(|it| it.index).collect(),
    })
}
