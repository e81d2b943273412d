//! The replicas of a service, any one of which can answer.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tonic::{Code, Response, Status, transport::Channel};

use crate::within;

/// Clones stay with the same replica.
#[derive(Clone)]
pub struct Replicas {
    channels: Arc<[Channel]>,
    current: Arc<AtomicUsize>,
}

/// Whether a call failed for want of an answer, and not by one.
pub fn is_silence(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::Unavailable | Code::DeadlineExceeded | Code::Unknown | Code::Cancelled
    )
}

impl Replicas {
    /// Starts at the one with the number `first`, counted round the list.
    pub fn new(channels: Vec<Channel>, first: usize) -> Self {
        Self { channels: channels.into(), current: Arc::new(AtomicUsize::new(first)) }
    }

    /// The one that answered last, with its place in the list.
    pub fn current(&self) -> Option<(usize, Channel)> {
        let place = self.current.load(Relaxed).checked_rem(self.channels.len())?;
        Some((place, self.channels[place].clone()))
    }

    /// As `call`, with a copy of `request` for each replica that is asked.
    pub async fn send<R: Clone, T, F>(
        &self,
        limit: Duration,
        request: &R,
        call: impl Fn(Channel, R) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.call(limit, |channel| call(channel, request.clone())).await
    }

    /// Asks the replica that answered last, and on silence each other in turn, all within `limit`.
    /// So the call must be one that does no harm if it is made twice.
    pub async fn call<T, F>(
        &self,
        limit: Duration,
        call: impl Fn(Channel) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (first, count) = (self.current.load(Relaxed), self.channels.len());
        let mut answer = Err(Status::unavailable("there is no replica to ask"));
        for place in (0..count).map(|step| (first % count + step) % count) {
            answer = within(limit / count as u32, call(self.channels[place].clone())).await;
            if !answer.as_ref().is_err_and(is_silence) {
                self.current.store(place, Relaxed);
                break;
            }
        }
        answer
    }
}
