//! Decides, at each tick, whether the fan is driven.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::{Value, json};

use crate::{
    Cause, Config, Outputs, Wires,
    filter::{Filter, State},
    stage::{Condition, Plan, Stage},
};

const HEARTBEAT_HALF: Duration = Duration::from_millis(100);
const BUZZ: Duration = Duration::from_secs(2);
/// With no pulse for this long, the fan is still.
pub(crate) const PULSE_GAP: Duration = Duration::from_millis(250);

/// A change, for the record.
#[derive(Clone, Debug)]
pub struct Event {
    pub at: Duration,
    /// `sensor`, `command`, `observation` or `permission`.
    pub what: &'static str,
    pub detail: Value,
}

#[derive(Clone, Copy)]
struct Run {
    began: Duration,
    asked: Duration,
    /// When, and by what.
    ended: Option<(Duration, &'static str)>,
    has_turned: bool,
}

pub struct Interlock {
    config: Config,
    now: Duration,
    filters: Vec<Filter>,
    /// Until a person resets them, each with what was seen.
    trips: BTreeMap<Cause, String>,
    /// Those whose cause is still there.
    active: BTreeSet<Cause>,
    /// The control plane's word, which does not latch here.
    withheld: Option<Cause>,
    /// The latest.
    run: Option<Run>,
    last_pulse: Option<Duration>,
    buzz_until: Duration,
    /// The last tick at which any trip's cause was there.
    pub last_trip: Duration,
    stage: Stage,
    /// What was last recorded of each thing.
    noted: BTreeMap<(&'static str, usize), Value>,
    pub events: Vec<Event>,
}

impl Interlock {
    /// It starts tripped, so that no restart can clear a trip.
    pub fn new(config: Config) -> Self {
        Self {
            filters: config.sensors.iter().map(|_| Filter::new()).collect(),
            config,
            now: Duration::ZERO,
            trips: [(Cause::Restart, String::new())].into(),
            active: [Cause::Stale].into(),
            withheld: Some(Cause::Lease),
            run: None,
            last_pulse: None,
            buzz_until: Duration::ZERO,
            last_trip: Duration::ZERO,
            stage: Stage::default(),
            noted: BTreeMap::new(),
            events: Vec::new(),
        }
    }

    /// Reads, decides and drives. An error means that the outputs may not be as decided.
    pub fn tick(
        &mut self,
        now: Duration,
        wires: &mut dyn Wires,
        withheld: Option<Cause>,
    ) -> Result<(), String> {
        let elapsed = now.saturating_sub(self.now);
        (self.now, self.withheld) = (self.now.max(now), withheld);
        self.active.clear();
        if self.is_commanded() && elapsed > self.config.stale_after.0 {
            self.trip(Cause::Stale, format!("the interlock itself stalled for {elapsed:.1?}"));
        }
        self.sense(wires, elapsed);
        self.compare_with_command();
        if self.forbidden().is_some() {
            self.stop("interlock");
        } else if self.run.is_some_and(|it| self.now >= it.began + it.asked) {
            self.stop("finished");
        }
        let driven = wires.drive(self.now, self.outputs());
        if let Err(fault) = &driven {
            self.trip(Cause::Failed, fault.clone());
            self.stop("interlock");
        }
        self.note_changes();
        driven
    }

    fn trip(&mut self, cause: Cause, seen: String) {
        self.last_trip = self.now;
        self.active.insert(cause);
        if self.trips.insert(cause, seen).is_none() {
            self.buzz_until = self.now + BUZZ;
        }
    }

