//! The system calls that have no safe wrapper.

mod guard;

use std::{
    io,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::process::CommandExt,
    },
    process::Command,
};

use rustix::{
    process::{Pid, Signal},
    thread::UnshareFlags,
};

pub use self::guard::*;

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Closes whatever the runner inherited from the shell that started it.
pub fn close_from(first: i32) -> io::Result<()> {
    // SAFETY: this runs before anything is opened, so no Rust value owns these descriptors.
    checked(unsafe { libc::syscall(libc::SYS_close_range, first, libc::c_uint::MAX, 0) }).map(drop)
}

pub fn unshare_namespaces(user: bool) -> io::Result<()> {
    let flags =
        if user { UnshareFlags::NEWUSER | UnshareFlags::NEWNS } else { UnshareFlags::NEWNS };
    // SAFETY: the hazard is unsharing the descriptor table, which these flags do not.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Starts a process that only waits to be killed, in a user namespace of its own.
pub fn spawn_in_user_namespace() -> io::Result<Pid> {
    let flags = libc::CLONE_NEWUSER | libc::SIGCHLD;
    // SAFETY: with no stack given this is a fork, and the child makes only raw system calls. It
    // exits by itself in case its parent dies before killing it.
    let pid = unsafe {
        let pid = libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0);
        if pid == 0 {
            libc::sleep(10);
            libc::_exit(0);
        }
        pid
    };
    Pid::from_raw(checked(pid)? as i32).ok_or(io::ErrorKind::InvalidData.into())
}

/// Sets `attributes` on a detached mount and all below it, with an id mapping if one is given.
pub fn set_mount_attributes(
    mount: BorrowedFd<'_>,
    attributes: u64,
    mapping: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let attr = libc::mount_attr {
        attr_set: attributes | mapping.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: 0,
        userns_fd: mapping.map_or(0, |mapping| mapping.as_raw_fd() as u64),
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: both pointers outlive the call, and the size is that of the structure.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const attr,
            size_of_val(&attr),
        )
    };
    checked(result).map(drop)
}

const LAST_SIGNAL: i32 = 64;

/// Has the workload start as a shell's job does: in a process group of its own, which has the terminal,
/// and with every signal at its default.
pub fn as_foreground_job(command: &mut Command, terminal: bool) {
    let prepare = move || {
        rustix::process::setpgid(None, None)?;
        if terminal {
            // SAFETY: ignoring a signal runs no code of ours. Taking the terminal would raise it.
            unsafe { libc::signal(libc::SIGTTOU, libc::SIG_IGN) };
            rustix::termios::tcsetpgrp(rustix::stdio::stdin(), rustix::process::getpid())?;
        }
        for signal in 1..=LAST_SIGNAL {
            // SAFETY: the default disposition runs no code of ours.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        Ok(())
    };
    // SAFETY: the closure makes only async-signal-safe calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}

/// Signals every other process in the PID namespace.
pub fn signal_all(signal: Signal) {
    // SAFETY: no memory is involved.
    unsafe { libc::kill(-1, signal.as_raw()) };
}
