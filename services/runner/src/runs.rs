//! The runs of this runner: those alive, and the last few that ended.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use redoubt_enforcer::Workloads;
use redoubt_model::freeze::Order;
use tokio::time::timeout;

use crate::run::{Cause, Run};

const MAX_LIVE: usize = 4096;
const MAX_REMEMBERED: usize = 256;
const STOP_LIMIT: Duration = Duration::from_millis(2750);

#[derive(Default)]
pub struct Runs(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    live: HashMap<String, Arc<Run>>,
    ended: VecDeque<Arc<Run>>,
    closed: bool,
}

impl Runs {
    pub fn insert(&self, run: &Arc<Run>) -> Result<(), String> {
        let mut inner = self.0.lock();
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
        let mut inner = self.0.lock();
        let retired = inner.live.remove(&run.id);
        inner.ended.extend(retired);
        if inner.ended.len() > MAX_REMEMBERED {
            inner.ended.pop_front();
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<Run>> {
        let inner = self.0.lock();
        inner.live.get(id).or_else(|| inner.ended.iter().find(|run| run.id == id)).cloned()
    }

    pub fn get_live(&self, id: &str) -> Option<Arc<Run>> {
        self.0.lock().live.get(id).cloned()
    }

    pub fn live(&self) -> Vec<Arc<Run>> {
        self.0.lock().live.values().cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Run>> {
        let inner = self.0.lock();
        inner.live.values().chain(&inner.ended).cloned().collect()
    }

    pub async fn end_all(&self) {
        self.0.lock().closed = true;
        let live = self.live();
        live.iter().for_each(|run| run.end(Cause::Shutdown));
        let _ = timeout(STOP_LIMIT, join_all(live.iter().map(|run| run.ended()))).await;
    }
}

impl Workloads for Runs {
    fn enforce(&self) {
        self.live().iter().for_each(|run| run.enforce());
    }

    fn beat(&self) {
        self.live().iter().for_each(|run| run.beat());
    }

    /// The same order can come by two routes, and the second gets the same answer as the first.
    fn stopped<'a>(&'a self, freeze: &'a Order) -> BoxFuture<'a, Result<Vec<String>, String>> {
        let mut runs = self.all();
        runs.retain(|run| match run.cause() {
            Some(cause) => {
                matches!(cause, Cause::Freeze(id) if id == freeze.id) || !run.gone.is_cancelled()
            }
            None => true,
        });
        runs.retain(|run| run.credentials().1.token().is_revoked_by(freeze));
        Box::pin(async move {
            runs.iter().for_each(|run| run.enforce());
            let at_rest =
                timeout(STOP_LIMIT, join_all(runs.iter().map(|run| run.at_rest(&freeze.id)))).await;
            at_rest.map_err(|_| {
                "a process was sent SIGKILL and has not ended; it is stuck in the kernel".to_owned()
            })?;
            Ok(runs.iter().map(|run| run.id.clone()).collect())
        })
    }
}
