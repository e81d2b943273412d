//! Calls, requests and bytes are held in blocks, so that most cost no commit of their own. A block
//! is held in full until it is settled, so no total can be exceeded.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use redoubt_model::{
    budget::{Ask, Budget, Line, Measure},
    policy::{Advice, Denial, rule},
};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, sleep_until},
};

use super::Hold;
use crate::Caller;

const LIFE: Duration = Duration::from_secs(1);
/// A stream is slowed, and not cut, by a rate that resets within this many seconds.
const LONGEST_THROTTLE: u64 = 61;

struct Block {
    hold: Hold,
    budgets: Vec<Budget>,
    left: AtomicU64,
    until: Instant,
}

impl Block {
    fn used(&self) -> u64 {
        self.hold.units - self.left.load(Relaxed)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.hold.used = self.budgets.iter().map(|it| (it.measure, self.used())).collect();
    }
}

/// Part of a block. What is not spent goes back to it.
pub struct Draw {
    block: Arc<Block>,
    pub units: u64,
}

impl Draw {
    pub fn spend(mut self, units: u64) {
        self.units = self.units.saturating_sub(units);
    }
}

impl Drop for Draw {
    fn drop(&mut self) {
        self.block.left.fetch_add(self.units, Relaxed);
    }
}

#[derive(Default)]
pub(super) struct Pool {
    block: Mutex<Option<Arc<Block>>>,
    /// The size to ask for next. It follows use, since a door that dies forfeits its blocks.
    appetite: AtomicU64,
    /// Taken to refill. Those who waited for a refill that failed share its denial.
    refused: tokio::sync::Mutex<Option<(Instant, Denial)>>,
}

impl Pool {
    fn with_some_left(&self, budgets: &[Budget]) -> Option<Arc<Block>> {
        self.block.lock().clone().filter(|it| {
            it.budgets == budgets && Instant::now() < it.until && it.left.load(Relaxed) > 0
        })
    }

    fn take(&self, budgets: &[Budget], wanted: u64) -> Option<Draw> {
        let block = self.with_some_left(budgets)?;
        let before = block
            .left
            .fetch_update(Relaxed, Relaxed, |left| (left > 0).then(|| left.saturating_sub(wanted)))
            .ok()?;
        Some(Draw { block, units: before.min(wanted) })
    }

    /// Only the block that ends at `until`, if that is given.
    fn retire(&self, until: Option<Instant>) {
        let block = self.block.lock().take_if(|it| until.is_none_or(|until| it.until == until));
        block.inspect(|it| self.appetite.store(it.used().saturating_mul(2), Relaxed));
    }
}

impl Caller {
    fn pool(&self, measure: Measure) -> &Pool {
        let [calls, requests, bytes] = &self.run.purse.pools;
        match measure {
            Measure::ToolCalls => calls,
            Measure::Requests => requests,
            _ => bytes,
        }
    }

    /// One of `measure`, or `None` if it has no budget.
    pub async fn draw(&self, measure: Measure) -> Result<Option<Draw>, Denial> {
        loop {
            if let Poll::Ready(draw) = self.draw_at_once(measure, 1) {
                return Ok(draw);
            }
            self.refill(measure, 1).await?;
        }
    }

    fn draw_at_once(&self, measure: Measure, wanted: u64) -> Poll<Option<Draw>> {
        let budgets = self.budgets(measure);
        if budgets.is_empty() {
            return Poll::Ready(None);
        }
        self.pool(measure)
            .take(&budgets, wanted)
            .map_or(Poll::Pending, |draw| Poll::Ready(Some(draw)))
    }

    async fn refill(&self, measure: Measure, wanted: u64) -> Result<(), Denial> {
        let (pool, since) = (self.pool(measure), Instant::now());
        let (mut refused, budgets) = (pool.refused.lock().await, self.budgets(measure));
        if let Some((_, denial)) = refused.as_ref().filter(|(time, _)| *time > since) {
            return Err(denial.clone());
        }
        if pool.with_some_left(&budgets).is_some() {
            return Ok(());
        }
        pool.retire(None);
        let lines = budgets.iter().cloned().map(Line::counting).collect();
        let most = pool.appetite.load(Relaxed).max(wanted);
        let held = self
            .hold(Ask { lines, least: 1, enough: wanted, most, is_block: true, regardless: false })
            .await;
        let Some(hold) =
            held.inspect_err(|denial| *refused = Some((Instant::now(), denial.clone())))?
        else {
            return Ok(());
        };
        let until = hold.good_until.into_iter().fold(Instant::now() + LIFE, Instant::min);
        *pool.block.lock() =
            Some(Arc::new(Block { left: hold.units.into(), hold, budgets, until }));
        let caller = self.clone();
        tokio::spawn(async move {
            sleep_until(until).await;
            caller.pool(measure).retire(Some(until));
        });
        Ok(())
    }
}

/// One direction of a connection, whose bytes are drawn before they pass.
pub struct Flow {
    caller: Caller,
    /// As for a `Tab`.
    pub is_unmetered: bool,
    /// In a task, so that a stream which is not being polled holds up no other.
    refill: Option<JoinHandle<Result<(), Denial>>>,
}

impl Flow {
    pub(crate) fn new(caller: Caller, is_unmetered: bool) -> Self {
        Self { caller, is_unmetered, refill: None }
    }

    pub fn is_counted(&self) -> bool {
        self.is_forbidden() || !self.caller.budgets(Measure::EgressBytes).is_empty()
    }

    fn is_forbidden(&self) -> bool {
        self.is_unmetered && self.caller.has_budget_on_models()
    }

    /// From one byte to `wanted`, or `None` if bytes have no budget.
    pub fn poll_draw(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
    ) -> Poll<Result<Option<Draw>, Denial>> {
        if self.is_forbidden() {
            return Poll::Ready(Err(Denial::new(
                rule::UNPRICED,
                Advice::GiveUp,
                "a budget has been set, and this cannot be metered",
            )));
        }
        loop {
            if let Some(refill) = &mut self.refill {
                let done = ready!(Pin::new(refill).poll(cx));
                self.refill = None;
                done.unwrap_or_else(|_| {
                    Err(Denial::new(rule::QUOTA_UNAVAILABLE, Advice::Wait, "the door is stopping"))
                })?;
            }
            if let Poll::Ready(draw) = self.caller.draw_at_once(Measure::EgressBytes, wanted as u64)
            {
                return Poll::Ready(Ok(draw));
            }
            let caller = self.caller.clone();
            self.refill = Some(tokio::spawn(async move {
                match caller.refill(Measure::EgressBytes, wanted as u64).await {
                    Err(Denial { retry_after: Some(seconds @ ..=LONGEST_THROTTLE), .. }) => {
                        sleep(Duration::from_secs(seconds - 1).max(LIFE / 10)).await;
                        Ok(())
                    }
                    done => done,
                }
            }));
        }
    }
}
