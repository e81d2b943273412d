//! JSON that two readers could understand differently.

use std::{collections::HashSet, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};

/// Whether any object has a key twice, however the two are spelt. Some readers keep the first and
/// some the last. Text that is no JSON has none.
pub fn has_duplicate_key(json: &[u8]) -> bool {
    serde_json::from_slice::<Unique>(json).is_err_and(|error| error.is_data())
}

struct Unique;

impl<'de> Deserialize<'de> for Unique {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($($value:ty)?)),*) => {$(
        fn $visit<E: Error>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(Self)
        }
    )*};
}

impl<'de> Visitor<'de> for Unique {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(Self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some((key, Self)) = entries.next_entry::<String, Self>()? {
            if !seen.insert(key) {
                return Err(A::Error::custom("a key stands twice"));
            }
        }
        Ok(Self)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_key_is_found_twice_at_any_depth_and_in_any_spelling() {
        let has = |json: &str| super::has_duplicate_key(json.as_bytes());
        assert!(has(r#"{"a": 1, "a": 1}"#) && has(r#"[{"b": [{"a": 1, "\u0061": 2}]}]"#));
        assert!(!has(r#"{"a": {"a": [null, true, -1, 1.5, "a"]}, "A": 2}"#) && !has("{"));
    }
}
