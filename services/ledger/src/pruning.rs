//! Gives the orders that prune old ones. The ledger does, since `freeze` alone must not be able to
//! end a freeze: here each thaw's signature has been checked a second time.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use redoubt_chassis::{Node, keys::SigningKey, orders};
use redoubt_enforcer::Enforcer;
use redoubt_model::{
    freeze::{Action, OrderSet},
    identity::Service,
    scope::Scope,
};
use redoubt_proto::{SignedOrder, freeze_client::FreezeClient};
use tokio::task::block_in_place;
use tonic::Code;

const LOOK_INTERVAL: Duration = Duration::from_secs(2);
/// The pause doubles after each failure, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const CALL_LIMIT: Duration = Duration::from_secs(30);

/// A list that `freeze` refuses, as when another replica of the ledger was first, holds up no other.
async fn prune(node: &Node, key: &SigningKey, enforcer: &Enforcer) -> Result<()> {
    let (freeze, mut result) = (node.replicas(Service::Freeze), Ok(()));
    for list in block_in_place(|| enforcer.orders(OrderSet::due_for_pruning)) {
        let action = Action::Prune { orders: list };
        let jwt = orders::sign(key, &node.trust.deployment, action, Scope::ALL, "")?;
        let amend = |channel, order| async { FreezeClient::new(channel).amend(order).await };
        let sent = freeze.send(CALL_LIMIT, &SignedOrder { jwt, receipt: None }, amend).await;
        if let Err(status) = sent {
            result = Err(anyhow!(status.message().to_owned()));
            if status.code() != Code::FailedPrecondition {
                break;
            }
        }
    }
    result
}

pub async fn prune_for_ever(node: Arc<Node>, key: Arc<SigningKey>, enforcer: Arc<Enforcer>) {
    let (mut done, mut pause) = (0, LOOK_INTERVAL);
    loop {
        tokio::time::sleep(pause).await;
        let version = enforcer.orders(OrderSet::version);
        if version == done || !enforcer.is_leased() {
            continue;
        }
        match prune(&node, &key, &enforcer).await {
            Ok(()) => (done, pause) = (version, LOOK_INTERVAL),
            Err(error) => {
                pause = LONGEST_PAUSE.min(pause * 2);
                tracing::warn!("old orders are not pruned for now: {error:#}");
            }
        }
    }
}
