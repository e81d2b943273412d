//! The HTTP side of one connection from a sandbox.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use redoubt_chassis::link::Link;
use redoubt_model::{
    policy::{Advice, Denial, rule},
    record::kind,
};
use rmcp::transport::streamable_http_server::{
    StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
};

use crate::{handler::Handler, toolbox::Toolbox};

const MAX_BODY_BYTES: usize = 4 << 20;
const MAX_HEAD_BYTES: usize = 128 << 10;
const IDLE_LIMIT: Duration = Duration::from_secs(120);

/// There are no sessions, at any revision: the connection's origin says which run is asking.
pub async fn serve(link: Link, toolbox: Arc<Toolbox>) {
    toolbox.start_all();
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_BODY_BYTES)
        // A page in a browser that the agent drives must not call the agent's tools.
        .enforce_origin_validation();
    let handler = Handler(toolbox.clone());
    let mcp = StreamableHttpService::new(
        move || Ok(handler.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    let answer = |request: Request<Incoming>| async {
        if request.uri().path().trim_end_matches('/') != "/mcp" {
            let mut missing = Response::new(Full::from("MCP is served at /mcp\n").boxed());
            *missing.status_mut() = StatusCode::NOT_FOUND;
            return Ok(missing);
        }
        let response = mcp.handle(request).await;
        let status = response.status();
        if matches!(
            status,
            StatusCode::BAD_REQUEST
                | StatusCode::FORBIDDEN
                | StatusCode::PAYLOAD_TOO_LARGE
                | StatusCode::UNSUPPORTED_MEDIA_TYPE
        ) {
            let denial = Denial::new(
                rule::MALFORMED,
                Advice::GiveUp,
                format!("the request was answered with {status}"),
            );
            toolbox
                .caller
                .refuse(toolbox.caller.record(kind::TOOL, "unreadable request"), denial)
                .await;
        }
        Ok::<_, Infallible>(response)
    };
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(link), service_fn(answer))
        .await;
}
