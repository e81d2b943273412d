//! Reads a request's body within a run's share of the gateway's memory. Parsed JSON can take hundreds
//! of times the room of its text, and none of that counts against the run's own limit.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use redoubt_gate::unheld_timeout;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::request_id::IdFinder;

pub const MAX_BODY_BYTES: usize = 4 << 20;
/// A longer body is read this far, so that its sender gets to read the refusal.
const MAX_DISCARDED_BYTES: usize = 256 << 20;
const MAX_VALUES: usize = 50_000;
const BODY_LIMIT: Duration = Duration::from_secs(120);
/// A run's requests in flight weigh this much together. Each weighs its length, within these two.
const SHARE_BYTES: usize = 1 << 20;
const LIGHTEST: u64 = 1 << 10;
const HEAVIEST: u64 = 128 << 10;

pub struct Intake(Arc<Semaphore>);

/// The status that HTTP gives a request which is not taken in, and the reason.
pub type Refusal = (StatusCode, String);

/// Travels with a request, and holds its room until the last work on it is done.
#[derive(Clone)]
pub struct Ticket(Arc<(parking_lot::Mutex<OwnedSemaphorePermit>, AtomicBool)>);

impl Ticket {
    /// Says that the request has gone to the gate, which records it.
    pub fn punch(&self) {
        self.0.1.store(true, Relaxed);
    }

    /// Gives back the room that a request of `length` turns out not to need.
    pub fn lighten(&self, length: u64) {
        let mut room = self.0.0.lock();
        let spare = room.num_permits().saturating_sub(length.clamp(LIGHTEST, HEAVIEST) as usize);
        drop(room.split(spare));
    }

    pub fn is_punched(&self) -> bool {
        self.0.1.load(Relaxed)
    }
}

impl Intake {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(SHARE_BYTES)))
    }

    pub async fn ticket(&self, length: Option<u64>) -> Result<Ticket, Refusal> {
        let weight = length.unwrap_or(HEAVIEST).clamp(LIGHTEST, HEAVIEST);
        let room = self.0.clone().acquire_many_owned(weight as u32).await.map_err(|_| broken())?;
        Ok(Ticket(Arc::new((room.into(), AtomicBool::new(false)))))
    }

    /// Waits for room before it reads. A refusal comes with the request's id.
    pub async fn read(&self, mut body: Incoming) -> Result<(Bytes, Ticket), (Refusal, Value)> {
        let ticket = self.ticket(body.size_hint().upper()).await.map_err(|it| (it, Value::Null))?;
        let (mut bytes, mut length, mut finder) = (BytesMut::new(), 0, None);
        let collect = async {
            while length < MAX_DISCARDED_BYTES
                && let Some(frame) = body.frame().await
            {
                let data = frame.ok()?.into_data().unwrap_or_default();
                length += data.len();
                if length <= MAX_BODY_BYTES {
                    bytes.extend_from_slice(&data);
                } else {
                    finder
                        .get_or_insert_with(|| IdFinder::of(&std::mem::take(&mut bytes)))
                        .feed(&data);
                }
            }
            Some(())
        };
        let is_whole = unheld_timeout(BODY_LIMIT, collect).await.flatten().is_some();
        if let Some(finder) = finder {
            return Err((too_long(), finder.id()));
        }
        ticket.lighten(length as u64);
        let checked = if is_whole { check(&bytes) } else { Err(broken()) };
        checked.map_err(|refusal| (refusal, IdFinder::of(&bytes).id()))?;
        Ok((bytes.freeze(), ticket))
    }
}

fn too_large(what: String) -> Refusal {
    (
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("a request holds at most {what}; pass large data in a file"),
    )
}

pub fn too_long() -> Refusal {
    too_large(format!("{} MiB", MAX_BODY_BYTES >> 20))
}

fn broken() -> Refusal {
    (StatusCode::BAD_REQUEST, "the request's body did not arrive".to_owned())
}

/// Before JSON is parsed, however it came.
pub fn check(json: &[u8]) -> Result<(), Refusal> {
    if redoubt_model::json::values(json) > MAX_VALUES {
        return Err(too_large(format!("{MAX_VALUES} JSON values")));
    }
    if redoubt_model::json::has_duplicate_key(json) {
        let reason = "a key stands twice in one JSON object, which readers resolve differently; send it once";
        return Err((StatusCode::BAD_REQUEST, reason.into()));
    }
    Ok(())
}
