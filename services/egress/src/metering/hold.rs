//! Finds the most of a call that the budgets can pay for, and holds it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, header, request::Parts};
use http_body_util::{BodyExt, Limited};
use redoubt_gate::{Allowed, Hold, Tab};
use redoubt_model::{
    budget::{Ask, Budget, Measure},
    meter::{Bound, Call, Catalogue, Dialect, Plan, Provider},
    policy::{Denial, egress::Seen, guardrails::Subject},
};

use super::{Metered, body, memory::Topic, unpriced};
use crate::{
    answers::{Body, whole},
    proxy::{Proxy, Site},
};

const COUNT_LIMIT: Duration = Duration::from_secs(10);
const MAX_COUNT_BYTES: usize = 64 << 10;
/// Vertex takes the service tier in a header.
const VERTEX_TIER: &str = "x-vertex-ai-llm-shared-request-type";
/// These are about the call, or its WebSocket, and would be wrong on the request that counts it.
const NOT_FOR_A_COUNT: [&str; 7] = [
    "connection",
    "upgrade",
    "sec-websocket-key",
    "sec-websocket-version",
    "sec-websocket-extensions",
    "sec-websocket-protocol",
    "idempotency-key",
];

/// Who asks a model, and where.
pub struct Asker {
    pub proxy: Arc<Proxy>,
    pub site: Site,
    /// As the agent sent it, before any secret is put in.
    pub head: Parts,
}

impl Asker {
    pub fn new(proxy: &Arc<Proxy>, site: &Site, request: &mut Request<Body>) -> Self {
        let (head, body) = std::mem::take(request).into_parts();
        *request = Request::from_parts(head.clone(), body);
        Self { proxy: proxy.clone(), site: site.clone(), head }
    }

    pub async fn hold(&self, mut call: Call) -> Result<(Metered, Tab), Denial> {
        let (caller, outside) = (&self.proxy.caller, &self.proxy.outside);
        let (topic, provider) = (Topic::of(self), Provider::of(&self.site.destination.host));
        caller.may_pick(Ok(&call.model))?;
        let is_allowed = |it: &Option<String>| caller.may_pick(it.as_deref().ok_or("")).is_ok();
        if !call.fallbacks.iter().all(is_allowed) {
            call.fallbacks.clear();
        }
        let earlier = call.earlier.as_ref().map(|id| topic.key(id));
        if let Some(earlier) = earlier.and_then(|key| outside.memory.replies.get(key)) {
            call.recall(earlier);
        }
        if self.head.headers.get_all(VERTEX_TIER).iter().any(|it| it != "flex") {
            call.tier = Some("priority".into());
        }
        let dialect = (self.head.extensions.get().copied())
            .or_else(|| outside.memory.dialects.get(topic.key(&call.model)))
            .unwrap_or(Dialect::of(provider));
        dialect.settle_tier(&mut call);
        let spend = caller.budgets(Measure::Spend);
        let (has_spend, own) = (!spend.is_empty(), caller.clone());
        // The price lists are parsed here, when they are first needed.
        let price = move || {
            let (profile, updates) = (own.profile.clone(), own.price_updates());
            Ok(Bound::new(call, Catalogue { profile, updates, provider }, has_spend))
        };
        let mut bound = caller.evaluate(price).await?;
        let budgets = [spend, caller.budgets(Measure::Tokens)].concat();
        let mut held = None;
        if !budgets.is_empty() {
            let unbounded = |why| unpriced(format!("this has a budget on it, and {why}"));
            bound.check(has_spend).map_err(unbounded)?;
            held = self.fit(&mut bound, &budgets).await?;
        }
        let terms = held.as_ref().map(|(plan, hold)| (*plan, hold.units));
        let metered = Metered::new(caller, bound, terms, dialect, (outside.clone(), topic));
        Ok((metered, Tab { hold: held.map(|it| it.1), ..Tab::default() }))
    }

    /// Gives up as little as it can: first some searches, then the hope of doing without an exact
    /// count, then fallbacks, then searching at all, and last the room for a long answer.
    async fn fit(
        &self,
        bound: &mut Bound,
        budgets: &[Budget],
    ) -> Result<Option<(Plan, Hold)>, Denial> {
        let (caller, full, [lean, leanest]) =
            (&self.proxy.caller, bound.full_plans(), bound.lean_plans());
        let roomy = |bound: &Bound| -> Vec<(Plan, Ask)> {
            full.iter().map(|it| (*it, bound.ask_with_room(*it, budgets))).collect()
        };
        if let Some(held) = caller.hold_first(roomy(bound)).await? {
            return Ok(Some(held));
        }
        let mut asks = Vec::new();
        if let Some(count) = self.count(&bound.call).await {
            bound.call.take_count(&count);
            asks = roomy(bound);
        }
        if lean != leanest {
            let ask = bound.ask(lean, budgets);
            asks.push((lean, Ask { least: ask.enough.min(ask.most), ..ask }));
        }
        match caller.hold_first(asks).await? {
            Some(held) => Ok(Some(held)),
            None => Ok(caller.hold(bound.ask(leanest, budgets)).await?.map(|it| (leanest, it))),
        }
    }

    /// Asks the provider, in a crossing of its own. It is not tried where it would be refused, or
    /// would wait for a person, since the agent did not ask for it.
    async fn count(&self, call: &Call) -> Option<Bytes> {
        let proxy = &self.proxy;
        let (path, counted) = call.count_request(self.head.uri.path())?;
        let (Allowed { ruling, subject, .. }, _) =
            proxy.judge(&self.site, Some(&Seen::new("POST", &path))).ok()?;
        let holds =
            proxy.caller.guardrails(&Subject { effect: ruling.effect, ..subject }).await.ok()?;
        if !holds.is_empty() || !ruling.holds.is_empty() {
            return None;
        }
        let query = self.head.uri.query().unwrap_or_default().split('&');
        let query = Vec::from_iter(query.filter(|it| !it.starts_with("alt="))).join("&");
        let mut request = Request::from_parts(self.head.clone(), whole(""));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = format!("{path}?{query}").trim_end_matches('?').parse().ok()?;
        let headers = request.headers_mut();
        NOT_FOR_A_COUNT.iter().for_each(|name| drop(headers.remove(*name)));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        body::put(&mut request, counted.into());
        let ask = async {
            let (reply, _) = proxy.clone().send(self.site.clone(), request, None).await.ok()?;
            let is_a_count = reply.status().is_success();
            let reply = Limited::new(reply.into_body(), MAX_COUNT_BYTES).collect().await.ok()?;
            is_a_count.then(|| reply.to_bytes())
        };
        tokio::time::timeout(COUNT_LIMIT, ask).await.ok()?
    }
}
