//! The server's baseboard management controller, read in band through IPMI. No command changes anything on it.
//!
//! A [`Source`] answers queries with the BMC's own bytes, live or from a capture. The `Reader` decodes them into
//! [`Update`]s, and a [`Watch`] keeps it going beside a run.

mod client;
mod device;
mod fru;
mod reader;
mod sdr;
mod sel;
#[cfg(test)]
pub mod simulated;
#[cfg(test)]
mod tests;
mod watch;

pub use fru::Fru;
pub use reader::{Controller, Update};
pub use sdr::{Reading, SENSOR_SPECIFIC, Sensor, SensorKey, THRESHOLD};
pub use sel::{Event, Mark};
pub use watch::Watch;

/// The completion code for a sensor or a record that does not exist.
const NOT_PRESENT: u8 = 0xcb;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("there is no IPMI device, as on a node with no BMC or without the modules ipmi_si and ipmi_devintf")]
    NoDevice,
    #[error("opening the IPMI device takes root")]
    Forbidden,
    #[error("it did not answer")]
    Silent,
    #[error("it refused a command, with the completion code {0:#04x}")]
    Refused(u8),
    #[error("its answer was cut short or made no sense")]
    Garbled,
    #[error("the IPMI device failed: {0}")]
    Device(String),
}

impl Error {
    /// Whether the BMC did answer, so that other queries may fare better.
    fn is_answer(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::Garbled)
    }
}

type Result<T> = std::result::Result<T, Error>;

/// All that qualify ever asks of a BMC.
#[derive(Clone, Copy, Debug)]
enum Query {
    DeviceId,
    /// All sensor data records, end to end.
    SdrRepository,
    Reading(SensorKey),
    /// The start of a FRU's data, up to the end of the areas that name it.
    Fru(u8),
    /// DCMI's reading of the node's power.
    Power,
    SelInfo,
    /// The id of the next record, and then this one.
    SelEntry(u16),
}

impl Query {
    /// The name of the reply in a capture.
    fn name(self) -> String {
        match self {
            Self::DeviceId => "bmc/device-id".into(),
            Self::SdrRepository => "bmc/sdr".into(),
            Self::Reading(key) => format!("bmc/sensors/{}-{:02x}", key.lun, key.number),
            Self::Fru(id) => format!("bmc/fru/{id}"),
            Self::Power => "bmc/power".into(),
            Self::SelInfo => "bmc/sel/info".into(),
            Self::SelEntry(id) => format!("bmc/sel/{id:04x}"),
        }
    }
}

trait Source {
    /// The reply's data, without its completion code.
    fn ask(&mut self, query: Query) -> Result<Vec<u8>>;
}

/// Decodes a name or a number as sensor records and FRUs store it. The top two bits of `type_and_length` say how.
fn text(type_and_length: u8, bytes: &[u8]) -> Option<String> {
    let letters: Vec<u8> = match type_and_length >> 6 {
        0 => hex::encode(bytes).into(),
        1 => bytes
            .iter()
            .flat_map(|byte| [byte >> 4, byte & 15])
            .map(|digit| b"0123456789 -.:,_"[usize::from(digit)])
            .collect(),
        2 => {
            let six_bits = |index: usize| {
                let byte = |at: usize| bytes.get(at).copied().unwrap_or(0);
                (u16::from_le_bytes([byte(index * 6 / 8), byte(index * 6 / 8 + 1)]) >> (index * 6 % 8)) as u8 & 0x3f
            };
            (0..bytes.len() * 8 / 6).map(|index| b' ' + six_bits(index)).collect()
        }
        _ => bytes.iter().copied().take_while(|&byte| byte != 0).collect(),
    };
    super::label(&letters)
}
