//! Every order but a freeze. One that permits is the reverse of a stop: recorded first, journalled
//! second, and only then in force.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use redoubt_chassis::{
    authority::is_rotation,
    keys::PublicKey,
    orders::{self, Refusal, Source},
    trust::Signer,
};
use redoubt_model::{
    budget::Budget,
    freeze::{Action, Order, Terms},
    identity::{Key, Role, Service},
    meter::Updates,
    policy::guardrails::Guardrails,
    record::{Decision, NOT_STARTED, Record},
    scope::Scope,
    text::inert,
    tripwire::{self, Tripwire},
};
use redoubt_proto::{AmendResponse, ReceiptRequest, ledger_client::LedgerClient};
use tonic::Status;

use crate::{
    cosign, fan_out,
    keeper::{Keeper, LEDGER_GRACE},
    records::{drill_record, kind_of, record_of},
};

const RECEIPT_LIMIT: Duration = Duration::from_secs(3);
const MAX_NAME_BYTES: usize = 128;

fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

impl Keeper {
    /// For an order whose signer has been found to have the authority.
    pub async fn amend(self: Arc<Self>, order: Order) -> Result<AmendResponse, Status> {
        if order.terms.action.only_stops() {
            let _turn = self.amending.lock().await;
            self.check(&order).await?;
            return self.put_in_force(order).await;
        }
        self.catch_up().await.map_err(unavailable)?;
        let _turn = if order.is_prune() { &self.pruning } else { &self.amending }.lock().await;
        // Its key may have been revoked, or used up, while it waited.
        orders::judge(&self.node.trust, &(&order).into(), Source::Stranger)
            .map_err(|refusal| Status::permission_denied(refusal.reason))?;
        let (mut record, recorder) = (record_of(&order), &self.node.recorder);
        if self.check(&order).await? {
            let first = self.first_signature(&order, &record).await?;
            record =
                Record { approved_by: Some(first.by), ..record }.with("first_order", first.jwt);
        }
        let done = async {
            let receipt = Some(self.receipt_for(record.clone()).await?);
            // Only now, so that nothing piles up in the queue of a ledger that is away.
            if let Action::Prune { orders } = &order.terms.action {
                self.record_before_pruning(orders).await?;
            }
            self.put_in_force(Order { receipt, ..order.clone() }).await
        };
        let done = done.await;
        drill_record(&order).map(|drill| recorder.keep(drill));
        let happened = self.orders.read().has(&order.id);
        let outcome =
            record.outcome(Timestamp::now(), if happened { "completed" } else { NOT_STARTED });
        recorder.settle(recorder.keep(outcome), LEDGER_GRACE).await;
        done
    }

