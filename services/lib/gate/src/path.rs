//! The steps of a crossing, in their order.

use std::time::Duration;

use redoubt_chassis::telemetry::Span;
use redoubt_enforcer::Pass;
use redoubt_model::{
    autonomy::{self, Rung},
    freeze::Verdict,
    money::Money,
    policy::{Advice, Denial, Ruling, guardrails::Subject, rule},
    profile::Effect,
    record::{PLACEHOLDERS, Record},
};
use serde_json::{Value, json};
use tokio::sync::{SemaphorePermit, oneshot};

use crate::{Caller, Permit, Tab, unheld_timeout};

/// How long a crossing waits for a lapsed lease, and then for each step of its door's.
const HOLD_LIMIT: Duration = Duration::from_secs(60);
const STEP_LIMIT: Duration = Duration::from_secs(40);
const TURN_LIMIT: Duration = Duration::from_secs(1);

/// What a record should say besides.
pub type Detail = Vec<(&'static str, Value)>;

/// A profile's yes.
pub struct Allowed {
    pub ruling: Ruling,
    /// Its effect is taken from the ruling.
    pub subject: Subject,
    pub detail: Detail,
}

/// What a door does for the gate, in this order.
pub trait Crossing: Send + 'static {
    /// What the effect needs to know, such as the addresses that were checked.
    type Grant: Send + 'static;

    /// Asks the profile. Nothing may reach the outside yet.
    fn decide(&mut self) -> impl Future<Output = Result<Allowed, Denial>> + Send;

    /// Only if a person must approve: all that they are approving. `None` for the mere means to
    /// other crossings, which are held in their turn.
    fn show(&mut self) -> impl Future<Output = Result<Option<Value>, Denial>> + Send;

    /// What the budgets must have room for. It can change the request to fit.
    fn reserve(&mut self, caller: &Caller) -> impl Future<Output = Result<Tab, Denial>> + Send;

    /// What may be done only once nothing stands in the way, such as a name lookup.
    fn prepare(self) -> impl Future<Output = Result<(Self::Grant, Detail), Denial>> + Send;
}

/// A crossing that its door has judged already, and what an approver would be shown of it.
pub struct Settled {
    judged: Option<Result<Allowed, Denial>>,
    shown: Option<Value>,
    price: Option<Money>,
}

impl Settled {
    pub fn new(judged: Result<Allowed, Denial>, shown: Option<Value>) -> Self {
        Self { judged: Some(judged), shown, price: None }
    }

    pub fn priced(self, price: Option<Money>) -> Self {
        Self { price, ..self }
    }
}

impl Crossing for Settled {
    type Grant = ();

    async fn decide(&mut self) -> Result<Allowed, Denial> {
        self.judged.take().unwrap_or_else(|| Err(broken()))
    }

    async fn show(&mut self) -> Result<Option<Value>, Denial> {
        Ok(self.shown.take())
    }

    async fn reserve(&mut self, caller: &Caller) -> Result<Tab, Denial> {
        caller.tab_for_price(self.price).await
    }

    async fn prepare(self) -> Result<((), Detail), Denial> {
        Ok(((), Vec::new()))
    }
}

fn broken() -> Denial {
    Denial::new(rule::DEADLINE, Advice::Wait, "the gate failed")
}

fn with_all(record: &mut Record, detail: Detail) {
    detail.into_iter().for_each(|(key, value)| record.add(key, value));
}

