//! A service's holds at `quota`: made, kept alive, and settled.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use redoubt_chassis::{Node, random_hex, replicas::Replicas};
use redoubt_model::{
    budget::{Ask, Refusal, Usage},
    identity::Service,
    scope::Scope,
};
use redoubt_proto::{
    ReserveRequest, SettleRequest, quota_client::QuotaClient, settle_request::Settlement,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

const CALL_LIMIT: Duration = Duration::from_secs(6);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const CLOSING_LIMIT: Duration = Duration::from_millis(1500);
/// A settlement past this many is dropped, and its hold expires.
const MAX_OWED: usize = 100_000;
const BATCH: usize = 1024;

pub(crate) struct Till {
    quota: Replicas,
    state: Mutex<State>,
    has_news: Notify,
}

#[derive(Default)]
struct State {
    live: BTreeSet<String>,
    owed: VecDeque<Settlement>,
    life: Duration,
}

pub(crate) enum Unmet {
    Refused(Refusal),
    Unavailable(String),
}

/// Dropping it settles it.
pub struct Hold {
    till: Arc<Till>,
    pub(crate) id: String,
    pub units: u64,
    /// By measure.
    pub(crate) held: Usage,
    /// When the first of its windows ends.
    pub(crate) good_until: Option<Instant>,
    pub(crate) used: Usage,
    pub(crate) is_estimate: bool,
}

impl Hold {
    pub(crate) fn has_expired(&self) -> bool {
        !self.till.state.lock().live.contains(&self.id)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.till.state.lock();
        state.live.remove(&self.id);
        if state.owed.len() < MAX_OWED && !self.id.is_empty() {
            let used =
                self.used.iter().map(|(measure, amount)| (measure.to_string(), *amount)).collect();
            state.owed.push_back(Settlement {
                id: self.id.clone(),
                used,
                is_estimate: self.is_estimate,
            });
            self.till.has_news.notify_one();
        }
    }
}

impl Till {
    pub fn start(node: &Node) -> Arc<Self> {
        let till = Arc::new(Self {
            quota: node.replicas(Service::Quota),
            state: Mutex::default(),
            has_news: Notify::new(),
        });
        tokio::spawn(till.clone().keep_for_ever());
        till
    }

    /// Waits up to `patience` for other holds that stand in its way, and a block then takes
    /// what there is.
    pub async fn reserve(
        self: &Arc<Self>,
        scope: &Scope,
        mut ask: Ask,
        patience: Duration,
    ) -> Result<Hold, Unmet> {
        let (deadline, mut pause) = (Instant::now() + patience, FIRST_PAUSE);
        loop {
            let is_last = Instant::now() >= deadline;
            ask.enough = if is_last && ask.is_block { 0 } else { ask.enough };
            match self.ask(scope, &ask).await {
                Err(Unmet::Refused(refusal)) if refusal.is_busy && !is_last => sleep(pause).await,
                answer => return answer,
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn ask(self: &Arc<Self>, scope: &Scope, ask: &Ask) -> Result<Hold, Unmet> {
        let (id, asked) = (format!("hold-{}", random_hex(12)), Instant::now());
        let request = ReserveRequest { id: id.clone(), scope: scope.to_string(), ..ask.into() };
        // Made first, so that a hold whose answer is lost, or is not waited for, is given back.
        let mut hold = Hold {
            till: self.clone(),
            id,
            units: 0,
            held: Usage::new(),
            good_until: None,
            used: Usage::new(),
            is_estimate: false,
        };
        let reserve = |channel, request| async { QuotaClient::new(channel).reserve(request).await };
        let answer = self
            .quota
            .send(CALL_LIMIT, &request, reserve)
            .await
            .map_err(|status| Unmet::Unavailable(status.message().into()))?;
        if let Some(refusal) = answer.refusal {
            hold.id.clear();
            return Err(refusal.try_into().map_or_else(Unmet::Unavailable, Unmet::Refused));
        }
        hold.units = answer.units;
        hold.held =
            ask.lines.iter().map(|it| (it.budget.measure, it.amount(answer.units))).collect();
        hold.good_until = answer.good_for_ms.map(|ms| asked + Duration::from_millis(ms));
        let mut state = self.state.lock();
        state.life = Duration::from_millis(answer.life_ms);
        state.live.insert(hold.id.clone());
        drop(state);
        Ok(hold)
    }

    async fn keep_for_ever(self: Arc<Self>) {
        let mut renewed = Instant::now();
        loop {
            let (request, is_due) = {
                let state = self.state.lock();
                let is_due = renewed.elapsed() >= state.life / 4;
                let renew = state.live.iter().filter(|_| is_due).cloned().collect();
                (
                    SettleRequest {
                        settlements: state.owed.iter().take(BATCH).cloned().collect(),
                        renew,
                    },
                    is_due,
                )
            };
            if request == SettleRequest::default() {
                let _ = timeout(LOOK_INTERVAL, self.has_news.notified()).await;
                continue;
            }
            let settle =
                |channel, request| async { QuotaClient::new(channel).settle(request).await };
            let Ok(answer) = self.quota.send(CALL_LIMIT, &request, settle).await else {
                sleep(RETRY_PAUSE).await;
                continue;
            };
            let mut state = self.state.lock();
            state.owed.drain(..request.settlements.len());
            answer.gone.iter().for_each(|id| _ = state.live.remove(id));
            renewed = if is_due { Instant::now() } else { renewed };
        }
    }

    /// Before the process exits: gives blocks the time to end, and `quota` to hear of it.
    pub async fn close(&self) {
        let is_settled = || {
            let state = self.state.lock();
            state.live.is_empty() && state.owed.is_empty()
        };
        let _ = timeout(CLOSING_LIMIT, async {
            while !is_settled() {
                sleep(FIRST_PAUSE * 4).await;
            }
        })
        .await;
    }
}
