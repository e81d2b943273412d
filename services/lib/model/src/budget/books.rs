//! The arithmetic of holding and spending. `quota` loads the accounts that a batch touches, applies
//! these, and stores them again, all under one lock.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Budget, Measure, Window};
use crate::scope::Scope;

/// Sums stop here, so that they fit in Postgres.
pub(super) const MOST: u64 = i64::MAX as u64;
/// Prices are for a million tokens.
const MILLION: u128 = 1_000_000;
/// One block takes no more than this part of what is left, so that other doors find some too.
const SHARES: u64 = 8;

/// One budget in one of its windows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Account {
    pub scope: Scope,
    pub measure: Measure,
    pub per: Window,
    pub ends: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Balance {
    /// As it was last asked about.
    pub limit: u64,
    pub held: u64,
    pub spent: u64,
    /// The part of `spent` whose true amount is not known.
    pub estimated: u64,
    /// The most that `held` and `spent` have come to together.
    pub peak: u64,
}

impl Balance {
    pub fn left(&self) -> u64 {
        self.limit.saturating_sub(self.spent.saturating_add(self.held))
    }

    fn note_peak(&mut self) {
        self.peak = self.peak.max(self.spent.saturating_add(self.held)).min(MOST);
    }
}

/// What an effect takes from one budget: `base`, and more for each unit that it is granted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    pub budget: Budget,
    pub base: u64,
    pub per_million_units: u64,
}

impl Line {
    pub fn counting(budget: Budget) -> Self {
        Self { budget, base: 0, per_million_units: MILLION as u64 }
    }

    pub fn account(&self, now: Timestamp) -> Account {
        let Budget { scope, measure, per, .. } = self.budget.clone();
        Account { scope, measure, per, ends: per.end(now) }
    }

    pub fn amount(&self, units: u64) -> u64 {
        let more = (u128::from(units) * u128::from(self.per_million_units)).div_ceil(MILLION);
        more.saturating_add(self.base.into()).min(MOST.into()) as u64
    }

    /// The most units that `room` pays for.
    fn fits(&self, room: u64) -> Option<u64> {
        let spare = u128::from(room.checked_sub(self.base)?) * MILLION;
        Some(spare.checked_div(self.per_million_units.into()).unwrap_or(u128::MAX).min(MOST.into())
            as u64)
    }
}

/// For as many units as the budgets allow, from `least` to `most`: a model's output tokens, or a
/// block of calls or bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ask {
    pub lines: Vec<Line>,
    pub least: u64,
    /// It would rather wait for other holds to settle than get fewer than this because of them.
    pub enough: u64,
    pub most: u64,
    /// What is beyond `enough` is only for later.
    pub is_block: bool,
    /// For what is under way already, and can only be counted.
    pub regardless: bool,
}

pub type Held = Vec<(Account, u64)>;

/// What was used of a hold. A measure that is left out was not.
pub type Usage = BTreeMap<Measure, u64>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub budget: Budget,
    pub balance: Balance,
    pub needed: u64,
    /// There would be room, but for what others hold.
    pub is_busy: bool,
    /// Until the window ends.
    pub resets_in_ms: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Books(pub BTreeMap<Account, Balance>);

impl Books {
    /// Takes from every line's account, or from none.
    pub fn reserve(&mut self, ask: &Ask, now: Timestamp) -> Result<(u64, Held), Refusal> {
        let balance = |line: &Line| Balance {
            limit: line.budget.limit,
            ..self.0.get(&line.account(now)).copied().unwrap_or_default()
        };
        // A rate's next window brings a whole answer, where this one's last tokens would cut it short.
        let least = |line: &Line| match line.budget.per.is_a_rate() && !ask.is_block {
            true => line
                .fits(line.budget.limit)
                .unwrap_or(0)
                .min(ask.enough)
                .min(ask.most)
                .max(ask.least),
            false => ask.least,
        };
        let refusal = |line: &Line, is_busy| Refusal {
            budget: line.budget.clone(),
            balance: balance(line),
            needed: line.amount(least(line)),
            is_busy,
            resets_in_ms: line
                .account(now)
                .ends
                .map(|it| it.duration_since(now).as_millis() as u64),
        };
        let alone = |line: &Line| line.fits(Balance { held: 0, ..balance(line) }.left());
        let beside_others = |line: &Line| line.fits(balance(line).left());
        let binding = || ask.lines.iter().filter(|_| !ask.regardless);
        // The longest window is named, since waiting out a shorter one would not help.
        if let Some(line) =
            binding().filter(|it| alone(it) < Some(least(it))).min_by_key(|it| it.budget.per)
        {
            return Err(refusal(line, false));
        }
        let wanted =
            binding().filter_map(alone).fold(ask.enough.min(ask.most), u64::min).max(ask.least);
        if let Some(line) = binding().find(|it| beside_others(it) < Some(wanted)) {
            return Err(refusal(line, true));
        }
        let room = binding().filter_map(beside_others).fold(MOST, u64::min);
        // A call that is not alone leaves half for the next, as an agent's helpers run side by side.
        let is_alone = binding().all(|line| balance(line).held == 0);
        let shares = if ask.is_block {
            SHARES
        } else if is_alone {
            1
        } else {
            2
        };
        let units = (room / shares).min(ask.most).max(wanted);
        let take = |line: &Line| {
            let (account, amount) = (line.account(now), line.amount(units));
            let balance = self.0.entry(account.clone()).or_default();
            (balance.limit, balance.held) =
                (line.budget.limit, balance.held.saturating_add(amount).min(MOST));
            balance.note_peak();
            (account, amount)
        };
        Ok((units, ask.lines.iter().map(take).collect()))
    }

    /// `used` can be more than was held, if a provider billed more than it was allowed to. The books
    /// then say so.
    pub fn settle(&mut self, held: &Held, used: &Usage, is_estimate: bool) {
        for (account, amount) in held {
            let balance = self.0.entry(account.clone()).or_default();
            let used = used
                .get(&account.measure)
                .copied()
                .filter(|_| account.measure != Measure::Runs)
                .unwrap_or(0);
            balance.held = balance.held.saturating_sub(*amount);
            balance.spent = balance.spent.saturating_add(used).min(MOST);
            if is_estimate {
                balance.estimated = balance.estimated.saturating_add(used).min(MOST);
            }
            balance.note_peak();
        }
    }

    /// Nobody knows what came of it, so all of it counts as spent.
    pub fn expire(&mut self, held: &Held) -> Usage {
        let whole = held.iter().map(|(account, amount)| (account.measure, *amount)).collect();
        self.settle(held, &whole, true);
        whole
    }
}
