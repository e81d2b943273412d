//! Sends a freeze by every route at once: to `freeze`, and straight to each enforcer.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use futures::{StreamExt, stream::FuturesUnordered};
use redoubt_chassis::{ms_since, orders, within};
use redoubt_model::{
    freeze::{Confirmation, OrderId, Reply, counts_as_stopped_after},
    identity::Service,
};
use redoubt_proto::{SignedOrder, SubmitResponse};
use tonic::{Code, Status};

use super::kept;
use crate::{client::Client, print};

const DIRECT_LIMIT: Duration = Duration::from_secs(3);

pub struct Sent {
    pub id: OrderId,
    /// Since the command started, as every time here is.
    pub ms: f64,
    pub confirmations: Vec<Confirmation>,
    /// When `freeze` had journalled it; if it has not, `unstored` says why.
    pub stored_ms: Option<f64>,
    pub unstored: String,
    pub in_ledger: bool,
}

impl Sent {
    pub fn is_whole(&self) -> bool {
        self.stored_ms.is_some() && self.confirmations.iter().all(Confirmation::stopped)
    }

    pub fn runs(&self) -> BTreeSet<&String> {
        self.confirmations.iter().flat_map(|confirmation| &confirmation.runs).collect()
    }
}

/// `freeze` answers once the last silent door's lease has run out.
pub async fn submit(client: &Client, order: SignedOrder) -> Result<SubmitResponse, Status> {
    let silence =
        counts_as_stopped_after(Service::Egress, client.config.lease.0).unwrap_or_default();
    within(silence.max(DIRECT_LIMIT) + Duration::from_secs(1), client.freeze().submit(order)).await
}

/// An error means that nobody has the order.
pub async fn send(client: &Client, order: SignedOrder, started: Instant) -> Result<Sent> {
    let (id, roster) = (orders::id_of(&order.jwt), kept::roster(client));
    let deliver = |to: &'_ orders::Enrolment| {
        let (to, order) = (to.clone(), order.clone());
        async move {
            to.deliver(
                client.channel_at(to.service, to.address.clone().into()),
                order,
                started,
                DIRECT_LIMIT,
            )
            .await
        }
    };
    let (mut pending, mut direct): (FuturesUnordered<_>, Vec<(Confirmation, Code)>) =
        (roster.iter().map(deliver).collect(), Vec::new());
    let keeping = kept::keep(client, &id, &order);
    let mut submitting = std::pin::pin!(submit(client, order.clone()));
    let answer = loop {
        tokio::select! {
            biased;
            answer = &mut submitting => break answer,
            Some(delivered) = pending.next() => direct.push(delivered),
        }
    };
    let answered_ms = ms_since(started);
    // An enforcer that `freeze` has answered for is not waited for again.
    if answer.as_ref().is_err_and(|status| status.code() != Code::PermissionDenied) {
        direct.extend(pending.collect::<Vec<_>>().await);
    }
    let mut sent = Sent {
        id,
        ms: ms_since(started),
        confirmations: Vec::new(),
        stored_ms: None,
        unstored: String::new(),
        in_ledger: false,
    };
    let kept = keeping.await?;

    match answer {
        Ok(answer) => {
            kept::remember_roster(client, &answer.roster);
            // `freeze` counts from when it got the order, which was no later than this.
            let latest = answer
                .confirmations
                .iter()
                .map(|it| it.ms)
                .chain(answer.stored_ms)
                .fold(0.0, f64::max);
            let since_start =
                |ms: f64| ((ms + (answered_ms - latest).max(0.0)) * 1000.0).round() / 1000.0;
            let confirmations = answer
                .confirmations
                .into_iter()
                .map(|it| Confirmation::try_from(it).map_err(anyhow::Error::msg));
            sent.confirmations = confirmations
                .map(|it| it.map(|it| Confirmation { ms: since_start(it.ms), ..it }))
                .collect::<Result<_>>()?;
            (sent.stored_ms, sent.in_ledger) =
                (answer.stored_ms.map(since_start), answer.in_ledger);
            sent.unstored =
                format!("it enforces the order, but could not journal it: {}", answer.store_error);
        }
        Err(status) => {
            let unheard = direct
                .iter()
                .all(|(_, code)| !matches!(code, Code::Ok | Code::Aborted | Code::DataLoss));
            let refusal = direct
                .iter()
                .find(|(_, code)| *code == Code::PermissionDenied)
                .and_then(|(it, _)| it.error.clone());
            let refusal = (status.code() == Code::PermissionDenied)
                .then(|| status.message().to_owned())
                .or(refusal);
            match (unheard, refusal, &kept) {
                (true, Some(reason), _) => {
                    kept::forget(client, &sent.id);
                    bail!("nothing is frozen, since the order was refused: {reason}")
                }
                (true, None, Ok(())) => bail!(
                    "no service has confirmed the order: {}.\nA runner that is down or hung has ended its runs, and doors \
                     with no lease hold everything. The order is kept as {}, and takes effect at the next `redoubt up`",
                    status.message(),
                    sent.id
                ),
                (true, None, Err(error)) => bail!(
                    "no service has confirmed the order ({}), and {error:#}",
                    status.message()
                ),
                (false, ..) => sent.unstored = status.message().to_owned(),
            }
        }
    }
    for (confirmation, _) in direct {
        match sent.confirmations.iter_mut().find(|known| known.enforcer == confirmation.enforcer) {
            Some(known)
                if confirmation.reply == Reply::Confirmed
                    && (known.reply != Reply::Confirmed || confirmation.ms < known.ms) =>
            {
                *known = Confirmation {
                    runs: [confirmation.runs, std::mem::take(&mut known.runs)].concat(),
                    ..confirmation
                };
            }
            None if sent.stored_ms.is_none() => sent.confirmations.push(confirmation),
            _ => {}
        }
    }
    match kept {
        _ if sent.stored_ms.is_some() => kept::forget(client, &sent.id),
        Err(error) => print::note(&format!("the order is not kept for resending: {error:#}")),
        Ok(()) => {}
    }
    Ok(sent)
}
