//! The one path of a crossing. Both doors use it, and only it can make a [`Permit`].

mod path;
mod patience;
mod permit;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use redoubt_chassis::{Node, link::Sideband};
use redoubt_enforcer::{Enforcer, Pass};
use redoubt_model::{freeze::Verdict, profile::Profile, record::Record};
use redoubt_proto::Open;
use tonic::Status;

pub use self::{
    path::Allowed,
    patience::unheld_timeout,
    permit::{Outcome, Permit},
};

const MAX_REMEMBERED_TOKENS: usize = 4096;

pub struct Gate {
    node: Arc<Node>,
    enforcer: Arc<Enforcer>,
    /// Saves verifying a token and parsing its profile for each connection.
    known: Mutex<HashMap<String, Caller>>,
}

/// The run behind a connection.
#[derive(Clone)]
pub struct Caller {
    node: Arc<Node>,
    pass: Pass,
    pub profile: Arc<Profile>,
}

impl Gate {
    pub fn new(node: Arc<Node>, enforcer: Arc<Enforcer>) -> Self {
        Self { node, enforcer, known: Mutex::default() }
    }

    /// The first step of every crossing on a connection. The profile travels with the token, which
    /// holds its digest, so a door needs no other service to learn what a run may do.
    pub fn identify(&self, open: &Open) -> Result<Caller, Status> {
        if let Some(caller) = self.known.lock().get(&open.token) {
            return Ok(caller.clone());
        }
        let token = self.node.trust.run_token(&open.token);
        let token = token.map_err(|error| Status::unauthenticated(format!("{error:#}")))?;
        if redoubt_model::digest(&open.profile) != token.profile {
            return Err(Status::permission_denied(
                "this is not the profile that the run was admitted with",
            ));
        }
        let profile =
            Arc::new(Profile::from_json(&open.profile).map_err(Status::invalid_argument)?);
        let caller = Caller { node: self.node.clone(), pass: self.enforcer.pass(token), profile };
        let mut known = self.known.lock();
        if known.len() >= MAX_REMEMBERED_TOKENS {
            known.clear();
        }
        known.insert(open.token.clone(), caller.clone());
        Ok(caller)
    }
}

impl Caller {
    pub fn token(&self) -> &redoubt_model::token::RunToken {
        self.pass.token()
    }

    /// Serves one of the run's connections, until it ends, the runner hangs up or a freeze cuts it.
    pub async fn attend(&self, kind: &str, connection: impl Future<Output = ()>, runner: Sideband) {
        if let Verdict::Frozen(freeze) = self.pass.verdict() {
            self.refuse(self.record(kind, "unread request"), path::frozen(&freeze)).await;
        }
        let served = tokio::select! {
            biased;
            served = self.pass.guard(connection) => served,
            () = runner.closed() => Ok(()),
        };
        // The outside is cut off already. The workload's side is left for the runner to cut, so
        // that the workload is stopped before it can react.
        if served.is_err() {
            let _ = tokio::time::timeout(self.node.config.lease.0, runner.closed()).await;
        }
    }

    /// The start of a record about this run.
    pub fn record(&self, kind: &str, target: &str) -> Record {
        self.node.recorder.record(kind, target).in_run(self.token())
    }
}
