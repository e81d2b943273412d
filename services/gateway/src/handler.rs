//! What an agent can ask of the gateway: to list its tools, and to call one.

use std::{sync::Arc, time::Duration};

use redoubt_gate::{Allowed, Outcome, Permit, unheld_timeout};
use redoubt_model::{
    policy::{Advice, Denial, rule, tools},
    record::{TRACEPARENT, kind},
    text::clip,
    tool_name,
};
use rmcp::{
    ErrorData, Peer, RoleClient, RoleServer, ServerHandler, ServiceError,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
        ListToolsResult, PaginatedRequestParams, RequestParamsMeta, ServerCapabilities,
        ServerConfig,
    },
    service::RequestContext,
};
use serde_json::Value;

use crate::{intake::Ticket, toolbox::Toolbox};

const CALL_LIMIT: Duration = Duration::from_secs(30 * 60);

#[derive(Clone)]
pub struct Handler(pub Arc<Toolbox>);

/// A call that policy has allowed, ready to send.
struct Call {
    server: Peer<RoleClient>,
    params: CallToolRequestParams,
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("redoubt", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.0.granted_tools().await))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let head = context.extensions.get::<http::request::Parts>();
        if let Some(ticket) = head.and_then(|head| head.extensions.get::<Ticket>()) {
            ticket.punch();
        }
        let (name, args) =
            (request.name.into_owned(), Value::Object(request.arguments.unwrap_or_default()));
        let record = self.0.caller.record(kind::TOOL, &name).with_content(&args);
        let in_header = head.and_then(|head| head.headers.get(TRACEPARENT)?.to_str().ok());
        let shown = clip(&name, 128).into_owned();
        let mut span = (self.0.caller)
            .span(&format!("tools/call {shown}"), context.meta.get_traceparent().or(in_header));
        span.set("mcp.method.name", "tools/call");
        span.set("jsonrpc.request.id", clip(&context.id.to_string(), 64).into_owned());
        span.set("gen_ai.operation.name", "execute_tool");
        span.set("gen_ai.tool.name", shown);
        let result =
            match self.0.caller.cross(record, span, decide(self.0.clone(), name, args)).await {
                Ok((permit, call)) => tokio::select! {
                    result = send(permit, call) => result?,
                    () = context.ct.cancelled() => failure("the call was cancelled".into()),
                },
                Err(denial) => refusal(&denial),
            };
        Ok(result.into())
    }
}

/// A result and not a protocol error, so that the model reads it.
fn failure(text: String) -> CallToolResult {
    CallToolResult::error(vec![ContentBlock::text(text)])
}

fn refusal(denial: &Denial) -> CallToolResult {
    failure(format!("Redoubt refused this: {denial}"))
}

async fn decide(
    toolbox: Arc<Toolbox>,
    exposed: String,
    args: Value,
) -> Result<Allowed<Call>, Denial> {
    let server =
        tool_name::split(&exposed).map(|(server, _)| server.to_owned()).unwrap_or_default();
    let catalog = toolbox.catalog(&server).await?;
    let listed = catalog
        .as_ref()
        .and_then(|catalog| Some((catalog.server.clone(), catalog.tool(&exposed)?.to_owned())));
    let (peer, tool) = listed.ok_or_else(|| tools::not_granted(&exposed))?;
    let profile = toolbox.caller.profile.clone();
    let conditional = profile.tools.iter().any(|grant| grant.when.is_some());
    let judge = move || {
        let rule = tools::decide(&profile.tools, &server, &tool, &args)?;
        // The server gets the arguments as they were read and judged here, and nothing else of the
        // request, so it cannot understand them differently.
        let mut params = CallToolRequestParams::new(tool.clone());
        if let Value::Object(args) = args {
            params.arguments = Some(args);
        }
        Ok(Allowed {
            rule,
            detail: vec![("server", server.into()), ("tool", tool.into())],
            grant: Call { server: peer, params },
        })
    };
    if !conditional {
        return judge();
    }
    // A condition's cost grows with the agent's arguments, and must not stall the lease.
    let turn = toolbox.evaluating.clone().lock_owned().await;
    let judged = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        judge()
    });
    let judged = judged.await;
    judged.unwrap_or_else(|_| {
        Err(Denial::new(rule::CONDITION, Advice::Ask, "a condition could not be evaluated"))
    })
}

async fn send(
    mut permit: Permit,
    Call { server, mut params }: Call,
) -> Result<CallToolResult, ErrorData> {
    if let Some(own) = permit.traceparent() {
        params.set_traceparent(&own);
    }
    let answer = match permit.run(unheld_timeout(CALL_LIMIT, server.call_tool_once(params))).await {
        Ok(answer) => answer.unwrap_or(Err(ServiceError::Timeout { timeout: CALL_LIMIT })),
        Err(frozen) => return Ok(refusal(&frozen)),
    };
    match answer {
        Ok(CallToolResponse::Complete(result)) => {
            permit.settle(if result.is_error == Some(true) {
                Outcome::Failed
            } else {
                Outcome::Completed
            });
            Ok(result)
        }
        Ok(_) => {
            let cause =
                "the tool server asked for input or made a task, which Redoubt does not pass on";
            permit.fail(Outcome::Refused, cause);
            Ok(failure(cause.into()))
        }
        Err(ServiceError::McpError(error)) => {
            permit.fail(Outcome::Failed, format!("JSON-RPC error {}", error.code.0));
            Err(error)
        }
        Err(error) => {
            permit.fail(Outcome::Unknown, &error);
            Ok(failure(format!(
                "The tool server gave no answer ({error}), so the outcome is unknown. The call was not repeated."
            )))
        }
    }
}
