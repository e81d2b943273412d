//! The queue for human review. It is read from the ledger, and is nowhere else.

use std::collections::BTreeMap;

use redoubt_chassis::{access::Caller, feed::Entry};
use redoubt_model::{
    identity::{Person, Role},
    record::{Decision, Record, kind},
    scope::Scope,
    text::clip,
};
use redoubt_proto::{Alert, ReviewRequest};
use tonic::Status;

use crate::Monitor;

const MAX_PENDING: usize = 10_000;
const MAX_OTHERS: usize = 200;

fn row(Entry { index, record, .. }: &Entry) -> Alert {
    let text = |key: &str| record.detail.get(key).and_then(|it| it.as_str()).map(str::to_owned);
    let state = match (text("freeze"), text("error")) {
        _ if record.detail.get("observe") == Some(&true.into()) => "observed",
        _ if record.decision == Some(Decision::Pending) => "pending",
        (Some(_), _) => "frozen",
        (_, Some(_)) => "failed",
        _ => "alerted",
    };
    Alert {
        index: *index,
        time: record.time.to_string(),
        scope: record.scope.to_string(),
        run: record.run.clone().unwrap_or_default(),
        tripwire: record.target.clone(),
        state: state.into(),
        reason: Vec::from_iter(["reason", "error"].into_iter().filter_map(text))
            .join(". It did not freeze: "),
        freeze: text("freeze"),
        reviewed_by: None,
    }
}

fn reviewed(alert: Alert, by: &str) -> Alert {
    Alert { state: "reviewed".into(), reviewed_by: Some(by.into()), ..alert }
}

impl Monitor {
    /// From the record `from` on, oldest first.
    pub(crate) async fn alerts(
        &self,
        person: &Person,
        mut from: u64,
    ) -> Result<Vec<Alert>, Status> {
        let (mut pending, mut others) = (BTreeMap::new(), BTreeMap::new());
        loop {
            let page = self.feed.page(Some(from), &[kind::ALERT]).await?;
            for entry in page.entries.iter().filter(|it| person.sees(&it.record.scope)) {
                let alert = match entry.record.detail.get("reviews").and_then(|it| it.as_u64()) {
                    Some(index) => {
                        pending.remove(&index).map(|it| reviewed(it, &entry.record.actor))
                    }
                    None => Some(row(entry)),
                };
                let Some(alert) = alert else { continue };
                if alert.state != "pending" {
                    others.insert(alert.index, alert);
                } else if pending.len() < MAX_PENDING {
                    pending.insert(alert.index, alert);
                }
                if others.len() > MAX_OTHERS {
                    others.pop_first();
                }
            }
            if page.next >= page.size {
                pending.append(&mut others);
                return Ok(pending.into_values().collect());
            }
            from = page.next;
        }
    }

    /// It changes nothing but the queue: stopping a run, or thawing one, takes its own command.
    pub(crate) async fn review(
        &self,
        caller: &Caller,
        ReviewRequest { index, note }: ReviewRequest,
    ) -> Result<Alert, Status> {
        let found = self
            .alerts(&caller.person, index)
            .await?
            .into_iter()
            .find(|it| it.index == index && it.state == "pending");
        let alert = found.ok_or_else(|| Status::not_found("no alert in your scopes with that index waits for review; `redoubt monitor alerts` lists them"))?;
        let scope: Scope = alert.scope.parse().map_err(Status::data_loss)?;
        caller.require(&self.node, Role::Approver, &scope)?;
        let record = self
            .node
            .recorder
            .record(kind::ALERT, &alert.tripwire)
            .by(&caller.person.name, &scope)
            .allowed_as(Role::Approver);
        let record = Record { run: Some(alert.run.clone()), ..record }
            .with("reviews", index)
            .with("note", clip(&note, 1024));
        self.node
            .recorder
            .commit(record)
            .await
            .map_err(|error| Status::unavailable(format!("the review is not recorded: {error}")))?;
        Ok(reviewed(alert, &caller.person.name))
    }
}
