//! A BMC for tests, which answers IPMI commands from records that are packed as the specification lays them out.

use std::collections::BTreeMap;

use super::client::{Client, Command, Transport};
use super::sel::Record;
use super::{Error, NOT_PRESENT, Query, Result, SENSOR_SPECIFIC, Sensor, SensorKey, Source, THRESHOLD};
use crate::facts::Capture;

/// An analog sensor, as a test describes it.
#[derive(Clone, Copy, Default)]
pub struct Analog {
    pub lun: u8,
    pub number: u8,
    pub is_fan: bool,
    /// Low non-critical, critical and non-recoverable, and then high.
    pub limits: [Option<f64>; 6],
}

impl Analog {
    /// A fan counts in steps of 60 RPM, and a temperature in degrees with a sign.
    fn raw(&self, value: f64) -> u8 {
        if self.is_fan { (value / 60.0).round() as u8 } else { (value as i8).cast_unsigned() }
    }
}

#[derive(Clone, Default)]
pub struct Simulated {
    pub records: Vec<Vec<u8>>,
    /// The replies to Get Sensor Reading, by LUN and number.
    pub readings: BTreeMap<(u8, u8), Vec<u8>>,
    pub frus: BTreeMap<u8, Vec<u8>>,
    pub log: Vec<Record>,
    /// DCMI's reading.
    pub watts: Option<u16>,
    /// It refuses to give more bytes of a record at once.
    pub longest_piece: Option<u8>,
    /// Another program cancels the reservation after so many reads.
    pub reads_in_a_reservation: Option<u32>,
    /// It falls silent after so many more commands.
    pub answers_left: Option<u32>,
    analogs: BTreeMap<String, Analog>,
    reads: u32,
}

impl Simulated {
    /// A small healthy server: an inlet, a processor, a fan, and two power supplies with the numbers 0x61 and 0x62.
    pub fn healthy() -> Self {
        let mut bmc = Self { watts: Some(2400), ..Self::default() };
        let high = |warning, critical| [None, None, None, Some(warning), Some(critical), None];
        bmc.add_analog("Inlet Temp", Analog { number: 1, limits: high(42.0, 47.0), ..Analog::default() }, Some(22.0));
        bmc.add_analog("CPU1 Temp", Analog { number: 2, limits: high(89.0, 95.0), ..Analog::default() }, Some(50.0));
        let limits = [Some(840.0), Some(600.0), None, None, None, None];
        bmc.add_analog("FAN3", Analog { number: 3, is_fan: true, limits, ..Analog::default() }, Some(6000.0));
        for supply in [1, 2] {
            bmc.add_discrete(&format!("PS{supply} Status"), 0x60 + supply, Sensor::POWER_SUPPLY, 1);
        }
        bmc
    }

    /// Adds a record of this type, which has these bytes at these offsets, and then a name.
    pub fn add_record(&mut self, kind: u8, bytes: &[(usize, u8)], name_at: usize, name: &str) {
        let mut record = vec![0; name_at];
        record[..2].copy_from_slice(&(10 + self.records.len() as u16).to_le_bytes());
        for &(at, byte) in [(2, 0x51), (3, kind), (4, (name_at + name.len() - 4) as u8), (5, 0x20)].iter().chain(bytes)
        {
            record[at] = byte;
        }
        self.records.push([&record, &[0xc0 | name.len() as u8][..], name.as_bytes()].concat());
    }

    pub fn add_analog(&mut self, name: &str, analog: Analog, value: Option<f64>) {
        let mut bytes = vec![(6, analog.lun), (7, analog.number), (13, THRESHOLD)];
        bytes.extend(match analog.is_fan {
            true => [(12, Sensor::FAN), (20, 0), (21, 18), (24, 60)],
            false => [(12, Sensor::TEMPERATURE), (20, 0x80), (21, 1), (24, 1)],
        });
        let given = analog.limits.iter().enumerate().filter_map(|(index, limit)| Some((index, (*limit)?)));
        bytes.push((18, given.clone().map(|(index, _)| 1 << index).sum()));
        bytes.extend(given.map(|(index, limit)| (41 - index, analog.raw(limit))));
        self.add_record(1, &bytes, 47, name);
        self.analogs.insert(name.into(), analog);
        self.set(name, value);
    }

    pub fn add_discrete(&mut self, name: &str, number: u8, sensor_type: u8, states: u8) {
        self.add_record(2, &[(7, number), (12, sensor_type), (13, SENSOR_SPECIFIC)], 31, name);
        self.set_states(number, states);
    }

    /// Sets an analog sensor's reading, and with it the thresholds that it has crossed.
    pub fn set(&mut self, name: &str, value: Option<f64>) {
        let analog = self.analogs[name];
        let reply = value.map_or(vec![0, 0xe0, 0], |value| {
            let is_crossed = |&index: &usize| {
                analog.limits[index].is_some_and(|limit| if index < 3 { value <= limit } else { value >= limit })
            };
            vec![analog.raw(value), 0xc0, 0xc0 | (0..6).filter(is_crossed).map(|index| 1 << index).sum::<u8>()]
        });
        self.readings.insert((analog.lun, analog.number), reply);
    }

