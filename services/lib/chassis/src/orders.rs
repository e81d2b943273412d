//! Signs and judges orders.

use redoubt_model::{
    freeze::{Action, Order, OrderId, Terms},
    identity::Service,
    scope::Scope,
    text::clip,
};
use redoubt_proto::SignedOrder;
use serde::{Deserialize, Serialize};

use crate::{
    authority,
    keys::{self, Claims, SigningKey},
    random_hex,
    trust::Trust,
};

/// A longer reason is cut, not refused: nothing about it should delay a stop.
const MAX_REASON_BYTES: usize = 1000;
const MAX_ORDER_BYTES: usize = 16 << 10;

impl Claims for Terms {
    const TYPE: &'static str = "redoubt-order+jwt";
}

/// The ledger's word that a record is committed.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub sender: Service,
    pub id: String,
    pub index: u64,
    /// The highest serial number that `freeze` knew. Indexes alone go back when a backup is restored.
    #[serde(default)]
    pub after: u64,
}

impl Claims for Receipt {
    const TYPE: &'static str = "redoubt-receipt+jwt";
}

pub fn terms(action: Action, scope: Scope, reason: &str) -> Terms {
    let (reason, time) = (clip(reason, MAX_REASON_BYTES).into_owned(), jiff::Timestamp::now());
    Terms { action, scope, reason, time, nonce: random_hex(8), drill: None }
}

pub fn sign(
    key: &SigningKey,
    deployment: &str,
    action: Action,
    scope: Scope,
    reason: &str,
) -> anyhow::Result<String> {
    key.sign(deployment, &terms(action, scope, reason))
}

/// Covers the header and claims, and so the key and the terms, however the signature is spelt.
pub fn id_of(jwt: &str) -> OrderId {
    let signed = jwt.rsplit_once('.').map_or(jwt, |(signed, _)| signed);
    format!("order-{}", &redoubt_model::digest(signed)[..24])
}

/// Where an order came from, which sets how much has been judged already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// Anyone at all: the key must be live.
    Stranger,
    /// The journal of another service, where it was judged once and never is again. A freeze from
    /// there is obeyed even if its key has since been withdrawn, so that withdrawing a key thaws
    /// nothing. Any other order must still verify.
    Journal,
    /// As `Journal`, from `freeze`. Its word is also enough for a revocation, unless that would take
    /// an emergency key away and so disarm the stop.
    Keeper,
}

impl Source {
    fn vouches_for(self, trust: &Trust, action: &Action) -> bool {
        match action {
            Action::Freeze => self != Self::Stranger,
            // A budget must not lapse with its signer's key. Its receipt is still checked.
            Action::RevokeToken
            | Action::RevokeRelease { .. }
            | Action::Guard { .. }
            | Action::Retire { .. }
            | Action::RevokeCertificates { .. }
            | Action::Set { .. } => self == Self::Keeper,
            Action::Revoke { keys } => {
                self == Self::Keeper && !keys.iter().any(|key| trust.is_emergency_key(key))
            }
            _ => false,
        }
    }
}

pub struct Refusal {
    /// Who signed, as far as that is known.
    pub actor: String,
    pub scope: Scope,
    pub reason: String,
}

/// Checks the signature, and the signer's authority over the whole scope.
pub fn judge(trust: &Trust, signed: &SignedOrder, source: Source) -> Result<Order, Refusal> {
    let jwt = &signed.jwt;
    let stated =
        (jwt.len() <= MAX_ORDER_BYTES).then(|| keys::unverified::<Terms>(jwt).ok()).flatten();
    let Some(terms) = stated else {
        return Err(Refusal {
            actor: "unknown".into(),
            scope: Scope::ALL,
            reason: "this is not an order".into(),
        });
    };
    let (actor, authority) = authority::of(trust, jwt, &terms, source == Source::Stranger);
    match authority {
        Err(reason) if !source.vouches_for(trust, &terms.action) => {
            Err(Refusal { actor, scope: terms.scope, reason })
        }
        _ => Ok(Order {
            id: id_of(jwt),
            by: actor,
            terms,
            jwt: jwt.clone(),
            receipt: signed.receipt.clone(),
            serial: 0,
            revoked_people: Vec::new(),
        }),
    }
}

/// Adds what follows from an order's receipt and from the keys. The receipt is taken on trust.
pub fn complete(trust: &Trust, mut order: Order) -> Order {
    let receipt = order.receipt.as_ref().and_then(|jwt| keys::unverified::<Receipt>(jwt).ok());
    let receipt = receipt.filter(|_| !order.terms.action.only_stops());
    order.serial = receipt.map_or(0, |it| it.index.max(it.after.saturating_add(1)));
    if let (Action::Revoke { keys }, []) = (&order.terms.action, &order.revoked_people[..]) {
        order.revoked_people = trust.holders_of(keys);
    }
    order
}

/// Whether more might be allowed without this order than with it. If it cannot be read, it might.
pub fn may_restrict(trust: &Trust, signed: &SignedOrder) -> bool {
    match keys::unverified::<Terms>(&signed.jwt).map(|terms| terms.action) {
        Ok(Action::Thaw { .. } | Action::Unguard { .. }) => false,
        Ok(Action::Enrol { replaces, .. }) => replaces.iter().any(|key| trust.believes(key)),
        _ => true,
    }
}

/// As `judge`, for an order that is to take effect now, as it then does on whom `trust` believes.
/// Unless it only stops, it must carry its receipt.
pub fn accept(trust: &Trust, signed: &SignedOrder, source: Source) -> Result<Order, Refusal> {
    let order = judge(trust, signed, source)?;
    let refuse = |reason: &str| Refusal {
        actor: order.by.clone(),
        scope: order.terms.scope.clone(),
        reason: reason.into(),
    };
    if order.is_freeze() {
        return Ok(Order { receipt: None, ..order });
    }
    if source == Source::Stranger {
        return Err(refuse(
            "only a freeze is taken by this route; the freeze service has calls for the rest",
        ));
    }
    let receipt = order
        .receipt
        .as_ref()
        .and_then(|jwt| trust.ledger.verify::<Receipt>(&trust.deployment, jwt).ok());
    let recorded = receipt.is_some_and(|it| it.sender == Service::Freeze && it.id == order.id);
    if !recorded && !order.terms.action.only_stops() {
        return Err(refuse("this order needs the ledger's receipt"));
    }
    trust.learn(&order);
    Ok(complete(trust, order))
}

/// Accepts what another service's journal holds, and gives the orders and the refusals. A key may
/// be enrolled by one of them and have signed another, so enrolments go first, in rounds.
pub fn accept_all<'a>(
    trust: &Trust,
    signed: &'a [SignedOrder],
    source: Source,
) -> (Vec<Order>, Vec<(&'a SignedOrder, Refusal)>) {
    let enrols = |order: &&SignedOrder| {
        keys::unverified::<Terms>(&order.jwt)
            .is_ok_and(|it| matches!(it.action, Action::Enrol { .. }))
    };
    let (mut waiting, rest): (Vec<_>, Vec<_>) = signed.iter().partition(enrols);
    let (mut accepted, mut refused) = (Vec::new(), Vec::new());
    loop {
        let before = accepted.len();
        waiting.retain(|it| accept(trust, it, source).map(|it| accepted.push(it)).is_err());
        if accepted.len() == before {
            break;
        }
    }
    for order in waiting.into_iter().chain(rest) {
        match accept(trust, order, source) {
            Ok(order) => accepted.push(order),
            Err(refusal) => refused.push((order, refusal)),
        }
    }
    (accepted, refused)
}
