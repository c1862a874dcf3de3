//! Finds the part that a message is about: by its PCI address, or by the name of a drive, a NIC or a DIMM.

use crate::model::{PartId, PartKind, PciAddress};

/// The kind of part that the messages of a rule set are about.
#[derive(Clone, Copy, Default, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Subject {
    #[default]
    Node,
    Gpu,
    Nvswitch,
    Nic,
    Drive,
    Dimm,
    Pci,
}

/// Which PCI address is the part's.
#[derive(Clone, Copy, Default, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Address {
    /// The first in the message, where a driver puts that of its own device.
    #[default]
    First,
    /// The last, where a port or an IOMMU puts that of the device that it reports on.
    Last,
    /// The first, or else that of a heading just before the line.
    Heading,
}

impl Subject {
    /// The kind of the part at a PCI address.
    pub fn kind(self) -> PartKind {
        match self {
            Self::Gpu => PartKind::Gpu,
            Self::Nvswitch => PartKind::Nvswitch,
            Self::Nic => PartKind::Nic,
            Self::Drive => PartKind::Drive,
            Self::Node | Self::Dimm | Self::Pci => PartKind::Pci,
        }
    }

    /// Whether the message can be about such a part. The block layer also writes of devices that are no drives.
    pub fn is_possible(self, message: &str) -> bool {
        self != Self::Drive || message.contains("nvme") || drive(message).is_some()
    }

    /// The part's address, and the part itself if the message gives its name.
    pub fn identify(self, message: &str, address: Address) -> (Option<PciAddress>, Option<PartId>) {
        let pci = match (self, address) {
            (Self::Node | Self::Dimm, _) => None,
            (_, Address::Last) => addresses(message).next_back(),
            (_, Address::First | Address::Heading) => addresses(message).next(),
        };
        let named = match self {
            Self::Drive => drive(message),
            Self::Nic => rdma_device(message),
            Self::Dimm => edac_dimm(message),
            _ => None,
        };
        (pci, named)
    }
}

/// The PCI addresses in `text`. One like `1b:00.0`, as the IOMMU drivers write it, is taken to be in domain 0.
pub fn addresses(text: &str) -> impl DoubleEndedIterator<Item = PciAddress> {
    let words = text.as_bytes().split(|byte| !byte.is_ascii_hexdigit() && !matches!(byte, b':' | b'.'));
    words.filter(|word| word.len() >= "1b:00.0".len()).filter_map(|word| {
        let word = str::from_utf8(word).ok()?.trim_matches([':', '.']);
        match word.as_bytes() {
            [_, _, b':', _, _, b'.', _] => format!("0:{word}").parse().ok(),
            // A time of day has the same colons, but no domain of four digits.
            _ if word.find(':') >= Some(4) => word.parse().ok(),
            _ => None,
        }
    })
}

pub fn leading_number(text: &str) -> Option<u64> {
    text.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

/// The first drive that the message names, also by one of its namespaces or partitions.
fn drive(message: &str) -> Option<PartId> {
    message.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').find_map(|word| {
        if let Some(numbers) = word.strip_prefix("nvme") {
            // In nvme0c2n1, which is one path to a namespace, the controller is nvme2.
            let controller = numbers.split_once('c').map_or(numbers, |(_, controller)| controller);
            return Some(PartKind::Drive.at(format_args!("nvme{}", leading_number(controller)?)));
        }
        let disk = word.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let letters = ["sd", "vd", "xvd"].iter().find_map(|driver| disk.strip_prefix(driver))?;
        let is_disk = (1..=2).contains(&letters.len()) && letters.bytes().all(|letter| letter.is_ascii_lowercase());
        is_disk.then(|| PartKind::Drive.at(disk))
    })
}

/// The device in a message of the RDMA core, like `infiniband bnxt_re0: Couldn't start port`.
fn rdma_device(message: &str) -> Option<PartId> {
    let (name, _) = message.split_once("infiniband ")?.1.split_once(": ")?;
    let is_name = name.len() < 64 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_name.then(|| PartKind::Nic.at(name))
}

/// The DIMM with this label, unless the label only says that the DIMM is not known.
pub fn dimm(label: &str) -> Option<PartId> {
    let label = label.trim();
    let is_unknown = ["unknown", "any memory", "not present"].iter().any(|words| label.starts_with(words));
    ((1..100).contains(&label.len()) && !is_unknown).then(|| PartId::dimm(label))
}

/// The DIMM in a message like `1 CE memory read error on LABEL (channel:1 ...)`.
fn edac_dimm(message: &str) -> Option<PartId> {
    let between = |start, end| message.split_once(start)?.1.split(end).next();
    // Where EDAC has no label, the firmware's may be among the details.
    between(" on ", " (").and_then(dimm).or_else(|| between("DIMM location:", " page:").and_then(dimm))
}
