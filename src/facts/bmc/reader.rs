//! Reads a BMC step by step: a survey, and then rounds of a few sensors, since a sweep of hundreds takes many seconds.

use std::time::Duration;

use super::sdr::{FruLocator, Repository};
use super::sel::{self, Record};
use super::{Error, Event, Fru, Mark, Query, Reading, Result, SENSOR_SPECIFIC, Sensor, SensorKey, Source};

/// The sensors that each round reads besides the inlet, the node's power and the power supplies.
const SENSORS_IN_A_ROUND: usize = 8;
/// One sensor may sit on a dead bus. When so many in a row are silent, it is the BMC.
const MOST_SILENT_SENSORS: usize = 3;
/// The time that is spent on the events from before the run.
const HISTORY_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Controller {
    pub firmware: String,
    /// The maker's IANA enterprise number.
    pub maker: u32,
    /// The event log as it was at the start, with the place of its end.
    pub log: Result<(sel::Info, Mark)>,
}

#[derive(Clone, Debug)]
pub enum Update {
    Began(Controller),
    /// The BMC's sensors, or why it does not give them.
    Sensors(Result<Vec<Sensor>>),
    /// Every sensor has been read once, and this one measures the room's air. It comes ahead of those readings.
    Inlet(SensorKey),
    /// `None` if the sensor has no reading.
    Reading(Sensor, Option<Reading>),
    /// The node's power, in watts.
    Power(f64),
    Fru(Fru),
    /// The events from before the start, as far as they could be read.
    History(Vec<Event>),
    /// An event that was added since the start.
    Event(Event),
    /// The last sweep and the last look at the log are done.
    Finished,
    /// A step has failed. It is tried again, unless it was the last.
    Trouble(Error),
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Step {
    #[default]
    Begin,
    Sensors,
    FirstSweep,
    Frus,
    History,
    Rounds,
}

#[derive(Default)]
pub(super) struct Reader {
    step: Step,
    sensors: Vec<Sensor>,
    unread_frus: Vec<FruLocator>,
    start: Option<Mark>,
    /// The end of the events that have been passed on.
    mark: Option<Mark>,
    inlet: Option<SensorKey>,
    lacks_dcmi: bool,
    /// The number of sensors that the rounds have taken in turn.
    turns: usize,
}

pub(super) type Out<'o> = &'o mut dyn FnMut(Update);

/// Keeps a refusal, which concerns one query, apart from the silence of the whole BMC.
fn answered<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if !error.is_answer() => Err(error),
        answer => Ok(answer),
    }
}

fn read<'s>(
    source: &mut dyn Source,
    sensors: impl Iterator<Item = &'s Sensor>,
) -> Result<Vec<(Sensor, Option<Reading>)>> {
    let mut readings = Vec::new();
    let mut silent = 0;
    for sensor in sensors.filter(|sensor| sensor.is_readable) {
        match answered(source.ask(Query::Reading(sensor.key))) {
            Ok(reply) => {
                silent = 0;
                readings.push((sensor.clone(), reply.ok().and_then(|reply| sensor.reading(&reply))));
            }
            Err(Error::Silent) if silent + 1 < MOST_SILENT_SENSORS => silent += 1,
            Err(error) => return Err(error),
        }
    }
    Ok(readings)
}

/// Of the sensors that might be the inlet, the room's has the strictest limit, and the coolest air.
fn inlet(readings: &[(Sensor, Option<Reading>)]) -> Option<SensorKey> {
    let candidates = readings.iter().filter(|(sensor, _)| sensor.may_be_inlet()).filter_map(|(sensor, reading)| {
        Some(([sensor.highest_normal().unwrap_or(f64::MAX), reading.as_ref()?.value?], sensor.key))
    });
    candidates.reduce(|best, other| if other.0 < best.0 { other } else { best }).map(|(_, key)| key)
}

impl Reader {
    /// A reader that passes on the events after `mark`, and not only those that it sees being added.
    pub fn since(mark: Mark) -> Self {
        Self { mark: Some(mark), ..Self::default() }
    }

    pub fn has_surveyed(&self) -> bool {
        self.step == Step::Rounds
    }

    fn begin(&mut self, source: &mut dyn Source, out: Out) -> Result<()> {
        let identity = source.ask(Query::DeviceId)?;
        let &[_, _, major, minor, _, _, low, middle, high, ..] = identity.as_slice() else {
            return Err(Error::Garbled);
        };
        let log = answered(sel::info(source).and_then(|info| Ok((info, Mark::of_end(source, info)?))))?;
        self.start = log.as_ref().ok().map(|(_, mark)| *mark);
        self.mark = self.mark.or(self.start);
        let maker = u32::from_le_bytes([low, middle, high & 15, 0]);
        // The minor version is in decimal digits, one to a nibble.
        out(Update::Began(Controller { firmware: format!("{}.{minor:02x}", major & 0x7f), maker, log }));
        Ok(())
    }

