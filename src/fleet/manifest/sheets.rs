//! Turns a workbook, or text with any of the usual separators, into rows of cells.

use std::io::{self, Cursor, Read};

use calamine::{DataRef, Reader, Xlsx};

use super::columns::find_header;
use crate::input::MIB;

const SEPARATORS: [u8; 4] = [b',', b'\t', b';', b'|'];
const MOST_UNPACKED_BYTES: u64 = 256 * MIB;
const MOST_CELLS: usize = 8_000_000;
const MOST_COLUMNS: usize = 1024;
/// The header is looked for among so many rows that are not empty.
pub(super) const MOST_TITLE_ROWS: usize = 50;

/// A row that is not empty, with its number as a spreadsheet shows it.
pub(super) struct Row {
    pub number: u64,
    pub cells: Vec<String>,
}

pub(super) struct Sheet {
    /// The start of a message about it, like `sheet "Nodes": `. It is empty for a text file.
    pub label: String,
    pub rows: Vec<Row>,
}

fn too_large() -> String {
    format!("it has more than {MOST_CELLS} cells, or more than {MOST_COLUMNS} columns")
}

/// A spreadsheet keeps text from being computed with an apostrophe, or with a formula like `="0123"`.
fn cell_text(text: &str) -> String {
    let text = text.trim();
    let in_formula = text.strip_prefix("=\"").and_then(|rest| rest.strip_suffix('"'));
    in_formula.or(text.strip_prefix('\'')).unwrap_or(text).trim().to_owned()
}

pub(super) fn is_workbook(bytes: &[u8]) -> Result<bool, String> {
    if bytes.starts_with(b"\xd0\xcf\x11\xe0") {
        return Err("it is an old .xls workbook, or has a password; save it as .xlsx or CSV without one".into());
    }
    Ok(bytes.starts_with(b"PK\x03\x04"))
}

/// Unpacks everything once without keeping it, since a zip file may lie about its sizes.
fn check_unpacked_size(bytes: &[u8]) -> io::Result<()> {
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes))?;
    let mut left = MOST_UNPACKED_BYTES;
    for index in 0..archive.len() {
        let size = io::copy(&mut archive.by_index(index)?.take(left + 1), &mut io::sink())?;
        left = left
            .checked_sub(size)
            .ok_or(io::Error::other(format!("unpacked, it is larger than {} MiB", MOST_UNPACKED_BYTES / MIB)))?;
    }
    Ok(())
}

fn value_text(value: &DataRef) -> String {
    match value {
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => cell_text(text),
        DataRef::SharedString(text) => cell_text(text),
        DataRef::Int(number) => number.to_string(),
        // A spreadsheet keeps only 15 digits of a number, which this spelling gives away.
        DataRef::Float(number) if number.abs() >= 1e15 => format!("{number:.5e}").replace('e', "E+"),
        DataRef::Float(number) => number.to_string(),
        DataRef::Error(error) => error.to_string(),
        DataRef::DateTime(time) => time.to_string(),
        DataRef::Bool(_) | DataRef::Empty => String::new(),
    }
}

pub(super) fn of_workbook(bytes: &[u8]) -> Result<Vec<Sheet>, String> {
    let unreadable = |cause: &dyn std::fmt::Display| format!("it cannot be read as an .xlsx workbook: {cause}");
    check_unpacked_size(bytes).map_err(|cause| unreadable(&cause))?;
    let mut workbook = Xlsx::new(Cursor::new(bytes)).map_err(|cause| unreadable(&cause))?;
    let is_worksheet = |sheet: &&calamine::Sheet| sheet.typ == calamine::SheetType::WorkSheet;
    let names = Vec::from_iter(workbook.sheets_metadata().iter().filter(is_worksheet).map(|sheet| sheet.name.clone()));
    let mut sheets = Vec::new();
    let mut cells = 0;
    for name in names {
        // Cell by cell, since one far corner would make the whole range enormous.
        let mut reader = workbook.worksheet_cells_reader(&name).map_err(|cause| unreadable(&cause))?;
        let mut rows = Vec::<Row>::new();
        while let Some(cell) = reader.next_cell().map_err(|cause| unreadable(&cause))? {
            let text = value_text(cell.get_value());
            if text.is_empty() {
                continue;
            }
            let (number, column) = (u64::from(cell.get_position().0) + 1, cell.get_position().1 as usize);
            let row = match rows.last_mut().filter(|row| row.number == number) {
                Some(row) => row,
                None => rows.push_mut(Row { number, cells: Vec::new() }),
            };
            // A long text that many cells share counts as many cells.
            cells += (column + 1).saturating_sub(row.cells.len()) + text.len() / 32;
            if column >= MOST_COLUMNS || cells > MOST_CELLS {
                return Err(too_large());
            }
            row.cells.resize(row.cells.len().max(column + 1), String::new());
            row.cells[column] = text;
        }
        sheets.push(Sheet { label: format!("sheet {name:?}: "), rows });
    }
    Ok(sheets)
}

fn rows(text: &str, separator: u8, most_rows: usize) -> Result<Vec<Row>, String> {
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(separator).from_reader(text.as_bytes());
    let mut rows = Vec::new();
    let mut cells = 0;
    for record in reader.records() {
        let record = record.map_err(|cause| cause.to_string())?;
        cells += record.len();
        if record.len() > MOST_COLUMNS || cells > MOST_CELLS {
            return Err(too_large());
        }
        let row = Row {
            number: record.position().map_or(0, csv::Position::line),
            cells: record.iter().map(cell_text).collect(),
        };
        if row.cells.iter().any(|cell| !cell.is_empty()) {
            rows.push(row);
        }
        if rows.len() == most_rows {
            break;
        }
    }
    Ok(rows)
}

/// The separator is the one that makes most sense of the header. Returns `None` if there is no header.
pub(super) fn of_text(text: &str) -> Result<Option<Sheet>, String> {
    let score = |&separator: &u8| {
        let start = rows(text, separator, MOST_TITLE_ROWS).ok()?;
        find_header(&start).map(|header| ((header.known, start[header.row].cells.len()), separator))
    };
    let Some((_, separator)) = SEPARATORS.iter().rev().filter_map(score).max_by_key(|(score, _)| *score) else {
        return Ok(None);
    };
    Ok(Some(Sheet { label: String::new(), rows: rows(text, separator, usize::MAX)? }))
}
