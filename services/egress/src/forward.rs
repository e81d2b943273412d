//! A granted plain HTTP request, streamed both ways over a connection of its own.

use std::{io, pin::pin};

use bytes::Bytes;
use futures::StreamExt;
use http::{HeaderMap, HeaderValue, Request, Response, Uri, Version, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper_util::rt::TokioIo;
use redoubt_gate::Outcome;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    proxy::Body,
    upstream::{InUse, Upstream},
};

/// Headers about one connection, which a proxy does not pass on.
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

/// `None` marks the true end of the body. If the channel closes without it, the body was cut.
type Piece = Option<Frame<Bytes>>;
type Head = oneshot::Sender<Result<Response<Body>, String>>;

/// The response, as soon as its head has come. The error says why none did.
pub async fn exchange(
    request: Request<Incoming>,
    mut upstream: Upstream,
) -> Result<Response<Body>, String> {
    let (head, answer) = oneshot::channel();
    tokio::spawn(async move {
        let Upstream { permit, socket } = &mut upstream;
        let (mut head, mut status) = (Some(head), None);
        let carried =
            permit.run(carry(for_the_origin(request), socket.take(), &mut head, &mut status)).await;
        if let Some(status) = status {
            permit.note("status", status);
        }
        let cause = match carried {
            Ok(Ok(outcome)) => return permit.settle(outcome),
            Ok(Err(error)) => {
                permit.fail(
                    if status.is_some() { Outcome::CutShort } else { Outcome::Unknown },
                    &error,
                );
                error.to_string()
            }
            Err(frozen) => frozen.to_string(),
        };
        head.map(|head| head.send(Err(cause)));
    });
    answer.await.map_err(|_| "the exchange was dropped")?
}

/// Every read and write on the socket happens in this future, and so under the permit.
async fn carry(
    request: Request<Incoming>,
    mut socket: InUse<'_>,
    head: &mut Option<Head>,
    status: &mut Option<u16>,
) -> hyper::Result<Outcome> {
    let outcome = {
        let mut client = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) =
            client.preserve_header_case(true).handshake(TokioIo::new(&mut socket)).await?;
        let mut exchange = pin!(async {
            let Some(waiting) = head.as_mut() else { return Ok(Outcome::Cancelled) };
            let response = tokio::select! {
                response = sender.send_request(request) => response?,
                () = waiting.closed() => return Ok(Outcome::Cancelled),
            };
            *status = Some(response.status().as_u16());
            let ((mut parts, body), (pieces, relayed)) = (response.into_parts(), mpsc::channel(2));
            strip(&mut parts.headers);
            parts.version = Version::HTTP_11;
            head.take()
                .map(|head| head.send(Ok(Response::from_parts(parts, relayed_body(relayed)))));
            relay_body(body, pieces).await
        });
        tokio::select! {
            outcome = &mut exchange => outcome?,
            // What it read before it ended, or its error, still reaches the exchange.
            _ = connection => exchange.await?,
        }
    };
    if outcome == Outcome::Completed {
        socket.finish();
    }
    Ok(outcome)
}

async fn relay_body(mut body: Incoming, pieces: mpsc::Sender<Piece>) -> hyper::Result<Outcome> {
    while !body.is_end_stream() {
        let frame = tokio::select! {
            biased;
            frame = body.frame() => frame.transpose()?,
            () = pieces.closed() => return Ok(Outcome::Cancelled),
        };
        let Some(frame) = frame else { break };
        if pieces.send(Some(frame)).await.is_err() {
            return Ok(Outcome::Cancelled);
        }
    }
    let _ = pieces.send(None).await;
    Ok(Outcome::Completed)
}

fn relayed_body(pieces: mpsc::Receiver<Piece>) -> Body {
    let cut = futures::stream::once(async {
        // Lets the server write out what came before, which it drops once it sees the error.
        tokio::task::yield_now().await;
        Some(Err(io::Error::other("the response was cut short")))
    });
    let frames = ReceiverStream::new(pieces).map(|piece| piece.map(Ok)).chain(cut);
    BodyExt::boxed(StreamBody::new(tokio_stream::StreamExt::map_while(frames, |frame| frame)))
}

fn for_the_origin(mut request: Request<Incoming>) -> Request<Incoming> {
    strip(request.headers_mut());
    let authority = request.uri().authority().and_then(|it| it.as_str().rsplit('@').next());
    match authority.and_then(|authority| HeaderValue::from_str(authority).ok()) {
        Some(host) => request.headers_mut().insert(header::HOST, host),
        None => request.headers_mut().remove(header::HOST),
    };
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() =
        format!("{}{query}", request.uri().path()).parse::<Uri>().unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    request
}

/// `Transfer-Encoding` stays: hyper frames the body by it, and would drop a GET's body without it.
fn strip(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<String> =
        listed.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in HOP_BY_HOP.into_iter().chain(named.iter().map(String::as_str)) {
        headers.remove(name);
    }
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
}
