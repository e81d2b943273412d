//! How often something happened, with how sure that is.

use serde::Serialize;

/// For 95% confidence.
const Z: f64 = 1.959_964;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rate {
    pub count: u64,
    pub of: u64,
    pub rate: f64,
    /// Wilson's, at 95%, which stays honest at none and at all.
    pub interval: [f64; 2],
}

impl Rate {
    /// `None` of nothing.
    pub fn new(count: u64, of: u64) -> Option<Self> {
        let (n, rate) = (of as f64, count as f64 / of as f64);
        let reach = Z * (rate * (1.0 - rate) / n + (Z / (2.0 * n)).powi(2)).sqrt();
        let bound = |reach: f64| (rate + Z * Z / (2.0 * n) + reach) / (1.0 + Z * Z / n);
        let interval =
            [bound(-reach).clamp(0.0, 1.0).min(rate), bound(reach).clamp(0.0, 1.0).max(rate)];
        (of > 0).then_some(Self { count, of, rate, interval })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_is_wide_for_few_and_never_a_point() {
        let rounded =
            |count, of| Rate::new(count, of).unwrap().interval.map(|it| (it * 1000.0).round());
        assert_eq!(rounded(5, 10), [237.0, 763.0]);
        assert_eq!(rounded(0, 10), [0.0, 278.0]);
        assert_eq!(Rate::new(0, 0), None);
    }
}
