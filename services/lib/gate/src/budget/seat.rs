//! A run's place under its scopes' caps on concurrent runs.

use std::{sync::Arc, time::Duration};

use redoubt_enforcer::Pass;
use redoubt_model::{
    budget::{Ask, Budget, Line, Measure},
    policy::Denial,
    profile::Limits,
};

use super::{Hold, Till, explain, till::Unmet};
use crate::Gate;

/// A run that has just ended may not have given its place back yet.
const PATIENCE: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Dropping it gives the place back.
pub struct Seat {
    till: Arc<Till>,
    pass: Pass,
    /// Of the orders, when the caps were last read.
    version: Option<usize>,
    caps: Vec<Budget>,
    hold: Option<Hold>,
}

impl Gate {
    pub async fn seat(&self, pass: &Pass) -> Result<Seat, Denial> {
        let mut seat = Seat {
            till: self.till.clone(),
            pass: pass.clone(),
            version: None,
            caps: Vec::new(),
            hold: None,
        };
        seat.take(false)
            .await
            .map_err(|unmet| explain(unmet, (&pass.token().scope, &Limits::default())).0)?;
        Ok(seat)
    }
}

impl Seat {
    async fn take(&mut self, regardless: bool) -> Result<(), Unmet> {
        let (version, token) = (Some(self.pass.orders(|it| it.version())), self.pass.token());
        let is_held = !self.hold.as_ref().is_some_and(Hold::has_expired);
        if version == self.version && is_held {
            return Ok(());
        }
        let mut caps = self.pass.orders(|orders| Budget::over(token, &Limits::default(), orders));
        caps.retain(|it| it.measure == Measure::Runs);
        if !is_held || !caps.iter().map(|it| &it.scope).eq(self.caps.iter().map(|it| &it.scope)) {
            let ask = Ask {
                lines: caps.iter().cloned().map(Line::counting).collect(),
                least: 1,
                most: 1,
                regardless,
                ..Ask::default()
            };
            self.hold = if caps.is_empty() {
                None
            } else {
                Some(self.till.reserve(&token.scope, ask, PATIENCE).await?)
            };
        }
        (self.version, self.caps) = (version, caps);
        Ok(())
    }

    /// Has the run counted under a cap that is set later, or again after its hold has expired. Neither
    /// ends it. Never returns.
    pub async fn keep(mut self) {
        loop {
            tokio::time::sleep(LOOK_INTERVAL).await;
            let _ = self.take(true).await;
        }
    }
}
