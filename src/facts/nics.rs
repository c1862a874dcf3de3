//! The NICs, their RDMA devices and their ports.

use serde::{Deserialize, Serialize};

use super::pci::DEVICES;
use super::root::numbered;
use super::{Card, Kind, PciDevice, Root, plausible, vpd};
use crate::model::PartId;

const RDMA_DEVICES: &str = "sys/class/infiniband";
/// Broadcom's Thor and Thor 2, and AMD's Pollara. They show no RDMA device until a second driver is loaded.
const ROCE_IDS: [&str; 3] = ["14e4:1750", "14e4:1760", "1dd8:1002"];

/// The highest rate of one port, in Gb/s, of ConnectX-6, ConnectX-7, BlueField-3, Thor 2 and Pollara.
const HIGHEST_GIGABITS: [(&str, f64); 5] =
    [("15b3:101b", 200.0), ("15b3:1021", 400.0), ("15b3:a2dc", 400.0), ("14e4:1760", 400.0), ("1dd8:1002", 400.0)];
/// The names under which the usual chips are sold.
const CHIP_NAMES: [(&str, &str); 13] = [
    ("15b3:1017", "NVIDIA Mellanox ConnectX-5"),
    ("15b3:1019", "NVIDIA Mellanox ConnectX-5 Ex"),
    ("15b3:101b", "NVIDIA Mellanox ConnectX-6"),
    ("15b3:101d", "NVIDIA Mellanox ConnectX-6 Dx"),
    ("15b3:101f", "NVIDIA Mellanox ConnectX-6 Lx"),
    ("15b3:1021", "NVIDIA Mellanox ConnectX-7"),
    (CONNECTX_8, "NVIDIA Mellanox ConnectX-8"),
    ("15b3:a2d6", "NVIDIA Mellanox BlueField-2"),
    ("15b3:a2dc", "NVIDIA Mellanox BlueField-3"),
    ("14e4:1750", "Broadcom Thor"),
    ("14e4:1760", "Broadcom Thor 2"),
    ("1dd8:1002", "AMD Pensando Pollara"),
    ("1d0f:efa", "Amazon EFA"),
];
const CONNECTX_8: &str = "15b3:1023";

/// What a NIC or a port is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// It carries the GPUs' traffic between nodes. Such a port is a rail.
    Compute,
    /// It serves storage or the front end.
    Storage,
    /// It is idle by design.
    Spare,
    /// It manages the NVSwitches, and does not lead out of the node.
    Baseboard,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Compute => "rail",
            Self::Storage => "storage or front end",
            Self::Spare => "spare",
            Self::Baseboard => "baseboard",
        })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
pub struct Port {
    /// The RDMA device and the port's number, like `mlx5_0:1`.
    pub name: String,
    /// The logical state, like `ACTIVE`.
    pub state: Option<String>,
    /// The state of the physical link, like `LinkUp`.
    pub physical_state: Option<String>,
    pub gigabits: Option<f64>,
    pub link_layer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<Role>,
}

impl Port {
    pub fn device(&self) -> &str {
        self.name.rsplit_once(':').unwrap_or_default().0
    }

    pub fn number(&self) -> &str {
        self.name.rsplit_once(':').unwrap_or_default().1
    }

    pub fn is_rail(&self) -> bool {
        self.role == Some(Role::Compute)
    }

    pub fn is_active(&self) -> bool {
        self.state.as_deref() == Some("ACTIVE")
    }

    pub fn has_link(&self) -> bool {
        matches!(self.state.as_deref(), Some("ACTIVE" | "ARMED" | "INIT"))
    }
}

impl Card {
    pub fn is_efa(&self) -> bool {
        self.id.as_ref().is_some_and(|id| id.starts_with("1d0f:efa"))
    }

