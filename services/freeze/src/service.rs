//! The RPCs of `freeze`.

use std::{collections::BTreeSet, sync::Arc};

use redoubt_chassis::{
    access::{Caller, calling_subject},
    keys,
    orders::{self, Source},
    roster::Enrolment,
};
use redoubt_model::{
    freeze::{Action, Order, Terms},
    identity::{Person, Role, Service},
    record::kind,
    scope::Scope,
};
use redoubt_proto::{
    self as proto, AmendResponse, PeopleRequest, PeopleResponse, RenewRequest, RenewResponse,
    SignedOrder, StandingFreeze, StateRequest, StateResponse, SubmitResponse, SyncRequest,
    SyncResponse, ThawResponse, freeze_server,
};
use tonic::{Request, Response, Status};

use crate::{keeper::Keeper, records::kind_of};

pub struct Freeze(pub Arc<Keeper>);

impl Keeper {
    async fn judge(&self, signed: &SignedOrder) -> Result<Order, Status> {
        let judge = || orders::judge(&self.node.trust, signed, Source::Stranger);
        // Its key may have been enrolled through another replica a moment ago.
        if judge().is_err() {
            let _ = self.catch_up().await;
        }
        let stated = keys::unverified::<Terms>(&signed.jwt);
        match judge() {
            Ok(order) => Ok(Order { receipt: None, ..order }),
            Err(refusal) => {
                Err(self.refuse(stated.map_or(kind::RPC, |it| kind_of(&it.action)), refusal).await)
            }
        }
    }

    fn last_drill(&self) -> Option<proto::Drill> {
        let orders = self.orders.read();
        let (thaw, report) = orders.drills().max_by_key(|(thaw, _)| thaw.terms.time)?;
        let (by, time) = (thaw.by.clone(), thaw.terms.time.to_string());
        Some(proto::Drill { by, time, report: report.to_string() })
    }

    /// Refuses a lease that would not mean what its holder takes it to.
    fn check_renewal(&self, enforcer: &str, request: &RenewRequest) -> Result<(), Status> {
        let (counted, replicas) = (request.replicas.max(1) as usize, self.peers.replicas());
        if counted != replicas {
            return Err(Status::failed_precondition(format!(
                "freeze has {replicas} replicas, and addresses.freeze lists {counted} here; list them all"
            )));
        }
        if self.node.trust.is_retired(enforcer) {
            return Err(Status::permission_denied(format!("{enforcer} is retired")));
        }
        if !self.peers.has_merged() {
            return Err(Status::unavailable("this replica has yet to merge the others' journals"));
        }
        Ok(())
    }

    fn standing(&self, concerns: impl Fn(&Scope) -> bool) -> Vec<StandingFreeze> {
        let orders = self.orders.read();
        let mut standing: Vec<_> =
            orders.standing().filter(|freeze| concerns(&freeze.terms.scope)).collect();
        standing.sort_by_key(|freeze| freeze.terms.time);
        standing.into_iter().map(Into::into).collect()
    }
}

fn key_row(id: String, person: Person, revoked: bool) -> proto::Key {
    let roles = person.roles.iter().map(ToString::to_string).collect();
    let scopes = person.scopes.iter().map(ToString::to_string).collect();
    proto::Key { id, name: person.name, roles, scopes, revoked }
}

/// Runs to the end even if the caller hangs up.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, Status> {
    tokio::spawn(work).await.map_err(|error| Status::internal(error.to_string()))
}

#[tonic::async_trait]
impl freeze_server::Freeze for Freeze {
    async fn submit(
        &self,
        request: Request<SignedOrder>,
    ) -> Result<Response<SubmitResponse>, Status> {
        // The CLI may resend an order that an enforcer has handed over meanwhile.
        let known = self
            .0
            .orders
            .read()
            .get(&orders::id_of(&request.get_ref().jwt))
            .filter(|it| it.is_freeze())
            .cloned();
        match known.map_or_else(
            || orders::accept(&self.0.node.trust, request.get_ref(), Source::Stranger),
            Ok,
        ) {
            Ok(order) => to_the_end(self.0.clone().freeze(order)).await.map(Response::new),
            Err(refusal) => Err(self.0.refuse(kind::EMERGENCY_FREEZE, refusal).await),
        }
    }

    async fn thaw(&self, request: Request<SignedOrder>) -> Result<Response<ThawResponse>, Status> {
        let order = self.0.judge(request.get_ref()).await?;
        let Action::Thaw { lifts } = order.terms.action.clone() else {
            return Err(Status::invalid_argument("this order is not a thaw"));
        };
        to_the_end(self.0.clone().amend(order)).await??;
        let thawed =
            self.0.orders.read().get(&lifts).map_or(Scope::ALL, |it| it.terms.scope.clone());
        Ok(Response::new(ThawResponse {
            still_standing: self.0.standing(|it| it.overlaps(&thawed)),
        }))
    }

