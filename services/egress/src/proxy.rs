//! One connection from an agent, and the requests on it.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use redoubt_chassis::link::Sideband;
use redoubt_gate::{Caller, token_door::Shown};
use redoubt_model::{
    policy::{Advice, Denial, rule},
    record::{Record, TRACEPARENT, kind},
};
use redoubt_proto::{RefusedHost, notice};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    destination::{Destination, malformed},
    forward,
    resolve::Resolver,
    tunnel,
    upstream::Upstream,
};

const MAX_HEAD_BYTES: usize = 128 << 10;
const IDLE_LIMIT: Duration = Duration::from_secs(120);

pub type Body = BoxBody<Bytes, io::Error>;

pub enum Origin {
    Sandbox {
        /// Whose sandbox it is; empty for the workload's.
        tool_server: String,
        runner: Sideband,
    },
    Outside(Shown),
}

pub struct Proxy {
    caller: Caller,
    origin: Origin,
    resolver: Arc<Resolver>,
    /// A granted CONNECT, which takes the connection over once its answer is sent.
    tunnel: Mutex<Option<(OnUpgrade, Upstream, Destination)>>,
}

impl Proxy {
    pub fn new(caller: Caller, origin: Origin, resolver: Arc<Resolver>) -> Self {
        Self { caller, origin, resolver, tunnel: Mutex::new(None) }
    }

    fn tool_server(&self) -> &str {
        match &self.origin {
            Origin::Sandbox { tool_server, .. } => tool_server,
            Origin::Outside(_) => "",
        }
    }

    /// Whether the connection ended in good order.
    pub async fn serve(&self, link: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> bool {
        let answer =
            service_fn(|request| async { Ok::<_, Infallible>(self.answer(request).await) });
        let served = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_LIMIT)
            .max_buf_size(MAX_HEAD_BYTES)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(link), answer)
            .with_upgrades()
            .await;
        if let Some(error) = served.as_ref().err().filter(|error| error.is_parse()) {
            self.caller
                .refuse(self.record("unreadable request"), malformed(error.to_string()))
                .await;
        }
        let Some((upgrade, upstream, destination)) = self.tunnel.lock().take() else {
            return served.is_ok();
        };
        let Ok(client) = upgrade.await else { return false };
        let refuse = async |denial| self.refuse(&destination, denial).await;
        tunnel::relay(TokioIo::new(client), upstream, &destination.host, refuse).await
    }

    fn record(&self, target: &str) -> Record {
        let record = self.caller.record(kind::EGRESS, target);
        match self.tool_server() {
            "" => record,
            name => record.with("tool_server", name),
        }
    }

    async fn refuse(&self, destination: &Destination, denial: Denial) {
        let denial = self.caller.refuse(self.record(&destination.to_string()), denial).await;
        self.tell_launcher(destination, &denial).await;
    }

    async fn tell_launcher(&self, destination: &Destination, denial: &Denial) {
        let Origin::Sandbox { tool_server, runner } = &self.origin else { return };
        let refused = RefusedHost {
            destination: destination.to_string(),
            rule: denial.rule.to_owned(),
            reason: denial.reason.clone(),
            tool_server: tool_server.clone(),
        };
        runner.notify(notice::Kind::RefusedHost(refused)).await;
    }

    async fn answer(&self, mut request: Request<Incoming>) -> Response<Body> {
        if matches!(&self.origin, Origin::Outside(shown) if !shown.is_in(request.headers())) {
            let reason = "each request on a connection must show the same token";
            let denial = Denial::new(rule::TOKEN, Advice::GiveUp, reason);
            return refusal(&self.caller.refuse(self.record("unread request"), denial).await);
        }
        let destination = match Destination::of(request.method(), request.uri()) {
            Ok(destination) => destination,
            Err(denial) => {
                return refusal(
                    &self.caller.refuse(self.record("unreadable request"), denial).await,
                );
            }
        };
        let is_tunnel = request.method() == Method::CONNECT;
        let record = (self.record(&destination.to_string()))
            .with("host", destination.host.to_string())
            .with("port", destination.port)
            .with("method", redoubt_model::text::clip(request.method().as_str(), 32));
        let record = if is_tunnel {
            record.with("content_seen", false)
        } else {
            // A path can hold anything, so it is erasable content. A query often holds a secret.
            record.with_content(&serde_json::json!({ "path": request.uri().path() }))
        };
        let decide = destination.clone().decide(
            self.caller.profile.clone(),
            self.tool_server().to_owned(),
            self.resolver.clone(),
        );
        let method = redoubt_model::text::clip(request.method().as_str(), 32).into_owned();
        let parent = request.headers().get(TRACEPARENT).and_then(|it| it.to_str().ok());
        let mut span = self.caller.span(&method, parent);
        span.set("http.request.method", method);
        span.set("server.address", destination.host.to_string());
        span.set("server.port", i64::from(destination.port));
        let (permit, addresses) = match self.caller.cross(record, span, decide).await {
            Ok(permitted) => permitted,
            Err(denial) => {
                self.tell_launcher(&destination, &denial).await;
                return refusal(&denial);
            }
        };
        if let Some(Ok(own)) = permit.traceparent().map(TryInto::try_into) {
            request.headers_mut().insert(TRACEPARENT, own);
        }
        let upstream = match Upstream::connect(permit, &addresses).await {
            Ok(upstream) => upstream,
            Err(cause) => return bad_gateway(&destination, &cause),
        };
        if is_tunnel {
            *self.tunnel.lock() = Some((hyper::upgrade::on(&mut request), upstream, destination));
            return text(StatusCode::OK, String::new());
        }
        forward::exchange(request, upstream)
            .await
            .unwrap_or_else(|cause| bad_gateway(&destination, &cause))
    }
}

fn text(status: StatusCode, text: String) -> Response<Body> {
    let mut response = Response::new(Full::from(text).map_err(|never| match never {}).boxed());
    *response.status_mut() = status;
    if !status.is_success() {
        response
            .headers_mut()
            .insert("content-type", http::HeaderValue::from_static("text/plain; charset=utf-8"));
    }
    response
}

fn bad_gateway(destination: &Destination, cause: &str) -> Response<Body> {
    text(StatusCode::BAD_GATEWAY, format!("Redoubt got no answer from {destination}: {cause}\n"))
}

fn refusal(denial: &Denial) -> Response<Body> {
    let status = match (denial.rule, denial.advice) {
        (rule::MALFORMED, _) => StatusCode::BAD_REQUEST,
        (rule::UNRESOLVED, _) => StatusCode::BAD_GATEWAY,
        (_, Advice::Wait) => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::FORBIDDEN,
    };
    let mut response = text(status, format!("Redoubt refused this: {denial}\n"));
    let retry = if denial.advice == Advice::Wait { "true" } else { "false" };
    // Model SDKs read this one, and would otherwise repeat a final denial.
    response.headers_mut().insert("x-should-retry", http::HeaderValue::from_static(retry));
    response.headers_mut().insert("redoubt-rule", http::HeaderValue::from_static(denial.rule));
    response
}
