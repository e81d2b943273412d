//! The HTTP side of one connection from an agent.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use redoubt_gate::token_door::Shown;
use redoubt_model::{
    policy::{Advice, Denial, rule},
    record::kind,
};
use rmcp::{
    model::ErrorCode,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{handler::Handler, intake::MAX_BODY_BYTES, toolbox::Toolbox};

const MAX_HEAD_BYTES: usize = 128 << 10;
const IDLE_LIMIT: Duration = Duration::from_secs(120);

type Answer = Response<BoxBody<Bytes, Infallible>>;

struct Endpoint {
    toolbox: Arc<Toolbox>,
    shown: Option<Shown>,
    mcp: StreamableHttpService<Handler, NeverSessionManager>,
}

/// There are no sessions, at any revision: the connection's origin says which run is asking, or the
/// token `shown` on it does. Says whether the connection ended in good order.
pub async fn serve(
    link: impl AsyncRead + AsyncWrite + Unpin,
    toolbox: Arc<Toolbox>,
    shown: Option<Shown>,
) -> bool {
    toolbox.start_all();
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_BODY_BYTES)
        // A page in a browser that the agent drives must not call the agent's tools.
        .enforce_origin_validation();
    // A name that was pointed at this port gets nowhere without the token.
    let config = if shown.is_some() { config.disable_allowed_hosts() } else { config };
    let handler = Handler(toolbox.clone());
    let mcp = StreamableHttpService::new(move || Ok(handler.clone()), Arc::default(), config);
    let endpoint = Endpoint { toolbox, shown, mcp };
    let answer =
        service_fn(|request| async { Ok::<_, Infallible>(endpoint.answer(request).await) });
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(link), answer)
        .await
        .is_ok()
}

fn error(status: StatusCode, message: &str) -> Answer {
    let error = json!({ "code": ErrorCode::INVALID_REQUEST, "message": message });
    let body = json!({ "jsonrpc": "2.0", "id": null, "error": error });
    let mut answer = Response::new(Full::from(body.to_string()).boxed());
    *answer.status_mut() = status;
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    answer
}

impl Endpoint {
    async fn answer(&self, request: Request<Incoming>) -> Answer {
        let (mut head, body) = request.into_parts();
        if self.shown.as_ref().is_some_and(|shown| !shown.is_in(&head.headers)) {
            let reason = "each request on a connection must show the same token";
            self.record_malformed(None, reason.into()).await;
            return error(StatusCode::UNAUTHORIZED, reason);
        }
        if head.uri.path().trim_end_matches('/') != "/mcp" {
            return error(StatusCode::NOT_FOUND, "MCP is served at /mcp");
        }
        let (bytes, ticket) = match self.toolbox.intake.read(body).await {
            Ok(read) => read,
            Err((status, reason)) => {
                self.record_malformed(None, reason.clone()).await;
                return error(status, &reason);
            }
        };
        head.extensions.insert(ticket.clone());
        let posted = head.method == Method::POST;
        let answer = self.mcp.handle(Request::from_parts(head, Full::new(bytes.clone()))).await;
        // What the MCP library turned away by itself is still an attempt to use this door.
        if posted && !ticket.is_punched() {
            let message: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            let call =
                (message["method"] == "tools/call").then(|| message["params"]["name"].as_str());
            if call.is_some() || answer.status().is_client_error() {
                let reason = format!(
                    "this is not a well-formed MCP request (answered with {})",
                    answer.status()
                );
                self.record_malformed(call.flatten(), reason).await;
            }
        }
        answer
    }

    async fn record_malformed(&self, tool: Option<&str>, reason: String) {
        let caller = &self.toolbox.caller;
        let attempt = caller.record(kind::TOOL, tool.unwrap_or("unreadable request"));
        caller.refuse(attempt, Denial::new(rule::MALFORMED, Advice::GiveUp, reason)).await;
    }
}
