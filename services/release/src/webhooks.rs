//! Tells approvers what waits for them, as Standard Webhooks. A message is queued with its approval,
//! and tried until it is taken. It leaves out the arguments, which are for those with a key.

use std::{io, sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use redoubt_chassis::{
    config::Webhook,
    random_hex,
    web::{self, Io, Verifier},
};
use redoubt_model::{
    address::{Reach, classify},
    digest,
    host::Host,
};
use serde_json::json;
use sqlx::PgConnection;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{sleep, timeout},
};
use tonic::Status;

use crate::{admission::Release, approvals::Stored, database::bounded};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const SEND_LIMIT: Duration = Duration::from_secs(10);
/// The pauses between them double from a second, so these span over an hour.
const MAX_ATTEMPTS: i32 = 13;

/// Each webhook has a loop of its own, so that a dead one delays no other.
pub fn start(release: &Arc<Release>) -> anyhow::Result<()> {
    for webhook in release.node.config.webhooks.clone() {
        let (release, verifier) = (release.clone(), Verifier::new(&release.node.config)?);
        tokio::spawn(async move {
            loop {
                if !release.send_next(&webhook, &verifier).await.unwrap_or(false) {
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
    async fn send_next(&self, webhook: &Webhook, verifier: &Verifier) -> Result<bool, Status> {
        let take = sqlx::query_as::<_, (String, String, i32)>(
            "UPDATE release.notices SET attempts = attempts + 1, due = now() + interval '20 seconds'
             WHERE id = (SELECT id FROM release.notices WHERE webhook = $1 AND due <= now() ORDER BY due LIMIT 1 FOR UPDATE SKIP LOCKED)
             RETURNING id, body, attempts",
        );
        let taken =
            bounded(take.bind(digest(webhook.url.to_string())).fetch_optional(&self.pool)).await?;
        let Some((id, body, attempts)) = taken else { return Ok(false) };
        let sent = timeout(SEND_LIMIT, self.post(webhook, verifier, &id, &body))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        if let Err(error) = &sent {
            tracing::warn!(
                "the webhook at {} did not take {id} (attempt {attempts} of {MAX_ATTEMPTS}): {error}",
                webhook.url.host
            );
        }
        let next = match sent {
            Err(_) if attempts < MAX_ATTEMPTS => {
                "UPDATE release.notices SET due = now() + 2 ^ (attempts - 1) * interval '1 second' WHERE id = $1"
            }
            _ => "DELETE FROM release.notices WHERE id = $1",
        };
        bounded(sqlx::query(next).bind(&id).execute(&self.pool)).await.map(|_| true)
    }

    async fn post(
        &self,
        Webhook { url, secret, .. }: &Webhook,
        verifier: &Verifier,
        id: &str,
        body: &str,
    ) -> io::Result<()> {
        let place = format!("{}:{}", url.host, url.port);
        let is_inside = matches!(url.host, Host::Address(it) if classify(it) != Reach::Public);
        let proxy = self.node.config.upstream_proxy.as_ref().filter(|_| url.secure && !is_inside);
        let mut stream = TcpStream::connect(proxy.map_or(&place, |it| &it.address)).await?;
        if let Some(proxy) = proxy {
            proxy.tunnel(&mut stream, &place).await?;
        }
        let mut stream: Box<dyn Io> = match url.secure {
            true => Box::new(verifier.secure(stream, &url.host, false).await?),
            false => Box::new(stream),
        };
        let now = jiff::Timestamp::now().as_second();
        let signed = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, &secret.0),
            format!("{id}.{now}.{body}").as_bytes(),
        );
        let request = format!(
            "POST {} HTTP/1.1\r\nhost: {}\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\
             webhook-id: {id}\r\nwebhook-timestamp: {now}\r\nwebhook-signature: v1,{}\r\n\r\n{body}",
            url.target,
            url.authority(),
            body.len(),
            BASE64_STANDARD.encode(signed)
        );
        stream.write_all(request.as_bytes()).await?;
        stream.flush().await?;
        match web::read_status(&mut stream).await? {
            200..300 => Ok(()),
            status => Err(io::Error::other(format!("it answered {status}"))),
        }
    }
}
