//! A request or a tunnel, on its way through the gate.

use std::sync::Arc;

use http::{HeaderMap, Method, Request, Response, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use redoubt_chassis::{telemetry::Span, web::UpstreamProxy};
use redoubt_gate::{Allowed, Caller, Crossing, Detail, Permit, Tab};
use redoubt_model::{
    budget::Measure,
    policy::{
        Advice, Denial,
        egress::{self, Passage, Seen},
        guardrails::Subject,
        rule,
    },
    record::{PLACEHOLDERS, Record, TRACEPARENT},
    text::clip,
};
use serde_json::{Value, json};

use crate::{
    answers::{Body, Unmade},
    destination::{Destination, Way, malformed},
    forward::Exchange,
    headers, inject,
    metering::{self, Metered},
    proxy::{Proxy, Site},
    scrub::Scrubber,
    shown,
    upstream::{Socket, Upstream},
};

/// With these a request could be one thing here and another at the origin.
const OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

pub fn traceparent(headers: &HeaderMap) -> Option<String> {
    headers.get(TRACEPARENT)?.to_str().ok().map(str::to_owned)
}

struct Passing {
    proxy: Arc<Proxy>,
    site: Site,
    /// `None` for a tunnel.
    request: Option<(Request<Body>, Seen)>,
    passage: Option<Passage>,
    metered: Option<Metered>,
}

struct Cleared {
    way: Way,
    request: Option<(Request<Body>, Seen)>,
    scrubber: Scrubber,
    inspected: bool,
    capture: bool,
    metered: Option<Metered>,
}

impl Crossing for Passing {
    type Grant = Cleared;

    async fn decide(&mut self) -> Result<Allowed, Denial> {
        let (Destination { host, port }, caller) = (&self.site.destination, &self.proxy.caller);
        let seen = self.request.as_ref().map(|it| &it.1);
        let passage = egress::judge(&caller.profile, self.proxy.tool_server(), host, *port, seen)?;
        if let Some((request, _)) = &self.request {
            if request.method() == Method::CONNECT || !request.uri().path().starts_with('/') {
                return Err(malformed("a request to a host names a path"));
            }
            let is_ruled = passage.route.inspected || !caller.pass.guardrails().is_empty();
            // Some origins read `_` in a name as `-`.
            let has = |name: &str| {
                request.headers().keys().any(|it| it.as_str().replace('_', "-") == name)
            };
            if let Some(name) = OVERRIDES.iter().find(|it| is_ruled && has(it)) {
                let reason = format!(
                    "{name} would make this another request at the origin; send that request itself"
                );
                return Err(Denial::new(rule::INSPECTION, Advice::GiveUp, reason));
            }
        }
        let subject = Subject {
            place: Some((host.clone(), *port)),
            request: seen.cloned(),
            ..Subject::default()
        };
        let (ruling, inspected) = (passage.ruling.clone(), passage.route.inspected);
        self.passage = Some(passage);
        Ok(Allowed {
            ruling,
            subject,
            detail: Vec::from_iter(inspected.then_some(("inspected", json!(true)))),
        })
    }

    async fn show(&mut self) -> Result<Option<Value>, Denial> {
        let Destination { host, port } = &self.site.destination;
        match &mut self.request {
            _ if self.proxy.is_remote => Ok(None),
            Some((request, _)) => shown::request(&self.site, request).await.map(Some),
            None => Ok(Some(
                json!({ "host": host.to_string(), "port": port, "tunnel": "one connection, whose content is not seen" }),
            )),
        }
    }

    async fn reserve(&mut self, caller: &Caller) -> Result<Tab, Denial> {
        let meter = self.passage.as_ref().and_then(|it| it.meter);
        let (metered, tab) =
            metering::reserve(caller, &self.site.destination.host, meter, self.request.as_mut())
                .await?;
        self.metered = metered;
        // Bytes are drawn as they pass. This refuses in words what would only be cut.
        drop(caller.draw(Measure::EgressBytes).await?);
        // Last, so that it counts in the window in which it starts, however slowly its body came.
        Ok(Tab { draws: Vec::from_iter(caller.draw(Measure::Requests).await?), ..tab })
    }

    async fn prepare(self) -> Result<(Cleared, Detail), Denial> {
        let Self { proxy, site, mut request, passage, metered } = self;
        let passage = passage.ok_or_else(|| malformed("this was not judged"))?;
        let through = proxy.caller.node.config.upstream_proxy.as_ref();
        let (way, mut detail) =
            site.destination.way(&passage.route, &proxy.outside.resolver, through).await?;
        detail.extend(metered.iter().flat_map(Metered::detail));
        let mut scrubber = Scrubber::default();
        if let Some((request, _)) = request.as_mut().filter(|_| !passage.secrets.is_empty()) {
            let sent;
            (scrubber, sent) = inject::secrets(
                &proxy.caller,
                &site,
                &way,
                &passage.secrets,
                request.headers_mut(),
            )
            .await?;
            detail.extend((!sent.is_empty()).then(|| ("secret", sent.join(", ").into())));
        }
        // A proxy that is sent the request itself may quote it, with its own password in it.
        if let (
            Way::Through(UpstreamProxy { authorization: Some(shown), .. }),
            Some((request, _)),
            false,
        ) = (&way, &mut request, site.secure)
        {
            scrubber.add(shown.trim_start_matches("Basic "));
            inject::ask_for_plain_reply(request.headers_mut());
        }

        Ok((
            Cleared {
                way,
                request,
                scrubber,
                inspected: passage.route.inspected,
                capture: passage.capture,
                metered,
            },
            detail,
        ))
    }
}

impl Proxy {
    fn begin(
        &self,
        destination: &Destination,
        method: &str,
        parent: Option<&str>,
    ) -> (Record, Span) {
        let (method, host) = (clip(method, 32).into_owned(), destination.host.to_string());
        let mut span = self.caller.span(&method, parent);
        span.set("http.request.method", method.clone());
        span.set("server.address", host.clone());
        span.set("server.port", i64::from(destination.port));
        let record = self.record(&destination.to_string());
        (record.with("host", host).with("port", destination.port).with("method", method), span)
    }

    async fn cross(
        self: &Arc<Self>,
        (record, span): (Record, Span),
        site: &Site,
        request: Option<(Request<Body>, Seen)>,
    ) -> Result<(Permit, Cleared), Unmade> {
        let seen = request.as_ref().map(|(_, seen)| seen.clone());
        let passing = Passing {
            proxy: self.clone(),
            site: site.clone(),
            request,
            passage: None,
            metered: None,
        };
        let crossed = self.caller.cross(record, span, passing).await;
        if let Err(denial) = &crossed {
            self.tell_launcher(&site.destination, seen.as_ref(), denial).await;
        }
        crossed.map_err(Unmade::Denied)
    }

    pub async fn open_tunnel(
        self: &Arc<Self>,
        destination: &Destination,
        method: &str,
        parent: Option<&str>,
    ) -> Result<(Upstream, Socket), Unmade> {
        let ((record, span), site) = (
            self.begin(destination, method, parent),
            Site { destination: destination.clone(), secure: false },
        );
        let (permit, cleared) =
            self.cross((record.with("content_seen", false), span), &site, None).await?;
        let connected = Upstream::connect(permit, &cleared.way, Some(destination)).await;
        connected.map_err(|cause| Unmade::Unanswered(site.destination, cause))
    }

    /// The response, as soon as its head has come.
    pub async fn pass(
        self: Arc<Self>,
        site: Site,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, Unmade> {
        let (method, path) = (request.method().as_str(), request.uri().path());
        let (record, span) =
            self.begin(&site.destination, method, traceparent(request.headers()).as_deref());
        // A path can hold anything, so it is erasable content. A query often holds a secret.
        let mut record = record.with_content(&json!({ "path": path }));
        let upgrades = request
            .headers()
            .get(header::UPGRADE)
            .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let seen = Seen { upgrades, ..Seen::new(method, path) };
        if upgrades {
            record = record.with("upgrade", "websocket");
        }
        // So that an auditor can tell a client's own retry from an agent's decision.
        if let Some(count) = request
            .headers()
            .get("x-stainless-retry-count")
            .and_then(|it| it.to_str().ok()?.parse::<u16>().ok())
        {
            record = record.with("retry", count);
        }
        let texts = request
            .headers()
            .values()
            .map(|it| it.as_bytes())
            .chain(request.uri().path_and_query().map(|it| it.as_str().as_bytes()));
        if let Some(names) = self.caller.profile.placeholders_in(Vec::from_iter(texts).into_iter())
        {
            record = record.with(PLACEHOLDERS, names);
        }
        let upgrade = upgrades.then(|| hyper::upgrade::on(&mut request));
        let mut request = request.map(|body| body.map_err(std::io::Error::other).boxed());
        // Before anything is judged or shown, so that what is approved is what is sent.
        headers::strip(request.headers_mut(), upgrades);
        let (permit, cleared) = match self.cross((record, span), &site, Some((request, seen))).await
        {
            Err(Unmade::Denied(denial)) if denial.rule == rule::SHADOW && !upgrades => {
                return Ok(crate::answers::as_if_done());
            }
            crossed => crossed?,
        };
        let Cleared { way, request, scrubber, inspected, capture, metered } = cleared;
        let (request, _) =
            request.ok_or_else(|| Unmade::Denied(malformed("there is no request")))?;
        let exchange = Exchange {
            outside: self.outside.clone(),
            site: site.clone(),
            way,
            scrubber,
            upgrade,
            metered,
        };
        exchange.start(permit, request, inspected, capture).await
    }
}
