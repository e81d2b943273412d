//! What a door keeps for each run, whichever of its tokens a connection has shown.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use redoubt_model::{freeze::Verdict, token::RunToken};
use tokio::sync::Semaphore;

use crate::{
    Caller,
    budget::{Purse, Till},
};

/// Past this many, those that no connection is using are forgotten.
const MAX_IDLE_TOKENS: usize = 4096;
const FORGET_AFTER: Duration = Duration::from_secs(30);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How many crossings may have their whole arguments in memory for an approver.
const MAX_HELD: usize = 32;
/// One HTTP/2 connection can open many crossings, and each takes a socket.
const MAX_OPEN: usize = 2048;
/// A run's share of the queue for the ledger, so that a flood waits behind itself.
const MAX_RECORDING: usize = 64;
/// Of the bodies that a door has read whole, and has yet to send on.
const MAX_BODY_BYTES: usize = 128 << 20;

/// Its turns at what is costly, so that one run cannot take every core or all memory.
pub(crate) struct Run {
    pub evaluating: Arc<Semaphore>,
    pub showing: Semaphore,
    pub open: Arc<Semaphore>,
    pub recording: Semaphore,
    pub bodies: Arc<Semaphore>,
    pub purse: Arc<Purse>,
    /// The token that expires last: its id, its expiry, and itself.
    newest: Mutex<(String, Option<i64>, Arc<str>)>,
}

impl Run {
    /// The latest renewal of a token, if this door has been shown one.
    pub fn renewal_of(&self, token: &RunToken) -> Option<Arc<str>> {
        let (id, expires, jwt) = &*self.newest.lock();
        (*id == token.jti && *expires > token.expires).then(|| jwt.clone())
    }
}

#[derive(Default)]
pub(crate) struct Runs {
    /// Each lasts for as long as anything acts for it.
    by_id: HashMap<String, Weak<Run>>,
    /// Saves verifying a token and parsing its profile for each connection. Each has since when it has
    /// been found unneeded.
    by_token: HashMap<String, (Caller, Option<Instant>)>,
    swept: Option<Instant>,
}

impl Runs {
    pub fn recall(&mut self, jwt: &str) -> Option<Caller> {
        let (caller, unneeded) = self.by_token.get_mut(jwt)?;
        *unneeded = None;
        Some(caller.clone())
    }

    pub fn callers(&self) -> impl Iterator<Item = &Caller> {
        self.by_token.values().map(|it| &it.0)
    }

    /// The run of a token that has been verified.
    pub fn of(&mut self, token: &RunToken, jwt: &Arc<str>, till: &Arc<Till>) -> Arc<Run> {
        let run = self.by_id.get(&token.run).and_then(Weak::upgrade).unwrap_or_else(|| {
            Arc::new(Run {
                evaluating: Arc::new(Semaphore::new(1)),
                showing: Semaphore::new(MAX_HELD),
                open: Arc::new(Semaphore::new(MAX_OPEN)),
                recording: Semaphore::new(MAX_RECORDING),
                bodies: Arc::new(Semaphore::new(MAX_BODY_BYTES)),
                purse: Purse::new(till.clone()),
                newest: Mutex::default(),
            })
        });
        self.by_id.insert(token.run.clone(), Arc::downgrade(&run));
        let mut newest = run.newest.lock();
        if token.expires > newest.1 {
            *newest = (token.jti.clone(), token.expires, jwt.clone());
        }
        drop(newest);
        run
    }

    pub fn remember(&mut self, caller: &Caller) {
        if self.swept.is_none_or(|at| at.elapsed() > SWEEP_INTERVAL) {
            self.sweep();
        }
        self.by_token.insert(caller.jwt.to_string(), (caller.clone(), None));
    }

    fn sweep(&mut self) {
        let is_crowded = self.by_token.len() >= MAX_IDLE_TOKENS;
        self.by_token.retain(|_, (caller, unneeded)| {
            let (token, is_in_use) = (caller.token(), Arc::strong_count(&caller.profile_json) > 1);
            // No runner answers for such an agent, so a freeze needs this door to name it.
            let is_live_outside = token.unsandboxed.is_some()
                && !token.has_expired(Timestamp::now())
                && !matches!(caller.pass.verdict(), Verdict::Frozen(_));
            // Not at once, since the freeze that has just cut an agent off has yet to name it.
            *unneeded =
                unneeded.or(Some(Instant::now())).filter(|_| !is_in_use && !is_live_outside);
            is_in_use || !is_crowded && unneeded.is_none_or(|since| since.elapsed() < FORGET_AFTER)
        });
        self.by_id.retain(|_, run| run.strong_count() > 0);
        self.swept = Some(Instant::now());
    }
}
