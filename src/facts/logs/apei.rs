//! The error reports that firmware sends through APEI. Each spans many lines, and names its part only in the last.

use super::LogMessage;
use super::subject::{addresses, dimm};
use crate::model::PartId;

/// One section of a report, which is about one error.
pub struct Section {
    notice: LogMessage,
    /// The number and the text of the section's first line.
    pub line: u64,
    pub text: String,
    pub last_line: u64,
    has_type: bool,
    is_memory: bool,
    /// The DIMM, by its label in SMBIOS.
    location: Option<PartId>,
    /// The part, by the firmware's free text.
    fru: Option<PartId>,
    /// The DIMM, by the firmware's numbers.
    module: Option<PartId>,
}

impl Section {
    pub fn new(notice: LogMessage, line: u64, text: &str) -> Self {
        let text = text.to_owned();
        Self {
            notice,
            line,
            text,
            last_line: line,
            has_type: false,
            is_memory: false,
            location: None,
            fru: None,
            module: None,
        }
    }

    /// Whether `notice` only repeats the report's severity, as the heading of its first section does.
    pub fn is_repeated_by(&self, notice: &LogMessage, message: &str) -> bool {
        !self.has_type && self.notice.code == notice.code && message.contains("Error 0,")
    }

    /// Reads one of the section's lines, like `device_id: 0000:11:01.0`.
    pub fn read_field(&mut self, field: &str) {
        let Some((name, value)) = field.trim_ascii_start().split_once(':') else { return };
        let value = value.trim_ascii();
        match name {
            "section_type" => self.read_type(value),
            "device_id" => self.notice.pci = self.notice.pci.or_else(|| addresses(value).next()),
            "DIMM location" => self.location = dimm(value),
            // Some firmware gives only a word like "CorrectedErr", and a slot's label has a number.
            "fru_text" if value.contains(|letter: char| letter.is_ascii_digit()) => self.fru = dimm(value),
            "node" | "card" => self.module = module(field),
            _ => {}
        }
    }

    fn read_type(&mut self, name: &str) {
        self.has_type = true;
        self.is_memory = name.starts_with("memory error");
        if self.is_memory {
            self.notice.meaning = "an error in host memory that the firmware reported".into();
        } else if name.starts_with("PCIe error") {
            self.notice.kind = "aer";
            self.notice.meaning = "a PCIe error that the firmware reported".into();
        }
    }

    pub fn notice(&self) -> LogMessage {
        let by_other_means = self.fru.as_ref().or(self.module.as_ref()).filter(|_| self.is_memory);
        LogMessage { named_part: self.location.as_ref().or(by_other_means).cloned(), ..self.notice.clone() }
    }
}

/// The DIMM in a line like `node: 1 card: 4 module: 0 rank: 0`. Newer kernels put no space after the colons.
fn module(field: &str) -> Option<PartId> {
    let words = Vec::from_iter(field.split([' ', ':']).filter(|word| !word.is_empty()));
    let name = words.iter().position(|&word| word == "module")?;
    dimm(&words.get(..name + 2)?.join(" "))
}
