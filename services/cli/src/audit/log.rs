//! `audit log`. Each row is shown from its hashed bytes, never from the columns beside them.

use anyhow::{Context, Result};
use jiff::{Timestamp, civil, tz::TimeZone};
use redoubt_audit::{Entry, files};
use redoubt_chassis::within;
use redoubt_ledger::leaf::Leaf;
use redoubt_model::text::clip;
use redoubt_proto::{QueryRequest, Row};
use serde_json::Value;

use crate::{
    args::Filters,
    client::{Client, PATIENT},
    print::{self, Printer, cell},
};

/// Microseconds since 1970. A time with no offset is in this machine's zone.
pub fn moment(text: &str, end_of_day: bool) -> Result<i64> {
    moment_in(&TimeZone::system(), text, end_of_day)
}

pub fn moment_in(zone: &TimeZone, text: &str, end_of_day: bool) -> Result<i64> {
    let text = text.trim();
    let local = || {
        let time = match text.parse::<civil::Date>() {
            Ok(date) if !text.contains(':') => {
                if end_of_day { date.tomorrow().ok()? } else { date }.into()
            }
            _ => text.parse::<civil::DateTime>().ok()?,
        };
        zone.to_timestamp(time).ok()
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

/// Fixed widths, since rows are printed as they come.
fn line([index, time, kind, run, actor, decision, target, rule]: [&str; 8]) -> String {
    format!(
        "{index:>6}  {time:19}  {kind:16}  {run:16}  {actor:8}  {decision:10}  {:32}  {rule}",
        clip(target, 120)
    )
    .trim_end()
    .to_owned()
}

pub fn query(filters: Filters) -> Result<QueryRequest> {
    let Filters { run, scope, kind, decision, target, actor, since, until } = filters;
    Ok(QueryRequest {
        since_micros: since.map(|text| moment(&text, false)).transpose().context("--since")?,
        until_micros: until.map(|text| moment(&text, true)).transpose().context("--until")?,
        scope: scope.map(|scope| scope.to_string()),
        run,
        kind,
        decision,
        target,
        actor,
        ..QueryRequest::default()
    })
}

/// The records that match a query, within the caller's scopes.
pub struct Entries(tonic::Streaming<Row>);

impl Entries {
    pub async fn open(client: &Client, query: QueryRequest) -> Result<Self> {
        Ok(Self(
            within(PATIENT, client.ledger().await.query(client.sign("Ledger/Query", query)?))
                .await?,
        ))
    }

    pub async fn next(&mut self) -> Result<Option<Entry>> {
        while let Some(row) = self.0.message().await? {
            let read = |it: redoubt_proto::Content| {
                serde_json::from_slice(&it.body)
                    .unwrap_or_else(|_| Value::from(String::from_utf8_lossy(&it.body)))
            };
            match Leaf::parse(&row.leaf) {
                Ok(Leaf { index, sender, recorded, record, .. }) => {
                    return Ok(Some(Entry {
                        index,
                        sender,
                        recorded,
                        record,
                        content: row.content.map(read).unwrap_or_default(),
                        erased_by: row.erased_by,
                    }));
                }
                Err(error) => print::note(&format!("record {} is left out: {error}", row.index)),
            }
        }
        Ok(None)
    }
}

pub async fn log(client: &Client, query: QueryRequest, out: Printer) -> Result<()> {
    let mut entries = Entries::open(client, query).await?;
    if !out.json {
        out.result(Value::Null, || {
            line(["INDEX", "TIME (UTC)", "KIND", "RUN", "ACTOR", "RESULT", "TARGET", "RULE"])
        })?;
    }
    while let Some(entry) = entries.next().await? {
        let json = entry.to_json();
        let decision =
            if json["decision"].is_null() { &json["detail"]["result"] } else { &json["decision"] };
        let [index, time, kind, run, actor, target, rule] =
            ["index", "time", "kind", "run", "actor", "target", "rule"].map(|key| cell(&json[key]));
        let rule = match files::in_brief(&entry) {
            Some(brief) if entry.record.rule.is_some() => format!("{rule} ({brief})"),
            brief => brief.unwrap_or(rule),
        };
        let rule = match entry.record.times() {
            1 => rule,
            times => format!("{rule} ({times} times)"),
        };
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
