//! Sends a freeze by every route at once: to `freeze`, and straight to each enforcer.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream::FuturesUnordered};
use redoubt_chassis::{keys, ms_since, orders, roster::Enrolment, within};
use redoubt_model::{
    freeze::{Confirmation, OrderId, Reply, Terms, counts_as_stopped_after},
    identity::Service,
    scope::Scope,
};
use redoubt_proto::{SignedOrder, SubmitResponse, freeze_client::FreezeClient};
use tonic::{Code, Status};

use super::kept;
use crate::{client::Client, print};

const DIRECT_LIMIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Sent {
    pub id: OrderId,
    /// Since the command started, as every time here is.
    pub ms: f64,
    pub confirmations: Vec<Confirmation>,
    /// When `freeze` had journalled it; if it has not, `unstored` says why.
    pub stored_ms: Option<f64>,
    pub unstored: String,
    pub in_ledger: bool,
    /// The interlocks whose whole scope it covers.
    pub devices: Vec<String>,
}

impl Sent {
    pub fn is_whole(&self) -> bool {
        self.stored_ms.is_some() && self.confirmations.iter().all(Confirmation::stopped)
    }

    pub fn releases(&self) -> BTreeSet<&String> {
        self.confirmations.iter().flat_map(|confirmation| &confirmation.releases).collect()
    }

    pub fn matched_nothing(&self) -> bool {
        self.runs().is_empty() && self.releases().is_empty() && self.devices.is_empty()
    }

    pub fn runs(&self) -> BTreeSet<&String> {
        self.confirmations.iter().flat_map(|confirmation| &confirmation.runs).collect()
    }
}

/// `freeze` answers once the last silent door's lease has run out. Every replica is asked, and
/// the first that has the order stored speaks for all.
pub async fn submit(client: &Client, order: SignedOrder) -> Result<SubmitResponse, Status> {
    let silence = counts_as_stopped_after(Service::Egress, client.lease()).unwrap_or_default();
    let replicas = client.channels(Service::Freeze);
    let for_majority = if replicas.len() > 1 { DIRECT_LIMIT } else { Duration::ZERO };
    let limit = silence.max(DIRECT_LIMIT) + for_majority + Duration::from_secs(1);
    let ask = async |replica| within(limit, FreezeClient::new(replica).submit(order.clone())).await;
    let mut answers: FuturesUnordered<_> = replicas.into_iter().map(ask).collect();
    let mut best = Err(Status::unavailable("there is no replica to ask"));
    while let Some(answer) = answers.next().await {
        match (&best, &answer) {
            (_, Ok(stored)) if stored.stored_ms.is_some() => return answer,
            (Ok(_), Err(_)) => {}
            (Err(refusal), Err(_)) if refusal.code() == Code::PermissionDenied => {}
            _ => best = answer,
        }
    }
    best
}

/// What each enforcer answered to the CLI itself.
type Direct = Vec<(Confirmation, Code)>;

/// The answer of `freeze` and when it came, and the enforcers' own.
async fn by_every_route(
    client: &Client,
    order: &SignedOrder,
    scope: &Scope,
    started: Instant,
) -> (Result<SubmitResponse, Status>, f64, Direct) {
    let deliver = async |to: Enrolment| {
        let channel = client.channel_at(to.service, to.for_people());
        to.deliver(channel, order.clone(), started, DIRECT_LIMIT).await
    };
    let mut pending: FuturesUnordered<_> =
        kept::roster(client).into_iter().filter(|it| it.must_confirm(scope)).map(deliver).collect();
    let (mut submitting, mut direct) = (std::pin::pin!(submit(client, order.clone())), Vec::new());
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
    (answer, answered_ms, direct)
}

