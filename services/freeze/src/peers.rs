//! The other replicas. There is no leader: each pulls from the others what it lacks, and the one that
//! is given an order pushes it until a majority has it.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use redoubt_chassis::{Node, files, order_journal::OrderJournal, roster::Enrolment, within};
use redoubt_model::{
    freeze::{Listing, Order, majority},
    identity::Service,
};
use redoubt_proto::{
    LARGE_MESSAGE_BYTES, SignedOrder, SyncRequest, SyncResponse, freeze_client::FreezeClient,
};
use tokio::task::block_in_place;
use tonic::{Status, transport::Channel};

use crate::{keeper::Keeper, roster};

const CALL_LIMIT: Duration = Duration::from_secs(2);

pub struct Peers {
    channels: Vec<Channel>,
    /// On disk for as long as this replica may lack an order that it once said it had stored.
    unmerged_mark: PathBuf,
    merged: AtomicBool,
}

impl Peers {
    pub fn open(node: &Node) -> Result<Self> {
        let mut others = node.config.addresses(&node.home, Service::Freeze);
        let count = others.len();
        others.retain(|address| count > 1 && *address != node.address);
        ensure!(others.len() + 1 == count, "serve.freeze.address must be one of addresses.freeze");
        let unmerged_mark = node.state().join(crate::UNMERGED_FILE);
        if count > 1 && !OrderJournal::is_whole(node) {
            files::replace(&unmerged_mark, "")?;
            OrderJournal::salvage(node)?;
        }
        Ok(Self {
            channels: others.into_iter().map(|at| node.channel_at(Service::Freeze, at)).collect(),
            merged: AtomicBool::new(count == 1 || !unmerged_mark.exists()),
            unmerged_mark,
        })
    }

    /// This one included.
    pub fn replicas(&self) -> usize {
        self.channels.len() + 1
    }

    pub fn has_merged(&self) -> bool {
        self.merged.load(SeqCst)
    }
}

async fn sync(peer: &Channel, request: SyncRequest) -> Result<SyncResponse, Status> {
    let mut peer = FreezeClient::new(peer.clone()).max_decoding_message_size(LARGE_MESSAGE_BYTES);
    within(CALL_LIMIT, peer.sync(request)).await
}

/// The answers of the first `needed` that succeed.
async fn first<T>(
    needed: usize,
    calls: impl Iterator<Item = impl Future<Output = Result<T>>>,
) -> Result<Vec<T>> {
    let (mut calls, mut answers) = (FuturesUnordered::from_iter(calls), Vec::new());
    let mut failure = anyhow!("too few replicas");
    while answers.len() < needed {
        match calls.next().await {
            Some(Ok(answer)) => answers.push(answer),
            Some(Err(error)) => failure = error,
            None => return Err(failure),
        }
    }
    Ok(answers)
}

fn in_own_words(status: Status) -> anyhow::Error {
    anyhow!(status.message().to_owned())
}

impl Keeper {
    /// Takes in what one peer has, and gives its roster.
    async fn pull(&self, peer: &Channel) -> Result<Vec<Enrolment>> {
        let mut listing = Listing::default();
        loop {
            let (request, version) = {
                let orders = self.orders.read();
                let (digest, inventory) = (orders.digest().to_owned(), orders.inventory(&listing));
                let inventory = inventory.map(Into::into);
                (SyncRequest { digest, inventory, offered: Vec::new() }, orders.version())
            };
            let answer = sync(peer, request).await.map_err(in_own_words)?;
            if !answer.orders.is_empty() {
                let (accepted, lacks_restriction) =
                    block_in_place(|| self.accept_from(Service::Freeze, &answer.orders));
                self.store(accepted).await?;
                ensure!(!lacks_restriction, "a replica has an order that cannot be verified here");
            }
            if answer.compared {
                return Ok(Enrolment::read_all(&answer.roster));
            }
            let has_learnt = self.orders.read().version() > version;
            ensure!(
                listing.widen(answer.unlisted) || has_learnt,
                "a replica's orders are all refused"
            );
        }
    }

    /// Afterwards this replica has every order that a majority had stored.
    pub async fn catch_up(&self) -> Result<()> {
        ensure!(self.peers.has_merged(), "this replica has yet to merge the others' journals");
        let pulls = self.peers.channels.iter().map(|peer| self.pull(peer));
        let pulled = first(majority(self.peers.replicas()) - 1, pulls).await;
        pulled.map(drop).context("no majority of the freeze replicas answers")
    }

    /// Resolves once a majority has journalled the order, with the enforcers that those replicas
    /// know. Each enforcer with a lease is among them.
    pub async fn store_in_majority(self: &Arc<Self>, order: &Order) -> Result<Vec<Enrolment>> {
        let (replicas, offered) = (self.peers.replicas(), vec![SignedOrder::from(order)]);
        let peers = self.peers.channels.iter().cloned().map(|peer| {
            let request = SyncRequest { offered: offered.clone(), ..SyncRequest::default() };
            tokio::spawn(async move {
                Ok(Enrolment::read_all(&sync(&peer, request).await.map_err(in_own_words)?.roster))
            })
        });
        let (keeper, order) = (self.clone(), order.clone());
        let own = tokio::spawn(async move {
            keeper.journal.keep(vec![order]).await.map(|()| keeper.roster.all())
        });
        // In tasks, so that those not waited for still finish.
        let writes = peers.chain([own]).map(async |write| write.await?);
        let rosters = first(majority(replicas), writes).await;
        let rosters = match replicas {
            1 => rosters,
            _ => rosters.context(format!(
                "fewer than {} of {replicas} replicas have it",
                majority(replicas)
            )),
        };
        Ok(rosters?.concat())
    }

    pub async fn answer_peer(&self, request: SyncRequest) -> Result<SyncResponse> {
        if !request.offered.is_empty() {
            let (accepted, _) = self.accept_from(Service::Freeze, &request.offered);
            ensure!(accepted.len() == request.offered.len(), "a replica refuses the order");
            self.store(accepted).await?;
        }
        let inventory = request.inventory.map(Into::into);
        let difference = self.compare(&request.digest, inventory).await?;
        Ok(SyncResponse {
            compared: difference.is_whole,
            orders: difference.missing.iter().map(Into::into).collect(),
            unlisted: difference.unlisted.into_iter().collect(),
            roster: self.roster.all().iter().map(Into::into).collect(),
        })
    }

    /// An order that this replica lost is with at least one of any majority of the others.
    async fn merge(&self) -> Result<()> {
        let pulls = self.peers.channels.iter().map(|peer| self.pull(peer));
        let rosters = first(majority(self.peers.replicas()), pulls).await?;
        for enrolment in roster::beyond(&self.roster.all(), rosters.concat()) {
            self.roster.enrol(enrolment).await?;
        }
        std::fs::remove_file(&self.peers.unmerged_mark)?;
        self.peers.merged.store(true, SeqCst);
        Ok(())
    }

    pub async fn follow_peers(self: Arc<Self>) {
        let pause = self.term.granted / 4;
        if !self.peers.has_merged() {
            tracing::warn!(
                "with no whole journal, this replica grants nothing until it has merged the others'"
            );
            while self.merge().await.is_err() {
                tokio::time::sleep(pause).await;
            }
        }
        self.node.set_ready(true).await;
        let follow = async |peer| loop {
            let _ = self.pull(peer).await;
            tokio::time::sleep(pause).await;
        };
        join_all(self.peers.channels.iter().map(follow)).await;
    }
}
