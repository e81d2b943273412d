//! This process's own input, output and terminal.

use std::{
    io::{self, IsTerminal},
    os::fd::BorrowedFd,
    time::Duration,
};

use bytes::Bytes;
use redoubt_proto::{End, LaunchInput, Output, Terminal, launch_input::Kind};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    stdio::{stderr, stdin, stdout},
    termios::{self, OptionalActions, Termios},
};
use tokio::sync::mpsc;

/// Reading a terminal from the background, or changing its modes, would stop this process.
fn in_background() -> bool {
    termios::tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

pub fn errors_go_with_output() -> bool {
    let identity = |fd| rustix::fs::fstat(fd).map(|file| (file.st_dev, file.st_ino));
    identity(stdout()).is_ok_and(|output| Ok(output) == identity(stderr()))
}

/// The workload gets a terminal of its own only if both input and output are one.
pub fn terminal() -> Option<Terminal> {
    let size = termios::tcgetwinsize(stdout())
        .ok()
        .filter(|_| stdin().is_terminal() && !in_background())?;
    Some(Terminal { rows: size.ws_row.into(), columns: size.ws_col.into() })
}

/// While it lives, every key goes to the workload's terminal as typed, Ctrl-C included.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Blocks even on a descriptor that the caller left non-blocking, as Node does.
fn blocking(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut call: impl FnMut() -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match call() {
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&fd, ready)], None),
            Err(Errno::INTR) => {}
            done => return Ok(done?),
        }
    }
}

pub fn forward_input(to: mpsc::Sender<LaunchInput>) {
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        let read = |buffer: &mut [u8]| {
            while in_background() {
                std::thread::sleep(Duration::from_millis(100));
            }
            rustix::io::read(stdin(), buffer)
        };
        while let Ok(length @ 1..) = blocking(stdin(), PollFlags::IN, || read(&mut buffer)) {
            to.blocking_send(LaunchInput {
                kind: Some(Kind::Stdin(Bytes::copy_from_slice(&buffer[..length]))),
            })
            .ok()?;
        }
        to.blocking_send(LaunchInput { kind: Some(Kind::StdinEnd(End {})) }).ok()
    });
}

/// Off this thread, so that signals are still passed on while a reader is slow.
pub async fn write_all(output: Output) -> io::Result<()> {
    let write = move || {
        let (fd, mut rest) = (if output.stderr { stderr() } else { stdout() }, &output.data[..]);
        while !rest.is_empty() {
            rest = &rest[blocking(fd, PollFlags::OUT, || rustix::io::write(fd, rest))?..];
        }
        Ok(())
    };
    tokio::task::spawn_blocking(write).await?
}
