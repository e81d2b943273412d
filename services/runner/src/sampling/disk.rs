//! How much a run's writable folders on the host have grown.

use std::{collections::HashSet, io::ErrorKind, os::unix::fs::MetadataExt, path::PathBuf};

use walkdir::WalkDir;

/// An empty file takes no block, and still takes an inode and an entry.
const LEAST_FILE_BYTES: u64 = 256;

pub struct Disk {
    folders: Vec<PathBuf>,
    at_start: Measured,
}

#[derive(Default)]
struct Measured {
    bytes: u64,
    unreadable: usize,
    /// Those of them that are the runner's own, and so a run's to open and close again.
    closed: usize,
}

fn measure(folders: &[PathBuf]) -> Measured {
    let (mut measured, mut linked) = (Measured::default(), HashSet::new());
    for entry in folders.iter().flat_map(|folder| WalkDir::new(folder).follow_root_links(false)) {
        match entry.and_then(|it| it.metadata()) {
            Ok(file)
                if file.is_file()
                    && file.nlink() > 1
                    && !linked.insert((file.dev(), file.ino())) =>
            {
                measured.bytes += LEAST_FILE_BYTES
            }
            Ok(file) => measured.bytes += (file.blocks() * 512).max(LEAST_FILE_BYTES),
            // It was removed, or replaced, while it was being looked at.
            Err(error)
                if error.io_error().is_some_and(|it| {
                    matches!(it.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
                }) => {}
            Err(error) => {
                let owner =
                    error.path().and_then(|it| it.symlink_metadata().ok()).map(|it| it.uid());
                measured.unreadable += 1;
                measured.closed += usize::from(owner == Some(rustix::process::geteuid().as_raw()));
            }
        }
    }
    measured
}

impl Disk {
    pub fn starting_now(mut folders: Vec<PathBuf>) -> Self {
        folders.sort();
        folders.dedup_by(|inner, outer| inner.starts_with(outer));
        Self { at_start: measure(&folders), folders }
    }

    /// A run could otherwise hide what it writes in a folder that it has closed.
    pub fn growth(&self) -> Result<u64, String> {
        let now = measure(&self.folders);
        if now.closed > 0 || now.unreadable > self.at_start.unreadable {
            return Err("it may write to a folder that the runner cannot read".into());
        }
        Ok(now.bytes.saturating_sub(self.at_start.bytes))
    }
}
