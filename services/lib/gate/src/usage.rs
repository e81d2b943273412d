//! What each run has used through this proxy, for the summary at its end.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use redoubt_model::{
    record::{Record, kind},
    token::RunToken,
};
use redoubt_proto::RunUsage;
use tokio::{sync::Notify, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{Charge, Outcome};

/// Of hosts, and of models, for each run.
const MAX_NAMES: usize = 256;
/// How long the requests that a run's end has cut may take to be charged.
const CLOSING_LIMIT: Duration = Duration::from_secs(1);

struct Tally {
    /// The latest expiry among the run's tokens.
    expires: Option<i64>,
    open: usize,
    usage: RunUsage,
    ended: CancellationToken,
}

pub(crate) struct Tallies {
    started: Instant,
    by_run: Mutex<HashMap<String, Tally>>,
    closed: Notify,
}

/// Only a sandbox's own requests are counted, since only its runner comes to ask.
fn is_counted(token: &RunToken, record: &Record) -> bool {
    record.kind == kind::EGRESS
        && token.unsandboxed.is_none()
        && !record.detail.contains_key("remote")
}

impl Tallies {
    pub fn new() -> Self {
        Self { started: Instant::now(), by_run: Mutex::default(), closed: Notify::new() }
    }

    pub fn open(&self, token: &RunToken, record: &Record) {
        if !is_counted(token, record) {
            return;
        }
        let mut by_run = self.by_run.lock();
        if !by_run.contains_key(&token.run) {
            // Nobody comes for the runs of a runner that has died.
            let now = Timestamp::now().as_second();
            by_run.retain(|_, tally| tally.open > 0 || tally.expires > Some(now));
        }
        let fresh = || Tally {
            expires: None,
            open: 0,
            usage: RunUsage::default(),
            ended: CancellationToken::new(),
        };
        let tally = by_run.entry(token.run.clone()).or_insert_with(fresh);
        tally.expires = tally.expires.max(token.expires);
        tally.open += 1;
    }

    pub fn close(&self, token: &RunToken, record: &Record, outcome: Outcome, charge: &Charge) {
        if !is_counted(token, record) {
            return;
        }
        if let Some(tally) = self.by_run.lock().get_mut(&token.run) {
            tally.open = tally.open.saturating_sub(1);
            if outcome != Outcome::NotStarted {
                add(&mut tally.usage, record, outcome, charge);
            }
        }
        self.closed.notify_waiters();
    }

    /// Resolves when the runner has come for the tally. Nobody comes for an agent with a token.
    pub async fn ended(&self, token: &RunToken) {
        let ended = self.by_run.lock().get(&token.run).map(|tally| tally.ended.clone());
        match ended {
            Some(ended) => ended.cancelled().await,
            None if token.unsandboxed.is_some() => std::future::pending().await,
            None => {}
        }
    }

    /// `since` is how long ago the run first came here.
    pub async fn take(&self, run: &str, since: Duration) -> RunUsage {
        self.by_run.lock().get(run).inspect(|tally| tally.ended.cancel());
        let all_closed = async {
            loop {
                let closed = self.closed.notified();
                if self.by_run.lock().get(run).is_none_or(|tally| tally.open == 0) {
                    break;
                }
                closed.await;
            }
        };
        let is_late = timeout(CLOSING_LIMIT, all_closed).await.is_err();
        let mut usage = self.by_run.lock().remove(run).map(|tally| tally.usage).unwrap_or_default();
        usage.is_partial |= is_late || since > self.started.elapsed();
        usage
    }
}

fn add(usage: &mut RunUsage, record: &Record, outcome: Outcome, charge: &Charge) {
    let detail = |key: &str| record.detail.get(key)?.as_str();
    if usage.hosts.len() < MAX_NAMES || usage.hosts.contains_key(&record.target) {
        *usage.hosts.entry(record.target.clone()).or_default() += 1;
        if matches!(outcome, Outcome::Failed | Outcome::CutShort | Outcome::Unknown) {
            *usage.failures.entry(record.target.clone()).or_default() += 1;
        }
    } else {
        usage.is_partial = true;
    }
    for secret in detail("secret").into_iter().flat_map(|names| names.split(", ")) {
        if !usage.secrets.iter().any(|known| known == secret) {
            usage.secrets.push(secret.into());
        }
    }
    let Some(tokens) = charge.tokens else { return };
    let cost = charge.cost.unwrap_or_default().0;
    usage.model_calls += 1;
    usage.tokens = usage.tokens.saturating_add(tokens);
    usage.cost_nano_usd = usage.cost_nano_usd.saturating_add(cost);
    if charge.is_estimate {
        usage.estimated_nano_usd = usage.estimated_nano_usd.saturating_add(cost);
    }
    let stand_in = detail("priced_as").or(charge.cost.is_none().then_some(""));
    if let Some((model, stand_in)) = detail("model").zip(stand_in)
        && usage.unlisted_models.len() < MAX_NAMES
    {
        usage.unlisted_models.insert(model.into(), stand_in.into());
    }
}
