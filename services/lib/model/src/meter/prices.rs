//! Models' prices: those of `policy/prices/models.toml`, and a profile's own.

use std::{collections::BTreeMap, num::NonZeroU32, sync::LazyLock};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Endpoint, Tokens};
use crate::{money::Money, profile::Profile};

/// Each is for a million tokens, as "2.50 USD".
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PriceList {
    pub date: String,
    pub prices: BTreeMap<String, Price>,
}

impl PriceList {
    /// If it could not be read, every model would be unpriced, and so refused.
    pub fn built_in() -> Option<&'static Self> {
        static LIST: LazyLock<Option<PriceList>> = LazyLock::new(|| {
            toml::from_str(include_str!("../../../../../policy/prices/models.toml")).ok()
        });
        LIST.as_ref()
    }
}

/// One tier of a price, with nothing left to default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rates {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub cache_write_long: u64,
}

impl Price {
    /// By the exact name. A profile's own price keeps the listed model's sizes, and none of its prices.
    pub fn of(profile: &Profile, model: &str) -> Option<Self> {
        let listed = PriceList::built_in().and_then(|it| it.prices.get(model));
        let Some(own) = profile.prices.get(model).cloned() else { return listed.cloned() };
        let context = own.context.or(listed.and_then(Self::whole_context));
        Some(Self {
            context,
            max_output: own.max_output.or(listed.and_then(|it| it.max_output)),
            ..own
        })
    }

    pub fn whole_context(&self) -> Option<NonZeroU32> {
        self.beyond.as_ref().map_or(self.context, |it| it.whole_context())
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

    /// Rounded up once, to the smallest unit.
    pub fn cost(&self, endpoint: Endpoint, tokens: &Tokens) -> Money {
        let rates = self.rates(endpoint, tokens.all_input());
        let parts = [
            (tokens.input, rates.input),
            (tokens.output, rates.output),
            (tokens.cache_read, rates.cache_read),
            (tokens.cache_write, rates.cache_write),
            (tokens.cache_write_long, rates.cache_write_long),
        ];
        let sum = parts
            .iter()
            .map(|(count, rate)| u128::from(*count) * u128::from(*rate))
            .fold(0, u128::saturating_add);
        Money(sum.div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
    }
}
