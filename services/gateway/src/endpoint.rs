//! The HTTP side of one connection from an agent.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, service::service_fn, upgrade::OnUpgrade};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use parking_lot::Mutex;
use redoubt_chassis::web::Io;
use redoubt_gate::{framing, token_door::Shown};
use rmcp::{
    model::ErrorCode,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::body::Body;

use crate::{
    bridge, grpc,
    handler::Handler,
    intake::MAX_BODY_BYTES,
    sessions::{self, Answer},
    toolbox::Toolbox,
};

const IDLE_LIMIT: Duration = Duration::from_secs(120);

struct Endpoint {
    toolbox: Arc<Toolbox>,
    shown: Option<Shown>,
    /// The bridge's request, which takes the connection over once its answer is sent.
    bridge: Mutex<Option<OnUpgrade>>,
}

/// The connection's origin says which run is asking, or the token `shown` on it does. Says whether
/// the connection ended in good order.
pub async fn serve(link: impl Io + 'static, toolbox: Arc<Toolbox>, shown: Option<Shown>) -> bool {
    toolbox.start_all();
    let (endpoint, (link, requests)) =
        (Arc::new(Endpoint { toolbox, shown, bridge: Mutex::default() }), framing::follow(link));
    let answer = service_fn(|request| {
        let (endpoint, conflicts) = (endpoint.clone(), requests.next_conflicts());
        Box::pin(async move { Ok::<_, Infallible>(endpoint.answer(request, conflicts).await) })
    });
    let mut server = auto::Builder::new(TokioExecutor::new());
    server
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(framing::MAX_HEAD_BYTES);
    server
        .http2()
        .max_concurrent_streams(grpc::MAX_STREAMS)
        .max_header_list_size(framing::HTTP2_HEAD_BYTES);
    let served = server.serve_connection_with_upgrades(TokioIo::new(link), answer).await;
    if requests.was_too_long() {
        endpoint.toolbox.record_malformed(None, framing::TOO_LONG.into()).await;
        return true;
    }
    let unparsed = served.as_ref().err().and_then(|it| it.downcast_ref::<hyper::Error>());
    if let Some(reason) = unparsed.filter(|it| it.is_parse()).map(ToString::to_string) {
        endpoint.toolbox.record_malformed(None, reason).await;
    }
    let bridge = endpoint.bridge.lock().take();
    match bridge {
        Some(upgrade) => match upgrade.await {
            Ok(client) => bridge::serve(TokioIo::new(client), &endpoint.toolbox).await,
            Err(_) => false,
        },
        None => served.is_ok(),
    }
}

pub fn json_rpc_error(code: ErrorCode, message: &str, id: &Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
}

fn with_json(status: StatusCode, body: &Value) -> Answer {
    let mut answer = Response::new(Full::from(body.to_string()).boxed());
    *answer.status_mut() = status;
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    answer
}

fn error(status: StatusCode, message: &str) -> Answer {
    with_json(status, &json_rpc_error(ErrorCode::INVALID_REQUEST, message, &Value::Null))
}

/// Enough of a message to route it by.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    id: Value,
    method: String,
}

impl Endpoint {
    async fn refuse(&self, status: StatusCode, reason: &str) -> Answer {
        self.toolbox.record_malformed(None, reason.into()).await;
        error(status, reason)
    }

