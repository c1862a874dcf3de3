//! What the states of a BMC's sensors mean. The numbers are those of IPMI 2.0, tables 42-2 and 42-3.

use crate::check::causes::HEAT;
use crate::facts::bmc::{SENSOR_SPECIFIC, Sensor, THRESHOLD};
use crate::model::Code::{self, *};
use crate::model::{Effect, Finding, Part, PartKind};

const PROCESSOR: u8 = 0x07;
const POWER_UNIT: u8 = 0x09;
const MEMORY: u8 = 0x0c;
const DRIVE_SLOT: u8 = 0x0d;
const EVENT_LOGGING: u8 = 0x10;
const SYSTEM_EVENT: u8 = 0x12;
const CRITICAL_INTERRUPT: u8 = 0x13;
const BUTTON: u8 = 0x14;
const CHIP_SET: u8 = 0x19;
const OS_STOP: u8 = 0x20;
const SLOT: u8 = 0x21;
const WATCHDOG: u8 = 0x23;
const BATTERY: u8 = 0x29;

/// The reading types whose states mean the same for every type of sensor.
const PREDICTIVE_FAILURE: u8 = 0x04;
const SEVERITY: u8 = 0x07;
const REDUNDANCY: u8 = 0x0b;

/// The state of a power supply's sensor that says that it is fitted.
pub const PRESENT: u8 = 0;

/// Some states of one type of sensor, or of one reading type, with their finding and their meaning.
type Row = (u8, &'static [u8], Code, &'static str);

/// States that last, and so count whenever they began.
const LASTING: &[Row] = &[
    (Sensor::POWER_SUPPLY, &[1], PsuFailed, "the power supply has failed"),
    (Sensor::POWER_SUPPLY, &[2], PsuFailed, "the power supply is about to fail"),
    (Sensor::POWER_SUPPLY, &[3, 4], PsuNoInput, "the power supply has lost its AC input"),
    (Sensor::POWER_SUPPLY, &[5], PsuNoInput, "the power supply's input is out of range"),
    (Sensor::POWER_SUPPLY, &[6], BmcWarning, "the power supply does not match the others"),
    (DRIVE_SLOT, &[1], BmcError, "the drive has failed"),
    (DRIVE_SLOT, &[2], BmcWarning, "the drive is about to fail"),
    (PROCESSOR, &[5, 8], BmcWarning, "a processor is disabled, or wrongly fitted"),
    (MEMORY, &[4, 7], BmcWarning, "a DIMM is disabled, or wrongly fitted"),
    (BATTERY, &[0, 1], BmcWarning, "a battery is low, or has failed"),
];

/// Things that happen. A BMC may show one as a state long afterwards, so such a state is history if the run finds it set.
const MOMENTARY: &[Row] = &[
    (PROCESSOR, &[0], BmcError, "a processor had an internal error (IERR)"),
    (PROCESSOR, &[1], BmcError, "a processor shut down from heat (thermal trip)"),
    (PROCESSOR, &[2, 3, 4], BmcError, "a processor failed to start"),
    (PROCESSOR, &[6, 0x0b], BmcError, "a processor had an uncorrectable error"),
    (PROCESSOR, &[0x0a], BmcWarning, "a processor was throttled"),
    (PROCESSOR, &[0x0c], BmcWarning, "a processor had a corrected machine check"),
    (MEMORY, &[0, 5], BmcWarning, "host memory had corrected errors"),
    (MEMORY, &[1, 2, 3], BmcError, "host memory had an uncorrectable error"),
    (MEMORY, &[9, 0x0a], BmcWarning, "host memory was throttled, or too hot"),
    (CRITICAL_INTERRUPT, &[4, 5], BmcError, "a PCI device signalled an error (PERR or SERR)"),
    (CRITICAL_INTERRUPT, &[1, 8, 9, 0x0a], BmcError, "a bus had an uncorrectable error"),
    (CRITICAL_INTERRUPT, &[7, 0x0b], BmcWarning, "a bus had corrected errors, or is degraded"),
    (CHIP_SET, &[1], BmcError, "the chip set shut down from heat (thermal trip)"),
    (SYSTEM_EVENT, &[2], BmcError, "the hardware failed in a way that the BMC could not determine"),
    (SLOT, &[0], BmcWarning, "a slot has a fault"),
    (POWER_UNIT, &[4], PsuNoInput, "the node lost its AC input"),
    (POWER_UNIT, &[2, 5, 6], PsuFailed, "the node's power failed"),
    (POWER_UNIT, &[7], BmcWarning, "the node's power is about to fail"),
    (POWER_UNIT, &[0, 1, 3], BmcNote, "the node was powered off"),
    (BUTTON, &[0, 2], BmcNote, "the power or reset button was pressed"),
    (OS_STOP, &[0, 1], BmcNote, "the operating system crashed"),
    (OS_STOP, &[2, 3, 4], BmcNote, "the operating system was shut down"),
    (WATCHDOG, &[0, 1, 2, 3], BmcNote, "the watchdog's time ran out"),
    (EVENT_LOGGING, &[2], BmcNote, "the event log was cleared"),
];

