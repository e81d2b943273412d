//! Copies the queue to disk, on a thread of its own. A slow disk then delays nothing but that copy.

use std::{
    sync::{Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use redoubt_model::record::Record;

use super::Shared;
use crate::journal::Journal;

/// Delivered records stay in the file up to about this size. Resending them does no harm.
const SLACK_BYTES: u64 = 1 << 20;
/// And for this long, since an erasure does not reach them here.
const SLACK_TIME: Duration = Duration::from_secs(5);

/// `saved` is how many records the file has already. It goes on each time that its thread is unparked.
pub(super) fn save_for_ever(
    shared: Weak<Shared>,
    mut journal: Journal<Record>,
    mut saved: u64,
    mut is_damaged: bool,
) {
    // How many records had been delivered when the file was last written anew, and when that was.
    let mut cleared = (0, Instant::now());
    loop {
        std::thread::park_timeout(SLACK_TIME);
        let Some(shared) = shared.upgrade() else { return };
        let delivered = shared.progress.borrow().delivered;
        let (is_closing, spool) = (shared.is_closing.load(Relaxed), shared.spool.lock());
        let starts_anew = std::mem::take(&mut is_damaged)
            || is_closing
            || delivered > cleared.0
                && cleared.1.elapsed() >= SLACK_TIME
                && shared.reachable.load(Relaxed)
            || journal.bytes() > SLACK_BYTES + 4 * spool.bytes() as u64;
        let (all, new) = (starts_anew.then(|| spool.after(0)), spool.after(saved));
        saved = spool.pushed();
        drop(spool);
        let rewritten = all.map(|all| journal.rewrite(all.iter().map(|record| &**record)));
        if starts_anew {
            cleared = (delivered, Instant::now());
        }
        if let Some(Err(error)) = &rewritten {
            tracing::error!("{error:#}");
        }
        if !matches!(rewritten, Some(Ok(())))
            && let Err(error) = new.iter().try_for_each(|record| journal.write(record).map(drop))
        {
            tracing::error!("records wait in memory only: {error}");
        }
        shared.progress.send_modify(|progress| {
            progress.saved = saved;
            progress.is_closed |= is_closing;
        });
        if !shared.reachable.load(Relaxed) {
            let _ = journal.sync();
        }
    }
}
