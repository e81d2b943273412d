//! A freeze, from its arrival to its report.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use redoubt_chassis::{ms_since, roster::Enrolment};
use redoubt_model::freeze::{Confirmation, Order, Reply, steps};
use redoubt_proto::SubmitResponse;
use serde_json::json;

use crate::{
    fan_out,
    keeper::{Keeper, LEDGER_GRACE},
    records::record_of,
    roster,
};

const JOURNAL_LIMIT: Duration = Duration::from_secs(3);

impl Keeper {
    /// Journalling, recording and delivering go side by side, so that none waits on another.
    pub async fn freeze(self: Arc<Self>, order: Order) -> SubmitResponse {
        self.orders.write().insert(order.clone());
        let (since, mut roster, recorder) =
            (Instant::now(), self.roster.all(), &self.node.recorder);
        let record = record_of(&order);
        let store = async {
            let known =
                tokio::time::timeout(JOURNAL_LIMIT, self.store_in_majority(&order)).await??;
            anyhow::Ok((Instant::now(), known))
        };
        let (mut confirmations, stored, in_ledger) = tokio::join!(
            fan_out::freeze(&self.node, &roster, &order, since, self.term.longest_out()),
            store,
            async { recorder.settle(recorder.keep(record.clone()), LEDGER_GRACE).await },
        );
        let stored_ms = stored.as_ref().ok().map(|(at, _)| ms_since(since) - ms_since(*at));
        if self.peers.replicas() > 1 {
            let stored = stored.as_ref().ok().cloned();
            self.settle_with_peers(&order, since, stored, &mut roster, &mut confirmations).await;
        }
        self.freeze_time.since(since);
        let whole = confirmations.iter().all(Confirmation::stopped);
        let enforcers: Vec<_> = confirmations
            .iter()
            .map(|it| json!({"enforcer": it.enforcer, "reply": it.reply, "ms": it.ms}))
            .collect();
        recorder.keep(
            (record.outcome(Timestamp::now(), if whole { "confirmed" } else { "unconfirmed" }))
                .with("runs", confirmations.iter().map(|it| it.runs.len()).sum::<usize>())
                .with("steps", json!(steps(&confirmations, stored_ms)))
                .with("enforcers", enforcers),
        );
        SubmitResponse {
            confirmations: confirmations.into_iter().map(Into::into).collect(),
            stored_ms,
            store_error: stored.err().map(|error| format!("{error:#}")).unwrap_or_default(),
            in_ledger,
            roster: roster.iter().map(Into::into).collect(),
        }
    }

    /// A silent door can get its lease from the other replicas, so its silence counts only from when
    /// a majority had the order. Those replicas may also know enforcers that this one does not.
    async fn settle_with_peers(
        &self,
        order: &Order,
        since: Instant,
        stored: Option<(Instant, Vec<Enrolment>)>,
        roster: &mut Vec<Enrolment>,
        confirmations: &mut Vec<Confirmation>,
    ) {
        let Some((stored_at, known)) = stored else {
            let lapsed = confirmations.iter_mut().filter(|it| it.reply == Reply::Lapsed);
            return lapsed.for_each(|it| it.reply = Reply::Unconfirmed);
        };
        confirmations.retain(|it| it.reply != Reply::Lapsed);
        roster.extend(roster::beyond(roster, known));
        let mut open = roster.clone();
        open.retain(|enforcer| !confirmations.iter().any(|it| it.enforcer == enforcer.id));
        let later =
            fan_out::freeze(&self.node, &open, order, stored_at, self.term.longest_out()).await;
        let offset = ms_since(since) - ms_since(stored_at);
        confirmations.extend(later.into_iter().map(|it| Confirmation { ms: it.ms + offset, ..it }));
    }
}
