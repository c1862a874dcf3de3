//! What the columns of a vendor's table mean, from their own names.

use super::sheets::{MOST_TITLE_ROWS, Row};
use crate::model::PartKind;

pub(super) const NO_HEADER: &str = "a table needs a header row with a column like \"Host\" or \"Chassis serial\"";

/// The words for each kind of part. The node comes first, so that a "GPU server" is no GPU.
const KINDS: [(Option<PartKind>, &[&str]); 8] = [
    (
        None,
        &[
            "cpu",
            "processor",
            "bmc",
            "fan",
            "cable",
            "rack",
            "switch",
            "pdu",
            "tray",
            "hgx",
            "baseboard",
            "ubb",
            "riser",
            "backplane",
            "nvswitch",
            "fru",
        ],
    ),
    (
        Some(PartKind::Node),
        &[
            "chassis",
            "server",
            "system",
            "node",
            "host",
            "hostname",
            "product",
            "machine",
            "mainboard",
            "motherboard",
            "service",
        ],
    ),
    (Some(PartKind::Gpu), &["gpu", "sxm", "oam", "accelerator"]),
    (Some(PartKind::Transceiver), &["transceiver", "optic", "osfp", "qsfp"]),
    (
        Some(PartKind::Nic),
        &["nic", "hca", "dpu", "connectx", "cx", "bluefield", "ib", "infiniband", "network", "adapter"],
    ),
    (Some(PartKind::Drive), &["drive", "ssd", "nvme", "disk", "storage"]),
    (Some(PartKind::Dimm), &["dimm", "rdimm", "memory", "ram"]),
    (Some(PartKind::Psu), &["psu", "ps", "supply", "supplie"]),
];
const HOST_NAMES: [&str; 11] = [
    "host",
    "hostname",
    "host name",
    "node name",
    "nodename",
    "server name",
    "system name",
    "machine name",
    "fqdn",
    "dns name",
    "computer name",
];
/// These name the host only where no plainer column does.
const WEAK_HOST_NAMES: [&str; 6] = ["node", "name", "server", "machine", "device name", "node id"];
const RACKS: [&str; 7] = ["rack", "cabinet", "rack name", "rack id", "rack no", "rack number", "rack location"];
const POSITIONS: [&str; 8] = ["u", "ru", "position", "rack unit", "rack u", "rack position", "u position", "elevation"];
const PART_TYPES: [&str; 9] =
    ["type", "part type", "component", "component type", "category", "part", "kind", "device type", "item type"];
/// The words that may stand beside "serial" without saying whose it is.
const FILLERS: [&str; 7] = ["serial", "sn", "number", "no", "num", "nr", "tag"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Column {
    Host,
    WeakHost,
    Rack,
    Position,
    /// In a table with a row for each part, the kind of that part.
    PartType,
    /// The serial numbers of parts of this kind, or of the chassis. `None` is a kind that no report lists.
    Serial(Option<PartKind>),
    /// A serial number whose column does not say of what.
    BareSerial,
    /// The serial number of the part that its row is about.
    SerialOfRow,
    Other,
}

/// The words of a name in lower case, with no digits and no plural s. `GPU0_S/N` and `gpuSerials` each have two.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let letters = Vec::from_iter(name.chars().take(200));
    for (index, &letter) in letters.iter().enumerate() {
        let begins_word =
            letter.is_uppercase() && index > 1 && letters[index - 2..index].iter().all(|before| before.is_lowercase());
        spaced.extend(begins_word.then_some(' ').into_iter().chain(letter.to_lowercase()));
    }
    let spaced = spaced.replace("s/n", " sn ").replace("s.n.", " sn ").replace("serial", " serial ");
    let singular = |word: &str| {
        word.strip_suffix('s')
            .filter(|_| !["chassis", "ps", "dns", "status"].contains(&word))
            .unwrap_or(word)
            .to_owned()
    };
    spaced.split(|letter: char| !letter.is_alphabetic()).map(singular).filter(|word| !word.is_empty()).collect()
}

/// The kind that a name speaks of. The outer `None` is a name with no such word.
pub(super) fn kind_in(name: &str) -> Option<Option<PartKind>> {
    let words = words(name);
    let has = |names: &[&str]| words.iter().any(|word| names.contains(&word.as_str()));
    // "System memory" and "host adapter" are no node, though they have its words.
    let is_in_node = KINDS[3..].iter().any(|(_, names)| has(names));
    KINDS
        .iter()
        .find(|(kind, names)| has(names) && (*kind != Some(PartKind::Node) || !is_in_node))
        .map(|(kind, _)| *kind)
}

