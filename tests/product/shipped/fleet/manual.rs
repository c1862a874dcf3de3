//! The commands of docs/delivery.md, as the page has them, on a rack of stand-in nodes.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::json;

use super::delivery::sha512;
use crate::outcome::{Outcome, names_in, run};
use crate::shipped::fabric::on_rack_of;
use crate::shipped::node::{IMAGE, Node, SIZES};

const PAGE: &str = include_str!("../../../../docs/delivery.md");

/// Runs one block of the page where its first line says. Only the length of the burn-in is changed.
fn follow(desk: &Node, block: &str) -> Outcome {
    let place = block.lines().next().unwrap().trim_matches(['#', ' ', ':']);
    let function = place.to_lowercase().replace(' ', "_").replace('\'', "");
    desk.write("step", &block.replace("24h", "2s"));
    on_rack_of(desk, &[include_str!("manual.sh"), &function, "step"])
}

fn stand_in(desk: &Node, index: usize) -> Node {
    let mut node = Node::new(1);
    node.write("root/sys/class/dmi/id/product_serial", &format!("CH770{index}\n"));
    node.set(json!({ "memory_kib": 51_200 }));
    node.plant(0, json!({ "serial": format!("165400{index}") }));
    symlink(node.path(""), desk.path(format!("n{index}"))).unwrap();
    node
}

#[test]
#[ignore = "needs the image and root"]
fn rack_follows_the_manual_through_a_fault_a_repair_and_the_fabric_to_a_certificate() {
    let desk = Node::new(0);
    let mut nodes = [0, 1].map(|index| stand_in(&desk, index));
    symlink(IMAGE, desk.path("qualify")).unwrap();
    desk.write("hosts", "n0\nn1\n");
    let rows = String::from_iter((0..2).map(|index| format!("n{index};R7;CH770{index};165400{index}\n")));
    desk.write("manifest.csv", &format!("Packing list\n\nHost name;Rack;System S/N;GPU 1\n{rows}"));
    let mut blocks = PAGE.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let mut next = |exit: i32| follow(&desk, blocks.next().unwrap()).exits(exit);

    next(0);
    desk.write("order.toml", &(fs::read_to_string(desk.path("order.toml")).unwrap() + SIZES));
    (0..3).for_each(|_| _ = next(0));
    next(0).says("ACCEPTED: Nodes: 2 accepted.");

    nodes[1].plant(0, json!({ "stuck_bit": true }));
    next(1).says("memory-error");
    let refusal = next(1).says("NOT ACCEPTED: Nodes: 1 accepted, 1 rejected.");
    let returns =
        desk.path(refusal.text.lines().find(|line| line.ends_with("returns")).unwrap().rsplit(' ').next().unwrap());
    let [bundle] = &names_in(&returns)[..] else { panic!("{:?}", names_in(&returns)) };
    run(Command::new("python3").args(["-m", "zipfile", "-e"]).arg(returns.join(bundle)).arg(desk.path("sent")))
        .exits(0);
    assert!(fs::read_to_string(desk.path("sent/ticket.md")).unwrap().contains("1654001"));
    desk.qualify(&["verify", "sent", "--signers", "site.pub", "--profile", "order.toml"]).exits(1).says("memory-error");

    nodes[1].plant(0, json!({ "stuck_bit": false, "serial": "1654999" }));
    (0..3).for_each(|_| _ = next(0));
    next(0).says("That key is among the signers.").says("ACCEPTED on ");
    assert_eq!(blocks.next(), None);
    let decision = desk.path("decision").join(&names_in(&desk.path("decision"))[0]);
    let certificate = fs::read_to_string(decision.join("certificate.html")).unwrap();
    let order = sha512(&fs::read(desk.path("order.toml")).unwrap());
    for words in
        [&order[..32], "manifest.csv", "po-4471-x7", "CH7701", "R7", "fabric pass", "serial 1654001 became 1654999"]
    {
        assert!(certificate.contains(words), "{words}: {certificate}");
    }
}
