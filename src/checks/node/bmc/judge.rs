//! Judges what a BMC says, update by update. Present states and new events count, and old events are history.

use std::collections::BTreeMap;

use super::conditions::{Condition, PRESENT, amount, part_of};
use super::parts;
use crate::check::causes::HEAT;
use crate::facts::bmc::{Error, Event, Reading, SENSOR_SPECIFIC, Sensor, SensorKey, THRESHOLD, Update};
use crate::model::{Code, Effect, Finding, Judgement, Keep, Metric, NODE, Part, PartId};

/// The warmest air that ASHRAE's class A2 allows, which is the class of most servers. Some BMCs warn only far above it.
const WARMEST_INLET_CELSIUS: f64 = 35.0;
/// The number of old faults that a note spells out.
const OLD_FAULTS_LISTED: usize = 4;

/// What the run has seen of one sensor.
struct Seen {
    /// The states that it had when it was first read.
    first_states: u16,
    /// Every state that it has had.
    any_states: u16,
}

#[derive(Default)]
pub struct Judge {
    pub has_begun: bool,
    pub has_finished: bool,
    pub trouble: Option<Error>,
    /// What the BMC does not give, or cannot hold.
    pub gaps: Vec<String>,
    pub inlet_celsius: Option<f64>,
    pub watts: Option<f64>,
    inlet: Option<SensorKey>,
    old_entries: u16,
    new_events: u32,
    seen: BTreeMap<SensorKey, Seen>,
    /// The parts that have been passed on.
    parts: BTreeMap<PartId, Part>,
    /// The worst reading of each fan and temperature.
    extremes: Vec<Metric>,
}

fn is_supply_status(sensor: &Sensor) -> bool {
    sensor.sensor_type == Sensor::POWER_SUPPLY && sensor.reading_type == SENSOR_SPECIFIC
}

fn removal() -> Condition {
    Condition::new(Code::PartMissing, "the power supply was removed during the run", "removal")
}

/// An event in a list, like `2026-03-01 10:00:00, PS1 Status: the power supply has failed`.
pub fn listed(event: &Event, condition: &Condition) -> String {
    let time = event.time().unwrap_or_else(|| format!("event {}", event.id));
    format!("{time}, {}: {}", event.sensor.name, condition.meaning)
}

impl Judge {
    pub fn parts(&self) -> Vec<Part> {
        self.parts.values().cloned().collect()
    }

    /// Passes a part on, unless all that it says has been said. What was known of it before is kept.
    fn describe(&mut self, new: Part, out: &mut Judgement) {
        let is_known =
            |old: &Part| new.serial.is_none() && new.details.keys().all(|name| old.details.contains_key(name));
        match self.parts.get(&new.id) {
            Some(old) if is_known(old) => {}
            old => {
                let part = parts::merged(old, new);
                self.parts.insert(part.id.clone(), part.clone());
                out.parts.push(part);
            }
        }
    }

    fn find(&mut self, sensor: &Sensor, condition: &Condition, opening: &str, out: &mut Judgement) {
        self.describe(part_of(sensor), out);
        out.find_once(condition.finding(sensor, opening));
    }

    pub fn condition_of(&self, event: &Event) -> Option<Condition> {
        let Event { sensor, state, value, .. } = event;
        if event.is_asserted {
            Condition::of(sensor, *state, *value, self.inlet == Some(sensor.key))
        } else {
            (is_supply_status(sensor) && *state == PRESENT).then(removal)
        }
    }

    fn keep_extreme(&mut self, part: &PartId, name: &str, value: f64, unit: &str, keep: Keep) {
        Judgement::default().metric(part, name, value, unit, keep).add_to(&mut self.extremes);
    }

    fn take_value(&mut self, sensor: &Sensor, value: f64, states: u16, out: &mut Judgement) {
        let is_better_high = sensor.sensor_type == Sensor::FAN || sensor.is_thermal_margin();
        if is_better_high || sensor.sensor_type == Sensor::TEMPERATURE {
            let keep = if is_better_high { Keep::Lowest } else { Keep::Highest };
            self.keep_extreme(&parts::controller_id(), &sensor.name, value, sensor.unit.into(), keep);
        }
        if self.inlet == Some(sensor.key) {
            self.inlet_celsius = Some(value);
            self.keep_extreme(NODE, "inlet", value, "°C", Keep::Highest);
            if value > WARMEST_INLET_CELSIUS && states == 0 {
                let meaning = format!(
                    "it reads {}, and servers are made for {WARMEST_INLET_CELSIUS} °C at most",
                    amount(sensor, value)
                );
                let condition = Condition::new(Code::InletHot, meaning, &format!("{HEAT} non-critical"));
                self.find(sensor, &condition, "The BMC says of", out);
            }
        }
    }

