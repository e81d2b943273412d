//! Keeps the lease, and notices when it has run out.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{orders, within};
use redoubt_model::{
    freeze::{Listing, Order, OrderId, OrderSet},
    identity::Service,
};
use redoubt_proto::{LARGE_MESSAGE_BYTES, RenewRequest, SignedOrder, freeze_client::FreezeClient};
use tokio::{
    task::block_in_place,
    time::{Instant, sleep, timeout},
};
use tonic::transport::Channel;

use crate::{Enforcer, now};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
const TRUST_INTERVAL: Duration = Duration::from_millis(250);
const BEAT_INTERVAL: Duration = Duration::from_millis(500);

async fn request(
    enforcer: &Enforcer,
    listing: &Listing,
    wanted: &[OrderId],
    refuses: bool,
) -> RenewRequest {
    enforcer.journal.archive(&mut enforcer.state.write().orders);
    let is_archived = |id: &&OrderId| enforcer.orders(|it| it.is_archived(id));
    let archived =
        enforcer.journal.read(wanted.iter().filter(is_archived).cloned().collect()).await;
    let archived = archived.inspect_err(|error| tracing::error!("{error:#}")).unwrap_or_default();
    let orders = &enforcer.state.read().orders;
    RenewRequest {
        instance: enforcer.node.instance.clone(),
        address: enforcer.node.address.to_string(),
        public: enforcer.node.serving.public.as_ref().map(ToString::to_string),
        door: enforcer.door.get().cloned(),
        scope: enforcer.scope.get().map(ToString::to_string),
        replicas: enforcer.keepers.len() as u32,
        digest: orders.digest().to_owned(),
        inventory: orders.inventory(listing).map(Into::into),
        offered: wanted
            .iter()
            .filter_map(|id| orders.get(id))
            .chain(&archived)
            .map(Into::into)
            .collect(),
        refuses,
    }
}

/// Also says whether a lease may come with them. It may not, if one that restricts is refused.
fn accept_all(enforcer: &Enforcer, signed: &[SignedOrder]) -> (Vec<Order>, bool) {
    let trust = &enforcer.node.trust;
    // Checking a page of signatures takes long enough to delay an order that is being delivered.
    let accept = || orders::accept_all(trust, signed, orders::Source::Keeper);
    let (accepted, refused) =
        if signed.is_empty() { Default::default() } else { block_in_place(accept) };
    let mut may_lease = true;
    for (order, refusal) in refused {
        let restricts = orders::may_restrict(trust, order);
        let result = if restricts { "so everything is held" } else { "and is left out" };
        tracing::error!("{} is refused, {result}: {}", orders::id_of(&order.jwt), refusal.reason);
        may_lease &= !restricts;
    }
    (accepted, may_lease)
}

/// With one replica of `freeze`, whatever the others do.
pub(crate) async fn renew_for_ever(enforcer: Arc<Enforcer>, replica: usize, channel: Channel) {
    let mut freeze = FreezeClient::new(channel).max_decoding_message_size(LARGE_MESSAGE_BYTES);
    let (mut listing, mut wanted, mut term) =
        (Listing::default(), Vec::new(), enforcer.node.config.lease.0);
    let (mut last_failure, mut refuses) = (None, false);
    loop {
        let (request, asked) = (request(&enforcer, &listing, &wanted, refuses).await, now());
        let answer = match within(term, freeze.renew(request)).await {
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
        let ((orders, may_lease), is_granted) =
            (accept_all(&enforcer, &answer.orders), answer.lease_ms > 0);
        if is_granted {
            (term, refuses) = (Duration::from_millis(answer.lease_ms), !may_lease);
        }
        let lease = if is_granted && may_lease { term } else { Duration::ZERO };
        let version = enforcer.orders(OrderSet::version);
        enforcer.update(|state| state.renew(replica, asked, lease, orders.clone()));
        let has_learnt = enforcer.orders(OrderSet::version) > version;
        if !orders.is_empty() {
            // Apart from this loop, so that a slow disk does not cost the lease.
            let enforcer = enforcer.clone();
            tokio::spawn(async move {
                if let Err(error) = enforcer.journal.keep(orders).await {
                    tracing::error!("orders are enforced, but not journalled: {error:#}");
                }
            });
        }
        // With no lease too: a replica that lacks a `Prune` finds much missing here until it is given that.
        let hand_over_now = !answer.wanted.is_empty() && answer.wanted != wanted;
        wanted = answer.wanted;
        if !is_granted {
            if !(listing.widen(answer.unlisted) || has_learnt || hand_over_now) {
                sleep(RETRY_PAUSE).await;
            }
            continue;
        }
        if wanted.is_empty() {
            listing = Listing::default();
        }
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

/// An edit of the trust file ends a person's runs, as an order does.
pub(crate) async fn follow_trust_file(enforcer: Arc<Enforcer>) {
    loop {
        if let Ok(people) = enforcer.node.trust.withdrawn() {
            enforcer.update(|state| state.withdraw(people));
        }
        sleep(TRUST_INTERVAL).await;
    }
}
