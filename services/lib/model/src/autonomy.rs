//! How much a scope's agents may change themselves, and the other settings that bound that. Each is a
//! signed order, so every enforcer knows it with Postgres down.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use wildmatch::WildMatch;

use crate::{
    freeze::{Order, OrderSet},
    policy::{Advice, Denial, rule},
    release::Plan,
    scope::Scope,
    text::clip,
};

/// The names of the settings. A holdout's is followed by its folder.
pub const RUNG: &str = "autonomy";
pub const MODELS: &str = "models";
pub const DELEGATION: &str = "delegation";
pub const HOLDOUT: &str = "holdout:";
const MAX_MODELS: usize = 256;
const MAX_PATH_BYTES: usize = 1024;

/// How much a scope's agents may change themselves.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Rung {
    /// It may pick from the models that an owner listed.
    #[default]
    Route,
    /// It may produce new weights.
    Tune,
    /// It may produce new code.
    Edit,
    /// Its candidates may roll out unattended.
    Ship,
}

impl Rung {
    pub const ALL: [Self; 4] = [Self::Route, Self::Tune, Self::Edit, Self::Ship];

    pub fn above(self) -> Option<Self> {
        Self::ALL.get(self as usize + 1).copied()
    }
}

impl std::fmt::Display for Rung {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(["route", "tune", "edit", "ship"][*self as usize])
    }
}

/// A move from one rung to another, which holds only for the orders as they were when it was made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    pub scope: Scope,
    pub rung: Rung,
    /// How many moves came before it.
    pub after: usize,
    /// How many freezes came before it. Each further one takes the scope down one.
    #[serde(deserialize_with = "count")]
    pub freezes: usize,
}

/// A move of the first format lists them.
fn count<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    match Value::deserialize(input)? {
        Value::Array(ids) => Ok(ids.len()),
        number => usize::deserialize(number).map_err(serde::de::Error::custom),
    }
}

/// The value of the setting.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Placing {
    pub to: Move,
    /// For a climb: the same move, signed by `release`, which has read the evidence for it.
    pub evidence: Option<String>,
}

fn set_on<'a>(
    orders: &'a OrderSet,
    scope: &'a Scope,
    name: &'a str,
) -> impl Iterator<Item = (&'a Order, &'a Value)> {
    orders
        .settings()
        .filter(move |it| it.1 == name && it.0.terms.scope == *scope)
        .map(|it| (it.0, it.2))
}

impl Move {
    pub fn to(rung: Rung, scope: &Scope, orders: &OrderSet) -> Self {
        Self {
            scope: scope.clone(),
            rung,
            after: orders.history_of(RUNG).filter(|it| it.terms.scope == *scope).count(),
            freezes: orders.count_freezes(scope),
        }
    }
}

/// A rung is earned by one scope, and not by those below it. Of two that were set at once, the lower holds.
pub fn rung_of(scope: &Scope, orders: &OrderSet) -> Rung {
    let now = |(_, value): (_, &Value)| {
        let Ok(Placing { to, .. }) = Placing::deserialize(value) else { return Rung::Route };
        Rung::ALL[(to.rung as usize)
            .saturating_sub(orders.count_freezes(scope).saturating_sub(to.freezes))]
    };
    set_on(orders, scope, RUNG).map(now).min().unwrap_or_default()
}

pub fn require(needed: Rung, scope: &Scope, orders: &OrderSet) -> Result<(), Denial> {
    match rung_of(scope, orders) {
        own if own >= needed => Ok(()),
        own => Err(Denial::new(
            rule::AUTONOMY,
            Advice::Ask,
            format!(
                "this needs the rung `{needed}`, and {scope} is on `{own}`; see `redoubt autonomy`"
            ),
        )),
    }
}

/// The delegation that can sign for a scope now, and the plan that its releases roll out by.
pub fn delegation(scope: &Scope, orders: &OrderSet) -> Option<(Order, Plan)> {
    let (order, plan) = set_on(orders, scope, DELEGATION)
        .next()
        .filter(|_| rung_of(scope, orders) == Rung::Ship)?;
    Some((order.clone(), Plan::deserialize(plan).ok()?))
}

/// The folders that are holdout for a scope's runs.
pub fn holdouts(scope: &Scope, orders: &OrderSet) -> Vec<String> {
    let over = orders.settings().filter(|it| it.0.terms.scope.covers(scope));
    over.filter_map(|it| Some(it.1.strip_prefix(HOLDOUT)?.to_owned())).collect()
}

/// The lists of models over a scope. A model must be on each.
#[derive(Default)]
pub struct Models(Vec<(Scope, Vec<String>)>);

impl Models {
    pub fn over(scope: &Scope, orders: &OrderSet) -> Self {
        let over = orders.settings().filter(|it| it.1 == MODELS && it.0.terms.scope.covers(scope));
        Self(
            over.map(|it| (it.0.terms.scope.clone(), Vec::deserialize(it.2).unwrap_or_default()))
                .collect(),
        )
    }

    /// `model` is why it cannot be told, if it cannot.
    pub fn allow(&self, model: Result<&str, &str>) -> Result<(), Denial> {
        let lists = |all: &[String]| {
            model.is_ok_and(|model| all.iter().any(|it| WildMatch::new(it).matches(model)))
        };
        let Some((scope, all)) = self.0.iter().find(|it| !lists(&it.1)) else { return Ok(()) };
        let fault = match model {
            Ok(model) => format!("{:?} is not among them", clip(model, 128)),
            Err(why) => format!("this call's model cannot be told, since {why}"),
        };
        Err(Denial::new(
            rule::AUTONOMY,
            Advice::Ask,
            format!("{scope} may pick only the models {}, and {fault}", clip(&all.join(", "), 512)),
        ))
    }
}

/// `None` if the setting is none of these. `vouched` reads a move that `release` has signed.
pub fn check_setting(
    (scope, name, value): (&Scope, &str, &Value),
    orders: &OrderSet,
    vouched: impl Fn(&str) -> Option<Move>,
) -> Option<Result<(), String>> {
    let holds =
        |holds: bool, otherwise: &str| if holds { Ok(()) } else { Err(otherwise.to_owned()) };
    let unread = |error: serde_json::Error| error.to_string();
    Some(match name {
        RUNG => Placing::deserialize(value).map_err(unread).and_then(|Placing { to, evidence }| {
            holds(
                to == Move::to(to.rung, scope, orders),
                "a freeze or another move has come meanwhile; give the command again",
            )?;
            let own = rung_of(scope, orders);
            let is_earned = Some(to.rung) == own.above()
                && evidence.and_then(|it| vouched(&it)).as_ref() == Some(&to);
            holds(
                to.rung <= own || is_earned,
                "a scope climbs one rung at a time, on evidence; see `redoubt autonomy climb`",
            )
        }),
        MODELS => Vec::<String>::deserialize(value).map_err(unread).and_then(|all| {
            holds(
                all.len() <= MAX_MODELS && all.iter().all(|it| (1..=128).contains(&it.len())),
                "list up to 256 models, of up to 128 bytes each",
            )
        }),
        DELEGATION => {
            Plan::deserialize(value).map_err(unread).and_then(|it| it.check()).and_then(|()| {
                holds(
                    rung_of(scope, orders) == Rung::Ship,
                    "only a scope on the rung `ship` can have a delegation",
                )
            })
        }
        _ => name.strip_prefix(HOLDOUT).map(|path| {
            holds(
                path.starts_with('/')
                    && (2..=MAX_PATH_BYTES).contains(&path.len())
                    && !path.contains('\0'),
                "a holdout is a folder's absolute path",
            )
        })?,
    })
}
