//! The RPCs of `freeze`.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use redoubt_chassis::{
    access::{Caller, calling_service},
    ms_since,
    orders::{self, Enrolment, Refusal, Source},
    within,
};
use redoubt_model::{
    freeze::{Action, Confirmation, Order, steps},
    identity::Service,
    policy::rule,
    record::{NOT_STARTED, kind},
    scope::Scope,
};
use redoubt_proto::{
    ReceiptRequest, RenewRequest, RenewResponse, SignedOrder, StandingFreeze, StateRequest,
    StateResponse, SubmitResponse, ThawResponse, freeze_server, ledger_client::LedgerClient,
};
use serde_json::json;
use tonic::{Request, Response, Status};

use crate::{
    fan_out,
    keeper::{Keeper, record_of},
};

/// How long the answer, never the stop, waits for the ledger to have the record.
const LEDGER_GRACE: Duration = Duration::from_millis(100);
const JOURNAL_LIMIT: Duration = Duration::from_secs(3);
const RECEIPT_LIMIT: Duration = Duration::from_secs(3);

pub struct Freeze(pub Arc<Keeper>);

impl Keeper {
    async fn refuse(&self, kind: &str, Refusal { actor, scope, reason }: Refusal) -> Status {
        let recorder = &self.node.recorder;
        let record = recorder
            .record(kind, &scope.to_string())
            .by(&actor, &scope)
            .denied(rule::ROLE, &reason);
        recorder.settle(recorder.keep(record), LEDGER_GRACE * 5).await;
        Status::permission_denied(reason)
    }

    /// Journalling, recording and delivering go side by side, so that none waits on another.
    async fn freeze(self: Arc<Self>, order: Order) -> SubmitResponse {
        self.orders.write().insert(order.clone());
        let (since, roster, recorder) = (Instant::now(), self.roster(), &self.node.recorder);
        let (record, journal) = (record_of(&order), self.journal.keep(vec![order.clone()]));
        let (confirmations, stored, in_ledger) = tokio::join!(
            fan_out::freeze(&self.node, &roster, &order, since, self.term.longest_out()),
            async { tokio::time::timeout(JOURNAL_LIMIT, journal).await?.map(|()| ms_since(since)) },
            async { recorder.settle(recorder.keep(record.clone()), LEDGER_GRACE).await },
        );
        let stored_ms = stored.as_ref().ok().copied();
        let whole = confirmations.iter().all(Confirmation::stopped);
        let enforcers: Vec<_> = confirmations
            .iter()
            .map(|it| json!({"enforcer": it.enforcer, "reply": it.reply, "ms": it.ms}))
            .collect();
        recorder.keep(
            (record.outcome(Timestamp::now(), if whole { "confirmed" } else { "unconfirmed" }))
                .with("runs", confirmations.iter().map(|it| it.runs.len()).sum::<usize>())
                .with("steps", json!(steps(&confirmations, stored_ms)))
                .with("enforcers", enforcers),
        );
        SubmitResponse {
            confirmations: confirmations.into_iter().map(Into::into).collect(),
            stored_ms,
            store_error: stored.err().map(|error| format!("{error:#}")).unwrap_or_default(),
            in_ledger,
            roster: roster.iter().map(Into::into).collect(),
        }
    }

    /// Its record can be stored without the thaw following, so its outcome says whether it did.
    async fn thaw(self: Arc<Self>, order: Order) -> Result<(), Status> {
        let (record, recorder) = (record_of(&order), &self.node.recorder);
        let thawed = self.try_thaw(order).await;
        let outcome = record
            .outcome(Timestamp::now(), if thawed.is_ok() { "completed" } else { NOT_STARTED });
        recorder.settle(recorder.keep(outcome), LEDGER_GRACE).await;
        thawed
    }

    /// The reverse of a freeze: recorded first, journalled second, and only then in force.
    async fn try_thaw(&self, mut order: Order) -> Result<(), Status> {
        let unrecorded = |cause: &str| {
            Status::unavailable(format!(
                "a thaw must be in the ledger first, and it is not: {cause}. Run `redoubt up`, then thaw again"
            ))
        };
        self.node
            .recorder
            .commit(record_of(&order))
            .await
            .map_err(|error| unrecorded(&error.to_string()))?;
        let mut ledger = LedgerClient::new(self.node.channel(Service::Ledger));
        let receipt =
            within(RECEIPT_LIMIT, ledger.receipt(ReceiptRequest { id: order.id.clone() })).await;
        order.receipt = Some(receipt.map_err(|status| unrecorded(status.message()))?.receipt);
        self.adopt_thaw(order).await
    }

