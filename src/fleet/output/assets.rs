//! The asset list: a row for each part of each node. `--expect` reads it as a manifest.

use rust_xlsxwriter::{Workbook, XlsxError};

use crate::escape;
use crate::fleet::Node;
use crate::fleet::summary::{PartSummary, ReportSummary};
use crate::model::{PartKind, serde_name};

const HEADER: [&str; 12] = [
    "Host",
    "Rack",
    "Position",
    "Chassis serial",
    "Standing",
    "Part type",
    "Location",
    "Address",
    "Model",
    "Part number",
    "Serial number",
    "Firmware",
];
/// The rows that one sheet of a workbook can have, below its header.
const MOST_ROWS_IN_A_SHEET: usize = 1_048_575;

type Row = [String; HEADER.len()];

fn row(node: &Node, part: &PartSummary) -> Row {
    let version = if part.is_a(PartKind::Node) { "bios" } else { "firmware" };
    [
        Some(node.name.as_str()),
        node.rack.as_deref(),
        node.position.as_deref(),
        node.serial.as_deref(),
        Some(&serde_name(node.standing)),
        Some(if part.is_a(PartKind::Node) { "chassis" } else { part.id.kind().noun() }),
        part.location.as_deref(),
        Some(part.id.place()).filter(|_| part.id.pci().is_some()),
        part.model.as_deref(),
        part.part_number.as_deref(),
        part.serial.as_deref(),
        part.versions.iter().find(|(name, _)| **name == *version).map(|(_, version)| &**version),
    ]
    .map(|text| text.unwrap_or_default().to_owned())
}

fn csv(rows: impl Iterator<Item = Row>) -> csv::Result<Vec<u8>> {
    let mut writer = csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(Vec::new());
    writer.write_record(HEADER)?;
    for row in rows {
        writer.write_record(row.map(|text| escape::spreadsheet(&text)))?;
    }
    writer.into_inner().map_err(|error| error.into_error().into())
}

/// Every cell is written as text, so none is computed and no serial number is rounded.
fn workbook(rows: impl Iterator<Item = Row>) -> Result<Vec<u8>, XlsxError> {
    let mut workbook = Workbook::new();
    let mut rows = rows.peekable();
    while rows.peek().is_some() {
        let sheet = workbook.add_worksheet();
        sheet.write_row(0, 0, HEADER)?.set_freeze_panes(1, 0)?;
        for (number, row) in (1..).zip(rows.by_ref().take(MOST_ROWS_IN_A_SHEET)) {
            sheet.write_row(number, 0, row.map(|text| escape::line(&text[..text.floor_char_boundary(1000)])))?;
        }
        sheet.autofit();
    }
    workbook.save_to_buffer()
}

/// The name and the contents of the list. `nodes` has each node with the report that says what it is made of.
pub fn asset_list<'n>(
    nodes: impl Iterator<Item = (&'n ReportSummary, &'n Node)>,
    as_workbook: bool,
) -> (&'static str, Vec<u8>) {
    let rows = nodes.flat_map(|(summary, node)| summary.parts.iter().map(move |part| row(node, part)));
    match as_workbook {
        true => ("assets.xlsx", workbook(rows).expect("short texts fit a workbook")),
        false => ("assets.csv", csv(rows).expect("writing to memory does not fail")),
    }
}
