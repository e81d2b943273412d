//! Those that the guard needs: a seccomp listener, and another process's memory.

use std::{
    ffi::{CString, OsStr},
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
};

use seccompiler::sock_filter;

use super::checked;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`.
const SYNC_WAKE_UP: usize = 1;
const SHORTEST_TURN_NANOSECONDS: u64 = 100_000;

/// Installs `program` for this thread. Once a call has been taken from the listener, only a fatal signal
/// interrupts it, so none is made twice.
pub fn listen_to(program: &[sock_filter]) -> io::Result<OwnedFd> {
    let program =
        libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut().cast() };
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the two kinds of `sock_filter` are the kernel's, which copies the program. What it returns
    // is a new descriptor.
    unsafe {
        let listener = libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        );
        Ok(OwnedFd::from_raw_fd(checked(listener)? as i32))
    }
}

/// `T` must be the structure that `request` reads or writes.
unsafe fn control<T>(
    listener: BorrowedFd<'_>,
    request: libc::Ioctl,
    value: &mut T,
) -> io::Result<i64> {
    // SAFETY: the caller vouches for the type, and the reference for the memory.
    checked(unsafe { libc::ioctl(listener.as_raw_fd(), request, std::ptr::from_mut(value)) }.into())
}

/// Has the caller and the guard take turns on one processor. Linux 6.6 is the first that can.
pub fn wake_in_step(listener: BorrowedFd<'_>, is_on: bool) {
    let flags = if is_on { SYNC_WAKE_UP } else { 0 };
    // SAFETY: this request takes a number.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, flags) };
}

/// Has this thread run ahead of the busy ones, which may be waiting for it. Linux 6.12 is the first that can.
pub fn take_short_turns() {
    // SAFETY: the structure has only integers, and the kernel keeps within the size that it is given.
    unsafe {
        let mut own: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, size_of_val(&own), 0) == 0 {
            own.sched_runtime = SHORTEST_TURN_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const own, 0);
        }
    }
}

pub fn next_call(listener: BorrowedFd<'_>) -> io::Result<libc::seccomp_notif> {
    // SAFETY: the structure has only integers, and is the request's own.
    unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        control(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call).map(|_| call)
    }
}

pub fn is_waiting(listener: BorrowedFd<'_>, mut id: u64) -> bool {
    // SAFETY: this request reads an id.
    unsafe { control(listener, libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }.is_ok()
}

/// With a value or an errno. With neither, the kernel makes the call.
pub fn answer(
    listener: BorrowedFd<'_>,
    id: u64,
    result: Option<Result<i64, i32>>,
) -> io::Result<()> {
    let mut answer = libc::seccomp_notif_resp {
        id,
        val: result.and_then(Result::ok).unwrap_or_default(),
        error: -result.and_then(Result::err).unwrap_or_default(),
        flags: if result.is_none() { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 },
    };
    // SAFETY: the structure is the request's own.
    unsafe { control(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) }.map(drop)
}

/// Gives the number that the caller has it under. The call is still to be answered.
pub fn give_file(
    listener: BorrowedFd<'_>,
    id: u64,
    file: BorrowedFd<'_>,
    closes_on_exec: bool,
) -> io::Result<i64> {
    let mut answer = libc::seccomp_notif_addfd {
        id,
        flags: 0,
        srcfd: file.as_raw_fd() as u32,
        newfd: 0,
        newfd_flags: if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
    };
    // SAFETY: the structure is the request's own.
    unsafe { control(listener, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut answer) }
}

fn span(start: *const u8, length: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len: length }
}

pub fn read_memory(thread: i32, address: u64, to: &mut [u8]) -> io::Result<usize> {
    let (own, theirs) = (span(to.as_mut_ptr(), to.len()), span(address as *const u8, to.len()));
    // SAFETY: only `to` is written, within its length. The kernel checks the other address.
    checked(unsafe { libc::process_vm_readv(thread, &own, 1, &theirs, 1, 0) } as libc::c_long)
        .map(|it| it as usize)
}

pub fn write_memory(thread: i32, address: u64, from: &[u8]) -> io::Result<usize> {
    let (own, theirs) = (span(from.as_ptr(), from.len()), span(address as *const u8, from.len()));
    // SAFETY: what is written is a buffer that the thread, which waits, has handed to a system call.
    checked(unsafe { libc::process_vm_writev(thread, &own, 1, &theirs, 1, 0) } as libc::c_long)
        .map(|it| it as usize)
}

/// The kernel's own bytes for `statx` with a mask, or else for `stat`, of a name that is not followed.
pub fn stat(folder: BorrowedFd<'_>, name: &OsStr, mask: Option<u32>) -> io::Result<Vec<u8>> {
    let size = if mask.is_some() { size_of::<libc::statx>() } else { size_of::<libc::stat>() };
    let (name, mut bytes) = (CString::new(name.as_bytes())?, vec![0_u8; size]);
    let (folder, name, to, flags) =
        (folder.as_raw_fd(), name.as_ptr(), bytes.as_mut_ptr(), libc::AT_SYMLINK_NOFOLLOW);
    // SAFETY: the name ends in a zero, and the buffer has the size of the structure.
    checked(unsafe {
        match mask {
            Some(mask) => libc::syscall(libc::SYS_statx, folder, name, flags, mask, to),
            None => libc::syscall(libc::SYS_newfstatat, folder, name, to, flags),
        }
    })?;
    Ok(bytes)
}

pub fn list_folder(folder: BorrowedFd<'_>, to: &mut [u8]) -> io::Result<usize> {
    // SAFETY: only `to` is written, within its length.
    checked(unsafe {
        libc::syscall(libc::SYS_getdents64, folder.as_raw_fd(), to.as_mut_ptr(), to.len())
    })
    .map(|it| it as usize)
}

/// Whether any process has open for writing what `file` has open for reading. The kernel grants a lease
/// only if none has. `None` for another user's file, and where there are no leases.
pub fn has_writers(file: BorrowedFd<'_>) -> Option<bool> {
    let lease = |kind: i32| {
        // SAFETY: no memory is involved.
        checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) }.into())
    };
    match lease(libc::F_RDLCK) {
        Ok(_) => lease(libc::F_UNLCK).ok().map(|_| false),
        Err(error) => (error.raw_os_error() == Some(libc::EAGAIN)).then_some(true),
    }
}

/// To an address of any family, as the bytes of its structure.
pub fn bind(socket: BorrowedFd<'_>, address: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel only reads the address, within its length.
    checked(unsafe {
        libc::syscall(libc::SYS_bind, socket.as_raw_fd(), address.as_ptr(), address.len())
    })
    .map(drop)
}