    async fn adopt_thaw(&self, order: Order) -> Result<(), Status> {
        let journalled = self.journal.keep(vec![order.clone()]).await;
        journalled.map_err(|error| {
            Status::unavailable(format!("the thaw cannot be journalled: {error:#}"))
        })?;
        self.orders.write().insert(order.clone());
        fan_out::thaw(&self.node, &self.roster(), &order).await;
        Ok(())
    }

    /// Takes in an order that an enforcer has and this service lacks.
    fn take_over(self: &Arc<Self>, from: Service, offered: &SignedOrder) {
        let keeper = self.clone();
        match orders::accept(&self.node.trust, offered, Source::Journal) {
            Ok(order) if order.is_freeze() => {
                // Where the signature no longer shows authority, the record says whose word it is.
                let vouched = orders::judge(&self.node.trust, offered, Source::Stranger).is_err();
                let by = if vouched {
                    format!("{} (vouched for by {from})", order.by)
                } else {
                    order.by
                };
                let order = Order { by, ..order };
                if self.orders.write().insert(order.clone()) {
                    tokio::spawn(keeper.freeze(order));
                }
            }
            Ok(order) => drop(tokio::spawn(async move { keeper.adopt_thaw(order).await })),
            Err(refusal) => tracing::error!(
                "an enforcer holds an order that is refused here: {}",
                refusal.reason
            ),
        }
    }

    fn standing(&self, concerns: impl Fn(&Scope) -> bool) -> Vec<StandingFreeze> {
        let orders = self.orders.read();
        let mut standing: Vec<_> =
            orders.standing().filter(|freeze| concerns(&freeze.terms.scope)).collect();
        standing.sort_by_key(|freeze| freeze.terms.time);
        standing.into_iter().map(Into::into).collect()
    }
}

fn overlap(a: &Scope, b: &Scope) -> bool {
    a.covers(b) || b.covers(a)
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
        let order = match orders::judge(&self.0.node.trust, request.get_ref(), Source::Stranger) {
            Ok(order) => order,
            Err(refusal) => return Err(self.0.refuse(kind::THAW, refusal).await),
        };
        let Action::Thaw { lifts } = &order.terms.action else {
            return Err(Status::invalid_argument("this order is not a thaw"));
        };
        let freeze = self.0.orders.read().standing().find(|freeze| freeze.id == *lifts).cloned();
        let scope =
            freeze.ok_or_else(|| Status::not_found("no standing freeze has that id"))?.terms.scope;
        if !order.terms.scope.covers(&scope) {
            let reason = format!("a thaw needs authority over the whole of {scope}");
            return Err(self
                .0
                .refuse(kind::THAW, Refusal { actor: order.by, scope, reason })
                .await);
        }
        to_the_end(self.0.clone().thaw(order)).await??;
        Ok(Response::new(ThawResponse {
            still_standing: self.0.standing(|other| overlap(other, &scope)),
        }))
    }

    async fn state(
        &self,
        request: Request<StateRequest>,
    ) -> Result<Response<StateResponse>, Status> {
        let person = Caller::of(&request)?.person;
        Ok(Response::new(StateResponse {
            freezes: self.0.standing(|scope| person.scopes.iter().any(|own| overlap(own, scope))),
            roster: self.0.roster().iter().map(Into::into).collect(),
        }))
    }

    async fn renew(
        &self,
        request: Request<RenewRequest>,
    ) -> Result<Response<RenewResponse>, Status> {
        let (service, request) = (calling_service(&request)?, request.into_inner());
        Scope::ALL
            .child(&request.instance)
            .map_err(|_| Status::invalid_argument("name the instance"))?;
        let enrolment = Enrolment {
            id: format!("{service}-{}", request.instance),
            service,
            address: request.address,
        };
        self.0.enrol(enrolment).await.map_err(|error| Status::unavailable(format!("{error:#}")))?;
        request.offered.iter().for_each(|offered| self.0.take_over(service, offered));
        let inventory = request.inventory.map(|inventory| BTreeSet::from_iter(inventory.ids));
        let granted =
            self.0.orders.read().compare(&request.digest, inventory.as_ref()).map(|difference| {
                RenewResponse {
                    lease_ms: self.0.term.granted.as_millis() as u64,
                    orders: difference.missing.iter().map(Into::into).collect(),
                    wanted: difference.wanted,
                }
            });
        Ok(Response::new(granted.unwrap_or_default()))
    }
}
