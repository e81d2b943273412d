//! `policy learn` and `policy replay`, which read the ledger and change nothing.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use redoubt_chassis::{home::Home, within};
use redoubt_ledger::leaf::Leaf;
use redoubt_model::{
    policy::{Denial, Ruling, attempt::Attempt, learn::Draft},
    profile::Profile,
    record::{Decision, Record, kind},
    scope::Scope,
    text::{clip, inert},
};
use redoubt_proto::{QueryRequest, Row};
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::Streaming;

use crate::{
    audit::moment,
    client::{Client, PATIENT},
    print::{self, Printer, count},
};

/// How many runs' profiles are kept at once.
const MAX_REMEMBERED: usize = 256;

struct Records(Streaming<Row>);

impl Records {
    async fn query(client: &Client, query: QueryRequest) -> Result<Self> {
        Ok(Self(
            within(PATIENT, client.ledger().await.query(client.sign("Ledger/Query", query)?))
                .await?,
        ))
    }

    /// Its index, and the record with its content.
    async fn next(&mut self) -> Result<Option<(i64, Record)>> {
        let row = timeout(PATIENT * 6, self.0.message())
            .await
            .context("the ledger stopped answering")??;
        let Some(row) = row else { return Ok(None) };
        let leaf =
            Leaf::parse(&row.leaf).map_err(|error| anyhow!("record {}: {error}", row.index))?;
        let content =
            row.content.map(|content| String::from_utf8_lossy(&content.body).into_owned());
        Ok(Some((row.index, Record { content, ..leaf.record })))
    }
}

/// From the record of its admission.
async fn profile_of(client: &Client, run: &str) -> Result<Option<Profile>> {
    for kind in [kind::RUN, kind::TOKEN] {
        let query =
            QueryRequest { run: Some(run.into()), kind: Some(kind.into()), ..Default::default() };
        if let Some((_, record)) = Records::query(client, query).await?.next().await? {
            let content: Value =
                serde_json::from_str(&record.content.unwrap_or_default()).unwrap_or_default();
            return content["profile"]
                .as_str()
                .map(Profile::from_json)
                .transpose()
                .map_err(anyhow::Error::msg);
        }
    }
    Ok(None)
}

fn unknown_run(run: &str) -> String {
    format!(
        "the records that you may read have no run {run:?}; `redoubt audit log --kind run` lists them"
    )
}

pub async fn learn(run: String, out: Printer) -> Result<()> {
    let client = Client::open(Home::from_env()?)?;
    let mut draft =
        Draft::new(profile_of(&client, &run).await?.with_context(|| unknown_run(&run))?);
    let mut records =
        Records::query(&client, QueryRequest { run: Some(run.clone()), ..Default::default() })
            .await?;
    while let Some((_, record)) = records.next().await? {
        Attempt::of(&record).inspect(|attempt| draft.add(attempt));
    }
    if draft.widens() {
        print::note(
            "this grants things that the run was refused. Each is marked: read them before you use it",
        );
    }
    if draft.left_out > 0 {
        print::note(&format!("{} could not become a grant", count(draft.left_out, "attempt")));
    }
    let text = format!(
        "# The hosts and tools that {run} tried. Files and limits are as it had them.\n{}",
        draft.to_toml()?
    );
    let json = json!({ "run": run, "profile": text, "widens": draft.widens(), "left_out": draft.left_out });
    Ok(out.result(json, || text.trim_end().to_owned())?)
}

/// The decision, and its rule.
fn verdict(judged: Option<Result<Ruling, Denial>>) -> (&'static str, Option<String>) {
    match judged {
        Some(Ok(it)) if it.holds.is_empty() => (Decision::Allow.name(), Some(it.rule)),
        Some(Ok(it)) => (Decision::Pending.name(), Some(it.rule)),
        Some(Err(denial)) => (Decision::Deny.name(), Some(denial.rule.to_owned())),
        None => ("unknown", None),
    }
}

/// Compares profile with profile, so that what a freeze or an outage refused is no difference. Says
/// whether there was any.
pub async fn replay(
    new: &Profile,
    run: Option<String>,
    scope: Option<Scope>,
    since: Option<String>,
    out: Printer,
) -> Result<bool> {
    let new = &new.spelt_out();
    let (client, mut profiles) = (Client::open(Home::from_env()?)?, HashMap::new());
    if let Some(run) = &run {
        profiles.insert(
            run.clone(),
            Some(profile_of(&client, run).await?.with_context(|| unknown_run(run))?),
        );
    }
    let query = QueryRequest {
        scope: run.is_none().then(|| scope.as_ref().unwrap_or(&new.scope).to_string()),
        since_micros: since.map(|text| moment(&text, false)).transpose().context("--since")?,
        run,
        ..QueryRequest::default()
    };
    let (mut records, mut read, mut changed) = (Records::query(&client, query).await?, 0, 0);
    while let Some((index, record)) = records.next().await? {
        let Some((attempt, run)) = Attempt::of(&record).zip(record.run) else { continue };
        if !profiles.contains_key(&run) {
            if profiles.len() == MAX_REMEMBERED {
                profiles.clear();
            }
            profiles.insert(run.clone(), profile_of(&client, &run).await?);
        }
        let old = profiles.get(&run).and_then(Option::as_ref);
        read += 1;
        if old.is_some_and(|old| attempt.is_granted_alike([old, new])) {
            continue;
        }
        let old = old.and_then(|old| attempt.judged_by(old));
        let was =
            old.map_or(record.decision.map_or("unknown", Decision::name), |it| verdict(Some(it)).0);
        let (now, rule) = verdict(attempt.judged_by(new));
        if was != now {
            changed += 1;
            let (target, by) = (
                inert(&clip(&record.target, 120)),
                inert(rule.as_deref().unwrap_or("the record does not hold enough")),
            );
            let json = json!({ "index": index, "run": run, "kind": record.kind, "target": record.target, "was": was, "now": now, "rule": rule });
            out.result(json, || format!("{index:>6}  {run}  {was} -> {now:7}  {target}  ({by})"))?;
        }
    }
    print::note(&format!(
        "{changed} of {} would be decided otherwise",
        count(read, "recorded crossing")
    ));
    Ok(changed > 0)
}
