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

/// Travels with a request, and holds its room until the last work on it is done.
#[derive(Clone)]
pub struct Ticket(Arc<(OwnedSemaphorePermit, AtomicBool)>);

impl Ticket {
    /// Says that the request has gone to the gate, which records it.
    pub fn punch(&self) {
        self.0.1.store(true, Relaxed);
    }

    pub fn is_punched(&self) -> bool {
        self.0.1.load(Relaxed)
    }
}

impl Intake {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(SHARE_BYTES)))
    }

    /// Waits for room before it reads.
    pub async fn read(&self, body: Incoming) -> Result<(Bytes, Ticket), (StatusCode, String)> {
        let too_large = |what: String| {
            (
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a request holds at most {what}; pass large data in a file"),
            )
        };
        let broken = || (StatusCode::BAD_REQUEST, "the request's body did not arrive".to_owned());
        let weight = body.size_hint().upper().unwrap_or(HEAVIEST).clamp(LIGHTEST, HEAVIEST);
        let room = self.0.clone().acquire_many_owned(weight as u32).await.map_err(|_| broken())?;
        let bytes =
            match unheld_timeout(BODY_LIMIT, Limited::new(body, MAX_BODY_BYTES).collect()).await {
                Some(Ok(collected)) => collected.to_bytes(),
                Some(Err(error)) if error.is::<LengthLimitError>() => {
                    return Err(too_large(format!("{} MiB", MAX_BODY_BYTES >> 20)));
                }
                _ => return Err(broken()),
            };
        if values(&bytes) > MAX_VALUES {
            return Err(too_large(format!("{MAX_VALUES} JSON values")));
        }
        if redoubt_model::json::has_duplicate_key(&bytes) {
            let reason = "a key stands twice in one JSON object, which readers resolve differently; send it once";
            return Err((StatusCode::BAD_REQUEST, reason.into()));
        }
        Ok((bytes, Ticket(Arc::new((room, AtomicBool::new(false))))))
    }
}

/// At least as many as parsing would make, found without making any.
fn values(json: &[u8]) -> usize {
    let (mut count, mut in_string, mut escaped) = (1, false, false);
    for byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            b'[' | b'{' | b',' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    #[test]
    fn counts_values_and_not_the_punctuation_in_strings() {
        assert_eq!(super::values(br#"{"a": [1, 2], "b": "\",[{\\", "c": 3}"#), 6);
    }
}
