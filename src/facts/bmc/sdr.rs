//! Sensor data records: what each sensor is, and how its raw reading becomes a value. The offsets are those of IPMI 2.0,
//! section 43, counted from 0.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::text;

pub(super) const HEADER_BYTES: usize = 5;
/// A large GPU server has about 400 records.
pub(super) const MOST_RECORDS: usize = 4096;
/// The reading type of a sensor that is held against thresholds.
pub const THRESHOLD: u8 = 0x01;
/// The reading type of a sensor whose states are defined by its sensor type.
pub const SENSOR_SPECIFIC: u8 = 0x6f;
const BMC_ADDRESS: u8 = 0x20;

const FULL: u8 = 1;
const COMPACT: u8 = 2;
const EVENT_ONLY: u8 = 3;
const FRU_LOCATOR: u8 = 0x11;
const POWER_SUPPLY_ENTITY: u8 = 0x0a;
/// IPMI's entity for the air inlet, and DCMI's.
const AIR_INLET_ENTITIES: [u8; 2] = [0x37, 0x40];

/// A number alone does not identify a sensor: large servers use it again on another LUN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SensorKey {
    /// The address of the controller, or the id of the software, that has the sensor.
    pub owner: u8,
    pub lun: u8,
    pub number: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::IntoStaticStr)]
pub enum Unit {
    #[strum(serialize = "°C")]
    Celsius,
    #[strum(serialize = "V")]
    Volts,
    #[strum(serialize = "A")]
    Amperes,
    #[strum(serialize = "W")]
    Watts,
    #[strum(serialize = "RPM")]
    Rpm,
    #[strum(serialize = "%")]
    Percent,
    #[default]
    #[strum(serialize = "")]
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Sensor {
    pub key: SensorKey,
    pub name: String,
    pub sensor_type: u8,
    pub reading_type: u8,
    pub unit: Unit,
    /// The limits, in the order of a reading's states: low non-critical, critical and non-recoverable, and then high.
    pub thresholds: [Option<f64>; 6],
    /// The label of the power supply that it belongs to, like `PSU1`.
    pub power_supply: Option<String>,
    /// Whether the BMC itself can be asked for its reading. The others are known by their events only.
    pub is_readable: bool,
    entity: Entity,
    conversion: Option<Conversion>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub value: Option<f64>,
    /// A bit for each threshold that is crossed, or for each state that is asserted.
    pub states: u16,
}

/// The physical thing that a record is about.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Entity {
    id: u8,
    instance: u8,
}

/// A FRU that the BMC can read.
#[derive(Clone, Debug, Default)]
pub(super) struct FruLocator {
    pub id: u8,
    pub name: String,
    pub power_supply: Option<String>,
    entity: Entity,
}

impl FruLocator {
    pub fn of_mainboard() -> Self {
        Self { name: "mainboard".into(), ..Self::default() }
    }
}

#[derive(Default)]
pub(super) struct Repository {
    pub sensors: Vec<Sensor>,
    pub frus: Vec<FruLocator>,
}

/// The value is (M × raw + B × 10^b) × 10^r.
#[derive(Clone, Copy, Debug)]
struct Conversion {
    sign_format: u8,
    m: f64,
    offset: f64,
    r: i32,
    is_reciprocal: bool,
}

impl Conversion {
    fn of(record: &[u8; 48]) -> Option<Self> {
        let ten_bits = |at: usize| f64::from((i16::from(record[at + 1] >> 6) << 8 | i16::from(record[at])) << 6 >> 6);
        let exponent = |nibble: u8| i32::from((nibble << 4).cast_signed() >> 4);
        Some(Self {
            sign_format: Some(record[20] >> 6).filter(|&format| format < 3)?,
            m: ten_bits(24),
            offset: ten_bits(26) * 10_f64.powi(exponent(record[29] & 15)),
            r: exponent(record[29] >> 4),
            is_reciprocal: Some(record[23] & 0x7f).filter(|curve| [0, 7].contains(curve))? == 7,
        })
    }

    fn value(self, raw: u8) -> Option<f64> {
        let raw = match self.sign_format {
            0 => f64::from(raw),
            1 if raw >= 0x80 => -f64::from(!raw),
            _ => f64::from(raw.cast_signed()),
        };
        let linear = (self.m * raw + self.offset) * 10_f64.powi(self.r);
        let value = if self.is_reciprocal { linear.recip() } else { linear };
        value.is_finite().then(|| (value * 1e3).round() / 1e3)
    }
}

