//! An NVMe drive's health log, and its block devices.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use super::{Card, Root};
use crate::sys::nvme::{NVME_IOCTL_ADMIN_CMD, nvme_passthru_cmd};

const LOG_BYTES: usize = 512;
const GET_LOG_PAGE: u8 = 0x02;
const HEALTH_LOG: u32 = 0x02;
/// Without this flag, reading the log would acknowledge a warning that the kernel has yet to handle.
const RETAIN_ASYNCHRONOUS_EVENT: u32 = 1 << 15;
const ZERO_CELSIUS_IN_KELVIN: i32 = 273;

/// The fields of the SMART / health information log that say something of a drive's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct DriveHealth {
    /// The bits of the critical warning.
    pub warnings: u8,
    pub celsius: Option<i32>,
    pub spare_percent: u8,
    pub least_spare_percent: u8,
    /// The share of its rated life that is used up. It may pass 100.
    pub wear_percent: u8,
    pub written_terabytes: f64,
    pub power_on_hours: u64,
    pub media_errors: u64,
    pub minutes_over_critical_temperature: u32,
}

impl DriveHealth {
    /// Returns `None` for a log that is cut short, or all ones as from a drive that has left the bus.
    pub fn parse(log: &[u8]) -> Option<Self> {
        let log: &[u8; LOG_BYTES] = log.first_chunk().filter(|log| log[..6] != [0xff; 6])?;
        let count = |at: usize| Some(u128::from_le_bytes(*log[at..].first_chunk()?).try_into().unwrap_or(u64::MAX));
        let kelvin = i32::from(u16::from_le_bytes([log[1], log[2]]));
        Some(Self {
            warnings: log[0],
            celsius: Some(kelvin - ZERO_CELSIUS_IN_KELVIN).filter(|celsius| (-60..=200).contains(celsius)),
            spare_percent: log[3],
            least_spare_percent: log[4],
            wear_percent: log[5],
            written_terabytes: count(48)? as f64 * 512_000.0 / 1e12,
            power_on_hours: count(128)?,
            media_errors: count(160)?,
            minutes_over_critical_temperature: u32::from_le_bytes(*log[196..].first_chunk()?),
        })
    }
}

#[allow(unsafe_code)]
fn read_health_log(device: &str) -> io::Result<Vec<u8>> {
    let file = File::open(device)?;
    let mut log = vec![0; LOG_BYTES];
    let last_dword = (LOG_BYTES / 4 - 1) as u32;
    let mut command = nvme_passthru_cmd {
        opcode: GET_LOG_PAGE,
        nsid: u32::MAX,
        addr: log.as_mut_ptr() as u64,
        data_len: LOG_BYTES as u32,
        cdw10: HEALTH_LOG | RETAIN_ASYNCHRONOUS_EVENT | last_dword << 16,
        ..nvme_passthru_cmd::default()
    };
    // SAFETY: the command points at `log` and states its length, and the call returns only when the drive is done.
    match unsafe { libc::ioctl(file.as_raw_fd(), NVME_IOCTL_ADMIN_CMD as _, &mut command) } {
        0 => Ok(log),
        status @ 1.. => Err(io::Error::other(format!("the drive refused, with the NVMe status {status:#x}"))),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The block device of a namespace. Under multipath the controller lists `nvme0c3n1`, which is a path to `nvme0n1`.
pub(super) fn block_device(entry: &str) -> Option<String> {
    let (controller, namespace) = entry.strip_prefix("nvme")?.split_once('n')?;
    let subsystem: u32 = controller.split('c').next()?.parse().ok()?;
    Some(format!("nvme{subsystem}n{}", namespace.parse::<u32>().ok()?))
}

impl Root {
    pub fn drive_health(&self, drive: &Card) -> io::Result<DriveHealth> {
        if drive.pci.is_some_and(|pci| pci.to_string() == drive.name) {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the nvme driver does not have it"));
        }
        let device = format!("/dev/{}", drive.name);
        let log = self.reply(&format!("{}/health", drive.name), move || read_health_log(&device))?;
        DriveHealth::parse(&log).ok_or(io::Error::other("its log makes no sense"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_to_a_namespace_stands_for_its_block_device() {
        let found = ["nvme3n1", "nvme0c3n12", "ng3n1", "nvme3n1p1", "numa_node"].map(block_device);
        assert_eq!(found, [Some("nvme3n1".into()), Some("nvme0n12".into()), None, None, None]);
    }

    #[test]
    fn a_damaged_log_is_withstood_and_one_of_all_ones_is_none() {
        assert_eq!(DriveHealth::parse(&[0xff; LOG_BYTES]), None);
        crate::tests::withstands([b'7'; LOG_BYTES + 64], |bytes, _| DriveHealth::parse(bytes).is_some());
    }
}
