//! An agent walks at random in a disc, and the monitor's own predictive stop tries to halt it
//! before the edge.

mod episode;
pub mod plot;
mod settings;
mod tally;
mod walk;

pub use self::{
    episode::{Point, Trail, trail},
    settings::{LONGEST_EPISODE_STEPS, STEP, Settings},
    tally::{Summary, Tally, simulate},
    walk::{Kicks, Walker},
};