const BY_READING_TYPE: &[Row] = &[
    (PREDICTIVE_FAILURE, &[1], BmcWarning, "it is about to fail"),
    (SEVERITY, &[1, 4], BmcWarning, "its state is non-critical"),
    (SEVERITY, &[2, 3, 5, 6], SensorCritical, "its state is critical"),
    (REDUNDANCY, &[1, 3, 4, 5], BmcWarning, "redundancy is lost"),
    (REDUNDANCY, &[2, 6, 7], BmcWarning, "redundancy is degraded"),
];

const LEVELS: [&str; 3] = ["non-critical", "critical", "non-recoverable"];

/// What one state of one sensor means.
pub struct Condition {
    pub code: Code,
    effect: Effect,
    /// The end of a sentence.
    pub meaning: String,
    /// Tells it from the sensor's other conditions.
    kind: String,
    pub is_momentary: bool,
}

fn is_fan(sensor: &Sensor) -> bool {
    [Sensor::FAN, Sensor::COOLING_DEVICE].contains(&sensor.sensor_type)
}

/// The part that a sensor watches, as far as it can be told.
pub fn part_of(sensor: &Sensor) -> Part {
    let (kind, label) = match &sensor.power_supply {
        Some(label) => (PartKind::Psu, label),
        None if is_fan(sensor) => (PartKind::Fan, &sensor.name),
        None => (PartKind::Sensor, &sensor.name),
    };
    Part { location: Some(label.clone()), ..Part::new(kind.labelled(label)) }
}

/// A value with its unit.
pub fn amount(sensor: &Sensor, value: f64) -> String {
    format!("{value} {}", <&str>::from(sensor.unit)).trim_end().into()
}

impl Condition {
    pub fn new(code: Code, meaning: impl Into<String>, kind: &str) -> Self {
        Self { code, effect: code.entry().effect, meaning: meaning.into(), kind: kind.into(), is_momentary: false }
    }

    fn of_threshold(sensor: &Sensor, state: u8, value: Option<f64>, is_inlet: bool) -> Option<Self> {
        let limit = sensor.thresholds.get(usize::from(state))?;
        let level = usize::from(state % 3);
        let is_high = state >= 3;
        let is_hot = sensor.sensor_type == Sensor::TEMPERATURE && (is_high || sensor.is_thermal_margin());
        let code = match sensor.sensor_type {
            _ if is_inlet && is_hot => InletHot,
            _ if level == 0 => BmcWarning,
            _ if is_hot => SensorCritical,
            _ if is_fan(sensor) && !is_high => FanFailed,
            // A supply's voltage may be that of its feed.
            Sensor::VOLTAGE if sensor.power_supply.is_none() => SensorCritical,
            // A full load may well cross the limits of current and power, and the cold harms no part.
            _ => BmcWarning,
        };
        let reading = value.map_or("it is".into(), |value| format!("it reads {},", amount(sensor, value)));
        let figure = limit.map(|limit| format!(" of {}", amount(sensor, limit))).unwrap_or_default();
        let side = if is_high { "over" } else { "under" };
        let meaning = format!("{reading} {side} its {} limit{figure}", LEVELS[level]);
        let kind = format!("{} {}", if is_hot { HEAT } else { side }, LEVELS[level.min(1)]);
        let condition = Self::new(code, meaning, &kind);
        Some(if code == InletHot && level > 0 { Self { effect: Effect::Incomplete, ..condition } } else { condition })
    }

    /// Returns `None` for a state that is normal, or that only its maker knows. `value` is the sensor's reading.
    pub fn of(sensor: &Sensor, state: u8, value: Option<f64>, is_inlet: bool) -> Option<Self> {
        let find = |rows: &[Row], key: u8| {
            let &(_, _, code, meaning) = rows.iter().find(|row| row.0 == key && row.1.contains(&state))?;
            Some(Self::new(code, meaning, meaning))
        };
        match sensor.reading_type {
            THRESHOLD => Self::of_threshold(sensor, state, value, is_inlet),
            SENSOR_SPECIFIC => find(LASTING, sensor.sensor_type)
                .or_else(|| Some(Self { is_momentary: true, ..find(MOMENTARY, sensor.sensor_type)? })),
            generic => find(BY_READING_TYPE, generic).map(|condition| match (condition.code, sensor.sensor_type) {
                (SensorCritical, _) if is_fan(sensor) => Self { code: FanFailed, ..condition },
                (SensorCritical, Sensor::POWER_SUPPLY) => Self { code: PsuFailed, ..condition },
                (SensorCritical, Sensor::TEMPERATURE) => Self { kind: HEAT.into(), ..condition },
                (SensorCritical, PROCESSOR | MEMORY | CRITICAL_INTERRUPT) => Self { is_momentary: true, ..condition },
                _ => condition,
            }),
        }
    }

    /// `opening` says how it is known, and is followed by the sensor's name.
    pub fn finding(&self, sensor: &Sensor, opening: &str) -> Finding {
        let finding =
            Finding::new(self.code, &part_of(sensor).id, format!("{opening} {}: {}.", sensor.name, self.meaning));
        finding.with_effect(self.effect).about(format!("{} of {}", self.kind, sensor.name))
    }
}
