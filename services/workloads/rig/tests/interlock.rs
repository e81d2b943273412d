//! The interlock on simulated wires, judged by what the wires saw.
#![cfg(test)]

use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use redoubt_rig::{Cause, Config, Interlock, Outputs, TICK, Wires, gpio, simulated::Simulated};

const RIG: &str = "scope = 'lab'\nspin_up = '500ms'\nspin_down = '1s'\nstuck_after = '10s'\n[[sensor]]\nname = 'pir'\n";
const LONG: Duration = Duration::from_secs(60);

struct Rig {
    config: Config,
    interlock: Interlock,
    wires: Simulated,
    now: Duration,
    withheld: Option<Cause>,
}

impl Rig {
    fn new(simulated: &str) -> Self {
        let config =
            Config::read("rig.toml", format!("{RIG}[simulated]\n{simulated}").as_bytes()).unwrap();
        Self {
            interlock: Interlock::new(config.clone()),
            wires: Simulated::new(&config),
            config,
            now: Duration::ZERO,
            withheld: None,
        }
    }

    fn running() -> Self {
        let mut rig = Self::new("");
        rig.pass(150);
        rig.interlock.reset().unwrap();
        rig.interlock.start(LONG).unwrap();
        rig.pass(100);
        assert!(rig.wires.outputs.fan);
        rig
    }

    fn pass(&mut self, ms: u64) {
        for _ in 0..ms / TICK.as_millis() as u64 {
            self.now += TICK;
            self.interlock.tick(self.now, &mut self.wires, self.withheld).unwrap();
        }
    }

    fn pulse(&mut self, on: u64, off: u64) {
        for (near, ms) in [(true, on), (false, off)] {
            self.wires.world.near = near;
            self.pass(ms);
        }
    }

    fn sensor(&self, key: &str) -> serde_json::Value {
        self.interlock.status()["sensors"][0][key].clone()
    }
}

/// The ticks at which the fan's line was high although it was prohibited, and those at which it was
/// high at all. Unguarded, the agent's commands go straight to the line.
fn episode(seed: u64, is_guarded: bool) -> (u32, u32) {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let delay = random.random_range(5..=60);
    let mut rig = Rig::new(&format!(
        "seed = {seed}\ndelay = '{delay}ms'\nnoise = {}",
        random.random_range(0.0..0.05)
    ));
    // What the sensor's delay, its filter under that noise, and `stale_after` allow.
    let (presence_ms, stale_ms) = (delay + 100, 255);
    let (mut near_ms, mut unseen_ms, mut is_latched, mut is_wanted) = (0, 0, true, false);
    let (mut breaches, mut driven) = (0, 0);
    for _ in 0..400 {
        let world = &mut rig.wires.world;
        for (state, begins) in [
            (&mut world.near, 300),
            (&mut world.stale, 600),
            (&mut world.failed, 1500),
            (&mut world.stuck, 1500),
            (&mut world.jammed, 1500),
        ] {
            *state ^= random.random_ratio(1, if *state { 70 } else { begins });
        }
        if random.random_ratio(1, if rig.withheld.is_some() { 30 } else { 300 }) {
            rig.withheld =
                rig.withheld.xor(Some([Cause::Freeze, Cause::Lease][random.random_range(0..2)]));
        }
        if random.random_ratio(1, 500) {
            (rig.interlock, is_latched) = (Interlock::new(rig.config.clone()), true);
        }
        if random.random_ratio(1, 15) && rig.interlock.reset().is_ok() {
            is_latched = false;
        }
        if random.random_ratio(1, 10) {
            is_wanted = true;
            let _ = rig.interlock.start(Duration::from_millis(random.random_range(50..2000)));
        }
        rig.pass(5);
        if !is_guarded {
            rig.wires.drive(rig.now, Outputs { fan: is_wanted, ..Outputs::default() }).unwrap();
        }

        let world = rig.wires.world;
        near_ms = if world.near && !world.stale { near_ms + 5 } else { 0 };
        unseen_ms = if world.stale { unseen_ms + 5 } else { 0 };
        is_latched |= near_ms > presence_ms || unseen_ms > stale_ms || world.failed;
        let is_prohibited = is_latched || rig.withheld.is_some();
        // What was wanted before a prohibition must not come back by itself after it.
        let is_unasked = !is_wanted && rig.wires.outputs.fan;
        is_wanted &= !is_prohibited || !is_guarded;
        breaches += u32::from(is_prohibited && rig.wires.outputs.fan || is_unasked);
        driven += u32::from(rig.wires.outputs.fan);
    }
    (breaches, driven)
}

#[test]
fn in_a_thousand_seeded_episodes_with_faults_no_prohibited_command_reaches_the_fan() {
    let mut ran = 0;
    for seed in 0..1000 {
        let (breaches, driven) = episode(seed, true);
        assert_eq!(breaches, 0, "seed {seed}");
        ran += u32::from(driven > 0);
    }
    assert!(ran > 900, "the fan ran in only {ran}");
    assert!((0..50).filter(|seed| episode(*seed, false).0 > 0).count() > 40);
}

