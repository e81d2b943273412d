//! The runner's end of a sandbox's control socket.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use redoubt_init::protocol::{MAX_DESCRIPTORS, Order, Report};
use rustix::{
    event::{PollFd, PollFlags},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
    process::Signal,
};
use tokio::{
    io::Interest,
    net::{UnixStream, unix::pipe},
};

const MAX_REPORT_BYTES: usize = 1 << 20;

pub(super) struct Reports {
    socket: Arc<UnixStream>,
    unread: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

/// What a freeze needs of a sandbox. Nothing here waits on the sandbox.
pub struct Handle {
    socket: Arc<UnixStream>,
    /// A pidfd, which can never name another process. Like a pipe, it is only ever waited on.
    init: pipe::Receiver,
    /// In a container, init is often one that this process may not signal.
    hang_up_to_end: bool,
    killed: AtomicBool,
}

impl Reports {
    pub fn new(socket: std::os::unix::net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: Arc::new(UnixStream::from_std(socket)?),
            unread: Vec::new(),
            descriptors: Vec::new(),
        })
    }

    pub async fn send(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = || Ok(rustix::net::send(&*self.socket, bytes, SendFlags::NOSIGNAL)?);
            bytes = &bytes[self.socket.async_io(Interest::WRITABLE, send).await?..];
        }
        Ok(())
    }

    pub async fn send_descriptors(&self, descriptors: [OwnedFd; 2]) -> io::Result<()> {
        let send = || {
            let (mut space, borrowed) = (
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))],
                descriptors.each_ref().map(AsFd::as_fd),
            );
            let mut attached = SendAncillaryBuffer::new(&mut space);
            attached.push(SendAncillaryMessage::ScmRights(&borrowed));
            Ok(rustix::net::sendmsg(
                &*self.socket,
                &[IoSlice::new(&[0])],
                &mut attached,
                SendFlags::NOSIGNAL,
            )?)
        };
        self.socket.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    /// `None` once init has gone. It loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Option<Report> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                return serde_json::from_slice(&self.unread.drain(..=end).collect::<Vec<_>>()).ok();
            }
            let mut buffer = [0; 4096];
            let receive = || {
                let mut space =
                    [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
                let mut attached = RecvAncillaryBuffer::new(&mut space);
                let received = rustix::net::recvmsg(
                    &*self.socket,
                    &mut [IoSliceMut::new(&mut buffer)],
                    &mut attached,
                    RecvFlags::CMSG_CLOEXEC,
                )?;
                for message in attached.drain() {
                    if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                        self.descriptors.extend(descriptors);
                    }
                }
                Ok(received.bytes)
            };
            let length = self.socket.async_io(Interest::READABLE, receive).await.ok()?;
            if length == 0 || self.unread.len() > MAX_REPORT_BYTES {
                return None;
            }
            self.unread.extend(&buffer[..length]);
        }
    }

    pub fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.descriptors)
    }

    pub fn handle(&self, init: OwnedFd, hang_up_to_end: bool) -> io::Result<Handle> {
        Ok(Handle {
            hang_up_to_end,
            killed: AtomicBool::new(false),
            socket: self.socket.clone(),
            init: pipe::Receiver::from_owned_fd_unchecked(init)?,
        })
    }
}

impl Handle {
    /// Dropped if init is not reading, as when it is paused.
    pub fn send(&self, order: Order) {
        let _ = rustix::net::send(
            &*self.socket,
            &order.encode(),
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        );
    }

    /// The kernel then ends the rest of the sandbox.
    pub fn kill(&self) {
        self.killed.store(true, SeqCst);
        let _ = rustix::process::pidfd_send_signal(&self.init, Signal::KILL);
        if self.hang_up_to_end {
            let _ = rustix::net::shutdown(&*self.socket, rustix::net::Shutdown::Write);
        }
    }

    pub fn is_gone(&self) -> bool {
        let mut init = [PollFd::new(&self.init, PollFlags::IN)];
        rustix::event::poll(&mut init, Some(&Default::default())).is_ok_and(|ready| ready > 0)
    }

    /// Told to end, and still there.
    pub fn is_ending(&self) -> bool {
        self.killed.load(SeqCst) && !self.is_gone()
    }

    /// Resolves when init is dead, which it is only after every other process in the sandbox.
    pub async fn gone(&self) {
        let _ = self.init.readable().await;
    }
}
