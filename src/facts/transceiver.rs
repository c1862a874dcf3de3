//! The module in a port's cage, by the memory maps of CMIS, SFF-8636 and SFF-8472.
//!
//! Only the needed bytes are read, since reading a module's latched flags would clear them.

use std::io;

use serde::Serialize;

use super::{Root, label};

/// A place in a module's memory.
#[derive(Clone, Copy)]
struct Place {
    page: u8,
    offset: u32,
}

const fn at(page: u8, offset: u32) -> Place {
    Place { page, offset }
}

/// Where one standard keeps things. Each text has 16 bytes, and each number two, with the high byte first.
struct MemoryMap {
    identifiers: &'static [u8],
    /// The places of the maker, the part number and the serial number.
    texts: [Place; 3],
    monitors: Option<Monitors>,
}

struct Monitors {
    /// The bit of byte 2 that marks a module with no pages, which is a copper cable and measures nothing.
    flat_memory: u8,
    lanes: u32,
    /// Each quantity's place, and that of its limits.
    temperature: [Place; 2],
    sent: [Place; 2],
    received: [Place; 2],
}

const CMIS: MemoryMap = MemoryMap {
    identifiers: &[0x18, 0x19, 0x1e],
    texts: [at(0, 129), at(0, 148), at(0, 166)],
    monitors: Some(Monitors {
        flat_memory: 0x80,
        lanes: 8,
        temperature: [at(0, 14), at(2, 128)],
        sent: [at(0x11, 154), at(2, 176)],
        received: [at(0x11, 186), at(2, 192)],
    }),
};

const SFF_8636: MemoryMap = MemoryMap {
    identifiers: &[0x0c, 0x0d, 0x11],
    texts: [at(0, 148), at(0, 168), at(0, 196)],
    monitors: Some(Monitors {
        flat_memory: 0x04,
        lanes: 4,
        temperature: [at(0, 22), at(3, 128)],
        sent: [at(0, 50), at(3, 192)],
        received: [at(0, 34), at(3, 176)],
    }),
};

/// SFP modules serve management ports, and only their identity is read.
const SFF_8472: MemoryMap =
    MemoryMap { identifiers: &[0x03], texts: [at(0, 20), at(0, 40), at(0, 68)], monitors: None };

/// A module's own limits for one quantity.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Limits {
    pub high_alarm: f64,
    pub low_alarm: f64,
    pub high_warning: f64,
    pub low_warning: f64,
}

/// One quantity, with a value for each lane if it is light.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Monitor {
    pub values: Vec<f64>,
    /// `None` if the module's limits make no sense.
    pub limits: Option<Limits>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Transceiver {
    pub maker: Option<String>,
    pub part_number: Option<String>,
    pub serial: Option<String>,
    pub celsius: Monitor,
    pub sent_milliwatts: Monitor,
    pub received_milliwatts: Monitor,
}

impl Limits {
    fn if_in_order(numbers: &[f64]) -> Option<Self> {
        let &[high_alarm, low_alarm, high_warning, low_warning] = numbers else { return None };
        let is_in_order = low_alarm <= low_warning && low_warning < high_warning && high_warning <= high_alarm;
        is_in_order.then_some(Self { high_alarm, low_alarm, high_warning, low_warning })
    }
}

impl Transceiver {
    /// `read` gets a page, an offset and a length.
    pub(super) fn read(read: impl Fn(u8, u32, u32) -> io::Result<Vec<u8>>) -> io::Result<Self> {
        let start = read(0, 0, 3)?;
        let &[identifier, _, status] = start.as_slice() else { return Err(io::ErrorKind::UnexpectedEof.into()) };
        let map = [CMIS, SFF_8636, SFF_8472].into_iter().find(|map| map.identifiers.contains(&identifier));
        let map = map.ok_or(io::Error::other(format!("its module is of the unknown type {identifier:#04x}")))?;
        let text = |index: usize| read(map.texts[index].page, map.texts[index].offset, 16).map(|bytes| label(&bytes));
        let module = Self { maker: text(0)?, part_number: text(1)?, serial: text(2)?, ..Self::default() };
        let Some(monitors) = map.monitors.filter(|monitors| status & monitors.flat_memory == 0) else {
            return Ok(module);
        };

        let numbers = |place: Place, count: u32, decode: fn([u8; 2]) -> f64| -> io::Result<Vec<f64>> {
            Ok(read(place.page, place.offset, 2 * count)?.as_chunks().0.iter().copied().map(decode).collect())
        };
        let monitor = |[values, limits]: [Place; 2], count, decode| -> io::Result<Monitor> {
            Ok(Monitor {
                values: numbers(values, count, decode)?,
                limits: Limits::if_in_order(&numbers(limits, 4, decode)?),
            })
        };
        let celsius = |bytes| f64::from(i16::from_be_bytes(bytes)) / 256.0;
        let milliwatts = |bytes| f64::from(u16::from_be_bytes(bytes)) / 1e4;
        Ok(Self {
            celsius: monitor(monitors.temperature, 1, celsius)?,
            sent_milliwatts: monitor(monitors.sent, monitors.lanes, milliwatts)?,
            received_milliwatts: monitor(monitors.received, monitors.lanes, milliwatts)?,
            ..module
        })
    }
}

