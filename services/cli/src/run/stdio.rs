//! This process's own input, output and terminal.

use std::{
    io::{self, IsTerminal},
    os::fd::BorrowedFd,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use nix::unistd::{Pid, getpgrp, getsid, tcgetpgrp};
use redoubt_proto::{End, LaunchInput, Output, Terminal, launch_input::Kind};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::Signal,
    stdio::{stderr, stdin, stdout},
    termios::{self, OptionalActions, Termios},
};
use tokio::sync::mpsc;

use super::{clipboard::Filter, screen::Screen};

const RESTORE_LIMIT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// The id of a group or a session whose leader is outside this PID namespace, or that has none.
const UNSEEN: Pid = Pid::from_raw(0);
const CTRL_C: u8 = 3;

/// Whether Ctrl-C has gone to the workload's own terminal, and so not to the rest of this job.
static PASSED_CTRL_C: AtomicBool = AtomicBool::new(false);

/// Reading a terminal from the background, or changing its modes, would stop this process.
fn in_background() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != getpgrp())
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

/// While it lives, every key goes to the workload's terminal as typed, Ctrl-C included. However the
/// run ends, dropping it gives the terminal back as it was.
pub struct RawTerminal {
    before: Termios,
    pub screen: Screen,
}

fn enter_raw_mode() -> io::Result<Termios> {
    let before = termios::tcgetattr(stdin())?;
    let mut raw = before.clone();
    raw.make_raw();
    termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
    Ok(before)
}

impl RawTerminal {
    pub fn enter() -> io::Result<Self> {
        Ok(Self { before: enter_raw_mode()?, screen: Screen::default() })
    }

    fn give_back(&self) {
        let undoing = self.screen.undoing();
        // A terminal that has stopped reading must not keep this process from ending.
        let mut output = [PollFd::from_borrowed_fd(stdout(), PollFlags::OUT)];
        if poll(&mut output, Some(&RESTORE_LIMIT)).is_ok_and(|ready| ready > 0) {
            let _ = rustix::io::write(stdout(), undoing.as_bytes());
        }
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.before);
    }

    /// Stops this process's job as Ctrl-Z would have, and returns once the job has the terminal again.
    /// Where no shell could continue the job, the kernel does not stop it.
    pub fn suspend(&mut self) -> io::Result<()> {
        self.give_back();
        rustix::process::kill_current_process_group(Signal::TSTP)?;
        // After `bg` this stops the job again, so that the shell's own modes are not taken for the user's.
        termios::tcdrain(stdin())?;
        self.before = enter_raw_mode()?;
        Ok(())
    }

    pub fn set_modes_again(&self) -> io::Result<()> {
        write_blocking(stdout(), self.screen.redoing().as_bytes())
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        self.give_back();
    }
}

/// Whether this process is in a job that a shell has started, and could continue. An unseen group is
/// taken for one, or Ctrl-Z would stop this process and leave the workload running.
pub fn is_a_job() -> bool {
    let group = getpgrp();
    group == UNSEEN || getsid(None).is_ok_and(|leader| leader != group)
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

/// A shell leaves its loop or its script at Ctrl-C only if it hears the signal and its command dies of
/// it. `signalled` is whether this process has had SIGINT. Returns if the terminal was not the cause.
pub fn die_of_ctrl_c(signalled: bool) -> io::Result<()> {
    let has_terminal = |fd| tcgetpgrp(fd).is_ok_and(|foreground| foreground == getpgrp());
    let passed = PASSED_CTRL_C.load(Relaxed);
    if (passed || signalled) && [stdin(), stdout(), stderr()].into_iter().any(has_terminal) {
        if passed {
            rustix::process::kill_current_process_group(Signal::INT)?;
        }
        signal_hook::low_level::emulate_default_handler(Signal::INT.as_raw())?;
    }
    Ok(())
}

pub fn forward_input(to: mpsc::Sender<LaunchInput>, is_raw: bool) {
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        let read = |buffer: &mut [u8]| {
            while in_background() {
                std::thread::sleep(Duration::from_millis(100));
            }
            rustix::io::read(stdin(), buffer)
        };
        while let Ok(length @ 1..) = blocking(stdin(), PollFlags::IN, || read(&mut buffer)) {
            PASSED_CTRL_C.fetch_or(is_raw && buffer[..length].contains(&CTRL_C), Relaxed);
            to.blocking_send(LaunchInput {
                kind: Some(Kind::Stdin(Bytes::copy_from_slice(&buffer[..length]))),
            })
            .ok()?;
        }
        to.blocking_send(LaunchInput { kind: Some(Kind::StdinEnd(End {})) }).ok()
    });
}

fn write_blocking(fd: BorrowedFd<'_>, mut rest: &[u8]) -> io::Result<()> {
    while !rest.is_empty() {
        rest = &rest[blocking(fd, PollFlags::OUT, || rustix::io::write(fd, rest))?..];
    }
    Ok(())
}

/// One for each of standard output and standard error that is a terminal. A pipe or a file gets every byte.
pub struct Filters([Option<Filter>; 2]);

impl Filters {
    pub fn for_terminals() -> Self {
        Self([stdout(), stderr()].map(|fd| fd.is_terminal().then(Filter::default)))
    }

    pub fn clean(&mut self, output: Output) -> Output {
        match &mut self.0[usize::from(output.stderr)] {
            Some(filter) => {
                Output { data: filter.clean(&output.data).into(), stderr: output.stderr }
            }
            None => output,
        }
    }
}

/// Off this thread, so that signals are still passed on while a reader is slow.
pub async fn write_all(output: Output) -> io::Result<()> {
    let fd = if output.stderr { stderr() } else { stdout() };
    tokio::task::spawn_blocking(move || write_blocking(fd, &output.data)).await?
}
