//! Sends alerts, freezes and holds to the webhooks. The ledger is their queue: each webhook has its
//! own place in it, so that a dead one delays no other.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{config::Webhook, feed::Entry, webhook::MAX_ATTEMPTS};
use redoubt_model::{
    digest,
    record::{Decision, kind},
};
use serde_json::json;
use tokio::time::sleep;

use crate::{Monitor, bookmark::Bookmark};

const KINDS: [&str; 3] = [kind::ALERT, kind::EMERGENCY_FREEZE, kind::HOLD];
const PAUSE: Duration = Duration::from_millis(250);
/// With nothing to send, the place is saved once it is this many records on.
const SAVE_STRIDE: u64 = 10_000;

pub async fn start(monitor: &Arc<Monitor>) {
    for webhook in monitor.node.config.webhooks.clone() {
        let name = digest(json!([webhook.url, webhook.scope]).to_string());
        let bookmark = Bookmark::open(
            monitor.node.state().join(format!("webhook-{}", &name[..16])),
            &monitor.feed,
        )
        .await;
        tokio::spawn(monitor.clone().tell_for_ever(webhook, bookmark));
    }
}

fn event(Entry { record, .. }: &Entry) -> Option<&'static str> {
    Some(match &*record.kind {
        _ if record.decision == Some(Decision::Deny) => return None,
        kind::ALERT if record.detail.contains_key("reviews") => "alert.reviewed",
        kind::ALERT => "alert.raised",
        kind::HOLD if record.detail.get("held") == Some(&true.into()) => "hold.started",
        kind::HOLD => "hold.ended",
        _ => "freeze.ordered",
    })
}

impl Monitor {
    async fn tell_for_ever(self: Arc<Self>, webhook: Webhook, mut bookmark: Bookmark<1>) {
        let [mut next] = bookmark.saved;
        loop {
            if let Ok(page) = self.feed.page(Some(next), &KINDS).await {
                for entry in &page.entries {
                    self.tell(&webhook, entry).await;
                    bookmark.save([entry.index + 1]).await;
                }
                next = page.next;
                if !(bookmark.saved[0]..bookmark.saved[0] + SAVE_STRIDE).contains(&next) {
                    bookmark.save([next]).await;
                }
            }
            sleep(PAUSE).await;
        }
    }

    async fn tell(&self, webhook: &Webhook, entry @ Entry { index, record, .. }: &Entry) {
        let concerns =
            webhook.scope.iter().all(|own| own.covers(&record.scope) || record.scope.covers(own));
        let Some(event) = event(entry).filter(|_| concerns) else { return };
        let (deployment, mut detail) = (&self.node.trust.deployment, record.detail.clone());
        detail.remove("order");
        let data = json!({
        "deployment": deployment, "index": index, "id": record.id, "scope": record.scope, "run": record.run,
        "actor": record.actor, "target": record.target, "detail": detail,
        });
        let body = json!({ "type": event, "timestamp": record.time, "data": data }).to_string();
        let id = format!("msg_{}", &digest(format!("{deployment} {}", record.id))[..24]);
        for attempt in 1..=MAX_ATTEMPTS {
            let Err(error) = self.sender.post(webhook, &id, &body).await else { return };
            tracing::warn!(
                "the webhook at {} did not take {id} (attempt {attempt} of {MAX_ATTEMPTS}): {error}",
                webhook.url.host
            );
            if attempt < MAX_ATTEMPTS {
                sleep(Duration::from_secs(1 << (attempt - 1))).await;
            }
        }
    }
}
