//! Amounts as people write them. A bare number is refused wherever its unit would be a guess.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// Bytes. `GB` is a power of ten and `GiB` a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

/// Of calls, requests or tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count(pub u64);

/// A share of the processors, in thousandths of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpus(pub u64);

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

/// `number` times ten to the power of `places`, if that is whole and not too large.
pub(crate) fn scaled(number: &str, places: usize) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let is_plain = [whole, fraction].iter().all(|it| it.bytes().all(|byte| byte.is_ascii_digit()));
    let significant = fraction.trim_end_matches('0');
    if !is_plain || whole.len() + fraction.len() == 0 || significant.len() > places {
        return None;
    }
    format!("0{whole}{significant:0<places$}").parse().ok().filter(|it| *it < LARGEST_SIZE)
}

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.trim().to_lowercase().replace('_', "");
        let unit = [('k', 3), ('m', 6)].into_iter().find(|(unit, _)| plain.ends_with(*unit));
        let count = match unit {
            Some((_, places)) => scaled(plain[..plain.len() - 1].trim_end(), places),
            // In some countries 1.000 is a thousand.
            None => scaled(&plain, 0).filter(|_| !plain.contains('.')),
        };
        count.map(Self).ok_or_else(|| format!(r#"{text} is not a count: write a whole number from 0 up, as in 500, "200k" or "1.5M""#))
    }
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let thousandths = text
            .trim()
            .strip_suffix('m')
            .map_or_else(|| scaled(text.trim(), 3), |it| scaled(it, 0));
        thousandths.filter(|it| (10..=4_096_000).contains(it)).map(Self).ok_or_else(|| format!(r#"{text} is not a number of processors: write one from 0.01 up, as in 2, 0.5 or "500m""#))
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0 as f64 / 1000.0).fmt(f)
    }
}

impl Size {
    /// For one that was measured, and so is not round.
    pub fn roughly(self) -> String {
        bytesize::ByteSize(self.0).to_string()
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
serde_as_amount!(Size, Span, Count, Cpus, crate::money::Money);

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
    fn counts_and_processors_are_exact() {
        assert_eq!(
            ["0", "1_000", "200k", "1.5 M"].map(str::parse),
            [0, 1000, 200_000, 1_500_000].map(|it| Ok(Count(it)))
        );
        assert_eq!(["2", "0.5", "250m"].map(str::parse), [2000, 500, 250].map(|it| Ok(Cpus(it))));
        for text in ["-1", "1.5", "1.000", "1,000", "k", "", "99999999999999999999", "1e3"] {
            assert!(text.parse::<Count>().is_err(), "{text}");
        }
        for text in ["0", "-1", "0.0001", "two", "1,5"] {
            assert!(text.parse::<Cpus>().is_err(), "{text}");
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