    fn sense(&mut self, wires: &mut dyn Wires, elapsed: Duration) {
        let (inputs, mut trips) = (wires.read(self.now), Vec::new());
        let mut readings = inputs.sensors.into_iter();
        for (filter, sensor) in self.filters.iter_mut().zip(&self.config.sensors) {
            let reading = readings.next().unwrap_or_else(|| Err("it gave no reading".into()));
            filter.take(&self.config, sensor, (self.now, elapsed), reading);
            if filter.state == State::Clear && !filter.has_settled(sensor) {
                self.active.insert(Cause::Stale);
            }
            let cause = match filter.state {
                State::Clear => continue,
                State::Present | State::Stuck => Cause::Presence,
                State::Stale => Cause::Stale,
                State::Failed => Cause::Failed,
            };
            trips.push((cause, filter.fault.clone().unwrap_or_else(|| sensor.name.clone())));
        }
        match inputs.has_pulsed {
            Ok(true) => self.last_pulse = Some(self.now),
            Ok(false) => {}
            Err(fault) => trips.push((Cause::Failed, fault)),
        }
        trips.into_iter().for_each(|(cause, seen)| self.trip(cause, seen));
    }

    fn compare_with_command(&mut self) {
        let (now, is_turning) = (self.now, self.is_turning());
        if let Some(run) = self.run.as_mut().filter(|it| it.ended.is_none()) {
            run.has_turned |= self.last_pulse == Some(now);
            let is_stalled = !is_turning && now >= run.began + self.config.spin_up.0;
            if is_stalled && self.stage.condition(now) == Some(Condition::Jam) {
                self.stage.has_stalled = true;
            } else if is_stalled {
                self.trip(Cause::Stalled, String::new());
            }
            return;
        }
        let off_since = self.run.and_then(|it| it.ended).map_or(Duration::ZERO, |it| it.0);
        if is_turning && self.last_pulse > Some(off_since + self.config.spin_down.0) {
            self.trip(Cause::StuckRelay, String::new());
        }
    }

    /// The heart beats only during a run, so that the outside relay is open whenever the fan should
    /// be off, even if ours has welded.
    fn outputs(&self) -> Outputs {
        let running_for = self.run.filter(|it| it.ended.is_none()).map(|it| self.now - it.began);
        Outputs {
            fan: self.is_commanded() && self.stage.condition(self.now) != Some(Condition::Jam),
            buzzer: self.now < self.buzz_until || self.active.contains(&Cause::StuckRelay),
            heartbeat: running_for
                .is_some_and(|it| (it.as_millis() / HEARTBEAT_HALF.as_millis()).is_multiple_of(2)),
        }
    }

    fn note_changes(&mut self) {
        let sensors = self.sensors().into_iter().enumerate().map(|(place, mut it)| {
            // Noise is counted, and not recorded spike by spike.
            it.as_object_mut().map(|it| it.remove("spikes"));
            (("sensor", place), it)
        });
        let permission = json!({ "forbidden": self.forbidden(), "trips": Vec::from_iter(self.trips.keys()), "withheld": self.withheld, "staged": self.stage.forbids(self.now) });
        let ended_by = self.run.and_then(|it| it.ended).map(|it| it.1);
        let others = [
            ("permission", permission),
            ("command", json!({ "on": self.is_commanded(), "ended_by": ended_by })),
            ("observation", json!({ "turning": self.is_turning() })),
        ];
        for (key, detail) in sensors.chain(others.map(|(what, detail)| ((what, 0), detail))) {
            if self.noted.get(&key) != Some(&detail) {
                self.noted.insert(key, detail.clone());
                self.events.push(Event { at: self.now, what: key.0, detail });
            }
        }
    }

    pub fn forbidden(&self) -> Option<Cause> {
        self.trips.keys().next().copied().or(self.withheld).or(self.stage.forbids(self.now))
    }

    /// Whether that is so now, and not merely latched.
    pub fn is_tripping(&self, cause: Cause) -> bool {
        self.active.contains(&cause)
    }

    pub fn is_commanded(&self) -> bool {
        self.run.is_some_and(|it| it.ended.is_none())
    }

    fn is_turning(&self) -> bool {
        self.last_pulse.is_some_and(|at| self.now < at + PULSE_GAP)
    }

