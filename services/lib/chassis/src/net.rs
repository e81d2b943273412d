//! gRPC connections over TLS, on Unix sockets or TCP.

use std::{
    fmt,
    fs::{self, File},
    io,
    num::NonZeroU16,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use redoubt_model::identity::Service;
use rustls::{ClientConfig, ServerConfig, pki_types::ServerName};
use serde::Deserialize;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, server::TlsStream};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::either::Either;
use tonic::transport::{Channel, Endpoint, server::Connected};

use crate::certificate::{Revocations, Subject};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(3);
/// An open call to a service that hangs fails after about the sum of these.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_LIMIT: Duration = Duration::from_secs(50);
const MAX_HANDSHAKES: usize = 512;
/// After a failed accept, which most likely ran out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// Many streams share a connection. Its window is far above a stream's, so that streams which
/// nobody reads do not stall the others.
pub(crate) const STREAM_WINDOW: u32 = 256 << 10;
pub(crate) const CONNECTION_WINDOW: u32 = (1 << 31) - 1;

/// Room for a link's largest piece, so that it is not cut up.
pub(crate) const FRAME_BYTES: u32 = 128 << 10;

type Socket = Either<UnixStream, TcpStream>;

/// `unix:PATH`, or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum Address {
    Unix(PathBuf),
    Tcp(String),
}

impl std::str::FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(path) = text.strip_prefix("unix:") {
            return Ok(Self::Unix(path.into()));
        }
        let plain = |c: char| c.is_ascii_alphanumeric() || "-._:[]%".contains(c);
        match text.rsplit_once(':') {
            Some((host, port))
                if !host.is_empty()
                    && host.chars().all(plain)
                    && port.parse::<NonZeroU16>().is_ok() =>
            {
                Ok(Self::Tcp(text.to_owned()))
            }
            _ => Err(format!("{text:?} is not an address: write HOST:PORT, or unix:PATH")),
        }
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Address {
    /// For one that another service announced. If it is none, dialling it fails.
    pub fn announced(text: &str) -> Self {
        text.parse().unwrap_or_else(|_| Self::Tcp(text.to_owned()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp(authority) => f.write_str(authority),
        }
    }
}

/// A socket's path may have only 107 bytes. This names a folder at any depth in about 20, for as
/// long as it lives.
pub struct ShortFolder(File);

impl ShortFolder {
    pub fn open(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(Self)
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

fn shorten(path: &Path) -> io::Result<(ShortFolder, PathBuf)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let folder = ShortFolder::open(folder)?;
    let short = folder.path().join(name);
    Ok((folder, short))
}

async fn dial(address: &Address) -> io::Result<Socket> {
    match address {
        Address::Unix(path) => {
            let (_folder, short) = shorten(path)?;
            UnixStream::connect(short).await.map(Either::Left)
        }
        Address::Tcp(authority) => {
            let stream = TcpStream::connect(authority).await?;
            stream.set_nodelay(true)?;
            Ok(Either::Right(stream))
        }
    }
}

/// Connects when first used, and again after a failure. Only `service`'s certificate is accepted.
pub fn channel(
    config: Arc<ClientConfig>,
    revoked: Revocations,
    service: Service,
    address: Address,
) -> Channel {
    let connect = tower::service_fn(move |_| {
        let (connector, address) = (TlsConnector::from(config.clone()), address.clone());
        let revoked = revoked.clone();
        let handshake = async move {
            let name = ServerName::try_from(Subject::name_of(service)).map_err(io::Error::other)?;
            let stream = connector.connect(name, dial(&address).await?).await?;
            let shown =
                stream.get_ref().1.peer_certificates().and_then(|it| Subject::of(it.first()?));
            match shown.is_some_and(|it| revoked.covers(&it)) {
                true => Err(io::Error::other(
                    "its certificate is revoked; `redoubt up` or `setup` gives it another",
                )),
                false => Ok(TokioIo::new(stream)),
            }
        };
        async move {
            let connected =
                timeout(HANDSHAKE_LIMIT, handshake).await.unwrap_or_else(|late| Err(late.into()));
            connected
                .map_err(|error| io::Error::other(format!("{service} cannot be reached: {error}")))
        }
    });
    Endpoint::from_static("http://redoubt")
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_LIMIT)
        .connect_with_connector_lazy(connect)
}

/// The next connection, once one of `slots` is free for it.
pub async fn accept(
    listener: &TcpListener,
    slots: &Arc<Semaphore>,
) -> (TcpStream, OwnedSemaphorePermit) {
    loop {
        if let Ok(slot) = slots.clone().acquire_owned().await
            && let Ok((socket, _)) = listener.accept().await
        {
            return (socket, slot);
        }
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
}

/// The service that the other end of a connection proved to be, if any.
#[derive(Clone)]
pub(crate) struct Peer(pub Option<Subject>);

pub(crate) struct Connection(TlsStream<Socket>);

/// Handshakes run side by side, so that a silent client delays nobody.
pub(crate) async fn listen(
    config: Arc<ServerConfig>,
    address: &Address,
) -> io::Result<ReceiverStream<io::Result<Connection>>> {
    let listener = match address {
        Address::Unix(path) => {
            let (_folder, short) = shorten(path)?;
            let _ = fs::remove_file(&short);
            Either::Left(UnixListener::bind(short)?)
        }
        Address::Tcp(authority) => Either::Right(TcpListener::bind(authority).await?),
    };
    let (ready, connections) = mpsc::channel(64);
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    tokio::spawn(async move {
        while let Ok(slot) = handshakes.clone().acquire_owned().await {
            let accepted = match &listener {
                Either::Left(unix) => unix.accept().await.map(|(stream, _)| Either::Left(stream)),
                Either::Right(tcp) => (tcp.accept().await).and_then(|(stream, _)| {
                    stream.set_nodelay(true).map(|()| Either::Right(stream))
                }),
            };
            let Ok(socket) = accepted else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (handshake, ready) =
                (TlsAcceptor::from(config.clone()).accept(socket), ready.clone());
            tokio::spawn(async move {
                if let Ok(Ok(stream)) = timeout(HANDSHAKE_LIMIT, handshake).await {
                    let _ = ready.send(Ok(Connection(stream))).await;
                }
                drop(slot);
            });
        }
    });
    Ok(ReceiverStream::new(connections))
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        Peer(self.0.get_ref().1.peer_certificates().and_then(|chain| Subject::of(chain.first()?)))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// Whether a host, as a URL spells it, is this one.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    host == "localhost" || address.is_ok_and(|it| it.to_canonical().is_loopback())
}
