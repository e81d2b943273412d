//! Knows whether a monitor is live, for the runs whose profiles require one. It is a second lease.

use std::{sync::Arc, time::Duration};

use redoubt_chassis::within;
use redoubt_model::{identity::Service, scope::Scope};
use redoubt_proto::{PulseRequest, monitor_client::MonitorClient};

use crate::{Enforcer, now};

#[derive(Default)]
pub(crate) struct Pulse {
    ends: Duration,
    scopes: Vec<Scope>,
}

impl Pulse {
    /// A monitor that could not freeze the run does not count.
    pub fn covers(&self, scope: &Scope) -> bool {
        now() < self.ends && self.scopes.iter().any(|own| own.covers(scope))
    }
}

pub(crate) async fn take_for_ever(enforcer: Arc<Enforcer>) {
    let Some(channel) = enforcer.node.channels(Service::Monitor).pop() else { return };
    let (mut monitor, term) = (MonitorClient::new(channel), enforcer.node.config.lease.0);
    let mut was_live = true;
    loop {
        let asked = now();
        let answer =
            within(term / 2, monitor.pulse(PulseRequest {})).await.ok().filter(|it| it.live_ms > 0);
        let (matters, is_live) = {
            let mut pulse = enforcer.pulse.write();
            let mut matters = now() >= pulse.ends;
            if let Some(answer) = answer {
                let scopes = Vec::from_iter(answer.scopes.iter().filter_map(|it| it.parse().ok()));
                matters |= scopes != pulse.scopes;
                *pulse =
                    Pulse { ends: asked + term.min(Duration::from_millis(answer.live_ms)), scopes };
            }
            (matters, now() < pulse.ends)
        };
        let has_changed = std::mem::replace(&mut was_live, is_live) != is_live;
        if has_changed || matters && is_live {
            enforcer.announce();
        }
        if has_changed {
            enforcer.record_hold(Service::Monitor, !is_live);
        }

        tokio::time::sleep(term / 8).await;
    }
}
