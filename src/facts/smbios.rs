//! The firmware's SMBIOS table, which only root may read.

use super::Root;

/// One structure of the table: its fields, and the strings that they refer to by number.
pub(super) struct Structure<'t> {
    fields: &'t [u8],
    strings: &'t [u8],
}

impl Structure<'_> {
    pub fn byte(&self, at: usize) -> Option<u8> {
        self.fields.get(at).copied()
    }

    pub fn word(&self, at: usize) -> Option<u32> {
        Some(u16::from_le_bytes(*self.fields.get(at..)?.first_chunk()?).into())
    }

    pub fn text(&self, at: usize) -> Option<String> {
        let bytes = self.strings.split(|&byte| byte == 0).nth(usize::from(self.byte(at)?).checked_sub(1)?)?;
        super::label(bytes)
    }
}

/// The structures of one type, up to the end of the table or the first that is damaged.
pub(super) fn structures(mut table: &[u8], wanted: u8) -> Vec<Structure<'_>> {
    let mut found = Vec::new();
    while let [kind, length @ 4..=255, ..] = *table
        && let Some((fields, rest)) = table.split_at_checked(length.into())
        && let Some(end) = rest.windows(2).position(|pair| pair == [0, 0])
    {
        if kind == wanted {
            found.push(Structure { fields, strings: &rest[..end] });
        }
        table = &rest[end + 2..];
    }
    found
}

impl Root {
    /// The table's bytes, or none if it cannot be read.
    pub(super) fn smbios_table(&self) -> Vec<u8> {
        self.bytes("sys/firmware/dmi/tables/DMI").unwrap_or_default()
    }
}
