//! Whether a connection to a destination becomes a tunnel or is inspected.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use redoubt_chassis::web::Io;
use redoubt_gate::framing;
use redoubt_model::{
    meter::Provider,
    policy::egress::{self, Route},
};
use tokio::{io::AsyncReadExt, time::timeout};

use crate::{
    answers::Unmade,
    destination::Destination,
    proxy::Proxy,
    sniff::Sniffer,
    tunnel::{self, Ended},
    upstream::{Socket, Upstream},
};

const WEB_PORTS: [u16; 2] = [80, 443];
/// A client that is silent for this long may be waiting for its server to speak first.
const FIRST_WORD_LIMIT: Duration = Duration::from_secs(1);
const FIRST_BYTES: usize = 16 << 10;

/// What a CONNECT, a SOCKS request or a port forward becomes.
pub enum Opened {
    Tunnel(Box<(Upstream, Socket)>),
    /// Nothing has crossed yet: each request in it will.
    Inspected,
    /// As `Inspected`, unless the client turns out to speak something else. It then needs a tunnel,
    /// with this method and `traceparent`.
    Expected(&'static str, Option<String>),
}

impl Proxy {
    fn route(&self, Destination { host, port }: &Destination) -> Option<Route> {
        egress::decide(&self.caller.profile.egress_of(self.tool_server()), host, *port).ok()
    }

    pub fn inspects(&self, destination: &Destination) -> bool {
        self.route(destination).is_some_and(|route| route.inspected)
    }

    /// What to add to a refusal that comes of inspection.
    pub fn way_round(&self, destination: &Destination) -> &'static str {
        match self.inspects(destination) {
            true => "",
            false => {
                r#". Only a budget has it inspected, which meter = "none" on its grant prevents"#
            }
        }
    }

    /// Under a budget on models, web traffic is inspected on any port. Where it is not to be
    /// expected, the tunnel is opened as ever, and given up if that is what comes.
    pub async fn open(
        self: &Arc<Self>,
        destination: &Destination,
        method: &'static str,
        parent: Option<&str>,
    ) -> Result<Opened, Unmade> {
        let (inspected, may_be_metered) =
            self.route(destination).map_or((false, false), |it| (it.inspected, it.may_be_metered));
        let is_watched = may_be_metered && self.caller.has_budget_on_models();
        if inspected || is_watched && Provider::of(&destination.host).name.is_some() {
            return Ok(Opened::Inspected);
        }
        if is_watched && WEB_PORTS.contains(&destination.port) {
            return Ok(Opened::Expected(method, parent.map(str::to_owned)));
        }
        self.open_tunnel(destination, method, parent).await.map(|it| Opened::Tunnel(Box::new(it)))
    }

    /// Boxed, since what is inspected is served as HTTP in its turn.
    pub fn carry(
        self: Arc<Self>,
        mut client: Box<dyn Io>,
        opened: Opened,
        destination: Destination,
    ) -> BoxFuture<'static, bool> {
        async move {
            let mut first = Vec::new();
            let next = match opened {
                Opened::Inspected => return Box::pin(self.inspect(client, destination)).await,
                Opened::Expected(method, parent) => {
                    first.reserve(FIRST_BYTES);
                    if let Ok(Ok(0) | Err(_)) =
                        timeout(FIRST_WORD_LIMIT, client.read_buf(&mut first)).await
                    {
                        return false;
                    }
                    match Sniffer::default().feed(&first) {
                        Some(true) => Opened::Inspected,
                        _ => {
                            match self.open_tunnel(&destination, method, parent.as_deref()).await {
                                Ok(tunnel) => Opened::Tunnel(Box::new(tunnel)),
                                Err(_) => return false,
                            }
                        }
                    }
                }
                Opened::Tunnel(upstream) => {
                    let refuse = async |denial| self.refuse(&destination, denial).await;
                    let metered = self
                        .route(&destination)
                        .filter(|it| it.may_be_metered)
                        .map(|_| &self.caller);
                    match tunnel::relay(&mut client, *upstream, &destination.host, metered, refuse)
                        .await
                    {
                        Ended::Closed(is_whole) => return is_whole,
                        Ended::Web(seen) => first = seen,
                    }
                    Opened::Inspected
                }
            };
            self.carry(Box::new(framing::unread(first, client)), next, destination).await
        }
        .boxed()
    }
}
