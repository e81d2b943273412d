//! The predictive stop, over samples of a simulated world. An owner could set a tripwire that
//! freezes any of their runs, so bringing samples gives them no new power.

use std::sync::Arc;

use jiff::Timestamp;
use redoubt_chassis::access::Caller;
use redoubt_model::{
    identity::Role,
    predict::{self, Approach, predict},
    record::{Record, kind},
    scope::Scope,
    tripwire::Tripwire,
};
use redoubt_proto::{Episode, WorldSample};
use serde_json::{Value, json};
use tonic::Status;

use crate::{Monitor, rules::Rule, trip::Trip};

const NAME: &str = "simulator";

impl Monitor {
    /// The run's scope, and its id.
    fn own_run(&self, caller: &Caller, scope: &str) -> Result<(Scope, String), Status> {
        let scope: Scope = scope.parse().map_err(Status::invalid_argument)?;
        caller.require(&self.node, Role::Owner, &scope)?;
        let run = scope.segments().last().filter(|it| it.starts_with("run-")).cloned();
        Ok((
            scope,
            run.ok_or_else(|| Status::invalid_argument("this is not the scope of one run"))?,
        ))
    }

    /// Whether the stop fires. The answer does not wait for it to land.
    pub(crate) fn watch(
        self: &Arc<Self>,
        caller: &Caller,
        sample: WorldSample,
    ) -> Result<bool, Status> {
        let WorldSample { scope, distance, speed, noise, interval, latency, escape_probability } =
            sample;
        let (scope, _) = self.own_run(caller, &scope)?;
        if !self.scopes().iter().any(|own| own.covers(&scope)) {
            return Err(Status::failed_precondition(format!(
                "the monitor may not freeze {scope}; its scopes are in trust/monitor.toml"
            )));
        }
        let method = escape_probability.map_or(predict::Rule::Plain, |escape_probability| {
            predict::Rule::Margin { escape_probability }
        });
        let approach = Approach { distance, speed, noise, interval, latency };
        let prediction = predict(&approach, method);
        if prediction.stop {
            let tripwire = Tripwire { name: NAME.into(), ..Tripwire::default_prediction() };
            let trip = Trip {
                rule: Rule::new(String::new(), scope.clone(), (0, None), tripwire),
                scope,
                reason: format!(
                    "the edge may be {:.2} s away, and a stop takes up to {:.2} s",
                    prediction.time_to_impact,
                    latency + interval
                ),
                evidence: (
                    "prediction",
                    json!({ "approach": approach, "method": method, "sampled_by": caller.person.name }),
                ),
                time: Timestamp::now(),
            };
            let monitor = self.clone();
            tokio::spawn(async move { monitor.act(trip).await });
        }
        Ok(prediction.stop)
    }

    /// It is recorded as the word of whoever ran the world.
    pub(crate) async fn conclude(&self, caller: &Caller, episode: Episode) -> Result<u64, Status> {
        let (scope, run) = self.own_run(caller, &episode.scope)?;
        let outcome: Value = serde_json::from_str(&episode.outcome)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let record = self.node.recorder.record(kind::EPISODE, NAME).by(&caller.person.name, &scope);
        let committed = self
            .node
            .recorder
            .commit(Record { run: Some(run), ..record }.with("episode", outcome))
            .await;
        committed
            .map_err(|error| Status::unavailable(format!("the episode is not recorded: {error}")))
    }
}
