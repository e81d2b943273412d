//! Who must confirm a freeze.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use redoubt_chassis::{Node, journal::Journal, roster::Enrolment};

pub struct Roster {
    node: Arc<Node>,
    listed: RwLock<BTreeMap<String, Enrolment>>,
    journal: Mutex<Journal<Enrolment>>,
    renewed: Mutex<HashMap<String, Instant>>,
}

impl Roster {
    pub fn open(node: &Arc<Node>) -> Result<Arc<Self>> {
        let (journal, enrolments) = Journal::open_whole(&node.state().join("roster.journal"))?;
        let (listed, renewed) = Default::default();
        let roster = Self { node: node.clone(), journal: Mutex::new(journal), listed, renewed };
        enrolments.into_iter().for_each(|enrolment| roster.list(enrolment));
        Ok(Arc::new(roster))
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
            roster.list(enrolment);
            Ok(())
        };
        tokio::task::spawn_blocking(write).await?
    }

    fn list(&self, enrolment: Enrolment) {
        let mut listed = self.listed.write();
        listed.retain(|_, old| !old.is_same_as(&enrolment));
        listed.insert(enrolment.id.clone(), enrolment);
    }

    pub fn note_renewal(&self, enforcer: String) {
        self.renewed.lock().insert(enforcer, Instant::now());
    }

    pub fn has_renewed(&self, enforcer: &str, within: Duration) -> bool {
        self.renewed.lock().get(enforcer).is_some_and(|at| at.elapsed() < within)
    }
}

/// Those of `others` that `known` does not have.
pub fn beyond(known: &[Enrolment], others: Vec<Enrolment>) -> Vec<Enrolment> {
    let mut new: Vec<Enrolment> = Vec::new();
    for other in others {
        if !known.iter().chain(&new).any(|it| it.is_same_as(&other)) {
            new.push(other);
        }
    }
    new
}
