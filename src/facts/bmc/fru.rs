//! The identity of a field-replaceable unit, in the format of the IPMI FRU information storage definition.

use super::text;

const HEADER_BYTES: usize = 8;
const END_OF_FIELDS: u8 = 0xc1;

/// An area of the data: where the header has its offset, and where in it the fields of text begin.
struct Area {
    offset_at: usize,
    fields_at: usize,
}

const CHASSIS: Area = Area { offset_at: 2, fields_at: 3 };
const BOARD: Area = Area { offset_at: 3, fields_at: 6 };
const PRODUCT: Area = Area { offset_at: 4, fields_at: 3 };

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct Fru {
    /// The BMC's name for it.
    pub name: String,
    /// Its label, if it is a power supply.
    pub power_supply: Option<String>,
    pub maker: Option<String>,
    pub model: Option<String>,
    pub part_number: Option<String>,
    pub serial: Option<String>,
    pub board_serial: Option<String>,
    pub chassis_serial: Option<String>,
    pub asset_tag: Option<String>,
}

fn header(data: &[u8]) -> Option<&[u8; HEADER_BYTES]> {
    let header: &[u8; HEADER_BYTES] = data.first_chunk()?;
    (header[0] & 15 == 1 && header.iter().fold(0, |sum: u8, &byte| sum.wrapping_add(byte)) == 0).then_some(header)
}

impl Area {
    /// Offsets and lengths count eights of bytes, so no area reaches past 4 KiB.
    fn start(&self, data: &[u8]) -> Option<usize> {
        Some(8 * usize::from(header(data)?[self.offset_at])).filter(|&start| start > 0)
    }

    /// Its end, or that of its length while the data does not reach so far.
    fn end(&self, data: &[u8]) -> Option<usize> {
        let start = self.start(data)?;
        Some(start + data.get(start + 1).map_or(2, |&eights| 8 * usize::from(eights)))
    }

    /// Its first fields. The checksum is not tested, since makers' tools often leave a wrong one on right data.
    fn fields<const N: usize>(&self, data: &[u8]) -> [Option<String>; N] {
        let bounds = self.start(data).zip(self.end(data));
        let mut rest = bounds.and_then(|(start, end)| data.get(start + self.fields_at..end)).unwrap_or_default();
        std::array::from_fn(|_| {
            let (&type_and_length, later) = rest.split_first().filter(|(first, _)| **first != END_OF_FIELDS)?;
            let (field, later) = later.split_at_checked((type_and_length & 0x3f).into())?;
            rest = later;
            text(type_and_length, field)
        })
    }
}

/// How much of a FRU has to be read, as far as its start shows.
pub(super) fn needed_bytes(data: &[u8]) -> usize {
    [CHASSIS, BOARD, PRODUCT].iter().filter_map(|area| area.end(data)).fold(HEADER_BYTES, usize::max)
}

impl Fru {
    /// Returns `None` for data that is blank, or in another format. The name and the label are left empty.
    pub(super) fn parse(data: &[u8]) -> Option<Self> {
        header(data)?;
        let [_, chassis_serial] = CHASSIS.fields(data);
        let [board_maker, board_model, board_serial, board_part_number] = BOARD.fields(data);
        let [maker, model, part_number, _version, serial, asset_tag] = PRODUCT.fields(data);
        Some(Self {
            maker: maker.or(board_maker),
            model: model.or(board_model),
            part_number: part_number.or(board_part_number),
            serial: serial.or(board_serial.clone()),
            board_serial,
            chassis_serial,
            asset_tag,
            ..Self::default()
        })
    }
}
