//! Where cards are, from the slots of real machines.

use super::server::{inspect, server};
use super::tree::{Tree, corpus};
use crate::outcome::items;
use crate::smbios;

/// The locations of drives at these addresses, on a machine with that server's SMBIOS slots.
fn located(server: &str, addresses: &[&str]) -> Vec<String> {
    let tree = Tree::new();
    tree.write("sys/firmware/dmi/tables/DMI", smbios::slots(server));
    addresses.iter().for_each(|pci| tree.set(pci, "class", "0x010802"));
    items(&tree.inventory()["drives"]).map(|drive| drive["location"].as_str().unwrap_or("?").into()).collect()
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_smbios_slots_name_cards_unless_they_are_empty_or_scrambled() {
    let supermicro = located("supermicro-4124gs", &["0000:02:00.0", "0000:e1:00.0", "0000:e1:00.1"]);
    assert_eq!(supermicro, ["?", "SLOT1 PCI-E 4.0 X16", "SLOT1 PCI-E 4.0 X16"]);
    assert_eq!(located("asus-esc8000", &["0000:1c:00.0", "0000:22:00.0", "0000:ff:00.0"]), ["PCIE9", "PCIE4", "?"]);
    assert_eq!(located("gigabyte-g482", &["0000:01:00.0", "0000:01:00.1"]), ["?", "?"]);
}

/// The corpus's server, with the slots, labels and product data that its listing shows.
fn server_with_slots() -> Tree {
    let tree = server();
    let listing = std::fs::read_to_string(corpus("pci/lspci-vvv-8xh100.txt")).unwrap().replace("\n\n\t", "\n\t");
    for block in listing.split("\n\n").map(str::trim).filter(|block| !block.is_empty()) {
        let pci = format!("0000:{}", &block[..7]);
        let field = |name: &str| block.lines().find_map(|line| line.trim_start().strip_prefix(name));
        if let Some(slot) = field("Physical Slot: ") {
            tree.write(format!("sys/bus/pci/slots/{slot}/address"), &pci[..10]);
        }
        if let Some(label) = field("DeviceName: ") {
            tree.set(&pci, "label", label);
        }
        if let Some((part, serial)) = field("[PN] Part number: ").zip(field("[SN] Serial number: ")) {
            let fields = format!("PN{}{part}SN{}{serial}", part.len() as u8 as char, serial.len() as u8 as char);
            tree.set(&pci, "vpd", [&[0x90, fields.len() as u8, 0], fields.as_bytes()].concat());
        }
    }
    tree
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_server_s_cards_are_named_by_their_own_slots_and_a_missing_one_by_its_empty_slot() {
    let tree = server_with_slots();
    let inventory = tree.inventory();
    let locations = |kind: &str| {
        Vec::from_iter(items(&inventory[kind]).map(|card| card["location"].as_str().unwrap_or("?"))).join(", ")
    };
    assert_eq!(locations("gpus"), [28, 24, 23, 27, 25, 21, 26, 22].map(|slot| format!("SLOT {slot}")).join(", "));
    assert!(
        locations("drives").starts_with("PCIe SSD in Slot 7 Bay 1, PCIe SSD in Slot 6 Bay 1"),
        "{}",
        locations("drives")
    );
    assert_eq!(locations("nvswitches"), "?, ?, ?, ?");
    let nic = items(&inventory["nics"]).find(|nic| nic["pci"] == "0000:1a:00.0").unwrap();
    assert_eq!(
        [&nic["location"], &nic["part_number"], &nic["serial"]],
        ["SLOT 38", "MCX75310AAS-NEAT", "MT2340J88735"]
    );

    tree.write("../own.toml", tree.qualify(&["profile"]).exits(0).stdout);
    tree.set("0000:1a:00.0", "current_link_width", "8");
    let headline = inspect(&tree, "", 1).json["headline"].to_string();
    assert!(headline.contains("At fault: NIC SLOT 38 (0000:1a:00.0, serial MT2340J88735)."), "{headline}");
    tree.unplug("0000:3b:00.0");
    let missing = "FAIL GPU SLOT 24 (0000:3b:00.0): part-missing";
    tree.qualify(&["plan", "--only", "node.parts", "--profile", "own.toml"]).exits(1).says(missing);
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_slot_of_a_shared_switch_or_of_a_hypervisor_names_no_card() {
    let tree = server();
    tree.write("sys/bus/pci/slots/3/address", "0000:38:00");
    tree.write("sys/bus/pci/slots/4/address", "0000:19:00");
    for name in ["5", "5-1"] {
        tree.write(format!("sys/bus/pci/slots/{name}/address"), if name == "5" { "0000:4c:00" } else { "0000:5d:00" });
    }
    let located = || tree.inventory().to_string().matches("\"location\"").count();
    assert_eq!(located(), 1);
    tree.write("proc/cpuinfo", "processor : 0\nflags : hypervisor\n");
    assert_eq!(located(), 0);
}
