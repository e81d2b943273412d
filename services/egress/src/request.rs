//! A request or a tunnel, on its way through the gate.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Method, Request, Response, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, upgrade::OnUpgrade};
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
    metering::{self, Again, Metered, Meters},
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

/// The response, and the call to send again if the provider has turned down what the door added.
type Answered = Result<(Response<Body>, Option<Again>), Unmade>;

struct Passing {
    proxy: Arc<Proxy>,
    site: Site,
    /// `None` for a tunnel.
    request: Option<(Request<Body>, Seen)>,
    passage: Option<Passage>,
    meters: Meters,
}

struct Cleared {
    way: Way,
    request: Option<(Request<Body>, Seen)>,
    scrubber: Scrubber,
    inspected: bool,
    capture: bool,
    meters: Meters,
}

impl Crossing for Passing {
    type Grant = Cleared;

    async fn decide(&mut self) -> Result<Allowed, Denial> {
        let (seen, caller) = (self.request.as_ref().map(|it| &it.1), &self.proxy.caller);
        let (allowed, passage) = self.proxy.judge(&self.site, seen)?;
        if let Some((request, _)) = &self.request {
            if request.method() == Method::CONNECT || !request.uri().path().starts_with('/') {
                return Err(malformed("a request to a host names a path"));
            }
            let is_ruled = passage.route.inspected
                || passage.route.may_be_metered && caller.has_budget_on_models()
                || !caller.pass.guardrails().is_empty();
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
        self.passage = Some(passage);
        Ok(allowed)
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
        let (meters, tab) =
            metering::reserve(&self.proxy, &self.site, meter, self.request.as_mut()).await?;
        self.meters = meters;
        // Bytes are drawn as they pass. This refuses in words what would only be cut.
        drop(caller.draw(Measure::EgressBytes).await?);
        // Last, so that it counts in the window in which it starts, however slowly its body came.
        Ok(Tab { draws: Vec::from_iter(caller.draw(Measure::Requests).await?), ..tab })
    }

    async fn prepare(self) -> Result<(Cleared, Detail), Denial> {
        let Self { proxy, site, mut request, passage, meters } = self;
        let passage = passage.ok_or_else(|| malformed("this was not judged"))?;
        let config = &proxy.caller.node.config;
        let (way, mut detail) =
            site.destination.way(&passage.route, &proxy.outside.resolver, config).await?;
        detail.extend(meters.call.iter().flat_map(Metered::detail));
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
                inspected: passage.route.inspected || site.secure || meters.call.is_some(),
                capture: passage.capture,
                meters,
            },
            detail,
        ))
    }
}

impl Proxy {
    /// What the profile says of a request, or with `None` of a tunnel.
    pub fn judge(&self, site: &Site, seen: Option<&Seen>) -> Result<(Allowed, Passage), Denial> {
        let Destination { host, port } = &site.destination;
        let passage = egress::judge(&self.caller.profile, self.tool_server(), host, *port, seen)?;
        // Where only a budget has opened TLS, guardrails judge as strictly as they would the tunnel.
        let request = seen.filter(|_| passage.route.inspected || !site.secure).cloned();
        let subject = Subject { place: Some((host.clone(), *port)), request, ..Subject::default() };
        let is_inspected = passage.route.inspected || site.secure;
        let detail = Vec::from_iter(is_inspected.then_some(("inspected", json!(true))));
        Ok((Allowed { ruling: passage.ruling.clone(), subject, detail }, passage))
    }

    pub fn begin(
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
            meters: Meters::default(),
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
        // An origin ignores the header on anything but a bare GET, and would act on the body.
        let upgrades = request.method() == Method::GET
            && hyper::body::Body::is_end_stream(request.body())
            && request
                .headers()
                .get(header::UPGRADE)
                .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let upgrade = upgrades.then(|| hyper::upgrade::on(&mut request));
        let request = request.map(|body| body.map_err(std::io::Error::other).boxed());
        match self.send(site, request, upgrade).await? {
            (response, Some(again)) => again.settle(response).await,
            (response, None) => Ok(response),
        }
    }

    /// One crossing. Boxed, since the meter makes requests of its own on the way.
    pub fn send(
        self: Arc<Self>,
        site: Site,
        request: Request<Body>,
        upgrade: Option<OnUpgrade>,
    ) -> BoxFuture<'static, Answered> {
        self.exchange(site, request, upgrade).boxed()
    }

    async fn exchange(
        self: Arc<Self>,
        site: Site,
        mut request: Request<Body>,
        upgrade: Option<OnUpgrade>,
    ) -> Answered {
        let (method, path) = (request.method().as_str(), request.uri().path());
        let (record, span) =
            self.begin(&site.destination, method, traceparent(request.headers()).as_deref());
        // A path can hold anything, so it is erasable content. A query often holds a secret.
        let mut record = record.with_content(&json!({ "path": path }));
        let upgrades = upgrade.is_some();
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
        // Before anything is judged or shown, so that what is approved is what is sent.
        headers::strip(request.headers_mut(), upgrades);
        let (permit, cleared) = match self.cross((record, span), &site, Some((request, seen))).await
        {
            Err(Unmade::Denied(denial)) if denial.rule == rule::SHADOW && !upgrades => {
                return Ok((crate::answers::as_if_done(), None));
            }
            crossed => crossed?,
        };
        let Cleared { way, request, scrubber, inspected, capture, meters } = cleared;
        let (request, _) =
            request.ok_or_else(|| Unmade::Denied(malformed("there is no request")))?;
        let exchange = Exchange {
            outside: self.outside.clone(),
            site: site.clone(),
            way,
            scrubber,
            upgrade,
            metered: meters.call,
            session: meters.session,
        };
        Ok((exchange.start(permit, request, inspected, capture).await?, meters.again))
    }
}
