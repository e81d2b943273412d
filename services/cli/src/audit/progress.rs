//! Shows how far a verification has come.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

/// A bar on a terminal, once the work has lasted long enough to need one.
pub struct Progress {
    total: u64,
    done: u64,
    next: Instant,
    is_shown: bool,
}

impl Progress {
    const PAUSE: Duration = Duration::from_millis(250);

    pub fn of(total: u64) -> Self {
        Self { total: total.max(1), done: 0, next: Instant::now() + Self::PAUSE, is_shown: false }
    }

    pub fn advance(&mut self, by: u64) {
        self.done += by;
        if Instant::now() < self.next {
            return;
        }
        (self.next, self.is_shown) = (Instant::now() + Self::PAUSE, io::stderr().is_terminal());
        let percent = (self.done.saturating_mul(100) / self.total).min(100) as usize;
        if self.is_shown {
            let _ = write!(io::stderr(), "\r[{:25}] {percent}%", "#".repeat(percent / 4));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
