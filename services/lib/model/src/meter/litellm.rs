//! Reads LiteLLM's `model_prices_and_context_window.json`.

use std::{collections::BTreeMap, num::NonZeroU32};

use serde_json::{Value, value::RawValue};

use super::{
    Price, PriceList, Provider,
    prices::{MILLION, PRIORITY, REGIONAL},
    provider::{ANTHROPIC, AZURE, GEMINI, OPENAI, VERTEX},
    request::MAX_VALUES,
};
use crate::{money::Money, text::clip};

const CREDIT: &str = "LiteLLM's model_prices_and_context_window.json, by BerriAI (MIT licence)";
const INPUT: &str = "input_cost_per_token";
const OUTPUT: &str = "output_cost_per_token";
const TIERS: [&str; 3] = [PRIORITY, "flex", "ultrafast"];
const REGIONS: [&str; 4] = [
    "/regional_processing_uplift_multiplier_eu",
    "/regional_processing_uplift_multiplier_us",
    "/regional_endpoint_uplift_multiplier",
    "/provider_specific_entry/us",
];
/// No token costs a cent, so such a price was meant for a million of them.
const MAX_DOLLARS_A_TOKEN: f64 = 0.01;

fn word(entry: &Value, key: &str) -> String {
    entry[key].as_str().unwrap_or_default().trim().to_lowercase()
}

/// The name in Redoubt's list, if the entry is for text from a provider whose hosts are known.
fn listed_name(key: &str, entry: &Value) -> Option<String> {
    let provider = word(entry, "litellm_provider");
    let provider = if provider.starts_with(VERTEX) { VERTEX } else { &provider };
    let model = key.strip_prefix(&format!("{provider}/")).unwrap_or(key);
    let is_text = matches!(&*word(entry, "mode"), "chat" | "responses" | "embedding");
    // No meter reads Bedrock's own API, and a request does not say in which of Azure's zones it runs.
    let is_reachable = Provider::is_known(provider)
        && provider != "bedrock"
        && !(provider == AZURE && model.contains('/'));
    let name = match [OPENAI, ANTHROPIC, GEMINI].contains(&provider) {
        true => model.to_owned(),
        false => format!("{provider}/{model}"),
    };
    (is_text && is_reachable && Provider::of_listed(&name).0 == provider).then_some(name)
}

struct Entry<'a>(&'a Value);

impl Entry<'_> {
    /// For a million tokens. LiteLLM writes a zero where it knows no price.
    fn rate(&self, key: &str) -> Result<Option<Money>, String> {
        match (&self.0[key], self.0[key].as_f64()) {
            (Value::Null, _) | (_, Some(0.0)) => Ok(None),
            (_, Some(dollars @ 0.0..MAX_DOLLARS_A_TOKEN)) => {
                Ok(Some(Money((dollars * 1e15).round() as u64)))
            }
            _ => Err(format!("{key} is not a number of dollars for one token, such as 2.5e-06")),
        }
    }

    fn size(&self, key: &str) -> Result<Option<NonZeroU32>, String> {
        match (&self.0[key], self.0[key].as_f64()) {
            (Value::Null, _) => Ok(None),
            (_, Some(count @ 0.0..)) => Ok(NonZeroU32::new(count as u32)),
            _ => Err(format!("{key} is not a number of tokens, such as 128000")),
        }
    }

    /// The prices whose keys end in `suffix`.
    fn rates(&self, suffix: &str) -> Result<Option<Price>, String> {
        let rate = |key: &str| self.rate(&format!("{key}{suffix}"));
        let Some(input) = rate(INPUT)? else { return Ok(None) };
        let written = "cache_creation_input_token_cost";
        let Some(output) = rate(OUTPUT)?
            .max(rate("output_cost_per_reasoning_token")?)
            .or((word(self.0, "mode") == "embedding").then_some(Money(0)))
        else {
            return Ok(None);
        };
        Ok(Some(Price {
            input,
            output,
            cache_read: rate("cache_read_input_token_cost")?,
            cache_write: rate(written)?,
            cache_write_long: rate(&format!("{written}_above_1hr"))?
                .or(rate(&format!("{written}_above_12hr"))?),
            ..Price::default()
        }))
    }

    fn multipliers(&self) -> BTreeMap<String, f64> {
        let number = |pointer: &str| self.0.pointer(pointer)?.as_f64();
        let of_tier = |tier: &str| {
            let ratio =
                |key| Some(self.0[format!("{key}_{tier}")].as_f64()? / self.0[key].as_f64()?);
            [INPUT, OUTPUT].into_iter().filter_map(ratio).reduce(f64::max)
        };
        let others = [
            ("fast", number("/provider_specific_entry/fast")),
            (REGIONAL, REGIONS.into_iter().filter_map(number).reduce(f64::max)),
        ];
        let rounded = |it: f64| (it * MILLION as f64).round() / MILLION as f64;
        (TIERS.map(|it| (it, of_tier(it))).into_iter().chain(others))
            .filter_map(|(name, it)| Some((name.to_owned(), rounded(it.filter(|it| *it > 0.0)?))))
            .collect()
    }

    fn price(&self) -> Result<Option<Price>, String> {
        let thousands = |key: &String| {
            key.strip_prefix(INPUT)?.strip_prefix("_above_")?.strip_suffix("k_tokens")?.parse().ok()
        };
        let mut steps: Vec<u32> =
            self.0.as_object().iter().flat_map(|it| it.keys()).filter_map(thousands).collect();
        steps.sort();
        let (mut context, mut beyond) = (self.size("max_input_tokens")?, None);
        for step in steps.into_iter().rev() {
            let Some(rates) = self.rates(&format!("_above_{step}k_tokens"))? else { continue };
            beyond = Some(Box::new(Price { context, beyond, ..rates }));
            context = NonZeroU32::new(step.saturating_mul(1000));
        }
        let searches = self.0["search_context_cost_per_query"].as_object().into_iter().flatten();
        let search = searches.filter_map(|it| it.1.as_f64()).map(|it| (it * 1e9).round() as u64);
        let max_output = self.size("max_output_tokens")?;
        let price = self.rates("")?.map(|rates| Price {
            search: search.max().map(Money),
            multipliers: self.multipliers(),
            context,
            max_output,
            beyond,
            ..rates
        });
        // A model that is left out is charged as its family is, which is safer than half a price.
        Ok(price.filter(|it| it.check().is_ok() && self.0["input_cost_per_request"].is_null()))
    }
}

pub fn read(text: &str) -> Result<PriceList, String> {
    if crate::json::values(text.as_bytes()) > MAX_VALUES {
        return Err(format!("it has over {MAX_VALUES} JSON values"));
    }
    let unreadable = |error| format!("this is not LiteLLM's JSON: {error}");
    let entries: BTreeMap<String, &RawValue> = serde_json::from_str(text).map_err(unreadable)?;
    let (mut prices, all) = (BTreeMap::new(), entries.len());
    for (key, entry) in entries {
        let entry: Value = serde_json::from_str(entry.get()).map_err(unreadable)?;
        let Some(name) = listed_name(&key, &entry) else { continue };
        let price = Entry(&entry).price().map_err(|it| format!("{:?}: {it}", clip(&key, 128)))?;
        prices.extend(price.map(|it| (name, it)));
    }
    Ok(PriceList {
        date: String::new(),
        source: CREDIT.into(),
        left_out: all - prices.len(),
        prices,
    })
}
