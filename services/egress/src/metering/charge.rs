//! A call that is under way: its reply is read as it passes, and charged when it ends.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{StatusCode, header, response::Parts};
use redoubt_gate::{Caller, Charge, Detail, Permit};
use redoubt_model::{
    meter::{Bill, Bound, Dialect, Plan, Reader},
    policy::Denial,
    text::clip,
};
use serde_json::json;

use super::{body, memory::Topic};
use crate::{Outside, destination::malformed};

const OVERLOADED: u16 = 529;
/// A client that has kept the door waiting this long may have left events unread behind it.
const MAX_LAG: Duration = Duration::from_secs(1);

/// How long a reply is still read after its client has left.
const LINGER_LIMIT: Duration = Duration::from_secs(120);

/// Resolves when a reply that nobody waits for is no longer worth reading. A provider reports its
/// usage last, so a reply that is cut costs its whole hold, and two presses of Escape would use up a budget.
pub async fn linger(budgeted: Option<&Caller>) {
    if let Some(caller) = budgeted {
        let _ = tokio::time::timeout(LINGER_LIMIT, caller.run_ended()).await;
    }
}

pub struct Metered {
    /// The run, if a budget holds for this call.
    pub budgeted: Option<Caller>,
    pub(super) bound: Bound,
    /// The plan and the cap that a budget holds, if there is one.
    pub(super) held: Option<(Plan, u64)>,
    pub(super) dialect: Dialect,
    /// Where to remember the reply, until that is done.
    memory: Option<(Arc<Outside>, Topic)>,
    reader: Option<Reader>,
    pub lag: Lag,
}

/// How long a reply has waited for its client to read.
#[derive(Default)]
pub struct Lag {
    before: Duration,
    since: Option<Instant>,
}

impl Lag {
    pub fn begin(&mut self) {
        self.since = Some(Instant::now());
    }

    pub fn end(&mut self) {
        (self.before, self.since) = (self.total(), None);
    }

    fn total(&self) -> Duration {
        self.before + self.since.map(|it| it.elapsed()).unwrap_or_default()
    }
}

/// Whether an answer with this status is sure to have billed nothing.
pub fn is_turned_away(status: u16) -> bool {
    (300..500).contains(&status) && status != StatusCode::REQUEST_TIMEOUT
        || status == StatusCode::SERVICE_UNAVAILABLE
        || status == OVERLOADED
}

impl Metered {
    pub(super) fn new(
        caller: &Caller,
        bound: Bound,
        held: Option<(Plan, u64)>,
        dialect: Dialect,
        memory: (Arc<Outside>, Topic),
    ) -> Self {
        let budgeted = held.map(|_| caller.clone());
        Self {
            budgeted,
            bound,
            held,
            dialect,
            memory: Some(memory),
            reader: None,
            lag: Lag::default(),
        }
    }

    /// The body to send in place of the one that came.
    pub(super) fn rewrite(&mut self, came: Bytes) -> Result<Bytes, Denial> {
        match self.bound.call.rewrite(self.held, self.dialect) {
            Ok(Some(changed)) => Ok(body::in_place_of(came, changed)),
            Ok(None) => Ok(came),
            Err(error) => Err(malformed(error.to_string())),
        }
    }

    pub fn detail(&self) -> Detail {
        let (whole, priced_as) =
            (self.bound.whole(), self.bound.quote().and_then(|it| it.priced_as.as_ref()));
        let mut detail = vec![("model", json!(clip(&self.bound.call.model, 128)))];
        detail.extend(priced_as.map(|it| ("priced_as", json!(it))));
        if let Some((plan, cap)) = self.held {
            let terms = [
                ("output_cap", json!(cap), self.bound.most_output() > 0),
                ("search_cap", json!(plan.searches), whole.searches > 0),
                ("fallbacks", json!(plan.falls_back), whole.falls_back),
                ("service_tier", json!("default"), plan.pins_tier),
            ];
            detail.extend(terms.into_iter().filter(|it| it.2).map(|it| (it.0, it.1)));
        }
        detail
    }

    pub fn begin_reply(&mut self, reply: &mut Parts) {
        let is_stream = reply
            .headers
            .get(header::CONTENT_TYPE)
            .is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"));
        let hides_usage = self.dialect.hides_usage(&self.bound.call);
        if is_stream && hides_usage {
            reply.headers.remove(header::CONTENT_LENGTH);
        }
        self.reader = Some(Reader::new(self.bound.call.endpoint, is_stream, hides_usage));
    }

    /// What to pass on.
    pub fn feed(&mut self, piece: Bytes) -> io::Result<Bytes> {
        let passed = self.reader.as_mut().and_then(|it| it.feed(&piece));
        self.take_stock()?;
        Ok(passed.map_or(piece, Bytes::from))
    }

    /// One message of a WebSocket. Says whether it was the reply's last.
    pub(super) fn feed_message(&mut self, message: &[u8]) -> io::Result<bool> {
        let endpoint = self.bound.call.endpoint;
        let reader = self.reader.get_or_insert_with(|| Reader::new(endpoint, true, false));
        reader.read(message);
        let is_final = reader.is_final();
        self.take_stock().map(|()| is_final)
    }

    pub fn has_usage(&self) -> bool {
        self.reader.as_ref().is_some_and(Reader::is_final)
    }

    pub fn finish(&mut self) -> Bytes {
        let rest = self.reader.as_mut().map(Reader::finish).unwrap_or_default();
        let _ = self.take_stock();
        rest.into()
    }

    /// Before the client has the last event, since its next call can follow at once. The error
    /// cuts a reply that would go on searching past its hold.
    fn take_stock(&mut self) -> io::Result<()> {
        let Some(reader) = &self.reader else { return Ok(()) };
        if let Some((outside, topic)) = self.memory.take_if(|_| reader.is_final()) {
            let report = reader.report();
            if let Some((id, left)) = report.id.as_ref().zip(self.bound.leaves(&report)) {
                outside.memory.replies.insert(topic.key(id), left);
            }
        }
        match self.held {
            Some((plan, _)) if reader.tool_rounds() > self.bound.most_tool_rounds(plan) => {
                Err(io::Error::other("the model searched more often than its hold pays for"))
            }
            _ => Ok(()),
        }
    }

    /// What is not known is charged as the most that it could have been.
    pub fn charge(&self, permit: &mut Permit, is_sent: bool, status: Option<u16>) {
        let bound = &self.bound;
        let terms = self.held.unwrap_or_else(|| (bound.whole(), bound.most_output()));
        let report = self.reader.as_ref().map(Reader::report);
        let is_unbilled = !is_sent || status.is_some_and(is_turned_away);
        let report = report.filter(|it| !is_unbilled || it.tokens.is_some());
        let bill =
            match report.and_then(|it| bound.reported(terms, &it, self.lag.total() < MAX_LAG)) {
                Some(bill) => bill,
                None if is_unbilled => {
                    Bill { cost: bound.quote().map(|_| Default::default()), ..Bill::default() }
                }
                None => bound.unreported(terms),
            };
        permit.note("usage", json!(bill.tokens));
        if bill.searches > 0 {
            permit.note("searches", bill.searches);
        }
        let Bill { cost, tokens, is_estimate, .. } = bill;
        permit.charge(Charge { cost, tokens: Some(tokens.total()), is_estimate });
    }
}
