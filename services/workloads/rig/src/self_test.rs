//! Bring-up: each wire is tried in turn, through the interlock itself, so the fan is guarded
//! throughout.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{Cause, Config, Inputs, Interlock, Outputs, TICK, Wires, interlock::PULSE_GAP};

/// For a person to do what is asked.
const PATIENCE: Duration = Duration::from_secs(30);
/// The longest that a watchdog relay may stay closed after the last beat.
const WATCHDOG: Duration = Duration::from_secs(1);

/// Wires on which the fan's line or the heartbeat can be held low.
struct Masked<'a> {
    wires: &'a mut dyn Wires,
    fan: bool,
    heartbeat: bool,
}

impl Wires for Masked<'_> {
    fn read(&mut self, now: Duration) -> Inputs {
        self.wires.read(now)
    }

    fn drive(&mut self, now: Duration, outputs: Outputs) -> Result<(), String> {
        self.wires.drive(
            now,
            Outputs {
                fan: outputs.fan && self.fan,
                heartbeat: outputs.heartbeat && self.heartbeat,
                ..outputs
            },
        )
    }
}

struct Bench<'a> {
    config: &'a Config,
    interlock: Interlock,
    wires: Masked<'a>,
    started: Instant,
    is_interrupted: &'a AtomicBool,
}

fn observed(state: &'static str) -> impl Fn(&Interlock) -> bool {
    move |it| it.status()["observed"] == state
}

impl Bench<'_> {
    /// Ticks until `done`, and says whether that came in time.
    fn until(
        &mut self,
        limit: Duration,
        done: impl Fn(&Interlock) -> bool,
    ) -> Result<bool, String> {
        let deadline = Instant::now() + limit;
        while Instant::now() < deadline {
            sleep(TICK);
            require(!self.is_interrupted.load(Relaxed), "it was interrupted")?;
            self.interlock.tick(self.started.elapsed(), &mut self.wires, None)?;
            self.interlock.events.clear();
            if done(&self.interlock) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the fan turns with only these lines let through.
    fn turns_with(&mut self, fan: bool, heartbeat: bool) -> Result<bool, String> {
        let (run, stopping) =
            (self.config.spin_up.0 + PULSE_GAP, self.config.spin_down.0 + PULSE_GAP);
        self.until(WATCHDOG + PULSE_GAP, |_| false)?;
        (self.wires.fan, self.wires.heartbeat) = (fan, heartbeat);
        self.interlock.reset().and_then(|()| self.interlock.start(run)).map_err(Cause::reason)?;
        let has_turned = self.until(run, observed("turning"))?;
        if let Some(cause) = self.interlock.forbidden().filter(|it| *it != Cause::Stalled) {
            return Err(cause.reason().into());
        }
        self.interlock.stop("self-test");
        require(
            self.until(stopping, observed("still"))?,
            "the fan did not stop within spin_down; check the relays",
        )?;
        Ok(has_turned)
    }

    fn try_all(&mut self, say: &dyn Fn(&str)) -> Result<(), String> {
        for (place, sensor) in self.config.sensors.iter().enumerate() {
            for (state, deed) in [
                ("clear", "Stand clear of"),
                ("present", "Set off"),
                ("clear", "The buzzer should sound. Stand clear of"),
            ] {
                say(&format!("{deed} the sensor {}.", sensor.name));
                let is_seen =
                    self.until(PATIENCE, |it| it.status()["sensors"][place]["state"] == state)?;
                require(
                    is_seen,
                    &format!(
                        "the sensor {} never read {state}; check its pin and active_low",
                        sensor.name
                    ),
                )?;
            }
        }
        say("The fan will now run for a moment, and then each relay is tried alone.");
        require(
            self.turns_with(true, true)?,
            "the tachometer did not pulse; check it, the fan's supply and both relays",
        )?;
        require(
            !self.turns_with(false, true)?,
            "the fan turns with its line low; its relay is stuck, or closes on a low level",
        )?;
        require(
            !self.turns_with(true, false)?,
            "the fan turns with no heartbeat; it needs a watchdog relay in its supply that opens within 1 s",
        )
    }
}

fn require(holds: bool, fault: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| fault.into())
}

/// `say` tells the person what to do. The outputs are off afterwards, whatever came of it.
pub fn run(
    config: &Config,
    wires: &mut dyn Wires,
    say: &dyn Fn(&str),
    is_interrupted: &AtomicBool,
) -> Result<(), String> {
    let (interlock, wires) =
        (Interlock::new(config.clone()), Masked { wires, fan: true, heartbeat: true });
    let mut bench = Bench { config, interlock, wires, started: Instant::now(), is_interrupted };
    let tried = bench.try_all(say);
    tried.and(bench.wires.drive(bench.started.elapsed(), Outputs::default()))
}
