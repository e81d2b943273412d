//! What a call is charged, by what its reply said.

use super::{Bill, Bound, Plan, fees};
use crate::{
    meter::{
        Earlier, Endpoint, Quote, Report, Tokens,
        prices::{MILLION, PRIORITY},
        provider::OPENROUTER,
        request::STANDARD,
    },
    money::Money,
};

/// For a reply that was served with priority, at a price that does not say what that costs.
const USUAL_PRIORITY: u64 = 2 * MILLION;

impl Bound {
    /// The price of the model that a reply names. Only a fallback or a deployment can differ from
    /// what was asked for; otherwise the reply has the same model's longer name.
    fn quote_of(&self, named: Option<&String>) -> Option<Quote> {
        let call = &self.call;
        match named.filter(|it| **it != call.model) {
            Some(model) if call.is_deployment && !self.catalogue.is_own(&call.model) => {
                self.catalogue.exact(model).or(self.quote().cloned())
            }
            Some(model) if !call.fallbacks.is_empty() => self.catalogue.quote(call.endpoint, model),
            _ => self.quote().cloned(),
        }
    }

    /// One model's tokens, at the tier and in the region that the reply names.
    fn priced(&self, model: Option<&String>, tokens: Tokens, plan: Plan, report: &Report) -> Bill {
        let Some(Quote { price, priced_as }) = self.quote_of(model) else {
            return Bill { tokens, ..Bill::default() };
        };
        let tier = match (&report.tier, &self.call.tier) {
            (Some(tier), _) => tier,
            (None, asked) if report.is_final => asked.as_deref().unwrap_or(STANDARD),
            (None, _) => self.dearest_tier(plan),
        };
        // The input of several passes is reported as one sum, and a price goes by the longest.
        let longest = self.passes(Some(&price), plan, false).last().copied();
        let is_sum = report.passes.is_empty() && report.searches + report.tool_uses > 0;
        let context = tokens.all_input().min(longest.filter(|_| is_sum).unwrap_or(u64::MAX));
        let rates = self.rates(&price, context, tier, report.is_regional.unwrap_or(false));
        let cost = Some(rates.cost(&tokens));
        let bill = Bill { tokens, searches: 0, cost, is_estimate: priced_as.is_some() };
        if tier == PRIORITY && !price.multipliers.contains_key(PRIORITY) {
            let cost = Bill::default().plus(bill, USUAL_PRIORITY).cost;
            return Bill { cost, is_estimate: true, ..bill };
        }
        bill
    }

    fn as_reported(&self, tokens: Tokens, plan: Plan, report: &Report) -> Bill {
        let whole = [(report.model.clone(), tokens)];
        let passes = if report.passes.is_empty() { &whole[..] } else { &report.passes };
        let each = passes.iter().map(|(model, it)| self.priced(model.as_ref(), *it, plan, report));
        let fees = fees(self.price(), report.searches.saturating_add(self.call.queries));
        let bill = each.fold(fees, |sum, it| sum.plus(it, MILLION));
        // OpenRouter's price depends on whom it passes the call to.
        match report.cost.filter(|_| self.catalogue.provider.name == Some(OPENROUTER)) {
            Some(dollars) if report.is_final => Bill {
                cost: Some(Money((dollars * 1e9).round() as u64)),
                is_estimate: false,
                ..bill
            },
            _ => bill,
        }
    }

    /// What is not known is charged as the most that it could have been. `is_up_to_date` says that
    /// the door had read all that the provider had sent, so a search that was not seen was not made.
    /// `None` if the reply reported nothing at all.
    pub fn reported(
        &self,
        (plan, cap): (Plan, u64),
        report: &Report,
        is_up_to_date: bool,
    ) -> Option<Bill> {
        let call = &self.call;
        // No call takes nothing, so a count of nothing is a stand-in for none.
        let is_counted =
            |it: &Tokens| it.total() > 0 || call.is_warm_up || !report.passes.is_empty();
        let tokens = report.tokens.filter(is_counted);
        if let Some(tokens) = tokens.filter(|_| report.is_final) {
            return Some(self.as_reported(tokens, plan, report));
        }
        let cap = if report.has_failed_early { 0 } else { cap };
        let plan = match report.is_stream && is_up_to_date {
            true => Plan {
                searches: plan.searches.min(report.tool_uses),
                falls_back: plan.falls_back && report.fallbacks > 0,
                ..plan
            },
            false => plan,
        };
        match tokens {
            Some(so_far) if plan.searches == 0 && !plan.falls_back => {
                let output = self.at_most(plan, cap).tokens.output.max(so_far.output);
                let report = Report { passes: Vec::new(), ..report.clone() };
                let bill = self.as_reported(Tokens { output, ..so_far }, plan, &report);
                Some(Bill { is_estimate: true, ..bill })
            }
            _ => (tokens.is_some() || report.id.is_some()).then(|| self.at_most(plan, cap)),
        }
    }

    /// For a call that succeeded and reported nothing.
    pub fn unreported(&self, (plan, cap): (Plan, u64)) -> Bill {
        match self.call.endpoint {
            Endpoint::Search => fees(self.price(), self.call.queries),
            _ => self.at_most(plan, cap),
        }
    }

    /// What a later call that goes on from this one starts with, if that can be bounded.
    pub fn leaves(&self, report: &Report) -> Option<Earlier> {
        let call = &self.call;
        let tokens = report.tokens.filter(|_| report.is_final && call.unpriceable().is_none())?;
        let (input, before) = match tokens.all_input() {
            0 => (call.most_input(self.price()).unwrap_or(u32::MAX.into()), 0),
            counted => (counted, call.recalled.map_or(0, |it| it.output)),
        };
        let output = before.saturating_add(tokens.output);
        Some(Earlier { input, output, searches: call.searches_in_input, model: call.model_hash() })
    }

    /// The most stops for hosted tools that a hold under `plan` pays for.
    pub fn most_tool_rounds(&self, plan: Plan) -> u64 {
        let attempts = if plan.falls_back { self.quotes.len() as u64 } else { 1 };
        (plan.searches + 1) * attempts
    }
}
