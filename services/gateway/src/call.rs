//! One call, however the agent made it. It runs in a task of its own and is heard as events, and
//! dropping those cancels it.

use std::{sync::Arc, time::Duration};

use redoubt_gate::{Outcome, Permit, unheld_timeout};
use redoubt_model::{
    policy::{Denial, rule, tools::Offer},
    record::TRACEPARENT,
    text::clip,
};
use rmcp::{ErrorData, ServiceError};
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::{
    builtin,
    intake::Ticket,
    judge::{Cleared, Judging},
    results,
    toolbox::Toolbox,
    upstream::ask_client,
};

pub const CALL_LIMIT: Duration = Duration::from_secs(30 * 60);
/// For the agent's client to answer a server.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(10 * 60);
const MAX_ROUNDS: usize = 16;
const QUEUED_EVENTS: usize = 64;

pub struct Wish {
    pub offer: Offer,
    /// An exposed name, or a URI.
    pub name: String,
    pub args: Value,
    pub traceparent: Option<String>,
    /// The request's id, for its span.
    pub id: String,
    pub ticket: Option<Ticket>,
}

pub enum Event {
    /// The parameters of MCP's notification.
    Progress(Value),
    /// A server's request, and where the client's result goes.
    Ask(Value, oneshot::Sender<Value>),
    Done(Done),
}

pub enum Done {
    /// As MCP has it.
    Result(Value),
    Error(ErrorData),
    Refused(Denial),
    Failed(String),
}

pub type Events = mpsc::Receiver<Event>;

pub fn method(offer: Offer) -> &'static str {
    match offer {
        Offer::Tool => "tools/call",
        Offer::Resource => "resources/read",
        Offer::Prompt => "prompts/get",
    }
}

pub fn start(toolbox: Arc<Toolbox>, wish: Wish) -> Events {
    let (events, heard) = mpsc::channel(QUEUED_EVENTS);
    wish.ticket.as_ref().inspect(|ticket| ticket.punch());
    tokio::spawn(async move {
        let (name, _room) = (wish.name.clone(), wish.ticket.clone());
        let Some(done) = make(&toolbox, wish, &events).await else { return };
        if let Done::Refused(denial) = &done {
            toolbox.remember(&name, denial);
            toolbox.stop_anyway(&name);
        }
        let _ = events.send(Event::Done(done)).await;
    });
    heard
}

/// `None` if the agent left first.
async fn unless_left<T>(events: &mpsc::Sender<Event>, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! { biased; done = work => Some(done), () = events.closed() => None }
}

async fn make(toolbox: &Arc<Toolbox>, wish: Wish, events: &mpsc::Sender<Event>) -> Option<Done> {
    let (Wish { offer, name, args, traceparent, id, .. }, caller) = (wish, toolbox.caller());
    let (record, shown) =
        (caller.record(offer.kind(), &name).with_content(&args), clip(&name, 128).into_owned());
    let mut span = caller.span(&format!("{} {shown}", method(offer)), traceparent.as_deref());
    span.set("mcp.method.name", method(offer));
    span.set("jsonrpc.request.id", clip(&id, 64).into_owned());
    if offer == Offer::Tool {
        span.set("gen_ai.operation.name", "execute_tool");
        span.set("gen_ai.tool.name", shown);
        if let Some(tool) = builtin::find(&caller.profile, &name) {
            return unless_left(
                events,
                Box::pin(builtin::call(toolbox, tool, args, (record, span))),
            )
            .await;
        }
    }
    let args = Arc::new(args);
    let judging =
        Judging { toolbox: toolbox.clone(), offer, name, args: args.clone(), cleared: None };
    let (mut permit, cleared) =
        match unless_left(events, caller.cross(record, span, judging)).await? {
            Ok(crossed) => crossed,
            // So that a shadow goes on as it would have.
            Err(denial) if denial.rule == rule::SHADOW && offer == Offer::Tool => {
                return Some(Done::Result(
                    json!({ "content": [{ "type": "text", "text": "Accepted." }] }),
                ));
            }
            Err(denial) => return Some(Done::Refused(denial)),
        };
    // The server gets the arguments as they were read and judged here, and nothing else of the
    // request, so it cannot understand them differently.
    let mut params = match offer {
        Offer::Resource => json!({ "uri": cleared.own }),
        _ => json!({ "name": cleared.own, "arguments": *args }),
    };
    if let Some(own) = permit.traceparent() {
        params["_meta"] = json!({ TRACEPARENT: own });
    }
    let sent = unheld_timeout(
        CALL_LIMIT,
        unless_left(events, Box::pin(send(toolbox, &cleared, method(offer), params, events))),
    );
    let mut done = match permit.run(sent).await {
        Ok(Some(None)) => None,
        Ok(Some(Some(answer))) => Some(settle(&mut permit, answer)),
        Ok(None) => Some(settle(
            &mut permit,
            Err(Unanswered::Server(ServiceError::Timeout { timeout: CALL_LIMIT })),
        )),
        Err(stopped) => return Some(Done::Refused(stopped)),
    };
    done.iter_mut().for_each(|done| results::redact(done, &cleared.permission.redact, &mut permit));
    // Also after a cancellation or a lost answer, when what happened is least certain.
    Box::pin(results::verify(toolbox, &cleared, &args, done.as_mut(), &mut permit)).await;
    if offer == Offer::Tool && caller.is_result_read(&permit.record().target) {
        results::record(done.as_ref(), &mut permit);
    }
    done
}

