//! One model's price.

use std::{collections::BTreeMap, num::NonZeroU32};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Endpoint, Tokens};
use crate::money::Money;

pub(super) const PRIORITY: &str = "priority";
pub(super) const REGIONAL: &str = "regional";
pub(super) const MILLION: u64 = 1_000_000;
const MULTIPLIERS: std::ops::RangeInclusive<f64> = 0.01..=100.0;
/// What OpenAI and Anthropic both ask for one search.
const USUAL_SEARCH: Money = Money(10_000_000);

/// Each is for a million tokens, as "2.50 USD".
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    /// For a million tokens, as "2.50 USD".
    #[schemars(with = "String")]
    pub input: Money,
    /// Likewise.
    #[schemars(with = "String")]
    pub output: Money,
    /// By default as `input`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cache_read: Option<Money>,
    /// By default as `input`, or for Anthropic's API 1.25 times that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cache_write: Option<Money>,
    /// For an hour or more. By default as `cache_write`, or for Anthropic's API twice `input`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cache_write_long: Option<Money>,
    /// For one web search. By default "0.01 USD".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub search: Option<Money>,
    /// How many times these prices a service tier costs, by its name, or a `regional` endpoint.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub multipliers: BTreeMap<String, f64>,
    /// The most input tokens that the model takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<NonZeroU32>,
    /// The most output tokens that a call may ask for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_output: Option<NonZeroU32>,
    /// The prices of a whole call whose input is longer than `context` here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub beyond: Option<Box<Price>>,
}

/// The prices that apply to one call, with nothing left to default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rates {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub cache_write_long: u64,
}

impl Price {
    /// The error has the key at fault, and what is wrong with it.
    pub fn check(&self) -> Result<(), (&'static str, &'static str)> {
        if !self.multipliers.values().all(|it| MULTIPLIERS.contains(it)) {
            return Err(("multipliers", "each is a number from 0.01 to 100"));
        }
        match &self.beyond {
            None => Ok(()),
            Some(next)
                if self.context.is_some()
                    && next.input >= self.input
                    && next.output >= self.output =>
            {
                next.check()
            }
            Some(_) => Err((
                "beyond",
                "these prices start past `context`, so give that; and they cannot be lower",
            )),
        }
    }

    /// With the listed model's sizes and multipliers where it has none, and none of its prices.
    pub fn filled_from(mut self, listed: &Self) -> Self {
        self.context = self.context.or(listed.whole_context());
        self.max_output = self.max_output.or(listed.max_output);
        self.multipliers = listed.multipliers.clone().into_iter().chain(self.multipliers).collect();
        self
    }

    pub fn whole_context(&self) -> Option<NonZeroU32> {
        self.beyond.as_ref().map_or(self.context, |it| it.whole_context())
    }

    pub(super) fn of_searches(&self, count: u64) -> u64 {
        self.search.unwrap_or(USUAL_SEARCH).0.saturating_mul(count)
    }

    pub fn rates(&self, endpoint: Endpoint, input_tokens: u64) -> Rates {
        if let (Some(beyond), Some(context)) = (&self.beyond, self.context)
            && input_tokens > context.get().into()
        {
            return beyond.rates(endpoint, input_tokens);
        }
        let (input, is_anthropic) = (self.input.0, endpoint == Endpoint::Messages);
        let cache_write = self
            .cache_write
            .map_or(if is_anthropic { input + input.div_ceil(4) } else { input }, |it| it.0);
        Rates {
            input,
            output: self.output.0,
            cache_read: self.cache_read.map_or(input, |it| it.0),
            cache_write,
            cache_write_long: self
                .cache_write_long
                .map_or(if is_anthropic { input * 2 } else { cache_write }, |it| it.0),
        }
    }
}

/// `amount` times so many millionths, rounded up.
pub(super) fn scaled(amount: u64, millionths: u64) -> u64 {
    let product = u128::from(amount) * u128::from(millionths);
    product.div_ceil(MILLION.into()).try_into().unwrap_or(u64::MAX)
}

impl Rates {
    pub(super) fn times(self, multiplier: f64) -> Self {
        let times = |rate| scaled(rate, (multiplier * MILLION as f64).round() as u64);
        Self {
            input: times(self.input),
            output: times(self.output),
            cache_read: times(self.cache_read),
            cache_write: times(self.cache_write),
            cache_write_long: times(self.cache_write_long),
        }
    }

    /// Rounded up once, to the smallest unit.
    pub fn cost(&self, tokens: &Tokens) -> Money {
        let parts = [
            (tokens.input, self.input),
            (tokens.output, self.output),
            (tokens.cache_read, self.cache_read),
            (tokens.cache_write, self.cache_write),
            (tokens.cache_write_long, self.cache_write_long),
        ];
        let sum = parts
            .iter()
            .map(|(count, rate)| u128::from(*count) * u128::from(*rate))
            .fold(0, u128::saturating_add);
        Money(sum.div_ceil(MILLION.into()).try_into().unwrap_or(u64::MAX))
    }
}
