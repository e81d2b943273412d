//! Gathers what a run has used, for the summary at its end.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use futures::future::join_all;
use parking_lot::Mutex;
use redoubt_chassis::{replicas::Replicas, within};
use redoubt_model::profile::Profile;
use redoubt_proto::{RunUsage, UsageRequest, egress_client::EgressClient};
use tonic::transport::Channel;

const CALL_LIMIT: Duration = Duration::from_secs(2);

/// The replicas of `egress` that have carried a run's connections, each with since when.
#[derive(Default)]
pub struct UsedProxies(Mutex<BTreeMap<usize, (Channel, Instant)>>);

impl UsedProxies {
    pub fn note(&self, replicas: &Replicas) {
        if let Some((place, channel)) = replicas.current() {
            self.0.lock().entry(place).or_insert_with(|| (channel, Instant::now()));
        }
    }

    /// A run that made no connection costs no call.
    pub async fn take_usage(&self, token: &str) -> RunUsage {
        let used = std::mem::take(&mut *self.0.lock());
        let ask = async |(channel, since): (Channel, Instant)| {
            let request =
                UsageRequest { token: token.into(), since_ms: since.elapsed().as_millis() as u64 };
            let answer = within(CALL_LIMIT, EgressClient::new(channel).take_usage(request)).await;
            answer.unwrap_or(RunUsage { is_partial: true, ..RunUsage::default() })
        };
        join_all(used.into_values().map(ask)).await.into_iter().fold(RunUsage::default(), add)
    }
}

fn add(mut sum: RunUsage, part: RunUsage) -> RunUsage {
    for (host, count) in part.hosts {
        *sum.hosts.entry(host).or_default() += count;
    }
    for (host, count) in part.failures {
        *sum.failures.entry(host).or_default() += count;
    }
    sum.model_calls += part.model_calls;
    sum.tokens = sum.tokens.saturating_add(part.tokens);
    sum.cost_nano_usd = sum.cost_nano_usd.saturating_add(part.cost_nano_usd);
    sum.estimated_nano_usd = sum.estimated_nano_usd.saturating_add(part.estimated_nano_usd);
    sum.unlisted_models.extend(part.unlisted_models);
    sum.secrets.extend(part.secrets);
    sum.is_partial |= part.is_partial;
    sum
}

/// By the names that the workload knows them by. None is named unless all that was sent is known.
pub fn unused_secrets(profile: &Profile, usage: &RunUsage) -> Vec<String> {
    let unused = profile.egress.iter().filter_map(|grant| {
        let secret = grant
            .secret
            .as_ref()
            .filter(|own| !usage.is_partial && !usage.secrets.contains(own))?;
        Some(grant.secret_env.as_ref().unwrap_or(secret).clone())
    });
    Vec::from_iter(BTreeSet::from_iter(unused))
}
