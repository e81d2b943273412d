//! Orders that wait for a second person to sign the same. They are in memory only: losing one
//! permits nothing.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redoubt_model::freeze::Order;

pub const PATIENCE: Duration = Duration::from_secs(3600);
const MAX_WAITING: usize = 256;

#[derive(Default)]
pub struct Signatures(Mutex<VecDeque<(Instant, Order)>>);

impl Signatures {
    /// Another person's order for the same thing, if one waits and is `valid` still. If none does,
    /// this one waits.
    pub fn pair(&self, order: &Order, valid: impl Fn(&Order) -> bool) -> Option<Order> {
        let mut waiting = self.0.lock();
        let same = |other: &Order| other.terms.action == order.terms.action;
        waiting.retain(|(at, other)| {
            at.elapsed() < PATIENCE && !(same(other) && other.by == order.by)
        });
        let found =
            waiting.iter().map(|(_, other)| other).find(|other| same(other) && valid(other));
        if found.is_some() {
            return found.cloned();
        }
        if waiting.len() == MAX_WAITING {
            waiting.pop_front();
        }
        waiting.push_back((Instant::now(), order.clone()));
        None
    }
}
