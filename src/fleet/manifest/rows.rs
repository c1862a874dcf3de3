//! Gathers the nodes from a table that has a row for each node, or one for each part.

use std::collections::{BTreeSet, HashMap};

use super::columns::{self, Column, Header, kind_in};
use super::sheets::{Row, Sheet};
use super::{Entry, ListedPart, list, plain_serial};
use crate::fleet::summariser::is_placeholder;
use crate::model::PartKind;
use crate::net::fabric::hosts::{self, MOST_HOSTS};

const MOST_PARTS_IN_A_NODE: usize = 1024;
const LONGEST_TEXT_BYTES: usize = 255;

#[derive(Default)]
pub(super) struct Reader {
    pub entries: Vec<Entry>,
    pub notes: Vec<String>,
    by_host: HashMap<String, usize>,
    by_serial: HashMap<String, usize>,
    /// The names that ranges have given so far, with their repeats.
    names_from_ranges: usize,
}

/// The serial numbers in one cell. A placeholder like `N/A` is none.
fn serials(cell: &str) -> Result<Vec<String>, String> {
    if is_placeholder(cell) {
        return Ok(Vec::new());
    }
    let is_rounded =
        |text: &str| text.contains(['E', 'e']) && text.contains(['+']) && text.replace(',', ".").parse::<f64>().is_ok();
    if is_rounded(cell) || cell.starts_with('#') {
        return Err(format!(
            "{cell:?} is what a spreadsheet has left of a serial number; format the column as text, and fill it again"
        ));
    }
    // A spreadsheet may show a long number with separators, or with decimals.
    let whole = cell.strip_suffix(".0").or(cell.strip_suffix(".00")).unwrap_or(cell);
    let groups = Vec::from_iter(whole.split([',', '.', ' ', '\u{a0}', '\u{202f}', '\'']));
    let is_digits = |group: &&str| group.bytes().all(|byte| byte.is_ascii_digit());
    let is_one_number = groups.len() == 1 || groups[0].len() <= 3 && groups[1..].iter().all(|group| group.len() == 3);
    if is_one_number && groups.iter().all(is_digits) {
        return Ok(vec![groups.concat()]);
    }
    let words = cell.split(|letter: char| letter.is_whitespace() || ",;|".contains(letter));
    Ok(words.filter(|word| !is_placeholder(word)).map(String::from).collect())
}

/// What one row says.
fn entry_of(row: &Row, columns: &[Column], names: &[String]) -> Result<Entry, String> {
    let cell = |wanted: Column| {
        row.cells
            .iter()
            .zip(columns)
            .find(|(cell, column)| **column == wanted && !cell.is_empty())
            .map(|(cell, _)| cell.clone())
    };
    let mut entry = Entry {
        host: cell(Column::Host),
        rack: cell(Column::Rack),
        position: cell(Column::Position),
        ..Entry::default()
    };
    entry.host.take_if(|host| ["-", "n/a", "tbd"].contains(&host.to_lowercase().as_str()));
    for ((text, column), name) in row.cells.iter().zip(columns).zip(names) {
        let kind = match column {
            Column::Serial(kind) => *kind,
            Column::BareSerial => Some(PartKind::Node),
            Column::SerialOfRow => cell(Column::PartType).and_then(|part_type| kind_in(&part_type)).flatten(),
            _ => continue,
        };
        let serials = serials(text).map_err(|problem| format!("in the column {name:?}, {problem}"))?;
        if kind == Some(PartKind::Node) {
            entry.serials.extend(
                (!serials.is_empty()).then(|| if serials.len() == 1 { serials.concat() } else { text.clone() }),
            );
        } else {
            entry.parts.extend(serials.into_iter().map(|serial| ListedPart { kind, serial }));
        }
    }
    let texts = [&entry.host, &entry.rack, &entry.position].into_iter().flatten().chain(&entry.serials);
    if texts.chain(entry.parts.iter().map(|part| &part.serial)).any(|text| text.len() > LONGEST_TEXT_BYTES) {
        return Err(format!("a name or a serial number is longer than {LONGEST_TEXT_BYTES} bytes"));
    }
    Ok(entry)
}

/// Whether a row is no data: a sum, a remark, a rule of dashes, or the header again at the top of a printed page.
fn is_decoration(row: &Row, names: &[String]) -> bool {
    let filled = Vec::from_iter(row.cells.iter().filter(|cell| !cell.is_empty()));
    let first = filled[0].to_lowercase();
    let is_sum = ["total", "totals", "subtotal", "sum", "count", "grand"]
        .contains(&first.split([' ', ':']).next().unwrap_or_default());
    let is_sentence = first.contains(' ') && names.len() > 1 && !row.cells[0].is_empty();
    let is_remark = filled.len() == 1 && (first.starts_with('#') || is_sentence);
    let is_rule = !filled.iter().any(|cell| cell.contains(char::is_alphanumeric));
    is_sum || is_remark || is_rule || filled.iter().all(|cell| names.iter().any(|name| name.eq_ignore_ascii_case(cell)))
}

