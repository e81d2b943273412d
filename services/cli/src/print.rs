//! Results go to standard output and diagnostics to standard error. Whatever came from an agent or
//! another person is made inert on its way to either.

use std::io::{self, IsTerminal, Write};

use redoubt_model::text::inert;
use serde_json::Value;

#[derive(Clone, Copy)]
pub struct Printer {
    pub json: bool,
}

impl Printer {
    /// One result, in whichever form was asked for.
    pub fn result(self, json: Value, text: impl FnOnce() -> String) -> io::Result<()> {
        writeln!(
            io::stdout(),
            "{}",
            if self.json { inert_json(&json) } else { inert_lines(&text()) }
        )
    }

    /// JSON Lines, or the named `columns` of each row under a heading.
    pub fn list(self, columns: &[&str], rows: &[Value]) -> io::Result<()> {
        if self.json {
            return rows.iter().try_for_each(|row| writeln!(io::stdout(), "{}", inert_json(row)));
        }
        writeln!(io::stdout(), "{}", table(columns, rows))
    }
}

/// The same JSON, with an escape for each character that a terminal would act on or hide.
pub fn inert_json(json: &Value) -> String {
    let escape = |c: char| match c.is_ascii_graphic()
        || c == ' '
        || inert(c.encode_utf8(&mut [0; 4])).starts_with(c)
    {
        true => c.to_string(),
        false => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    let text = json.to_string();
    if text.bytes().all(|byte| byte < 0x7f) { text } else { text.chars().map(escape).collect() }
}

/// Asks, and gives the answer, or `None` at the end of input. What was typed before
/// the question was on the screen is no answer to it.
pub async fn ask(question: String) -> io::Result<Option<String>> {
    let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
    write!(io::stderr(), "{question} ")?;
    let read = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose());
    Ok(read.await??.map(|line| line.trim().to_owned()))
}

/// A value as one line of plain words.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => inert(text),
        Value::Array(words) => words.iter().map(cell).collect::<Vec<_>>().join(" "),
        other => inert(&other.to_string()),
    }
}

pub fn table(columns: &[&str], rows: &[Value]) -> String {
    let heading = columns.iter().map(|name| name.replace('_', " ").to_uppercase()).collect();
    let cells = |row: &Value| columns.iter().map(|name| cell(&row[*name])).collect();
    let lines: Vec<Vec<String>> = [heading].into_iter().chain(rows.iter().map(cells)).collect();
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns.len()).map(width).collect();
    let pad = |line: &Vec<String>| {
        line.iter().zip(&widths).map(|(text, width)| format!("{text:width$}  ")).collect::<String>()
    };
    lines.iter().map(|line| pad(line).trim_end().to_owned()).collect::<Vec<_>>().join("\n")
}

pub fn inert_lines(text: &str) -> String {
    text.split('\n').map(inert).collect::<Vec<_>>().join("\n")
}

/// A diagnostic that cannot be written is dropped: it must never keep a stop from being sent.
pub fn note(text: &str) {
    // A terminal may be raw, as it is while a run is attached.
    let newline = if io::stderr().is_terminal() { "\r\n" } else { "\n" };
    let _ = io::stderr()
        .write_all(format!("redoubt: {}\n", inert_lines(text)).replace('\n', newline).as_bytes());
}

/// The chain of causes, with a service's answer in its own words.
pub fn explain(error: &anyhow::Error) -> String {
    let mut causes = Vec::new();
    for cause in error.chain() {
        let Some(status) = cause.downcast_ref::<tonic::Status>() else {
            causes.push(cause.to_string());
            continue;
        };
        // Only an error made on this side, in connecting, has a source.
        let hint = if cause.source().is_some() {
            "; see `redoubt status`, and start what is down (`redoubt up`, or docker compose)"
        } else {
            ""
        };
        causes.push(format!("{}{hint}", status.message()));
        break;
    }
    causes.join(": ")
}

/// `1 run`, `2 runs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
