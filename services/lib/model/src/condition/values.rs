//! JSON as CEL's values. JSON can have more digits than CEL's numbers, and a tool may read them all.
//! Such a number lies between two floats, and a condition must say the same of both.

use std::{collections::HashMap, sync::Arc};

use cel::Value;
use serde_json::{Number, Value as Json};

type Rounding = fn(f64) -> f64;

#[derive(Default)]
pub struct Readings {
    rounding: Option<Rounding>,
    /// The text of each number that no float is, by the nearest float.
    rounded: HashMap<u64, String>,
    /// Two that differ have the same nearest float, and so would seem equal.
    has_twins: bool,
}

/// Without its sign, point, exponent and outer zeros.
fn digits(number: &str) -> String {
    let digits = number.split(['e', 'E']).next().unwrap_or_default().replace(['-', '.'], "");
    digits.trim_matches('0').into()
}

impl Readings {
    pub fn with(rounding: Rounding) -> Self {
        Self { rounding: Some(rounding), ..Self::default() }
    }

    /// The further readings that what has been read calls for.
    pub fn others(&self) -> Result<Vec<Rounding>, &'static str> {
        match (self.has_twins, self.rounded.is_empty()) {
            (true, _) => Err(super::TOO_PRECISE),
            (_, true) => Ok(Vec::new()),
            _ => Ok(vec![f64::next_down, f64::next_up]),
        }
    }

    pub fn read(&mut self, json: &Json) -> Value {
        match json {
            Json::Null => Value::Null,
            Json::Bool(truth) => Value::Bool(*truth),
            Json::Number(number) => self.read_number(number),
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => {
                Value::List(Arc::new(items.iter().map(|it| self.read(it)).collect()))
            }
            Json::Object(fields) => {
                let fields = fields.iter().map(|(name, value)| (name.clone(), self.read(value)));
                HashMap::<_, _>::from_iter(fields).into()
            }
        }
    }

    /// A whole number becomes an `int`, like the literals that it will meet: CEL does no arithmetic
    /// between its kinds of number.
    fn read_number(&mut self, number: &Number) -> Value {
        if let Some(whole) = number.as_i64().map(Value::Int).or(number.as_u64().map(Value::UInt)) {
            return whole;
        }
        let (own, nearest) = (digits(number.as_str()), number.as_str().parse().unwrap_or(f64::NAN));
        if own == digits(&format!("{nearest:e}")) {
            return Value::Float(nearest);
        }
        self.has_twins |=
            *self.rounded.entry(nearest.to_bits()).or_insert_with(|| own.clone()) != own;
        Value::Float(self.rounding.map_or(nearest, |round| round(nearest)))
    }
}
