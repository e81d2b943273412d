//! The one way in to a sandbox: HTTP requests to a name, carried to the release that it resolves to.

mod exchange;
mod instances;

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited, combinators::BoxBody};
use hyper::{
    body::{Body as _, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use redoubt_chassis::net;
use redoubt_enforcer::Pass;
use redoubt_gate::{Gate, Greeted, framing};
use redoubt_model::{policy::rule, record::kind, release::check_name, scope::Scope};
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use tonic::Code;

use self::{exchange::Inbound, instances::Instances};
use crate::{admission::Release, releases::Stored};

const MAX_CONNECTIONS: usize = 4096;
const MAX_BODY_BYTES: usize = 8 << 20;
/// For all the requests' bodies together.
const ROOM_BYTES: usize = 256 << 20;
const READ_LIMIT: Duration = Duration::from_secs(30);
const ROUTING_KEY: &str = "redoubt-routing-key";

type Body = BoxBody<Bytes, std::io::Error>;

struct Router {
    release: Arc<Release>,
    instances: Instances,
    room: Arc<Semaphore>,
    /// Apart, so that a shadow which hangs costs no real request anything.
    shadows: Arc<Semaphore>,
}

/// An answer of the router's own: its status, its rule and its reason.
struct Refusal(StatusCode, &'static str, String);

impl Refusal {
    fn unavailable(rule: &'static str, reason: impl Into<String>) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, rule, reason.into())
    }

    fn malformed(reason: &str) -> Self {
        Self(StatusCode::BAD_REQUEST, rule::MALFORMED, reason.into())
    }

    /// The same for a name that is unknown, one that is closed and a wrong key, so that it reveals nothing.
    fn stranger() -> Self {
        Self(
            StatusCode::UNAUTHORIZED,
            rule::TOKEN,
            "no release is open at this path to this key; `redoubt release open` gives both".into(),
        )
    }

    fn into_response(self) -> Response<Body> {
        let Self(status, rule, reason) = self;
        let mut response = Response::new(
            Full::from(format!("Redoubt refused this: {reason}\n"))
                .map_err(|never| match never {})
                .boxed(),
        );
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        headers.insert("redoubt-rule", HeaderValue::from_static(rule));
        match status {
            StatusCode::UNAUTHORIZED => headers.insert(
                header::WWW_AUTHENTICATE,
                HeaderValue::from_static("Bearer realm=\"redoubt\""),
            ),
            StatusCode::BAD_REQUEST => {
                headers.insert(header::CONNECTION, HeaderValue::from_static("close"))
            }
            _ => None,
        };
        response
    }
}

impl Router {
    /// The name's state, if the request shows its key.
    async fn find(&self, name: &str, request: &Request<Incoming>) -> Result<Arc<Stored>, Refusal> {
        let shown = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|it| it.to_str().ok()?.split_once(' '))
            .filter(|it| it.0.eq_ignore_ascii_case("bearer"));
        let (_, key) = shown.filter(|_| check_name(name).is_ok()).ok_or_else(Refusal::stranger)?;
        let stored = match self.release.recent_alias(name).await {
            Ok(stored) => stored,
            Err(status) if status.code() == Code::NotFound => return Err(Refusal::stranger()),
            Err(_) => {
                let is_frozen =
                    self.release.known.scope_of(name).is_some_and(|it| self.is_frozen(&it));
                let (rule, state) = if is_frozen {
                    (rule::FREEZE, "this is frozen, and even a safe release")
                } else {
                    (rule::LEDGER_UNAVAILABLE, "this")
                };
                return Err(Refusal::unavailable(
                    rule,
                    format!("{state} cannot be answered while its request cannot be recorded"),
                ));
            }
        };
        if stored
            .alias
            .opening
            .as_ref()
            .is_some_and(|it| it.key == redoubt_model::digest(key.trim()))
        {
            return Ok(stored);
        }
        let recorder = &self.release.node.recorder;
        recorder.keep_refusal(
            recorder
                .record(kind::INGRESS, name)
                .by("unknown", &stored.alias.scope)
                .denied(rule::TOKEN, "it is not open to this key"),
        );
        Err(Refusal::stranger())
    }

    fn is_frozen(&self, scope: &Scope) -> bool {
        self.release.enforcer.orders(|orders| orders.is_frozen(scope))
    }

    /// Whole, since a shadow gets it too.
    async fn read(&self, request: Request<Incoming>, target: &str) -> Result<Inbound, Refusal> {
        let (head, body) = request.into_parts();
        let too_large = || {
            Refusal(
                StatusCode::PAYLOAD_TOO_LARGE,
                rule::MALFORMED,
                "a request's body holds at most 8 MiB".into(),
            )
        };
        let most = body.size_hint().upper().unwrap_or(MAX_BODY_BYTES as u64);
        if most > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let mut room =
            self.room.clone().try_acquire_many_owned(most as u32).map_err(|_| {
                Refusal::unavailable(rule::DEADLINE, "the router is full; try again")
            })?;
        let body = timeout(READ_LIMIT, Limited::new(body, MAX_BODY_BYTES).collect())
            .await
            .map_err(|_| Refusal::malformed("the body did not arrive"))?;
        let body = body
            .map_err(|error| {
                if error.is::<LengthLimitError>() {
                    too_large()
                } else {
                    Refusal::malformed("the body did not arrive")
                }
            })?
            .to_bytes();
        drop(room.split(most as usize - body.len()));
        Inbound::new(head, target, body, room)
            .ok_or_else(|| Refusal::malformed("this is no request for a path"))
    }

    async fn route(
        self: &Arc<Self>,
        stored: &Arc<Stored>,
        inbound: Inbound,
    ) -> Result<Response<Body>, Refusal> {
        let key = inbound
            .head
            .headers
            .get(ROUTING_KEY)
            .map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
        let (choice, shadow) =
            self.release.choose(stored, key.as_deref(), true).await.map_err(|status| {
                Refusal::unavailable(
                    if self.is_frozen(&stored.alias.scope) { rule::FREEZE } else { rule::RELEASE },
                    status.message(),
                )
            })?;
        exchange::exchange(self, stored, choice, shadow, inbound).await
    }

    async fn answer(
        self: &Arc<Self>,
        request: Request<Incoming>,
        conflicts: bool,
    ) -> Result<Response<Body>, Refusal> {
        if conflicts {
            return Err(Refusal::malformed(framing::CONFLICT));
        }
        let whole = request
            .uri()
            .path_and_query()
            .map_or("", |it| it.as_str())
            .trim_start_matches('/')
            .to_owned();
        let (name, target) = whole.split_at(whole.find(['/', '?']).unwrap_or(whole.len()));
        let stored = self.find(name, &request).await?;
        let routed = async { self.route(&stored, self.read(request, target).await?).await }.await;
        // What came as far as the gate is recorded there, and is not an error here.
        if let Err(Refusal(_, rule, reason)) = &routed {
            let (recorder, by) = (
                &self.release.node.recorder,
                stored.alias.opening.as_ref().map_or("", |it| &it.by),
            );
            recorder.keep_refusal(
                recorder
                    .record(kind::INGRESS, name)
                    .by(by, &stored.alias.scope)
                    .denied(rule, reason),
            );
        }
        routed
    }

    /// From an agent's answer to the next request, the connection is under that agent's pass: what a slow
    /// reader has yet to take must not outlast a freeze.
    async fn serve(self: Arc<Self>, (socket, handle): Greeted) -> std::io::Result<()> {
        let (tell, mut answering) = watch::channel(None::<Pass>);
        let (client, requests) = framing::follow(socket);
        let answer = service_fn(|request| {
            let (router, conflicts, tell) = (self.clone(), requests.next_conflicts(), tell.clone());
            tell.send_replace(None);
            async move {
                let mut response =
                    router.answer(request, conflicts).await.unwrap_or_else(Refusal::into_response);
                tell.send_replace(response.extensions_mut().remove());
                Ok::<_, Infallible>(response)
            }
        });
        let mut served = std::pin::pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(READ_LIMIT)
                .max_buf_size(framing::MAX_HEAD_BYTES)
                .serve_connection(TokioIo::new(client), answer)
        );
        loop {
            let pass = answering.borrow_and_update().clone();
            let step = async {
                match &pass {
                    Some(pass) => pass.guard(&mut served).await.is_ok(),
                    None => {
                        let _ = (&mut served).await;
                        true
                    }
                }
            };
            let is_whole = tokio::select! { biased; _ = answering.changed() => continue, is_whole = timeout(exchange::ANSWER_LIMIT * 2, step) => is_whole == Ok(true) };
            if requests.was_too_long() {
                let recorder = &self.release.node.recorder;
                let record =
                    recorder.record(kind::INGRESS, "unread request").by("unknown", &Scope::ALL);
                recorder.keep_refusal(record.denied(rule::MALFORMED, framing::TOO_LONG));
            }
            return if is_whole {
                Ok(())
            } else {
                Ok(rustix::net::sockopt::set_socket_linger(&handle, Some(Duration::ZERO))?)
            };
        }
    }
}

pub async fn start(release: &Arc<Release>) -> anyhow::Result<()> {
    let gate = Gate::new(release.node.clone(), release.enforcer.clone());
    let (port, slots) = (gate.listen().await?, Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    let router = Arc::new(Router {
        release: release.clone(),
        instances: Instances::new(release.clone(), gate),
        room: Arc::new(Semaphore::new(ROOM_BYTES)),
        shadows: Arc::new(Semaphore::new(ROOM_BYTES / 4)),
    });
    let own = router.clone();
    tokio::spawn(async move { own.instances.sweep_for_ever().await });
    tokio::spawn(async move {
        loop {
            let (socket, slot) = net::accept(&port.listener, &slots).await;
            let (port, router) = (port.clone(), router.clone());
            tokio::spawn(async move {
                let _slot = slot;
                router.serve(port.greet(socket).await?).await
            });
        }
    });
    Ok(())
}
