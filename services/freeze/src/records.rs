//! What the ledger is told of an order.

use redoubt_chassis::keys::PublicKey;
use redoubt_model::{
    autonomy,
    budget::Budget,
    freeze::{Action, Order},
    meter::Updates,
    record::{Record, kind},
};
use serde_json::json;

pub fn kind_of(action: &Action) -> &'static str {
    match action {
        Action::Freeze => kind::EMERGENCY_FREEZE,
        Action::Thaw { .. } => kind::THAW,
        Action::Enrol { .. } | Action::Revoke { .. } => kind::KEY,
        Action::RevokeToken => kind::TOKEN,
        Action::RevokeRelease { .. } => kind::RELEASE,
        Action::RevokeCertificates { .. } => kind::CERTIFICATE,
        Action::Retire { .. } => kind::RETIRE,
        Action::Prune { .. } => kind::PRUNE,
        Action::Guard { .. } | Action::Unguard { .. } => kind::GUARDRAIL,
        Action::Set { setting, .. }
            if Budget::is_setting(setting) || Updates::number_of(setting).is_some() =>
        {
            kind::QUOTA
        }
        Action::Set { setting, .. }
            if [autonomy::RUNG, autonomy::MODELS, autonomy::DELEGATION].contains(&&**setting) =>
        {
            kind::AUTONOMY
        }
        Action::Set { setting, .. } if setting.starts_with(autonomy::HOLDOUT) => kind::HOLDOUT,
        Action::Set { .. } => kind::TRIPWIRE,
    }
}

/// Its id is the order's, so the ledger holds it once however the order came. It carries the signed
/// order, so an auditor need not take this service's word for who gave it.
pub fn record_of(order: &Order) -> Record {
    let terms = &order.terms;
    let about =
        |target: &str| Record::new(order.id.clone(), terms.time, kind_of(&terms.action), target);
    let (record, role) = match &terms.action {
        Action::Freeze => (about(&terms.scope.to_string()), "emergency"),
        Action::Thaw { lifts } => (about(lifts), "emergency"),
        Action::Enrol { keys, replaces } => {
            let first = keys.first().map(|key| &key.person);
            let ids: Vec<_> = keys
                .iter()
                .filter_map(|key| Some(key.public.parse::<PublicKey>().ok()?.id()))
                .collect();
            let change = if replaces.is_empty() || keys.len() > 1 { "add" } else { "rotate" };
            let record = (about(first.map_or("", |person| &person.name)).with("change", change))
                .with("key_ids", ids)
                .with("keys", json!(keys))
                .with("revoked", replaces.clone());
            match first {
                _ if !replaces.is_empty() => (record, "holder"),
                Some(person) if person.is_emergency() => (record, "emergency"),
                _ => (record, "owner"),
            }
        }
        Action::Revoke { keys } => {
            (about(&keys.join(" ")).with("change", "revoke").with("revoked", keys.clone()), "owner")
        }
        Action::RevokeToken => {
            let run = terms.scope.segments().last().cloned();
            (Record { run, ..about("revoke") }, "operator")
        }
        Action::RevokeRelease { digest } => {
            (about(digest).with("change", "revoke").with("release", &**digest), "owner")
        }
        Action::RevokeCertificates { service } => {
            (about(service.name()).with("change", "revoke"), "owner")
        }
        Action::Retire { enforcer } => (about(enforcer), "owner"),
        Action::Prune { orders } => (about("orders").with("orders", orders.len()), "ledger"),
        Action::Guard { rules } => (about("set").with("rules", rules.clone()), "owner"),
        Action::Unguard { lifts } => (about(lifts), "owner"),
        Action::Set { setting, value, replaces } => (
            about(setting).with("value", value.clone()).with("replaces", replaces.clone()),
            "owner",
        ),
    };
    // What permits can be recorded and then fail, so its outcome says whether it took effect.
    let record = Record { opens: !terms.action.only_stops(), ..record };
    let record = record.by(&order.by, &terms.scope).allowed(&format!("role[{role}]"));
    let record = if terms.drill.is_some() { record.with("drill", true) } else { record };
    record.with("reason", &*terms.reason).with("order", &*order.jwt)
}

/// What a drill measured, from the thaw that ends it.
pub fn drill_record(thaw: &Order) -> Option<Record> {
    let (terms, Action::Thaw { lifts }) = (&thaw.terms, &thaw.terms.action) else { return None };
    let record = Record::new(format!("{}.drill", thaw.id), terms.time, kind::DRILL, lifts);
    Some(record.by(&thaw.by, &terms.scope).with("report", terms.drill.clone()?))
}
