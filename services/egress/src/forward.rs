//! A granted request, streamed both ways over a connection of its own.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::{
    body::{Body as _, Frame, Incoming},
    client::conn,
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use redoubt_chassis::web::Io;
use redoubt_gate::{
    Outcome, Permit,
    relay::{self, Piece},
};
use redoubt_model::record::TRACEPARENT;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{
    Outside,
    answers::{Body, Unmade, whole},
    destination::Way,
    headers::strip,
    metering::{Metered, Session, linger},
    proxy::Site,
    scrub::Scrubber,
    tap::Tap,
    upstream::{CONNECT_LIMIT, Socket, Tally, Upstream},
    websocket,
};

type Head = oneshot::Sender<Result<Response<Body>, Unmade>>;

pub struct Exchange {
    pub outside: Arc<Outside>,
    pub site: Site,
    pub way: Way,
    pub scrubber: Scrubber,
    /// The client's side of a WebSocket.
    pub upgrade: Option<OnUpgrade>,
    pub metered: Option<Metered>,
    /// For a WebSocket whose messages call a model.
    pub session: Option<Session>,
}

/// How far an exchange has come.
struct Progress {
    head: Option<Head>,
    is_sent: bool,
    status: Option<u16>,
}

/// Hands hyper's own tasks to the exchange, which runs them under its permit. One connection makes
/// a few.
#[derive(Clone)]
struct Tasks(mpsc::UnboundedSender<BoxFuture<'static, ()>>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        let _ = self.0.send(task.boxed());
    }
}

impl Exchange {
    /// The response, as soon as its head has come. The error says why none did.
    pub async fn start(
        mut self,
        permit: Permit,
        mut request: Request<Body>,
        inspected: bool,
        capture: bool,
    ) -> Result<Response<Body>, Unmade> {
        let destination = self.site.destination.clone();
        let unanswered = move |cause: String| Unmade::Unanswered(destination.clone(), cause);

        if let Some(Ok(own)) = permit.traceparent().map(TryInto::try_into) {
            request.headers_mut().insert(TRACEPARENT, own);
        }
        let tunnel_to = Some(&self.site.destination).filter(|_| self.is_end_to_end());
        let (mut upstream, socket) =
            Upstream::connect(permit, &self.way, tunnel_to).await.map_err(&unanswered)?;
        let tap = inspected.then(|| Tap::on(request.body_mut(), capture));
        let (head, answer) = oneshot::channel();
        let dropped = unanswered("the exchange was dropped".into());
        tokio::spawn(async move {
            let Upstream { permit, tally } = &mut upstream;
            let mut progress = Progress { head: Some(head), is_sent: false, status: None };
            let carried =
                permit.run(Box::pin(self.carry(request, socket, tally, &mut progress))).await;
            tap.into_iter().for_each(|tap| tap.note_in(permit));
            self.metered.iter().for_each(|it| it.charge(permit, progress.is_sent, progress.status));
            progress.status.inspect(|status| permit.note("status", *status));
            if self.scrubber.found > 0 {
                permit.note("scrubbed", self.scrubber.found);
            }
            let cause = match carried {
                Ok(Ok(outcome)) => return permit.settle(outcome),
                Ok(Err(error)) => {
                    let outcome = match progress {
                        Progress { status: Some(_), .. } => Outcome::CutShort,
                        Progress { is_sent: true, .. } => Outcome::Unknown,
                        _ => Outcome::Failed,
                    };
                    permit.fail(outcome, &error);
                    error.to_string()
                }
                Err(stopped) => stopped.to_string(),
            };
            progress.head.map(|head| {
                head.send(Err(tally.refusal().map_or_else(|| unanswered(cause), Unmade::Denied)))
            });
        });
        answer.await.unwrap_or(Err(dropped))
    }

    /// Whether an upstream proxy is asked for a tunnel, and not sent the request.
    pub fn is_end_to_end(&self) -> bool {
        self.site.secure || self.upgrade.is_some()
    }

    /// Every read and write on the socket happens in this future, and so under the permit.
    async fn carry(
        &mut self,
        request: Request<Body>,
        socket: Socket,
        tally: &Tally,
        progress: &mut Progress,
    ) -> io::Result<Outcome> {
        let (stream, is_h2): (Box<dyn Io>, _) = if self.site.secure {
            let wants_h2 = request.version() == Version::HTTP_2;
            let secured = timeout(
                CONNECT_LIMIT,
                self.outside.verifier.secure(socket, &self.site.destination.host, wants_h2),
            )
            .await??;
            let is_h2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
            (Box::new(secured), is_h2)
        } else {
            (Box::new(socket), false)
        };
        let (request, (tasks, queued)) =
            (self.for_the_origin(request, is_h2)?, mpsc::unbounded_channel());
        let (stream, is_head) = (TokioIo::new(stream), request.method() == Method::HEAD);
        let exchange = async {
            // The sender is kept, or its connection would close as soon as it is idle.
            let (response, _sender): (BoxFuture<'_, _>, Box<dyn Send>) = if is_h2 {
                let (mut sender, connection) = conn::http2::handshake(Tasks(tasks.clone()), stream)
                    .await
                    .map_err(io::Error::other)?;
                let _ = tasks.send(connection.map(drop).boxed());
                (sender.send_request(request).boxed(), Box::new(sender))
            } else {
                let mut client = conn::http1::Builder::new();
                let (mut sender, connection) = client
                    .preserve_header_case(true)
                    .handshake(stream)
                    .await
                    .map_err(io::Error::other)?;
                let _ = tasks.send(connection.with_upgrades().map(drop).boxed());
                (sender.send_request(request).boxed(), Box::new(sender))
            };
            let Some(waiting) = progress.head.as_mut() else { return Ok(Outcome::Cancelled) };
            progress.is_sent = true;
            let budgeted = self.metered.as_ref().and_then(|it| it.budgeted.as_ref());
            let response = tokio::select! {
                response = response => response.map_err(io::Error::other)?,
                () = waiting.closed().then(|()| linger(budgeted)) => return Ok(Outcome::Cancelled),
            };
            progress.status = Some(response.status().as_u16());
            let outcome = self.relay(response, is_head, &mut progress.head).await?;
            if outcome == Outcome::Completed {
                tally.finish();
            }
            Ok(outcome)
        };
        let background =
            UnboundedReceiverStream::new(queued).for_each_concurrent(None, |task| task);
        tokio::select! { biased; outcome = exchange => outcome, () = background => Ok(Outcome::Cancelled) }
    }

