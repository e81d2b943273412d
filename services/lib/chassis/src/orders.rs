//! Signs, judges and delivers orders.

use std::time::{Duration, Instant};

use redoubt_model::{
    freeze::{Action, Confirmation, Order, OrderId, Reply, Terms},
    identity::{Role, Service},
    scope::Scope,
    text::clip,
};
use redoubt_proto::{SignedOrder, enforcer_client::EnforcerClient};
use serde::{Deserialize, Serialize};
use tonic::transport::Channel;

use crate::{
    keys::{self, Claims, SigningKey},
    ms_since, random_hex,
    trust::{OnFault, Trust},
    within,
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
}

impl Claims for Receipt {
    const TYPE: &'static str = "redoubt-receipt+jwt";
}

pub fn sign(
    key: &SigningKey,
    deployment: &str,
    action: Action,
    scope: Scope,
    reason: &str,
) -> anyhow::Result<String> {
    let reason = clip(reason, MAX_REASON_BYTES).into_owned();
    key.sign(
        deployment,
        &Terms { action, scope, reason, time: jiff::Timestamp::now(), nonce: random_hex(8) },
    )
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
    /// nothing. A thaw must still verify.
    Journal,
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
    let unlisted = || format!("key {}", clip(&keys::signer_id(jwt).unwrap_or_default(), 32));
    let on_fault =
        if terms.action == Action::Freeze { OnFault::UseLastGood } else { OnFault::Deny };
    let (actor, authority) = match trust.emergency_signer::<Terms>(jwt, on_fault) {
        Ok(Some((signer, _))) if signer.revoked && source == Source::Stranger => {
            (signer.person.name, Err("this emergency key is revoked".to_owned()))
        }
        Ok(Some((signer, _))) => {
            (signer.person.name.clone(), signer.person.may(Role::Emergency, &terms.scope))
        }
        Ok(None) => (
            trust.person::<Terms>(jwt).map_or_else(|_| unlisted(), |(person, _)| person.name),
            Err("this key does not have the emergency role: it is not in trust/emergency.toml"
                .to_owned()),
        ),
        Err(error) => ("unknown".into(), Err(format!("{error:#}"))),
    };
    match authority {
        Err(reason) if source != Source::Journal || terms.action != Action::Freeze => {
            Err(Refusal { actor, scope: terms.scope, reason })
        }
        _ => Ok(Order {
            id: id_of(jwt),
            by: actor,
            terms,
            jwt: jwt.clone(),
            receipt: signed.receipt.clone(),
        }),
    }
}

/// As `judge`, for an order that is to take effect now: a thaw must carry its receipt.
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
        return Err(refuse("a thaw travels only through the freeze service's Thaw call"));
    }
    let receipt = order
        .receipt
        .as_ref()
        .and_then(|jwt| trust.ledger.verify::<Receipt>(&trust.deployment, jwt).ok());
    if !receipt.is_some_and(|receipt| receipt.sender == Service::Freeze && receipt.id == order.id) {
        return Err(refuse("a thaw needs the ledger's receipt"));
    }
    Ok(order)
}

/// An enforcer on the roster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    pub id: String,
    pub service: Service,
    pub address: String,
}

impl Enrolment {
    /// Hands the enforcer an order. The status is for callers that must tell refusal from silence.
    pub async fn deliver(
        &self,
        channel: Channel,
        order: SignedOrder,
        start: Instant,
        limit: Duration,
    ) -> (Confirmation, tonic::Code) {
        let answer = within(limit, EnforcerClient::new(channel).deliver(order)).await;
        let (reply, runs, error, code) = match answer {
            Ok(response) => (Reply::Confirmed, response.runs, None, tonic::Code::Ok),
            Err(status) => {
                (Reply::Unconfirmed, Vec::new(), Some(status.message().to_owned()), status.code())
            }
        };
        let (enforcer, service) = (self.id.clone(), self.service);
        (Confirmation { enforcer, service, reply, ms: ms_since(start), runs, error }, code)
    }
}

impl From<&Enrolment> for redoubt_proto::Enrolment {
    fn from(from: &Enrolment) -> Self {
        Self {
            id: from.id.clone(),
            service: from.service.to_string(),
            address: from.address.clone(),
        }
    }
}