impl Sent {
    /// `freeze` counts from when it got the order. That moment is taken as late as it can have been,
    /// so that no step looks quicker than it was.
    fn take_answer(&mut self, answer: SubmitResponse, answered_ms: f64) -> Result<()> {
        let times = answer.confirmations.iter().map(|it| it.ms).chain(answer.stored_ms);
        let received_ms = (answered_ms - times.fold(0.0, f64::max)).max(0.0);
        let since_start = |ms: f64| ((received_ms + ms) * 1000.0).round() / 1000.0;
        for confirmation in answer.confirmations {
            let confirmation = Confirmation::try_from(confirmation).map_err(anyhow::Error::msg)?;
            self.confirmations
                .push(Confirmation { ms: since_start(confirmation.ms), ..confirmation });
        }
        (self.stored_ms, self.in_ledger) = (answer.stored_ms.map(since_start), answer.in_ledger);
        self.unstored =
            format!("it enforces the order, but could not journal it: {}", answer.store_error);
        Ok(())
    }

    /// Of an enforcer's two answers, its first confirmation counts. The roster of `freeze` outranks
    /// the cached one.
    fn take_direct(&mut self, direct: Confirmation) {
        let Some(known) = self.confirmations.iter_mut().find(|it| it.enforcer == direct.enforcer)
        else {
            self.confirmations.extend(self.stored_ms.is_none().then_some(direct));
            return;
        };
        if direct.reply == Reply::Confirmed
            && (known.reply != Reply::Confirmed || direct.ms < known.ms)
        {
            let runs = [direct.runs, std::mem::take(&mut known.runs)].concat();
            *known = Confirmation { runs, ..direct };
        }
    }
}

fn is_enforced(direct: &Direct) -> bool {
    direct.iter().any(|(_, code)| matches!(code, Code::Ok | Code::Aborted | Code::DataLoss))
}

/// Why the order was refused, if anyone did refuse it.
fn refusal<'a>(status: &'a Status, direct: &'a Direct) -> Option<&'a str> {
    let answers = direct.iter().map(|(it, code)| (*code, it.error.as_deref().unwrap_or_default()));
    let mut answers = [(status.code(), status.message())].into_iter().chain(answers);
    answers.find(|(code, _)| *code == Code::PermissionDenied).map(|(_, reason)| reason)
}

pub fn devices_under(client: &Client, frozen: &Scope) -> Vec<String> {
    let roster = kept::roster(client).into_iter();
    roster
        .filter(|it| it.scope.as_ref().is_some_and(|own| frozen.covers(own)))
        .map(|it| it.id)
        .collect()
}

/// An error means that no service has the order.
pub async fn send(client: &Client, order: SignedOrder, started: Instant) -> Result<Sent> {
    let id = orders::id_of(&order.jwt);
    let scope = keys::unverified::<Terms>(&order.jwt)?.scope;
    let keeping = kept::keep(client, &id, &order);
    let (answer, answered_ms, direct) = by_every_route(client, &order, &scope, started).await;
    let mut sent = Sent { id, ms: ms_since(started), ..Sent::default() };
    let kept = keeping.await?;
    match answer {
        Ok(answer) => {
            kept::remember_roster(client, &answer.roster);
            sent.take_answer(answer, answered_ms)?;
        }
        Err(status) if is_enforced(&direct) => sent.unstored = status.message().to_owned(),
        Err(status) => {
            if let Some(reason) = refusal(&status, &direct) {
                kept::forget(client, &sent.id);
                bail!("nothing is frozen, since the order was refused: {reason}");
            }
            let unheard = format!("no service has confirmed the order ({})", status.message());
            kept.with_context(|| format!("{unheard}, and it could not be kept"))?;
            bail!(
                "{unheard}.\nA runner that is down or hung has ended its runs, and doors with no lease \
                 hold everything. The order is kept as {}, and takes effect {}",
                sent.id,
                if client.home.is_remote() {
                    "once this CLI reaches freeze: run `redoubt status` then. If only your own network is down, NOTHING HAS STOPPED"
                } else {
                    "at the next `redoubt up`"
                }
            );
        }
    }
    sent.devices = devices_under(client, &scope);
    direct.into_iter().for_each(|(confirmation, _)| sent.take_direct(confirmation));
    if sent.stored_ms.is_some() {
        kept::forget(client, &sent.id);
    } else if let Err(error) = kept {
        print::note(&format!("the order is not kept for resending: {error:#}"));
    }
    Ok(sent)
}
