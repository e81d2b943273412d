//! Asks outside witnesses to cosign checkpoints, by C2SP's tlog-witness protocol. No record waits for them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use redoubt_chassis::{config::Witness, webhook::Sender};
use redoubt_model::{record::kind, scope::Scope};
use tokio::{sync::watch, time::timeout};

use crate::{checkpoint::Checkpoint, service::Ledger};

const INTERVAL: Duration = Duration::from_secs(5);
/// For an export to wait, so that it is cosigned to its end.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Witnesses {
    /// By each one's place in the settings.
    cosigned: watch::Sender<BTreeMap<usize, Checkpoint>>,
    hurry: watch::Sender<()>,
}

#[derive(Debug, thiserror::Error)]
#[error("it has cosigned a history of {0} records that this one does not extend")]
struct Disagreement(u64);

impl Ledger {
    /// The latest from each, after giving them a moment to reach `size`.
    pub async fn cosigned_to(&self, size: u64) -> Vec<String> {
        let (count, mut all) =
            (self.node.config.witnesses.len(), self.witnesses.cosigned.subscribe());
        self.witnesses.hurry.send_replace(());
        let _ = timeout(
            PATIENCE,
            all.wait_for(|all| all.values().filter(|it| it.size >= size).count() == count),
        )
        .await;
        all.borrow().values().map(|it| it.note.clone()).collect()
    }

    /// `old` is the size that it is thought to have.
    async fn ask(
        &self,
        (sender, witness): (&Sender, &Witness),
        mut old: u64,
        mut head: Checkpoint,
    ) -> Result<Checkpoint> {
        for _ in 0..4 {
            // Another replica may have told it of later records.
            if old > head.size {
                head = self.reader.signed_head().await?.unwrap_or(head);
            }
            ensure!(old <= head.size, Disagreement(old));
            let proof: String = self
                .reader
                .consistency(head.size, old)
                .await?
                .iter()
                .map(|it| format!("{it}\n"))
                .collect();
            let request = http::Request::post(format!(
                "{}/add-checkpoint",
                witness.url.target.trim_end_matches('/')
            ));
            let (status, reply) = sender
                .send(&witness.url, request, &format!("old {old}\n{proof}\n{}", head.note))
                .await?;
            let reply = String::from_utf8_lossy(&reply);
            match (status, reply.trim().parse().ok()) {
                (200, _) => {
                    let note = reply
                        .lines()
                        .map(|line| format!("{}{line}\n", head.note))
                        .find(|it| witness.key.cosigned(it).is_some());
                    return Ok(Checkpoint {
                        note: note.context("its cosignature is not by the key in the settings")?,
                        ..head
                    });
                }
                (409, Some(size)) if size != old => old = size,
                (409 | 422, _) => bail!(Disagreement(old)),
                _ => bail!("it answered {status}"),
            }
        }
        bail!("other replicas kept getting there first")
    }

    async fn ask_for_ever(self: Arc<Self>, sender: Arc<Sender>, place: usize, witness: Witness) {
        let (mut hurry, mut was) = (self.witnesses.hurry.subscribe(), "");
        loop {
            let known = self.witnesses.cosigned.borrow().get(&place).map(|it| (it.size, it.root));
            if let Ok(Some(head)) = self.reader.signed_head().await
                && known != Some((head.size, head.root))
            {
                let asked = self.ask((&sender, &witness), known.map_or(0, |it| it.0), head).await;
                let (state, reason) = match asked {
                    Ok(cosigned) => {
                        self.witnesses.cosigned.send_modify(|all| _ = all.insert(place, cosigned));
                        ("agrees", String::new())
                    }
                    Err(error) => (
                        if error.is::<Disagreement>() { "disagrees" } else { "is_silent" },
                        format!("{error:#}"),
                    ),
                };
                if std::mem::replace(&mut was, state) != state {
                    tracing::warn!("the witness {} {state} {reason}", witness.key.name);
                    let recorder = &self.node.recorder;
                    recorder.keep(
                        recorder
                            .record(kind::WITNESS, &witness.key.name)
                            .by("ledger", &Scope::ALL)
                            .with("state", state)
                            .with("reason", reason),
                    );
                }
            }
            let _ = timeout(INTERVAL, hurry.changed()).await;
        }
    }
}

pub fn start(ledger: &Arc<Ledger>) -> Result<()> {
    let (config, own) = (&ledger.node.config, ledger.clone());
    if config.witnesses.is_empty() {
        return Ok(());
    }
    let sender = Arc::new(Sender::new(config)?);
    for (place, witness) in config.witnesses.iter().enumerate() {
        tokio::spawn(ledger.clone().ask_for_ever(sender.clone(), place, witness.clone()));
    }
    ledger.node.metrics.gauge(
        "unwitnessed_records",
        "Records that some witness has yet to cosign",
        move || {
            let (all, size) =
                (own.witnesses.cosigned.borrow(), own.kept.get().map_or(0, |it| it.size));
            size.saturating_sub(
                (0..own.node.config.witnesses.len())
                    .map(|it| all.get(&it).map_or(0, |it| it.size))
                    .min()
                    .unwrap_or(0),
            ) as i64
        },
    );
    Ok(())
}
