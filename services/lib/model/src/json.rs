//! JSON that two readers could understand differently, or that is too large to parse.

use std::{collections::HashSet, fmt, io};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};

/// Whether any object has a key twice, however the two are spelt. Some readers keep the first and
/// some the last. Text that is no JSON has none.
pub fn has_duplicate_key(json: &[u8]) -> bool {
    serde_json::from_slice::<Unique>(json).is_err_and(|error| error.is_data())
}

/// Of its text, found without making that.
pub fn length(value: &serde_json::Value) -> usize {
    struct Counter(usize);
    impl io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut counter = Counter(0);
    serde_json::to_writer(&mut counter, value).map_or(usize::MAX, |()| counter.0)
}

/// At least as many values as parsing would make, found without making any.
pub fn values(json: &[u8]) -> usize {
    let (mut count, mut in_string, mut escaped) = (1, false, false);
    for byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            b'[' | b'{' | b',' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// For a table whose kind decides its keys. One that would do nothing is refused, since its author
/// relies on it.
pub(crate) fn has_only(
    table: &serde_json::Value,
    needs: &[&str],
    takes: &[&str],
) -> Result<(), String> {
    if let Some(key) = needs.iter().find(|key| table[key].is_null()) {
        return Err(format!("needs `{key}`"));
    }
    let mut keys = table.as_object().into_iter().flat_map(|it| it.keys());
    keys.find(|key| !needs.contains(&key.as_str()) && !takes.contains(&key.as_str()))
        .map_or(Ok(()), |key| Err(format!("does not use `{key}` here; remove it")))
}

/// For TOML and YAML, whose writers would take a number that keeps its digits for a table.
pub struct Plain<'a>(pub &'a serde_json::Value);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        use serde_json::Value;
        match self.0 {
            Value::Number(number) => match (number.as_i64(), number.as_u64()) {
                (Some(whole), _) => output.serialize_i64(whole),
                (_, Some(whole)) => output.serialize_u64(whole),
                _ => output.serialize_f64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Value::Array(items) => output.collect_seq(items.iter().map(Plain)),
            Value::Object(fields) => {
                output.collect_map(fields.iter().map(|it| (it.0, Plain(it.1))))
            }
            other => other.serialize(output),
        }
    }
}

/// By way of its text, since serde's own way loses whole numbers of more than 64 bits.
pub fn typed<T: serde::de::DeserializeOwned>(value: &serde_json::Value) -> serde_json::Result<T> {
    serde_json::from_str(&value.to_string())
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
    fn counts_values_and_not_the_punctuation_in_strings() {
        assert_eq!(super::values(br#"{"a": [1, 2], "b": "\",[{\\", "c": 3}"#), 6);
    }

    #[test]
    fn a_key_is_found_twice_at_any_depth_and_in_any_spelling() {
        let has = |json: &str| super::has_duplicate_key(json.as_bytes());
        assert!(has(r#"{"a": 1, "a": 1}"#) && has(r#"[{"b": [{"a": 1, "\u0061": 2}]}]"#));
        assert!(!has(r#"{"a": {"a": [null, true, -1, 1.5, "a"]}, "A": 2}"#) && !has("{"));
    }
}
