//! Turns the corpus's `lspci -vvv` listings back into the files that the kernel showed.

use std::collections::BTreeMap;

use super::tree::{DEVICES, Tree};

const CLASSES: [(&str, &str); 6] = [
    ("3D controller", "0x030200"),
    ("PCI bridge", "0x060400"),
    ("Bridge", "0x068000"),
    ("Ethernet controller", "0x020000"),
    ("Infiniband controller", "0x020700"),
    ("Non-Volatile memory controller", "0x010802"),
];
const VENDORS: [(&str, &str); 4] =
    [("NVIDIA", "0x10de"), ("Mellanox", "0x15b3"), ("Intel", "0x8086"), ("Broadcom", "0x1000")];
const NAMED_DEVICES: [(&str, &str); 3] = [("ConnectX-7", "1021"), ("ConnectX-6 Dx", "101d"), ("ConnectX-6 V", "101c")];

fn word_after<'t>(text: &'t str, mark: &str) -> Option<&'t str> {
    text.split_once(mark)?.1.split([' ', ',', '\n']).next()
}

/// A configuration space with one extended capability, for ACS.
pub fn config(redirects: bool) -> Vec<u8> {
    let mut bytes = vec![0; 0x108];
    (bytes[0x100], bytes[0x102], bytes[0x106]) = (0x0d, 0x01, if redirects { 0x1d } else { 0x01 });
    bytes
}

pub fn tree_of(listing: &str) -> Tree {
    let (tree, mut folder_of_bus) = (Tree::new(), BTreeMap::<String, String>::new());
    let blocks = listing.replace("\n\n\t", "\n\t");
    for block in blocks.split("\n\n").map(str::trim).filter(|block| !block.is_empty()) {
        let (address, title) = block.lines().next().unwrap().split_once(' ').unwrap();
        let pci = if address.len() == 7 { format!("0000:{address}") } else { address.to_owned() };
        let above = folder_of_bus.get(&pci[..7]).cloned().unwrap_or(format!("devices/pci{}", &pci[..7]));
        let folder = format!("{above}/{pci}");
        std::fs::create_dir_all(tree.path("sys").join(&folder)).unwrap();
        std::os::unix::fs::symlink(format!("../../../{folder}"), tree.path(DEVICES).join(&pci)).unwrap();
        folder_of_bus.extend(word_after(block, "secondary=").map(|bus| (format!("{}:{bus}", &pci[..4]), folder)));

        let listed = |table: &[(&str, &'static str)]| table.iter().find(|row| title.contains(row.0)).map(|row| row.1);
        let class = CLASSES.iter().find(|(name, _)| title.starts_with(name)).map_or("0x088000", |class| class.1);
        let device = word_after(title, "Device ").or(listed(&NAMED_DEVICES)).unwrap_or("0001");
        tree.set(&pci, "class", class);
        tree.set(&pci, "vendor", listed(&VENDORS).unwrap_or("0x0001"));
        tree.set(&pci, "device", format!("0x{device}"));
        tree.set(&pci, "numa_node", word_after(block, "NUMA node: ").unwrap_or("-1"));
        tree.set(
            &pci,
            "config",
            config(block.lines().any(|line| line.contains("ACSCtl") && line.contains("ReqRedir+"))),
        );
        for (mark, which) in [("LnkCap:", "max"), ("LnkSta:", "current")] {
            let Some(line) = block.lines().find(|line| line.contains(mark)) else { continue };
            let speed = word_after(line, "Speed ").unwrap().replace("GT/s", " GT/s PCIe");
            tree.set(&pci, &format!("{which}_link_speed"), speed);
            tree.set(&pci, &format!("{which}_link_width"), word_after(line, "Width x").unwrap());
        }
    }
    tree
}