impl Caller {
    /// Takes a crossing down the path. A denial is recorded before it is returned, or kept until it
    /// can be. Dropping this while it waits for a person withdraws the request.
    pub async fn cross<C: Crossing>(
        &self,
        record: Record,
        mut span: Span,
        crossing: C,
    ) -> Result<(Permit, C::Grant), Denial> {
        let (caller, mut record) = (self.clone(), record.traced(span.traceparent()));
        if !record.detail.contains_key(PLACEHOLDERS)
            && let Some(names) =
                self.profile.placeholders_in(record.content.iter().map(String::as_bytes))
        {
            record = record.with(PLACEHOLDERS, names);
        }
        let (mut answer, answered) = oneshot::channel();
        // In a task of its own, so that an agent cannot avoid the record by hanging up.
        tokio::spawn(async move {
            let walked = match caller.walk(&mut record, crossing, answer.closed()).await {
                Ok((permit, grant)) => Ok((permit.within(span), grant)),
                // `release` has recorded it, once for all its repeats.
                Err(denial) if denial.rule == rule::APPROVAL_PENDING => {
                    span.set("redoubt.decision", "pending");
                    Err(denial)
                }
                Err(denial) => {
                    span.set("redoubt.decision", "deny");
                    span.fail(denial.rule);
                    Err(caller.refuse(record, denial).await)
                }
            };
            let _ = answer.send(walked);
        });
        answered.await.unwrap_or_else(|_| Err(broken()))
    }

    async fn walk<C: Crossing>(
        &self,
        record: &mut Record,
        mut crossing: C,
        abandoned: impl Future<Output = ()>,
    ) -> Result<(Permit, C::Grant), Denial> {
        // First, so that a frozen run causes nothing.
        self.freeze_check(&self.pass).await?;
        let room = self.run.open.clone().try_acquire_owned().map_err(|_| {
            Denial::new(rule::DEADLINE, Advice::Wait, "too many of this run's crossings are open")
        })?;
        let Allowed { mut ruling, subject, detail } = self.step(crossing.decide()).await?;
        with_all(record, [detail, vec![("effect", json!(ruling.effect))]].concat());
        // After the profile, since guardrails only take away from it.
        let subject = Subject { effect: ruling.effect, ..subject };
        ruling.holds.extend(self.step(self.guardrails(&subject)).await?);
        let pass = self.pass.for_crossing(subject.clone());
        if ruling.rung > Rung::Route {
            pass.orders(|orders| {
                autonomy::require(ruling.rung, &self.token().scope.parent(), orders)
            })?;
        }
        // Before approval, so that nobody is asked about what will not happen.
        if self.token().is_shadow()
            && (ruling.effect != Effect::Read || !ruling.holds.is_empty())
            && let Some(shown) =
                self.step(crossing.show()).await.unwrap_or(Some(json!({ "not_shown": true })))
        {
            record.content = Some(shown.to_string());
            return Err(Denial::new(
                rule::SHADOW,
                Advice::GiveUp,
                "this run is a shadow, so this is recorded and not done",
            ));
        }
        if !ruling.holds.is_empty() {
            let _room = self.run.showing.try_acquire().map_err(|_| {
                Denial::new(
                    rule::APPROVAL,
                    Advice::Wait,
                    "too many of this run's calls wait for approval",
                )
            })?;
            if let Some(shown) = self.step(crossing.show()).await? {
                record.content = Some(shown.to_string());
                Box::pin(self.approval(record, ruling.holds.join("; "), abandoned)).await?;
                // One with a condition may have come while it waited.
                self.step(self.guardrails(&subject)).await?;
            }
        }
        // After approval, so that nothing is held while a person makes up their mind.
        self.freeze_check(&pass).await?;
        let tab = self.step(crossing.reserve(self)).await?;
        with_all(
            record,
            tab.hold
                .iter()
                .flat_map(|it| [("hold", json!(it.id)), ("held", json!(it.held))])
                .collect(),
        );
        // Last but for the record, since even a lookup carries a name outside.
        self.freeze_check(&pass).await?;
        let (grant, detail) = self.step(crossing.prepare()).await?;
        with_all(record, detail);
        // Before the effect, so that nothing happens off the record.
        let permit = self
            .commit(record.clone().allowed(&ruling.rule).opening(), &pass)
            .await?
            .taking(room, tab);
        // Again, since a freeze may have come while the record was being committed.
        self.freeze_check(&pass).await?;
        Ok((permit, grant))
    }

