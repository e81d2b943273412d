//! Redoubt's own tools, which give a blocked agent something useful to do. None reaches past the
//! boundary but to the people who oversee the run.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use redoubt_chassis::telemetry::Span;
use redoubt_gate::{Allowed, Caller, Outcome, Settled};
use redoubt_model::{
    identity::Service,
    policy::{
        Denial, Ruling,
        egress::{self, Seen},
        guardrails::Subject,
        rule,
    },
    profile::{BUILT_IN, Profile},
    record::Record,
    text::clip,
    tool_name,
    url::Url,
};
use redoubt_proto::{RunApproval, approvals_client::ApprovalsClient};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{call::Done, catalog::Entry, results::text_result, toolbox::Toolbox};

const CALL_LIMIT: Duration = Duration::from_secs(4);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

static TOOLS: LazyLock<Vec<Arc<Entry>>> = LazyLock::new(|| {
    let text = |description: &str| json!({ "type": "string", "maxLength": 16_384, "description": description });
    let tool = |own: &str, description: &str, properties: Value, required: &[&str]| {
        let schema = json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });
        Entry::new(
            own,
            json!({ "name": tool_name::exposed(BUILT_IN, own), "description": description, "inputSchema": schema }),
        )
    };
    vec![
        tool(
            "permissions",
            "See what this run may do, and why its latest tool calls were refused. With a url, see how a request to it would be decided.",
            json!({ "url": text("A whole http:// or https:// URL"), "method": text("GET if it is left out") }),
            &[],
        ),
        tool(
            "wait",
            "Wait a while, or until a person has decided a pending approval. Then repeat the call that was held.",
            json!({ "approval": text("The id of an approval"), "seconds": { "type": "integer", "minimum": 1, "maximum": 300, "description": "3 if it is left out" } }),
            &[],
        ),
        tool(
            "ask_review",
            "Ask a person to review a plan or a result. While it is pending, repeat the call unchanged to get their answer. It grants nothing.",
            json!({ "question": text("All that they need in order to say yes or no") }),
            &["question"],
        ),
        tool(
            "report_progress",
            "Tell the people who oversee this run how the work is going.",
            json!({ "text": text("A line or two") }),
            &["text"],
        ),
        tool(
            "hand_over",
            "Leave the work to a person, when you cannot or should not go on. Stop after this.",
            json!({ "summary": text("What is done, what is left, and what stands in the way") }),
            &["summary"],
        ),
    ]
});

pub fn definitions(profile: &Profile) -> impl Iterator<Item = &'static Value> {
    let is_on = profile.has_builtin_tools();
    TOOLS.iter().filter(move |_| is_on).map(|entry| &entry.definition)
}

pub fn find(profile: &Profile, exposed: &str) -> Option<&'static Entry> {
    TOOLS
        .iter()
        .find(|it| it.definition["name"] == exposed && profile.has_builtin_tools())
        .map(|it| &**it)
}

pub async fn call(
    toolbox: &Toolbox,
    tool: &Entry,
    args: Value,
    (record, span): (Record, Span),
) -> Done {
    let (caller, own) = (toolbox.caller(), tool.own.as_str());
    let mut ruling = Ruling::plain(format!("builtin_tools[{own}]"));
    ruling.holds.extend(match own {
        "ask_review" => Some("the agent asks for a review".into()),
        "hand_over" => Some("the agent hands its work over".into()),
        _ => None,
    });
    let subject = Subject {
        tool: Some((BUILT_IN.into(), own.into())),
        args: Some(Arc::new(args.clone())),
        ..Subject::default()
    };
    let judged = tool.validate(&args).map(|()| Allowed { ruling, subject, detail: Vec::new() });
    let crossed = caller
        .cross(record.with(BUILT_IN, true), span, Settled::new(judged, Some(args.clone())))
        .await;
    let said = |key: &str| clip(args[key].as_str().unwrap_or_default(), 1024).replace('\n', " ");
    let answer = |text: &str| Done::Result(text_result(text.into(), false));
    let mut permit = match crossed {
        Ok((permit, ())) => permit,
        Err(denial) if own == "hand_over" && denial.rule == rule::APPROVAL_PENDING => {
            caller.tell_launcher(format!("the agent hands over: {}", said("summary")));
            return answer("A person has been told, and has your summary. Stop now.");
        }
        Err(denial) => return Done::Refused(denial),
    };
    let Record { approved_by, detail, .. } = permit.record().clone();
    let work = async {
        match own {
            "permissions" => permissions(toolbox, &caller, &args).await.to_string(),
            "wait" => wait(&caller, &args).await,
            "report_progress" => {
                caller.tell_launcher(format!("the agent reports: {}", said("text")));
                "It is recorded.".into()
            }
            _ => {
                let note =
                    detail.get("note").and_then(Value::as_str).map(|note| format!(": {note}"));
                format!("{} approved{}", approved_by.unwrap_or_default(), note.unwrap_or_default())
            }
        }
    };
    match permit.run(work).await {
        Ok(text) => {
            permit.settle(Outcome::Completed);
            answer(&text)
        }
        Err(stopped) => Done::Refused(stopped),
    }
}

