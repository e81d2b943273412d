//! Budgets: what is counted, for whom, and over which stretch of time.

mod books;

use std::{fmt, str::FromStr};

use jiff::{SignedDuration, Timestamp, ToSpan, tz::TimeZone};
use serde::{Deserialize, Serialize};

pub use self::books::{Account, Ask, Balance, Books, Held, Line, Refusal, Usage};
use crate::{
    amount::{Count, Size},
    freeze::{Order, OrderSet},
    money::Money,
    profile::Limits,
    scope::Scope,
    token::RunToken,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Spend,
    Tokens,
    ToolCalls,
    Requests,
    EgressBytes,
    /// Those alive at once. A run holds one, and never spends it.
    Runs,
}

/// Windows are fixed, and follow the calendar in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Window {
    Total,
    Month,
    Day,
    Hour,
    Minute,
    Second,
}

macro_rules! by_name {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }

        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let name = text.trim().to_lowercase().replace('-', "_");
                serde_json::from_value(name.into()).map_err(|error| error.to_string())
            }
        }
    )*};
}

by_name!(Measure, Window);

impl Measure {
    pub fn parse(self, text: &str) -> Result<u64, String> {
        match self {
            Self::Spend => text.parse().map(|Money(it)| it),
            Self::EgressBytes => text.parse().map(|Size(it)| it),
            _ => text.parse().map(|Count(it)| it),
        }
    }

    pub fn show(self, amount: u64) -> String {
        match self {
            Self::Spend => Money(amount).to_string(),
            Self::EgressBytes => Size(amount).roughly(),
            _ => amount.to_string(),
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Spend => "nano_usd",
            Self::EgressBytes => "bytes",
            _ => "count",
        }
    }
}

impl Window {
    /// When the one that holds `now` ends. The total never does.
    pub fn end(self, now: Timestamp) -> Option<Timestamp> {
        let seconds = match self {
            Self::Total => return None,
            Self::Month => {
                let next =
                    now.to_zoned(TimeZone::UTC).date().first_of_month().saturating_add(1.month());
                return next.to_zoned(TimeZone::UTC).ok().map(|it| it.timestamp());
            }
            Self::Day => 86_400,
            Self::Hour => 3600,
            Self::Minute => 60,
            Self::Second => 1,
        };
        let start =
            Timestamp::from_second(now.as_second() - now.as_second().rem_euclid(seconds)).ok()?;
        start.checked_add(SignedDuration::from_secs(seconds)).ok()
    }

    /// Whether an agent does well to wait for the next one.
    pub fn is_a_rate(self) -> bool {
        self >= Self::Hour
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Budget {
    pub scope: Scope,
    pub measure: Measure,
    pub per: Window,
    pub limit: u64,
}

const SETTING: &str = "budget ";

impl Budget {
    /// The name under which an order sets it.
    pub fn setting(measure: Measure, per: Window) -> String {
        format!("{SETTING}{measure} {per}")
    }

    pub fn is_setting(name: &str) -> bool {
        name.starts_with(SETTING)
    }

    pub fn read(scope: &Scope, setting: &str, value: &serde_json::Value) -> Option<Self> {
        let (measure, per) = setting.strip_prefix(SETTING)?.split_once(' ')?;
        let (measure, per): (Measure, Window) = (measure.parse().ok()?, per.parse().ok()?);
        let limit = value.as_u64().filter(|it| *it <= books::MOST)?;
        (measure != Measure::Runs || per == Window::Total).then(|| Self {
            scope: scope.clone(),
            measure,
            per,
            limit,
        })
    }

    /// Those of the scopes above a run, and its own. Of two for one account, the lower stands.
    pub fn over(token: &RunToken, limits: &Limits, orders: &OrderSet) -> Vec<Self> {
        let own = limits.counted().map(|(measure, limit)| Self {
            scope: token.scope.clone(),
            measure,
            per: Window::Total,
            limit,
        });
        let read = |(order, setting, value): (&Order, _, _)| {
            Self::read(&order.terms.scope, setting, value)
        };
        let set = orders.settings().filter_map(read).filter(|it| it.scope.covers(&token.scope));
        let mut all = Vec::from_iter(own.chain(set));
        all.sort();
        all.dedup_by(|a, b| (&a.scope, a.measure, a.per) == (&b.scope, b.measure, b.per));
        all
    }

    /// What a person changes to allow more. `own` is the run's own scope and its profile's limits.
    pub fn key(&self, (scope, limits): (&Scope, &Limits)) -> String {
        let Self { measure, per, limit, .. } = *self;
        if (&self.scope, per) == (scope, Window::Total)
            && limits.counted().any(|it| it == (measure, limit))
        {
            return format!("limits.{measure}");
        }
        let per = if per == Window::Total { String::new() } else { format!(" --per {per}") };
        format!(
            "redoubt quota set {} --{} AMOUNT{per}",
            self.scope,
            measure.to_string().replace('_', "-")
        )
    }
}

impl Limits {
    /// Those that `quota` keeps count of.
    pub fn counted(&self) -> impl Iterator<Item = (Measure, u64)> {
        let all = [
            (Measure::Spend, self.spend.map(|it| it.0)),
            (Measure::Tokens, self.tokens.map(|it| it.0)),
            (Measure::ToolCalls, self.tool_calls.map(|it| it.0)),
            (Measure::Requests, self.requests.map(|it| it.0)),
            (Measure::EgressBytes, self.egress_bytes.map(|it| it.0)),
        ];
        all.into_iter().filter_map(|(measure, limit)| Some((measure, limit?)))
    }
}