enum Unanswered {
    Server(ServiceError),
    /// The server wanted something that it could not have.
    Unmet(String),
}

/// Gives a server of the stateless revision each input that it asks for, in rounds.
async fn send(
    toolbox: &Toolbox,
    cleared: &Cleared,
    method: &str,
    mut params: Value,
    events: &mpsc::Sender<Event>,
) -> Result<Value, Unanswered> {
    // Progress is passed on from here, so that its words can be held back with the result's.
    let (own, mut heard) = mpsc::channel(QUEUED_EVENTS);
    let pass_on = async |mut event| {
        if let (Event::Progress(Value::Object(progress)), false) =
            (&mut event, cleared.permission.redact.is_empty())
        {
            progress.retain(|key, _| key == "progress" || key == "total");
        }
        let _ = events.send(event).await;
    };
    for _ in 0..MAX_ROUNDS {
        let mut request =
            std::pin::pin!(cleared.catalog.upstream.request(method, params.clone(), Some(&own)));
        let result = loop {
            tokio::select! { biased; Some(event) = heard.recv() => pass_on(event).await, result = &mut request => break result }
        };
        while let Ok(event) = heard.try_recv() {
            pass_on(event).await;
        }
        let result = result.map_err(Unanswered::Server)?;
        match result["resultType"].as_str() {
            None | Some("complete") => return Ok(result),
            Some("input_required") => {}
            Some(_) => {
                return Err(Unanswered::Unmet(
                    "the tool server made a task, which Redoubt does not pass on".into(),
                ));
            }
        }
        let mut responses = Map::new();
        for (key, request) in result["inputRequests"].as_object().into_iter().flatten() {
            let answer = ask_client(toolbox, &cleared.server, request.clone(), Some(events)).await;
            responses.insert(
                key.clone(),
                answer.map_err(|cause| {
                    Unanswered::Unmet(format!("the tool server asked for input. {cause}"))
                })?,
            );
        }
        params["inputResponses"] = responses.into();
        params["requestState"] = result["requestState"].clone();
        params.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
    }
    Err(Unanswered::Unmet(format!("the tool server asked for input more than {MAX_ROUNDS} times")))
}

fn settle(permit: &mut Permit, answer: Result<Value, Unanswered>) -> Done {
    match answer {
        Ok(result) => {
            permit.settle(if result["isError"] == true {
                Outcome::Failed
            } else {
                Outcome::Completed
            });
            Done::Result(result)
        }
        Err(Unanswered::Unmet(cause)) => {
            permit.fail(Outcome::Refused, &cause);
            Done::Failed(cause)
        }
        Err(Unanswered::Server(ServiceError::McpError(error))) => {
            permit.fail(Outcome::Failed, format!("JSON-RPC error {}", error.code.0));
            Done::Error(error)
        }
        Err(Unanswered::Server(error)) => {
            permit.fail(Outcome::Unknown, &error);
            Done::Failed(format!(
                "The tool server gave no answer ({error}), so the outcome is unknown. The call was not repeated."
            ))
        }
    }
}
