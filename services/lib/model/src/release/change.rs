//! Each way in which a name's releases can change, and when it is refused.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Alias, Entry, Opening, Plan, Rollout, Round, Stage};
use crate::freeze::OrderId;

const MAX_RELEASES: usize = 2000;
const MAX_ROUNDS: usize = 16;
pub enum Change {
    Submit(String, Entry),
    Sign(String),
    /// What it permits that the stable release does not, now that another one is stable.
    Grow(String, Vec<String>),
    Approve(String),
    Promote {
        version: String,
        plan: Plan,
        is_unattended: bool,
    },
    /// `None` closes it.
    Open(Option<Opening>),
    /// Opens a round, or goes on with the one that it is.
    Convene(String, Round),

    Contribute {
        version: String,
        parent: String,
        part: String,
    },
    CancelRound(String),
    MarkSafe(String),
    /// A person lets this trial go on.
    Advance(String),
    Resume,
    /// This trial has passed.
    Pass(String),
    /// With no version, whichever is being rolled out, or else the stable one.
    RollBack {
        version: Option<String>,
        reason: String,
    },
}

/// What a change needs to know of the world.
pub struct Context {
    pub by: String,
    pub now: Timestamp,
    pub ledger_size: u64,
    pub freezes: BTreeSet<OrderId>,
    pub nonce: String,
}

fn require(holds: bool, otherwise: impl Into<String>) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

impl Alias {
    fn edit(&mut self, version: &str, edit: impl FnOnce(&mut Entry)) {
        self.releases.get_mut(version).map(edit);
    }

    fn trial(&mut self, trial: &str, context: &Context) -> Result<&mut Rollout, String> {
        let rollout =
            self.rollout.as_mut().filter(|it| it.trial == trial).ok_or("that step is over")?;
        require(
            rollout.freezes == context.freezes,
            "a freeze has paused this rollout; `redoubt release resume` goes on with it",
        )?;
        Ok(rollout)
    }

    fn start_step(&mut self, version: String, plan: Plan, step: usize, context: Context) {
        self.was_rolled_back = false;
        let is_done = step == plan.steps.len() || self.stables.is_empty();
        let stage = match plan.steps.get(step).filter(|_| !is_done) {
            None => Stage::Stable,
            Some(it) if it.shadow => Stage::Shadow,
            Some(_) => Stage::Canary,
        };
        self.edit(&version, |it| it.stage = stage);
        if is_done {
            self.stables
                .last()
                .cloned()
                .inspect(|it| self.edit(it, |it| it.stage = Stage::Superseded));
            self.stables.push(version);
            return;
        }
        let Context { now, ledger_size, freezes, nonce, .. } = context;
        self.rollout = Some(Rollout {
            version,
            plan,
            step,
            trial: nonce,
            since: ledger_size,
            started: now,
            freezes,
            approved_by: None,
        });
    }

    fn roll_back(&mut self, version: Option<String>, reason: String) -> Result<String, String> {
        let current = self
            .rollout
            .as_ref()
            .map(|it| &it.version)
            .or(self.stables.last())
            .cloned()
            .ok_or("nothing of it has any traffic")?;
        // Two people who both mean the same release must not take back two.
        require(
            version.as_ref().map_or(!self.was_rolled_back, |it| *it == current),
            format!(
                "that is rolled back already, or never had traffic. To take back {current} too, name that version"
            ),
        )?;
        if self.rollout.take().is_none() {
            require(
                self.stables.len() > 1,
                "there is no earlier release to go back to; `redoubt release revoke` stops this one",
            )?;
            self.stables.pop();
            self.stables.last().cloned().inspect(|it| self.edit(it, |it| it.stage = Stage::Stable));
        }
        self.edit(&current, |it| (it.stage, it.reason) = (Stage::RolledBack, Some(reason)));
        self.safe.take_if(|it| *it == current);
        self.was_rolled_back = true;
        Ok(current)
    }

