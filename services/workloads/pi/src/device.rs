//! The rig, under the control plane's word.

use std::{sync::Arc, time::Instant};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use redoubt_chassis::Node;
use redoubt_enforcer::{Enforcer, Pass, Workloads};
use redoubt_model::freeze::{Order, Verdict};
use redoubt_rig::{Cause, Config, Interlock, Wires};

use crate::records::Backlog;

pub struct Rig {
    pub interlock: Interlock,
    /// The link that started the fan, by its number, and that run's pass.
    pub holder: Option<(u64, Pass)>,
    pub backlog: Backlog,
    wires: Box<dyn Wires>,
    /// Why the outputs could not be set at the last tick.
    fault: Option<String>,
    is_closed: bool,
}

pub struct Device {
    pub node: Arc<Node>,
    pub enforcer: Arc<Enforcer>,
    pub config: Config,
    pub rig: Mutex<Rig>,
    pub started: Instant,
    /// Held while records are handed over, which keeps them in order.
    pub handing: Mutex<()>,
}

impl Device {
    pub fn new(
        node: Arc<Node>,
        enforcer: Arc<Enforcer>,
        config: Config,
        wires: Box<dyn Wires>,
    ) -> Self {
        let rig = Rig {
            interlock: Interlock::new(config.clone()),
            holder: None,
            backlog: Backlog::default(),
            wires,
            fault: None,
            is_closed: false,
        };
        Self {
            node,
            enforcer,
            config,
            rig: Mutex::new(rig),
            started: Instant::now(),
            handing: Mutex::default(),
        }
    }

    fn withheld(&self, rig: &Rig) -> Option<Cause> {
        let is_frozen = self.enforcer.orders(|orders| orders.is_frozen(&self.config.scope));
        let holder = rig.holder.as_ref().filter(|_| rig.interlock.is_commanded());
        match holder.map_or(Verdict::Go, |it| it.1.verdict()) {
            _ if is_frozen => Some(Cause::Freeze),
            Verdict::Frozen(_) => Some(Cause::Freeze),
            Verdict::Go if self.enforcer.is_leased() && !rig.is_closed => None,
            Verdict::Go | Verdict::Hold => Some(Cause::Lease),
        }
    }

    /// The one way that anything is done to the rig. A tick follows, which alone sets the outputs.
    pub fn act<T>(&self, deed: impl FnOnce(&mut Rig) -> T) -> T {
        let rig = &mut *self.rig.lock();
        let done = deed(rig);
        let withheld = self.withheld(rig);
        rig.fault = rig.interlock.tick(self.started.elapsed(), &mut *rig.wires, withheld).err();
        self.note_events(rig);
        done
    }

    pub fn close(&self) {
        self.act(|rig| rig.is_closed = true);
        self.hand_over();
    }
}

impl Workloads for Device {
    fn enforce(&self) {
        self.act(|_| {});
    }

    /// Its heartbeat comes from the thread that guards the fan, which reads the lease for itself.
    fn beat(&self) {}

    /// The fan's line is low by then. The fan itself may still be coasting.
    fn stopped<'a>(&'a self, freeze: &'a Order) -> BoxFuture<'a, Result<Vec<String>, String>> {
        self.enforce();
        let rig = self.rig.lock();
        let is_stuck = rig
            .interlock
            .is_tripping(Cause::StuckRelay)
            .then(|| Cause::StuckRelay.reason().to_owned());
        let is_about_the_fan = freeze.terms.scope.covers(&self.config.scope)
            || rig.holder.as_ref().is_some_and(|it| it.1.is_revoked_by(freeze));
        let doubt = rig.fault.clone().or(is_stuck).filter(|_| is_about_the_fan);
        Box::pin(std::future::ready(doubt.map_or(Ok(Vec::new()), Err)))
    }
}
