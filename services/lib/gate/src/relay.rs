//! What both ways of passing HTTP on share: out through `egress`, and in through the router.

use std::io;

use bytes::Bytes;
use futures::StreamExt;
use http::{HeaderMap, header};
use http_body_util::{BodyExt, StreamBody, combinators::BoxBody};
use hyper::body::Frame;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

/// `None` marks the true end of a body. If the channel closes without it, the body was cut.
pub type Piece = Option<Frame<Bytes>>;

pub fn body(pieces: mpsc::Receiver<Piece>) -> BoxBody<Bytes, io::Error> {
    let cut = futures::stream::once(async {
        // Lets the server write out what came before, which it drops once it sees the error.
        tokio::task::yield_now().await;
        Some(Err(io::Error::other("the response was cut short")))
    });
    let frames = ReceiverStream::new(pieces).map(|piece| piece.map(Ok)).chain(cut);
    BodyExt::boxed(StreamBody::new(tokio_stream::StreamExt::map_while(frames, |frame| frame)))
}

/// Removes `hop_by_hop`, and whatever `Connection` says is about one connection too.
pub fn strip(headers: &mut HeaderMap, hop_by_hop: &[&str]) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named =
        Vec::from_iter(listed.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()));
    for name in hop_by_hop.iter().copied().chain(named.iter().map(String::as_str)) {
        headers.remove(name);
    }
}