    /// The name under which a NIC's chip is sold, if it is one of the usual ones.
    pub fn chip_name(&self) -> Option<&'static str> {
        let id = self.id.as_deref()?;
        CHIP_NAMES.iter().find(|(start, _)| id.starts_with(start)).map(|(_, name)| *name)
    }

    /// The names of all the chips that [`Self::chip_name`] knows.
    pub fn chip_names() -> impl Iterator<Item = &'static str> {
        CHIP_NAMES.into_iter().map(|(_, name)| name)
    }

    /// The rate that one port of this chip can reach. Many boards are sold with less.
    pub fn highest_gigabits(&self) -> Option<f64> {
        let id = self.id.as_deref()?;
        if id == CONNECTX_8 {
            return Some(if self.ports.first()?.link_layer.as_deref() == Some("InfiniBand") { 800.0 } else { 400.0 });
        }
        HIGHEST_GIGABITS.iter().find(|(known, _)| *known == id).map(|(_, gigabits)| *gigabits)
    }

    pub fn port_part(&self, port: &Port) -> PartId {
        self.part().piece(&port.name)
    }

    /// A port goes by its own name, and by its NIC's name, interfaces and address.
    pub fn has_port_named(&self, port: &Port, name: &str) -> bool {
        [&port.name, &self.name].into_iter().chain(&self.interfaces).any(|own| own == name)
            || self.pci.is_some_and(|pci| name.parse() == Ok(pci))
    }

    pub fn is_port_among(&self, port: &Port, names: &[String]) -> bool {
        names.iter().any(|name| self.has_port_named(port, name))
    }

    /// Names the physical card, which all its functions share.
    pub fn slot(&self) -> String {
        self.pci.map_or_else(|| self.name.clone(), |pci| format!("{:?}", pci.card()))
    }

    /// Whether the card joins its functions into one RDMA device, like `mlx5_bond_0`.
    pub fn is_bond(&self) -> bool {
        self.name.contains("bond") && !self.ports.is_empty()
    }
}

/// A bond's RDMA device hangs on one function. The card's others are its members, and no NICs of their own.
pub(super) fn merge_bonds(cards: &mut Vec<Card>) {
    let bonded = Vec::from_iter(cards.iter().filter(|card| card.is_bond()).map(Card::slot));
    let is_member = |card: &mut Card| card.rdma && card.ports.is_empty() && bonded.contains(&card.slot());
    for member in Vec::from_iter(cards.extract_if(.., is_member)) {
        if let Some(bond) = cards.iter_mut().find(|card| card.is_bond() && card.slot() == member.slot()) {
            bond.interfaces.extend(member.interfaces);
            bond.interfaces_down.extend(member.interfaces_down);
            bond.interface_folders.extend(member.interface_folders);
        }
    }
}

impl Root {
    fn port(&self, folder: &str, device: &str, number: u32) -> Port {
        let text = |name: &str| self.text(format!("{folder}/ports/{number}/{name}"));
        // The files of states read like `4: ACTIVE`.
        let state = |name| text(name).and_then(|state| Some(state.rsplit(": ").next()?.to_owned()));
        Port {
            name: format!("{device}:{number}"),
            state: state("state"),
            physical_state: state("phys_state"),
            gigabits: text("rate")
                .and_then(|rate| rate.split(' ').next()?.parse().ok())
                .filter(|rate| plausible::PORT_GIGABITS.contains(rate)),
            link_layer: text("link_layer"),
            role: None,
        }
    }

    /// The RDMA devices in a folder. A ConnectX-8 on XDR has a second one, like `smi0`, which serves only the subnet's
    /// management and cannot be opened for traffic.
    fn rdma_devices(&self, folder: &str) -> Vec<String> {
        self.list(folder).into_iter().filter(|name| !name.starts_with("smi")).collect()
    }

    fn with_rdma(&self, nic: Card, folder: String, name: &str) -> Card {
        let text = |file: &str| self.text(format!("{folder}/{file}"));
        let numbers = numbered(self.list(format!("{folder}/ports")), "");
        Card {
            name: name.to_owned(),
            rdma: true,
            model: text("board_id"),
            uuid: text("node_guid").or(nic.uuid.clone()),
            firmware: text("fw_ver"),
            ports: numbers.into_iter().map(|number| self.port(&folder, name, number)).collect(),
            folder,
            ..nic
        }
    }

