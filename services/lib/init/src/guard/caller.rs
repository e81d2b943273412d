//! The thread whose call the guard is making: its memory, and what `/proc` says of it.

use std::{fs, io, os::fd::OwnedFd, path::PathBuf};

use rustix::{
    fs::Mode,
    io::Errno,
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use super::fail;
use crate::sys;

const MAX_PATH_BYTES: usize = 4096;
const PAGE_BYTES: usize = 4096;
/// Most paths are shorter.
const FIRST_READ_BYTES: usize = 256;

pub struct Caller {
    pub id: u64,
    pub thread: i32,
    pub number: i64,
    pub args: [u64; 6],
}

/// A field of a thread's `status`.
pub fn status(thread: i32, field: &str, radix: u32) -> io::Result<u64> {
    let status = fs::read(format!("/proc/{thread}/status"))?;
    let value = |line: &[u8]| {
        let value = str::from_utf8(line.strip_prefix(field.as_bytes())?).ok()?;
        u64::from_str_radix(value.trim(), radix).ok()
    };
    Ok(status.split(|byte| *byte == b'\n').find_map(value).ok_or(Errno::SRCH)?)
}

impl Caller {
    pub fn new(call: libc::seccomp_notif) -> Self {
        Self {
            id: call.id,
            thread: call.pid as i32,
            number: call.data.nr.into(),
            args: call.data.args,
        }
    }

    pub fn process(&self) -> io::Result<i32> {
        status(self.thread, "Tgid:", 10).map(|id| id as i32)
    }

    /// The very file that one of its descriptors has open.
    pub fn descriptor(&self, number: i32) -> io::Result<OwnedFd> {
        let process =
            pidfd_open(Pid::from_raw(self.process()?).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        Ok(pidfd_getfd(process, number, PidfdGetfdFlags::empty())?)
    }

    pub fn read(&self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        match length == 0 || sys::read_memory(self.thread, address, &mut bytes)? == length {
            true => Ok(bytes),
            false => fail(Errno::FAULT),
        }
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        match sys::write_memory(self.thread, address, bytes)? == bytes.len() {
            true => Ok(()),
            false => fail(Errno::FAULT),
        }
    }

    /// The bytes before the next zero. The page after them need not be there.
    pub fn text(&self, address: u64) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < MAX_PATH_BYTES {
            let next = address.wrapping_add(text.len() as u64);
            let in_page = PAGE_BYTES - next as usize % PAGE_BYTES;
            let most = if text.is_empty() { FIRST_READ_BYTES } else { MAX_PATH_BYTES - text.len() };
            let piece = self.read(next, in_page.min(most))?;
            let end = piece.iter().position(|byte| *byte == 0);
            text.extend(&piece[..end.unwrap_or(piece.len())]);
            if end.is_some() {
                return Ok(text);
            }
        }
        fail(Errno::NAMETOOLONG)
    }

    /// The link in `/proc` to one of its descriptors, or to its working directory.
    pub fn link_to(&self, descriptor: i32) -> PathBuf {
        match descriptor {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.thread).into(),
            _ => format!("/proc/{}/fd/{descriptor}", self.thread).into(),
        }
    }

    /// What `/dev/tty` is to it.
    pub fn terminal(&self) -> io::Result<PathBuf> {
        let stat = fs::read(format!("/proc/{}/stat", self.thread))?;
        let stat = String::from_utf8_lossy(&stat);
        let device =
            stat.rsplit(')').next().and_then(|it| it.split_whitespace().nth(4)?.parse().ok());
        let device: u64 = device.filter(|it| *it != 0).ok_or(Errno::NXIO)?;
        Ok(format!("/dev/pts/{}", rustix::fs::minor(device)).into())
    }

    /// Until the guard has taken a call, a signal can interrupt it, as none can an `open` or a `stat`
    /// outside. Shells catch SIGCHLD without asking for calls to be begun again, so that is added.
    pub fn restart_after_signal(&self, action: u64) {
        let flags = action.wrapping_add(size_of::<usize>() as u64);
        if action != 0
            && let Ok(Ok(own)) = self.read(flags, size_of::<u32>()).map(TryInto::try_into)
        {
            let _ = self
                .write(flags, &(u32::from_ne_bytes(own) | libc::SA_RESTART as u32).to_ne_bytes());
        }
    }
}

/// Keeps the guard's umask that of its caller.
pub struct Umask {
    own: u32,
    /// Until some process has asked for another, all have the first.
    may_differ: bool,
    of_thread: Option<i32>,
}

impl Umask {
    pub fn new(own: u32) -> Self {
        Self { own, may_differ: false, of_thread: None }
    }

    pub fn forget(&mut self) {
        (self.may_differ, self.of_thread) = (true, None);
    }

    /// Gives the mode that a file made with `mode` gets.
    pub fn adopt(&mut self, caller: &Caller, mode: u32) -> io::Result<u32> {
        if self.may_differ && self.of_thread != Some(caller.thread) {
            self.own = status(caller.thread, "Umask:", 8)? as u32;
            rustix::process::umask(Mode::from_raw_mode(self.own));
            self.of_thread = Some(caller.thread);
        }
        Ok(mode & 0o777 & !self.own)
    }
}
