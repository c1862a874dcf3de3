//! The parts that only the BMC knows of, as a report lists them.

use crate::facts::bmc::{Controller, Fru, Mark};
use crate::model::{Part, PartId, PartKind};

/// The detail of the BMC that holds the last record of its event log before the run.
const LAST_EVENT: &str = "last_event";
/// The detail of a power supply that says that its bay is not empty.
const FITTED: &str = "fitted";

pub fn controller_id() -> PartId {
    PartKind::Bmc.at(0)
}

pub fn controller(Controller { firmware, maker, log }: &Controller) -> Part {
    Part::new(controller_id()).with_details([
        ("firmware", Some(firmware.clone())),
        ("IANA_maker", Some(maker.to_string())),
        (LAST_EVENT, log.as_ref().ok().map(|(_, mark)| mark.to_string())),
    ])
}

/// The end of the event log when the run with these parts began.
pub fn mark_among(parts: &[Part]) -> Option<Mark> {
    parts.iter().find(|part| part.id == controller_id())?.details.get(LAST_EVENT)?.parse().ok()
}

pub fn fitted(power_supply: Part) -> Part {
    power_supply.with_details([(FITTED, Some("yes".into()))])
}

pub fn fitted_supplies(parts: &[Part]) -> impl Iterator<Item = &Part> {
    parts.iter().filter(|part| part.details.contains_key(FITTED))
}

pub fn fru(fru: &Fru) -> Part {
    let (kind, label) = fru.power_supply.as_ref().map_or((PartKind::Fru, &fru.name), |label| (PartKind::Psu, label));
    let part = Part {
        location: Some(label.clone()),
        model: fru.model.clone(),
        part_number: fru.part_number.clone(),
        serial: fru.serial.clone(),
        ..Part::new(kind.labelled(label))
    };
    part.with_details([
        ("maker", fru.maker.clone()),
        ("board_serial", fru.board_serial.clone().filter(|_| fru.board_serial != fru.serial)),
        ("chassis_serial", fru.chassis_serial.clone()),
        ("asset_tag", fru.asset_tag.clone()),
    ])
}

/// All that two descriptions of one part say.
pub fn merged(old: Option<&Part>, mut new: Part) -> Part {
    let Some(old) = old.cloned() else { return new };
    new.details.extend(old.details);
    Part {
        model: new.model.or(old.model),
        part_number: new.part_number.or(old.part_number),
        serial: new.serial.or(old.serial),
        ..new
    }
}
