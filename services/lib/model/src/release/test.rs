//! Whether one rate is worse than another, by a test that stays valid however often it is looked at.
//!
//! The evidence against a hypothesis is the likelihood of the counts under Jeffreys' mixture over both
//! rates, divided by their greatest likelihood under the hypothesis. If the hypothesis is true, the
//! chance that this ever reaches 1/α is at most α, by Ville's inequality.

use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub bad: u64,
    pub tasks: u64,
}

/// From worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Fail,
    Inconclusive,
    Pass,
}

/// Stirling's series, from where it is good to ten digits.
fn ln_gamma(x: f64) -> f64 {
    if x < 16.0 {
        return ln_gamma(x + 1.0) - x.ln();
    }
    (x - 0.5) * x.ln() - x + 0.5 * std::f64::consts::TAU.ln() + 1.0 / (12.0 * x)
        - 1.0 / (360.0 * x.powi(3))
}

impl Counts {
    fn sides(self) -> (f64, f64) {
        (self.bad as f64, self.tasks.saturating_sub(self.bad) as f64)
    }

    fn rate(self) -> f64 {
        self.bad as f64 / self.tasks as f64
    }

    fn ln_mixture(self) -> f64 {
        let (bad, good) = self.sides();
        ln_gamma(bad + 0.5) + ln_gamma(good + 0.5)
            - ln_gamma(bad + good + 1.0)
            - std::f64::consts::PI.ln()
    }

    fn ln_likelihood(self, rate: f64) -> f64 {
        let (bad, good) = self.sides();
        bad * rate.ln() + good * (-rate).ln_1p()
    }

    fn slope(self, rate: f64) -> f64 {
        let (bad, good) = self.sides();
        bad / rate - good / (1.0 - rate)
    }
}

/// Against a hypothesis whose edge is that the canary's rate is `gap` above the stable one's, for
/// counts that lie on the other side of that edge.
fn ln_evidence(canary: Counts, stable: Counts, gap: f64) -> f64 {
    let (mut low, mut high) = (0.0, 1.0 - gap);
    for _ in 0..40 {
        let middle = f64::midpoint(low, high);
        if stable.slope(middle) + canary.slope(middle + gap) > 0.0 {
            low = middle
        } else {
            high = middle
        }
    }
    let rate = f64::midpoint(low, high);
    canary.ln_mixture() + stable.ln_mixture()
        - stable.ln_likelihood(rate)
        - canary.ln_likelihood(rate + gap)
}

/// It fails with a chance of at most `false_fail` if the canary is no worse, and passes with a chance
/// of at most `false_pass` if it is worse by `tolerance` or more.
pub fn compare(
    canary: Counts,
    stable: Counts,
    tolerance: f64,
    (false_fail, false_pass): (f64, f64),
) -> Verdict {
    // With no tasks on one side this is not a number, and neither comparison holds.
    let gap = canary.rate() - stable.rate();
    if gap > 0.0 && ln_evidence(canary, stable, 0.0) >= -false_fail.ln() {
        return Verdict::Fail;
    }
    if gap < tolerance && ln_evidence(canary, stable, tolerance) >= -false_pass.ln() {
        return Verdict::Pass;
    }
    Verdict::Inconclusive
}

/// The same test of one rate against a fixed `share`.
pub fn at_most(counts: Counts, share: f64, (false_fail, false_pass): (f64, f64)) -> Verdict {
    let evidence = counts.ln_mixture() - counts.ln_likelihood(share);
    match counts.rate() {
        rate if rate > share && evidence >= -false_fail.ln() => Verdict::Fail,
        rate if rate < share && evidence >= -false_pass.ln() => Verdict::Pass,
        _ => Verdict::Inconclusive,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_evidence_equals_a_hand_computed_ratio() {
        // Three bad of three against none of three: (5/16)² over (1/2)⁶.
        let evidence = ln_evidence(Counts { bad: 3, tasks: 3 }, Counts { bad: 0, tasks: 3 }, 0.0);
        assert!((evidence.exp() - 6.25).abs() < 1e-6, "{}", evidence.exp());
    }
}
