//! `audit log`. Each row is shown from its hashed bytes, never from the columns beside them.

use anyhow::{Context, Result};
use jiff::{Timestamp, civil, tz::TimeZone};
use redoubt_chassis::within;
use redoubt_ledger::leaf::Leaf;
use redoubt_model::text::clip;
use redoubt_proto::{QueryRequest, Row};
use serde_json::{Value, json};

use crate::{
    args::LogArgs,
    client::{Client, PATIENT},
    print::{self, Printer, cell},
};

/// Microseconds since 1970. A time with no offset is in this machine's zone.
pub fn moment(text: &str, end_of_day: bool) -> Result<i64> {
    let text = text.trim();
    let local = || {
        let time = match text.parse::<civil::Date>() {
            Ok(date) if !text.contains(':') => {
                if end_of_day { date.tomorrow().ok()? } else { date }.into()
            }
            _ => text.parse::<civil::DateTime>().ok()?,
        };
        TimeZone::system().to_timestamp(time).ok()
    };
    let ago = || {
        Timestamp::now()
            .checked_sub(
                humantime::parse_duration(&text.trim_end_matches("ago").to_lowercase()).ok()?,
            )
            .ok()
    };
    let moment = text.parse().ok().or_else(local).or_else(ago);
    moment.map(Timestamp::as_microsecond).with_context(|| {
        format!(
            "{text:?} is not a time: write 2026-03-01T14:00Z, 2026-03-01, or 2h for two hours ago"
        )
    })
}

fn to_json(row: &Row, leaf: Leaf) -> Value {
    let record = leaf.record;
    let content = row.content.as_ref().map(|content| {
        serde_json::from_slice(&content.body)
            .unwrap_or_else(|_| Value::from(String::from_utf8_lossy(&content.body)))
    });
    json!({
        "index": leaf.index, "time": record.time, "kind": record.kind, "scope": record.scope, "run": record.run,
        "actor": record.actor, "target": record.target, "decision": record.decision, "rule": record.rule,
        "approved_by": record.approved_by, "signed_by": record.signed_by, "sender": leaf.sender,
        "recorded": leaf.recorded, "id": record.id, "of": record.of, "detail": record.detail, "content": content,
    })
}

/// Fixed widths, since rows are printed as they come.
fn line([index, time, kind, run, actor, decision, target, rule]: [&str; 8]) -> String {
    format!(
        "{index:>6}  {time:19}  {kind:16}  {run:16}  {actor:8}  {decision:10}  {:32}  {rule}",
        clip(target, 120)
    )
    .trim_end()
    .to_owned()
}

pub async fn log(client: &Client, args: LogArgs, out: Printer) -> Result<()> {
    let query = QueryRequest {
        since_micros: args.since.map(|text| moment(&text, false)).transpose().context("--since")?,
        until_micros: args.until.map(|text| moment(&text, true)).transpose().context("--until")?,
        scope: args.scope.map(|scope| scope.to_string()),
        run: args.run,
        kind: args.kind,
        decision: args.decision,
        target: args.target,
        actor: args.actor,
        follow: args.follow,
    };
    let mut rows =
        within(PATIENT, client.ledger().await.query(client.sign("Ledger/Query", query)?)).await?;
    if !out.json {
        out.result(Value::Null, || {
            line(["INDEX", "TIME (UTC)", "KIND", "RUN", "ACTOR", "RESULT", "TARGET", "RULE"])
        })?;
    }
    while let Some(row) = rows.message().await? {
        let json = match Leaf::parse(&row.leaf) {
            Ok(leaf) => to_json(&row, leaf),
            Err(error) => {
                print::note(&format!("record {} is left out: {error}", row.index));
                continue;
            }
        };
        let decision =
            if json["decision"].is_null() { &json["detail"]["result"] } else { &json["decision"] };
        let [index, time, kind, run, actor, target, rule] =
            ["index", "time", "kind", "run", "actor", "target", "rule"].map(|key| cell(&json[key]));
        let text = line([
            &index,
            &time.replace('T', " ").chars().take(19).collect::<String>(),
            &kind,
            &run,
            &actor,
            &cell(decision),
            &target,
            &rule,
        ]);
        out.result(json, || text)?;
    }
    Ok(())
}
