//! Money, as whole billionths of a US dollar, since one token can cost a fraction of a millionth.

use std::{fmt, str::FromStr};

use crate::amount::scaled;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(pub u64);

const PLACES: usize = 9;
const DOLLAR: u64 = 1_000_000_000;

impl FromStr for Money {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let unnamed = lower.strip_suffix("usd").or(lower.strip_prefix("usd")).map(str::trim);
        let signed = unnamed.unwrap_or(&lower);
        let number = signed.strip_prefix('$').or(signed.strip_suffix('$')).or(unnamed);
        number.and_then(|it| scaled(it.trim(), PLACES)).map(Self).ok_or_else(|| format!(
r#"{text} is not an amount of money: write from 0 to a billion US dollars with their unit, a point for decimals and no commas, as in "5.00 USD", "5 usd" or "$5""#))
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fraction = format!("{:0PLACES$}", self.0 % DOLLAR);
        write!(f, "{}.{:0<2} USD", self.0 / DOLLAR, fraction.trim_end_matches('0'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_is_the_same_amount_and_survives_a_round_trip() {
        for text in ["$5", "5 usd", "5.00 USD", "5USD", "USD 5", " $ 5.0 ", "5$", "$5 USD"] {
            assert_eq!(text.parse(), Ok(Money(5 * DOLLAR)), "{text}");
        }
        for (text, nanos) in
            [("0.00 USD", 0), ("0.000000001 USD", 1), ("12.50 USD", 12_500_000_000)]
        {
            assert_eq!(
                (text.parse(), Money(nanos).to_string()),
                (Ok(Money(nanos)), text.to_owned())
            );
        }
    }

    #[test]
    fn unitless_negative_foreign_and_overflowing_amounts_are_refused() {
        for text in [
            "5",
            "-5 USD",
            "$-5",
            "5 EUR",
            "€5",
            "5,00 USD",
            "1,000 USD",
            "1e3 USD",
            "$",
            "$.",
            "0.0000000001 USD",
            "99999999999 USD",
            "NaN USD",
        ] {
            assert!(text.parse::<Money>().unwrap_err().contains("5.00 USD"), "{text}");
        }
    }
}
