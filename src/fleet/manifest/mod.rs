//! What was meant to be delivered: a plain list of nodes, or the vendor's spreadsheet.

mod columns;
mod rows;
mod sheets;
#[cfg(test)]
mod tests;

use std::path::Path;

use crate::image::sha512;
use crate::input::{self, MIB};
use crate::model::PartKind;
use crate::net::fabric::hosts;
use crate::report::Named;

const MOST_BYTES: u64 = 64 * MIB;

#[derive(Clone, Debug, PartialEq)]
pub struct ListedPart {
    /// `None` for a kind that no report lists, such as a processor.
    pub kind: Option<PartKind>,
    pub serial: String,
}

/// One node of the delivery.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// Its name. In a plain list this may be its serial number too.
    pub host: Option<String>,
    /// The serial numbers of its chassis or its mainboard.
    pub serials: Vec<String>,
    pub rack: Option<String>,
    pub position: Option<String>,
    pub parts: Vec<ListedPart>,
}

#[derive(Debug, Default)]
pub struct Manifest {
    pub file: Named,
    pub is_workbook: bool,
    pub entries: Vec<Entry>,
    /// What in the file was not used.
    pub notes: Vec<String>,
}

/// The form in which serial numbers are compared. Labels, firmware and spreadsheets differ in letter case, in
/// punctuation and in leading zeros.
pub fn plain_serial(serial: &str) -> String {
    serial.replace(|letter: char| !letter.is_alphanumeric(), "").trim_start_matches('0').to_uppercase()
}

fn list(text: &str) -> Result<Vec<Entry>, String> {
    // Serial numbers may have a slash, which no host's name has.
    let is_serial = |word: &str| word.contains('/') && word.len() < 100 && !word.starts_with('/');
    Ok(hosts::parse_with(text, is_serial)?
        .into_iter()
        .map(|host| Entry { host: Some(host), ..Entry::default() })
        .collect())
}

impl Manifest {
    pub fn load(path: &Path) -> Result<Self, input::Error> {
        let bytes = input::bytes(path, MOST_BYTES).map_err(|cause| input::Error::new(path, cause))?;
        let file =
            Named { name: path.file_name().unwrap_or_default().to_string_lossy().into(), sha512: sha512(&bytes) };
        Ok(Self { file, ..Self::parse(bytes).map_err(|problem| input::Error::new(path, problem))? })
    }

    pub fn parse(bytes: Vec<u8>) -> Result<Self, String> {
        let mut manifest = Self { is_workbook: sheets::is_workbook(&bytes)?, ..Self::default() };
        if manifest.is_workbook {
            let sheets = sheets::of_workbook(&bytes)?;
            manifest.read_tables(&sheets)?;
        } else {
            let text = input::decode(bytes)?;
            match sheets::of_text(&text)? {
                Some(sheet) => manifest.read_tables(&[sheet])?,
                None => {
                    manifest.entries = list(&text).map_err(|problem| format!("{problem}; {}", columns::NO_HEADER))?
                }
            }
        }
        if manifest.entries.is_empty() { Err("it names no node".into()) } else { Ok(manifest) }
    }

    fn read_tables(&mut self, sheets: &[sheets::Sheet]) -> Result<(), String> {
        let mut reader = rows::Reader::default();
        let mut has_table = false;
        for sheet in sheets {
            match columns::find_header(&sheet.rows) {
                Some(header) => {
                    has_table = true;
                    reader.read(sheet, header).map_err(|problem| format!("{}{problem}", sheet.label))?;
                }
                None if sheet.rows.is_empty() => {}
                None => reader.notes.push(format!(
                    "The manifest's {}no column names a host or a serial number, so it was not used.",
                    sheet.label
                )),
            }
        }
        (self.entries, self.notes) = (reader.entries, reader.notes);
        if has_table { Ok(()) } else { Err(columns::NO_HEADER.into()) }
    }
}
