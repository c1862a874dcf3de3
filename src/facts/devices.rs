//! What the BMC, the drives and the transceivers say of themselves at one moment, for `inventory` and `capture`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::bmc::{Fru, Update};
use super::transceiver::Transceiver;
use super::{DriveHealth, Inventory, Root};

#[derive(Serialize)]
pub struct SensorState {
    pub name: String,
    pub value: Option<f64>,
    pub unit: &'static str,
    /// IPMI's bits for the thresholds that are crossed, or the states that are asserted. `None` with no reading.
    pub states: Option<u16>,
}

#[derive(Default, Serialize)]
pub struct BmcState {
    pub firmware: Option<String>,
    pub watts: Option<f64>,
    pub log_entries: Option<u16>,
    pub frus: Vec<Fru>,
    pub sensors: Vec<SensorState>,
    /// Why it could not be read in full.
    pub error: Option<String>,
}

/// The drives and the transceivers are keyed by the kernel's names. Those that cannot be read are left out.
#[derive(Serialize)]
pub struct Devices {
    pub bmc: BmcState,
    pub drive_health: BTreeMap<String, DriveHealth>,
    pub transceivers: BTreeMap<String, Transceiver>,
}

impl BmcState {
    fn of(updates: Vec<Update>) -> Self {
        let mut state = Self::default();
        for update in updates {
            match update {
                Update::Began(controller) => {
                    state.firmware = Some(controller.firmware);
                    state.log_entries = controller.log.ok().map(|(info, _)| info.entries);
                }
                Update::Reading(sensor, reading) => state.sensors.push(SensorState {
                    name: sensor.name,
                    value: reading.and_then(|reading| reading.value),
                    unit: sensor.unit.into(),
                    states: reading.map(|reading| reading.states),
                }),
                Update::Power(watts) => state.watts = Some(watts),
                Update::Fru(fru) => state.frus.push(fru),
                Update::Sensors(Err(error)) | Update::Trouble(error) => state.error = Some(error.to_string()),
                _ => {}
            }
        }
        state
    }
}

impl Devices {
    pub fn read(root: &Root, inventory: &Inventory) -> Self {
        let health =
            inventory.drives.iter().filter_map(|drive| Some((drive.name.clone(), root.drive_health(drive).ok()?)));
        let module = |(_, interface): (_, &String)| {
            // The counts are of no use at one moment, but a capture has to hold them.
            let _ = root.fec_counts(interface);
            Some((interface.clone(), root.transceiver(interface).ok()?))
        };
        Self {
            bmc: BmcState::of(root.bmc_survey()),
            drive_health: health.collect(),
            transceivers: inventory.ethernet_interfaces().filter_map(module).collect(),
        }
    }
}
