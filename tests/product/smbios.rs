//! Packs the corpus's dmidecode listings back into the tables that the firmware gave.

use crate::node::tree::corpus;

/// The structures of a server's system slots.
pub fn slots(server: &str) -> Vec<u8> {
    let listing = std::fs::read_to_string(corpus(&format!("server/smbios/{server}.txt"))).unwrap();
    let pack = |(handle, block): (u8, &str)| {
        let field = |name: &str| block.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap();
        let address =
            Vec::from_iter(field("Bus Address: ").split([':', '.']).map(|part| u8::from_str_radix(part, 16).unwrap()));
        let [segment, bus, device, function] = address[..] else { panic!("{block}") };
        let usage = if field("Current Usage: ") == "Available" { 3 } else { 4 };
        let fields =
            [9, 17, handle, 9, 1, 0xa5, 0x0d, usage, 4, handle, 0, 4, 1, segment, 0, bus, device << 3 | function];
        [&fields, field("Designation: ").as_bytes(), &[0, 0]].concat()
    };
    (1..).zip(listing.split("\n\n").filter(|block| block.contains(", DMI type 9,"))).flat_map(pack).collect()
}