    async fn answer(&self, mut request: Request<Incoming>, conflicts: bool) -> Response<Body> {
        let (headers, path) = (request.headers(), request.uri().path().trim_end_matches('/'));
        let is_grpc = headers
            .get(header::CONTENT_TYPE)
            .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        if !is_grpc && framing::is_too_long(headers) {
            return self
                .refuse(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, framing::TOO_LONG)
                .await
                .map(Body::new);
        }
        let mut answer = if conflicts {
            self.refuse(StatusCode::BAD_REQUEST, framing::CONFLICT).await
        } else if self.shown.as_ref().is_some_and(|shown| !shown.is_in(headers)) {
            self.refuse(
                StatusCode::UNAUTHORIZED,
                "each request on a connection must show the same token",
            )
            .await
        } else if is_grpc && request.version() == http::Version::HTTP_2 {
            return grpc::answer(self.toolbox.clone(), request).await;
        } else if path != "/mcp" {
            error(StatusCode::NOT_FOUND, "MCP is served at /mcp")
        } else if headers.get(header::UPGRADE).is_some_and(|it| it == bridge::PROTOCOL) {
            *self.bridge.lock() = Some(hyper::upgrade::on(&mut request));
            let mut answer = Response::new(Body::empty());
            *answer.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            return answer;
        } else {
            let (head, body) = request.into_parts();
            self.answer_mcp(head, body).await
        };
        if conflicts || self.toolbox.over.is_cancelled() {
            answer.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        answer.map(Body::new)
    }

    async fn answer_mcp(&self, mut head: Parts, body: Incoming) -> Answer {
        let (bytes, ticket) = match self.toolbox.intake.read(body).await {
            Ok(read) => read,
            Err(((status, reason), id)) => {
                self.toolbox.record_malformed(None, reason.clone()).await;
                return with_json(
                    status,
                    &json_rpc_error(ErrorCode::INVALID_REQUEST, &reason, &id),
                );
            }
        };
        head.extensions.insert(ticket.clone());
        let (outline, posted): (Outline, _) =
            (serde_json::from_slice(&bytes).unwrap_or_default(), head.method == Method::POST);
        let session = head
            .headers
            .get(sessions::HEADER)
            .map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
        if let Some(id) = &session {
            if !self.toolbox.sessions.exists(id).await {
                let gone = "this session is over, as all are when the gateway restarts; send `initialize` again";
                return with_json(
                    StatusCode::NOT_FOUND,
                    &json_rpc_error(ErrorCode::INVALID_REQUEST, gone, &outline.id),
                );
            }
            self.toolbox.sessions.touch(id).await;
        }
        let request = Request::from_parts(head, Full::new(bytes.clone()));
        let answer =
            self.hand_on(request, session.is_some() || outline.method == "initialize").await;
        // What the MCP library turned away by itself is still an attempt to use this door.
        let is_call = outline.method == "tools/call";
        if posted && !ticket.is_punched() && (is_call || answer.status().is_client_error()) {
            let message: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            let reason = format!(
                "this is not a well-formed MCP request (answered with {})",
                answer.status()
            );
            self.toolbox
                .record_malformed(message["params"]["name"].as_str().filter(|_| is_call), reason)
                .await;
        }
        answer
    }

    async fn hand_on(&self, request: Request<Full<Bytes>>, in_session: bool) -> Answer {
        let config = StreamableHttpServerConfig::default()
            .with_legacy_session_mode(in_session)
            .with_json_response(true)
            .with_sse_retry(None)
            .with_max_request_body_bytes(MAX_BODY_BYTES)
            // A page in a browser that the agent drives must not call the agent's tools.
            .enforce_origin_validation();
        // A name that was pointed at this port gets nowhere without the token.
        let config = if self.shown.is_some() { config.disable_allowed_hosts() } else { config };
        let (handler, sessions) = (Handler(self.toolbox.clone()), &self.toolbox.sessions);
        let handler = move || Ok(handler.clone());
        if !in_session {
            return Box::pin(
                StreamableHttpService::new(handler, Arc::<NeverSessionManager>::default(), config)
                    .handle(request),
            )
            .await;
        }
        let (posted, service) = (
            request.method() == Method::POST,
            StreamableHttpService::new(handler, sessions.manager.clone(), config),
        );
        let answer = Box::pin(service.handle(request)).await;
        if let Some(id) = answer.headers().get(sessions::HEADER).and_then(|it| it.to_str().ok()) {
            sessions.touch(id).await;
        }
        if posted { sessions::plainly(answer).await } else { answer }
    }
}
