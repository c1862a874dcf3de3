//! The system event log. New events are told from old ones by their place in it, since a BMC's clock may be unset.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant, UNIX_EPOCH};

use super::{Error, NOT_PRESENT, Query, Result, Sensor, SensorKey, Source, THRESHOLD};

/// The most entries that one walk through the log reads.
const MOST_ENTRIES: usize = 8192;
const FIRST: u16 = 0;
const LAST: u16 = 0xffff;
const SYSTEM_EVENT: u8 = 0x02;
/// A time up to this counts the seconds since the BMC started.
const LAST_RELATIVE_TIME: u32 = 0x2000_0000;

pub(super) type Record = [u8; 16];

#[derive(Clone, Debug)]
pub struct Event {
    pub id: u16,
    time: u32,
    /// Its types are those that the event gives.
    pub sensor: Sensor,
    pub is_asserted: bool,
    /// The threshold that was crossed or the state that changed, as a bit's number in a reading's states.
    pub state: u8,
    /// The reading that crossed the threshold, if the event has it.
    pub value: Option<f64>,
}

impl Event {
    /// Returns `None` for a record in a maker's own format.
    pub(super) fn parse(record: &Record, sensors: &[Sensor]) -> Option<Self> {
        (record[2] == SYSTEM_EVENT).then_some(())?;
        let key = SensorKey { owner: record[7], lun: record[8] & 3, number: record[11] };
        let (sensor_type, reading_type) = (record[10], record[12] & 0x7f);
        let listed = sensors.iter().find(|sensor| sensor.key == key && sensor.sensor_type == sensor_type);
        let mut sensor = listed.cloned().unwrap_or_else(|| Sensor::unlisted(key, sensor_type, reading_type));
        sensor.reading_type = reading_type;
        let offset = record[13] & 15;
        let is_threshold = reading_type == THRESHOLD;
        // Each threshold has an offset for going low and one for going high. Crossing it the good way ends the state.
        let is_recovery = is_threshold && (offset % 2 == 1) != (offset >= 6);
        Some(Self {
            id: id_of(record),
            time: u32::from_le_bytes([record[3], record[4], record[5], record[6]]),
            is_asserted: record[12] & 0x80 == 0 && !is_recovery,
            state: if is_threshold { offset / 2 } else { offset },
            value: sensor.value(record[14]).filter(|_| is_threshold && record[13] >> 6 == 1),
            sensor,
        })
    }

    /// The time by the BMC's clock, if that was set.
    pub fn time(&self) -> Option<String> {
        let is_set = self.time > LAST_RELATIVE_TIME && self.time != u32::MAX;
        let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(self.time.into()));
        is_set.then(|| time.to_string().replace('T', " ").replace('Z', ""))
    }
}

fn id_of(record: &Record) -> u16 {
    u16::from_le_bytes([record[0], record[1]])
}

/// A place in the log: just after this record, or with `None` the start of an empty log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark(Option<Record>);

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map_or("none".into(), hex::encode))
    }
}

impl FromStr for Mark {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        Ok(Self(if text == "none" { None } else { Some(hex::FromHex::from_hex(text)?) }))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Info {
    pub entries: u16,
    /// It has no room for another entry. Some BMCs then overwrite the oldest, and others log nothing more.
    pub is_full: bool,
}

pub(super) fn info(source: &mut dyn Source) -> Result<Info> {
    let reply = source.ask(Query::SelInfo)?;
    let &[_, entries_low, entries_high, free_low, free_high, ..] = reply.as_slice() else { return Err(Error::Garbled) };
    let free_bytes = usize::from(u16::from_le_bytes([free_low, free_high]));
    Ok(Info { entries: u16::from_le_bytes([entries_low, entries_high]), is_full: free_bytes < size_of::<Record>() })
}

/// A record and the id of the next, or `None` if the log has no such record.
fn entry(source: &mut dyn Source, id: u16) -> Result<Option<(Record, u16)>> {
    let reply = match source.ask(Query::SelEntry(id)) {
        Err(Error::Refused(NOT_PRESENT)) => return Ok(None),
        reply => reply?,
    };
    let (next, record) = reply.split_first_chunk().ok_or(Error::Garbled)?;
    Ok(Some((*record.first_chunk().ok_or(Error::Garbled)?, u16::from_le_bytes(*next))))
}

/// Reads records from `id` on, to the end of the log or until `goes_on` says no.
fn walk(source: &mut dyn Source, mut id: u16, goes_on: impl Fn(&[Record]) -> bool) -> Result<Vec<Record>> {
    let mut records: Vec<Record> = Vec::new();
    while id != LAST && records.len() < MOST_ENTRIES && goes_on(&records) {
        let Some((record, next)) = entry(source, id)? else { break };
        records.push(record);
        if records.iter().any(|earlier| id_of(earlier) == next) {
            break;
        }
        id = next;
    }
    Ok(records)
}

impl Mark {
    /// The present end of the log.
    pub(super) fn of_end(source: &mut dyn Source, info: Info) -> Result<Self> {
        if info.entries == 0 {
            return Ok(Self(None));
        }
        // Taking a log that has entries for empty would make them all look new.
        Ok(Self(Some(entry(source, LAST)?.ok_or(Error::Garbled)?.0)))
    }

    /// The records up to this place, as many as can be read in `time`.
    pub(super) fn records_before(self, source: &mut dyn Source, time: Duration) -> Result<Vec<Record>> {
        let began = Instant::now();
        walk(source, FIRST, |records| records.last() != self.0.as_ref() && began.elapsed() < time)
    }

    /// Returns the records after this place, and moves it to the end of the log.
    pub(super) fn advance(&mut self, source: &mut dyn Source) -> Result<Vec<Record>> {
        let still_there = match self.0 {
            Some(last) => entry(source, id_of(&last))?.filter(|(record, _)| *record == last),
            None => None,
        };
        let new = if let Some((_, next)) = still_there {
            walk(source, next, |_| true)?
        } else {
            // The log was empty, has been cleared, or has wrapped, and some BMCs then number their records anew.
            let mut all = walk(source, FIRST, |_| true)?;
            let place = all.iter().rposition(|record| self.0.is_some_and(|last| last[2..] == record[2..]));
            self.0 = place.map(|place| all[place]).or(self.0);
            all.split_off(place.map_or(0, |place| place + 1))
        };
        self.0 = new.last().copied().or(self.0);
        Ok(new)
    }
}