    /// Refuses an order that would do harm or nothing. Otherwise says whether it takes two people.
    async fn check(&self, order: &Order) -> Result<bool, Status> {
        let (trust, two) = (&self.node.trust, self.node.config.thaw_keys > 1);
        match &order.terms.action {
            Action::Freeze => Err(Status::invalid_argument("a freeze goes to Submit")),
            Action::Thaw { lifts } => {
                let freeze = {
                    let orders = self.orders.read();
                    let standing = orders.get(lifts).filter(|it| orders.stands(it)).cloned();
                    standing.ok_or_else(|| match orders.is_freeze(lifts) {
                        true => Status::not_found("that freeze has been thawed already"),
                        false => Status::not_found("no standing freeze has that id"),
                    })?
                };
                let Terms { scope, drill, .. } = freeze.terms;
                if !order.terms.scope.covers(&scope) {
                    let reason = format!("a thaw needs authority over the whole of {scope}");
                    let refusal = Refusal { actor: order.by.clone(), scope, reason };
                    return Err(self.refuse(kind_of(&order.terms.action), refusal).await);
                }
                // Whoever ends their own drill gains nothing that they did not have before it.
                Ok(two && !(drill.is_some() && freeze.by == order.by))
            }
            Action::Enrol { keys, replaces } => {
                let known = trust.keys().map_err(unavailable)?;
                (keys.iter().try_for_each(|key| check_new(key, &known, replaces)))
                    .map_err(Status::invalid_argument)?;
                // A name has kept homes and a history, so it is not for a narrower owner to give out.
                if let (true, Ok((signer, _))) =
                    (replaces.is_empty(), trust.signer::<Terms>(&order.jwt))
                {
                    let namesakes = known
                        .iter()
                        .filter(|it| keys.iter().any(|new| new.person.name == it.person.name));
                    if !namesakes
                        .flat_map(|it| &it.person.scopes)
                        .all(|scope| signer.person.sees(scope))
                    {
                        return Err(Status::invalid_argument(
                            "that name has been used beyond your scopes; choose another",
                        ));
                    }
                }
                // Revoked keys count, or revoking the other person would leave one enough.
                let holders = known.iter().filter(|key| key.person.is_emergency());
                let holders = BTreeSet::from_iter(holders.map(|key| &key.person.name)).len();
                let rotates = known.iter().any(|key| is_rotation(key, keys, replaces));
                Ok(two
                    && holders > 1
                    && !rotates
                    && keys.iter().any(|key| key.person.is_emergency()))
            }
            Action::Revoke { keys } => {
                let known = trust.keys().map_err(unavailable)?;
                check_revocation(keys, &known).map(|()| false).map_err(Status::invalid_argument)
            }
            Action::RevokeToken
            | Action::RevokeRelease { .. }
            | Action::RevokeCertificates { .. } => Ok(false),
            Action::Guard { rules } => {
                Guardrails::from_json(rules).map(|_| false).map_err(Status::invalid_argument)
            }
            Action::Unguard { lifts } => {
                let is_it =
                    |it: &Order| it.id == *lifts && order.terms.scope.covers(&it.terms.scope);
                match self.orders.read().guardrails().any(|(it, _)| is_it(it)) {
                    true => Ok(false),
                    false => {
                        Err(Status::not_found("no guardrail that stands in this scope has that id"))
                    }
                }
            }
            Action::Set { setting, value, .. } => self
                .check_setting(&order.terms.scope, setting, value)
                .map(|()| false)
                .map_err(Status::invalid_argument),
            Action::Prune { orders: remnants } => {
                let orders = self.orders.read();
                let are_here = remnants.iter().all(|it| orders.get(it.id()).is_some());
                match are_here && orders.agrees_with(remnants) {
                    true => Ok(false),
                    false => Err(Status::failed_precondition(
                        "it names an order that stands, is unknown, or is pruned already",
                    )),
                }
            }
            // One that was invited may never have asked for a lease, and so not be on the roster.
            Action::Retire { enforcer } => {
                let instance = enforcer.strip_prefix("runner-").unwrap_or_default();
                let is_a_runners =
                    instance.len() == 8 && instance.bytes().all(|it| it.is_ascii_hexdigit());
                match is_a_runners || self.roster.all().iter().any(|it| it.id == *enforcer) {
                    true => Ok(false),
                    false => Err(Status::not_found(
                        "no enforcer has that id; `redoubt --json status` lists them",
                    )),
                }
            }
        }
    }

    async fn first_signature(&self, order: &Order, record: &Record) -> Result<Order, Status> {
        let live =
            |it: &Order| orders::judge(&self.node.trust, &it.into(), Source::Stranger).is_ok();
        if let Some(first) = self.signatures.pair(order, live) {
            return Ok(first);
        }
        let (recorder, id) = (&self.node.recorder, format!("{}.pending", order.id));
        let pending =
            Record { id, decision: Some(Decision::Pending), opens: false, ..record.clone() };
        recorder.settle(recorder.keep(pending), LEDGER_GRACE * 5).await;
        Err(Status::failed_precondition(format!(
            "this takes two people's emergency keys, and has {}'s. Another must give the same command within {} minutes",
            order.by,
            cosign::PATIENCE.as_secs() / 60
        )))
    }

    async fn receipt_for(&self, record: Record) -> Result<String, Status> {
        let unrecorded = |cause: &str| {
            Status::unavailable(format!(
                "this must be in the ledger first, and it is not: {cause}. Start what `redoubt status` shows is down, then try again"
            ))
        };
        let request =
            ReceiptRequest { id: record.id.clone(), after: self.orders.read().last_serial() };
        self.node.recorder.commit(record).await.map_err(|error| unrecorded(&error.to_string()))?;
        let ask = |channel, request| async { LedgerClient::new(channel).receipt(request).await };
        let receipt = self.node.replicas(Service::Ledger).send(RECEIPT_LIMIT, &request, ask).await;
        Ok(receipt.map_err(|status| unrecorded(status.message()))?.receipt)
    }