    pub(super) fn nic(&self, device: &PciDevice, folder: &str) -> Option<Card> {
        let interfaces = self.list(format!("{folder}/net"));
        let rdma = self.rdma_devices(&format!("{folder}/infiniband"));
        if !device.is_of_class("02") && interfaces.is_empty() && rdma.is_empty() {
            return None;
        }
        let mut nic = Card::on_bus(Kind::Nic, device);
        nic.rdma = nic.is_efa()
            || ROCE_IDS.iter().any(|&id| device.id.as_deref() == Some(id))
            || device.vendor() == "15b3"
            || device.is_of_class("0207");
        let product_data = self.bytes(format!("{folder}/vpd")).unwrap_or_default();
        nic.part_number = vpd::field(&product_data, b"PN");
        nic.serial = vpd::field(&product_data, b"SN");
        if let Some(first) = interfaces.first() {
            nic.name = first.clone();
            nic.uuid = self.text(format!("{folder}/net/{first}/address"));
        }
        for interface in &interfaces {
            let folder = format!("{folder}/net/{interface}");
            if matches!(self.text(format!("{folder}/operstate")).as_deref(), Some("down" | "lowerlayerdown")) {
                nic.interfaces_down.push(interface.clone());
            }
            nic.interface_folders.push(folder);
        }
        nic.interfaces = interfaces;
        Some(match rdma.first() {
            Some(name) => self.with_rdma(nic, format!("{folder}/infiniband/{name}"), name),
            None => nic,
        })
    }

    /// Whether this process may open the NIC's RDMA device.
    fn can_open(&self, nic: &Card) -> bool {
        let devices = nic.pci.map(|pci| self.list(format!("{DEVICES}/{pci}/infiniband_verbs"))).unwrap_or_default();
        devices.into_iter().any(|name| self.may_use(format!("dev/infiniband/{name}")))
    }

    /// Takes out the functions that SR-IOV has made, which are no parts to count. A container is often given only
    /// those, so a NIC that cannot be opened takes the RDMA device of one that can.
    pub(super) fn fold_virtual_functions(&self, cards: &mut Vec<Card>) {
        let is_virtual = |card: &mut Card| card.pci.is_some_and(|pci| self.is_virtual_function(pci));
        let mut functions = Vec::from_iter(cards.extract_if(.., is_virtual));
        functions.retain(|function| !function.ports.is_empty() && self.can_open(function));
        // Of several, the first counts.
        for function in functions.into_iter().rev() {
            let parent = function.pci.and_then(|pci| self.link_name(format!("{DEVICES}/{pci}/physfn"))?.parse().ok());
            if let Some(nic) = cards.iter_mut().find(|nic| parent.is_some() && nic.pci == parent && !self.can_open(nic))
            {
                *nic = self.with_rdma(nic.clone(), function.folder, &function.name);
            }
        }
    }

    /// Some RDMA devices have no PCI function of their own, or one that a partial copy does not tie them to.
    pub(super) fn add_loose_rdma_devices(&self, cards: &mut Vec<Card>) {
        for name in self.rdma_devices(RDMA_DEVICES) {
            if cards.iter().all(|card| card.name != name) {
                let folder = format!("{RDMA_DEVICES}/{name}");
                let pci = self.link_name(format!("{folder}/device")).and_then(|name| name.parse().ok());
                let portless = cards.iter().position(|card| pci.is_some() && card.pci == pci && card.ports.is_empty());
                let nic = match portless {
                    Some(index) => cards.remove(index),
                    None => Card { kind: Kind::Nic, pci, ..Card::default() },
                };
                cards.push(self.with_rdma(nic, folder, &name));
            }
        }
    }
}