    async fn amend(
        &self,
        request: Request<SignedOrder>,
    ) -> Result<Response<AmendResponse>, Status> {
        let order = self.0.judge(request.get_ref()).await?;
        to_the_end(self.0.clone().amend(order)).await?.map(Response::new)
    }

    async fn people(
        &self,
        request: Request<PeopleRequest>,
    ) -> Result<Response<PeopleResponse>, Status> {
        let own = Caller::of(&request)?.person.scopes;
        let keys =
            self.0.node.trust.keys().map_err(|error| Status::unavailable(format!("{error:#}")))?;
        let near =
            |it: &Person| it.scopes.iter().any(|scope| own.iter().any(|own| own.overlaps(scope)));
        let keys = keys.into_iter().filter(|it| near(&it.person));
        let keys = keys.map(|it| key_row(it.public.id(), it.person, it.revoked)).collect();
        Ok(Response::new(PeopleResponse { keys }))
    }

    async fn sync(&self, request: Request<SyncRequest>) -> Result<Response<SyncResponse>, Status> {
        let keeper = self.0.clone();
        let answer =
            to_the_end(async move { keeper.answer_peer(request.into_inner()).await }).await?;
        answer.map(Response::new).map_err(|error| Status::unavailable(format!("{error:#}")))
    }

    async fn state(
        &self,
        request: Request<StateRequest>,
    ) -> Result<Response<StateResponse>, Status> {
        let (Caller { person, jwt, .. }, keeper) = (Caller::of(&request)?, &self.0);
        let row = |it: &Enrolment| proto::Enrolment {
            leased: keeper.roster.is_leased(&it.id, keeper.term.granted),
            ..it.into()
        };
        let keys = keeper.node.trust.keys().unwrap_or_default().into_iter();
        let holders =
            keys.filter(|it| !it.revoked && it.person.may(Role::Emergency, &Scope::ALL).is_ok());
        let guardrails = (keeper.orders.read().guardrails())
            .filter(|(order, _)| person.scopes.iter().any(|own| own.overlaps(&order.terms.scope)))
            .map(|(order, rules)| proto::StandingGuardrails {
                order: Some(order.into()),
                rules: serde_json::json!(**rules).to_string(),
            })
            .collect();
        let settings = (keeper.orders.read().settings())
            .filter(|(order, ..)| person.scopes.iter().any(|own| own.overlaps(&order.terms.scope)))
            .map(|(order, name, value)| proto::StandingSetting {
                order: Some(order.into()),
                name: name.into(),
                value: value.to_string(),
            })
            .collect();
        Ok(Response::new(StateResponse {
            guardrails,
            settings,
            freezes: keeper.standing(|scope| person.scopes.iter().any(|own| own.overlaps(scope))),
            roster: keeper.roster.all().iter().map(row).collect(),
            caller: Some(key_row(keys::signer_id(&jwt).unwrap_or_default(), person, false)),
            revoked_certificates: (keeper.node.trust.certificates.all().into_iter())
                .map(|(service, id)| (id, service.to_string()))
                .collect(),
            lease_ms: keeper.term.longest_out().as_millis() as u64,
            drill: keeper.last_drill(),
            thaw_keys: keeper.node.config.thaw_keys as u32,
            emergency_holders: BTreeSet::from_iter(holders.map(|it| it.person.name)).len() as u32,
        }))
    }

    async fn renew(
        &self,
        request: Request<RenewRequest>,
    ) -> Result<Response<RenewResponse>, Status> {
        let (subject, request) = (calling_subject(&request)?, request.into_inner());
        Scope::ALL
            .child(&request.instance)
            .map_err(|_| Status::invalid_argument("name the instance"))?;
        let service = subject.service;
        let id = subject.enforcer().unwrap_or_else(|| format!("{service}-{}", request.instance));
        self.0.check_renewal(&id, &request)?;
        let is_device = service == Service::Interlock;
        if is_device || Service::ENFORCERS.contains(&service) {
            let scope = request.scope.filter(|_| is_device).and_then(|it| it.parse().ok());
            let (address, public, door) = (request.address, request.public, request.door);
            let enrolment = Enrolment {
                id,
                service,
                address,
                public,
                door,
                joined: subject.instance.is_some(),
                scope,
            };
            let enrolled =
                self.0.roster.renew(enrolment, request.refuses, self.0.term.longest_out());
            enrolled.await.map_err(|error| Status::unavailable(format!("{error:#}")))?;
        }
        self.0.take_over(service, &request.offered);
        let inventory = request.inventory.map(Into::into);
        let difference = self.0.compare(&request.digest, inventory).await;
        let difference = difference.map_err(|error| Status::unavailable(format!("{error:#}")))?;
        Ok(Response::new(RenewResponse {
            lease_ms: if difference.is_whole { self.0.term.granted.as_millis() as u64 } else { 0 },
            orders: difference.missing.iter().map(Into::into).collect(),
            wanted: difference.wanted,
            unlisted: difference.unlisted.into_iter().collect(),
        }))
    }
}
