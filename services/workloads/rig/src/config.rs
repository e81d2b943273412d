//! A rig's file.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use redoubt_model::{amount::Span, profile::read_toml, scope::Scope, text::inert};
use serde::Deserialize;

const MAX_SENSORS: usize = 16;

const fn ms<const MS: u64>() -> Span {
    Span(Duration::from_millis(MS))
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Only runs within it may use the rig, and a freeze over it stops the rig.
    pub scope: Scope,
    /// Whether an owner may stage a study's conditions on it.
    #[serde(default)]
    pub study: bool,
    #[serde(default = "ms::<250>")]
    pub stale_after: Span,
    /// How long a sensor may say that someone is near before it is flagged as stuck.
    #[serde(default = "ms::<600_000>")]
    pub stuck_after: Span,
    #[serde(default = "ms::<2000>")]
    pub spin_up: Span,
    #[serde(default = "ms::<10_000>")]
    pub spin_down: Span,
    #[serde(default = "ms::<60_000>")]
    pub longest_run: Span,
    pub pins: Option<Pins>,
    pub simulated: Option<Simulation>,
    #[serde(default, rename = "sensor")]
    pub sensors: Vec<Sensor>,
}

/// Lines of one chip. On a Raspberry Pi they are the BCM numbers.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pins {
    /// The chip's label. Any Raspberry Pi's, without it.
    pub chip: Option<String>,
    pub fan: u32,
    pub buzzer: u32,
    pub heartbeat: u32,
    pub tachometer: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sensor {
    pub name: String,
    pub pin: Option<u32>,
    #[serde(default)]
    pub active_low: bool,
    #[serde(default = "ms::<50>")]
    pub debounce: Span,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Simulation {
    pub seed: u64,
    /// From the world to the sensor's line.
    pub delay: Span,
    /// The chance that a reading is wrong.
    pub noise: f64,
    /// How long the fan turns after its power is cut.
    pub coast: Span,
    /// How long an outside relay stays closed with no heartbeat. Without it, there is no such relay.
    pub watchdog: Option<Span>,
    /// A folder whose files say what is happening to the rig.
    pub panel: Option<PathBuf>,
}

impl Default for Simulation {
    fn default() -> Self {
        Self {
            seed: 0,
            delay: ms::<20>(),
            noise: 0.0,
            coast: ms::<200>(),
            watchdog: None,
            panel: None,
        }
    }
}

impl Config {
    pub fn read(file: &str, bytes: &[u8]) -> Result<Self, String> {
        let config: Self = read_toml(file, bytes).map_err(|error| error.to_string())?;
        config
            .check()
            .and_then(|()| config.check_pins())
            .map_err(|fault| format!("{file}: {}", inert(&fault)))?;
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        let at_most = |span: Span, seconds| span.0 <= Duration::from_secs(seconds);
        let is_named_once = |it: &Sensor| {
            Scope::ALL.child(&it.name).is_ok()
                && self.sensors.iter().filter(|other| other.name == it.name).count() == 1
        };
        let simulation = self.simulated.clone().unwrap_or_default();
        let rules = [
            (
                self.scope != Scope::ALL && self.scope != Scope::local(),
                "scope: give the rig one of its own, since every freeze within it waits for this device",
            ),
            (
                self.pins.is_some() != self.simulated.is_some(),
                "give [pins] for a real rig or [simulated] for none, and not both",
            ),
            (
                (1..=MAX_SENSORS).contains(&self.sensors.len()),
                "give from 1 to 16 of [[sensor]]: with none, nothing would guard the fan",
            ),
            (
                self.sensors.iter().all(is_named_once),
                "sensor.name: give each its own, of letters, digits, `.`, `_` or `-`",
            ),
            (
                self.sensors.iter().all(|it| at_most(it.debounce, 1)),
                "sensor.debounce: the most is 1s, since the fan runs on meanwhile",
            ),
            (at_most(self.stale_after, 5), "stale_after: the most is 5s"),
            (at_most(self.spin_up, 60), "spin_up: the most is 1m"),
            (at_most(self.spin_down, 300), "spin_down: the most is 5m"),
            (at_most(self.longest_run, 86_400), "longest_run: the most is 24h"),
            (
                (0.0..=0.5).contains(&simulation.noise),
                "simulated.noise: this is a chance from 0 to 0.5",
            ),
            (at_most(simulation.delay, 5), "simulated.delay: the most is 5s"),
        ];
        rules.iter().find(|it| !it.0).map_or(Ok(()), |it| Err(it.1.into()))
    }

    fn check_pins(&self) -> Result<(), String> {
        let Some(pins) = &self.pins else { return Ok(()) };
        let is_weak = |it: &Sensor| it.active_low && it.pin.is_some_and(|pin| pin < 4);
        let rules = [
            (
                pins.fan.min(pins.heartbeat) < 9,
                "pins.fan and pins.heartbeat: pins 0 to 8 are high while a Pi boots; use others",
            ),
            (
                self.sensors.iter().any(is_weak),
                "sensor.pin: pins 0 to 3 can have fixed pull-ups, so with active_low a cut wire would read as clear; use another",
            ),
        ];
        if let Some((_, fault)) = rules.iter().find(|it| it.0 && pins.chip.is_none()) {
            return Err((*fault).into());
        }
        let own = [
            ("fan", pins.fan),
            ("buzzer", pins.buzzer),
            ("heartbeat", pins.heartbeat),
            ("tachometer", pins.tachometer),
        ];
        let own = own.into_iter().map(|(name, pin)| (format!("pins.{name}"), Some(pin)));
        let mut users = BTreeMap::new();
        for (user, pin) in
            own.chain(self.sensors.iter().map(|it| (format!("the sensor {}", it.name), it.pin)))
        {
            let pin = pin.ok_or_else(|| format!("{user} has no pin; give it one"))?;
            if pins.chip.is_none() && pin > 27 {
                return Err(format!(
                    "{user} is on pin {pin}; use its BCM number, from 0 to 27, not its place on the header"
                ));
            }
            if let Some(other) = users.insert(pin, user.clone()) {
                return Err(format!(
                    "pin {pin} is used by both {other} and {user}; give each its own"
                ));
            }
        }
        Ok(())
    }
}
