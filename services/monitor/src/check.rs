//! A check of a result, in CEL. It runs apart from the watcher, since the size of a result can make
//! it take any time.

use std::{sync::Arc, time::Duration};

use serde_json::Value;
use tokio::{task::spawn_blocking, time::timeout};

use crate::{Monitor, trip::Trip};

/// The watcher waits this long for a check that is not already behind, so that a backlog of quick
/// ones does not overflow the queue.
const PATIENCE: Duration = Duration::from_secs(1);
const TURN_LIMIT: Duration = Duration::from_secs(10);

impl Monitor {
    pub(crate) async fn check(self: &Arc<Self>, trip: Trip, call: Value) {
        let (monitor, is_behind) = (self.clone(), trip.rule.turn.available_permits() == 0);
        let room = is_behind.then(|| self.questions.clone().try_acquire_owned()).transpose();
        let checked = tokio::spawn(async move {
            let evaluate = async {
                let (_room, tripwire) = (room.ok()?, trip.rule.tripwire.clone());
                let _turn = timeout(TURN_LIMIT, trip.rule.turn.acquire()).await.ok()?.ok()?;
                spawn_blocking(move || tripwire.fault_in(&call)).await.ok()
            };
            match evaluate.await {
Some(None) => {}
Some(Some(reason)) => monitor.act(Trip { reason, ..trip }).await,
None => monitor.act(trip.unchecked("a result is not checked, since the check is still busy with an earlier one".into())).await,
}
        });
        if !is_behind {
            let _ = timeout(PATIENCE, checked).await;
        }
    }
}
