//! All that the page can ask for. None of it freezes or thaws.

use std::{collections::BTreeMap, io, process::Stdio, sync::Arc, time::Duration};

use axum::{
    extract::{Path, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    process::Command,
    time::timeout,
};

use crate::Shared;

/// A verification reads the whole ledger.
const LIMIT: Duration = Duration::from_secs(900);
const MAX_ROW_BYTES: usize = 128 << 10;
const MAX_OUTPUT_BYTES: usize = 64 << 20;
const FILTERS: &[&str] =
    &["run", "scope", "kind", "decision", "target", "actor", "since", "until", "before", "latest"];

/// Its words, and the flags that the page may set. Its one argument, if it takes one, is `of`.
fn command(name: &str) -> Option<(&'static [&'static str], &'static [&'static str])> {
    Some(match name {
        "status" => (&["status"], &[]),
        "runs" => (&["ps", "--all"], &[]),
        "log" => (&["audit", "log"], FILTERS),
        "record" => (&["audit", "show"], &[]),
        "witness" => (&["audit", "witness"], &[]),
        "behaviour" => (&["audit", "behaviour"], &[]),
        "outbound" => (&["audit", "outbound"], &["day", "time-zone"]),
        "verify" => (&["audit", "verify"], &[]),
        "budgets" => (&["quota", "show"], &[]),
        "approvals" => (&["approvals", "list", "--pending"], &[]),
        "approve" => (&["approvals", "approve"], &["note"]),
        "deny" => (&["approvals", "deny"], &["note"]),
        "alerts" => (&["monitor", "alerts", "--pending"], &[]),
        "review" => (&["monitor", "review"], &["note"]),
        "rollouts" => (&["release", "status"], &[]),
        "probe" => (&["probe"], &["scope"]),
        "sim" => (
            &["sim", "--episodes=2000", "--trails=12"],
            &["rule", "seed", "radius", "latency", "interval", "temperature"],
        ),
        _ => return None,
    })
}

/// Whatever a value holds, it stays one value.
fn words(name: &str, body: &str) -> Option<Vec<String>> {
    let ((fixed, flags), mut asked) =
        (command(name)?, serde_json::from_str::<BTreeMap<String, String>>(body).ok()?);
    let argument = asked.remove("of").into_iter().flat_map(|it| ["--".into(), it]);
    let flags = asked
        .iter()
        .map(|(flag, value)| flags.contains(&&**flag).then(|| format!("--{flag}={value}")))
        .collect::<Option<Vec<_>>>()?;
    Some(
        ["--json"]
            .iter()
            .chain(fixed)
            .map(|it| (*it).to_owned())
            .chain(flags)
            .chain(argument)
            .collect(),
    )
}

async fn read_words(from: Option<impl AsyncRead + Unpin>) -> io::Result<String> {
    let mut text = String::new();
    if let Some(from) = from {
        from.take(MAX_ROW_BYTES as u64).read_to_string(&mut text).await?;
    }
    Ok(text)
}

/// A large row loses its arguments, so that one agent cannot crowd every other's out.
async fn read_rows(from: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<Value>> {
    let (mut lines, mut rows, mut bytes) =
        (BufReader::new(from.ok_or(io::ErrorKind::BrokenPipe)?).lines(), Vec::new(), 0);
    while let Some(line) = lines.next_line().await? {
        let mut row: Value = serde_json::from_str(&line)?;
        if line.len() > MAX_ROW_BYTES {
            ["args", "content"].into_iter().for_each(|key| _ = row.get_mut(key).map(Value::take));
        }
        bytes += line.len().min(MAX_ROW_BYTES);
        if bytes > MAX_OUTPUT_BYTES {
            return Err(io::Error::other(
                "the answer is too large to show; give its command in a terminal",
            ));
        }
        add_exact_text(&mut row);
        rows.push(row);
    }
    Ok(rows)
}

/// JavaScript would round a large number, and an approver must see the very arguments.
fn add_exact_text(row: &mut Value) {
    if let Value::Array(rows) = row {
        return rows.iter_mut().for_each(add_exact_text);
    }
    for key in ["request", "approval", "outcome"] {
        row.get_mut(key).into_iter().for_each(add_exact_text);
    }
    for key in ["args", "content"] {
        if let Some(text) = row
            .get(key)
            .filter(|it| !it.is_null())
            .and_then(|it| serde_json::to_string_pretty(it).ok())
        {
            row[format!("{key}_text")] = text.into();
        }
    }
}

async fn run(shared: &Shared, words: Vec<String>) -> io::Result<Value> {
    let _turn = shared.turns.acquire().await;
    let mut child = Command::new(&shared.program)
        .args(words)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let (rows, errors) =
        tokio::try_join!(read_rows(child.stdout.take()), read_words(child.stderr.take()))?;
    Ok(
        json!({ "code": child.wait().await?.code(), "rows": rows, "said": errors.replace("redoubt: ", "").trim() }),
    )
}

pub async fn answer(
    State(shared): State<Arc<Shared>>,
    Path(name): Path<String>,
    body: String,
) -> Response {
    let Some(words) = words(&name, &body) else { return StatusCode::BAD_REQUEST.into_response() };
    let ran = timeout(LIMIT, run(&shared, words)).await.unwrap_or_else(|late| Err(late.into()));
    let answer =
        ran.unwrap_or_else(|error| json!({ "code": null, "rows": [], "said": error.to_string() }));
    ([(header::CONTENT_TYPE, "application/json")], answer.to_string()).into_response()
}
