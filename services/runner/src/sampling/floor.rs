//! Ends a run before it fills a disk, whatever its limits are.

use std::{
    future::pending,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use redoubt_init::protocol::disk_floor;
use redoubt_model::amount::Size;

use crate::run::{Cause, Run};

/// No disk is taken to fill faster.
const BYTES_A_SECOND: f64 = 4e9;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// A run that has written nothing for this long is not the one that is filling the disk.
const IDLE: Duration = Duration::from_secs(2);

/// The bytes that are free, and the disk's size. `None` for one that does not say.
fn room(folder: &PathBuf) -> Option<(u64, u64)> {
    let disk = rustix::fs::statvfs(folder).ok().filter(|it| it.f_blocks > 0)?;
    Some((disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize))
}

fn may_be_writing(run: &Run) -> bool {
    let last = run
        .store
        .as_ref()
        .filter(|_| run.view.has_guard() && !run.has_private_copy())
        .and_then(|it| it.last_written());
    last.is_none_or(|it| SystemTime::now().duration_since(it).unwrap_or_default() < IDLE)
}

pub async fn reached(run: &Run) -> Cause {
    let mut folders = run.view.written_on_the_host();
    if folders.is_empty() {
        return pending().await;
    }
    folders.extend(run.store.iter().map(|it| it.folder.clone()));
    // On a disk that is nearly full already, a run may still take half of what is left.
    let floor = |folder: PathBuf| {
        room(&folder).map(|(free, size)| (disk_floor(size).min(free / 2), folder))
    };
    let floors = Vec::from_iter(folders.into_iter().filter_map(floor));
    loop {
        let mut nearest = u64::MAX;
        for (floor, folder) in &floors {
            let Some((free, _)) = room(folder) else { continue };
            if free < floor / 2 || free < *floor && may_be_writing(run) {
                let (free, folder) = (Size(free).roughly(), folder.display());
                let reason = format!(
                    "the run was ended, since only {free} was left on the disk of {folder}; free some space"
                );
                return Cause::Limit { key: "disk", reason };
            }
            nearest = nearest.min(free.saturating_sub(*floor));
        }
        let interval = Duration::from_secs_f64(nearest as f64 / BYTES_A_SECOND);
        tokio::time::sleep(interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)).await;
    }
}
