//! The ids of parts. This file alone knows how they are spelled.
//!
//! An id is `KIND:PLACE` for a whole part, like `gpu:0000:18:00.0`, and `WHOLE/PIECE` for a piece of one, like
//! `gpu:0000:18:00.0/sm17`.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::ops::Deref;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::PciAddress;

/// The whole machine.
pub const NODE: &PartId = &PartId(Cow::Borrowed("node"));
/// The network between the nodes, as a whole.
pub const FABRIC: &PartId = &PartId(Cow::Borrowed("fabric"));

/// What a finding or a metric is about. Any text is a valid id, since stored reports may hold kinds that are new.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline, description = ""))]
#[serde(transparent)]
pub struct PartId(Cow<'static, str>);

/// The kind of a whole part, which is the start of its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum PartKind {
    Node,
    Gpu,
    Nvswitch,
    Nic,
    Drive,
    /// A PCI function that is none of the above.
    Pci,
    /// A PCIe link, or the link between two GPUs.
    Link,
    /// A port of a PCIe switch, or a switch of the network.
    Switch,
    Cpu,
    Numa,
    Dimm,
    /// A power supply.
    Psu,
    Fan,
    /// One of the BMC's sensors that belongs to no other part.
    Sensor,
    /// A field-replaceable unit that only the BMC lists, such as a backplane.
    Fru,
    Bmc,
    /// The optical module or the cable in a NIC's cage.
    Transceiver,
    /// The storage under a folder.
    Disk,
    /// An NCCL network plugin.
    Plugin,
    /// A node, as the other nodes of a fabric know it.
    Host,
    Rail,
    /// The way through the network between two ports.
    Path,
    Fabric,
    /// A kind that this version does not know.
    Unknown,
}

impl PartKind {
    /// The part of this kind at `place`: a PCI address, a number or a name.
    pub fn at(self, place: impl Display) -> PartId {
        PartId(format!("{}:{place}", <&str>::from(self)).into())
    }

    /// The part of this kind that has this label.
    pub fn labelled(self, label: &str) -> PartId {
        // A slash would make it a piece of another part.
        self.at(label.replace('/', "_"))
    }

    /// What such a part is called in a sentence.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Gpu => "GPU",
            Self::Nvswitch => "NVSwitch",
            Self::Nic => "NIC",
            Self::Dimm => "DIMM",
            Self::Psu => "power supply",
            Self::Fru => "FRU",
            Self::Bmc => "BMC",
            Self::Unknown => "part",
            other => other.into(),
        }
    }
}

impl PartId {
    pub fn gpu(pci: PciAddress) -> Self {
        PartKind::Gpu.at(pci)
    }

    pub fn link_between(a: PciAddress, b: PciAddress) -> Self {
        PartKind::Link.at(format_args!("{a}-{b}"))
    }

    /// The path between two ports, each given as a piece of a host.
    pub fn path_between(a: &Self, b: &Self) -> Self {
        let end = |port: &Self| format!("{}:{}", port.place(), port.piece_name().unwrap_or_default());
        PartKind::Path.at(format_args!("{}-{}", end(a), end(b)))
    }

    pub fn dimm(label: &str) -> Self {
        PartKind::Dimm.labelled(label)
    }

    pub fn disk(folder: &Path) -> Self {
        PartKind::Disk.at(folder.display().to_string().trim_matches('/').replace('/', "-"))
    }

    /// A piece of this part: an SM or a link of a GPU, or a port of a NIC, a plugin or a host.
    pub fn piece(&self, name: impl Display) -> Self {
        Self(format!("{self}/{name}").into())
    }

