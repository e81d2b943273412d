//! The most that a call can cost.

mod charge;
mod plan;

pub use self::plan::Plan;
use super::{
    Call, Catalogue, Endpoint, Price, Quote, Rates, Tokens,
    prices::{MILLION, PRIORITY, REGIONAL, scaled},
    request::STANDARD,
};
use crate::{money::Money, text::clip};

/// OpenAI keeps all that a call's searches find, and the thoughts between them, within this.
const OPENAI_SEARCH_TOKENS: u64 = 128_000;
/// For what one of Anthropic's searches finds. It names no limit, and this is several times the usual.
const ANTHROPIC_SEARCH_TOKENS: u64 = 50_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bill {
    pub tokens: Tokens,
    pub searches: u64,
    /// `None` for a model with no price.
    pub cost: Option<Money>,
    pub is_estimate: bool,
}

impl Bill {
    /// With so many millionths of `other` added.
    fn plus(self, other: Self, millionths: u64) -> Self {
        let add = |own: u64, more| own.saturating_add(scaled(more, millionths));
        Self {
            tokens: self.tokens.join(other.tokens, add),
            searches: add(self.searches, other.searches),
            cost: other.cost.map(|it| Money(add(self.cost.unwrap_or_default().0, it.0))),
            is_estimate: self.is_estimate || other.is_estimate,
        }
    }
}

/// A call, with the prices of the models that may answer it.
pub struct Bound {
    pub call: Call,
    catalogue: Catalogue,
    /// The model's own, and then each fallback's.
    quotes: Vec<Option<Quote>>,
}

impl Bound {
    /// Unless it `needs_price`, a model that nothing is known of gets none: it may well be free.
    pub fn new(call: Call, catalogue: Catalogue, needs_price: bool) -> Self {
        let (endpoint, needs_price) =
            (call.endpoint, needs_price || catalogue.provider.name.is_some());
        let quote = |model: Option<&String>| match model {
            Some(model) if needs_price => catalogue.quote(endpoint, model),
            Some(model) => catalogue.exact(model).or_else(|| catalogue.of_family(endpoint, model)),
            None => catalogue.of_provider(endpoint),
        };
        let fallbacks = call.fallbacks.iter().map(Option::as_ref);
        let quotes = [Some(&call.model)].into_iter().chain(fallbacks).map(quote).collect();
        Self { call, catalogue, quotes }
    }

    pub fn quote(&self) -> Option<&Quote> {
        self.quotes.first()?.as_ref()
    }

    fn price(&self) -> Option<&Price> {
        self.quote().map(|it| &it.price)
    }

    pub fn most_output(&self) -> u64 {
        self.call.most_output(self.price())
    }

    /// The error says what has no bound, and what would give it one.
    pub fn check(&self, has_spend_limit: bool) -> Result<(), String> {
        let (call, price) = (&self.call, self.price());
        let add =
            |key| format!("add `{key}` to [prices.{:?}] in the profile", clip(&call.model, 128));
        let is_priced = |tier: &&String| {
            [STANDARD, "flex"].contains(&tier.as_str())
                || price.is_some_and(|it| it.multipliers.contains_key(*tier))
        };
        if let Some(what) = call.unpriceable() {
            Err(format!("{what} has no price that bounds it"))
        } else if has_spend_limit && price.is_none() {
            Err(format!("its model has no price; {}", add("input` and `output")))
        } else if let Some(tier) = call.tier.as_ref().filter(|it| has_spend_limit && !is_priced(it))
        {
            Err(format!("the service tier {tier} has no price; {}", add("multipliers")))
        } else if call.most_input(price).is_none() {
            Err(format!(
                "it refers to content elsewhere, so its input could be the model's whole context, which is not known; {}",
                add("context")
            ))
        } else if call.endpoint == Endpoint::Compact && price.and_then(|it| it.max_output).is_none()
        {
            Err(format!("a summary's length cannot be capped; {}", add("max_output")))
        } else {
            Ok(())
        }
    }

    fn rates(&self, price: &Price, context: u64, tier: &str, is_regional: bool) -> Rates {
        let of = |name: &str| price.multipliers.get(name).copied().unwrap_or(1.0);
        let region =
            if is_regional || self.catalogue.provider.is_regional { of(REGIONAL) } else { 1.0 };
        price.rates(self.call.endpoint, context).times(of(tier) * region)
    }

