//! A connection to the outside, with the permit that it was made under.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use redoubt_gate::{Outcome, Permit};
use rustix::net::sockopt;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::timeout,
};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// A stream may be silent for any time, but not to a peer that has vanished.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

pub struct Upstream {
    pub permit: Permit,
    pub socket: Counted,
}

/// A socket that counts its bytes. Until `finish`, closing it resets the connection, so that the
/// kernel discards what a freeze caught in its buffer and the peer sees a cut.
pub struct Counted {
    stream: Option<TcpStream>,
    sent: u64,
    received: u64,
    /// The kernel reports a reset once. If a write hears of it, reads see an ordinary end.
    reset: bool,
}

impl Upstream {
    /// Tries the addresses that were checked, and no others.
    pub async fn connect(mut permit: Permit, addresses: &[SocketAddr]) -> Result<Self, String> {
        let dial = async {
            let mut last = io::Error::other("the name has no address");
            for address in addresses {
                match timeout(CONNECT_LIMIT, TcpStream::connect(address))
                    .await
                    .unwrap_or_else(|late| Err(late.into()))
                {
                    Ok(stream) => return configure(&stream).map(|()| (stream, address)),
                    Err(error) => last = error,
                }
            }
            Err(last)
        };
        match permit.run(dial).await.map_err(|denial| denial.to_string())? {
            Ok((stream, address)) => {
                permit.note("address", address.ip().to_string());
                Ok(Self {
                    permit,
                    socket: Counted { stream: Some(stream), sent: 0, received: 0, reset: false },
                })
            }
            Err(error) => {
                permit.fail(Outcome::Failed, &error);
                Err(error.to_string())
            }
        }
    }
}

fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE_IDLE)?;
    Ok(sockopt::set_socket_linger(stream, Some(Duration::ZERO))?)
}

impl Drop for Upstream {
    fn drop(&mut self) {
        self.permit.note("bytes_sent", self.socket.sent);
        self.permit.note("bytes_received", self.socket.received);
    }
}

/// Closes the socket when dropped, so that it closes with the work that the permit guards, before a
/// freeze is confirmed.
pub struct InUse<'a>(&'a mut Counted);

impl Counted {
    pub fn take(&mut self) -> InUse<'_> {
        InUse(self)
    }
}

impl InUse<'_> {
    /// Lets the connection close in good order.
    pub fn finish(self) {
        if let Some(stream) = &self.0.stream {
            let _ = sockopt::set_socket_linger(stream, None);
        }
    }

    fn stream(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        self.0.stream.as_mut().map(Pin::new).ok_or(io::ErrorKind::NotConnected.into())
    }
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        self.0.stream = None;
    }
}

impl AsyncRead for InUse<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(self.stream()?.poll_read(cx, buf))?;
        if self.0.reset && buf.filled().len() == before {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        self.0.received += (buf.filled().len() - before) as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for InUse<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.stream()?.poll_write(cx, buf))
            .inspect_err(|error| self.0.reset |= error.kind() == io::ErrorKind::ConnectionReset)?;
        self.0.sent += written as u64;
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(cx)
    }
}