    fn list_sensors(&mut self, source: &mut dyn Source, out: Out) -> Result<()> {
        let bytes = answered(source.ask(Query::SdrRepository))?;
        let Repository { sensors, mut frus } = Repository::parse(bytes.as_deref().unwrap_or_default());
        // The mainboard's FRU needs no record.
        if frus.iter().all(|fru| fru.id != 0) {
            frus.insert(0, FruLocator::of_mainboard());
        }
        out(Update::Sensors(bytes.map(|_| sensors.clone())));
        self.sensors = sensors;
        self.unread_frus = frus;
        Ok(())
    }

    fn sweep(&mut self, source: &mut dyn Source, out: Out) -> Result<()> {
        let readings = read(source, self.sensors.iter())?;
        if self.inlet.is_none() {
            self.inlet = inlet(&readings);
            self.inlet.into_iter().for_each(|key| out(Update::Inlet(key)));
        }
        self.pass_on(readings, source, out)
    }

    /// Passes readings on, with the node's power. That is DCMI's where the BMC has it, and otherwise a sensor's.
    fn pass_on(&mut self, readings: Vec<(Sensor, Option<Reading>)>, source: &mut dyn Source, out: Out) -> Result<()> {
        const IS_MEASURING: u8 = 0x40;
        let of_sensors = readings.iter().filter(|(sensor, _)| sensor.is_node_power());
        let mut watts = of_sensors.filter_map(|(_, reading)| reading.as_ref()?.value).reduce(f64::max);
        readings.into_iter().for_each(|(sensor, reading)| out(Update::Reading(sensor, reading)));
        if !self.lacks_dcmi {
            match answered(source.ask(Query::Power))?.as_deref() {
                Ok(&[_, low, high, .., state]) if state & IS_MEASURING != 0 && [low, high] != [0, 0] => {
                    watts = Some(u16::from_le_bytes([low, high]).into());
                }
                _ => self.lacks_dcmi = true,
            }
        }
        watts.into_iter().for_each(|watts| out(Update::Power(watts)));
        Ok(())
    }

    /// A FRU that does not answer is an empty bay as often as not, and is not asked again.
    fn read_next_fru(&mut self, source: &mut dyn Source, out: Out) {
        let FruLocator { id, name, power_supply, .. } = self.unread_frus.remove(0);
        if let Some(fru) = source.ask(Query::Fru(id)).ok().and_then(|data| Fru::parse(&data)) {
            out(Update::Fru(Fru { name, power_supply, ..fru }));
        }
    }

    fn events(&self, records: &[Record]) -> Vec<Event> {
        records.iter().filter_map(|record| Event::parse(record, &self.sensors)).collect()
    }

    fn read_history(&mut self, source: &mut dyn Source, out: Out) -> Result<()> {
        if let Some(start) = self.start {
            let records = answered(start.records_before(source, HISTORY_TIME))?;
            out(Update::History(self.events(&records.unwrap_or_default())));
        }
        Ok(())
    }

    fn read_new_events(&mut self, source: &mut dyn Source, out: Out) -> Result<()> {
        let records = self.mark.as_mut().map_or(Ok(Vec::new()), |mark| mark.advance(source))?;
        self.events(&records).into_iter().for_each(|event| out(Update::Event(event)));
        Ok(())
    }

    fn round(&mut self, source: &mut dyn Source, out: Out) -> Result<()> {
        let is_always_read = |sensor: &&Sensor| {
            let is_supply = sensor.sensor_type == Sensor::POWER_SUPPLY && sensor.reading_type == SENSOR_SPECIFIC;
            is_supply || Some(sensor.key) == self.inlet || self.lacks_dcmi && sensor.is_node_power()
        };
        let (always, others): (Vec<&Sensor>, Vec<&Sensor>) = self.sensors.iter().partition(is_always_read);
        let in_turn = others.iter().cycle().skip(self.turns % others.len().max(1));
        self.turns += SENSORS_IN_A_ROUND;
        let readings = read(source, always.iter().chain(in_turn.take(SENSORS_IN_A_ROUND.min(others.len()))).copied())?;
        self.pass_on(readings, source, out)?;
        self.read_new_events(source, out)
    }

    /// Takes the next step of the survey, or after it does one round.
    pub fn advance(&mut self, source: &mut dyn Source, out: Out) -> Result<()> {
        self.step = match self.step {
            Step::Begin => self.begin(source, out).map(|()| Step::Sensors)?,
            Step::Sensors => self.list_sensors(source, out).map(|()| Step::FirstSweep)?,
            Step::FirstSweep => self.sweep(source, out).map(|()| Step::Frus)?,
            Step::Frus if self.unread_frus.is_empty() => Step::History,
            Step::Frus => {
                self.read_next_fru(source, out);
                Step::Frus
            }
            Step::History => self.read_history(source, out).map(|()| Step::Rounds)?,
            Step::Rounds => self.round(source, out).map(|()| Step::Rounds)?,
        };
        Ok(())
    }

    /// Reads what the verdict rests on, and then the FRUs that a short run has left no time for.
    pub fn finish(&mut self, source: &mut dyn Source, out: Out) -> Result<()> {
        while self.step < Step::FirstSweep {
            self.advance(source, out)?;
        }
        self.sweep(source, out)?;
        self.read_new_events(source, out)?;
        out(Update::Finished);
        while !self.unread_frus.is_empty() {
            self.read_next_fru(source, out);
        }
        Ok(())
    }
}