    async fn relay(
        &mut self,
        mut response: Response<Incoming>,
        is_head: bool,
        head: &mut Option<Head>,
    ) -> io::Result<Outcome> {
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let origin = switches.then(|| hyper::upgrade::on(&mut response));
        let (mut parts, body) = response.into_parts();
        if !self.scrubber.is_idle() {
            let codings = ["content-encoding", "transfer-encoding", "grpc-encoding"]
                .iter()
                .flat_map(|it| parts.headers.get_all(*it));
            let is_plain = |it: &HeaderValue| {
                [&b"identity"[..], b"chunked"]
                    .iter()
                    .any(|own| it.as_bytes().eq_ignore_ascii_case(own))
            };
            if !is_head && !body.is_end_stream() && !codings.into_iter().all(is_plain) {
                return Err(io::Error::other(
                    "it compressed its reply though asked not to, and a secret cannot be scrubbed from that",
                ));
            }
            // The reason phrase, and the headers' own spelling.
            parts.extensions.clear();
            self.scrubber.headers(&mut parts.headers);
        }
        strip(&mut parts.headers, switches);
        parts.version = Version::HTTP_11;
        self.metered.iter_mut().for_each(|it| it.begin_reply(&mut parts));
        if let Some(origin) = origin {
            let client = self
                .upgrade
                .take()
                .ok_or_else(|| io::Error::other("it switched protocols unasked"))?;
            head.take().map(|head| head.send(Ok(Response::from_parts(parts, whole("")))));
            let (client, origin) = tokio::try_join!(client, origin).map_err(io::Error::other)?;
            let (client, origin) = (TokioIo::new(client), TokioIo::new(origin));
            return match &self.session {
                Some(it) => it.relay(Box::new(client), Box::new(origin), &mut self.scrubber).await,
                None => websocket::relay(client, origin, &mut self.scrubber).await,
            };
        }
        if body.is_end_stream() && !is_head {
            head.take().map(|head| head.send(Ok(Response::from_parts(parts, whole("")))));
            return Ok(Outcome::Completed);
        }
        let (pieces, relayed) = mpsc::channel(2);
        head.take().map(|head| head.send(Ok(Response::from_parts(parts, relay::body(relayed)))));
        relay_body(body, pieces, &mut self.scrubber, self.metered.as_mut()).await
    }
}

async fn relay_body(
    mut body: Incoming,
    pieces: mpsc::Sender<Piece>,
    scrubber: &mut Scrubber,
    mut metered: Option<&mut Metered>,
) -> io::Result<Outcome> {
    let budgeted = metered.as_ref().and_then(|it| it.budgeted.clone());
    let mut given_up = std::pin::pin!(pieces.closed().then(|()| linger(budgeted.as_ref())));
    let (mut trailers, mut outcome) = (None, Outcome::Completed);
    while !body.is_end_stream() {
        let frame = tokio::select! {
            biased;
            frame = body.frame() => frame.transpose().map_err(io::Error::other)?,
            () = pieces.closed(), if metered.as_ref().is_some_and(|it| it.has_usage()) => {
                return Ok(Outcome::Cancelled);
            }
            () = &mut given_up => return Ok(Outcome::Cancelled),
        };
        match frame.map(Frame::into_data) {
            Some(Ok(data)) => {
                let data = scrubber.feed(match &mut metered {
                    Some(it) => it.feed(data)?,
                    None => data,
                });
                let send =
                    async { data.is_empty() || pieces.send(Some(Frame::data(data))).await.is_ok() };
                metered.iter_mut().for_each(|it| it.lag.begin());
                let is_sent = send.await;
                metered.iter_mut().for_each(|it| it.lag.end());
                match (is_sent, &budgeted) {
                    (true, _) => {}
                    (false, Some(_)) => outcome = Outcome::Cancelled,
                    (false, None) => return Ok(Outcome::Cancelled),
                }
            }
            Some(Err(other)) => trailers = other.into_trailers().ok(),
            None => break,
        }
    }
    trailers.iter_mut().for_each(|it| scrubber.headers(it));
    let kept_back = scrubber.feed(metered.map(Metered::finish).unwrap_or_default());
    let rest = Some(Bytes::from([kept_back, scrubber.flush()].concat()))
        .filter(|it| !it.is_empty())
        .map(Frame::data);
    for piece in rest.into_iter().chain(trailers.map(Frame::trailers)).map(Some).chain([None]) {
        let _ = pieces.send(piece).await;
    }
    Ok(outcome)
}
