//! Whether the stop would work now, for this user, and when that was last tried.

use futures::future::join_all;
use redoubt_model::{
    freeze::majority,
    identity::{Role, Service},
};
use redoubt_proto::StateResponse;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    client::Client,
    print::{self, cell},
};

#[derive(Default, Serialize)]
pub struct Stop {
    /// A freeze of `can_freeze` would be stored, and confirmed by every enforcer.
    armed: bool,
    faults: Vec<String>,
    /// About thawing, which does not bear on the stop itself.
    warnings: Vec<String>,
    can_freeze: Vec<String>,
    replicas: usize,
    replicas_answering: usize,
    thaw_keys: Option<u32>,
    last_drill: Option<Value>,
    #[serde(skip)]
    pub enforcers: Vec<Value>,
}

async fn own_scopes(client: &Client) -> Result<Vec<String>, String> {
    let path = client.home.emergency_key();
    if !path.exists() {
        return Err(format!("you have no emergency key at {}", path.display()));
    }
    let ask = async { Client::with_key(client.home.clone(), path)?.freeze_state().await };
    let key = ask
        .await
        .map_err(|error| format!("your emergency key: {}", print::explain(&error)))?
        .caller;
    let key = key.filter(|key| key.roles.contains(&Role::Emergency.to_string()));
    key.map(|key| key.scopes).ok_or_else(|| "your emergency key does not have that role".into())
}

impl Stop {
    pub async fn ask(client: &Client) -> Self {
        let replicas =
            client.channels(Service::Freeze).into_iter().map(|it| client.freeze_state_at(it));
        let (answers, own) = tokio::join!(join_all(replicas), own_scopes(client));
        let replicas = answers.len();
        let errors = answers.iter().filter_map(|it| it.as_ref().err());
        let refusal = { errors }
            .find(|it| {
                it.downcast_ref().is_none_or(|it| !redoubt_chassis::replicas::is_silence(it))
            })
            .map(print::explain);
        let states: Vec<StateResponse> = answers.into_iter().flatten().collect();
        let mut stop = Self { replicas, replicas_answering: states.len(), ..Self::default() };
        if let Some(refusal) = refusal.filter(|_| states.is_empty()) {
            stop.faults.push(format!("you cannot be told whether it is: {refusal}"));
        } else if states.len() < majority(replicas) {
            stop.faults.push(match replicas {
                1 => "freeze does not answer, so an order would go only straight to the enforcers"
                    .into(),
                _ => format!("only {} of the {replicas} freeze replicas answer", states.len()),
            });
        }
        let Some(first) = states.first() else { return stop };
        if first.caller.is_none() {
            stop.faults.push(
                "the services are from an older Redoubt, and cannot say; restart them".into(),
            );
            return stop;
        }
        for enforcer in &first.roster {
            let grants = |state: &&StateResponse| {
                state.roster.iter().any(|it| it.id == enforcer.id && it.leased)
            };
            let leased = states.iter().filter(grants).count() >= majority(replicas);
            if !leased && states.len() >= majority(replicas) {
                stop.faults.push(format!("{} has no lease, and would not confirm", enforcer.id));
            }
            let address = enforcer.public.as_ref().unwrap_or(&enforcer.address);
            stop.enforcers.push(json!({ "id": enforcer.id, "name": enforcer.service, "address": address, "leased": leased }));
        }
        match own {
            Ok(scopes) => stop.can_freeze = scopes,
            Err(fault) => stop.faults.push(fault),
        }
        stop.thaw_keys = states.iter().map(|it| it.thaw_keys).min();
        if states.iter().any(|it| Some(it.thaw_keys) != stop.thaw_keys) {
            stop.warnings.push("The replicas differ on thaw_keys, so one person can thaw.".into());
        } else if first.thaw_keys > first.emergency_holders {
            stop.warnings.push(
                "Fewer than two people have an emergency key over /. Add one; if that waits for a second \
                 person who is gone, set thaw_keys = 1 meanwhile.".into(),
            );
        }
        stop.last_drill = first.drill.as_ref().map(|drill| {
            let report: Value = serde_json::from_str(&drill.report).unwrap_or_default();
            json!({ "time": drill.time, "by": drill.by, "passed": report["passed"], "ms": report["ms"], "runs": report["runs"] })
        });
        stop.armed = stop.faults.is_empty();
        stop
    }

    pub fn describe(&self) -> String {
        let mut lines = vec![match self.armed {
            true => "The stop is armed.".to_owned(),
            false => format!("The stop is NOT FULLY ARMED:\n  {}", self.faults.join("\n  ")),
        }];
        if self.replicas > 1 {
            lines.push(format!(
                "{} of {} freeze replicas answer.",
                self.replicas_answering, self.replicas
            ));
        }
        if !self.can_freeze.is_empty() {
            lines.push(format!("You can freeze: {}", self.can_freeze.join(", ")));
        }
        if self.thaw_keys.is_some_and(|keys| keys > 1) {
            lines.push("A thaw takes two people.".into());
        }
        lines.extend(self.warnings.iter().cloned());
        match &self.last_drill {
            Some(drill) => lines.push(format!(
                "Last drill: {} at {}, by {}, in {:.0} ms.",
                if drill["passed"] == true { "passed" } else { "FAILED" },
                cell(&drill["time"]),
                cell(&drill["by"]),
                drill["ms"].as_f64().unwrap_or_default()
            )),
            None if self.replicas_answering > 0 => {
                lines.push("It has never been drilled: `redoubt drill`.".into())
            }
            None => {}
        }
        lines.join("\n")
    }
}
