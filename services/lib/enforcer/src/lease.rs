//! Keeps the lease, and notices when it has run out.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{orders, within};
use redoubt_model::{
    freeze::{Order, OrderId},
    identity::Service,
};
use redoubt_proto::{
    LARGE_MESSAGE_BYTES, RenewRequest, SignedOrder, freeze_client::FreezeClient,
    renew_request::Inventory,
};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;

use crate::{Enforcer, now};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
const BEAT_INTERVAL: Duration = Duration::from_millis(500);

fn request(enforcer: &Enforcer, list: bool, wanted: &[OrderId]) -> RenewRequest {
    let orders = &enforcer.state.read().orders;
    RenewRequest {
        instance: enforcer.node.instance.clone(),
        address: enforcer.node.address.to_string(),
        public: enforcer.node.serving.public.as_ref().map(ToString::to_string),
        door: enforcer.door.get().cloned(),
        scope: enforcer.scope.get().map(ToString::to_string),
        replicas: enforcer.keepers.len() as u32,
        digest: orders.digest().to_owned(),
        inventory: list.then(|| Inventory { ids: orders.ids().into_iter().collect() }),
        offered: wanted.iter().filter_map(|id| orders.get(id)).map(Into::into).collect(),
    }
}

/// `None` if one that could be a stop is refused: no lease may come with it. An order with a receipt
/// permits something, so one of those that does not verify is only left out.
fn accept_all(enforcer: &Enforcer, signed: &[SignedOrder]) -> Option<Vec<Order>> {
    let (accepted, refused) =
        orders::accept_all(&enforcer.node.trust, signed, orders::Source::Keeper);
    for (order, refusal) in refused {
        tracing::error!("an order from freeze is refused: {}", refusal.reason);
        order.receipt.as_ref()?;
    }
    Some(accepted)
}

/// With one replica of `freeze`, whatever the others do.
pub(crate) async fn renew_for_ever(enforcer: Arc<Enforcer>, replica: usize, channel: Channel) {
    let mut freeze = FreezeClient::new(channel).max_decoding_message_size(LARGE_MESSAGE_BYTES);
    let (mut list, mut wanted, mut term) = (false, Vec::new(), enforcer.node.config.lease.0);
    let mut last_failure = None;
    loop {
        let asked = now();
        let answer = match within(term, freeze.renew(request(&enforcer, list, &wanted))).await {
            Ok(answer) => answer,
            Err(status) => {
                if last_failure.replace(status.code()) != Some(status.code()) {
                    tracing::warn!("freeze grants no lease: {}", status.message());
                }
                sleep(RETRY_PAUSE).await;
                continue;
            }
        };
        last_failure = None;
        if answer.lease_ms == 0 {
            if std::mem::replace(&mut list, true) {
                sleep(RETRY_PAUSE).await;
            }
            continue;
        }
        term = Duration::from_millis(answer.lease_ms);
        if let Some(orders) = accept_all(&enforcer, &answer.orders) {
            enforcer.update(|state| state.renew(replica, asked, term, orders.clone()));
            if !orders.is_empty() {
                // Apart from this loop, so that a slow disk does not cost the lease.
                let enforcer = enforcer.clone();
                tokio::spawn(async move {
                    if let Err(error) = enforcer.journal.keep(orders).await {
                        tracing::error!("orders are enforced, but not journalled: {error:#}");
                    }
                });
            }
        }
        let hand_over_now = !answer.wanted.is_empty() && answer.wanted != wanted;
        (list, wanted) = (!answer.wanted.is_empty(), answer.wanted);
        if !hand_over_now {
            sleep(term / 4).await;
        }
    }
}

/// Holds the workloads when the lease runs out. Their beat comes from here too, so that if this
/// loop hangs they end.
pub(crate) async fn watch_for_ever(enforcer: Arc<Enforcer>) {
    let mut changed = enforcer.changed.subscribe();
    let (mut was_leased, mut has_lapsed, mut next_beat) = (false, false, Instant::now());
    loop {
        let left = enforcer.state.read().lease_left(now());
        let leased = !left.is_zero();
        if leased != std::mem::replace(&mut was_leased, leased) {
            if leased {
                tracing::info!("the lease is held");
            } else {
                enforcer.announce();
                tracing::warn!("the lease has run out: holding everything until freeze answers");
            }
            has_lapsed |= !leased;
            if has_lapsed {
                enforcer.record_hold(Service::Freeze, !leased);
            }
            enforcer.node.set_ready(leased).await;
        }
        if let Some(workloads) = enforcer.workloads.get().filter(|_| Instant::now() >= next_beat) {
            workloads.beat();
            next_beat = Instant::now() + BEAT_INTERVAL;
        }
        // Timers stop while the machine sleeps and the lease does not, so look often.
        let look_again = BEAT_INTERVAL / 5;
        let _ = timeout(if leased { left.min(look_again) } else { look_again }, changed.changed())
            .await;
    }
}
