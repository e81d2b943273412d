//! Orders that are pushed to an enforcer, by `freeze` or straight from the CLI.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{
    access,
    orders::{self, Source},
};
use redoubt_model::{freeze::Order, identity::Service};
use redoubt_proto::{DeliverResponse, SignedOrder, enforcer_server};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use crate::Enforcer;

/// Long enough for a disk that is well to succeed or to fail.
const JOURNAL_GRACE: Duration = Duration::from_millis(100);

pub(crate) struct Delivery(pub Arc<Enforcer>);

impl Delivery {
    async fn stopped(&self, order: &Order) -> Result<Vec<String>, String> {
        if !order.terms.action.only_stops() {
            return Ok(Vec::new());
        }
        self.0.cut(order).await;
        match self.0.workloads.get() {
            Some(workloads) => workloads.stopped(order).await,
            None => Ok(Vec::new()),
        }
    }
}

#[tonic::async_trait]
impl enforcer_server::Enforcer for Delivery {
    async fn deliver(
        &self,
        request: Request<SignedOrder>,
    ) -> Result<Response<DeliverResponse>, Status> {
        let node = &self.0.node;
        let from_freeze =
            access::calling_service(&request).is_ok_and(|service| service == Service::Freeze);
        let source = if from_freeze { Source::Keeper } else { Source::Stranger };
        let order = orders::accept(&node.trust, request.get_ref(), source).map_err(|refusal| {
            let status = Status::permission_denied(refusal.reason);
            access::refuse(node, "Enforcer/Deliver", &refusal.actor, &refusal.scope, status)
        })?;
        self.0.update(|state| _ = state.orders.insert(order.clone()));
        let (enforcer, own) = (self.0.clone(), order.clone());
        let journalling = tokio::spawn(async move { enforcer.journal.keep(vec![own]).await });
        // `freeze` stores the order itself, and no lease comes without it. From anyone else, this
        // journal may be the only one to have it.
        let patience = if from_freeze { JOURNAL_GRACE } else { Duration::MAX };
        let journalled = async { timeout(patience, journalling).await.unwrap_or(Ok(Ok(())))? };
        let (journalled, stopped): (anyhow::Result<()>, _) =
            tokio::join!(journalled, self.stopped(&order));
        journalled.map_err(|error| {
            Status::data_loss(format!("enforced, but not journalled: {error:#}"))
        })?;
        let workloads = self.0.workloads.get();
        Ok(Response::new(DeliverResponse {
            runs: stopped.map_err(Status::aborted)?,
            enforcer: node.id(),
            releases: workloads.map(|it| it.releases_under(&order)).unwrap_or_default(),
            notes: workloads.map(|it| it.notes_on(&order)).unwrap_or_default(),
        }))
    }
}
