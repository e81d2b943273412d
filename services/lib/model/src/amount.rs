//! Sizes and durations as people write them. A bare number is refused: its unit is a guess.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// Bytes. `GB` is a power of ten and `GiB` a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

const LARGEST_SIZE: u64 = 1 << 60;
const LONGEST_SPAN: Duration = Duration::from_secs(10 * 366 * 86_400);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.parse::<bytesize::ByteSize>() {
            Ok(size)
                if text.ends_with(char::is_alphabetic) && (1..LARGEST_SIZE).contains(&size.0) =>
            {
                Ok(Self(size.0))
            }
            _ => Err(format!(
                r#"{text} is not a size: write a positive number and a unit, as in "512MiB" or "2 GB""#
            )),
        }
    }
}

impl FromStr for Span {
    type Err = String;

    /// Lower-cased first, so that `30M` is minutes and not months.
    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(&text.trim().to_lowercase()) {
            Ok(span) if !span.is_zero() && span <= LONGEST_SPAN => Ok(Self(span)),
            _ => Err(format!(
                r#"{text} is not a duration: write a positive number and a unit, as in "90s", "30 min" or "1h 30m""#
            )),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("GiB", 1 << 30), ("GB", 1_000_000_000), ("MiB", 1 << 20), ("MB", 1_000_000)];
        let exact = units.into_iter().find(|(_, bytes)| self.0.is_multiple_of(*bytes));
        let (unit, bytes) = exact.unwrap_or(("B", 1));
        write!(f, "{}{unit}", self.0 / bytes)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// Reads a number as text too, so that the error for it shows the accepted forms.
fn from_any<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(input: D) -> Result<T, D::Error> {
    match serde_json::Value::deserialize(input)? {
        serde_json::Value::String(text) => text.parse(),
        other => other.to_string().parse(),
    }
    .map_err(D::Error::custom)
}

macro_rules! serde_as_amount {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                from_any(input)
            }
        }
    )*};
}
serde_as_amount!(Size, Span);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_mean_what_their_author_meant_and_survive_a_round_trip() {
        for (text, bytes) in
            [("2 GB", 2_000_000_000), ("2GiB", 2 << 30), ("1.5 gib", 3 << 29), ("7kB", 7000)]
        {
            assert_eq!(text.parse(), Ok(Size(bytes)));
            assert_eq!(Size(bytes).to_string().parse(), Ok(Size(bytes)));
        }
        for (text, seconds) in
            [("30 min", 1800), ("30M", 1800), ("1h 30m", 5400), ("1.5 hours", 5400)]
        {
            assert_eq!(text.parse(), Ok(Span(Duration::from_secs(seconds))));
        }
    }

    #[test]
    fn unitless_negative_and_overflowing_amounts_are_refused() {
        for text in ["2048", "-1GB", "0MB", "1,5 GB", "99999999999999 PB", ""] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        for text in ["30", "0s", "-5m", "999 years", "soon"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
