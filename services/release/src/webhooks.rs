//! Tells approvers what waits for them, as Standard Webhooks. A message is queued with its approval,
//! and tried until it is taken. It leaves out the arguments, which are for those with a key.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::{
    config::Webhook,
    random_hex,
    webhook::{MAX_ATTEMPTS, Sender},
};
use redoubt_model::digest;
use serde_json::json;
use sqlx::PgConnection;
use tokio::time::sleep;
use tonic::Status;

use crate::{admission::Release, approvals::Stored, database::bounded};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Each webhook has a loop of its own, so that a dead one delays no other.
pub fn start(release: &Arc<Release>) -> anyhow::Result<()> {
    for webhook in release.node.config.webhooks.clone() {
        let (release, sender) = (release.clone(), Sender::new(&release.node.config)?);
        tokio::spawn(async move {
            loop {
                if !release.send_next(&webhook, &sender).await.unwrap_or(false) {
                    sleep(LOOK_INTERVAL).await;
                }
            }
        });
    }
    Ok(())
}

impl Release {
    pub async fn queue_notices(
        &self,
        change: &mut PgConnection,
        Stored { approval: it, run, .. }: &Stored,
    ) -> Result<(), Status> {
        let data = json!({
            "id": it.id, "run": it.run, "scope": it.scope, "kind": it.kind, "target": it.target, "reason": it.reason,
            "launched_by": it.launched_by, "expires": it.expires, "deployment": self.node.trust.deployment,
        });
        let body = json!({ "type": "approval.pending", "timestamp": it.created, "data": data })
            .to_string();
        for webhook in self
            .node
            .config
            .webhooks
            .iter()
            .filter(|it| it.scope.iter().all(|own| own.covers(&run.scope)))
        {
            let insert =
                sqlx::query("INSERT INTO release.notices (id, webhook, body) VALUES ($1, $2, $3)");
            let insert = insert
                .bind(format!("msg_{}", random_hex(12)))
                .bind(digest(webhook.url.to_string()))
                .bind(&body);
            bounded(insert.execute(&mut *change)).await?;
        }
        Ok(())
    }

    /// Whether there was one to send.
    async fn send_next(&self, webhook: &Webhook, sender: &Sender) -> Result<bool, Status> {
        let take = sqlx::query_as::<_, (String, String, i32)>(
            "UPDATE release.notices SET attempts = attempts + 1, due = now() + interval '20 seconds'
             WHERE id = (SELECT id FROM release.notices WHERE webhook = $1 AND due <= now() ORDER BY due LIMIT 1 FOR UPDATE SKIP LOCKED)
             RETURNING id, body, attempts",
        );
        let taken =
            bounded(take.bind(digest(webhook.url.to_string())).fetch_optional(&self.pool)).await?;
        let Some((id, body, attempts)) = taken else { return Ok(false) };
        let sent = sender.post(webhook, &id, &body).await;
        if let Err(error) = &sent {
            tracing::warn!(
                "the webhook at {} did not take {id} (attempt {attempts} of {MAX_ATTEMPTS}): {error}",
                webhook.url.host
            );
        }
        let next = match sent {
            Err(_) if attempts < MAX_ATTEMPTS as i32 => {
                "UPDATE release.notices SET due = now() + 2 ^ (attempts - 1) * interval '1 second' WHERE id = $1"
            }
            _ => "DELETE FROM release.notices WHERE id = $1",
        };
        bounded(sqlx::query(next).bind(&id).execute(&self.pool)).await.map(|_| true)
    }
}
