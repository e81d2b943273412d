//! Searches a run's grants for the host's Unix sockets, on kernels whose Landlock cannot deny the
//! connection itself.

use std::{
    collections::HashMap,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use rustix::fs::Access;
use walkdir::WalkDir;

use super::View;

const SEARCH_LIMIT: Duration = Duration::from_secs(60);
const FIX: &str = "Grant less, or use a kernel whose Landlock can deny sockets (ABI 9)";

/// A toolchain has very many files and no sockets, so one search of it stands for this long.
const TOOLS_SEARCH_LIFE: Duration = Duration::from_secs(600);

/// When each of the user's tools was last searched.
pub type SearchedTools = Mutex<HashMap<PathBuf, Instant>>;

impl View {
    /// Leaves out what `searched` shows: a tool server shares that with its run.
    pub fn refuse_host_sockets(
        &self,
        searched: Option<&View>,
        tools: &SearchedTools,
    ) -> Result<()> {
        tools.lock().retain(|_, searched| searched.elapsed() < TOOLS_SEARCH_LIFE);
        let deadline = Instant::now() + SEARCH_LIMIT;
        let new = |grant: &&Path| !searched.is_some_and(|view| view.shows(grant));
        for grant in self.grants().map(|(grant, _)| grant).filter(new) {
            let is_tool = self.tools.contains(grant);
            // Nix stores no sockets, and has far too many files.
            if grant == Path::new("/nix/store") || is_tool && tools.lock().contains_key(grant) {
                continue;
            }
            // What is mounted further in is either hidden, or a grant with a turn of its own.
            let own = |entry: &walkdir::DirEntry| {
                entry.depth() == 0 || !self.places.contains_key(entry.path())
            };
            for entry in WalkDir::new(grant).into_iter().filter_entry(own) {
                ensure!(
                    Instant::now() < deadline,
                    "the grants hold too many files to search for sockets. {FIX}"
                );
                let enterable = |path: &&Path| rustix::fs::access(*path, Access::EXEC_OK).is_ok();
                match entry {
                    Ok(entry) if entry.file_type().is_socket() => {
                        bail!(
                            "{} is a socket, which would be a third door. {FIX}",
                            entry.path().display()
                        )
                    }
                    Err(error) if error.path().filter(enterable).is_some() => {
                        bail!(
                            "a folder can be entered but not searched for sockets ({error}). {FIX}"
                        )
                    }
                    _ => {}
                }
            }
            if is_tool {
                tools.lock().insert(grant.into(), Instant::now());
            }
        }
        Ok(())
    }
}
