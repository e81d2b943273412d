//! What every service shares, and the CLI with them.

pub mod access;
pub mod approval;
pub mod authority;
pub mod certificate;
pub mod checkpoint;
pub mod config;
pub mod cosignature;
pub mod feed;
pub mod files;
pub mod home;
pub mod journal;
pub mod keys;
pub mod link;
pub mod live_runs;
pub mod metrics;
pub mod net;
mod node;
pub mod order_journal;
pub mod orders;
pub mod package;
pub mod provision;
pub mod recorder;
mod renewal;
pub mod replicas;
pub mod roster;
pub mod signed_request;
pub mod standing;
pub mod taken;
pub mod telemetry;
pub mod tls;
pub mod trust;
pub mod web;
pub mod webhook;

use std::time::{Duration, Instant};

pub use node::Node;
use tonic::Status;

/// `bytes` random bytes, in hex.
pub fn random_hex(bytes: usize) -> String {
    hex::encode((0..bytes).map(|_| rand::random()).collect::<Vec<u8>>())
}

/// Milliseconds since `start`, to the microsecond.
pub fn ms_since(start: Instant) -> f64 {
    start.elapsed().as_micros() as f64 / 1000.0
}

/// Bounds a call, its connecting included.
pub async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<tonic::Response<T>, Status>>,
) -> Result<T, Status> {
    match tokio::time::timeout(limit, call).await {
        Ok(response) => response.map(tonic::Response::into_inner),
        Err(_) => Err(Status::deadline_exceeded(format!("no answer within {limit:.1?}"))),
    }
}
