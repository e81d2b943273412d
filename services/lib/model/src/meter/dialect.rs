//! Compatible providers differ in which keys they take, and some turn down those they do not know.

use super::{Call, Endpoint, Plan, Provider, request::STANDARD};

pub(super) const MAX_TOKENS: &str = "max_tokens";
const MAX_COMPLETION_TOKENS: &str = "max_completion_tokens";
pub(super) const SERVICE_TIER: &str = "service_tier";
pub(super) const STREAM_OPTIONS: &str = "stream_options";

/// Which of the keys that the door adds a provider takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    /// For a chat completion.
    pub(super) cap: &'static str,
    takes_stream_options: bool,
    has_tiers: bool,
}

impl Dialect {
    /// Compatible providers all heed the older key for a cap, and some ignore the newer without a
    /// word. Only OpenAI's accounts can choose a dearer tier for a request that names none, and a
    /// host that is not known may be a gateway to one.
    pub fn of(provider: Provider) -> Self {
        Self {
            cap: if provider.is_openai() { MAX_COMPLETION_TOKENS } else { MAX_TOKENS },
            takes_stream_options: true,
            has_tiers: provider.is_openai() || provider.name.is_none(),
        }
    }

    /// Where there are no tiers, a request that names none is served in the standard one.
    pub fn settle_tier(self, call: &mut Call) {
        if !self.has_tiers {
            call.tier.get_or_insert(STANDARD.into());
        }
    }

    /// What to try after a provider has turned down a body to which the keys `added` were added.
    /// A 422 is about the body's keys even when it names none, but a cap is never changed on a guess.
    pub fn after(self, added: &[&str], status: u16, error: &[u8]) -> Option<Self> {
        let error = String::from_utf8_lossy(error);
        // Some errors quote the whole body, so the keys that matter least come first.
        let mut suspects =
            [STREAM_OPTIONS, SERVICE_TIER, self.cap].into_iter().filter(|it| added.contains(it));
        let named = suspects.clone().find(|it| error.contains(it));
        Some(match named.or(suspects.find(|it| status == 422 && *it != self.cap))? {
            STREAM_OPTIONS => Self { takes_stream_options: false, ..self },
            SERVICE_TIER => Self { has_tiers: false, ..self },
            MAX_TOKENS => Self { cap: MAX_COMPLETION_TOKENS, ..self },
            _ => Self { cap: MAX_TOKENS, ..self },
        })
    }

    /// Whether the door asks for usage that the client did not, and so keeps the answer to itself.
    pub fn hides_usage(self, call: &Call) -> bool {
        call.lacks_usage && self.takes_stream_options
    }

    /// The keys that the door adds, and could do without or spell otherwise.
    pub fn adds(self, call: &Call, held: Option<Plan>) -> Vec<&'static str> {
        let has = |key: &str| call.fields.get(key).is_some_and(|value| value.get() != "null");
        let lacks_cap = call.endpoint == Endpoint::Chat && !has(MAX_TOKENS) && !has(self.cap);
        let all = [
            (self.cap, held.is_some() && lacks_cap),
            (STREAM_OPTIONS, self.hides_usage(call)),
            (SERVICE_TIER, held.is_some_and(|it| it.pins_tier)),
        ];
        all.into_iter().filter(|it| it.1).map(|it| it.0).collect()
    }
}
