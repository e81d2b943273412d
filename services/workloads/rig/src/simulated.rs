//! A rig with no hardware, and with the faults of one.

use std::{collections::VecDeque, os::unix::net::UnixDatagram, time::Duration};

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::{Config, Inputs, Outputs, Reading, Simulation, Wires};

/// What is happening to it. With a panel, each holds while a file of its name is there.
#[derive(Clone, Copy, Debug, Default)]
pub struct World {
    pub near: bool,
    /// The sensors repeat their last reading.
    pub stale: bool,
    pub failed: bool,
    /// The relay stays closed.
    pub stuck: bool,
    pub jammed: bool,
}

pub struct Simulated {
    pub world: World,
    pub outputs: Outputs,
    settings: Simulation,
    random: Xoshiro256PlusPlus,
    /// What is on its way to the sensors.
    in_transit: VecDeque<(Duration, bool)>,
    readings: Vec<Reading>,
    last_powered: Option<Duration>,

    last_beat: Option<Duration>,
    is_driven: bool,
    socket: Option<UnixDatagram>,
}

impl Simulated {
    pub fn new(config: &Config) -> Self {
        let settings = config.simulated.clone().unwrap_or_default();
        Self {
            world: World::default(),
            outputs: Outputs::default(),
            random: Xoshiro256PlusPlus::seed_from_u64(settings.seed),
            in_transit: VecDeque::new(),
            readings: vec![
                Reading { is_active: false, taken: Duration::ZERO };
                config.sensors.len()
            ],
            last_powered: None,
            last_beat: None,
            is_driven: false,
            socket: UnixDatagram::unbound().ok().filter(|it| it.set_nonblocking(true).is_ok()),
            settings,
        }
    }
}

impl Wires for Simulated {
    fn read(&mut self, now: Duration) -> Inputs {
        if let Some(panel) = &self.settings.panel {
            let [near, stale, failed, stuck, jammed] =
                ["near", "stale", "failed", "stuck", "jammed"].map(|it| panel.join(it).exists());
            self.world = World { near, stale, failed, stuck, jammed };
        }
        self.in_transit.push_back((now + self.settings.delay.0, self.world.near));
        while self.in_transit.get(1).is_some_and(|it| it.0 <= now) {
            self.in_transit.pop_front();
        }
        let level = self.in_transit.front().is_some_and(|it| it.1);
        for reading in self.readings.iter_mut().filter(|_| !self.world.stale) {
            *reading = Reading {
                is_active: level != self.random.random_bool(self.settings.noise),
                taken: now.saturating_sub(self.settings.delay.0),
            };
        }
        let has_supply = self
            .settings
            .watchdog
            .is_none_or(|it| self.last_beat.is_some_and(|at| now < at + it.0));
        if has_supply && (self.outputs.fan || self.world.stuck) && !self.world.jammed {
            self.last_powered = Some(now);
        }
        let read = |it: &Reading| {
            if self.world.failed { Err("the simulated sensor has failed".into()) } else { Ok(*it) }
        };
        Inputs {
            sensors: self.readings.iter().map(read).collect(),
            has_pulsed: Ok(self.last_powered.is_some_and(|at| now < at + self.settings.coast.0)),
        }
    }

    /// Whoever listens at `wires` in the panel hears each change, as a probe on the pins would.
    fn drive(&mut self, now: Duration, outputs: Outputs) -> Result<(), String> {
        let (earlier, was_driven) = (
            std::mem::replace(&mut self.outputs, outputs),
            std::mem::replace(&mut self.is_driven, true),
        );
        if earlier.heartbeat != outputs.heartbeat {
            self.last_beat = Some(now);
        }
        if (earlier != outputs || !was_driven)
            && let Some((socket, panel)) = self.socket.as_ref().zip(self.settings.panel.as_ref())
        {
            let [fan, buzzer, heartbeat] =
                [outputs.fan, outputs.buzzer, outputs.heartbeat].map(u8::from);
            let _ = socket.send_to(
                format!("fan={fan} buzzer={buzzer} heartbeat={heartbeat}").as_bytes(),
                panel.join("wires"),
            );
        }
        Ok(())
    }
}
