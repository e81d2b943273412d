//! A connection to the outside, with the permit that it was made under.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use redoubt_gate::{Draw, Flow, Outcome, Permit};
use redoubt_model::policy::Denial;
use rustix::net::sockopt;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::timeout,
};

use crate::destination::{Destination, Way};

pub const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// A stream may be silent for any time, but not to a peer that has vanished.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

pub struct Upstream {
    pub permit: Permit,
    pub tally: Arc<Tally>,
}

#[derive(Default)]
pub struct Tally {
    sent: AtomicU64,
    received: AtomicU64,
    finished: AtomicBool,
    hides_web: AtomicBool,
    /// Why a budget cut it.
    refusal: OnceLock<Denial>,
}

impl Tally {
    /// Lets the connection close in good order.
    pub fn finish(&self) {
        self.finished.store(true, Relaxed);
    }

    /// For a tunnel in which a model could be called. A budget on models that is set later cuts it.
    pub fn hides_web(&self) {
        self.hides_web.store(true, Relaxed);
    }

    pub fn refusal(&self) -> Option<Denial> {
        self.refusal.get().cloned()
    }

    /// Once either way is refused, both are.
    fn poll_draw(
        &self,
        flow: &mut Flow,
        cx: &mut Context<'_>,
        wanted: usize,
    ) -> Poll<io::Result<Option<Draw>>> {
        flow.poll_draw(cx, wanted).map_err(|denial| {
            cx.waker().wake_by_ref();
            io::Error::other(self.refusal.get_or_init(|| denial).clone())
        })
    }
}

/// It counts its bytes. Until `finish`, closing it resets the connection, so that the kernel
/// discards what a freeze caught in its buffer and the peer sees a cut. It is moved into the work
/// that the permit guards, and so closes before a freeze is confirmed.
pub struct Socket {
    stream: TcpStream,
    tally: Arc<Tally>,
    /// The kernel reports a reset once. If a write hears of it, reads see an ordinary end.
    reset: bool,
    inward: Flow,
    outward: Flow,
}

async fn dial(way: &Way, tunnel_to: Option<&Destination>) -> io::Result<TcpStream> {
    let late = |late: tokio::time::error::Elapsed| Err(late.into());
    match way {
        Way::Direct(addresses) => {
            let mut last = io::Error::other("the name has no address");
            for address in addresses {
                match timeout(CONNECT_LIMIT, TcpStream::connect(address)).await.unwrap_or_else(late)
                {
                    Ok(stream) => return configure(&stream).map(|()| stream),
                    Err(error) => last = error,
                }
            }
            Err(last)
        }
        Way::Through(proxy) => {
            let open = async {
                let mut stream = TcpStream::connect(&proxy.address).await?;
                configure(&stream)?;
                if let Some(destination) = tunnel_to {
                    proxy.tunnel(&mut stream, &destination.to_string()).await?;
                }
                Ok(stream)
            };
            timeout(CONNECT_LIMIT * 2, open).await.unwrap_or_else(late)
        }
    }
}

impl Upstream {
    /// Without `tunnel_to`, an upstream proxy is left to be sent a plain request.
    pub async fn connect(
        mut permit: Permit,
        way: &Way,
        tunnel_to: Option<&Destination>,
    ) -> Result<(Self, Socket), String> {
        match permit
            .run(Box::pin(dial(way, tunnel_to)))
            .await
            .map_err(|denial| denial.to_string())?
        {
            Ok(stream) => {
                permit.note("address", stream.peer_addr().ok().map(|it| it.ip().to_string()));
                let tally = Arc::<Tally>::default();
                let (inward, outward) = (permit.flow(), permit.flow());
                Ok((
                    Self { permit, tally: tally.clone() },
                    Socket { stream, tally, reset: false, inward, outward },
                ))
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
        if let Some(denial) = self.tally.refusal() {
            self.permit.fail(Outcome::Refused, &denial.reason);
            self.permit.note("refused_by", denial.rule);
        }
        self.permit.note("bytes_sent", self.tally.sent.load(Relaxed));
        self.permit.note("bytes_received", self.tally.received.load(Relaxed));
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.tally.finished.load(Relaxed) {
            let _ = sockopt::set_socket_linger(&self.stream, None);
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (before, Self { stream, tally, inward, .. }) = (buf.filled().len(), &mut *self);
        if let Some(denial) = tally.refusal() {
            return Poll::Ready(Err(io::Error::other(denial)));
        }
        inward.is_unmetered |= tally.hides_web.load(Relaxed);
        // Waiting, and the stream's end, take nothing from a budget.
        let has_more =
            inward.is_counted() && ready!(stream.poll_peek(cx, &mut ReadBuf::new(&mut [0])))? > 0;
        match if has_more {
            ready!(tally.poll_draw(inward, cx, buf.remaining().max(1)))?
        } else {
            None
        } {
            Some(draw) => {
                let mut allowed = ReadBuf::new(
                    buf.initialize_unfilled_to(buf.remaining().min(draw.units as usize)),
                );
                ready!(Pin::new(stream).poll_read(cx, &mut allowed))?;
                let length = allowed.filled().len();
                buf.advance(length);
                draw.spend(length as u64);
            }
            None => ready!(Pin::new(stream).poll_read(cx, buf))?,
        }
        if self.reset && buf.filled().len() == before {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        self.tally.received.fetch_add((buf.filled().len() - before) as u64, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, tally, outward, .. } = &mut *self;
        outward.is_unmetered |= tally.hides_web.load(Relaxed);
        ready!(stream.poll_write_ready(cx))?;
        let draw = ready!(tally.poll_draw(outward, cx, buf.len().max(1)))?;
        let allowed =
            &buf[..draw.as_ref().map_or(buf.len(), |it| buf.len().min(it.units as usize))];
        let written = ready!(Pin::new(stream).poll_write(cx, allowed))
            .inspect_err(|error| self.reset |= error.kind() == io::ErrorKind::ConnectionReset)?;
        draw.into_iter().for_each(|draw| draw.spend(written as u64));
        self.tally.sent.fetch_add(written as u64, Relaxed);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