impl Sensor {
    pub const TEMPERATURE: u8 = 0x01;
    pub const VOLTAGE: u8 = 0x02;
    pub const FAN: u8 = 0x04;
    pub const POWER_SUPPLY: u8 = 0x08;
    pub const COOLING_DEVICE: u8 = 0x0a;

    /// A sensor that an event names, and that has no record.
    pub(super) fn unlisted(key: SensorKey, sensor_type: u8, reading_type: u8) -> Self {
        let name = format!("#{:#04x}", key.number);
        let power_supply = (sensor_type == Self::POWER_SUPPLY && reading_type == SENSOR_SPECIFIC).then(|| name.clone());
        Self { key, name, sensor_type, reading_type, power_supply, ..Self::default() }
    }

    /// Decodes the reply to Get Sensor Reading. Returns `None` if the sensor has no reading, as for an empty bay.
    pub(super) fn reading(&self, reply: &[u8]) -> Option<Reading> {
        const SCANNING: u8 = 0x40;
        const UNAVAILABLE: u8 = 0x20;
        let &[raw, flags, ref states @ ..] = reply else { return None };
        let states = u16::from_le_bytes([0, 1].map(|index| states.get(index).copied().unwrap_or(0)));
        let is_analog = self.reading_type == THRESHOLD;
        (flags & (SCANNING | UNAVAILABLE) == SCANNING).then(|| Reading {
            value: self.value(raw).filter(|_| is_analog),
            states: states & if is_analog { 0x3f } else { 0x7fff },
        })
    }

    pub(super) fn value(&self, raw: u8) -> Option<f64> {
        self.conversion?.value(raw)
    }

    /// The lowest of its high limits.
    pub fn highest_normal(&self) -> Option<f64> {
        self.thresholds[3..].iter().flatten().copied().reduce(f64::min)
    }

    /// Whether it gives the degrees that are left before a part is too hot, so that a low reading is the bad one.
    pub fn is_thermal_margin(&self) -> bool {
        self.sensor_type == Self::TEMPERATURE && self.highest_normal().is_none() && self.thresholds[..3] != [None; 3]
    }

    /// Whether it might measure the air of the room. Several sensors of a server are often called an inlet.
    pub(super) fn may_be_inlet(&self) -> bool {
        static AIR: LazyLock<Regex> = LazyLock::new(|| pattern("inlet|ambient|intake|front.?panel"));
        static INSIDE: LazyLock<Regex> =
            LazyLock::new(|| pattern("cool|liquid|water|cpu|gpu|sxm|hgx|ubb|gb\\d|pci|ocp|nic|riser|exhaust|outlet"));
        let is_of_air = AIR_INLET_ENTITIES.contains(&self.entity.id) || AIR.is_match(&self.name);
        self.unit == Unit::Celsius && is_of_air && self.power_supply.is_none() && !INSIDE.is_match(&self.name)
    }

    /// Whether it measures the power of the whole node.
    pub(super) fn is_node_power(&self) -> bool {
        static WHOLE: LazyLock<Regex> = LazyLock::new(|| pattern("consumption|total|sys|meter"));
        static PART: LazyLock<Regex> = LazyLock::new(|| pattern("cpu|gpu|hgx|mem|fan"));
        self.unit == Unit::Watts
            && self.power_supply.is_none()
            && WHOLE.is_match(&self.name)
            && !PART.is_match(&self.name)
    }
}

fn pattern(words: &str) -> Regex {
    Regex::new(&format!("(?i){words}")).expect("the pattern is valid")
}

fn name(record: &[u8], at: usize) -> Option<String> {
    let (&type_and_length, rest) = record.get(at..)?.split_first()?;
    // Many BMCs mark plain text as the type 0, which would be Unicode here.
    let encoding = if type_and_length >> 6 == 0 { 0xc0 } else { type_and_length };
    text(encoding, &rest[..rest.len().min((type_and_length & 0x1f).into())])
}

fn unit(record: &[u8; 48]) -> Unit {
    match record[21] {
        _ if record[20] & 1 == 1 => Unit::Percent,
        1 => Unit::Celsius,
        4 => Unit::Volts,
        5 => Unit::Amperes,
        6 => Unit::Watts,
        18 => Unit::Rpm,
        _ => Unit::Other,
    }
}

