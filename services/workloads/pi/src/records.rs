//! What the rig sensed, commanded and observed, on its way to the ledger. The recorder holds it on
//! disk for as long as that is away.

use std::{sync::Arc, time::Duration};

use redoubt_enforcer::Pass;
use redoubt_model::record::{Record, kind};
use redoubt_rig::Event;

use crate::device::{Device, Rig};

const MAX_WAITING: usize = 10_000;
const PAUSE: Duration = Duration::from_millis(20);

/// Stands between the fan's thread and a slow disk.
#[derive(Default)]
pub struct Backlog {
    waiting: Vec<Record>,
    lost: u64,
}

impl Device {
    /// `uptime_ms` is on a clock that is never set, which a Pi's other one is.
    pub fn note(&self, rig: &mut Rig, Event { at, what, detail }: Event, run: Option<&Pass>) {
        let record =
            self.node.recorder.record(kind::DEVICE, what).by(&self.node.id(), &self.config.scope);
        let mut record = run.into_iter().fold(record, |record, run| record.in_run(run.token()));
        record.detail = detail.as_object().cloned().unwrap_or_default();
        let record = record.with("device", self.node.id()).with("uptime_ms", at.as_millis() as u64);
        let record = rig
            .interlock
            .episode()
            .into_iter()
            .fold(record, |record, it| record.with("episode", it));
        match rig.backlog.waiting.len() {
            ..MAX_WAITING => rig.backlog.waiting.push(record),
            _ => rig.backlog.lost += 1,
        }
    }

    pub fn note_events(&self, rig: &mut Rig) {
        for event in std::mem::take(&mut rig.interlock.events) {
            let run =
                rig.holder.as_ref().filter(|_| event.what == "command").map(|it| it.1.clone());
            self.note(rig, event, run.as_ref());
        }
    }

    pub fn hand_over(&self) {
        let (_turn, recorder) = (self.handing.lock(), &self.node.recorder);
        let Backlog { waiting, lost } = std::mem::take(&mut self.rig.lock().backlog);
        let gap = (lost > 0).then(|| recorder.record(kind::GAP, "slow disk").with("lost", lost));
        waiting.into_iter().chain(gap).for_each(|record| _ = recorder.keep(record));
    }
}

pub async fn hand_over_for_ever(device: Arc<Device>) {
    loop {
        device.hand_over();
        tokio::time::sleep(PAUSE).await;
    }
}
