//! The runs of this runner: those alive, and the last few that ended.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use redoubt_enforcer::Workloads;
use redoubt_model::freeze::{Order, OrderId};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::run::{Cause, Run};

const MAX_LIVE: usize = 4096;
const MAX_REMEMBERED: usize = 256;
const STOP_LIMIT: Duration = Duration::from_millis(2750);
/// For a confirmation to reach whoever gave the order.
const ANSWER_TIME: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Runs {
    inner: Mutex<Inner>,
    /// How many freezes are being carried out.
    stopping: watch::Sender<usize>,
}

struct Stopping<'a>(&'a watch::Sender<usize>);

impl Drop for Stopping<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

#[derive(Default)]
struct Inner {
    live: HashMap<String, Arc<Run>>,
    ended: VecDeque<Arc<Run>>,
    /// The ids of those that a freeze ended, with its id. One freeze can end more than `ended` holds.
    frozen: VecDeque<(OrderId, String)>,
    closed: bool,
}

impl Runs {
    pub fn insert(&self, run: &Arc<Run>) -> Result<(), String> {
        let mut inner = self.inner.lock();
        if inner.closed {
            return Err("the runner is shutting down".into());
        }
        if inner.live.len() >= MAX_LIVE {
            return Err(format!("this runner already has {MAX_LIVE} runs; stop some"));
        }
        inner.live.insert(run.id.clone(), run.clone());
        Ok(())
    }

    pub fn retire(&self, run: &Run) {
        let (cause, mut inner) = (run.cause(), self.inner.lock());
        if let Some(Cause::Freeze(id)) = cause {
            inner.frozen.truncate(MAX_LIVE - 1);
            inner.frozen.push_front((id, run.id.clone()));
        }
        let retired = inner.live.remove(&run.id);
        inner.ended.extend(retired);
        if inner.ended.len() > MAX_REMEMBERED {
            inner.ended.pop_front();
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<Run>> {
        let inner = self.inner.lock();
        inner.live.get(id).or_else(|| inner.ended.iter().find(|run| run.id == id)).cloned()
    }

    pub fn get_live(&self, id: &str) -> Option<Arc<Run>> {
        self.inner.lock().live.get(id).cloned()
    }

    pub fn live(&self) -> Vec<Arc<Run>> {
        self.inner.lock().live.values().cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Run>> {
        let inner = self.inner.lock();
        inner.live.values().chain(&inner.ended).cloned().collect()
    }

    fn begin_stopping(&self) -> Stopping<'_> {
        self.stopping.send_modify(|count| *count += 1);
        Stopping(&self.stopping)
    }

    /// Clearing runs away would take the processors from a freeze that has yet to be confirmed.
    pub async fn make_way_for_freezes(&self) {
        let mut stopping = self.stopping.subscribe();
        let _ = timeout(STOP_LIMIT, stopping.wait_for(|count| *count == 0)).await;
        sleep(ANSWER_TIME).await;
    }

    pub async fn end_all(&self) {
        self.inner.lock().closed = true;
        let live = self.live();
        live.iter().for_each(|run| run.end(Cause::Shutdown));
        let _ = timeout(STOP_LIMIT, join_all(live.iter().map(|run| run.ended()))).await;
    }
}

impl Workloads for Runs {
    fn enforce(&self) {
        let _stopping = self.begin_stopping();
        self.live().iter().for_each(|run| run.enforce());
    }

    fn beat(&self) {
        self.live().iter().for_each(|run| run.beat());
    }

    fn notes_on(&self, freeze: &Order) -> Vec<String> {
        let by_it =
            |run: &&Arc<Run>| matches!(run.cause(), Some(Cause::Freeze(id)) if id == freeze.id);
        let note = |run: &Arc<Run>| Some(format!("{}: {}", run.id, run.why_not_paused()?));
        self.all().iter().filter(by_it).filter_map(note).collect()
    }

    /// The same order can come by two routes, and the second gets the same answer as the first.
    fn stopped<'a>(&'a self, freeze: &'a Order) -> BoxFuture<'a, Result<Vec<String>, String>> {
        let (stopping, mut runs) = (self.begin_stopping(), self.all());
        runs.retain(|run| match run.cause() {
            Some(cause) => {
                matches!(cause, Cause::Freeze(id) if id == freeze.id) || !run.gone.is_cancelled()
            }
            None => true,
        });
        runs.retain(|run| run.credentials().1.is_revoked_by(freeze));
        Box::pin(async move {
            let _stopping = stopping;
            runs.iter().for_each(|run| run.enforce());
            let at_rest =
                timeout(STOP_LIMIT, join_all(runs.iter().map(|run| run.at_rest(&freeze.id)))).await;
            at_rest.map_err(|_| {
                "a process was sent SIGKILL and has not ended; it is stuck in the kernel".to_owned()
            })?;
            let inner = self.inner.lock();
            let earlier =
                inner.frozen.iter().filter(|(id, _)| *id == freeze.id).map(|(_, run)| run);
            Ok(BTreeSet::from_iter(runs.iter().map(|run| &run.id).chain(earlier))
                .into_iter()
                .cloned()
                .collect())
        })
    }
}
