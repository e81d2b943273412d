//! The ways in which the door can make a call cheaper, and what each asks of the budgets.

use super::Bound;
use crate::{
    budget::{Ask, Budget, Line, Measure},
    meter::{Endpoint, prices::PRIORITY},
};

/// For a request that sets no limit on searches, and for one that sets a limit.
const USUAL_SEARCHES: u64 = 16;
const MAX_SEARCHES: u64 = 64;
/// Anthropic's searches are cut straight to this, since Claude Code makes several such calls at once.
const FEW_SEARCHES: u64 = 2;
/// Searches are given up before the output falls below this.
const ROOMY_OUTPUT: u64 = 32_768;
/// The same for each pass of a search by Anthropic, whose cap applies to each.
const ROOMY_PASS: u64 = 8192;
/// A call waits for other holds to settle before it takes a cap lower than this because of them.
const ENOUGH_OUTPUT: u64 = 4096;

/// How much of what a request asks for it is let have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub searches: u64,
    pub falls_back: bool,
    /// It is sent for the standard tier, whatever the account's settings say.
    pub pins_tier: bool,
}

impl Bound {
    /// Whether the account's settings could have it served in a dearer tier.
    pub(super) fn is_tier_open(&self) -> bool {
        self.call.tier.is_none()
            && self.call.endpoint.writes()
            && self.price().is_some_and(|it| it.multipliers.get(PRIORITY) > Some(&1.0))
    }

    /// All that the request asks for.
    pub fn whole(&self) -> Plan {
        let searches =
            |asked: Option<u64>| asked.map_or(USUAL_SEARCHES, |it| it.clamp(1, MAX_SEARCHES));
        Plan {
            searches: self.call.search.map_or(0, |it| searches(it.asked)),
            falls_back: !self.call.fallbacks.is_empty(),
            pins_tier: false,
        }
    }

    /// The plans that still do all that was asked, if with fewer searches, from the dearest down.
    pub fn full_plans(&self) -> Vec<Plan> {
        let whole = self.whole();
        let most =
            if self.call.endpoint == Endpoint::Messages { FEW_SEARCHES } else { MAX_SEARCHES };
        let halved =
            std::iter::successors(Some(whole.searches), |it| (*it > 1).then(|| most.min(it / 2)));
        let pins = if self.is_tier_open() { &[false, true][..] } else { &[false] };
        halved
            .flat_map(|searches| {
                pins.iter().map(move |it| Plan { searches, pins_tier: *it, ..whole })
            })
            .collect()
    }

    /// The cheapest plan that searches at all, and the cheapest of all.
    pub fn lean_plans(&self) -> [Plan; 2] {
        let searches = self.whole().searches.min(1);
        let lean = Plan { searches, falls_back: false, pins_tier: self.is_tier_open() };
        let is_optional = self.call.search.is_some_and(|it| it.is_optional);
        [lean, Plan { searches: if is_optional { 0 } else { searches }, ..lean }]
    }

    pub(super) fn most_under(&self, plan: Plan) -> u64 {
        let is_cut_down = self.call.endpoint == Endpoint::Messages
            && (1..self.whole().searches).contains(&plan.searches);
        self.most_output().min(if is_cut_down { ROOMY_PASS } else { u32::MAX.into() })
    }

    /// For all of the input, and as much output as can be paid for, down to the least that is valid.
    pub fn ask(&self, plan: Plan, budgets: &[Budget]) -> Ask {
        let bills = self.worst(plan);
        let line = |budget: &Budget| {
            let [base, per_million_units] = match budget.measure {
                Measure::Tokens => bills.map(|it| it.tokens.total()),
                _ => bills.map(|it| it.cost.unwrap_or_default().0),
            };
            Line { budget: budget.clone(), base, per_million_units }
        };
        let most = self.most_under(plan);
        let least = match self.call.endpoint {
            Endpoint::Compact => most,
            _ => self.call.least_output.min(self.most_output()).min(u32::MAX.into()),
        };
        Ask {
            lines: budgets.iter().map(line).collect(),
            least,
            enough: ENOUGH_OUTPUT.max(least),
            most: most.max(least),
            ..Ask::default()
        }
    }

    /// The same, but only if there is room for an answer of any usual length.
    pub fn ask_with_room(&self, plan: Plan, budgets: &[Budget]) -> Ask {
        let searches_by_pass = self.call.endpoint == Endpoint::Messages && plan.searches > 0;
        let ask = self.ask(plan, budgets);
        let room = if searches_by_pass { ROOMY_PASS } else { ROOMY_OUTPUT };
        // Output is not given up for the sake of a tier that the request did not ask for.
        let is_firm = self.is_tier_open() && !plan.pins_tier;
        let least = ask.most.min(if is_firm { u64::MAX } else { room }).max(ask.least);
        Ask { least, enough: least, ..ask }
    }
}
