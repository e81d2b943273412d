//! Opening a named pipe waits for its other end, and the guard must not.

use std::{io, os::fd::OwnedFd};

use redoubt_workspace::tree::by_descriptor;
use rustix::{
    event::{PollFd, PollFlags},
    fs::{Mode, OFlags},
    io::Errno,
    pipe::SpliceFlags,
};

use super::{
    Answer, Guard,
    caller::{Caller, status},
    chores::Chore,
    open::as_asked,
};
use crate::sys;

/// The kernel's own code for a call that a signal's handler decides whether to begin again.
const RESTART: i32 = 512;

pub struct Waiting {
    id: u64,
    thread: i32,
    flags: OFlags,
    /// For a reader its open end, and for a writer only the path.
    pipe: OwnedFd,
    had_a_signal: bool,
}

fn has_had_a_writer(reader: &OwnedFd) -> io::Result<bool> {
    let mut polled = [PollFd::new(reader, PollFlags::IN)];
    if rustix::event::poll(&mut polled, Some(&Default::default()))? > 0 {
        return Ok(true);
    }
    // An empty pipe is at its end if it has no writer.
    let (_unread, sink) = io::pipe()?;
    Ok(rustix::pipe::tee(reader, sink, 1, SpliceFlags::NONBLOCK) != Ok(0))
}

fn reopen(pinned: &OwnedFd, access: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(
        by_descriptor(pinned),
        access | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

impl Waiting {
    fn opened(&self) -> io::Result<Option<OwnedFd>> {
        if !self.flags.contains(OFlags::WRONLY) {
            return has_had_a_writer(&self.pipe)?.then(|| self.pipe.try_clone()).transpose();
        }
        match reopen(&self.pipe, OFlags::WRONLY) {
            Err(Errno::NXIO) => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }

    fn has_a_signal(&self) -> bool {
        let set = |field| status(self.thread, field, 16).unwrap_or_default();
        (set("SigPnd:") | set("ShdPnd:")) & !set("SigBlk:") != 0
    }
}

impl Guard {
    pub(super) fn open_pipe(
        &mut self,
        caller: &Caller,
        pinned: OwnedFd,
        flags: OFlags,
    ) -> io::Result<Answer> {
        let pipe =
            if flags.contains(OFlags::WRONLY) { pinned } else { reopen(&pinned, OFlags::RDONLY)? };
        let waiting =
            Waiting { id: caller.id, thread: caller.thread, flags, pipe, had_a_signal: false };
        if let Some(file) = waiting.opened()? {
            return as_asked(file, flags);
        }
        self.workspace.chores.add(Chore::Pipe(waiting));
        Ok(Answer::Later)
    }

    /// Gives it back if it must wait on.
    pub(super) fn look_at_pipe(&self, mut waiting: Waiting) -> Option<Waiting> {
        if !sys::is_waiting(std::os::fd::AsFd::as_fd(&self.listener), waiting.id) {
            return None;
        }
        let answer = match waiting.opened().transpose() {
            Some(opened) => opened.and_then(|file| as_asked(file, waiting.flags)),
            None => {
                // Another of its threads would have taken a signal by the second look.
                let has_one = waiting.has_a_signal();
                if !(std::mem::replace(&mut waiting.had_a_signal, has_one) && has_one) {
                    return Some(waiting);
                }
                Err(io::Error::from_raw_os_error(RESTART))
            }
        };
        self.send(waiting.id, answer, None);
        None
    }
}
