//! The names that the firmware gives to the slots of cards. A name that might be another slot's is left out.

use std::collections::BTreeMap;

use super::pci::DEVICES;
use super::smbios::{Structure, structures};
use super::{Card, Inventory, Kind, PciDevice, Root};
use crate::model::PciAddress;

const SYSTEM_SLOT: u8 = 9;
/// The usage of a slot that the firmware found empty.
const AVAILABLE: u8 = 3;
const KERNEL_SLOTS: &str = "sys/bus/pci/slots";

struct SystemSlot {
    name: String,
    /// Some makers give the address of the card, and others that of the port above it.
    pci: PciAddress,
    is_empty: bool,
}

fn system_slot(structure: &Structure) -> Option<SystemSlot> {
    let segment = structure.word(13).filter(|&segment| segment != 0xffff)?;
    let bus = structure.byte(15).filter(|&bus| bus != 0xff)?;
    Some(SystemSlot {
        name: structure.text(4)?,
        pci: PciAddress::from_location(segment, u16::from_be_bytes([bus, structure.byte(16)?]).into()),
        is_empty: structure.byte(7)? == AVAILABLE,
    })
}

/// SMBIOS's slots that have an address of their own. Some firmware scrambles the addresses, and then names PCI
/// segments that the machine lacks. None of its slots is believed.
fn system_slots(table: &[u8], devices: &[PciDevice]) -> Vec<SystemSlot> {
    let mut slots = Vec::from_iter(structures(table, SYSTEM_SLOT).iter().filter_map(system_slot));
    if slots.iter().any(|slot| devices.iter().all(|device| device.pci.domain != slot.pci.domain)) {
        return Vec::new();
    }
    let addresses = Vec::from_iter(slots.iter().map(|slot| slot.pci));
    slots.retain(|slot| addresses.iter().filter(|&&pci| pci == slot.pci).count() == 1);
    slots
}

impl Inventory {
    /// Whether a bridge above a card belongs to that card's slot alone, and is no switch that other slots hang on.
    fn leads_only_to(&self, bridge: &PciDevice, card: &PciDevice) -> bool {
        let is_port_below = |device: &&PciDevice| device.parent == Some(bridge.pci) && device.is_of_class("0604");
        let is_below_too = |other: &Card| {
            other.pci.is_some_and(|pci| pci.card() != card.pci.card())
                && self.path(other).iter().any(|device| device.pci == bridge.pci)
        };
        // Some cards, such as a BlueField, have a switch of their own.
        self.pci_devices.iter().flatten().filter(is_port_below).count() <= 1
            || bridge.vendor() == card.vendor() && !self.cards().any(is_below_too)
    }

    /// The name that `name_of` gives to the card, or else to the nearest bridge that leads only to it.
    fn name_on_path(&self, path: &[&PciDevice], name_of: impl Fn(PciAddress) -> Option<String>) -> Option<String> {
        let addresses = [path.first()?.pci.card()].into_iter().chain(path[1..].iter().map(|bridge| bridge.pci));
        let (depth, name) = addresses.enumerate().find_map(|(depth, pci)| Some((depth, name_of(pci)?)))?;
        path[1..=depth].iter().all(|bridge| self.leads_only_to(bridge, path[0])).then_some(name)
    }
}

impl Root {
    /// The kernel's slots, by their address. It adds `-1`, `-2` and so on to a number that several slots claim.
    fn numbered_slots(&self) -> BTreeMap<PciAddress, String> {
        let names = self.list(KERNEL_SLOTS);
        let is_shared =
            |name: &str| names.iter().any(|other| other.split_once('-').is_some_and(|(own, _)| own == name));
        let slot = |name: &String| {
            name.parse::<u16>().ok().filter(|&number| number > 0 && !is_shared(name))?;
            Some((self.text(format!("{KERNEL_SLOTS}/{name}/address"))?.parse().ok()?, format!("PCI slot {name}")))
        };
        names.iter().filter_map(slot).collect()
    }

    /// ACPI's name for a device, if that is the name of a slot or a bay.
    fn slot_in_label(&self, pci: PciAddress) -> Option<String> {
        let label = self.text(format!("{DEVICES}/{pci}/label"))?;
        ["slot", "bay"].iter().any(|word| label.to_lowercase().contains(word)).then_some(label)
    }

    /// Gives each card its `slot_label`, and notes the slots whose card is absent.
    pub(super) fn add_slots(&self, smbios: &[u8], inventory: &mut Inventory) {
        let system = system_slots(smbios, inventory.pci_devices.as_deref().unwrap_or_default());
        // A hypervisor numbers the slots that it makes up.
        let numbered = if inventory.host.is_virtual { BTreeMap::new() } else { self.numbered_slots() };
        let name = |card: &Card| {
            let path = inventory.path(card);
            let in_smbios = |pci| Some(system.iter().find(|slot| slot.pci == pci && !slot.is_empty)?.name.clone());
            let name = inventory
                .name_on_path(&path, in_smbios)
                .or_else(|| inventory.name_on_path(&path, |pci| self.slot_in_label(pci)))
                .or_else(|| inventory.name_on_path(&path, |pci| numbered.get(&pci.card()).cloned()));
            Some((card.pci?.card(), name?))
        };
        // An NVSwitch is soldered, whatever slot the firmware gives it.
        let names = BTreeMap::from_iter(inventory.cards().filter(|card| card.kind != Kind::Nvswitch).filter_map(name));
        for card in inventory.cards_mut() {
            let name = card.pci.and_then(|pci| names.get(&pci.card()));
            card.slot_label = name.filter(|name| names.values().filter(|other| other == name).count() == 1).cloned();
        }
        let absent = system.into_iter().filter(|slot| inventory.device(slot.pci).is_none());
        inventory.empty_slots = absent.map(|slot| (slot.pci, slot.name)).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::parsers::withstands;

    #[test]
    fn a_damaged_table_of_slots_causes_no_panic() {
        let fields = [9, 17, 0, 0, 1, 0xa5, 0x0d, 4, 4, 2, 0, 0, 0, 0, 0, 0x1a, 0];
        let table = [&fields[..], b"Riser 2\0\0"].concat().repeat(3);
        withstands(table, |bytes, _| structures(bytes, SYSTEM_SLOT).iter().filter_map(system_slot).count() == 3);
    }
}
