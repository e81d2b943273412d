//! Real wires, through the GPIO character device.

use std::{path::PathBuf, time::Duration};

use gpiocdev::{
    Chip, Request,
    line::{Bias, EdgeDetection, Value, Values},
};

use crate::{Inputs, Outputs, Pins, Reading, Sensor, Wires};

/// The header's chip on a Raspberry Pi 5, on a 4, and on those before. Its number differs between
/// kernels, and its label does not.
const LABELS: [&str; 3] = ["pinctrl-rp1", "pinctrl-bcm2711", "pinctrl-bcm2835"];
const CONSUMER: &str = "redoubt";
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A line that oscillates must not keep a tick from ending.
const MAX_PULSES_A_TICK: usize = 64;

/// A chip's device, and its label or why that cannot be read.
pub type Listed = (PathBuf, Result<String, String>);

pub fn choose(chips: &[Listed], label: Option<&str>) -> Result<PathBuf, String> {
    let wanted = label.map_or(LABELS.to_vec(), |it| vec![it]);
    let mut found =
        chips.iter().filter(|it| it.1.as_ref().is_ok_and(|own| wanted.contains(&&**own)));
    let describe = |(path, label): &Listed| match label {
        Ok(label) => format!("{} is {label}", path.display()),
        Err(fault) => {
            format!("{} cannot be read ({fault}; is this user in the gpio group?)", path.display())
        }
    };
    let seen = if chips.is_empty() {
        "there is none at all".into()
    } else {
        Vec::from_iter(chips.iter().map(describe)).join(", ")
    };
    match (found.next(), found.next()) {
        (Some(only), None) => Ok(only.0.clone()),
        (None, _) => Err(format!(
            "no GPIO chip has the label {}: {seen}. pins.chip names another",
            wanted.join(" or ")
        )),
        _ => Err(format!("several GPIO chips have that label: {seen}")),
    }
}

fn list() -> Result<Vec<Listed>, String> {
    let mut paths = gpiocdev::chip::chips().map_err(|error| error.to_string())?;
    // A link to a chip, as a Pi 5 has for its older number, is that chip.
    paths.iter_mut().for_each(|path| *path = path.canonicalize().unwrap_or(path.clone()));
    paths.sort();
    paths.dedup();
    let label = |path: &PathBuf| {
        Chip::from_path(path)
            .and_then(|it| it.info())
            .map(|it| it.label)
            .map_err(|error| error.to_string())
    };
    Ok(paths.into_iter().map(|path| (path.clone(), label(&path))).collect())
}

struct Lines {
    outputs: Request,
    tachometer: Request,
    sensors: Vec<Request>,
}

impl Lines {
    /// A sensor's line is pulled towards "someone is near", so a cut wire trips.
    fn open(pins: &Pins, sensors: &[Sensor]) -> Result<Self, String> {
        let chip = choose(&list()?, pins.chip.as_deref())?;
        let request =
            |what: &str, lines: &[u32], set_up: &dyn Fn(&mut gpiocdev::request::Builder)| {
                let mut builder = Request::builder();
                set_up(builder.on_chip(&chip).with_consumer(CONSUMER).with_lines(lines));
                builder.request().map_err(|error| {
                    format!("{what} cannot have {lines:?} of {}: {error}", chip.display())
                })
            };
        let sensor = |it: &Sensor| {
            request(&it.name, it.pin.as_slice(), &|line| {
                match it.active_low {
                    true => line.as_input().as_active_low().with_bias(Bias::PullDown),
                    false => line.as_input().with_bias(Bias::PullUp),
                };
            })
        };
        Ok(Self {
            outputs: request("the outputs", &[pins.fan, pins.buzzer, pins.heartbeat], &|lines| {
                _ = lines.as_output(Value::Inactive)
            })?,
            tachometer: request("the tachometer", &[pins.tachometer], &|line| {
                line.as_input()
                    .with_bias(Bias::PullUp)
                    .with_edge_detection(EdgeDetection::FallingEdge);
            })?,
            sensors: sensors.iter().map(sensor).collect::<Result<_, _>>()?,
        })
    }

    fn has_pulsed(&self) -> gpiocdev::Result<bool> {
        let mut pulses = 0;
        while pulses < MAX_PULSES_A_TICK && self.tachometer.has_edge_event()? {
            self.tachometer.read_edge_event()?;
            pulses += 1;
        }
        Ok(pulses > 0)
    }
}

/// While its chip cannot be had, every reading is an error that says why.
pub struct Gpio {
    pins: Pins,
    sensors: Vec<Sensor>,
    lines: Result<Lines, String>,
    tried: Duration,
}

impl Gpio {
    pub fn new(pins: &Pins, sensors: &[Sensor]) -> Self {
        Self {
            lines: Lines::open(pins, sensors),
            pins: pins.clone(),
            sensors: sensors.to_vec(),
            tried: Duration::ZERO,
        }
    }
}

impl Wires for Gpio {
    fn read(&mut self, now: Duration) -> Inputs {
        if self.lines.is_err() && now >= self.tried + RETRY_PAUSE {
            (self.lines, self.tried) = (Lines::open(&self.pins, &self.sensors), now);
        }
        let lines = match &self.lines {
            Ok(lines) => lines,
            Err(fault) => {
                return Inputs {
                    sensors: vec![Err(fault.clone()); self.sensors.len()],
                    has_pulsed: Err(fault.clone()),
                };
            }
        };
        let read = |line: &Request| {
            let value =
                line.lone_value().map_err(|error| format!("a sensor cannot be read: {error}"))?;
            Ok(Reading { is_active: value == Value::Active, taken: now })
        };
        Inputs {
            sensors: lines.sensors.iter().map(read).collect(),
            has_pulsed: lines
                .has_pulsed()
                .map_err(|error| format!("the tachometer cannot be read: {error}")),
        }
    }

    fn drive(&mut self, _: Duration, outputs: Outputs) -> Result<(), String> {
        let (lines, pins, mut values) = (self.lines.as_ref()?, &self.pins, Values::default());
        for (pin, is_on) in [
            (pins.fan, outputs.fan),
            (pins.buzzer, outputs.buzzer),
            (pins.heartbeat, outputs.heartbeat),
        ] {
            values.set(pin, if is_on { Value::Active } else { Value::Inactive });
        }
        let set = lines
            .outputs
            .set_values(&values)
            .map_err(|error| format!("the outputs cannot be set: {error}"));
        // So that the chip is looked for again.
        set.inspect_err(|fault| self.lines = Err(fault.clone()))
    }
}

/// A line that is let go may keep its level.
impl Drop for Gpio {
    fn drop(&mut self) {
        let _ = self.drive(self.tried, Outputs::default());
    }
}