impl Reader {
    /// Adds what a row says to the node that it is about, and returns that node's index.
    fn add(&mut self, new: Entry, bare_column: Option<&String>) -> Result<usize, String> {
        let host = new.host.as_ref().map(|host| host.to_lowercase());
        let by_serial = new.serials.iter().find_map(|serial| self.by_serial.get(&plain_serial(serial))).copied();
        let mut by_host = host.as_ref().and_then(|host| self.by_host.get(host)).copied();
        if let Some((known, named)) =
            by_serial.and_then(|index| self.entries[index].host.as_ref()).zip(new.host.as_ref())
            && !known.eq_ignore_ascii_case(named)
        {
            return Err(format!("{known} and {named} have the same serial number, {}", new.serials[0]));
        }
        if by_serial.is_none()
            && !new.serials.is_empty()
            && by_host.is_some_and(|index| !self.entries[index].serials.is_empty())
        {
            match bare_column {
                Some(name) => {
                    let host = new.host.unwrap_or_default();
                    return Err(format!(
                        "the column {name:?} is ambiguous, since {host} has several serial numbers in it; add a column \"Part type\""
                    ));
                }
                // Two nodes may have one name.
                None => by_host = None,
            }
        }
        let index = by_serial.or(by_host).unwrap_or(self.entries.len());
        if index == MOST_HOSTS {
            return Err(format!("there are more than {MOST_HOSTS} nodes"));
        } else if index == self.entries.len() {
            self.entries.push(Entry::default());
        }
        self.by_host.extend(host.map(|host| (host, index)));
        self.merge(index, new).map(|()| index)
    }

    fn merge(&mut self, index: usize, new: Entry) -> Result<(), String> {
        let entry = &mut self.entries[index];
        entry.host = entry.host.take().or(new.host);
        entry.rack = entry.rack.take().or(new.rack);
        entry.position = entry.position.take().or(new.position);
        entry.serials.extend(
            new.serials.into_iter().filter(|serial| self.by_serial.insert(plain_serial(serial), index) != Some(index)),
        );
        entry.parts.extend(new.parts);
        if entry.parts.len() + entry.serials.len() > MOST_PARTS_IN_A_NODE {
            return Err(format!("a node has more than {MOST_PARTS_IN_A_NODE} parts"));
        }
        Ok(())
    }

    /// Reads one row. `last` is the node of the row above, which a row with merged or blank cells for its node goes on with.
    fn read_row(
        &mut self,
        mut entry: Entry,
        last: &mut Option<usize>,
        bare_column: Option<&String>,
    ) -> Result<(), String> {
        if let Some(range) = entry.host.take_if(|host| host.contains('[')) {
            if !entry.serials.is_empty() || !entry.parts.is_empty() {
                return Err(format!("the range {range} cannot have one row of serial numbers"));
            }
            for host in hosts::expand(&range)? {
                self.names_from_ranges += 1;
                if self.names_from_ranges > MOST_HOSTS {
                    return Err(format!("there are more than {MOST_HOSTS} nodes"));
                }
                self.add(Entry { host: Some(host), ..entry.clone() }, None)?;
            }
        } else if entry.host.is_some() || !entry.serials.is_empty() {
            *last = Some(self.add(entry, bare_column)?);
        } else if !entry.parts.is_empty() {
            self.merge(last.ok_or("this row has parts, and no row so far names their host or chassis")?, entry)?;
        }
        Ok(())
    }

    pub fn read(&mut self, sheet: &Sheet, header: Header) -> Result<(), String> {
        let Row { number, cells: names } = &sheet.rows[header.row];
        let columns = columns::resolve(names).map_err(|problem| format!("row {number}: {problem}"))?;
        let rows = sheet.rows[header.row + 1..].iter().filter(|row| !is_decoration(row, names));
        if names.len() == 1 {
            let lines = String::from_iter(rows.map(|row| row.cells.join(",") + "\n"));
            self.entries.extend(list(&lines).map_err(|problem| format!("below the header, {problem}"))?);
            return Ok(());
        }
        let bare_column =
            names.iter().zip(&columns).find(|(_, column)| **column == Column::BareSerial).map(|(name, _)| name);
        let mut last = None;
        for row in rows {
            let is_shifted = sheet.label.is_empty() && row.cells.iter().skip(names.len()).any(|cell| !cell.is_empty());
            let entry = if is_shifted {
                Err("it has more cells than the header, so a separator may be out of place".into())
            } else {
                entry_of(row, &columns, names)
            };
            entry
                .and_then(|entry| self.read_row(entry, &mut last, bare_column))
                .map_err(|problem| format!("row {}: {problem}", row.number))?;
        }
        let is_unused = |(name, column): &(&String, &Column)| {
            !name.is_empty() && matches!(column, Column::Other | Column::Serial(None))
        };
        let unused =
            BTreeSet::from_iter(names.iter().zip(&columns).filter(is_unused).map(|(name, _)| format!("{name:?}")));
        if !unused.is_empty() {
            self.notes.push(format!(
                "These columns of the manifest were not compared: {}.",
                Vec::from_iter(unused).join(", ")
            ));
        }
        Ok(())
    }
}
