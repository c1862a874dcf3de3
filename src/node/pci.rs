//! The GPUs on the PCI bus, as the kernel sees them with or without their driver.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::{fmt, io, str::FromStr};

use serde::{Deserialize, Serialize};

use super::Root;

const DEVICES: &str = "sys/bus/pci/devices";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

impl FromStr for PciAddress {
    type Err = String;

    /// Takes the forms of sysfs, NVML and CUDA, and that of an Xid line, which has no function.
    fn from_str(text: &str) -> Result<Self, String> {
        let (slot, function) = text.split_once('.').unwrap_or((text, "0"));
        let numbers: Option<Vec<u32>> =
            slot.split(':').chain([function]).map(|part| u32::from_str_radix(part, 16).ok()).collect();
        match numbers.as_deref() {
            Some(&[domain, bus @ ..=0xff, device @ ..=0x1f, function @ ..=7]) => {
                Ok(Self { domain, bus, device, function })
            }
            _ => Err(format!("{text:?} is not a PCI address like 0000:18:00.0")),
        }
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

impl TryFrom<String> for PciAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<PciAddress> for String {
    fn from(address: PciAddress) -> Self {
        address.to_string()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
}

#[derive(Clone, Debug)]
pub struct BusGpu {
    pub pci: PciAddress,
    pub vendor: Vendor,
    /// Like `10de:2330`.
    pub id: String,
    pub driver: Option<String>,
    pub local_cpus: Vec<usize>,
    /// The driver has it, but a container or a device cgroup keeps it from this process.
    pub hidden: bool,
}

fn cpu_list(text: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    text.split(',').filter_map(range).flatten().map(usize::from).collect()
}

impl Root {
    pub fn gpus(&self) -> io::Result<Vec<BusGpu>> {
        let mut gpus = Vec::new();
        for entry in fs::read_dir(self.path(DEVICES))? {
            gpus.extend(entry?.file_name().to_string_lossy().parse().ok().and_then(|pci| self.gpu(pci)));
        }
        gpus.sort_by_key(|gpu| gpu.pci);
        Ok(gpus)
    }

    fn gpu(&self, pci: PciAddress) -> Option<BusGpu> {
        let folder = PathBuf::from(format!("{DEVICES}/{pci}"));
        let number = |name: &str| u32::from_str_radix(self.text(folder.join(name))?.trim_start_matches("0x"), 16).ok();
        let vendor_id = number("vendor")?;
        let vendor = match (vendor_id, number("class")? >> 8) {
            (0x10de, 0x0300 | 0x0302) => Vendor::Nvidia,
            // Instinct cards are "other display" or "accelerator", which leaves out a processor's own graphics.
            (0x1002, 0x0380 | 0x1200) => Vendor::Amd,
            _ => return None,
        };
        let link = fs::read_link(self.path(folder.join("driver"))).ok();
        let driver = link.and_then(|link| Some(link.file_name()?.to_string_lossy().into_owned()));
        Some(BusGpu {
            pci,
            vendor,
            id: format!("{vendor_id:04x}:{:04x}", number("device").unwrap_or(0)),
            hidden: driver.as_deref() == Some("nvidia") && self.is_hidden(pci),
            driver,
            local_cpus: cpu_list(&self.text(folder.join("local_cpulist")).unwrap_or_default()),
        })
    }

    /// Asks for permission only, since opening the device of a broken GPU can hang.
    fn is_hidden(&self, pci: PciAddress) -> bool {
        use rustix::fs::Access;
        match self.field(format!("proc/driver/nvidia/gpus/{pci}/information"), "Device Minor") {
            Some(minor) => {
                rustix::fs::access(self.path(format!("dev/nvidia{minor}")), Access::READ_OK | Access::WRITE_OK).is_err()
            }
            None => self.path("proc/driver/nvidia").exists(),
        }
    }

    pub fn nvidia_module_version(&self) -> Option<String> {
        self.text("sys/module/nvidia/version")
    }

    /// Claims GPUs against other runs for as long as the files stay open; `None` if another run has one.
    /// The lock is on the device's own folder, so it works for any user and leaves nothing behind.
    pub fn claim(&self, gpus: &[BusGpu]) -> Option<Vec<File>> {
        let folders = gpus.iter().filter_map(|gpu| File::open(self.path(format!("{DEVICES}/{}", gpu.pci))).ok());
        folders.map(|folder| (!matches!(folder.try_lock(), Err(TryLockError::WouldBlock))).then_some(folder)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_address_is_the_same() {
        for text in ["0000:9b:00.0", "00000000:9B:00.0", "0000:9b:00"] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), "0000:9b:00.0");
        }
        assert_eq!("10000:01:00.0".parse::<PciAddress>().unwrap().to_string(), "10000:01:00.0");
        for text in ["", "0", "9b:00.0", "0000:9b:20.0", "0000:9b:00.x"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }

    #[test]
    fn cpu_lists_have_ranges_and_gaps() {
        assert_eq!(cpu_list("0-2,8,10-11"), [0, 1, 2, 8, 10, 11]);
        assert!(cpu_list("").is_empty());
    }
}
