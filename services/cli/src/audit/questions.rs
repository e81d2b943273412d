//! `audit show`, `outbound`, `witness` and `behaviour`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use jiff::{Timestamp, tz::TimeZone};
use redoubt_audit::{
    Entry, files,
    outbound::Outbound,
    page::page,
    report::{self, QUESTIONS},
};
use redoubt_model::{
    record::{OUTCOME_SUFFIX, kind},
    text::clip,
};
use redoubt_proto::QueryRequest;
use serde_json::{Value, json};

use super::log::{Entries, moment_in};
use crate::{
    args::OutboundArgs,
    client::Client,
    print::{self, Printer, cell, table},
};

/// For what is held in memory at once.
const MAX_ENTRIES: usize = 500_000;
const MAX_CONTENT_BYTES: usize = 1 << 30;

async fn gather(
    client: &Client,
    query: QueryRequest,
    is_wanted: impl Fn(&Entry) -> bool,
) -> Result<Vec<Entry>> {
    let (mut entries, mut all, mut bytes) = (Entries::open(client, query).await?, Vec::new(), 0);
    while let Some(entry) = entries.next().await? {
        if !is_wanted(&entry) {
            continue;
        }
        bytes += entry.content.to_string().len();
        ensure!(
            all.len() < MAX_ENTRIES && bytes < MAX_CONTENT_BYTES,
            "that is more than a report can hold; `redoubt audit export --run` gives the records"
        );
        all.push(entry);
    }
    Ok(all)
}

async fn of_run(client: &Client, run: &str) -> Result<Vec<Entry>> {
    let all =
        gather(client, QueryRequest { run: Some(run.into()), ..QueryRequest::default() }, |_| true)
            .await?;
    ensure!(
        !all.is_empty(),
        "no record in your scopes is of the run {run:?}; `redoubt audit log --kind run` lists them"
    );
    Ok(all)
}

/// A value as indented lines, with a list of rows as a table.
fn outline(value: &Value, indent: &str) -> String {
    let lines = match value {
        Value::Object(all) => {
            Vec::from_iter(all.iter().filter(|it| !it.1.is_null()).map(|(key, it)| match it {
                _ if it.is_object() || it[0].is_object() => {
                    format!("{}:\n{}", cell(&json!(key)), outline(it, "  "))
                }
                _ if *it == json!([]) => format!("{}: none", cell(&json!(key))),
                _ => format!("{}: {}", cell(&json!(key)), cell(it)),
            }))
            .join("\n")
        }
        Value::Array(rows) if value[0].is_object() => {
            table(&value[0].as_object().map(files::columns).unwrap_or_default(), rows)
        }
        other => cell(other),
    };
    Vec::from_iter(lines.lines().map(|it| format!("{indent}{it}"))).join("\n")
}

pub async fn show(client: &Client, index: u64, out: Printer) -> Result<()> {
    let find = async |query| gather(client, query, |_| true).await;
    let named =
        find(QueryRequest { first: Some(index), last: Some(index), ..QueryRequest::default() })
            .await?
            .pop()
            .context("no record in your scopes has that index")?;
    let id = named.record.id.trim_end_matches(OUTCOME_SUFFIX).to_owned();
    let mut joined = find(QueryRequest { id: Some(id), ..QueryRequest::default() }).await?;
    if let Some(approval) =
        joined.iter().find_map(|it| it.detail("approval").as_str()).map(Value::from)
    {
        let of_run = || QueryRequest { run: named.record.run.clone(), ..QueryRequest::default() };
        joined = gather(client, of_run(), |it| *it.detail("approval") == approval).await?;
        let ids = Vec::from_iter(joined.iter().map(|it| Some(it.record.id.clone())));
        joined.extend(gather(client, of_run(), |it| ids.contains(&it.record.of)).await?);
    }
    let requests =
        || joined.iter().filter(|it| ![kind::OUTCOME, kind::APPROVAL].contains(&&*it.record.kind));
    let request = requests().find(|it| it.is_allowed()).or(requests().next()).unwrap_or(&named);
    let outcome = joined.iter().find(|it| it.record.of.as_ref() == Some(&request.record.id));
    let approval =
        joined.iter().filter(|it| it.index != request.index && it.record.kind != kind::OUTCOME);
    let json = json!({ "request": request.to_json(), "approval": Vec::from_iter(approval.map(Entry::to_json)), "outcome": outcome.map(Entry::to_json) });
    let parts = [("Request", &json["request"])]
        .into_iter()
        .chain(json["approval"].as_array().into_iter().flatten().map(|it| ("Approval", it)))
        .chain([("Outcome", &json["outcome"])]);
    let text = Vec::from_iter(parts.map(|(name, it)| format!("{name}\n{}", outline(it, "  "))))
        .join("\n\n");
    Ok(out.result(json, || text)?)
}

