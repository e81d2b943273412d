//! The right to cause one recorded effect.

use std::time::Instant;

use jiff::Timestamp;
use redoubt_chassis::{
    ms_since,
    telemetry::{Span, SpanKind},
};
use redoubt_enforcer::Pass;
use redoubt_model::{
    freeze::Verdict,
    policy::Denial,
    record::{NOT_STARTED, Record},
};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use crate::{Caller, Charge, Flow, Tab};

/// What came of a crossing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    NotStarted,
    /// The workload went away first.
    Cancelled,
    Completed,
    /// The other side could not be reached, or answered with an error.
    Failed,
    /// The other side broke off midway.
    CutShort,
    /// The door refused what followed.
    Refused,
    Frozen,
    /// A guardrail came to forbid it.
    Withdrawn,
    /// It was sent, and no answer came.
    Unknown,
}

impl Outcome {
    fn name(self) -> &'static str {
        match self {
            Self::NotStarted => NOT_STARTED,
            Self::Cancelled => "cancelled",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::CutShort => "cut_short",
            Self::Refused => "refused",
            Self::Frozen => "frozen",
            Self::Withdrawn => "withdrawn",
            Self::Unknown => "unknown",
        }
    }
}

/// Code that causes an effect takes one of these. Dropping it settles its cost, and records the outcome.
pub struct Permit {
    caller: Caller,
    pass: Pass,
    opening: Record,
    /// For the outcome's record, as erasable content.
    pub content: Option<Value>,
    granted: Instant,
    outcome: Outcome,
    notes: Vec<(&'static str, Value)>,
    /// The effect's own span, and the crossing's.
    spans: [Span; 2],
    room: Option<OwnedSemaphorePermit>,
    tab: Tab,
    charge: Charge,
}

impl Permit {
    pub(crate) fn new(caller: Caller, pass: Pass, opening: Record) -> Self {
        caller.tallies.open(caller.token(), &opening);
        Self {
            caller,
            pass,
            content: None,
            opening,
            granted: Instant::now(),
            outcome: Outcome::NotStarted,
            notes: Vec::new(),
            spans: Default::default(),
            room: None,
            tab: Tab::default(),
            charge: Charge::default(),
        }
    }

    pub(crate) fn taking(mut self, room: OwnedSemaphorePermit, tab: Tab) -> Self {
        (self.room, self.tab) = (Some(room), tab);
        self
    }

    pub(crate) fn within(mut self, mut crossing: Span) -> Self {
        crossing.set("redoubt.decision", "allow");
        let (traces, parent) = (&self.caller.node.traces, crossing.traceparent());
        self.spans = [traces.span("upstream", SpanKind::Client, parent.as_deref()), crossing];
        self
    }

    /// The record that was committed, without its content.
    pub fn record(&self) -> &Record {
        &self.opening
    }

    /// What to tell the other side, so that its spans join the trace.
    pub fn traceparent(&self) -> Option<String> {
        self.spans[0].traceparent()
    }

    /// Runs some of the effect. It stalls while the lease is out, and is dropped by a freeze or
    /// a guardrail.
    pub async fn run<T>(&mut self, effect: impl Future<Output = T>) -> Result<T, Denial> {
        self.outcome = Outcome::Cancelled;
        self.tab.draws.drain(..).for_each(|draw| draw.spend(1));
        self.charge.cost = self.tab.price.take().or(self.charge.cost);
        self.pass.guard(effect).await.map_err(|order| self.caller.stopped_by(&order.0))
    }

    /// The last word stands.
    pub fn charge(&mut self, charge: Charge) {
        self.charge = charge;
    }

    pub fn flow(&self) -> Flow {
        Flow::new(self.caller.clone(), self.tab.is_unmetered)
    }

    /// Adds to the outcome's record.
    pub fn note(&mut self, key: &'static str, value: impl Into<Value>) {
        self.notes.push((key, value.into()));
    }

    pub fn settle(&mut self, outcome: Outcome) {
        self.outcome = outcome;
    }

    /// Settles with an outcome that has a cause.
    pub fn fail(&mut self, outcome: Outcome, cause: impl ToString) {
        self.settle(outcome);
        self.note("error", redoubt_model::text::clip(&cause.to_string(), 1024));
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let (Outcome::Cancelled, Verdict::Frozen(order)) = (self.outcome, self.pass.verdict()) {
            let is_freeze = matches!(self.caller.pass.verdict(), Verdict::Frozen(_));
            self.settle(if is_freeze { Outcome::Frozen } else { Outcome::Withdrawn });
            self.note(if is_freeze { "freeze" } else { "guardrail" }, order);
        }
        let Charge { cost, tokens, is_estimate } = self.charge;
        cost.inspect(|cost| self.note("cost_nano_usd", cost.0));
        tokens.inspect(|tokens| self.note("tokens", *tokens));
        if is_estimate {
            self.note("estimated", true);
        }
        if let Some(mut hold) = self.tab.hold.take() {
            (hold.used, hold.is_estimate) = (self.charge.usage(), is_estimate);
            if hold.held.iter().any(|(measure, held)| hold.used.get(measure) > Some(held)) {
                self.note("overrun", true);
            }
        }
        for span in &mut self.spans {
            span.set("redoubt.outcome", self.outcome.name());
            if !matches!(self.outcome, Outcome::Completed | Outcome::Cancelled) {
                span.fail(self.outcome.name());
            }
        }
        let outcome = self.opening.outcome(Timestamp::now(), self.outcome.name());
        let outcome = outcome.with("duration_ms", ms_since(self.granted));
        let outcome =
            self.notes.drain(..).fold(outcome, |outcome, (key, value)| outcome.with(key, value));
        let content = self.content.take().map(|content| content.to_string());
        self.caller.node.recorder.keep(Record { content, ..outcome });
        self.caller.tallies.close(self.caller.token(), &self.opening, self.outcome, &self.charge);
    }
}
