//! A folder becomes a bare repository once it has `HEAD` and `objects`, and git then obeys the config
//! and the hooks that were put there while it was an ordinary one.

use std::{
    fs, io,
    os::fd::OwnedFd,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use redoubt_workspace::{Class, git_config, is_git_folder, mask::MAX_BYTES, tree::read_start};
use rustix::{
    fs::{FileType, FlockOperation},
    io::Errno,
};

use super::{fail, locate::Spot, workspace::Workspace};

const MARKS: [&str; 2] = ["HEAD", "objects"];
const OBEYED: [&str; 5] = ["branches", "config", "hooks", "info", "remotes"];
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Keeps one sandbox from making a folder a repository while another writes its config.
pub struct Lock {
    file: OwnedFd,
    is_taken: bool,
}

impl Lock {
    pub fn new(file: OwnedFd) -> Self {
        Self { file, is_taken: false }
    }

    pub fn take_for(&mut self, path: &Path, grant: &Path) -> io::Result<()> {
        let inside =
            path.as_os_str().as_encoded_bytes().get(grant.as_os_str().len()..).unwrap_or_default();
        let mut above = &b""[..];
        let is_contested = inside.split(|byte| *byte == b'/').any(|name| {
            std::mem::replace(&mut above, name) != b".git"
                && MARKS.iter().chain(&OBEYED).any(|own| name.eq_ignore_ascii_case(own.as_bytes()))
        });
        let mut deadline = None;
        while is_contested && !self.is_taken {
            match rustix::fs::flock(&self.file, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK)
                    if Instant::now() > *deadline.get_or_insert(Instant::now() + LOCK_PATIENCE) =>
                {
                    return fail(Errno::BUSY);
                }
                Err(Errno::WOULDBLOCK) => thread::sleep(Duration::from_micros(50)),
                taken => self.is_taken = taken.map(|()| true)?,
            }
        }
        Ok(())
    }

    pub fn release(&mut self) {
        if std::mem::take(&mut self.is_taken) {
            let _ = rustix::fs::flock(&self.file, FlockOperation::Unlock);
        }
    }
}

/// Whether `folder` is missing, or is no link and has only such names.
fn has_only(folder: &Path, is_harmless: impl Fn(&str) -> bool) -> bool {
    match folder.symlink_metadata() {
        Ok(own) if own.is_dir() => fs::read_dir(folder).is_ok_and(|mut entries| {
            entries.all(|it| {
                it.is_ok_and(|it| is_harmless(&it.file_name().to_string_lossy().to_lowercase()))
            })
        }),
        found => found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound),
    }
}

impl Workspace {
    /// Refuses a name that would make its folder a repository that runs something.
    pub fn refuse_new_repository(&mut self, spot: &Spot, class: &Class) -> io::Result<()> {
        let Some(folder) = spot
            .path
            .parent()
            .filter(|_| MARKS.iter().any(|it| spot.name.eq_ignore_ascii_case(it)))
        else {
            return Ok(());
        };
        let is_there = |mark: &&str| {
            spot.name.eq_ignore_ascii_case(mark) || folder.join(mark).symlink_metadata().is_ok()
        };
        if is_git_folder(folder) || !MARKS.iter().all(is_there) || class.protects_beneath() {
            return Ok(());
        }
        let is_bare = has_only(&folder.join("hooks"), |name| name.ends_with(".sample"))
            && has_only(&folder.join("info"), |name| name != "attributes")
            && ["branches", "remotes"].iter().all(|it| has_only(&folder.join(it), |_| false));
        let config = Spot::at(&folder.join("config"))?;
        let text = match config.stamp() {
            None if is_bare => return Ok(()),
            Some(it) if is_bare && it.kind() == FileType::RegularFile && it.size <= MAX_BYTES => {
                read_start(&config.path, MAX_BYTES)
            }
            _ => None,
        };
        let runs_nothing = |text: &Vec<u8>| {
            git_config::parse(text).is_some_and(|all| all.iter().all(|it| it.runs_nothing()))
        };
        // A descriptor that was kept open, or another name, still leads to the file that it was.
        let (text, mode) =
            (text.filter(runs_nothing).ok_or(Errno::PERM)?, config.stamp().map_or(0, |it| it.mode));
        if self.replace_real(&config, mode, |_| Some(text))? { Ok(()) } else { fail(Errno::PERM) }
    }
}