    /// Gives the version that it is about, if any. After an error, the state must be thrown away.
    pub fn apply(&mut self, change: Change, context: Context) -> Result<String, String> {
        match change {
            Change::Submit(version, entry) => {
                require(
                    !self.releases.contains_key(&version),
                    "that version is submitted already; give this one another",
                )?;
                require(
                    self.releases.len() < MAX_RELEASES,
                    "a name has at most 2,000 releases; go on under another",
                )?;
                let is_its_work = |round: Round| {
                    entry.lineage.as_ref().is_some_and(|it| {
                        it.parent == round.parent && round.parts().as_ref() == Ok(&it.participants)
                    })
                };
                require(
                    self.rounds.remove(&version).is_none_or(is_its_work),
                    "a round is making that version; give this one another",
                )?;
                self.releases
                    .insert(version.clone(), Entry { since: context.ledger_size, ..entry });
                Ok(version)
            }
            Change::Approve(version) => {
                require(
                    self.entry(&version)?.awaits_approval(),
                    "its permissions need no approval, or have it",
                )?;
                self.edit(&version, |it| it.approved_by = Some(context.by));
                Ok(version)
            }
            Change::Sign(version) => {
                // Its signer may again, in case the signature was not stored.
                let entry = self.entry(&version)?;
                require(
                    entry.stage == Stage::Candidate
                        || entry.stage == Stage::Research
                            && entry.signed_by.as_ref() == Some(&context.by),
                    "that is signed already",
                )?;
                self.edit(&version, |it| {
                    (it.stage, it.signed_by) = (Stage::Research, Some(context.by))
                });
                Ok(version)
            }
            Change::Grow(version, growth) => {
                self.edit(&version, |it| (it.growth, it.approved_by) = (growth, None));
                Ok(version)
            }
            Change::Open(opening) => {
                require(opening.is_some() || self.opening.is_some(), "it is not open")?;
                self.opening = opening;
                Ok(String::new())
            }
            Change::Convene(version, round) => {
                require(
                    !self.releases.contains_key(&version),
                    "that version is taken; give this one another",
                )?;
                require(
                    self.rounds.len() < MAX_ROUNDS || self.rounds.contains_key(&version),
                    "a name has at most 16 rounds at once; `redoubt candidate cancel` ends one",
                )?;
                let known = self.rounds.entry(version.clone()).or_insert(round.clone());
                require(
                    known.participants.keys().eq(round.participants.keys()),
                    "that round has other participants; name the same, or `redoubt candidate cancel` it",
                )?;
                (known.deadline, known.freezes) = (round.deadline, context.freezes);
                Ok(version)
            }
            Change::Contribute { version, parent, part } => {
                let round = self
                    .rounds
                    .get_mut(&version)
                    .filter(|it| it.parent == parent)
                    .ok_or("that round is over")?;
                round.expects(&context.by)?;
                round.participants.insert(context.by, Some(part));
                Ok(version)
            }
            Change::CancelRound(version) => {
                self.rounds.remove(&version).map(|_| version).ok_or("it has no such round".into())
            }
            Change::Promote { version, plan, is_unattended } => {
                let entry = self.entry(&version)?;
                require(
                    entry.stage == Stage::Research,
                    "only a release in research is promoted, and one that was rolled back never is; submit a new version",
                )?;
                require(
                    !entry.awaits_approval(),
                    "its permissions grew, and nobody has approved that; see `redoubt release approve`",
                )?;
                require(
                    self.rollout.is_none(),
                    "another release is being rolled out; wait for it, or roll it back",
                )?;
                require(
                    !is_unattended || self.is_made_of_the_stable(entry.lineage.as_ref()),
                    "another release has become stable since its job began",
                )?;
                plan.check()?;
                self.is_unattended = is_unattended;
                self.start_step(version.clone(), plan, 0, context);
                Ok(version)
            }
            Change::MarkSafe(version) => {
                let entry = self.entry(&version)?;
                require(
                    !matches!(entry.stage, Stage::Candidate | Stage::RolledBack)
                        && !entry.awaits_approval(),
                    "it is unsigned or was rolled back, or its permissions are not approved",
                )?;
                Ok(self.safe.insert(version).clone())
            }
            Change::Advance(trial) => {
                let rollout = self.trial(&trial, &context)?;
                require(rollout.awaits_approval(), "this step needs no approval, or has it")?;
                rollout.approved_by = Some(context.by);
                Ok(rollout.version.clone())
            }
            Change::Pass(trial) => {
                require(
                    !self.trial(&trial, &context)?.awaits_approval(),
                    "this step waits for a person",
                )?;
                let Rollout { version, plan, step, .. } =
                    self.rollout.take().ok_or("that step is over")?;
                self.start_step(version.clone(), plan, step + 1, context);
                Ok(version)
            }
            Change::Resume => {
                let paused = self.rollout.take().filter(|it| it.freezes != context.freezes);
                let Rollout { version, plan, step, .. } =
                    paused.ok_or("no rollout of it is paused")?;
                self.is_unattended = false;
                self.start_step(version.clone(), plan, step, context);
                Ok(version)
            }
            Change::RollBack { version, reason } => self.roll_back(version, reason),
        }
    }
}
