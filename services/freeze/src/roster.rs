//! Who must confirm a freeze. An enforcer stays on the roster until it is retired, or until another has
//! taken its address and its own lease has run out.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use redoubt_chassis::{Node, journal::Journal, roster::Enrolment};
use redoubt_model::freeze::counts_as_stopped_after;

/// A hung runner's sandboxes have ended by then.
const RUNNER_SILENCE: Duration = Duration::from_secs(6);

pub struct Roster {
    node: Arc<Node>,
    listed: RwLock<BTreeMap<String, Enrolment>>,
    journal: Mutex<Journal<Enrolment>>,
    /// When each last asked for a lease, and whether it refused the one before.
    renewed: Mutex<HashMap<String, (Instant, bool)>>,
    /// Any of them may have renewed just before.
    opened: Instant,
}

impl Roster {
    pub fn open(node: &Arc<Node>) -> Result<Arc<Self>> {
        let (journal, enrolments) =
            Journal::<Enrolment>::open_whole(&node.state().join("roster.journal"))?;
        Ok(Arc::new(Self {
            node: node.clone(),
            listed: RwLock::new(enrolments.into_iter().map(|it| (it.id.clone(), it)).collect()),
            journal: Mutex::new(journal),
            renewed: Mutex::default(),
            opened: Instant::now(),
        }))
    }

    pub fn all(&self) -> Vec<Enrolment> {
        let listed = self.listed.read();
        listed.values().filter(|it| !self.node.trust.is_retired(&it.id)).cloned().collect()
    }

    /// An enforcer is on the roster, durably, before its first lease.
    pub async fn enrol(self: &Arc<Self>, enrolment: Enrolment) -> Result<()> {
        if self.listed.read().get(&enrolment.id) == Some(&enrolment) {
            return Ok(());
        }
        let roster = self.clone();
        let write = move || {
            let mut journal = roster.journal.lock();
            journal.commit([&enrolment])?;
            roster.listed.write().insert(enrolment.id.clone(), enrolment);
            Ok(())
        };
        tokio::task::spawn_blocking(write).await?
    }

    /// For each request for a lease. `lease` is the longest that may be out.
    pub async fn renew(
        self: &Arc<Self>,
        enrolment: Enrolment,
        refuses: bool,
        lease: Duration,
    ) -> Result<()> {
        // First, so that it is either not dropped, or found to be missing and enrolled again.
        self.renewed.lock().insert(enrolment.id.clone(), (Instant::now(), refuses));
        self.enrol(enrolment.clone()).await?;
        let is_replaced = |old: &Enrolment| enrolment.may_succeed(old) && self.is_gone(old, lease);
        if self.listed.read().values().any(is_replaced) {
            self.listed.write().retain(|_, old| !is_replaced(old));
            let roster = self.clone();
            tokio::task::spawn_blocking(move || {
                let mut journal = roster.journal.lock();
                let listed = roster.listed.read().clone();
                journal.rewrite(listed.values()).inspect_err(|error| tracing::error!("{error:#}"))
            });
        }
        Ok(())
    }

    /// Whether it has been silent for so long that it holds no lease from this replica.
    fn is_gone(&self, enforcer: &Enrolment, lease: Duration) -> bool {
        let lapse = counts_as_stopped_after(enforcer.service, lease);
        let last = self.renewed.lock().get(&enforcer.id).map_or(self.opened, |it| it.0);
        last.elapsed() > lapse.unwrap_or(lease + RUNNER_SILENCE)
    }

    pub fn is_leased(&self, enforcer: &str, within: Duration) -> bool {
        self.renewed
            .lock()
            .get(enforcer)
            .is_some_and(|(at, refuses)| at.elapsed() < within && !refuses)
    }
}

/// Those of `others` that `known` does not have.
pub fn beyond(known: &[Enrolment], others: Vec<Enrolment>) -> Vec<Enrolment> {
    let new = others.into_iter().filter(|other| known.iter().all(|it| it.id != other.id));
    BTreeMap::from_iter(new.map(|it| (it.id.clone(), it))).into_values().collect()
}
