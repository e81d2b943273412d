//! Lists of prices: the built-in one, one from a file, and the updates that orders carry.

use std::{collections::BTreeMap, sync::LazyLock};

use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Price, litellm};
use crate::{
    freeze::OrderSet,
    profile::{decode, read_large_toml},
    scope::Scope,
    text::{clip, inert},
};

pub const MAX_LIST_BYTES: usize = 32 << 20;
const MAX_NAME_BYTES: usize = 256;
const MAX_SOURCE_BYTES: usize = 256;
/// An order has 16 KiB, in Base64 and with its reason.
const MAX_PART_BYTES: usize = 8 << 10;
const MAX_PARTS: usize = 128;
const SETTING: &str = "prices ";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PriceList {
    /// When the prices were read.
    #[serde(default, deserialize_with = "day")]
    pub date: String,
    /// Whose list it is.
    #[serde(default)]
    pub source: String,
    pub prices: BTreeMap<String, Price>,
    /// How many entries of the file that it was read from gave no price.
    #[serde(skip)]
    pub left_out: usize,
}

/// TOML has dates of its own, so the quotes are optional.
fn day<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let value = toml::Value::deserialize(input)?;
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let wrong = |_| serde::de::Error::custom(r#"write the date as "2027-01-31""#);
    text.trim().parse::<Date>().map(|it| it.to_string()).map_err(wrong)
}

impl PriceList {
    /// Parsed when a model is first called. A list that could not be would price nothing.
    pub fn built_in() -> &'static [Self] {
        static LISTS: LazyLock<Vec<PriceList>> = LazyLock::new(|| {
            let texts = [
                include_str!("../../../../../policy/prices/additions.toml"),
                include_str!("../../../../../policy/prices/models.toml"),
            ];
            texts.into_iter().filter_map(|it| toml::from_str(it).ok()).collect()
        });
        &LISTS
    }

    /// LiteLLM's JSON, or TOML like the built-in list. One with no date of its own gets `today`.
    pub fn read(file: &str, bytes: &[u8], today: Date) -> Result<Self, String> {
        let fault = |what: &str| format!("{file}: {}", inert(what));
        if bytes.len() > MAX_LIST_BYTES {
            return Err(fault(&format!("a price list has at most {} MiB", MAX_LIST_BYTES >> 20)));
        }
        let text = decode(bytes).map_err(|_| fault("this is not UTF-8 text; save it as UTF-8"))?;
        let mut list: Self = match text.trim_start().starts_with('{') {
            true => litellm::read(&text).map_err(|it| fault(&it))?,
            false => read_large_toml(file, bytes).map_err(|it| it.to_string())?,
        };
        if list.date.is_empty() {
            list.date = today.to_string();
        }
        let source = if list.source.is_empty() { file } else { &list.source };
        list.source = clip(source, MAX_SOURCE_BYTES).into_owned();
        list.check().map_err(|it| fault(&it))?;
        Ok(list)
    }

    fn check(&self) -> Result<(), String> {
        if self.prices.is_empty() {
            return Err("it has no price for a model of any provider that Redoubt knows. In LiteLLM's JSON each model needs `litellm_provider` and `mode`; a [prices] table needs neither".into());
        }
        self.prices.iter().try_for_each(|(model, price)| {
            let key = format!("prices.{:?}", clip(model, 128));
            if model.len() > MAX_NAME_BYTES || model.contains('*') || model.trim() != model {
                return Err(format!("{key}: a price is for one model, by its exact name"));
            }
            price.check().map_err(|(own, fault)| format!("{key}.{own}: {fault}"))
        })
    }

    /// A line for each model, so that a new list differs in few.
    pub fn to_toml(&self) -> Result<String, toml::ser::Error> {
        let text = |it: &str| toml::Value::from(it);
        let mut lines = vec![
            "# Written by `redoubt quota prices --convert`. docs/budgets.md gives the keys.".into(),
            format!("date = {}\nsource = {}\n\n[prices]", text(&self.date), text(&self.source)),
        ];
        for (model, price) in &self.prices {
            lines.push(format!("{} = {}", text(model), toml::Value::try_from(price)?));
        }
        Ok(lines.join("\n"))
    }

    /// The values of the orders that carry it.
    pub fn parts(&self) -> Result<Vec<Value>, String> {
        let (mut parts, mut room) = (Vec::<Value>::new(), 0);
        for (model, price) in &self.prices {
            let length = crate::json::length(&json!([model, price]));
            if length > MAX_PART_BYTES {
                return Err(format!("the price of {model} is too long"));
            }
            if length > room {
                parts.push(json!({ "date": self.date, "source": self.source, "prices": {} }));
                room = MAX_PART_BYTES;
            }
            room -= length;
            parts.last_mut().into_iter().for_each(|it| it["prices"][model] = json!(price));
        }
        match parts.len() {
            ..=MAX_PARTS => Ok(parts),
            _ => Err(format!(
                "one update holds at most {} MiB of changed prices; keep the models that you use",
                (MAX_PARTS * MAX_PART_BYTES) >> 20
            )),
        }
    }
}

/// The lists that have been laid over the built-in ones, the last on top.
#[derive(Debug, Default)]
pub struct Updates(Vec<PriceList>);

impl Updates {
    /// The name under which an order sets a list. Names sort as their numbers do.
    pub fn setting(number: u32) -> String {
        format!("{SETTING}{number:010}")
    }

    pub fn number_of(setting: &str) -> Option<u32> {
        setting.strip_prefix(SETTING)?.parse().ok()
    }

    pub fn check(value: &Value) -> Result<(), String> {
        PriceList::deserialize(value).map_err(|it| it.to_string())?.check()
    }

    /// From each setting's scope, name and value. The nearest scope has the last word.
    pub fn among<'a>(
        scope: &Scope,
        settings: impl Iterator<Item = (&'a Scope, &'a str, &'a Value)>,
    ) -> Self {
        let mut over = Vec::from_iter(
            settings.filter(|it| it.0.covers(scope) && Self::number_of(it.1).is_some()),
        );
        over.sort_by_key(|it| (it.0.segments().len(), it.1));
        Self(over.into_iter().filter_map(|it| PriceList::deserialize(it.2).ok()).collect())
    }

    pub fn over(scope: &Scope, orders: &OrderSet) -> Self {
        Self::among(scope, orders.settings().map(|it| (&it.0.terms.scope, it.1, it.2)))
    }

    fn lists(&self) -> impl DoubleEndedIterator<Item = &PriceList> {
        PriceList::built_in().iter().chain(&self.0)
    }

    /// By the exact name.
    pub fn get(&self, model: &str) -> Option<&Price> {
        self.lists().rev().find_map(|it| it.prices.get(model))
    }

    /// Every price in force, with the list that it comes from.
    pub fn all(&self) -> BTreeMap<&str, (&Price, &PriceList)> {
        let each = self.lists().flat_map(|list| list.prices.iter().map(move |it| (it, list)));
        each.map(|((model, price), list)| (model.as_str(), (price, list))).collect()
    }
}