impl Column {
    pub fn named(name: &str) -> Self {
        let words = words(name);
        let phrase = words.join(" ");
        let has = |wanted: &str| words.iter().any(|word| word == wanted);
        let is_serial = has("serial") || has("sn") || phrase.contains("service tag") || (has("uuid") && has("gpu"));
        // A column like "GPU 3" can only hold serial numbers.
        let is_numbered = words.len() == 1
            && name.ends_with(|letter: char| letter.is_ascii_digit())
            && name.len() <= phrase.len() + 4;
        match kind_in(name) {
            Some(kind) if is_serial => Self::Serial(kind),
            Some(Some(kind)) if is_numbered && kind != PartKind::Node => Self::Serial(Some(kind)),
            None if is_serial && words.iter().all(|word| FILLERS.contains(&word.as_str())) => Self::BareSerial,
            None if is_serial && words.iter().any(|word| ["part", "component"].contains(&word.as_str())) => {
                Self::SerialOfRow
            }
            None if is_serial => Self::Serial(None),
            // A host may well be called node7.
            _ if name.contains(|letter: char| letter.is_ascii_digit()) => Self::Other,
            _ if HOST_NAMES.contains(&phrase.as_str()) => Self::Host,
            _ if WEAK_HOST_NAMES.contains(&phrase.as_str()) => Self::WeakHost,
            _ if RACKS.contains(&phrase.as_str()) => Self::Rack,
            _ if POSITIONS.contains(&phrase.as_str()) => Self::Position,
            _ if PART_TYPES.contains(&phrase.as_str()) => Self::PartType,
            _ => Self::Other,
        }
    }

    fn names_a_node(self) -> bool {
        matches!(self, Self::Host | Self::WeakHost | Self::BareSerial | Self::Serial(Some(PartKind::Node)))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    /// The index of its row.
    pub row: usize,
    /// The number of its columns that mean something.
    pub known: usize,
}

/// The header is the row near the top that has most columns which mean something. What is above it is a title.
pub(super) fn find_header(rows: &[Row]) -> Option<Header> {
    let header = |(index, row): (usize, &Row)| {
        let filled = Vec::from_iter(row.cells.iter().filter(|cell| !cell.is_empty()));
        // A serial number like SN-1234 is no column's name.
        let columns = Vec::from_iter(
            filled.iter().map(|cell| if has_long_number(cell) { Column::Other } else { Column::named(cell) }),
        );
        // In a plain list, neither a comment nor a host that comes after others is a header.
        let is_title = |above: &Row| above.cells.iter().any(|cell| cell.contains(' ') || cell.starts_with("sep="));
        let is_in_list = filled.len() == 1
            && (filled[0].starts_with('#')
                || filled[0].contains(|letter: char| letter.is_ascii_digit())
                || !rows[..index].iter().all(is_title));
        let names_a_node = filled
            .iter()
            .zip(&columns)
            .any(|(cell, column)| column.names_a_node() && !cell.contains(|letter: char| letter.is_ascii_digit()));
        (names_a_node && !is_in_list)
            .then(|| Header { row: index, known: columns.iter().filter(|column| **column != Column::Other).count() })
    };
    rows.iter().take(MOST_TITLE_ROWS).enumerate().rev().filter_map(header).max_by_key(|header| header.known)
}

fn has_long_number(cell: &str) -> bool {
    cell.as_bytes().windows(3).any(|three| three.iter().all(u8::is_ascii_digit))
}

/// The meaning of each column of a header. It refuses a column that could mean two things.
pub(super) fn resolve(names: &[String]) -> Result<Vec<Column>, String> {
    let mut columns = Vec::from_iter(names.iter().map(|name| Column::named(name)));
    let named = |columns: &[Column], wanted: Column| {
        Vec::from_iter(
            names.iter().zip(columns).filter(|(_, column)| **column == wanted).map(|(name, _)| format!("{name:?}")),
        )
    };
    let has_host = columns.contains(&Column::Host);
    let has_part_columns =
        columns.iter().any(|column| matches!(column, Column::Serial(kind) if *kind != Some(PartKind::Node)));
    let has_row_for_each_part = columns.contains(&Column::PartType) && !has_part_columns;
    let of_chassis = named(&columns, Column::Serial(Some(PartKind::Node)));
    if let ([bare, ..], [chassis, ..], false) =
        (&named(&columns, Column::BareSerial)[..], &of_chassis[..], has_row_for_each_part)
    {
        return Err(format!(
            "the column {bare} is ambiguous beside {chassis}; say whose serial number it is, like \"GPU serial\""
        ));
    }
    for column in &mut columns {
        *column = match *column {
            Column::WeakHost => {
                if has_host {
                    Column::Other
                } else {
                    Column::Host
                }
            }
            Column::BareSerial if has_row_for_each_part => Column::SerialOfRow,
            Column::PartType if !has_row_for_each_part => Column::Other,
            other => other,
        };
    }
    for (column, what) in [
        (Column::Host, "the host"),
        (Column::BareSerial, "the chassis's serial number"),
        (Column::SerialOfRow, "the part's serial number"),
        (Column::PartType, "the kind of part"),
    ] {
        if let [first, second, ..] = &named(&columns, column)[..] {
            return Err(format!(
                "the columns {first} and {second} are ambiguous, since each could be {what}; rename one"
            ));
        }
    }
    Ok(columns)
}
