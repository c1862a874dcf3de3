//! A card's vital product data, which holds the part number and the serial number that its label shows.

const READ_ONLY_FIELDS: u8 = 0x90;

/// The value of a read-only field, such as `PN` or `SN`.
pub(super) fn field(mut vpd: &[u8], keyword: &[u8; 2]) -> Option<String> {
    // The resources that matter have the top bit of their tag set, and a length of two bytes.
    let mut fields = loop {
        let [tag @ 0x80..=0xff, low, high, rest @ ..] = vpd else { return None };
        let (resource, later) = rest.split_at_checked(u16::from_le_bytes([*low, *high]).into())?;
        if *tag == READ_ONLY_FIELDS {
            break resource;
        }
        vpd = later;
    };
    loop {
        let [first, second, length, rest @ ..] = fields else { return None };
        let (value, later) = rest.split_at_checked((*length).into())?;
        if [*first, *second] == *keyword {
            return super::label(value);
        }
        fields = later;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VPD: &[u8] = b"\x82\x04\x00CX-7\x90\x16\x00PN\x08MCX753  EC\x02AASN\x03MT1\x78";

    #[test]
    fn the_fields_are_found_behind_the_name_and_damage_is_withstood() {
        assert_eq!([b"PN", b"SN", b"V0"].map(|key| field(VPD, key)), [Some("MCX753".into()), Some("MT1".into()), None]);
        crate::tests::withstands(VPD, |bytes, _| field(bytes, b"SN").is_some());
    }
}
