//! What is done when a tripwire is tripped. A freeze comes first, and its record second.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use redoubt_chassis::{
    feed::{Entry, RETRY_PAUSE},
    orders,
    replicas::is_silence,
};
use redoubt_model::{
    freeze::{Action, OrderId, Terms},
    identity::Service,
    record::{Decision, Record, kind},
    scope::Scope,
    tripwire::Response,
};
use redoubt_proto::{SignedOrder, freeze_client::FreezeClient};
use serde_json::{Value, json};

use crate::{Monitor, rules::Rule};

const SUBMIT_LIMIT: Duration = Duration::from_secs(15);
/// A freeze is answered only once every enforcer has confirmed it, or has had its time to. The next
/// tripwire does not wait for that.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Trip {
    pub rule: Rule,
    /// The run's own.
    pub scope: Scope,
    pub reason: String,
    /// With `time`, the same whenever the same cause is found, so that it makes the same order.
    pub evidence: (&'static str, Value),
    pub time: Timestamp,
}

impl Trip {
    /// Not knowing is no pass, so people hear of it. Nor is it a reason to stop a run.
    pub fn unchecked(mut self, reason: String) -> Self {
        self.rule.tripwire.action = Response::Alert;
        Self { reason, ..self }
    }

    pub fn by_record(rule: Rule, entry: &Entry) -> Self {
        Self {
            rule,
            scope: entry.record.scope.clone(),
            reason: String::new(),
            evidence: ("record", entry.index.into()),
            time: entry.recorded,
        }
    }
}

impl Monitor {
    pub(crate) fn record(&self, kind: &str, Trip { rule, scope, evidence, .. }: &Trip) -> Record {
        let record =
            self.node.recorder.record(kind, &rule.tripwire.name).by(Service::Monitor.name(), scope);
        let record = Record { run: scope.segments().last().cloned(), ..record };
        let set_by = Some(&*rule.order).filter(|it| !it.is_empty());
        record
            .with("on", json!(rule.tripwire.on))
            .with("tripwires", set_by)
            .with(evidence.0, evidence.1.clone())
    }

    pub(crate) async fn act(self: &Arc<Self>, trip: Trip) {
        let (wire, monitor) = (&trip.rule.tripwire, self.clone());
        let key = match wire.action {
            Response::FreezeRun if !wire.observe => (trip.scope.clone(), wire.name.clone()),
            Response::FreezeScope if !wire.observe => (trip.rule.scope.clone(), wire.name.clone()),
            _ => return self.respond(trip).await,
        };
        if self.freezing.lock().insert(key.clone()) {
            let frozen = tokio::spawn(async move {
                monitor.respond(trip).await;
                monitor.freezing.lock().remove(&key);
            });
            let _ = tokio::time::timeout(PATIENCE, frozen).await;
        }
    }

    async fn respond(&self, trip: Trip) {
        let (wire, alert) = (&trip.rule.tripwire, self.record(kind::ALERT, &trip));
        let alert = alert
            .with("action", json!(wire.action))
            .with("observe", wire.observe)
            .with("reason", &*trip.reason);
        let noted = |alert: Record, frozen: Result<OrderId>| match frozen {
            Ok(id) => alert.with("freeze", id),
            Err(error) => {
                tracing::error!("the tripwire {} did not freeze: {error:#}", wire.name);
                alert.with("error", format!("{error:#}"))
            }
        };
        self.node.recorder.keep(match wire.action {
            _ if wire.observe => alert,
            Response::Alert => alert,
            Response::Review => Record { decision: Some(Decision::Pending), ..alert },
            Response::FreezeRun => noted(alert, self.freeze(&trip.scope, &trip).await),
            Response::FreezeScope => noted(alert, self.freeze(&trip.rule.scope, &trip).await),
        });
    }

    /// While `freeze` is away everything is held, and this waits for it.
    async fn freeze(&self, scope: &Scope, trip: &Trip) -> Result<OrderId> {
        let standing = self.enforcer.orders(|orders| {
            let ours = orders.standing_over(scope).find(|it| it.by == Service::Monitor.name());
            ours.map(|it| it.id.clone())
        });
        if let Some(id) = standing {
            return Ok(id);
        }
        let reason = format!("tripwire {}: {}", trip.rule.tripwire.name, trip.reason);
        let nonce = redoubt_model::digest(json!([trip.rule.order, trip.evidence]).to_string());
        let terms = Terms {
            time: trip.time,
            nonce,
            ..orders::terms(Action::Freeze, scope.clone(), &reason)
        };
        let order =
            SignedOrder { jwt: self.key.sign(&self.node.trust.deployment, &terms)?, receipt: None };
        let submit = |channel, order| async { FreezeClient::new(channel).submit(order).await };
        loop {
            match self.node.replicas(Service::Freeze).send(SUBMIT_LIMIT, &order, submit).await {
                Ok(_) => break,
                Err(status) if is_silence(&status) => tokio::time::sleep(RETRY_PAUSE).await,
                Err(status) => return Err(anyhow!("{}", status.message())),
            }
        }
        // Known here at once, so that the next record does not make another.
        self.enforcer.take_in(&order);
        Ok(orders::id_of(&order.jwt))
    }
}
