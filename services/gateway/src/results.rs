//! What is done to a result before the agent has it: fields are removed, a write is verified, and
//! what a tripwire reads is recorded.

use std::{sync::Arc, time::Duration};

use redoubt_gate::{Allowed, Outcome, Permit, Settled, unheld_timeout};
use redoubt_model::{
    policy::{Ruling, guardrails::Subject, tools::Offer},
    profile::Verify,
    record::kind,
    redact,
    text::clip,
    tool_name,
};
use serde_json::{Value, json};

use crate::{call::Done, judge::Cleared, toolbox::Toolbox};

const VERIFY_LIMIT: Duration = Duration::from_secs(60);
/// Of what was claimed, and of each thing observed.
const MAX_RECORDED_BYTES: usize = 32 << 10;
const MAX_CHECKED_BYTES: usize = 256 << 10;

pub fn text_result(text: String, is_error: bool) -> Value {
    json!({ "content": [{ "type": "text", "text": text }], "isError": is_error })
}

pub fn texts(result: &Value) -> Vec<&str> {
    result["content"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|block| block["text"].as_str())
        .collect()
}

/// MCP's own keys stay, so that a field called `type` or `text` does not break the result.
fn remove_within(envelope: &mut Value, fields: &[String]) -> usize {
    match envelope {
        Value::Array(items) => items.iter_mut().map(|item| remove_within(item, fields)).sum(),
        Value::Object(object) => {
            let each = object.iter_mut().map(|(key, value)| match (key.as_str(), value) {
                ("text" | "description", Value::String(text)) => {
                    redact::remove_from_text(text, fields)
                }
                ("structuredContent" | "_meta", value) => redact::remove(value, fields),
                (_, value) => remove_within(value, fields),
            });
            each.sum()
        }
        _ => 0,
    }
}

pub fn redact(done: &mut Done, fields: &[String], permit: &mut Permit) {
    let removed = match done {
        _ if fields.is_empty() => return,
        Done::Result(result) => remove_within(result, fields),
        Done::Error(error) => {
            let in_data: usize =
                error.data.iter_mut().map(|data| redact::remove(data, fields)).sum();
            in_data + redact::remove_from_text(error.message.to_mut(), fields)
        }
        Done::Refused(_) | Done::Failed(_) => 0,
    };
    permit.note("redacted", removed);
}

/// It is a crossing of its own, which the write's grant permits. The agent is not shown its result.
async fn observe(
    toolbox: &Arc<Toolbox>,
    cleared: &Cleared,
    verify: &Verify,
    args: Arc<Value>,
    write: &Permit,
) -> Result<String, String> {
    let (caller, Cleared { server, .. }) = (toolbox.caller(), cleared);
    let name = tool_name::exposed(server, &verify.tool);
    let allowed = Allowed {
        ruling: Ruling::plain(format!("{}.verify", cleared.permission.ruling.rule)),
        subject: Subject::of_tool(&caller.profile, server, &verify.tool, &args),
        detail: vec![("server", server.as_str().into()), ("tool", verify.tool.as_str().into())],
    };
    let record =
        caller.record(kind::TOOL, &name).with("verifies", &*write.record().id).with_content(&args);
    let span = caller.span(&format!("tools/call {name}"), write.traceparent().as_deref());
    let price = Offer::Tool
        .naming(&caller.profile.tools, server, &verify.tool)
        .filter_map(|it| it.1.price)
        .max();
    let crossed = caller
        .cross(record, span, Settled::new(Ok(allowed), Some((*args).clone())).priced(price))
        .await;
    let (mut permit, ()) = crossed.map_err(|denial| denial.reason)?;
    let request = async {
        let catalog = toolbox
            .catalog(server)
            .await
            .map_err(|denial| denial.reason)?
            .ok_or("the server is gone")?;
        let params = json!({ "name": verify.tool, "arguments": *args });
        catalog
            .upstream
            .request("tools/call", params, None)
            .await
            .map_err(|error| error.to_string())
    };
    let answer =
        permit.run(unheld_timeout(VERIFY_LIMIT, request)).await.map_err(|denial| denial.reason)?;
    permit.settle(Outcome::Failed);
    let mut result = answer.ok_or("it did not answer in time")??;
    if !cleared.permission.redact.is_empty() {
        remove_within(&mut result, &cleared.permission.redact);
    }
    let text = texts(&result).join("\n");
    if result["isError"] == true {
        return Err(text);
    }
    permit.settle(Outcome::Completed);
    Ok(text)
}

/// Puts what was observed beside what was claimed, in the write's outcome.
pub async fn verify(
    toolbox: &Arc<Toolbox>,
    cleared: &Cleared,
    args: &Arc<Value>,
    done: Option<&mut Done>,
    write: &mut Permit,
) {
    let (mut observations, mut verdicts) = (Vec::new(), Vec::new());
    for verify in &cleared.permission.verify {
        let observed =
            observe(toolbox, cleared, verify, Arc::new(verify.args_after(args)), write).await;
        let (verdict, key, text) = match (observed, verify.expect.clone()) {
            (Err(cause), _) => ("unobserved", "error", cause),
            (Ok(text), None) => ("observed", "text", text),
            (Ok(text), Some(expect)) => {
                let (args, observed) = (args.clone(), Value::from(text.as_str()));
                let holds = toolbox
                    .caller()
                    .evaluate(move || {
                        Ok(expect.holds_of(&[("args", &args), ("observed", &observed)]))
                    })
                    .await;
                (if holds == Ok(Ok(true)) { "confirmed" } else { "contradicted" }, "text", text)
            }
        };
        observations.push(json!({ "tool": verify.tool, "verdict": verdict, key: clip(&text, MAX_RECORDED_BYTES) }));
        verdicts.push(verdict);
    }
    let worst_first = ["contradicted", "unobserved", "observed", "confirmed"];
    let Some(verdict) = worst_first.into_iter().find(|it| verdicts.contains(it)) else { return };
    let mut claimed = None;
    if let Some(Done::Result(result)) = done {
        claimed = Some(clip(&texts(result).join("\n"), MAX_RECORDED_BYTES).into_owned());
        if let Some(content) =
            result["content"].as_array_mut().filter(|_| worst_first[..2].contains(&verdict))
        {
            content.push(json!({ "type": "text", "text": "Redoubt read the result back, and could not confirm this write." }));
        }
    }
    write.note("verification", verdict);
    write.content = Some(json!({ "claimed": claimed, "observed": observations }));
}

/// As the agent gets it. The monitor reads it from the ledger, like everything else.
pub fn record(done: Option<&Done>, permit: &mut Permit) {
    let (text, structured, is_error) = match done {
        Some(Done::Result(it)) => {
            (texts(it).join("\n"), it.get("structuredContent").cloned(), it["isError"] == true)
        }
        Some(Done::Error(error)) => (error.message.to_string(), None, true),
        _ => return,
    };
    let is_whole = text.len() <= MAX_CHECKED_BYTES;
    let structured = structured.filter(|it| it.to_string().len() <= MAX_CHECKED_BYTES);
    let parsed = structured.or_else(|| serde_json::from_str(&text).ok().filter(|_| is_whole));
    // With no `text`, a check that reads it fails, where one that read only its start might pass.
    let mut result = json!({ "json": parsed, "is_error": is_error, "bytes": text.len() });
    result[if is_whole { "text" } else { "start" }] = clip(&text, MAX_CHECKED_BYTES).into();
    permit.content.get_or_insert_with(|| json!({}))["result"] = result;
}
