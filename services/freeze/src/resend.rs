//! Sends the records of earlier orders again. A crash may have come between journalling a stop and
//! recording it, and a restored database lacks whatever came after its backup. The ledger stores each once.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::recorder::Kept;
use redoubt_model::freeze::{Order, Remnant};
use tokio::time::sleep;
use tonic::Status;

use crate::{
    keeper::Keeper,
    records::{drill_record, record_of},
};

const AT_ONCE: usize = 32;
const PAUSE: Duration = Duration::from_millis(250);
const PRUNING_PATIENCE: Duration = Duration::from_secs(10);

impl Keeper {
    /// Gives the last that was queued.
    fn resend(&self, orders: &[Order]) -> Option<Kept> {
        let records = |order: &Order| match record_of(order) {
            // It lacks the second signer, if there was one, so it must not pass for the first record.
            record if record.opens => {
                let outcome = record.outcome(order.terms.time, "completed");
                [Some(record.with("resent", true)), Some(outcome), drill_record(order)]
            }
            stop => [Some(stop), None, None],
        };
        orders
            .iter()
            .flat_map(records)
            .flatten()
            .fold(None, |_, it| Some(self.node.recorder.resend(it)))
    }

    async fn resend_gently(&self, orders: &[Order]) {
        let last = self.resend(orders);
        while let Some(last) = last
            && !self.node.recorder.settle(last, PAUSE).await
        {
            sleep(PAUSE).await;
        }
        sleep(PAUSE).await;
    }

    /// They go newest first and a few at a time, so that they hold up no others.
    pub async fn record_all_again(self: Arc<Self>) {
        let (mut whole, mut archived) = {
            let orders = self.orders.read();
            (Vec::from_iter(orders.iter().map(|it| (it.terms.time, it.id.clone()))), orders.ids())
        };
        whole.sort();
        archived.retain(|id| self.orders.read().is_archived(id));
        for few in whole.rchunks(AT_ONCE) {
            let few = few.iter().filter_map(|(_, id)| self.orders.read().get(id).cloned());
            self.resend_gently(&Vec::from_iter(few)).await;
        }
        for id in archived {
            match self.journal.read(vec![id]).await {
                Ok(order) => self.resend_gently(&order).await,
                Err(error) => tracing::error!("{error:#}"),
            }
        }
    }

    /// So that no journal drops the last copy of an order.
    pub async fn record_before_pruning(&self, remnants: &[Remnant]) -> Result<(), Status> {
        let going = Vec::from_iter(self.orders.read().pruned_by(remnants).cloned());
        match self.resend(&going) {
            Some(last) if !self.node.recorder.settle(last, PRUNING_PATIENCE).await => {
                Err(Status::unavailable("the ledger has not confirmed that it has these orders"))
            }
            _ => Ok(()),
        }
    }
}
