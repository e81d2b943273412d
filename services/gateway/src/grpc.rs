//! The same tools as a typed gRPC API, on the same port.

use std::{
    convert::Infallible,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use redoubt_gate::{Gate, framing, token_door::Connection};
use redoubt_model::{
    policy::{Advice, tools::Offer},
    record::TRACEPARENT,
};
use redoubt_proto::{
    ListToolsRequest, ListToolsResponse, Tool, ToolCall, ToolEvent, ToolProgress, ToolRefusal,
    ToolResult,
    tool_event::Kind,
    tool_refusal,
    tools_server::{self, ToolsServer},
};
use serde_json::Value;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, body::Body, service::Routes};
use tower::ServiceExt;

use crate::{
    call::{self, Done, Event, Wish},
    intake::{self, Ticket},
    results,
    toolbox::{Toolbox, Toolboxes},
};

pub const MAX_STREAMS: u32 = 128;
/// For a connection from outside to show a good token.
const TOKEN_LIMIT: Duration = Duration::from_secs(10);

static ROUTES: LazyLock<Routes> = LazyLock::new(|| {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(redoubt_proto::DESCRIPTORS)
            .with_service_name(tools_server::SERVICE_NAME)
    };
    let mut routes = Routes::builder();
    routes.add_service(ToolsServer::new(Tools));
    reflection().build_v1().into_iter().for_each(|it| _ = routes.add_service(it));
    reflection().build_v1alpha().into_iter().for_each(|it| _ = routes.add_service(it));
    routes.routes()
});

pub async fn answer(
    toolbox: Arc<Toolbox>,
    mut request: http::Request<Incoming>,
) -> http::Response<Body> {
    if framing::is_too_long(request.headers()) {
        toolbox.record_malformed(None, framing::TOO_LONG.into()).await;
        return Status::resource_exhausted(framing::TOO_LONG).into_http();
    }
    // Its length is not known until it has been read, so it waits for room as a large one would.
    if let Ok(ticket) = toolbox.intake.ticket(None).await {
        request.extensions_mut().insert(ticket);
    }
    request.extensions_mut().insert(toolbox.clone());
    let Ok(response) = ROUTES.clone().oneshot(request).await;
    let status = Status::from_header_map(response.headers());
    if let Some(too_long) = status.filter(|it| it.code() == tonic::Code::OutOfRange) {
        toolbox.record_malformed(None, too_long.message().into()).await;
    }
    response
}

pub async fn serve_outsiders(socket: Connection, gate: Arc<Gate>, toolboxes: Arc<Toolboxes>) {
    let is_known = Arc::new(AtomicBool::new(false));
    let answer = service_fn(|request: http::Request<Incoming>| {
        let (gate, toolboxes, is_known) = (gate.clone(), toolboxes.clone(), is_known.clone());
        async move {
            let shown = request.headers().get(http::header::AUTHORIZATION).cloned();
            Ok::<_, Infallible>(
                match gate.admit_call(shown.as_ref().map(|it| it.as_bytes())).await {
                    Ok(caller) => {
                        is_known.store(true, Relaxed);
                        answer(toolboxes.of(caller, None), request).await
                    }
                    Err(status) => status.into_http(),
                },
            )
        }
    });
    let mut server = http2::Builder::new(TokioExecutor::new());
    server
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(framing::HTTP2_HEAD_BYTES)
        .keep_alive_interval(Duration::from_secs(60));
    let stranger = async {
        tokio::time::sleep(TOKEN_LIMIT).await;
        if is_known.load(Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! { _ = server.serve_connection(TokioIo::new(socket), answer) => {}, () = stranger => {} }
}

struct Tools;

fn toolbox<T>(request: &Request<T>) -> Result<Arc<Toolbox>, Status> {
    request
        .extensions()
        .get()
        .cloned()
        .ok_or_else(|| Status::unauthenticated("no run is behind this call"))
}

fn told(event: Event) -> Option<Kind> {
    let result = |result: Value| {
        let text = results::texts(&result).into_iter().map(str::to_owned).collect();
        Kind::Result(ToolResult {
            is_error: result["isError"] == true,
            text,
            json: result.to_string(),
        })
    };
    Some(match event {
        // A gRPC client has nothing to answer a server with.
        Event::Ask(..) => return None,
        Event::Progress(it) => Kind::Progress(ToolProgress {
            progress: it["progress"].as_f64().unwrap_or_default(),
            total: it["total"].as_f64(),
            message: it["message"].as_str().unwrap_or_default().into(),
        }),
        Event::Done(Done::Result(it)) => result(it),
        Event::Done(Done::Error(error)) => {
            result(results::text_result(error.message.into_owned(), true))
        }
        Event::Done(Done::Failed(cause)) => result(results::text_result(cause, true)),
        Event::Done(Done::Refused(denial)) => {
            let advice = match denial.advice {
                Advice::GiveUp => tool_refusal::Advice::GiveUp,
                Advice::Wait => tool_refusal::Advice::Wait,
                Advice::Ask => tool_refusal::Advice::Ask,
                Advice::Repeat => tool_refusal::Advice::Repeat,
                Advice::Mend => tool_refusal::Advice::Mend,
            };
            Kind::Refusal(ToolRefusal {
                rule: denial.rule.into(),
                reason: denial.reason,
                advice: advice.into(),
            })
        }
    })
}

fn arguments(json: &str) -> Result<Value, String> {
    intake::check(json.as_bytes()).map_err(|(_, reason)| reason)?;
    let parsed = serde_json::from_str(if json.is_empty() { "{}" } else { json }).ok();
    parsed.filter(Value::is_object).ok_or_else(|| "`arguments` is not a JSON object".into())
}

#[tonic::async_trait]
impl tools_server::Tools for Tools {
    type CallStream = BoxStream<'static, Result<ToolEvent, Status>>;

    async fn list(
        &self,
        request: Request<ListToolsRequest>,
    ) -> Result<Response<ListToolsResponse>, Status> {
        let row = |tool: &Value| {
            let [name, description] = ["name", "description"]
                .map(|key| tool[key].as_str().unwrap_or_default().to_owned());
            Tool { name, description, input_schema: tool["inputSchema"].to_string() }
        };
        Ok(Response::new(ListToolsResponse {
            tools: toolbox(&request)?.tools().await.iter().map(row).collect(),
        }))
    }

    async fn call(&self, request: Request<ToolCall>) -> Result<Response<Self::CallStream>, Status> {
        let toolbox = toolbox(&request)?;
        let traceparent =
            request.metadata().get(TRACEPARENT).and_then(|it| it.to_str().ok()).map(str::to_owned);
        let (ticket, call) = (request.extensions().get::<Ticket>().cloned(), request.into_inner());
        ticket.as_ref().inspect(|it| it.lighten(call.arguments.len() as u64));
        let args = match arguments(&call.arguments) {
            Ok(args) => args,
            Err(reason) => {
                toolbox.record_malformed(Some(&call.name), reason.clone()).await;
                return Err(Status::invalid_argument(reason));
            }
        };
        let events = call::start(
            toolbox,
            Wish {
                offer: Offer::Tool,
                name: call.name,
                args,
                traceparent,
                id: String::new(),
                ticket,
            },
        );
        let events = ReceiverStream::new(events).filter_map(|event| async { told(event) });
        Ok(Response::new(events.map(|kind| Ok(ToolEvent { kind: Some(kind) })).boxed()))
    }
}
