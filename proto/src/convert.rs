//! Between wire types and the model's.

use redoubt_model::{freeze, record};

use crate::{Confirmation, Frame, Record, SignedOrder, StandingFreeze, confirmation::Reply, frame};

impl crate::Launch {
    pub fn program(&self) -> &str {
        self.command.first().map_or("", String::as_str)
    }
}

impl From<frame::Kind> for Frame {
    fn from(kind: frame::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl From<record::Record> for Record {
    fn from(record: record::Record) -> Self {
        Self {
            id: record.id,
            time: record.time.to_string(),
            kind: record.kind,
            scope: record.scope.to_string(),
            run: record.run,
            actor: record.actor,
            signed_by: record.signed_by,
            approved_by: record.approved_by,
            target: record.target,
            decision: record.decision.map(|decision| decision.name().to_owned()),
            rule: record.rule,
            opens: record.opens,
            of: record.of,
            detail: serde_json::Value::Object(record.detail).to_string(),
            content: record.content,
        }
    }
}

impl TryFrom<Record> for record::Record {
    type Error = String;

    fn try_from(record: Record) -> Result<Self, String> {
        let decision = record.decision.map(|name| serde_json::from_value(name.into()));
        Ok(Self {
            id: record.id,
            time: record.time.parse().map_err(|error| format!("time: {error}"))?,
            kind: record.kind,
            scope: record.scope.parse()?,
            run: record.run,
            actor: record.actor,
            signed_by: record.signed_by,
            approved_by: record.approved_by,
            target: record.target,
            decision: decision.transpose().map_err(|error| format!("decision: {error}"))?,
            rule: record.rule,
            opens: record.opens,
            of: record.of,
            detail: serde_json::from_str(&record.detail)
                .map_err(|error| format!("detail: {error}"))?,
            content: record.content,
        })
    }
}

impl From<&freeze::Order> for SignedOrder {
    fn from(order: &freeze::Order) -> Self {
        Self { jwt: order.jwt.clone(), receipt: order.receipt.clone() }
    }
}

impl From<&freeze::Order> for StandingFreeze {
    fn from(order: &freeze::Order) -> Self {
        Self {
            id: order.id.clone(),
            scope: order.terms.scope.to_string(),
            by: order.by.clone(),
            reason: order.terms.reason.clone(),
            time: order.terms.time.to_string(),
        }
    }
}

impl From<freeze::Confirmation> for Confirmation {
    fn from(from: freeze::Confirmation) -> Self {
        let reply = match from.reply {
            freeze::Reply::Confirmed => Reply::Confirmed,
            freeze::Reply::Lapsed => Reply::Lapsed,
            freeze::Reply::Unconfirmed => Reply::Unconfirmed,
        };
        let freeze::Confirmation { enforcer, service, ms, runs, releases, notes, error, .. } = from;
        Self {
            enforcer,
            service: service.to_string(),
            reply: reply.into(),
            ms,
            runs,
            releases,
            notes,
            error,
        }
    }
}

impl TryFrom<Confirmation> for freeze::Confirmation {
    type Error = String;

    fn try_from(from: Confirmation) -> Result<Self, String> {
        let reply = match from.reply() {
            Reply::Confirmed => freeze::Reply::Confirmed,
            Reply::Lapsed => freeze::Reply::Lapsed,
            Reply::Unconfirmed => freeze::Reply::Unconfirmed,
        };
        let Confirmation { enforcer, service, ms, runs, releases, notes, error, .. } = from;
        Ok(Self { enforcer, service: service.parse()?, reply, ms, runs, releases, notes, error })
    }
}

impl From<redoubt_model::freeze::Inventory> for crate::renew_request::Inventory {
    fn from(from: redoubt_model::freeze::Inventory) -> Self {
        Self { ids: from.ids.into_iter().collect(), digests: from.digests.into_iter().collect() }
    }
}

impl From<crate::renew_request::Inventory> for redoubt_model::freeze::Inventory {
    fn from(from: crate::renew_request::Inventory) -> Self {
        Self { ids: from.ids.into_iter().collect(), digests: from.digests.into_iter().collect() }
    }
}