/// The sensors of one record. A compact record may stand for several, with consecutive numbers.
fn sensors(record: &[u8]) -> Option<Vec<Sensor>> {
    let start: &[u8; 14] = record.first_chunk()?;
    let key = SensorKey { owner: start[5], lun: start[6] & 3, number: start[7] };
    let (types_at, name_at) = match start[3] {
        FULL => (12, 47),
        COMPACT => (12, 31),
        EVENT_ONLY => (10, 16),
        _ => return None,
    };
    let unlisted = Sensor::unlisted(key, start[types_at], start[types_at + 1]);
    let mut sensor = Sensor {
        name: name(record, name_at).unwrap_or(unlisted.name.clone()),
        is_readable: key.owner == BMC_ADDRESS && start[6] >> 4 == 0 && start[3] != EVENT_ONLY,
        entity: Entity { id: start[8], instance: start[9] & 0x7f },
        ..unlisted
    };
    if start[3] == FULL {
        let record = record.first_chunk()?;
        sensor.unit = unit(record);
        sensor.conversion = Conversion::of(record);
        let is_given = |index: usize| sensor.reading_type == THRESHOLD && record[18] >> index & 1 == 1;
        sensor.thresholds = std::array::from_fn(|index| sensor.value(record[41 - index]).filter(|_| is_given(index)));
    } else if let (COMPACT, Some(&[count, first_suffix])) = (start[3], record.get(23..25))
        && count & 15 > 1
    {
        let member = |index: u8| Sensor {
            key: SensorKey { number: key.number.wrapping_add(index), ..key },
            name: format!("{}{}", sensor.name, (first_suffix & 0x7f) + index),
            ..sensor.clone()
        };
        return Some((0..count & 15).map(member).collect());
    }
    Some(vec![sensor])
}

fn fru_locator(record: &[u8]) -> Option<FruLocator> {
    const IS_LOGICAL: u8 = 0x80;
    let start: &[u8; 14] = record.first_chunk()?;
    (start[3] == FRU_LOCATOR && start[5] == BMC_ADDRESS && start[7] & IS_LOGICAL != 0).then(|| FruLocator {
        id: start[6],
        name: name(record, 15).unwrap_or_else(|| start[6].to_string()),
        entity: Entity { id: start[12], instance: start[13] & 0x7f },
        power_supply: None,
    })
}

/// The label of the power supply that a name like `PS1 Status` or `SPD_FAN_PSU3_R` speaks of.
fn power_supply_in(name: &str) -> Option<String> {
    static NUMBERED: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:^|[^a-z])(?:psu?|power supply)[ _]?(\d+)"));
    Some(format!("PSU{}", &NUMBERED.captures(name)?[1]))
}

impl Repository {
    /// Decodes records that lie end to end, up to the first that is cut short.
    pub fn parse(mut bytes: &[u8]) -> Self {
        let mut repository = Self::default();
        for _ in 0..MOST_RECORDS {
            let length = bytes.get(HEADER_BYTES - 1).map(|&body| HEADER_BYTES + usize::from(body));
            let Some((record, rest)) = length.and_then(|length| bytes.split_at_checked(length)) else { break };
            repository.sensors.extend(sensors(record).unwrap_or_default());
            repository.frus.extend(fru_locator(record));
            bytes = rest;
        }
        repository.tie_to_power_supplies();
        repository
    }

    /// Some makers call each supply's sensor just `Status`. Another record of the same entity then gives the label.
    fn tie_to_power_supplies(&mut self) {
        let of_sensors = self.sensors.iter().map(|sensor| (sensor.entity, &sensor.name));
        let names = self.frus.iter().map(|fru| (fru.entity, &fru.name)).chain(of_sensors);
        let of_supplies = names.filter(|(entity, _)| entity.id == POWER_SUPPLY_ENTITY);
        let labels = Vec::from_iter(of_supplies.filter_map(|(entity, name)| Some((entity, power_supply_in(name)?))));
        let label = |entity: Entity, name: &str| {
            let mut of_entity = labels.iter().filter(|(other, _)| *other == entity).map(|(_, label)| label);
            // Other makers give all supplies one entity, which then says nothing.
            let shared = of_entity.next().filter(|first| of_entity.all(|other| other == *first));
            power_supply_in(name).or(shared.cloned())
        };
        for sensor in &mut self.sensors {
            let Entity { instance, .. } = sensor.entity;
            let unnumbered = sensor.power_supply.is_some().then(|| format!("{} {instance}", sensor.name));
            sensor.power_supply = label(sensor.entity, &sensor.name).or(unnumbered);
        }
        for fru in &mut self.frus {
            fru.power_supply = label(fru.entity, &fru.name);
        }
    }
}
