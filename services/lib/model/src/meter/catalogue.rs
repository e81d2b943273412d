//! Finds a model's price, or the one to charge in its place.

use std::sync::Arc;

use super::{Endpoint, Price, Provider, Updates, provider::ANTHROPIC};
use crate::profile::Profile;

/// No model's name is longer, and the search for a family grows with the name.
const MAX_WORDS: usize = 16;

/// The prices that one run is charged by one provider.
#[derive(Clone)]
pub struct Catalogue {
    pub profile: Arc<Profile>,
    pub updates: Arc<Updates>,
    pub provider: Provider,
}

#[derive(Clone, Debug)]
pub struct Quote {
    pub price: Price,
    /// For a model that is not listed, the one whose price this is.
    pub priced_as: Option<String>,
}

/// What is left of a name without its provider and its numbers: `claude`, `opus`.
fn words(model: &str) -> Vec<&str> {
    let own = model.rsplit('/').next().unwrap_or(model);
    own.split(|it: char| !it.is_ascii_alphabetic()).filter(|it| !it.is_empty()).collect()
}

/// The dearest, with room for the longest input and output that any of them takes.
fn dearest<'a>(all: impl Iterator<Item = (&'a str, &'a Price)> + Clone) -> Option<Quote> {
    let (model, price) = all.clone().max_by_key(|(_, it)| (it.output, it.input))?;
    let mut price = price.clone();
    price.max_output = all.clone().filter_map(|it| it.1.max_output).max();
    if price.beyond.is_none() {
        price.context = all.filter_map(|it| it.1.whole_context()).max();
    }
    Some(Quote { price, priced_as: Some(model.to_owned()) })
}

impl Catalogue {
    /// The provider's own price comes before the maker's. Gateways put a maker's name in front of a
    /// model's, Vertex puts `@` before its date, and OpenRouter writes Claude's versions with a dot.
    fn listed(&self, model: &str) -> Option<&Price> {
        let tails = model.match_indices('/').take(MAX_WORDS).map(|(at, _)| &model[at + 1..]);
        [model].into_iter().chain(tails).find_map(|name| {
            let own = self.provider.name.map(|provider| format!("{provider}/{name}"));
            let is_claude = Provider::of_listed(name).0 == ANTHROPIC;
            let usual =
                is_claude.then(|| name.trim_end_matches("@default").replace(['@', '.'], "-"));
            own.as_deref()
                .into_iter()
                .chain([name])
                .chain(usual.as_deref())
                .find_map(|it| self.updates.get(it))
        })
    }

    pub(super) fn is_own(&self, model: &str) -> bool {
        self.profile.prices.contains_key(model)
    }

    /// The profile's own price, or the listed one.
    pub fn exact(&self, model: &str) -> Option<Quote> {
        let price = match (self.profile.prices.get(model).cloned(), self.listed(model)) {
            (Some(own), Some(listed)) => own.filled_from(listed),
            (own, listed) => own.or(listed.cloned())?,
        };
        Some(Quote { price, priced_as: None })
    }

    /// Those of one kind: for embeddings, or for the rest.
    fn candidates(&self, endpoint: Endpoint) -> Vec<(&str, &Price)> {
        let all = self.updates.all().into_iter().map(|(model, (price, _))| (model, price));
        all.filter(|it| (it.1.output.0 == 0) == endpoint.embeds()).collect()
    }

    /// A family shares the words of its names, or else as many of the first as can be found.
    pub fn of_family(&self, endpoint: Endpoint, model: &str) -> Option<Quote> {
        let (model, all) = (model.to_lowercase(), self.candidates(endpoint));
        let lower = Vec::from_iter(all.iter().map(|it| it.0.to_lowercase()));
        let all = Vec::from_iter(all.into_iter().zip(lower.iter().map(|it| words(it))));
        let own = words(&model);
        let among = |is_kin: &dyn Fn(&[&str]) -> bool| {
            let kin = all.iter().filter(|it| is_kin(&it.1)).map(|it| it.0);
            let is_here = |it: &(&str, _)| Some(Provider::of_listed(it.0).0) == self.provider.name;
            dearest(kin.clone().filter(is_here))
                .or_else(|| dearest(kin.clone().filter(|it| !it.0.contains('/'))))
                .or_else(|| dearest(kin))
        };
        among(&|other| !own.is_empty() && other == own).or_else(|| {
            let mut starts = (1..=own.len().min(MAX_WORDS)).rev().map(|length| &own[..length]);
            starts.find_map(|start| among(&|other| other.starts_with(start)))
        })
    }

    /// The dearest of the host's provider, or else of the maker whose API it speaks.
    pub fn of_provider(&self, endpoint: Endpoint) -> Option<Quote> {
        let all = self.candidates(endpoint);
        let of = |name| {
            dearest(all.iter().copied().filter(move |it| Provider::of_listed(it.0).0 == name))
        };
        let mut quote = self.provider.name.and_then(of).or_else(|| of(endpoint.maker()))?;
        // Nothing is known of this model, and a cap that is too high for it would be refused.
        quote.price.max_output = None;
        Some(quote)
    }

    pub fn quote(&self, endpoint: Endpoint, model: &str) -> Option<Quote> {
        self.exact(model)
            .or_else(|| self.of_family(endpoint, model))
            .or_else(|| self.of_provider(endpoint))
    }
}
