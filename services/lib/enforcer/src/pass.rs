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
    freeze::{Order, OrderId, Verdict},
    token::RunToken,
};
use tokio_util::sync::CancellationToken;

use crate::{Enforcer, now};

/// The freeze that revoked a pass, for good.
#[derive(Debug)]
pub struct Frozen(pub OrderId);

#[derive(Clone)]
pub struct Pass(Arc<Standing>);

struct Standing {
    enforcer: Arc<Enforcer>,
    token: RunToken,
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
    pub fn pass(self: &Arc<Self>, token: RunToken) -> Pass {
        Pass(Arc::new(Standing { enforcer: self.clone(), token, judged: Mutex::new(None) }))
    }

    /// Resolves when all the work that `freeze` revoked is gone, and its sockets with it.
    pub(crate) async fn cut(&self, freeze: &Order) {
        let revoked = |guarded: &&Guarded| guarded.pass.token().is_revoked_by(freeze);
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

    /// Reads the clock each time, so that a process which was itself stopped cannot act on a lease
    /// that ran out meanwhile.
    pub fn verdict(&self) -> Verdict {
        let state = self.0.enforcer.state.read();
        let version = state.orders.version();
        let mut judged = self.0.judged.lock();
        judged.take_if(|(at, _)| *at != version);
        let (_, verdict) = judged.get_or_insert_with(|| (version, state.judge(&self.0.token)));
        state.under_lease(verdict.clone(), now())
    }

    /// The verdict, after waiting up to `patience` for a hold to end.
    pub async fn settled(&self, patience: Duration) -> Verdict {
        self.0.enforcer.wait_until(patience, || self.verdict() != Verdict::Hold).await;
        self.verdict()
    }

    /// Polls `work` only while the verdict is to go: a hold stalls it, and a freeze drops it. The
    /// enforcer confirms a freeze only after that drop. Tasks that `work` spawns are not covered.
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
