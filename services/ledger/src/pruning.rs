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
    let (mut done, mut has_failed) = (0, false);
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        let version = enforcer.orders(OrderSet::version);
        if version == done || !enforcer.is_leased() {
            continue;
        }
        match prune(&node, &key, &enforcer).await {
            Ok(()) => (done, has_failed) = (version, false),
            Err(_) if has_failed => {}
            Err(error) => {
                has_failed = true;
                tracing::warn!("old orders are not pruned for now: {error:#}");
            }
        }
    }
}
