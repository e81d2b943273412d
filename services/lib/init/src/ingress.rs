//! A socket belongs to the network that it was made in, so the runner asks for those that it reaches the
//! workload with.

use std::{
    io::{self, IoSlice, Read},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
};

use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags,
    SocketType,
};

/// A byte with no socket says that none could be made.
pub fn supply(mut runner: UnixStream) -> io::Result<()> {
    loop {
        runner.read_exact(&mut [0])?;
        let socket = net::socket_with(
            AddressFamily::INET,
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        );
        let (made, mut space) = (
            Vec::from_iter(socket.iter().map(AsFd::as_fd)),
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&made));
        net::sendmsg(&runner, &[IoSlice::new(&[0])], &mut attached, SendFlags::NOSIGNAL)?;
    }
}
