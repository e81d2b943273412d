//! One connection from an agent: what it speaks, and where each part of it goes.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::FutureExt;
use http::{Method, Request, Response};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
    upgrade::OnUpgrade,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use redoubt_chassis::{link::Sideband, web::Io};
use redoubt_gate::{Caller, framing, token_door::Shown};
use redoubt_model::{
    policy::{Advice, Denial, egress::Seen, rule},
    record::{Record, kind},
    text::clip,
};
use redoubt_proto::{RefusedHost, notice};
use tokio::{io::AsyncReadExt, time::timeout};
use tokio_rustls::TlsAcceptor;

use crate::{
    Outside,
    answers::{Body, Unmade, whole},
    destination::{Destination, malformed},
    opened::Opened,
    sniff::TLS_HANDSHAKE,
    socks,
};

const MAX_STREAMS: u32 = 128;
const IDLE_LIMIT: Duration = Duration::from_secs(120);

pub enum Origin {
    Sandbox {
        /// Whose sandbox it is; empty for the workload's.
        tool_server: String,
        runner: Sideband,
    },
    Outside(Shown),
}

pub struct Proxy {
    pub caller: Caller,
    pub origin: Origin,
    /// The gateway is speaking to a remote tool server.
    pub is_remote: bool,
    pub outside: Arc<Outside>,
}

/// Where a request is for.
#[derive(Clone)]
pub struct Site {
    pub destination: Destination,
    pub secure: bool,
}

type Taking = Mutex<Option<(OnUpgrade, Opened, Destination)>>;

impl Proxy {
    pub fn tool_server(&self) -> &str {
        match &self.origin {
            Origin::Sandbox { tool_server, .. } => tool_server,
            Origin::Outside(_) => "",
        }
    }

    /// Whether the connection ended in good order. `forward` is empty but for a port forward.
    pub async fn serve(self: Arc<Self>, mut link: impl Io + 'static, forward: &str) -> bool {
        if !forward.is_empty() {
            let Ok(destination) = forward.parse::<Destination>() else { return false };
            let Ok(opened) = self.open(&destination, "FORWARD", None).await else { return false };
            return self.carry(Box::new(link), opened, destination).await;
        }
        let Ok(Ok(first)) = timeout(IDLE_LIMIT, link.read_u8()).await else { return false };
        if !socks::VERSIONS.contains(&first) {
            return self.serve_http1(Box::new(framing::unread(vec![first], link)), None).await;
        }
        let destination = match socks::read_request(first, &mut link).await {
            Ok(destination) => destination,
            Err((answer, denial)) => {
                self.refuse_unread(denial).await;
                return socks::close_with(&answer, link).await;
            }
        };
        match self.open(&destination, "SOCKS", None).await {
            Ok(opened) => {
                socks::grant(&mut link).await
                    && self.carry(Box::new(link), opened, destination).await
            }
            Err(unmade) => socks::close_with(&socks::refusal(&unmade), link).await,
        }
    }

    pub fn record(&self, target: &str) -> Record {
        let record = self.caller.record(kind::EGRESS, target);
        let record = if self.is_remote { record.with("remote", true) } else { record };
        match self.tool_server() {
            "" => record,
            name => record.with("tool_server", name),
        }
    }

    async fn refuse_unread(&self, denial: Denial) -> Unmade {
        Unmade::Denied(self.caller.refuse(self.record("unreadable request"), denial).await)
    }

    pub async fn refuse(&self, destination: &Destination, denial: Denial) {
        let denial = self.caller.refuse(self.record(&destination.to_string()), denial).await;
        self.tell_launcher(destination, None, &denial).await;
    }

    /// `seen` is `None` for a tunnel.
    pub async fn tell_launcher(
        &self,
        destination: &Destination,
        seen: Option<&Seen>,
        denial: &Denial,
    ) {
        let Origin::Sandbox { tool_server, runner } = &self.origin else { return };
        let refused = RefusedHost {
            destination: destination.to_string(),
            rule: denial.rule.to_owned(),
            reason: denial.reason.clone(),
            tool_server: tool_server.clone(),
            method: seen.map(|seen| clip(&seen.method, 32).into()).unwrap_or_default(),
            path: seen.map(|seen| clip(&seen.sent, 200).into()).unwrap_or_default(),
        };
        // The gate tells of a budget itself.
        if denial.advice != Advice::Repeat && denial.rule != rule::BUDGET {
            runner.notify(notice::Kind::RefusedHost(refused)).await;
        }
    }

