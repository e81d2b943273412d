//! Binding a socket, which can make a name in a folder. Git takes such a name for one of its own folders.

use std::{io, os::fd::AsFd};

use redoubt_workspace::tree::by_descriptor;
use rustix::{io::Errno, net::SocketAddrUnix};

use super::{Answer, DONE, Guard, caller::Caller, fail, filter::At, locate::Target};
use crate::sys;

const MAX_ADDRESS_BYTES: u32 = size_of::<libc::sockaddr_storage>() as u32;

/// `None` for an address of another kind, an abstract one included.
fn path_in(address: &[u8]) -> Option<&[u8]> {
    let rest = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())?;
    rest.split(|byte| *byte == 0).next().filter(|path| !path.is_empty())
}

impl Guard {
    /// The guard binds every kind, since the caller could change its address once that has been read.
    pub(super) fn bind(
        &mut self,
        caller: &Caller,
        socket: i32,
        address: u64,
        length: u32,
    ) -> io::Result<Answer> {
        if length > MAX_ADDRESS_BYTES {
            return fail(Errno::INVAL);
        }
        let (socket, address) =
            (caller.descriptor(socket)?, caller.read(address, length as usize)?);
        let Some(path) = path_in(&address) else {
            return sys::bind(socket.as_fd(), &address).and(DONE);
        };
        let Target::Named(spot) =
            self.workspace.locate_text(caller, At::NAME, Some(path.into()))?
        else {
            return fail(Errno::NOENT);
        };
        let class = match self.workspace.class_for_new(&spot, false) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return fail(Errno::ADDRINUSE);
            }
            class => class?,
        };
        if class.is_some_and(|it| self.workspace.holds(&spot, &it, false)) {
            return fail(Errno::ACCESS);
        }
        self.umask.adopt(caller, 0)?;
        let through_folder = || {
            SocketAddrUnix::new(std::path::Path::new(&by_descriptor(&spot.folder)).join(&spot.name))
        };
        rustix::net::bind(socket, &SocketAddrUnix::new(&spot.path).or_else(|_| through_folder())?)?;
        DONE
    }
}
