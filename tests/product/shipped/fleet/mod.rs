//! Many reports, and the formats of other tools.

mod certificate;
mod delivery;
mod exports;
mod histories;
mod manifest;
mod manual;
mod outliers;
mod speed;
mod standings;
mod sticks;
mod superbench;

use std::path::Path;
use std::process::Command;

use crate::outcome::run;

/// Acts in HTML, Markdown, a spreadsheet and a terminal, unless it is escaped.
const HOSTILE: &str = "=1+1,\"<img src=x id=planted>|[a](b)\x1b[2J\n";

/// The ways in which people save a text file.
fn as_saved(text: &str) -> [Vec<u8>; 3] {
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n\r\n"));
    let wide = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
    [wide(u16::to_le_bytes), wide(u16::to_be_bytes), windows.clone().into()]
}

fn sheet(workbook: &Path, name: &str) -> String {
    run(Command::new("xlsx2csv").args(["--ignore-formats", "percentage", "float", "-n", name]).arg(workbook))
        .exits(0)
        .stdout
}