    pub async fn put_in_force(self: &Arc<Self>, order: Order) -> Result<AmendResponse, Status> {
        let order = orders::complete(&self.node.trust, order);
        let journalled = self.store(vec![order.clone()]).await;
        if !self.orders.read().has(&order.id) {
            journalled.map_err(|error| unavailable(error.context("it cannot be journalled")))?;
        }
        // It changes no verdict, so the enforcers' leases are soon enough.
        let roster = if order.is_prune() { Vec::new() } else { self.roster.all() };
        let announce = fan_out::announce(&self.node, &roster, &order, self.term.granted);
        let (stored, answers) = tokio::join!(self.store_in_majority(&order), announce);
        let unstored = |error| {
            Status::data_loss(format!("it is in force, but not yet safely stored: {error:#}"))
        };
        stored.map(|_| answers).map_err(unstored)
    }
}

fn check_new(
    Key { public, person }: &Key,
    known: &[Signer],
    replaces: &[String],
) -> Result<(), String> {
    let (public, name) = (public.parse::<PublicKey>().map_err(|it| it.to_string())?, &person.name);
    let namesake = |it: &Signer| {
        (&it.person.name, it.person.is_emergency()) == (name, person.is_emergency())
            && !it.revoked
            && !replaces.contains(&it.public.id())
    };
    let fault = if name.is_empty()
        || name.trim() != name
        || name.len() > MAX_NAME_BYTES
        || inert(name) != *name
    {
        format!("a name is up to {MAX_NAME_BYTES} bytes of plain text")
    } else if person.roles.is_empty() || person.scopes.is_empty() {
        "a key needs a role and a scope".into()
    } else if person.is_emergency() && person.roles.len() > 1 {
        "an emergency key has no other role; add a second key for those".into()
    } else if known.iter().any(|it| it.public == public) {
        "this key is trusted already, or was once; make a new one".into()
    } else if replaces.is_empty() && known.iter().any(namesake) {
        format!("{name} has such a key already; revoke that first, or have them rotate it")
    } else {
        return Ok(());
    };
    Err(fault)
}

impl Keeper {
    fn check_setting(
        &self,
        scope: &Scope,
        setting: &str,
        value: &serde_json::Value,
    ) -> Result<(), String> {
        let vouched = |jwt: &str| {
            self.node
                .trust
                .release
                .verify::<redoubt_chassis::keys::Climb>(&self.node.trust.deployment, jwt)
                .ok()
                .map(|it| it.to)
        };
        match setting {
            _ if value.is_null() || Budget::read(scope, setting, value).is_some() => Ok(()),
            _ if Updates::number_of(setting).is_some() => Updates::check(value),
            tripwire::SETTING => Tripwire::read_all(value).map(drop),
            _ => redoubt_model::autonomy::check_setting(
                (scope, setting, value),
                &self.orders.read(),
                vouched,
            )
            .unwrap_or(Err("there is no such setting".into())),
        }
    }
}

fn check_revocation(keys: &[String], known: &[Signer]) -> Result<(), String> {
    if keys.is_empty() || !keys.iter().all(|id| known.iter().any(|it| it.public.id() == *id)) {
        return Err("no such key is trusted; `redoubt people list` shows them".into());
    }
    leaves_a_holder(keys, known)
}

pub fn leaves_a_holder(keys: &[String], known: &[Signer]) -> Result<(), String> {
    for role in [Role::Emergency, Role::Owner] {
        let holders =
            known.iter().filter(|it| !it.revoked && it.person.may(role, &Scope::ALL).is_ok());
        let (going, staying): (Vec<_>, Vec<_>) =
            holders.partition(|it| keys.contains(&it.public.id()));
        if !going.is_empty() && staying.is_empty() {
            return Err(format!(
                "that is the last {role} key over /; add another first, or rotate it"
            ));
        }
    }
    Ok(())
}
