//! Bring-up: each wire is tried in turn, through the interlock itself, so the fan is guarded
//! throughout.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{Cause, Config, Interlock, Outputs, TICK, Wires, interlock::PULSE_GAP};

/// For a person to do what is asked.
const PATIENCE: Duration = Duration::from_secs(30);

struct Bench<'a> {
    interlock: Interlock,
    wires: &'a mut dyn Wires,
    started: Instant,
}

impl Bench<'_> {
    /// Ticks until `done`, and says whether that came in time.
    fn until(&mut self, limit: Duration, done: impl Fn(&Interlock) -> bool) -> bool {
        let deadline = Instant::now() + limit;
        while Instant::now() < deadline {
            sleep(TICK);
            let _ = self.interlock.tick(self.started.elapsed(), self.wires, None);
            self.interlock.events.clear();
            if done(&self.interlock) {
                return true;
            }
        }
        false
    }

    fn require(&self, holds: bool, fault: &str) -> Result<(), String> {
        holds
            .then_some(())
            .ok_or_else(|| format!("{fault}. Its trips: {}", self.interlock.state()["trips"]))
    }

    fn try_all(&mut self, config: &Config, say: &dyn Fn(&str)) -> Result<(), String> {
        let observed = |state: &'static str| move |it: &Interlock| it.status()["observed"] == state;
        let is_failed = |it: &Interlock| it.may_reset() == Err(Cause::Failed);
        self.until(PULSE_GAP * 2, is_failed);
        self.require(!is_failed(&self.interlock), "the wires cannot be used")?;
        for (place, sensor) in config.sensors.iter().enumerate() {
            for (state, deed) in [
                ("clear", "Stand clear of"),
                ("present", "Set off"),
                ("clear", "The buzzer should sound. Stand clear of"),
            ] {
                say(&format!("{deed} the sensor {}.", sensor.name));
                let is_seen =
                    self.until(PATIENCE, |it| it.status()["sensors"][place]["state"] == state);
                self.require(
                    is_seen,
                    &format!(
                        "the sensor {} never read {state}; check its pin and active_low",
                        sensor.name
                    ),
                )?;
            }
        }
        let is_still = self.until(config.spin_down.0, observed("still"));
        self.require(is_still, "the tachometer pulses with the fan off; check the relay")?;
        say("The fan will now run for a moment.");
        let run = config.spin_up.0 + PULSE_GAP;
        let has_started = self.interlock.reset().and_then(|()| self.interlock.start(run)).is_ok();
        let has_turned = has_started && self.until(run, observed("turning"));
        self.require(
            has_turned,
            "the tachometer did not pulse; check it, the fan's supply and both relays",
        )?;
        self.interlock.stop("self-test");
        let has_stopped = self.until(config.spin_down.0 + PULSE_GAP, observed("still"));
        self.require(has_stopped, "the fan did not stop within spin_down; check the relay")
    }
}

/// `say` tells the person what to do. The outputs are off afterwards, whatever came of it.
pub fn run(config: &Config, wires: &mut dyn Wires, say: &dyn Fn(&str)) -> Result<(), String> {
    let mut bench =
        Bench { interlock: Interlock::new(config.clone()), wires, started: Instant::now() };
    let tried = bench.try_all(config, say);
    tried.and(bench.wires.drive(bench.started.elapsed(), Outputs::default()))
}
