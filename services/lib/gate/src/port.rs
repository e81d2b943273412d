//! The port at which a door, or the router, is reached from outside any sandbox. What comes from another
//! host must come over TLS, since it shows a token.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use parking_lot::RwLock;
use redoubt_chassis::{Node, certificate::NewKey, files, net::is_loopback, tls, web::Io};
use redoubt_model::{identity::Service, policy::rule, record::kind, scope::Scope};
use redoubt_proto::{CertifyRequest, release_client::ReleaseClient};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::Gate;

const TLS_HANDSHAKE: u8 = 0x16;
const GREETING_LIMIT: Duration = Duration::from_secs(10);
const CALL_LIMIT: Duration = Duration::from_secs(10);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(86_400);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const NEEDS_TLS: &str = "from another host, this port takes only TLS; use https://, with the host that public_door names";

pub struct Port {
    pub listener: TcpListener,
    node: Arc<Node>,
    /// The address that it is known by leads only from this host, as a port that Docker publishes on loopback does.
    is_private: bool,
    acceptor: RwLock<Option<TlsAcceptor>>,
}

/// A connection, and its socket, by which it can be reset.
pub type Greeted = (Box<dyn Io>, OwnedFd);

fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |it| it.0).trim_matches(['[', ']'])
}

async fn listen_on_loopback(node: &Node) -> Result<TcpListener> {
    let (path, at) =
        (node.state().join("door_port"), |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let last = files::read_if_present(&path)?.and_then(|port| port.trim().parse().ok());
    if let Some(port) = last
        && let Ok(listener) = TcpListener::bind(at(port)).await
    {
        return Ok(listener);
    }
    let listener = TcpListener::bind(at(0)).await?;
    if let Err(error) = files::replace(&path, listener.local_addr()?.port().to_string()) {
        tracing::error!("{error:#}");
    }
    Ok(listener)
}

impl Gate {
    /// Where the settings say, or else on a loopback port that it keeps between starts.
    pub async fn listen(&self) -> Result<Arc<Port>> {
        let (node, serving) = (&self.node, &self.node.serving);
        let listener = match serving.door {
            Some(address) => (TcpListener::bind(address).await).with_context(|| {
                format!("cannot listen on {address}; change serve.{}.door", node.service)
            })?,
            None => listen_on_loopback(node).await?,
        };
        let own = listener.local_addr()?.to_string();
        let public = serving.public_door.as_ref().map_or(own, ToString::to_string);
        let host = host_of(&public).to_owned();
        let is_private = is_loopback(&host);
        let is_named = !is_private && !host.parse::<IpAddr>().is_ok_and(|it| it.is_unspecified());
        let port = Arc::new(Port {
            listener,
            node: node.clone(),
            is_private,
            acceptor: RwLock::default(),
        });
        if serving.door_certificate.is_some() {
            port.renew(&host).await?;
        }
        if is_named || serving.door_certificate.is_some() {
            tokio::spawn(port.clone().renew_for_ever(host));
        }
        let is_secure = is_named && !serving.plain_door;
        self.enforcer
            .door
            .get_or_init(|| if is_secure { format!("https://{public}") } else { public });
        Ok(port)
    }
}

impl Port {
    async fn renew(&self, host: &str) -> Result<()> {
        let pem = match &self.node.serving.door_certificate {
            Some(path) => files::read(path)?,
            None => {
                let key = NewKey::generate()?;
                let request = CertifyRequest { public_key: key.public(), host: Some(host.into()) };
                let certify =
                    |channel, request| async { ReleaseClient::new(channel).certify(request).await };
                key.with(
                    &self
                        .node
                        .replicas(Service::Release)
                        .send(CALL_LIMIT, &request, certify)
                        .await?
                        .pem,
                )
            }
        };
        let config = tls::door_config(&pem, self.node.service == Service::Gateway);
        *self.acceptor.write() =
            Some(config.context("door_certificate is a key and its chain, in PEM")?.into());
        Ok(())
    }

    async fn renew_for_ever(self: Arc<Self>, host: String) {
        let (mut renewed, mut was_failing) = (None::<SystemTime>, false);
        loop {
            // Timers stop while a machine sleeps, so the clock is read often.
            if renewed.is_none_or(|at| !at.elapsed().is_ok_and(|it| it < RENEWAL_INTERVAL)) {
                let done = self.renew(&host).await;
                if let (false, Err(error)) =
                    (std::mem::replace(&mut was_failing, done.is_err()), &done)
                {
                    tracing::warn!("the certificate for {host} is not renewed: {error:#}");
                }
                renewed = done.ok().map(|()| SystemTime::now());
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    /// Takes TLS from anyone, and plain HTTP only where no other host can have seen it.
    pub async fn greet(&self, mut socket: TcpStream) -> io::Result<Greeted> {
        socket.set_nodelay(true)?;
        let (handle, mut first) = (socket.as_fd().try_clone_to_owned()?, [0]);
        timeout(GREETING_LIMIT, socket.peek(&mut first)).await??;
        if first == [TLS_HANDSHAKE] {
            let acceptor = self.acceptor.read().clone().ok_or(io::ErrorKind::Unsupported)?;
            return Ok((
                Box::new(timeout(GREETING_LIMIT, acceptor.accept(socket)).await??),
                handle,
            ));
        }
        let peer = socket.peer_addr()?.ip();
        if self.is_private || self.node.serving.plain_door || peer.to_canonical().is_loopback() {
            return Ok((Box::new(socket), handle));
        }
        let record =
            self.node.recorder.record(kind::RPC, "unread request").by("unknown", &Scope::ALL);
        self.node
            .recorder
            .keep_refusal(record.denied(rule::TOKEN, NEEDS_TLS).with("peer", peer.to_string()));
        let refuse = async {
            socket
                .write_all(
                    crate::framing::last_answer("403 Forbidden", rule::TOKEN, NEEDS_TLS).as_bytes(),
                )
                .await?;
            socket.shutdown().await?;
            tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
        };
        timeout(GREETING_LIMIT, refuse).await??;
        Err(io::ErrorKind::PermissionDenied.into())
    }
}
