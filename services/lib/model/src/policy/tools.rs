//! Decisions about tools, resources and prompts.

use serde_json::Value;
use wildmatch::WildMatch;

use super::{Advice, Denial, Ruling, rule};
use crate::{
    condition::{TOO_COSTLY, TOO_PRECISE},
    money::Money,
    path::Readings,
    profile::{Effect, Profile, ToolGrant, Verify},
    record::kind,
    tool_name,
};

/// The three things that a server offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offer {
    Tool,
    Resource,
    Prompt,
}

impl Offer {
    /// As records name it.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Tool => kind::TOOL,
            Self::Resource => kind::RESOURCE,
            Self::Prompt => kind::PROMPT,
        }
    }

    pub fn patterns(self, grant: &ToolGrant) -> &[String] {
        match self {
            Self::Tool => &grant.names,
            Self::Resource => &grant.resources,
            Self::Prompt => &grant.prompts,
        }
    }

    /// The grants that name one, each with its rule's name.
    pub fn naming<'a>(
        self,
        grants: &'a [ToolGrant],
        server: &'a str,
        name: &'a str,
    ) -> impl Iterator<Item = (String, &'a ToolGrant)> {
        grants.iter().filter(move |grant| grant.server == server).filter_map(move |grant| {
            let is_left_out = grant.except.iter().any(|it| WildMatch::new(it).matches(name));
            let patterns =
                self.patterns(grant).iter().filter(|_| self != Self::Tool || !is_left_out);
            let pattern = patterns.filter(|it| WildMatch::new(it).matches(name)).max()?;
            let when = grant.when.as_ref().map(|when| format!(" when {when}")).unwrap_or_default();
            Some((format!("{}s[{server}: {pattern}{when}]", self.kind()), grant))
        })
    }

    /// Whether some use of it could be permitted.
    pub fn is_listed(self, grants: &[ToolGrant], server: &str, name: &str) -> bool {
        self.naming(grants, server, name).next().is_some()
    }

    /// Reads the same whether or not it exists, so that it reveals nothing.
    pub fn not_granted(self, exposed: &str) -> Denial {
        let reason = format!("no {} grant covers {}", self.kind(), crate::text::clip(exposed, 128));
        Denial::new(rule::DEFAULT_DENY, Advice::Ask, reason)
    }
}

/// The names in a server's grants that match none of its `tools`, and so grant nothing.
pub fn unmatched<'a>(grants: &'a [ToolGrant], server: &str, tools: &[&str]) -> Vec<&'a str> {
    let own = grants.iter().filter(|grant| grant.server == server);
    own.flat_map(|grant| grant.names.iter().chain(grant.verify.iter().map(|it| &it.tool)))
        .filter(|name| !tools.iter().any(|tool| WildMatch::new(name).matches(tool)))
        .map(String::as_str)
        .collect()
}

/// All that a profile says of one call.
#[derive(Debug)]
pub struct Permission {
    pub ruling: Ruling,
    pub redact: Vec<String>,
    pub verify: Vec<Verify>,
    /// The highest among the grants.
    pub price: Option<Money>,
}

/// A condition that cannot be evaluated denies the call, whatever the other grants say.
pub fn judge(
    profile: &Profile,
    offer: Offer,
    server: &str,
    name: &str,
    args: &Value,
) -> Result<Permission, Denial> {
    if offer == Offer::Resource && Readings::of(name).ambiguous {
        let reason =
            "servers read this URI differently: it has a . or .. segment, or a control character";
        return Err(Denial::new(rule::AMBIGUOUS_PATH, Advice::GiveUp, reason));
    }
    let is_dodged = |grant: &ToolGrant| {
        let (uri, patterns) = (Readings::of(name), || grant.resources.iter());
        grant.server == server
            && patterns().any(|it| uri.may_be(it))
            && !patterns().any(|it| WildMatch::new(it).matches(name))
    };
    if offer == Offer::Resource && profile.tools.iter().any(is_dodged) {
        let reason = "a grant names this URI in another spelling; write it without needless escapes or slashes";
        return Err(Denial::new(rule::AMBIGUOUS_PATH, Advice::Mend, reason));
    }
    let mut named: Vec<_> = offer.naming(&profile.tools, server, name).collect();
    named.sort_by(|a, b| b.0.cmp(&a.0));
    let (mut matching, mut unmet) = (Vec::new(), Vec::new());
    for (rule, grant) in named {
        match grant.when.as_ref().map_or(Ok(true), |when| when.holds(args)) {
            Ok(true) => matching.push((rule, grant)),
            Ok(false) => unmet.push(rule),
            // The cause may quote the arguments, which belong only in erasable content.
            Err(cause) => {
                let cause = [TOO_COSTLY, TOO_PRECISE].into_iter().find(|it| *it == cause);
                let cause =
                    cause.unwrap_or("an argument that it reads is missing or has another type");
                let reason = format!("{rule} cannot be evaluated: {cause}");
                return Err(Denial::new(rule::CONDITION, Advice::Ask, reason));
            }
        }
    }
    let Some((rule, _)) = matching.first() else {
        return Err(match offer {
            _ if !unmet.is_empty() => {
                let reason = format!("the arguments do not satisfy {}", unmet.join(" or "));
                Denial::new(rule::CONDITION, Advice::Ask, reason)
            }
            Offer::Resource => offer.not_granted(name),
            _ => offer.not_granted(&tool_name::exposed(server, name)),
        });
    };
    let grants = || matching.iter().map(|it| it.1);
    let effect = grants().map(|it| it.effect).max().filter(|_| offer == Offer::Tool);
    let approval = grants().any(|it| it.approval);
    let mut ruling = Ruling::under(profile, rule.clone(), effect.unwrap_or(Effect::Read), approval);
    ruling.rung = grants().map(|it| it.rung).max().unwrap_or_default();
    let mut labels = Vec::from_iter(grants().map(ToolGrant::label));
    // A program is inside the boundary, and meets the other door if it sends anything on. So only
    // the labels that it is given count against it.
    if profile.tool_servers.get(server).is_some_and(|it| it.is_program()) {
        let is_placed = labels.iter().any(|it| it.jurisdiction.is_some());
        labels.push(crate::profile::Label {
            classification: Some(profile.class()),
            jurisdiction: None,
        });
        ruling = ruling.cleared_by(profile, &labels);
        ruling = if is_placed { ruling.placed_by(profile, &labels) } else { ruling };
    } else {
        ruling = ruling.sending_to(profile, &labels);
    }
    Ok(Permission {
        ruling,
        price: grants().filter_map(|it| it.price).max(),
        redact: grants().flat_map(|it| it.redact.clone()).collect(),
        verify: grants()
            .filter(|_| offer == Offer::Tool)
            .filter_map(|it| it.verify.clone())
            .collect(),
    })
}