impl Root {
    pub fn transceiver(&self, interface: &str) -> io::Result<Transceiver> {
        Transceiver::read(|page, offset, length| self.module_memory(interface, page, offset, length))
    }
}

#[cfg(test)]
pub mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Reads a module of the corpus. It panics on a read of any latched flag.
    pub fn of_corpus(name: &str) -> Transceiver {
        let file = std::fs::read(crate::tests::corpus(&format!("server/optics/{name}.json"))).unwrap();
        let pages: BTreeMap<String, String> = serde_json::from_slice(&file).unwrap();
        let is_cmis = name.starts_with("cmis");
        let read = |page: u8, offset: u32, length: u32| {
            let flags = if !is_cmis {
                3..22
            } else if page == 0x11 {
                134..154
            } else {
                8..12
            };
            assert!((offset..offset + length).all(|byte| !flags.contains(&byte)), "{page} {offset}");
            let memory = hex::decode(format!("{}{}", pages["lower"], pages[&format!("{page:02x}")])).unwrap();
            Ok(memory[offset as usize..][..length as usize].to_vec())
        };
        Transceiver::read(read).unwrap()
    }

    #[test]
    #[ignore = "needs the corpus"]
    fn corpus_modules_read_as_their_source_says() {
        let dr4 = of_corpus("cmis-400g-dr4");
        assert_eq!((dr4.maker.as_deref(), format!("{:.2?}", dr4.celsius.values)), (Some("FACETEST"), "[40.02]".into()));
        assert_eq!(dr4.received_milliwatts.values, [1.7035, 1.5166, 1.7472, 1.574, 0.0, 0.0, 0.0, 0.0]);
        let limits = dr4.received_milliwatts.limits.unwrap();
        assert_eq!((limits.low_alarm, limits.high_alarm), (0.1288, 3.5481));

        let dark = of_corpus("cmis-2x400g-dr4");
        assert_eq!([dark.sent_milliwatts.values, dark.received_milliwatts.values], [[0.0001; 8]; 2]);
        assert_eq!(of_corpus("cmis-400g-lr4").received_milliwatts.limits.unwrap().low_alarm, 0.0001);
        for copper in ["cmis-400g-cr8", "sff8636-dac"].map(of_corpus) {
            assert_eq!((copper.celsius, copper.received_milliwatts), Default::default());
        }
        assert_eq!(of_corpus("sff8636-dac").serial.as_deref(), Some("2023J"));

        let cwdm4 = of_corpus("sff8636-cwdm4");
        assert_eq!([cwdm4.part_number.unwrap(), cwdm4.serial.unwrap()], ["FTL410QE2C", "MRE01B0"]);
        assert_eq!(format!("{:.2?}", cwdm4.celsius.values), "[31.02]");
        assert_eq!(cwdm4.received_milliwatts, Monitor { values: vec![0.4643, 0.9012, 0.4913, 0.4626], limits: None });
    }

    #[test]
    fn a_damaged_memory_is_withstood() {
        for identifier in [0x18, 0x11, 0x03] {
            crate::tests::withstands([&[identifier, 0, 0][..], &[b'5'; 253]].concat(), |bytes, _| {
                let part = |offset, length| bytes.iter().skip(offset as usize).take(length as usize).copied().collect();
                Transceiver::read(|_, offset, length| Ok(part(offset, length))).is_ok()
            });
        }
    }
}
