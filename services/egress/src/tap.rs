//! Takes the digest of a request's body as it goes by, and its start if the grant captures it.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use redoubt_gate::Permit;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::answers::Body;

const MAX_CAPTURED_BYTES: usize = 64 << 10;

#[derive(Default)]
struct Taken {
    hash: Sha256,
    bytes: u64,
    start: Option<Vec<u8>>,
}

pub struct Tap(Arc<Mutex<Taken>>);

struct Tapped(Body, Arc<Mutex<Taken>>);

impl Tap {
    pub fn on(body: &mut Body, capture: bool) -> Self {
        let taken =
            Arc::new(Mutex::new(Taken { start: capture.then(Vec::new), ..Taken::default() }));
        *body = Tapped(std::mem::take(body), taken.clone()).boxed();
        Self(taken)
    }

    /// Of as much as was sent.
    pub fn note_in(self, permit: &mut Permit) {
        let Taken { hash, bytes, start } = std::mem::take(&mut *self.0.lock());
        permit.note("body_sha256", hex::encode(hash.finalize()));
        permit.note("body_bytes", bytes);
        permit.content = start.map(|start| {
            let is_cut = (start.len() as u64) < bytes;
            match str::from_utf8(&start) {
                Ok(text) => json!({ "body": text, "truncated": is_cut }),
                Err(_) => {
                    json!({ "body_base64": BASE64_STANDARD.encode(&start), "truncated": is_cut })
                }
            }
        });
    }
}

impl hyper::body::Body for Tapped {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.0).poll_frame(cx));
        if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
            let mut taken = self.1.lock();
            taken.hash.update(data);
            taken.bytes += data.len() as u64;
            if let Some(start) = &mut taken.start {
                start.extend(&data[..data.len().min(MAX_CAPTURED_BYTES - start.len())]);
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