    /// The dearest tier that a call under `plan` can be served in.
    fn dearest_tier(&self, plan: Plan) -> &str {
        match self.call.tier.as_deref() {
            None if self.is_tier_open() && !plan.pins_tier => PRIORITY,
            None | Some("flex") => STANDARD,
            Some(tier) => tier,
        }
    }

    /// The dearest way in which so many tokens could be billed.
    fn dearest(&self, rates: Option<Rates>, input: u64, output: u64) -> Bill {
        let (call, none) = (&self.call, Tokens { output, ..Tokens::default() });
        let ways = [
            Some(Tokens { cache_read: input, ..none }),
            call.caches.then_some(Tokens { cache_write: input, ..none }),
            (call.caches && call.caches_long).then_some(Tokens { cache_write_long: input, ..none }),
            Some(Tokens { input, ..none }),
        ];
        let cost = |tokens: &Tokens| rates.map(|it| it.cost(tokens));
        let tokens = ways.into_iter().flatten().max_by_key(cost).unwrap_or(none);
        Bill { tokens, searches: 0, cost: cost(&tokens), is_estimate: true }
    }

    /// The input of each pass that one model makes. After a search, the model reads everything again.
    fn passes(&self, price: Option<&Price>, plan: Plan, is_fallback: bool) -> Vec<u64> {
        let own = self.call.most_input(price).unwrap_or(self.call.bytes);
        let context = price.and_then(Price::whole_context).map_or(u64::MAX, |it| it.get().into());
        let is_anthropic = self.call.endpoint == Endpoint::Messages;
        let found = |pass: u64| match (is_anthropic, if is_fallback { plan.searches } else { pass })
        {
            (true, searches) => searches.min(plan.searches) * ANTHROPIC_SEARCH_TOKENS,
            (false, searches) => searches.min(1) * OPENAI_SEARCH_TOKENS,
        };
        // Claude may try one search too many, and is then told so in a pass of its own.
        let last = plan.searches + u64::from(is_anthropic && plan.searches > 0);
        (0..=last).map(|pass| own.saturating_add(found(pass)).min(context.max(own))).collect()
    }

    /// What it can cost with no output, and what a cap of a million tokens adds to that.
    fn worst(&self, plan: Plan) -> [Bill; 2] {
        let (call, mut bills, mut written) = (&self.call, [Bill::default(); 2], 0);
        let attempts = self.quotes.iter().take(if plan.falls_back { usize::MAX } else { 1 });
        for (attempt, quote) in attempts.enumerate() {
            let price = quote.as_ref().map(|it| &it.price);
            let passes = self.passes(price, plan, attempt > 0);
            // Anthropic's cap is for each pass, and what one pass writes, the later ones read.
            let (outputs, reread) = match (call.endpoint, passes.len() as u64) {
                (Endpoint::Messages, count) => (count, (written..written + count).sum()),
                _ => (1, 0),
            };
            written += outputs;
            let longest = passes.last().copied().unwrap_or_default();
            let longest = longest.saturating_add(self.most_under(plan) * (written - 1));
            let rates = price
                .map(|it| self.rates(it, longest, self.dearest_tier(plan), call.may_be_regional));
            let input = passes.into_iter().fold(0, u64::saturating_add);
            let for_each_choice = |count: u64| count.saturating_mul(call.choices);
            let searches = plan.searches + call.queries;
            let more = [
                self.dearest(rates, input, for_each_choice(call.predicted)),
                self.dearest(rates, reread * MILLION, for_each_choice(outputs * MILLION)),
            ];
            bills = [0, 1].map(|at| bills[at].plus(more[at], MILLION));
            bills[0] = bills[0].plus(fees(price, searches), MILLION);
        }
        bills
    }

    /// The most that it can cost under `plan` and `cap`.
    pub fn at_most(&self, plan: Plan, cap: u64) -> Bill {
        let [fixed, growing] = self.worst(plan);
        fixed.plus(growing, cap)
    }
}

fn fees(price: Option<&Price>, searches: u64) -> Bill {
    Bill { searches, cost: price.map(|it| Money(it.of_searches(searches))), ..Bill::default() }
}