    fn take_reading(&mut self, sensor: &Sensor, Reading { value, states }: Reading, out: &mut Judgement) {
        let seen = self.seen.entry(sensor.key).or_insert(Seen { first_states: states, any_states: 0 });
        seen.any_states |= states;
        let Seen { first_states, any_states } = *seen;
        let has = |states: u16, state: u8| states >> state & 1 == 1;
        if let Some(value) = value {
            self.take_value(sensor, value, states, out);
        }
        if is_supply_status(sensor) && states != 0 {
            self.describe(parts::fitted(part_of(sensor)), out);
        } else if is_supply_status(sensor) && has(any_states, PRESENT) {
            self.find(sensor, &removal(), "The BMC says of", out);
        }
        // Of the thresholds that are crossed, only the gravest is worth saying.
        let most = if sensor.reading_type == THRESHOLD { 1 } else { usize::MAX };
        for state in (0..15).rev().filter(|&state| has(states, state)).take(most) {
            match Condition::of(sensor, state, value, self.inlet == Some(sensor.key)) {
                Some(condition) if condition.is_momentary && has(first_states, state) => {
                    let message =
                        format!("The BMC still shows an earlier state of {}: {}.", sensor.name, condition.meaning);
                    out.find_once(Finding::new(Code::BmcNote, NODE, &message).about(&message));
                }
                Some(condition) => self.find(sensor, &condition, "The BMC says of", out),
                None => {}
            }
        }
    }

    fn take_history(&self, events: &[Event], out: &mut Judgement) {
        let fault = |event: &Event| {
            let is_fault = |condition: &Condition| condition.code.entry().effect > Effect::Info && event.is_asserted;
            Some(listed(event, &self.condition_of(event).filter(is_fault)?))
        };
        let faults = Vec::from_iter(events.iter().filter_map(fault));
        if !faults.is_empty() {
            let message = format!(
                "Before the run the BMC's log had {} entries. Of the {} that were decoded, {} tell of faults, last: {}.",
                self.old_entries,
                events.len(),
                faults.len(),
                faults[faults.len().saturating_sub(OLD_FAULTS_LISTED)..].join("; ")
            );
            out.findings.push(Finding::new(Code::BmcNote, NODE, message).about("history"));
        }
    }

    pub fn take(&mut self, update: &Update, out: &mut Judgement) {
        match update {
            Update::Began(controller) => {
                self.has_begun = true;
                self.describe(parts::controller(controller), out);
                match &controller.log {
                    Ok((info, _)) => {
                        self.old_entries = info.entries;
                        self.gaps.extend(info.is_full.then(|| "its event log is full, and may miss new events".into()));
                    }
                    Err(error) => self.gaps.push(format!("its event log could not be read, since {error}")),
                }
            }
            Update::Sensors(Ok(sensors)) if sensors.is_empty() => self.gaps.push("it lists no sensor".into()),
            Update::Sensors(Ok(_)) => {}
            Update::Sensors(Err(error)) => self.gaps.push(format!("its sensors could not be listed, since {error}")),
            Update::Inlet(key) => self.inlet = Some(*key),
            Update::Reading(sensor, Some(reading)) => self.take_reading(sensor, *reading, out),
            // Some BMCs show a fan that has stopped just as they show an empty header.
            Update::Reading(sensor, None)
                if sensor.sensor_type == Sensor::FAN && self.seen.contains_key(&sensor.key) =>
            {
                let condition = Condition::new(Code::BmcWarning, "it had a reading, and now has none", "silence");
                self.find(sensor, &condition, "The BMC says of", out);
            }
            Update::Reading(_, None) => {}
            Update::Power(watts) => {
                self.watts = Some(*watts);
                self.keep_extreme(NODE, "node_power", *watts, "W", Keep::Highest);
            }
            Update::Fru(fru) => self.describe(parts::fru(fru), out),
            Update::History(events) => self.take_history(events, out),
            Update::Event(event) => {
                self.new_events = self.new_events.saturating_add(1);
                if let Some(condition) = self.condition_of(event) {
                    self.find(&event.sensor, &condition, &format!("The BMC logged event {} for", event.id), out);
                }
            }
            Update::Finished => self.has_finished = true,
            Update::Trouble(error) => {
                self.trouble = Some(error.clone());
                // The charts then show a gap, and not the last value for ever.
                self.inlet_celsius = None;
                self.watts = None;
            }
        }
    }

    pub fn metrics(&self) -> Judgement {
        let mut out = Judgement { metrics: self.extremes.clone(), ..Judgement::default() };
        out.metric(NODE, "sensors_read", self.seen.len() as f64, "sensors", Keep::Highest);
        out.metric(
            NODE,
            "power_supplies",
            parts::fitted_supplies(&self.parts()).count() as f64,
            "power supplies",
            Keep::Highest,
        );
        out.metric(NODE, "events_added", self.new_events.into(), "events", Keep::Highest);
        out
    }
}
