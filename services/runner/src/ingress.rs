//! Carries the router's connections to the port that a run's profile grants.

use std::{
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    net::Ipv4Addr,
    num::NonZeroU16,
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use redoubt_chassis::link::{Link, Sideband, pump};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::{TcpSocket, TcpStream, UnixStream},
    sync::Mutex,
    time::{sleep, timeout},
};

use crate::run::Run;

/// For an agent to start listening.
const LISTEN_LIMIT: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// Init's end of it makes sockets in the sandbox's network.
pub struct Entrance(Mutex<UnixStream>);

impl Entrance {
    pub fn new(descriptor: OwnedFd) -> io::Result<Self> {
        Ok(Self(Mutex::new(UnixStream::from_std(descriptor.into())?)))
    }

    /// If this is dropped midway, the next caller gets its socket, which is as good.
    async fn connect(&self, port: NonZeroU16) -> io::Result<TcpStream> {
        let mut init = self.0.lock().await;
        init.write_all(&[0]).await?;
        let receive = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut attached = RecvAncillaryBuffer::new(&mut space);
            rustix::net::recvmsg(
                &*init,
                &mut [IoSliceMut::new(&mut [0])],
                &mut attached,
                RecvFlags::CMSG_CLOEXEC,
            )?;
            Ok(attached.drain().find_map(|it| {
                if let RecvAncillaryMessage::ScmRights(mut all) = it { all.next() } else { None }
            }))
        };
        let socket =
            init.async_io(Interest::READABLE, receive).await?.ok_or(io::ErrorKind::NotConnected)?;
        drop(init);
        TcpSocket::from_std_stream(socket.into())
            .connect((Ipv4Addr::LOCALHOST, port.get()).into())
            .await
    }
}

/// Until either side hangs up, the run ends, or its token is revoked.
pub async fn carry(run: Arc<Run>, port: NonZeroU16, mut link: Link, router: Sideband) {
    let connect = async {
        loop {
            if let Some(entrance) = run.entrance.get()
                && let Ok(stream) = entrance.connect(port).await
                && stream.local_addr().ok() != stream.peer_addr().ok()
            {
                break stream;
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    let carry = async {
        // Only this much ends with the run: what an agent wrote before it exited is still delivered.
        let mut agent = run.over.run_until_cancelled(timeout(LISTEN_LIMIT, connect)).await?.ok()?;
        agent.set_nodelay(true).ok()?;
        let ((from_agent, to_agent), (from_router, to_router)) =
            (agent.split(), tokio::io::split(&mut link));
        let inward = async {
            let _ = pump(from_router, to_agent).await;
            std::future::pending().await
        };
        tokio::select! { ended = pump(from_agent, to_router) => ended.ok(), never = inward => never }
    };
    let pass = run.credentials().1;
    tokio::select! { _ = pass.guard(carry) => {}, () = router.closed() => {} }
}
