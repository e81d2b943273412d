//! Brings what is kept for undo to the disk. A sync before each change would cost a run more than the
//! change itself, so this follows close behind.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt, sync::Arc, time::Duration};

use redoubt_workspace::{journal::JOURNAL, tree};
use rustix::fs::OFlags;

use super::Store;
use crate::{run::Run, runs::Runs};

const INTERVAL: Duration = Duration::from_millis(500);

impl Store {
    /// Of what has changed since a second. Says whether its guards have written anything at all.
    pub(super) fn sync(&self, since: i64) -> bool {
        let has_lines = |guard: &String| {
            fs::metadata(self.folder.join(guard).join(JOURNAL)).is_ok_and(|it| it.len() > 0)
        };
        if !self.guards().iter().any(has_lines) {
            return false;
        }
        // The run's terms come first, and a journal after the content that it points to.
        let entries = walkdir::WalkDir::new(&self.folder)
            .sort_by_key(|it| (it.file_type().is_dir(), it.file_name() == JOURNAL));
        let is_due = |it: &fs::Metadata| (it.is_file() || it.is_dir()) && it.ctime() >= since;
        for entry in
            entries.into_iter().flatten().filter(|it| it.metadata().is_ok_and(|it| is_due(&it)))
        {
            // The run may have closed or removed a stand-in.
            let synced = tree::open(entry.path(), OFlags::RDONLY).map(rustix::fs::fsync);
            if let Ok(Err(error)) = synced {
                tracing::error!("{} may not outlast a power cut: {error}", entry.path().display());
            }
        }
        true
    }
}

pub fn sync_for_ever(runs: &Runs) {
    let mut synced = HashMap::<String, i64>::new();
    loop {
        std::thread::sleep(INTERVAL);
        // The clock that stamps files is a little behind.
        let now = jiff::Timestamp::now().as_second() - 1;
        let sync = |run: &Arc<Run>| {
            let since = synced.get(&run.id).map_or(0, |it| now.min(*it));
            run.store.as_ref()?.sync(since).then(|| (run.id.clone(), now))
        };
        synced = runs.live().iter().filter_map(sync).collect();
    }
}
