//! An outside judge, asked by webhook. What it says is evidence: it can trip its tripwire, and can
//! permit or lift nothing.

use std::sync::Arc;

use anyhow::{Context, Result};
use redoubt_chassis::random_hex;
use redoubt_model::{record::kind, text::clip};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Monitor, trip::Trip};

pub const MAX_QUESTIONS: usize = 64;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Word {
    Pass,
    Fail,
}

#[derive(Deserialize)]
struct Verdict {
    verdict: Word,
    #[serde(default)]
    reason: String,
}

impl Monitor {
    /// Nothing waits for the answer.
    pub(crate) fn ask_judge(self: &Arc<Self>, mut trip: Trip, call: Value) {
        let (monitor, room) = (self.clone(), self.questions.clone().try_acquire_owned());
        tokio::spawn(async move {
            let (name, tool) = (
                trip.rule.tripwire.judge.clone().unwrap_or_default(),
                clip(call["tool"].as_str().unwrap_or_default(), 128).into_owned(),
            );
            let heard = match room {
                Ok(_room) => monitor.hear(&name, &trip, call).await,
                Err(_) => Err(anyhow::anyhow!("too many questions are waiting")),
            };
            let record = monitor.record(kind::VERDICT, &trip).with("judge", &*name);
            let said = |word: &str, reason: &str| {
                record
                    .clone()
                    .with("verdict", word)
                    .with_content(&json!({ "reason": clip(reason, 4096) }))
            };
            let recorder = &monitor.node.recorder;
            match heard {
                Ok(Verdict { verdict: Word::Pass, reason }) => {
                    recorder.keep(said("pass", &reason));
                    return;
                }
                Ok(Verdict { verdict: Word::Fail, reason }) => {
                    recorder.keep(said("fail", &reason));
                    trip.reason = format!("the judge {name} failed a result of {tool}");
                }

                Err(error) => {
                    recorder.keep(said("none", &format!("{error:#}")));
                    trip = trip.unchecked(format!(
                        "the judge {name} gave no verdict on a result of {tool}: {error}"
                    ));
                }
            }
            monitor.act(trip).await;
        });
    }

    async fn hear(&self, name: &str, trip: &Trip, mut data: Value) -> Result<Verdict> {
        let judge = self
            .node
            .config
            .judges
            .get(name)
            .filter(|it| it.scope.iter().all(|own| own.covers(&trip.scope)));
        let judge = judge.context("the monitor's settings have no such judge for this scope")?;
        (data["scope"], data["record"], data["tripwire"]) =
            (json!(trip.scope), trip.evidence.1.clone(), json!(trip.rule.tripwire.name));
        let body = json!({ "type": "judge.question", "timestamp": trip.time, "data": data });
        let reply =
            self.sender.post(judge, &format!("msg_{}", random_hex(12)), &body.to_string()).await?;
        serde_json::from_slice(&reply)
            .context(r#"its answer is not {"verdict": "pass"} or {"verdict": "fail"}"#)
    }
}
