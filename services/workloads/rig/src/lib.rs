//! A fan that must not run while someone is near. Nothing here knows a network or a clock: time
//! is an argument, so the same inputs always give the same outputs.

mod config;
mod filter;
pub mod gpio;
mod interlock;
mod refusal;
pub mod self_test;
pub mod simulated;
pub mod stage;

use std::time::Duration;

pub use self::{
    config::{Config, Pins, Sensor, Simulation},
    interlock::{Event, Interlock},
    refusal::{Cause, Wording},
};

/// How often the sensors are read and the outputs set.
pub const TICK: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub is_active: bool,
    pub taken: Duration,
}

pub struct Inputs {
    /// In the order of the rig's file. An error says why one cannot be read.
    pub sensors: Vec<Result<Reading, String>>,
    /// Whether the tachometer has pulsed since it was last asked.
    pub has_pulsed: Result<bool, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outputs {
    pub fan: bool,
    pub buzzer: bool,
    pub heartbeat: bool,
}

pub trait Wires: Send {
    fn read(&mut self, now: Duration) -> Inputs;
    fn drive(&mut self, now: Duration, outputs: Outputs) -> Result<(), String>;
}

/// Those that the file describes, with every output low. If that fails, so does the first tick.
pub fn wires(config: &Config) -> Box<dyn Wires> {
    let mut wires: Box<dyn Wires> = match &config.pins {
        Some(pins) => Box::new(gpio::Gpio::new(pins, &config.sensors)),
        None => Box::new(simulated::Simulated::new(config)),
    };
    let _ = wires.drive(Duration::ZERO, Outputs::default());
    wires
}
