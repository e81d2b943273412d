//! A report as one HTML file, with no script and nothing to fetch.

use redoubt_model::text::inert;
use serde_json::Value;

use crate::{files, report::QUESTIONS};

const HEAD: &str = include_str!("page.html");

fn text(text: &str) -> String {
    inert(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

fn label(key: &str) -> String {
    text(&key.replace('_', " "))
}

pub fn table(columns: &[&str], rows: &[Value]) -> String {
    let head: String =
        columns.iter().map(|it| format!("<th scope=col>{}</th>", label(it))).collect();
    let cells = |row: &Value| {
        columns.iter().map(|it| format!("<td>{}</td>", render(&row[it]))).collect::<String>()
    };
    let body: String = rows.iter().map(|row| format!("<tr>{}</tr>", cells(row))).collect();
    format!("<div class=wide tabindex=0><table><tr>{head}</tr>{body}</table></div>")
}

/// `body` is markup, and the rest is text.
pub fn document(title: &str, subject: &str, body: &str) -> String {
    format!(
        "{HEAD}<title>{0}: {1}</title>\n<h1>{0} <span>{1}</span></h1>\n{body}",
        text(title),
        text(subject)
    )
}

pub fn render(value: &Value) -> String {
    match value {
        Value::Null => "<i>none</i>".into(),
        Value::String(words) => text(words),
        Value::Array(all) => match all.first() {
            None => render(&Value::Null),
            Some(Value::Object(first)) => table(&files::columns(first), all),
            Some(_) => Vec::from_iter(all.iter().map(|it| format!("<code>{}</code>", render(it))))
                .join(" "),
        },
        Value::Object(all) => format!(
            "<dl>{}</dl>",
            all.iter()
                .map(|(key, it)| format!("<dt>{}</dt><dd>{}</dd>", label(key), render(it)))
                .collect::<String>()
        ),
        other => other.to_string(),
    }
}

pub fn page(run: &str, report: &Value) -> String {
    let section = |(key, question): &(&str, &str)| {
        let part = &report[key];
        let unknown: String = part["cannot_know"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| format!("<p class=unknown><b>Not known.</b> {}</p>", render(it)))
            .collect();
        format!(
            "<section id={key}><h2>{question}</h2>{}{unknown}<p class=cited>Records {}</p></section>\n",
            render(&part["answer"]),
            render(&part["records"])
        )
    };
    document("Witness report", run, &QUESTIONS.iter().map(section).collect::<String>())
}
