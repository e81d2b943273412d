//! What the guard must come back to. Each is tried soon, and then less and less often.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use super::pipes::Waiting;

const FIRST_PAUSE: Duration = Duration::from_micros(400);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub enum Chore {
    /// Notes how the run has left a file, once it has closed it.
    Stamp(PathBuf),
    /// Gives the host what it may have of a stand-in, once that is closed.
    Publish(PathBuf),
    Flush,
    Pipe(Waiting),
}

#[derive(Default)]
pub struct Chores {
    /// Each with the pause that it has last been given.
    by_time: BTreeMap<(Instant, u64), (Chore, Duration)>,
    added: u64,
}

impl Chores {
    pub fn add(&mut self, chore: Chore) {
        self.add_again(chore, FIRST_PAUSE / 2);
    }

    pub fn add_again(&mut self, chore: Chore, last_pause: Duration) {
        let pause = LONGEST_PAUSE.min(last_pause * 2);
        self.added += 1;
        self.by_time.insert((Instant::now() + pause, self.added), (chore, pause));
    }

    /// How long until the next is due.
    pub fn wait(&self) -> Option<Duration> {
        self.by_time.keys().next().map(|(due, _)| due.saturating_duration_since(Instant::now()))
    }

    pub fn take_due(&mut self) -> Option<(Chore, Duration)> {
        self.wait().filter(Duration::is_zero).and_then(|_| self.take_next())
    }

    pub fn take_next(&mut self) -> Option<(Chore, Duration)> {
        self.by_time.pop_first().map(|(_, chore)| chore)
    }
}
