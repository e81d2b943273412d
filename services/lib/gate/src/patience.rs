//! A deadline that a hold does not use up.

use std::time::Duration;

/// `None` if `work` has not finished after `limit`. It counts one-second waits and not time, so under
/// a permit, which is not polled during a hold, a hold of any length costs at most a second.
pub async fn unheld_timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let waits = async {
        for _ in 0..limit.as_secs() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Some(done),
        () = waits => None,
    }
}