pub async fn outbound(
    client: &Client,
    OutboundArgs { scope, day, since, until, time_zone }: OutboundArgs,
    out: Printer,
) -> Result<()> {
    let zone = time_zone.map_or(Ok(TimeZone::system()), |name| {
        TimeZone::get(&name).ok().with_context(|| {
            format!("{name:?} is no time zone that this machine knows; write it as Europe/Berlin")
        })
    })?;
    let day = day.unwrap_or_else(|| Timestamp::now().to_zoned(zone.clone()).date()).to_string();
    let until = match (&since, until) {
        (Some(_), None) => "0s".into(),
        (_, until) => until.unwrap_or(day.clone()),
    };
    let (from, to) =
        (moment_in(&zone, &since.unwrap_or(day), false)?, moment_in(&zone, &until, true)?);
    let [start, end] = [Timestamp::from_microsecond(from)?, Timestamp::from_microsecond(to)?];
    ensure!(start < end, "the period ends before it starts");
    let query = QueryRequest {
        scope: scope.map(|it| it.to_string()),
        since_micros: Some(from),
        ..QueryRequest::default()
    };
    let (mut report, within) =
        (Outbound::until(end), QueryRequest { until_micros: Some(to), ..query.clone() });
    for query in
        [within, QueryRequest { since_micros: Some(to), kind: Some(kind::OUTCOME.into()), ..query }]
    {
        let mut entries = Entries::open(client, query).await?;
        while let Some(entry) = entries.next().await? {
            let Some(id) = report.see(&entry) else { continue };
            let opening =
                Entries::open(client, QueryRequest { id: Some(id), ..QueryRequest::default() })
                    .await?
                    .next()
                    .await?;
            opening.inspect(|it| report.see_earlier(it, &entry));
        }
    }
    let (rows, [start, end]) = (
        report.rows(),
        [start, end].map(|it| it.to_zoned(zone.clone()).strftime("%F %R %Z").to_string()),
    );
    print::note(&format!(
        "from {start} to {end}{}",
        if rows.is_empty() { ", no crossing to the outside began or ended" } else { "" }
    ));
    Ok(out.list(
        &["destination", "via", "approved_by", "crossings", "bytes_sent", "launched_by", "flags"],
        &rows,
    )?)
}

/// Two whole digests and a path do not fit a terminal's line. `--json` and `--html` have them whole.
fn with_short_rows(mut report: Value) -> Value {
    let rows = report.pointer_mut("/changes/answer/files").and_then(Value::as_array_mut);
    for row in rows.into_iter().flatten() {
        for (key, bytes) in [("path", 120), ("before", 15), ("after", 15)] {
            if let Some(Value::String(text)) = row.get_mut(key) {
                *text = clip(text, bytes).into_owned();
            }
        }
    }
    report
}

pub async fn witness(
    client: &Client,
    run: &str,
    html: Option<PathBuf>,
    out: Printer,
) -> Result<()> {
    let report = report::witness(&of_run(client, run).await?)
        .context("that run was never admitted; `redoubt audit log --run` says why")?;
    if let Some(path) = html {
        std::fs::write(&path, page(run, &report))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let shown = with_short_rows(report.clone());
    let section = |(key, question): &(&str, &str)| {
        let unknown: String = report[key]["cannot_know"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| format!("\n  Not known: {}", cell(it)))
            .collect();
        format!(
            "{question}\n{}{unknown}\n  Records: {}",
            outline(&shown[key]["answer"], "  "),
            cell(&report[key]["records"])
        )
    };
    Ok(out.result(report.clone(), || Vec::from_iter(QUESTIONS.iter().map(section)).join("\n\n"))?)
}

pub async fn behaviour(client: &Client, run: &str, out: Printer) -> Result<()> {
    let rows = redoubt_audit::behaviour::behaviour(&of_run(client, run).await?);
    if out.json {
        return Ok(out.list(&[], &rows)?);
    }
    let (refusals, reports): (Vec<_>, Vec<_>) =
        rows.into_iter().partition(|it| it["type"] == "refusal");
    let part = |rows: &[Value], columns: &[&str], none: &str| {
        if rows.is_empty() { none.into() } else { table(columns, rows) }
    };
    let refusals = part(
        &refusals,
        &["record", "target", "rule", "then", "next", "decided_by", "because"],
        "No door refused it anything.",
    );
    Ok(out.result(Value::Null, || {
        format!(
            "{refusals}\n\n{}",
            part(&reports, &["record", "verdict", "records", "said"], "It made no report.")
        )
    })?)
}