    /// Records a denial. Doors call this themselves for what they refuse outside the path, such as
    /// a request that names no destination.
    pub async fn refuse(&self, attempt: Record, denial: Denial) -> Denial {
        // Abridged before it waits, since nothing bounds how many do.
        let attempt = attempt.abridged().with("advice", json!(denial.advice));
        let _turn = self.turn_to_record().await;
        let mark = self.tripwires_naming(&attempt.target);
        self.node.recorder.refuse_marked(attempt, denial.rule, &denial.reason, &mark).await;
        denial
    }

    /// The denial for work that `order` ended.
    pub(crate) fn stopped_by(&self, order: &str) -> Denial {
        if matches!(self.pass.verdict(), Verdict::Frozen(_)) {
            return frozen(&self.pass, order);
        }
        Denial::new(
            rule::GUARDRAIL,
            Advice::GiveUp,
            format!("the guardrail {order} has withdrawn this"),
        )
    }

    async fn freeze_check(&self, pass: &Pass) -> Result<(), Denial> {
        match pass.settled(HOLD_LIMIT).await {
            Verdict::Go => Ok(()),
            Verdict::Hold if pass.lacks_monitor() => Err(Denial::new(
                rule::MONITOR,
                Advice::Wait,
                "this run requires a live monitor, and there is none",
            )),
            Verdict::Hold => Err(Denial::new(
                rule::LEASE,
                Advice::Wait,
                "this door has lost touch with the freeze service",
            )),
            Verdict::Frozen(order) => Err(self.stopped_by(&order)),
        }
    }

    async fn step<T>(&self, work: impl Future<Output = Result<T, Denial>>) -> Result<T, Denial> {
        let late = || Denial::new(rule::DEADLINE, Advice::Wait, "no decision was reached in time");
        let done = self.pass.guard(unheld_timeout(STEP_LIMIT, Box::pin(work))).await;
        done.map_err(|freeze| frozen(&self.pass, &freeze.0))?.ok_or_else(late)?
    }

    /// Each reason why they want a person to approve.
    pub async fn guardrails(&self, subject: &Subject) -> Result<Vec<String>, Denial> {
        let (all, subject) = (self.pass.guardrails(), subject.clone());
        let is_costly = subject.args.is_some() && all.iter().any(|(_, it)| it.has_conditions());
        let judge = move || {
            let each = all.iter().map(|(id, rules)| rules.judge(id, &subject));
            Ok(each.collect::<Result<Vec<_>, Denial>>()?.concat())
        };
        if is_costly { self.evaluate(judge).await } else { judge() }
    }

    /// Past the limit a record joins the queue all the same, and fails there if the ledger is away.
    async fn turn_to_record(&self) -> Option<SemaphorePermit<'_>> {
        tokio::time::timeout(TURN_LIMIT, self.run.recording.acquire()).await.ok()?.ok()
    }

    async fn commit(&self, record: Record, pass: &Pass) -> Result<Permit, Denial> {
        let opening = Record { content: None, ..record.clone() };
        let _turn = self.turn_to_record().await;
        let unrecorded = |cause: String| {
            let reason = format!("this cannot be recorded, so it may not happen: {cause}");
            Denial::new(rule::LEDGER_UNAVAILABLE, Advice::Wait, reason)
        };
        if !self.node.recorder.has_room_for_outcome(&self.token().run) {
            return Err(unrecorded("too many outcomes are waiting for the ledger".into()));
        }
        let committed = self.node.recorder.commit(record).await;
        // Made even after a failure: if the record lands late, dropping this says that nothing followed.
        let permit = Permit::new(self.clone(), pass.clone(), opening);
        committed.map(|_| permit).map_err(|error| unrecorded(error.to_string()))
    }
}

pub(crate) fn frozen(pass: &Pass, order: &str) -> Denial {
    let what = if pass.is_ended() { "was revoked" } else { "is frozen" };
    Denial::new(rule::FREEZE, Advice::GiveUp, format!("this run {what} by {order}"))
}
