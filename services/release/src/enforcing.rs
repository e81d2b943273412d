//! What this service answers when it is handed an order.

use futures::future::BoxFuture;
use redoubt_enforcer::Workloads;
use redoubt_model::freeze::Order;

use crate::admission::Release;

impl Workloads for Release {
    fn enforce(&self) {}

    fn beat(&self) {}

    /// A freeze needs no Postgres for this.
    fn stopped<'a>(&'a self, order: &'a Order) -> BoxFuture<'a, Result<Vec<String>, String>> {
        Box::pin(async { self.tokens_ended_by(order).await.map_err(|it| it.message().into()) })
    }

    fn releases_under(&self, order: &Order) -> Vec<String> {
        if order.is_freeze() { self.known.names_within(&order.terms.scope) } else { Vec::new() }
    }
}
