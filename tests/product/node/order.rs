//! An order as it is written: models by name, capacities, classes of drive and least versions.

use super::tree::Tree;
use crate::outcome::Report;

const LARGE: u64 = 3_840_755_982_336;
const SMALL: u64 = 960_197_124_096;

fn fit_drive(tree: &Tree, index: usize, bytes: u64) {
    let set = |file: &str, text: &str| tree.set(&format!("0000:2{index}:00.0"), file, text);
    set("class", "0x010802");
    set(
        &format!("nvme/nvme{index}/model"),
        if bytes == LARGE { "SAMSUNG MZQL23T8HCLS-00A07" } else { "SAMSUNG MZQL2960HCJR-00A07" },
    );
    set(&format!("nvme/nvme{index}/nvme{index}n1/size"), &(bytes / 512).to_string());
}

/// A node with a GPU, a NIC, one DIMM of 64 GiB at 4800 MT/s, two drives for data and one to boot from.
fn node() -> Tree {
    let tree = Tree::new();
    for (pci, vendor, device, class) in
        [("0000:10:00.0", "10de", "2330", "030200"), ("0000:11:00.0", "15b3", "1021", "020700")]
    {
        for (file, text) in [("vendor", vendor), ("device", device), ("class", class)] {
            tree.set(pci, file, format!("0x{text}"));
        }
    }
    tree.set("0000:10:00.0", "mem_info_vram_total", (81_559_u64 << 20).to_string());
    tree.write("proc/driver/nvidia/gpus/0000:10:00.0/information", "Model: NVIDIA H100 80GB HBM3");
    tree.write("proc/cpuinfo", "processor : 0\nmodel name : Intel(R) Xeon(R) Platinum 8480C\n");
    tree.write("sys/module/nvidia/version", "580.105.08");
    let mut dimm = vec![0; 0x28];
    for (at, bytes) in
        [(0, &[17, 0x28][..]), (0x0c, &[0xff, 0x7f]), (0x10, &[1]), (0x1e, &[1]), (0x20, &4800_u16.to_le_bytes())]
    {
        dimm[at..][..bytes.len()].copy_from_slice(bytes);
    }
    tree.write("sys/firmware/dmi/tables/DMI", [&dimm, &b"A1\0\0"[..]].concat());
    [SMALL, LARGE, LARGE].into_iter().enumerate().for_each(|(index, bytes)| fit_drive(&tree, index, bytes));
    tree
}

fn held_against(tree: &Tree, profile: &str) -> Report {
    let out = tree.path("../out");
    tree.qualify(&["--only", "node.parts", "--out", out.to_str().unwrap(), "--profile", profile]).report()
}

const ORDER: &str = r#"
drives = 2
versions.nvidia = ">=550"
cpu.models = "Xeon Platinum 8480C"
gpu = { models = "H100 SXM5", capacity = "80 GB" }
nic.models = "ConnectX-7"
dimm = { capacity = "64 GB", megatransfers = 4800 }
drive = { models = "MZQL23T8HCLS", capacity = "3.84 TB" }
other_drives = [{ count = 1, capacity = "960 GB" }]
"#;

#[test]
fn each_line_of_an_order_is_enforced() {
    let tree = node();
    let blames = |order: &str| held_against(&tree, tree.order(order)[1]).blames().join(", ");
    assert_eq!(blames(ORDER), "");
    assert_eq!(blames(ORDER.split_once("other_drives").unwrap().0), "", "a drive beyond the order may be anything");
    for (ordered, instead, expected) in [
        (">=550", ">=590", "wrong-version node"),
        ("8480C", "8570", "wrong-part node"),
        ("H100 SXM5", "H200", "wrong-part gpu:0000:10:00.0"),
        ("80 GB", "141 GB", "wrong-part gpu:0000:10:00.0"),
        ("ConnectX-7", "ConnectX-8", "wrong-part nic:0000:11:00.0"),
        ("ConnectX-7", "MCX75310AAS", "unreadable nic:0000:11:00.0"),
        ("64 GB", "96 GB", "wrong-part dimm:A1"),
        ("4800", "5600", "wrong-part dimm:A1"),
        ("count = 1", "count = 2", "part-missing node"),
    ] {
        assert_eq!(blames(&ORDER.replace(ordered, instead)), expected, "{instead}");
    }
}

#[test]
fn a_small_drive_in_place_of_a_large_one_is_named_under_an_order_and_under_a_derived_profile() {
    let tree = node();
    tree.write("../own.toml", tree.qualify(&["profile"]).exits(0).says("capacity = \"3.84 TB\"").stdout);
    assert_eq!(held_against(&tree, "own.toml").failures(), [""; 0]);
    fit_drive(&tree, 2, SMALL);
    for profile in ["own.toml", tree.order(ORDER)[1]] {
        let report = held_against(&tree, profile);
        assert_eq!(report.failures(), ["wrong-part drive:0000:22:00.0"]);
        assert!(report.json.to_string().contains("has 960 GB, and should have 3.84 TB"));
    }
}