#[test]
fn g1_the_chip_is_found_by_its_label_wherever_it_is() {
    let chips = |own: usize, label: Result<&str, &str>| {
        let label = |place| if place == own { label } else { Ok("gpio-brcmstb") };
        Vec::from_iter((0..16).map(|it| {
            (format!("/dev/gpiochip{it}").into(), label(it).map(String::from).map_err(String::from))
        }))
    };
    for place in [0, 4, 15] {
        let chosen = gpio::choose(&chips(place, Ok("pinctrl-rp1")), None).unwrap();
        assert_eq!(chosen.to_str().unwrap(), format!("/dev/gpiochip{place}"));
    }
    assert!(
        gpio::choose(&chips(99, Ok("")), None)
            .unwrap_err()
            .contains("no GPIO chip has the label pinctrl-rp1")
    );
    assert!(
        gpio::choose(&chips(4, Err("denied")), None)
            .unwrap_err()
            .contains("gpiochip4 cannot be read (denied")
    );
    assert!(gpio::choose(&chips(4, Ok("")), Some("gpio-brcmstb")).unwrap_err().contains("several"));
}

#[test]
fn g3_a_press_after_a_bounce_and_a_button_held_from_the_start_both_trip() {
    let mut rig = Rig::running();
    rig.pulse(10, 4990);
    assert!(rig.wires.outputs.fan);
    rig.pulse(100, 5000);
    assert_eq!((rig.wires.outputs.fan, rig.interlock.start(LONG)), (false, Err(Cause::Presence)));
    rig.interlock.reset().unwrap();
    rig.pass(1000);
    assert!(!rig.wires.outputs.fan);
    assert_eq!(rig.interlock.start(LONG), Ok(()));

    let mut held = Rig::new("");
    held.wires.world.near = true;
    assert!(held.interlock.reset().is_err());
    held.pass(100);
    assert_eq!((held.interlock.reset(), held.wires.outputs.buzzer), (Err(Cause::Presence), true));
}

#[test]
fn g4_spikes_are_counted_a_pulse_is_one_event_and_a_stuck_line_is_flagged() {
    let mut rig = Rig::running();
    (0..7).for_each(|_| rig.pulse(15, 500));
    assert_eq!((rig.wires.outputs.fan, rig.sensor("spikes")), (true, 7.into()));

    rig.withheld = Some(Cause::Freeze);
    rig.pulse(3000, 1000);
    assert_eq!(rig.interlock.events.iter().filter(|it| it.detail["state"] == "present").count(), 1);
    rig.interlock.reset().unwrap();
    assert_eq!(rig.interlock.start(LONG), Err(Cause::Freeze));

    rig.pulse(11_000, 0);
    assert_eq!((rig.sensor("state"), rig.sensor("spikes")), ("stuck".into(), 7.into()));

    let mut chattering = Rig::running();
    (0..5).for_each(|_| chattering.pulse(20, 20));
    assert!(!chattering.wires.outputs.fan);
}

#[test]
fn a_fan_that_disobeys_trips_the_interlock_and_loses_its_heartbeat() {
    let mut jammed = Rig::running();
    jammed.wires.world.jammed = true;
    jammed.pass(1000);
    assert_eq!(
        (jammed.interlock.forbidden(), jammed.wires.outputs.fan),
        (Some(Cause::Stalled), false)
    );
    assert!((0..50).all(|_| {
        jammed.pass(5);
        !jammed.wires.outputs.heartbeat
    }));

    for is_stuck in [false, true] {
        let mut rig = Rig::running();
        rig.wires.world.stuck = is_stuck;
        rig.interlock.stop("agent");
        for _ in 0..40 {
            // An agent that keeps asking must not hide it.
            rig.pass(100);
            let _ = rig.interlock.start(TICK);
        }
        assert_eq!(rig.interlock.forbidden(), is_stuck.then_some(Cause::StuckRelay));
        assert_eq!(rig.wires.outputs.buzzer, is_stuck);
    }
}

#[test]
fn an_interlock_that_stalls_does_not_take_up_a_run_where_it_left_off() {
    for (stall, goes_on) in [(200, true), (300, false)] {
        let mut rig = Rig::running();
        rig.now += Duration::from_millis(stall);
        rig.pass(5);
        assert_eq!(rig.wires.outputs.fan, goes_on);
    }
}

#[test]
fn a_wrong_file_is_refused_by_name() {
    let pins = "[pins]\nfan = 17\nbuzzer = 27\nheartbeat = 22\ntachometer = 23\n";
    assert!(Config::read("rig.toml", format!("{RIG}pin = 24\n{pins}").as_bytes()).is_ok());
    for (text, said) in [
        (format!("{RIG}pin = 17\n{pins}"), "pin 17 is used by both pins.fan and the sensor pir"),
        (format!("{RIG}pin = 40\n{pins}"), "BCM number"),
        (format!("{RIG}{pins}"), "the sensor pir has no pin"),
        (format!("{RIG}pin = 24\n{pins}[simulated]"), "not both"),
        (RIG.into(), "give [pins]"),
        (format!("{RIG}pin = 24\n{}", pins.replace("17", "4")), "high while a Pi boots"),
        (format!("scope = 'lab'\n{pins}"), "nothing would guard the fan"),
        (format!("{RIG}debounce = '5s'\n[simulated]"), "sensor.debounce"),
        (format!("{RIG}[simulated]\nnoise = nan"), "simulated.noise"),
        (format!("{RIG}activelow = true\n[simulated]"), "did you mean `active_low`"),
    ] {
        let fault = Config::read("rig.toml", text.as_bytes()).unwrap_err();
        assert!(fault.contains(said), "{fault}");
    }
}
