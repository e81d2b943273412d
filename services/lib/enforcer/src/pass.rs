//! A run's standing with one enforcer, and the means to act only while it is good.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::Poll,
    time::Duration,
};

use parking_lot::Mutex;
use redoubt_model::{
    freeze::{Action, Enforcement, Order, OrderId, OrderSet, Verdict},
    policy::guardrails::{Guardrails, Subject},
    token::RunToken,
};
use tokio_util::sync::CancellationToken;

use crate::{Enforcer, now};

/// The order that revoked a pass, for good: a freeze, or for one crossing a guardrail.
#[derive(Debug)]
pub struct Frozen(pub OrderId);

#[derive(Clone)]
pub struct Pass(Arc<Standing>);

struct Standing {
    enforcer: Arc<Enforcer>,
    token: RunToken,
    /// The one crossing that it is for, if it is not for the whole run.
    subject: Option<Subject>,
    /// What the orders said, and at which version of them.
    judged: Mutex<Option<(usize, Verdict)>>,
}

/// Work in progress under a pass.
pub(crate) struct Guarded {
    pass: Pass,
    gone: CancellationToken,
}

/// Removes its entry when the work has been dropped.
struct Registration<'a>(&'a Enforcer, u64);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        if let Some(guarded) = self.0.guarded.lock().remove(&self.1) {
            guarded.gone.cancel();
        }
    }
}

impl Enforcer {
    /// The monitor is not asked before the first of these.
    pub fn is_monitored(self: &Arc<Self>, scope: &redoubt_model::scope::Scope) -> bool {
        self.takes_pulse
            .call_once(|| drop(tokio::spawn(crate::pulse::take_for_ever(self.clone()))));
        self.pulse.read().covers(scope)
    }

    pub fn pass(self: &Arc<Self>, token: RunToken) -> Pass {
        if token.monitored {
            self.is_monitored(&token.scope);
        }
        Pass(Arc::new(Standing {
            enforcer: self.clone(),
            token,
            subject: None,
            judged: Mutex::new(None),
        }))
    }

    /// Resolves when all the work that `freeze` revoked is gone, and its sockets with it.
    pub(crate) async fn cut(&self, freeze: &Order) {
        let is_guardrail = matches!(freeze.terms.action, Action::Guard { .. });
        let revoked = |guarded: &&Guarded| {
            guarded.pass.is_revoked_by(freeze)
                || is_guardrail && guarded.pass.verdict() == Verdict::Frozen(freeze.id.clone())
        };
        let leaving: Vec<_> =
            self.guarded.lock().values().filter(revoked).map(|g| g.gone.clone()).collect();
        for gone in leaving {
            gone.cancelled().await;
        }
    }
}

impl Pass {
    pub fn token(&self) -> &RunToken {
        &self.0.token
    }

    pub fn is_revoked_by(&self, order: &Order) -> bool {
        self.orders(|orders| orders.revoking(self.token()).any(|id| *id == order.id))
    }

    /// Whether it is revoked by something that no thaw makes good.
    pub fn is_ended(&self) -> bool {
        matches!(self.verdict(), Verdict::Frozen(id) if !self.orders(|it| it.is_freeze(&id)))
    }

    /// A pass for one crossing, which a guardrail that comes to forbid it revokes too. Conditions
    /// are not evaluated again, since a verdict must be quick.
    pub fn for_crossing(&self, subject: Subject) -> Self {
        let (enforcer, token) = (self.0.enforcer.clone(), self.0.token.clone());
        let subject = Some(Subject { args: None, ..subject });
        Self(Arc::new(Standing { enforcer, token, subject, judged: Mutex::new(None) }))
    }

    /// Those over the run, by the ids of their orders.
    pub fn guardrails(&self) -> Vec<(OrderId, Arc<Guardrails>)> {
        let state = self.0.enforcer.state.read();
        let over =
            state.orders.guardrails().filter(|(it, _)| it.terms.scope.covers(&self.0.token.scope));
        over.map(|(order, rules)| (order.id.clone(), rules.clone())).collect()
    }

    fn judge(&self, state: &Enforcement) -> Verdict {
        let (Standing { token, subject, .. }, verdict) = (&*self.0, state.judge(&self.0.token));
        let forbids = |(order, rules): &(&Order, &Arc<Guardrails>)| {
            order.terms.scope.covers(&token.scope)
                && subject
                    .as_ref()
                    .is_some_and(|it| rules.forbid.iter().any(|rule| rule.matches(it)))
        };
        match state.orders.guardrails().find(forbids) {
            Some((order, _)) if !matches!(verdict, Verdict::Frozen(_)) => {
                Verdict::Frozen(order.id.clone())
            }
            _ => verdict,
        }
    }

    /// Reads the clock each time, so that a process which was itself stopped cannot act on a lease
    /// that ran out meanwhile.
    pub fn verdict(&self) -> Verdict {
        let state = self.0.enforcer.state.read();
        let version = state.version();
        let mut judged = self.0.judged.lock();
        judged.take_if(|(at, _)| *at != version);
        let (_, verdict) = judged.get_or_insert_with(|| (version, self.judge(&state)));
        match state.under_lease(verdict.clone(), now()) {
            Verdict::Go if self.lacks_monitor() => Verdict::Hold,
            verdict => verdict,
        }
    }

    /// Whether the run requires a live monitor, and has none.
    pub fn lacks_monitor(&self) -> bool {
        self.0.token.monitored && !self.0.enforcer.pulse.read().covers(&self.0.token.scope)
    }

    pub fn orders<T>(&self, read: impl FnOnce(&OrderSet) -> T) -> T {
        self.0.enforcer.orders(read)
    }

    /// The verdict, after waiting up to `patience` for a hold to end.
    pub async fn settled(&self, patience: Duration) -> Verdict {
        self.0.enforcer.wait_until(patience, || self.verdict() != Verdict::Hold).await;
        self.verdict()
    }

    /// Polls `work` only while the verdict is to go: a hold stalls it, and a freeze drops it. The
    /// enforcer confirms a freeze only after that drop. Tasks that `work` spawns are not covered.
    /// Box it if it is large: each function that awaits an argument holds room for it twice.
    pub async fn guard<T>(&self, work: impl Future<Output = T>) -> Result<T, Frozen> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let enforcer = &*self.0.enforcer;
        let registration = Registration(enforcer, NEXT.fetch_add(1, Ordering::Relaxed));
        let guarded = Guarded { pass: self.clone(), gone: CancellationToken::new() };
        enforcer.guarded.lock().insert(registration.1, guarded);
        let mut changed = enforcer.changed.subscribe();
        // Declared after the registration, and so dropped before it.
        let mut work = pin!(work);
        loop {
            let step = poll_fn(|cx| match self.verdict() {
                Verdict::Go => work.as_mut().poll(cx).map(Ok),
                Verdict::Hold => Poll::Pending,
                Verdict::Frozen(freeze) => Poll::Ready(Err(Frozen(freeze))),
            });
            tokio::select! {
                biased;
                ended = step => return ended,
                _ = changed.changed() => {}
            }
        }
    }
}