    pub fn set_states(&mut self, number: u8, states: u8) {
        self.readings.insert((0, number), vec![0, 0xc0, states, 0x80]);
    }

    /// Logs an event. `direction_and_type` has its top bit set for a deassertion.
    pub fn log_event(&mut self, sensor_type: u8, number: u8, direction_and_type: u8, data: [u8; 3]) {
        let id = self.log.last().map_or(1, |last| u16::from_le_bytes([last[0], last[1]]) + 1);
        let time = 1_700_000_000 + u32::from(id);
        let fields = [0x20, 0, 4, sensor_type, number, direction_and_type];
        self.log.push([&id.to_le_bytes()[..], &[2], &time.to_le_bytes(), &fields, &data].concat().try_into().unwrap());
    }

    /// Puts its answers to every query into a capture, in place of any earlier ones.
    pub fn store(&self, capture: &mut Capture) {
        capture.remove("replies/bmc");
        let sensors = self.readings.keys().map(|&(lun, number)| Query::Reading(SensorKey { owner: 0x20, lun, number }));
        let ids = self.log.iter().map(|record| u16::from_le_bytes([record[0], record[1]])).chain([0, 0xffff]);
        let queries = [Query::DeviceId, Query::SdrRepository, Query::Power, Query::SelInfo].into_iter().chain(sensors);
        let mut client = Client::new(self.clone());
        for query in queries.chain(self.frus.keys().copied().map(Query::Fru)).chain(ids.map(Query::SelEntry)) {
            if let Ok(reply) = client.ask(query) {
                capture.insert(&format!("replies/{}", query.name()), &reply);
            }
        }
    }

    /// The id of the record after the one with this id, and then that record. 0 is the first, and 0xffff the last.
    fn find<R: AsRef<[u8]>>(records: &[R], id: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
        let index = match id {
            [0, 0] => 0,
            [0xff, 0xff] => records.len().checked_sub(1)?,
            _ => records.iter().position(|record| record.as_ref().starts_with(id))?,
        };
        let next = records.get(index + 1).map_or(&[0xff; 2][..], |next| &next.as_ref()[..2]);
        Some((next.into(), records.get(index)?.as_ref().into()))
    }

    /// The reply's data, or its completion code.
    fn answer(&mut self, command: Command, lun: u8, data: &[u8]) -> std::result::Result<Vec<u8>, u8> {
        let piece = |bytes: &[u8], offset: usize, count: u8| match self.longest_piece {
            Some(longest) if count > longest => Err(0xca),
            _ => Ok(Vec::from_iter(bytes.iter().copied().skip(offset).take(count.into()))),
        };
        Ok(match command {
            Command::GetDeviceId => vec![0x20, 1, 7, 0x10, 2, 0xbf, 0xa2, 2, 0, 0, 1],
            Command::GetSensorReading => self.readings.get(&(lun, data[0])).ok_or(NOT_PRESENT)?.clone(),
            Command::GetFruInventoryAreaInfo => {
                [&(self.frus.get(&data[0]).ok_or(NOT_PRESENT)?.len() as u16).to_le_bytes()[..], &[0]].concat()
            }
            Command::ReadFruData => {
                let bytes = piece(&self.frus[&data[0]], u16::from_le_bytes([data[1], data[2]]).into(), data[3])?;
                [vec![bytes.len() as u8], bytes].concat()
            }
            Command::ReserveSdrRepository => {
                self.reads = 0;
                vec![1, 0]
            }
            Command::GetSdr if self.reads_in_a_reservation == Some(self.reads) => return Err(0xc5),
            Command::GetSdr => {
                let (next, record) = Self::find(&self.records, &data[2..4]).ok_or(NOT_PRESENT)?;
                let bytes = piece(&record, data[4].into(), data[5])?;
                self.reads += 1;
                [next, bytes].concat()
            }
            Command::GetSelInfo => [&[0x51][..], &(self.log.len() as u16).to_le_bytes(), &[0, 0x10], &[0; 9]].concat(),
            Command::GetSelEntry => {
                <[Vec<u8>; 2]>::from(Self::find(&self.log, &data[2..4]).ok_or(NOT_PRESENT)?).concat()
            }
            Command::GetPowerReading => {
                [&[0xdc][..], &self.watts.ok_or(0xc1)?.to_le_bytes(), &[0; 14], &[0x40]].concat()
            }
        })
    }
}

impl Transport for Simulated {
    fn exchange(&mut self, command: Command, lun: u8, data: &[u8]) -> Result<Vec<u8>> {
        if let Some(left) = &mut self.answers_left {
            *left = left.checked_sub(1).ok_or(Error::Silent)?;
        }
        Ok(self.answer(command, lun, data).map_or_else(|code| vec![code], |reply| [vec![0], reply].concat()))
    }
}

impl super::Watch {
    /// Watches a simulated BMC on a thread, as a real one is watched.
    pub fn of_simulated(bmc: Simulated) -> Self {
        Self::through(move || Ok(bmc))
    }
}
