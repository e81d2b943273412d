//! Reads a request's body within a run's share of the gateway's memory. Parsed JSON can take hundreds
//! of times the room of its text, and none of that counts against the run's own limit.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use redoubt_gate::unheld_timeout;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub const MAX_BODY_BYTES: usize = 4 << 20;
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

    /// Waits for room before it reads.
    pub async fn read(&self, body: Incoming) -> Result<(Bytes, Ticket), Refusal> {
        let ticket = self.ticket(body.size_hint().upper()).await?;
        let bytes =
            match unheld_timeout(BODY_LIMIT, Limited::new(body, MAX_BODY_BYTES).collect()).await {
                Some(Ok(collected)) => collected.to_bytes(),
                Some(Err(error)) if error.is::<LengthLimitError>() => return Err(too_long()),
                _ => return Err(broken()),
            };
        ticket.lighten(bytes.len() as u64);
        check(&bytes).map(|()| (bytes, ticket))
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
