//! The step at which a crossing reserves what it may cost. With no budget on it, `quota` is not called.

mod blocks;
mod seat;
mod till;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use redoubt_model::{
    autonomy::Models,
    budget::{Ask, Budget, Line, Measure, Refusal, Usage, Window},
    meter::Updates,
    money::Money,
    policy::{Advice, Denial, rule},
    profile::Limits,
    scope::Scope,
    tripwire::{self, Tripwire},
};
use redoubt_proto::{LimitReached, notice};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) use self::till::Till;
use self::{blocks::Pool, till::Unmet};
pub use self::{
    blocks::{Draw, Flow},
    seat::Seat,
    till::Hold,
};
use crate::Caller;

/// How long a crossing waits for other holds to settle, when only they stand in its way.
const PATIENCE: Duration = Duration::from_secs(20);
/// The same where it could do with less: long enough for the call before it to be settled.
const BRIEF_PATIENCE: Duration = Duration::from_millis(250);
/// For each run. A door reads each message of such a socket whole.
const MAX_MODEL_SOCKETS: usize = 32;

/// What the orders say of one run.
struct Terms {
    version: usize,
    budgets: Vec<Budget>,
    /// The tripwires that read results.
    checks: Vec<Tripwire>,
    models: Models,
    prices: OnceLock<Arc<Updates>>,
}

/// One run's dealings with `quota`, at one door.
pub(crate) struct Purse {
    till: Arc<Till>,
    terms: Mutex<Option<Arc<Terms>>>,
    pools: [Pool; 3],
    model_sockets: Arc<Semaphore>,
}

impl Purse {
    pub fn new(till: Arc<Till>) -> Arc<Self> {
        let model_sockets = Arc::new(Semaphore::new(MAX_MODEL_SOCKETS));
        Arc::new(Self { till, terms: Mutex::default(), pools: Default::default(), model_sockets })
    }
}

/// What a crossing has reserved. If its effect never starts, all of it is given back.
#[derive(Default)]
pub struct Tab {
    pub draws: Vec<Draw>,
    pub hold: Option<Hold>,
    /// What it costs merely to start.
    pub price: Option<Money>,
    /// It may be billed, and cannot be metered. A budget that is set meanwhile cuts it.
    pub is_unmetered: bool,
}

/// What a crossing turned out to cost.
#[derive(Clone, Copy, Default)]
pub struct Charge {
    pub cost: Option<Money>,
    pub tokens: Option<u64>,
    pub is_estimate: bool,
}

impl Charge {
    pub(crate) fn usage(&self) -> Usage {
        let all = [(Measure::Spend, self.cost.map(|it| it.0)), (Measure::Tokens, self.tokens)];
        all.into_iter().filter_map(|(measure, amount)| Some((measure, amount?))).collect()
    }
}

/// The denial, and for a budget that waiting will not refill, what a person would change.
fn explain(unmet: Unmet, own: (&Scope, &Limits)) -> (Denial, Option<String>) {
    let Refusal { budget, balance, needed, is_busy, resets_in_ms } = match unmet {
        Unmet::Refused(refusal) => refusal,
        Unmet::Unavailable(cause) => {
            let reason = format!("this has a budget on it, and quota cannot be asked: {cause}");
            return (Denial::new(rule::QUOTA_UNAVAILABLE, Advice::Wait, reason), None);
        }
    };
    let (key, show) = (budget.key(own), |amount| budget.measure.show(amount));
    let whose = if budget.scope == *own.0 { "this run".into() } else { budget.scope.to_string() };
    let per = if budget.per == Window::Total {
        String::new()
    } else {
        format!(" for this {}", budget.per)
    };
    let change = if key == "limits.spend" {
        format!("run it again with a higher --spend; in a profile the key is {key}")
    } else if key.starts_with("limits.") {
        format!("the key is {key}")
    } else {
        format!("`{key}` changes it")
    };
    let reason = match budget.measure {
        Measure::Runs => format!(
            "{whose} may have {} runs at once, and has {}; {change}",
            budget.limit, balance.held
        ),
        measure => format!(
            "the {measure} budget of {whose}{per} has too little left: of {}, {} is spent and {} is held (peak {}), and this needs {}; {change}",
            show(budget.limit),
            show(balance.spent),
            show(balance.held),
            show(balance.peak),
            show(needed)
        ),
    };
    if !is_busy && (!budget.per.is_a_rate() || needed > budget.limit) {
        return (Denial::new(rule::BUDGET, Advice::GiveUp, reason), Some(key));
    }
    let retry_after = Some(resets_in_ms.filter(|_| !is_busy).map_or(1, |ms| ms / 1000 + 1));
    (Denial { retry_after, ..Denial::new(rule::RATE, Advice::Wait, reason) }, None)
}

impl Caller {
    /// By their places in the list, so that no flood of other refusals can hide one that would trip them.
    pub(crate) fn tripwires_naming(&self, tool: &str) -> String {
        let terms = self.terms();
        let naming = terms.checks.iter().enumerate().filter(|it| it.1.names(tool));
        naming.map(|(place, _)| format!("{place} ")).collect()
    }