    /// Stands in for the destination. Some clients send plain HTTP through a tunnel too.
    pub async fn inspect(
        self: Arc<Self>,
        mut client: Box<dyn Io>,
        destination: Destination,
    ) -> bool {
        let Ok(Ok(first)) = timeout(IDLE_LIMIT, client.read_u8()).await else { return false };
        let client = framing::unread(vec![first], client);
        if first != TLS_HANDSHAKE {
            return self
                .serve_http1(Box::new(client), Some(Site { destination, secure: false }))
                .await;
        }
        let accept = async {
            let acceptor =
                TlsAcceptor::from(self.outside.mint.config_for(&destination.host).await?);
            timeout(IDLE_LIMIT, acceptor.accept(client)).await.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
                let reason = format!("this host is inspected, and the client did not complete TLS ({error}); it must trust the bundle in SSL_CERT_FILE{}", self.way_round(&destination));
                Denial::new(rule::INSPECTION, Advice::GiveUp, reason)
            })
        };
        let client = match accept.await {
            Ok(client) => client,
            Err(denial) => {
                self.refuse(&destination, denial).await;
                return false;
            }
        };
        let site = Site { destination, secure: true };
        if client.get_ref().1.alpn_protocol() != Some(b"h2") {
            return self.serve_http1(Box::new(client), Some(site)).await;
        }
        // Only this future touches the connection. The tasks of its streams end with it.
        let answer = service_fn(|request| {
            let answered = self.clone().pass_http2(site.clone(), request);
            answered.map(|it| Ok::<_, Infallible>(it.unwrap_or_else(Response::from)))
        });
        let mut server = http2::Builder::new(TokioExecutor::new());
        server
            .timer(TokioTimer::new())
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(framing::HTTP2_HEAD_BYTES)
            .auto_date_header(false);
        server.serve_connection(TokioIo::new(client), answer).await.is_ok()
    }

    async fn pass_http2(
        self: Arc<Self>,
        site: Site,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Unmade> {
        if !framing::is_too_long(request.headers()) {
            return self.pass(site, request).await;
        }
        self.refuse(&site.destination, malformed(framing::TOO_LONG)).await;
        Err(Unmade::Denied(malformed(framing::TOO_LONG)))
    }

    /// With no `site` it is the proxy itself that is spoken to.
    async fn serve_http1(self: Arc<Self>, client: Box<dyn Io>, site: Option<Site>) -> bool {
        let ((client, requests), taking) = (framing::follow(client), Taking::default());
        let answer = service_fn(|request| {
            let conflicts = requests.next_conflicts();
            let answered = self.answer(request, conflicts, site.as_ref(), &taking);
            answered.map(|it| Ok::<_, Infallible>(it.unwrap_or_else(Response::from)))
        });
        let served = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_LIMIT)
            .max_buf_size(framing::MAX_HEAD_BYTES)
            .preserve_header_case(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(client), answer)
            .with_upgrades()
            .await;
        if requests.was_too_long() {
            match &site {
                None => drop(self.refuse_unread(malformed(framing::TOO_LONG)).await),
                Some(site) => self.refuse(&site.destination, malformed(framing::TOO_LONG)).await,
            }
            return true;
        }
        if let Some(error) = served.as_ref().err().filter(|error| error.is_parse()) {
            match &site {
                None => drop(self.refuse_unread(malformed(error.to_string())).await),
                Some(site) => {
                    let reason = format!(
                        "this host is inspected, so only HTTP reaches it: {error}{}",
                        self.way_round(&site.destination)
                    );
                    self.refuse(
                        &site.destination,
                        Denial::new(rule::INSPECTION, Advice::GiveUp, reason),
                    )
                    .await;
                }
            }
        }
        let taken = taking.lock().take();
        let Some((upgrade, opened, destination)) = taken else { return served.is_ok() };
        let Ok(client) = upgrade.await else { return false };
        self.carry(Box::new(TokioIo::new(client)), opened, destination).await
    }

    async fn answer(
        self: &Arc<Self>,
        mut request: Request<Incoming>,
        conflicts: bool,
        site: Option<&Site>,
        taking: &Taking,
    ) -> Result<Response<Body>, Unmade> {
        if conflicts {
            let mut refusal =
                Response::from(self.refuse_unread(malformed(framing::CONFLICT)).await);
            refusal.headers_mut().insert("connection", http::HeaderValue::from_static("close"));
            return Ok(refusal);
        }
        if let Some(site) = site {
            return self.clone().pass(site.clone(), request).await;
        }
        if matches!(&self.origin, Origin::Outside(shown) if !shown.is_in(request.headers())) {
            let reason = "each request on a connection must show the same token";
            let denial = Denial::new(rule::TOKEN, Advice::GiveUp, reason);
            return Err(Unmade::Denied(
                self.caller.refuse(self.record("unread request"), denial).await,
            ));
        }
        let destination = match Destination::of(request.method(), request.uri()) {
            Ok(destination) => destination,
            Err(denial) => return Err(self.refuse_unread(denial).await),
        };
        if request.method() != Method::CONNECT {
            let secure = request.uri().scheme_str() == Some("https");
            if secure && !self.inspects(&destination) {
                return Err(self
                    .refuse_unread(malformed(
                        "this is a proxy: for https://, send CONNECT HOST:PORT",
                    ))
                    .await);
            }
            return self.clone().pass(Site { destination, secure }, request).await;
        }
        let parent = crate::request::traceparent(request.headers());
        let opened = self.open(&destination, "CONNECT", parent.as_deref()).await?;
        *taking.lock() = Some((hyper::upgrade::on(&mut request), opened, destination));
        Ok(Response::new(whole("")))
    }
}
