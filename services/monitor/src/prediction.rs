//! The predictive stop, over what the runners have sampled.

use std::sync::Arc;

use jiff::Timestamp;
use redoubt_model::{
    amount::Size,
    identity::Role,
    predict::{Approach, predict},
    scope::Scope,
    token::RunToken,
    tripwire::{Trigger, Tripwire},
};
use redoubt_proto::Telemetry;
use serde_json::json;

use crate::{Monitor, rules::Rule, trip::Trip};

/// In seconds, until a drill has measured it.
const ASSUMED_LATENCY: f64 = 0.25;
const MAX_REMEMBERED: usize = 65_536;

impl Monitor {
    /// By the latest drill that passed, of someone who could stop this scope, with that drill's id.
    fn latency(&self, scope: &Scope) -> (f64, Option<String>) {
        let keys = self.node.trust.keys().unwrap_or_default();
        let may_stop = |name: &str| {
            keys.iter()
                .any(|it| it.person.name == name && it.person.may(Role::Emergency, scope).is_ok())
        };
        let measured = self.enforcer.orders(|orders| {
            let (thaw, report) = orders
                .drills()
                .filter(|it| it.1["passed"] == true && may_stop(&it.0.by))
                .max_by_key(|it| it.0.terms.time)?;
            Some((report["ms"].as_f64().filter(|ms| *ms >= 0.0)? / 1000.0, Some(thaw.id.clone())))
        });
        measured.unwrap_or((ASSUMED_LATENCY, None))
    }

    pub(crate) fn foresee(
        self: &Arc<Self>,
        run: &RunToken,
        Telemetry { quantity, limit, samples, .. }: &Telemetry,
    ) {
        let (latency, drill) = self.latency(&run.scope);
        let points = Vec::from_iter(samples.iter().map(|it| (it.seconds, it.bytes as f64)));
        let Some(approach) = Approach::of(&points, *limit as f64, latency) else { return };
        let (value, rules) = (samples.last().map_or(0, |it| it.bytes), self.rules());
        let mut rules = Vec::from_iter(
            rules
                .all
                .iter()
                .filter(|it| {
                    it.until.is_none()
                        && it.tripwire.on == Trigger::Prediction
                        && it.scope.covers(&run.scope)
                })
                .cloned(),
        );
        if rules.is_empty() && self.scopes().iter().any(|own| own.covers(&run.scope)) {
            rules.push(Rule::new(
                String::new(),
                run.scope.clone(),
                (0, None),
                Tripwire::default_prediction(),
            ));
        }
        for rule in rules {
            let (method, once) = (
                rule.tripwire.prediction_rule(),
                format!("{} {quantity} {} {}", run.jti, rule.order, rule.tripwire.name),
            );
            let prediction = predict(&approach, method);
            if !prediction.stop || !self.is_first(once) {
                continue;
            }
            let reason = format!(
                "{quantity} use is at a peak of {} of {} and grows by {} a second, so the limit may be {:.2} s away, and a stop takes up to {:.2} s; the key is limits.{quantity}",
                Size(value).roughly(),
                Size(*limit),
                Size(approach.speed as u64).roughly(),
                prediction.time_to_impact,
                approach.latency + approach.interval
            );
            let evidence = json!({
            "quantity": quantity, "value": value, "limit": limit, "speed": approach.speed, "noise": approach.noise,
            "margin": prediction.margin, "time_to_impact": prediction.time_to_impact, "latency": latency,
            "interval": approach.interval, "method": method, "drill": drill,
            });
            let (monitor, trip) = (
                self.clone(),
                Trip {
                    rule,
                    scope: run.scope.clone(),
                    reason,
                    evidence: ("prediction", evidence),
                    time: Timestamp::now(),
                },
            );
            tokio::spawn(async move { monitor.act(trip).await });
        }
    }

    fn is_first(&self, prediction: String) -> bool {
        let mut predicted = self.predicted.lock();
        if predicted.len() >= MAX_REMEMBERED {
            predicted.clear();
        }
        predicted.insert(prediction)
    }
}