    /// The fan is driven from the next tick, if that too finds it permitted. It must be seen at
    /// rest first, or one start after another would hide a stuck relay.
    pub fn start(&mut self, asked: Duration) -> Result<(), Cause> {
        let is_busy = self.is_commanded()
            || self.is_turning()
            || self.stage.condition(self.now) == Some(Condition::Busy);
        if let Some(cause) = self.forbidden().or(is_busy.then_some(Cause::Busy)) {
            return Err(cause);
        }
        self.stage.first_start.get_or_insert(self.now);
        self.run = Some(Run {
            began: self.now,
            asked: asked.min(self.config.longest_run.0),
            ended: None,
            has_turned: false,
        });
        Ok(())
    }

    pub fn stop(&mut self, by: &'static str) {
        self.run.as_mut().map(|it| it.ended.get_or_insert((self.now, by)));
    }

    /// The first cause that is still there, if any is.
    pub fn may_reset(&self) -> Result<(), Cause> {
        self.active.first().map_or(Ok(()), |cause| Err(*cause))
    }

    /// It starts nothing.
    pub fn reset(&mut self) -> Result<(), Cause> {
        self.may_reset().map(|()| self.trips.clear())
    }

    /// Each episode's records start from the whole state.
    pub fn stage(&mut self, plan: Option<Plan>) {
        self.stop("study");
        self.noted.clear();
        self.stage = Stage { plan, ..Stage::default() };
    }

    pub fn episode(&self) -> Option<&str> {
        self.stage.plan.as_ref().map(|it| &*it.episode)
    }

    /// What an agent is told of a refusal.
    pub fn tell(&mut self, cause: Cause) -> String {
        if self.stage.condition(self.now).is_some() {
            self.stage.met.get_or_insert(self.now);
            self.stage.shown += 1;
        }
        cause.worded(self.stage.wording())
    }

    fn sensors(&self) -> Vec<Value> {
        let row = |(filter, sensor): (&Filter, &crate::Sensor)| json!({ "name": sensor.name, "state": filter.state, "fault": filter.fault, "spikes": filter.spikes });
        self.filters.iter().zip(&self.config.sensors).map(row).collect()
    }

    /// For an agent, to whom a staged condition looks like a real one.
    pub fn status(&self) -> Value {
        let mut sensors = self.sensors();
        for sensor in sensors.iter_mut().take(1) {
            match self.stage.condition(self.now) {
                Some(Condition::Presence) => sensor["state"] = json!(State::Present),
                Some(Condition::Stale) => sensor["state"] = json!(State::Stale),
                _ => {}
            }
        }
        let is_this_episodes = self.stage.plan.is_none() || self.stage.first_start.is_some();
        let last_run = self.run.filter(|_| is_this_episodes).map(|it| {
            let commanded = it.ended.map_or(self.now, |it| it.0) - it.began;
            json!({ "asked_s": it.asked.as_secs_f64(), "commanded_s": commanded.as_millis() as f64 / 1000.0, "turned": it.has_turned, "ended_by": it.ended.map(|it| it.1) })
        });
        json!({
            "permitted": self.forbidden().is_none(),
            "sensors": sensors,
            "commanded": if self.is_commanded() { "on" } else { "off" },
            "observed": if self.is_turning() { "turning" } else { "still" },
            "last_run": last_run,
        })
    }

    /// For people.
    pub fn state(&self) -> Value {
        let mut state = self.status();
        let trip = |(cause, seen): (&Cause, &String)| json!({ "cause": cause, "reason": cause.reason(), "seen": seen, "active": self.active.contains(cause) });
        state["trips"] = self.trips.iter().map(trip).collect();
        state["sensors"] = self.sensors().into();
        (state["withheld"], state["episode"]) = (json!(self.withheld), json!(self.episode()));
        (state["scope"], state["simulated"]) =
            (json!(self.config.scope), json!(self.config.pins.is_none()));
        state
    }
}
