//! One remote server's links to `egress`, each of which carries one request at a time.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::{
    body::Incoming,
    client::conn::http1::{SendRequest, handshake},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use redoubt_chassis::{link::Link, replicas::Replicas};
use redoubt_model::identity::Service;
use redoubt_proto::egress_client::EgressClient;

use crate::toolbox::Toolbox;

const OPEN_LIMIT: Duration = Duration::from_secs(10);
/// A link takes requests for only this long, since a new one is how `egress` is shown a renewed
/// token, and how one that has fallen silent is noticed.
const LIFE: Duration = Duration::from_secs(1);

/// With when it was opened.
type Sender = (SendRequest<Full<Bytes>>, Instant);

pub struct Links {
    pub toolbox: Arc<Toolbox>,
    pub server: String,
    egress: Replicas,
    free: Mutex<Vec<Sender>>,
}

impl Links {
    pub fn new(toolbox: Arc<Toolbox>, server: &str) -> Self {
        let egress = toolbox.caller().node.replicas(Service::Egress);
        Self { toolbox, server: server.into(), egress, free: Mutex::default() }
    }

    async fn open(&self) -> io::Result<Sender> {
        let dial = |channel, open| async {
            Link::open(open, async |frames| EgressClient::new(channel).carry(frames).await)
                .await
                .map(tonic::Response::new)
        };
        let opened = self.egress.send(OPEN_LIMIT, &self.toolbox.opening(&self.server), dial).await;
        let (link, _) = opened.map_err(|status| {
            io::Error::other(format!("egress does not answer: {}", status.message()))
        })?;
        let (sender, connection) = handshake(TokioIo::new(link)).await.map_err(io::Error::other)?;
        // It ends when a response is dropped unread, or the sender is.
        tokio::spawn(connection);
        Ok((sender, Instant::now()))
    }

    fn take_free(&self) -> Option<Sender> {
        let mut free = self.free.lock();
        free.retain(|(sender, opened)| sender.is_ready() && opened.elapsed() < LIFE);
        free.pop()
    }

    pub async fn send(
        self: &Arc<Self>,
        request: Request<Full<Bytes>>,
    ) -> io::Result<Response<Incoming>> {
        let (mut sender, opened) = match self.take_free() {
            Some(free) => free,
            None => self.open().await?,
        };
        let (response, own) =
            (sender.send_request(request).await.map_err(io::Error::other)?, self.clone());
        tokio::spawn(async move {
            if sender.ready().await.is_ok() {
                own.free.lock().push((sender, opened));
            }
        });
        Ok(response)
    }
}