/// The reasons why it would be held.
async fn try_out(caller: &Caller, url: &Url, method: &str) -> Result<Vec<String>, Denial> {
    let route = egress::decide(&caller.profile.egress, &url.host, url.port)?;
    let request =
        (route.inspected || !url.secure).then(|| Seen::new(&method.to_uppercase(), url.path()));
    let ruling = egress::judge(&caller.profile, "", &url.host, url.port, request.as_ref())?.ruling;
    let subject = Subject {
        effect: ruling.effect,
        place: Some((url.host.clone(), url.port)),
        request,
        ..Subject::default()
    };
    Ok([ruling.holds, caller.guardrails(&subject).await?].concat())
}

async fn permissions(toolbox: &Toolbox, caller: &Caller, args: &Value) -> Value {
    match args["url"].as_str().map(str::parse::<Url>) {
        Some(Err(fault)) => return json!({ "error": fault }),
        Some(Ok(url)) => {
            return match try_out(caller, &url, args["method"].as_str().unwrap_or("GET")).await {
                Ok(holds) => {
                    json!({ "decision": if holds.is_empty() { "allow" } else { "pending" }, "needs_approval_since": holds })
                }
                Err(denial) => {
                    json!({ "decision": "deny", "rule": denial.rule, "reason": denial.to_string() })
                }
            };
        }
        None => {}
    }
    let profile = &caller.profile;
    // Where a host really is, and the name of its secret, are not the agent's business.
    let mut hosts = json!(profile.egress);
    for grant in hosts.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        grant.retain(|key, _| !["address", "private", "secret"].contains(&key.as_str()));
    }
    json!({
        "run": caller.token().run, "oversight": profile.oversight, "class": profile.class(),
        "jurisdictions": profile.allowed_jurisdictions(), "filesystem": profile.filesystem, "egress": hosts,
        "tools": profile.tools, "limits": profile.limits,
        "guardrails": Vec::from_iter(caller.pass.guardrails().iter().map(|(_, rules)| json!(**rules))),
        "latest_refusals": *toolbox.refusals.lock(),
    })
}

async fn wait(caller: &Caller, args: &Value) -> String {
    let deadline = Instant::now() + Duration::from_secs(args["seconds"].as_u64().unwrap_or(3));
    let Some(id) = args["approval"].as_str() else {
        sleep_until(deadline).await;
        return "The time is up.".into();
    };
    let (release, own) = (
        caller.node.replicas(Service::Release),
        RunApproval { token: caller.jwt(), id: id.into() },
    );
    loop {
        let peek = |channel, own| async { ApprovalsClient::new(channel).peek(own).await };
        match release.send(CALL_LIMIT, &own, peek).await {
            Ok(it) if it.state == "pending" && Instant::now() < deadline => {
                sleep(LOOK_INTERVAL).await
            }
            Ok(it) if it.state == "approved" => {
                return format!("{id} is approved. Repeat the call, unchanged, to make it.");
            }
            Ok(it) => return format!("{id} is {}. {}", it.state, it.note).trim_end().into(),
            Err(status) => return format!("Its state is not known: {}", status.message()),
        }
    }
}
