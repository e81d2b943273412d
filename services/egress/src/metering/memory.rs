//! What a door has learned from providers' replies. Forgetting it only makes a hold larger, or
//! costs one more try.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;
use redoubt_model::meter::{Dialect, Earlier};
use sha2::{Digest, Sha256};

use super::hold::Asker;

const MAX_ENTRIES: usize = 100_000;

/// A digest of a run, a destination and a name, so that no run learns from another.
type Key = [u8; 32];

/// Past its size, it forgets what it learned first.
pub struct Recent<T>(Mutex<(HashMap<Key, T>, VecDeque<Key>)>);

#[derive(Default)]
pub struct Memory {
    /// By the reply's id.
    pub replies: Recent<Earlier>,
    /// By the model.
    pub dialects: Recent<Dialect>,
}

/// One run at one destination.
#[derive(Clone)]
pub struct Topic(Sha256);

impl Topic {
    pub fn of(asker: &Asker) -> Self {
        let (run, destination) = (&asker.proxy.caller.token().run, &asker.site.destination);
        Self(Sha256::new_with_prefix(format!("{run} {destination} ")))
    }

    pub fn key(&self, name: &str) -> Key {
        self.0.clone().chain_update(name).finalize().into()
    }
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Copy> Recent<T> {
    pub fn get(&self, key: Key) -> Option<T> {
        self.0.lock().0.get(&key).copied()
    }

    pub fn insert(&self, key: Key, value: T) {
        let (values, order) = &mut *self.0.lock();
        if values.insert(key, value).is_none() {
            order.push_back(key);
        }
        if order.len() > MAX_ENTRIES {
            order.pop_front().map(|oldest| values.remove(&oldest));
        }
    }
}
