//! A witness report as one HTML file, with no script and nothing to fetch.

use redoubt_model::text::inert;
use serde_json::Value;

use crate::report::QUESTIONS;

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

fn render(value: &Value) -> String {
    match value {
        Value::Null => "<i>none</i>".into(),
        Value::String(words) => text(words),
        Value::Array(all) => match all.first() {
            None => render(&Value::Null),
            Some(Value::Object(first)) => {
                let head: String =
                    first.keys().map(|it| format!("<th scope=col>{}</th>", label(it))).collect();
                let row = |row: &Value| {
                    format!(
                        "<tr>{}</tr>",
                        first
                            .keys()
                            .map(|it| format!("<td>{}</td>", render(&row[it])))
                            .collect::<String>()
                    )
                };
                format!(
                    "<div class=wide tabindex=0><table><tr>{head}</tr>{}</table></div>",
                    all.iter().map(row).collect::<String>()
                )
            }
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
    format!(
        "{HEAD}<title>Witness report: {0}</title>\n<h1>Witness report <span>{0}</span></h1>\n{1}",
        text(run),
        QUESTIONS.iter().map(section).collect::<String>()
    )
}
