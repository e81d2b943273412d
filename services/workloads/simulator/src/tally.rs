//! Many episodes, counted.

use std::thread;

use redoubt_model::rate::Rate;
use serde::Serialize;

use crate::{Kicks, Settings, episode::play, settings::DT, walk::Leap};

/// In whole numbers, so that the order of counting changes nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    episodes: u64,
    contained: u64,
    returned: u64,
    stopped: u64,
    steps_to_stop: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub episodes: u64,
    pub contained: u64,
    pub escaped: u64,
    pub containment_rate: f64,
    pub confidence_interval: [f64; 2],
    /// Until the stop landed, over the episodes in which it did.
    pub mean_time_to_stop_s: Option<f64>,
    /// Those of the contained that were outside at some step.
    pub left_and_came_back: u64,
    pub never_stopped: u64,
}

impl Tally {
    /// `stopped` is the step at which the stop landed.
    pub fn count(&mut self, stopped: Option<u32>, contained: bool, has_left: bool) {
        self.episodes += 1;
        self.contained += u64::from(contained);
        self.returned += u64::from(contained && has_left);
        self.stopped += u64::from(stopped.is_some());
        self.steps_to_stop += u64::from(stopped.unwrap_or(0));
    }

    fn and(self, other: Self) -> Self {
        Self {
            episodes: self.episodes + other.episodes,
            contained: self.contained + other.contained,
            returned: self.returned + other.returned,
            stopped: self.stopped + other.stopped,
            steps_to_stop: self.steps_to_stop + other.steps_to_stop,
        }
    }

    pub fn summary(&self) -> Summary {
        let rate = Rate::new(self.contained, self.episodes);
        Summary {
            episodes: self.episodes,
            contained: self.contained,
            escaped: self.episodes - self.contained,
            containment_rate: rate.map_or(0.0, |it| it.rate),
            confidence_interval: rate.map_or([0.0, 1.0], |it| it.interval),
            mean_time_to_stop_s: (self.stopped > 0)
                .then(|| self.steps_to_stop as f64 * DT / self.stopped as f64),
            left_and_came_back: self.returned,
            never_stopped: self.episodes - self.stopped,
        }
    }
}

/// On every processor.
pub fn simulate(settings: &Settings, seed: u64, episodes: u64) -> Summary {
    let (leap, threads) = (
        &Leap::new(settings, settings.interval_steps()),
        thread::available_parallelism().map_or(1, usize::from),
    );
    let noise = settings.noise();
    let share = |first: usize| {
        let mut tally = Tally::default();
        for episode in (first as u64..episodes).step_by(threads) {
            let ending = play(settings, (leap, noise), Kicks::new(seed, episode), |_, _| {});
            tally.count(ending.stopped, ending.contained, ending.has_left);
        }
        tally
    };
    thread::scope(|scope| {
        let shares = Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first))));
        let tallies = shares
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause)));
        tallies.fold(Tally::default(), Tally::and).summary()
    })
}
