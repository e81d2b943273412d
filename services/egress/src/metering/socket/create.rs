//! A message from the client. One that calls the model is a crossing of its own.

use std::sync::Arc;

use bytes::Bytes;
use redoubt_chassis::telemetry::Span;
use redoubt_gate::{Allowed, Caller, Crossing, Detail, Outcome, Permit, Tab};
use redoubt_model::{
    budget::Measure,
    json::has_duplicate_key,
    meter::{Call, Endpoint, Shape},
    policy::{Denial, egress::Seen},
    record::Record,
    text::clip,
};
use serde_json::{Value, json};

use super::{Fields, Session};
use crate::{
    destination::malformed,
    metering::{Metered, hold::Asker, unmetered},
};

const CREATE: &str = "response.create";
/// These only stop a reply, or acknowledge one.
const FREE: [&str; 3] = ["response.cancel", "response.interrupt", "response.processed"];

pub enum Event {
    Create(Box<Call>),
    Free,
    /// With why it cannot be metered.
    Unreadable(String),
}

impl Event {
    /// With its lane.
    pub fn read(message: &[u8], is_model_host: bool) -> (String, Self) {
        let fields = Fields::of(message);
        let kind = fields.text("type");
        // No provider can take it for another kind of message.
        let is_plain = !has_duplicate_key(message)
            && !fields.0.keys().any(|it| it != "type" && it.eq_ignore_ascii_case("type"));
        let is_anothers = || {
            !is_model_host && !kind.starts_with("response.") && Shape::of(message) == Shape::Other
        };
        let event = if kind == CREATE {
            Call::read(Endpoint::Responses.into(), message)
                .map_or_else(Self::Unreadable, |it| Self::Create(Box::new(it)))
        } else if is_plain && (FREE.contains(&&*kind) || is_anothers()) {
            Self::Free
        } else {
            Self::Unreadable(format!("no meter reads a message of the type {:?}", clip(&kind, 64)))
        };
        (fields.text("stream_id"), event)
    }
}

/// A call that is under way. Dropping it charges it.
pub struct Pending {
    permit: Permit,
    pub metered: Metered,
    pub has_begun: bool,
    /// Those that an error could answer: itself, any sent since, and any that is no call just before.
    pub messages: u64,
    /// Of an error that is known to answer it.
    pub status: Option<u16>,
}

impl Pending {
    pub fn end(&mut self, outcome: Outcome) {
        self.permit.settle(outcome);
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.status.inspect(|it| self.permit.note("status", *it));
        self.metered.charge(&mut self.permit, true, self.status);
    }
}

struct Create {
    asker: Arc<Asker>,
    seen: Seen,
    call: Option<Call>,
    body: Bytes,
    metered: Option<Metered>,
}

impl Crossing for Create {
    type Grant = (Metered, Bytes);

    async fn decide(&mut self) -> Result<Allowed, Denial> {
        Ok(self.asker.proxy.judge(&self.asker.site, Some(&self.seen))?.0)
    }

    /// The socket was approved as a whole when it was opened.
    async fn show(&mut self) -> Result<Option<Value>, Denial> {
        Ok(None)
    }

    async fn reserve(&mut self, caller: &Caller) -> Result<Tab, Denial> {
        let call = self.call.take().ok_or_else(|| malformed("this was held already"))?;
        let (metered, tab) = self.asker.hold(call).await?;
        self.metered = Some(metered);
        Ok(Tab { draws: Vec::from_iter(caller.draw(Measure::Requests).await?), ..tab })
    }

    async fn prepare(self) -> Result<(Self::Grant, Detail), Denial> {
        let mut metered = self.metered.ok_or_else(|| malformed("this was not held"))?;
        let (detail, body) = (metered.detail(), metered.rewrite(self.body)?);
        Ok(((metered, body), detail))
    }
}

impl Session {
    /// As the record of the request that opened the socket, which is what its grant covers.
    fn begin(&self) -> (Record, Span) {
        let Asker { proxy, site, head } = &*self.asker;
        let parent = crate::request::traceparent(&head.headers);
        let (record, span) = proxy.begin(&site.destination, "GET", parent.as_deref());
        (record.with("upgrade", "websocket").with_content(&json!({ "path": self.seen.sent })), span)
    }

    /// Holds and records a call. Gives the message to send for it.
    pub(super) async fn create(&self, call: Call, body: Bytes) -> Result<(Pending, Bytes), Denial> {
        let (asker, seen, (record, span)) = (self.asker.clone(), self.seen.clone(), self.begin());
        let create = Create { asker, seen, call: Some(call), body, metered: None };
        let crossed = self.asker.proxy.caller.cross(record.with("event", CREATE), span, create);
        let (mut permit, (metered, body)) = crossed.await?;
        // The effect itself runs under the socket's permit, which a freeze ends.
        permit.run(async {}).await?;
        permit.note("body_sha256", redoubt_model::digest(&body));
        permit.note("body_bytes", body.len());
        Ok((Pending { permit, metered, has_begun: false, messages: 0, status: None }, body))
    }

    /// For a message that cannot be metered. A refusal is recorded.
    pub(super) async fn let_by(&self, why: &str) -> Result<(), Denial> {
        let caller = &self.asker.proxy.caller;
        match unmetered(caller, why).map(drop) {
            Ok(()) => Ok(()),
            Err(denial) => Err(caller.refuse(self.begin().0, denial).await),
        }
    }
}
