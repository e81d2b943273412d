//! Renews a running service's certificate, with a new key each time.

use std::time::Duration;

use anyhow::Result;
use redoubt_model::identity::Service;
use redoubt_proto::{CertifyRequest, release_client::ReleaseClient};

use crate::{
    Node,
    certificate::{Identity, NewKey},
};

/// Timers stop while a machine sleeps, so the clock is read often.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const CALL_LIMIT: Duration = Duration::from_secs(10);

async fn renew(node: &Node) -> Result<Identity> {
    // `redoubt up` or `setup` may have done it.
    if let Ok(stored) = Identity::load(&node.home, node.service)
        && !stored.is_due()
    {
        return Ok(stored);
    }
    let key = NewKey::generate()?;
    let request = CertifyRequest { public_key: key.public(), host: None };
    let certify = |channel, request| async { ReleaseClient::new(channel).certify(request).await };
    let pem =
        key.with(&node.replicas(Service::Release).send(CALL_LIMIT, &request, certify).await?.pem);
    let identity = Identity::parse(node.service, &pem)?;
    if let Err(error) = Identity::save(&node.home, node.service, &pem) {
        tracing::error!("the new certificate is in memory only: {error:#}");
    }
    Ok(identity)
}

pub(crate) async fn renew_for_ever(node: &Node) {
    let mut failures = 0u32;
    loop {
        tokio::time::sleep(LOOK_INTERVAL * (1 + failures.min(60))).await;
        if !node.presented.0.read().is_due() {
            continue;
        }
        match renew(node).await {
            Ok(identity) => {
                tracing::info!("the certificate is renewed until {}", identity.expires);
                // With clocks far apart a new one can be due at once, which must not make a flood.
                failures = if identity.is_due() { 60 } else { 0 };
                *node.presented.0.write() = identity;
            }
            Err(error) => {
                let expires = node.presented.0.read().expires;
                tracing::warn!("the certificate ends at {expires}, and is not renewed: {error:#}");
                failures = failures.saturating_add(1);
            }
        }
    }
}

/// Resolves when this service's certificate is revoked and a good one is on its disk. The connections that
/// it has made are of no more use then.
pub(crate) async fn until_replaced(node: &Node) {
    let first = node.presented.0.read().generation;
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        let least = node.trust.certificates.generation(node.service);
        // It may be cut off before it hears of the revocation.
        let load = || Identity::load(&node.home, node.service);
        if load().is_ok_and(|stored| stored.generation > first && stored.generation >= least) {
            return;
        }
    }
}