    fn terms(&self) -> Arc<Terms> {
        let mut known = self.run.purse.terms.lock();
        let version = self.pass.orders(|orders| orders.version());
        known.take_if(|it| it.version != version);
        let read = || {
            let (budgets, lists) = self.pass.orders(|orders| {
                let over = orders.settings().filter(|(order, name, _)| {
                    *name == tripwire::SETTING && order.terms.scope.covers(&self.token().scope)
                });
                (
                    Budget::over(self.token(), &self.profile.limits, orders),
                    Vec::from_iter(over.map(|it| it.2.clone())),
                )
            });
            let checks = lists
                .iter()
                .flat_map(Tripwire::read_all)
                .flatten()
                .filter(|it| !it.tools.is_empty())
                .collect();
            Arc::new(Terms {
                version,
                budgets,
                checks,
                prices: OnceLock::new(),
                models: self.pass.orders(|orders| Models::over(&self.token().scope, orders)),
            })
        };
        known.get_or_insert_with(read).clone()
    }

    pub fn budgets(&self, measure: Measure) -> Vec<Budget> {
        self.terms().budgets.iter().filter(|it| it.measure == measure).cloned().collect()
    }

    pub fn has_budget_on_models(&self) -> bool {
        self.terms().budgets.iter().any(|it| matches!(it.measure, Measure::Spend | Measure::Tokens))
    }

    /// `model` is why it cannot be told, if it cannot.
    pub fn may_pick(&self, model: Result<&str, &str>) -> Result<(), Denial> {
        self.terms().models.allow(model)
    }

    /// Parsed when they are first asked for, which a run that calls no model never does.
    pub fn price_updates(&self) -> Arc<Updates> {
        let read =
            || self.pass.orders(|orders| Arc::new(Updates::over(&self.token().scope, orders)));
        self.terms().prices.get_or_init(read).clone()
    }

    pub fn room_for_model_socket(&self) -> Option<OwnedSemaphorePermit> {
        self.run.purse.model_sockets.clone().try_acquire_owned().ok()
    }

    /// Holds the first of `asks` that there is room for now, and gives its label. That there is room
    /// for none is no refusal, and nobody is told of it.
    pub async fn hold_first<T>(&self, asks: Vec<(T, Ask)>) -> Result<Option<(T, Hold)>, Denial> {
        let (scope, mut last) = (&self.token().scope, None::<Refusal>);
        for (label, ask) in asks {
            let is_too_much = |known: &Refusal| {
                let room = known.balance.limit.saturating_sub(known.balance.spent);
                ask.lines.iter().any(|it| it.budget == known.budget && it.amount(ask.least) > room)
            };
            if last.as_ref().is_some_and(is_too_much) {
                continue;
            }
            let has_waited = last.as_ref().is_some_and(|it| it.is_busy);
            let patience = if has_waited { Duration::ZERO } else { BRIEF_PATIENCE };
            match self.run.purse.till.reserve(scope, ask, patience).await {
                Ok(hold) => return Ok(Some((label, hold))),
                Err(Unmet::Refused(refusal)) => last = Some(refusal),
                Err(unmet) => return Err(explain(unmet, (scope, &self.profile.limits)).0),
            }
        }
        Ok(None)
    }

    /// Whether a tripwire needs this tool's results in the record.
    pub fn is_result_read(&self, tool: &str) -> bool {
        self.terms().checks.iter().any(|it| it.reads_result_of(tool))
    }

    /// `None` if there is no budget to hold it in.
    pub async fn hold(&self, ask: Ask) -> Result<Option<Hold>, Denial> {
        if ask.lines.is_empty() {
            return Ok(None);
        }
        let unmet = match self.run.purse.till.reserve(&self.token().scope, ask, PATIENCE).await {
            Ok(hold) => return Ok(Some(hold)),
            Err(unmet) => unmet,
        };
        let (denial, key) = explain(unmet, (&self.token().scope, &self.profile.limits));
        if let (Some(key), Some(runner)) = (key, &self.launcher) {
            let told = runner.notify(notice::Kind::LimitReached(LimitReached {
                key,
                reason: denial.reason.clone(),
            }));
            // The link may be full of a reply that the agent is not reading.
            let _ = tokio::time::timeout(Duration::from_secs(1), told).await;
        }
        Err(denial)
    }

    /// For a tool call, a resource or a prompt.
    pub async fn tab_for_call(&self, price: Option<Money>) -> Result<Tab, Denial> {
        let tab = self.tab_for_price(price).await?;
        Ok(Tab { draws: Vec::from_iter(self.draw(Measure::ToolCalls).await?), ..tab })
    }

    pub(crate) async fn tab_for_price(&self, price: Option<Money>) -> Result<Tab, Denial> {
        let line = |budget| {
            Some(Line { budget, base: price.filter(|it| it.0 > 0)?.0, per_million_units: 0 })
        };
        let lines = self.budgets(Measure::Spend).into_iter().filter_map(line).collect();
        Ok(Tab { hold: self.hold(Ask { lines, ..Ask::default() }).await?, price, ..Tab::default() })
    }
}