    pub fn nvlink(&self, index: u32) -> Self {
        self.piece(format_args!("nvlink{index}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The part that can be replaced: the GPU of an SM, the NIC of a port, and any other part itself.
    pub fn whole(&self) -> Self {
        Self::from(self.whole_str())
    }

    fn whole_str(&self) -> &str {
        self.split_once('/').map_or(self, |(whole, _)| whole)
    }

    /// Like `sm17` or `mlx5_0:1`. `None` for a whole part.
    pub fn piece_name(&self) -> Option<&str> {
        Some(self.split_once('/')?.1)
    }

    /// The kind of the whole part.
    pub fn kind(&self) -> PartKind {
        self.whole_str().split(':').next().and_then(|kind| kind.parse().ok()).unwrap_or(PartKind::Unknown)
    }

    /// The place of the whole part, like `0000:18:00.0`. It is empty for the node.
    pub fn place(&self) -> &str {
        self.whole_str().split_once(':').map_or("", |(_, place)| place)
    }

    pub fn pci(&self) -> Option<PciAddress> {
        self.place().parse().ok()
    }

    /// The two GPUs of a link between GPUs.
    pub fn link_ends(&self) -> Option<[Self; 2]> {
        let (a, b) = self.place().split_once('-').filter(|_| self.kind() == PartKind::Link)?;
        Some([PartKind::Gpu.at(a), PartKind::Gpu.at(b)])
    }

    /// Whether this is that GPU, a piece of it, or a link between it and another.
    pub fn is_or_ends_at(&self, gpu: &Self) -> bool {
        self.whole() == *gpu || self.link_ends().is_some_and(|ends| ends.contains(gpu))
    }

    /// The `kind` that a report gives to this very part, which for a piece is not that of the whole.
    pub fn report_kind(&self) -> &str {
        match (self.kind(), self.piece_name()) {
            (PartKind::Gpu, Some(piece)) if piece.starts_with("nvlink") || piece.starts_with("xgmi") => "link",
            (PartKind::Gpu, Some(_)) => "sm",
            (PartKind::Nic | PartKind::Plugin | PartKind::Host, Some(_)) => "port",
            (PartKind::Cpu, _) => "core",
            _ => self.whole_str().split_once(':').map_or("node", |(kind, _)| kind),
        }
    }
}

impl From<&str> for PartId {
    fn from(id: &str) -> Self {
        Self(id.to_owned().into())
    }
}

impl PartialEq<&PartId> for PartId {
    fn eq(&self, other: &&PartId) -> bool {
        self == *other
    }
}

impl PartialEq<&str> for PartId {
    fn eq(&self, other: &&str) -> bool {
        self.as_str() == *other
    }
}

impl Deref for PartId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Display for PartId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_keep_their_stored_spelling_and_are_taken_apart_again() {
        let [a, b] = ["0000:18:00.0", "0000:2a:00.0"].map(|text| text.parse().unwrap());
        let gpu = PartId::gpu(a);
        let port = |host| PartKind::Host.at(host).piece("mlx5_0:1");
        for (part, id, kind, report_kind) in [
            (NODE.clone(), "node", PartKind::Node, "node"),
            (gpu.piece("sm17"), "gpu:0000:18:00.0/sm17", PartKind::Gpu, "sm"),
            (gpu.nvlink(3), "gpu:0000:18:00.0/nvlink3", PartKind::Gpu, "link"),
            (PartId::link_between(a, b), "link:0000:18:00.0-0000:2a:00.0", PartKind::Link, "link"),
            (PartId::disk("/mnt/raid/".as_ref()), "disk:mnt-raid", PartKind::Disk, "disk"),
            (PartId::dimm("CPU0/A1"), "dimm:CPU0_A1", PartKind::Dimm, "dimm"),
            (PartId::path_between(&port("n1"), &port("n4")), "path:n1:mlx5_0:1-n4:mlx5_0:1", PartKind::Path, "path"),
            ("pump:1".into(), "pump:1", PartKind::Unknown, "pump"),
        ] {
            assert_eq!((part.as_str(), part.kind(), part.report_kind()), (id, kind, report_kind));
        }
        assert_eq!(gpu.nvlink(3).whole(), gpu);
        assert_eq!(gpu.nvlink(3).pci(), Some(a));
        assert_eq!(PartId::link_between(a, b).link_ends(), Some([gpu, PartId::gpu(b)]));
    }
}
