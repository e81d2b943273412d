//! Hands an order to every enforcer at once.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures::future::join_all;
use redoubt_chassis::{
    Node, ms_since,
    net::Address,
    replicas::is_silence,
    roster::{Enrolment, MISDELIVERED},
};
use redoubt_model::freeze::{Action, Confirmation, Order, Reply, counts_as_stopped_after};
use redoubt_model::identity::Service;
use redoubt_proto::{AmendResponse, SignedOrder, enforcer_client::EnforcerClient};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const RUNNER_PATIENCE: Duration = Duration::from_secs(3);

fn channel(node: &Node, enforcer: &Enrolment) -> tonic::transport::Channel {
    node.channel_at(enforcer.service, Address::announced(&enforcer.address))
}

/// From `since` every new lease carries the order, and no earlier one has more than `lease` left.
pub async fn freeze(
    node: &Node,
    roster: &[Enrolment],
    order: &Order,
    since: Instant,
    lease: Duration,
) -> Vec<Confirmation> {
    let confirm = async |enforcer: &Enrolment| {
        let lapse = counts_as_stopped_after(enforcer.service, lease);
        let left = || lapse.unwrap_or(RUNNER_PATIENCE).saturating_sub(since.elapsed());
        let (mut cause, mut channel) = (None, channel(node, enforcer));
        loop {
            let (confirmation, code) =
                enforcer.deliver(channel.clone(), order.into(), since, left()).await;
            if confirmation.stopped() {
                return confirmation;
            }
            // The last try has only what time was left, so its running out says less than an earlier answer.
            if cause.is_none() || code != tonic::Code::DeadlineExceeded {
                cause.clone_from(&confirmation.error);
            }
            let mut pause = RETRY_PAUSE;
            if code == MISDELIVERED {
                channel = node.new_channel(enforcer.service, Address::announced(&enforcer.address));
                pause /= 10;
            }
            tokio::time::sleep(pause.min(left())).await;
            if left().is_zero() {
                let reply = if lapse.is_some() { Reply::Lapsed } else { Reply::Unconfirmed };
                return Confirmation { reply, ms: ms_since(since), error: cause, ..confirmation };
            }
        }
    };
    join_all(roster.iter().filter(|it| it.must_confirm(&order.terms.scope)).map(confirm)).await
}

/// Hands over any other order, so that it is in force when its author hears back. Whoever is silent
/// gets it with their next lease. The ledger enforces nothing, but must know whose keys to believe.
pub async fn announce(
    node: &Node,
    roster: &[Enrolment],
    order: &Order,
    lease: Duration,
) -> AmendResponse {
    let is_about_keys = !matches!(
        order.terms.action,
        Action::Thaw { .. } | Action::RevokeToken | Action::Guard { .. } | Action::Unguard { .. }
    );
    let ledgers = node.channels(Service::Ledger).into_iter().filter(|_| is_about_keys);
    let deliver = async |channel| {
        let mut enforcer = EnforcerClient::new(channel);
        let answered = async {
            loop {
                match enforcer.deliver(SignedOrder::from(order)).await {
                    Err(status) if is_silence(&status) => tokio::time::sleep(RETRY_PAUSE).await,
                    answer => return answer.ok().map(tonic::Response::into_inner),
                }
            }
        };
        tokio::time::timeout(lease.min(RUNNER_PATIENCE), answered).await.ok().flatten()
    };
    let concerned = Vec::from_iter(roster.iter().filter(|it| it.must_confirm(&order.terms.scope)));
    let answers =
        join_all(concerned.iter().map(|it| channel(node, it)).chain(ledgers).map(deliver));
    let answers = Vec::from_iter(answers.await.into_iter().flatten());
    let silent = concerned.iter().filter(|it| answers.iter().all(|own| own.enforcer != it.id));
    AmendResponse {
        id: order.id.clone(),
        silent: silent.map(|it| it.id.clone()).collect(),
        ended: BTreeSet::from_iter(answers.into_iter().flat_map(|it| it.runs))
            .into_iter()
            .collect(),
    }
}
