//! How `fleet` judges each node from its reports.

use std::fs;

use serde_json::json;

use super::as_saved;
use super::delivery::{Decision, Delivery, Draft, key};
use crate::outcome::names_in;
use crate::shipped::node::{Node, gpu};

#[test]
#[ignore = "needs the image"]
fn each_standing_has_its_status_and_the_worst_decides() {
    let mut delivery = Delivery::new();
    let terms = ["--expect", "list", "--signers", "signers", "--challenge", "order 7"];
    delivery.add(Draft::of("n1.example"));
    let copied = delivery.add(Draft::of("n2").set("/parts/1/details/firmware", "96.00.30"));
    std::os::unix::fs::symlink(copied, delivery.desk.path("stick/again")).unwrap();
    delivery.desk.write("stick/notes.txt", "");
    for list in as_saved("n1\nSN-n2 # by serial number\n") {
        delivery.desk.write("list", &list);
        delivery.fleet(&terms).exits(0).says("ACCEPTED: Nodes: 2 accepted.").says("notes.txt: ignored");
    }

    delivery.desk.write("list", "n[1-9]");
    delivery.add(Draft::of("n3").finds("incomplete", "gpu-in-use", &gpu(0)));
    delivery.add(Draft::of("n4").set("/run/partial", true));
    delivery
        .decide(&terms, 3)
        .has("n2", "accepted", "odd firmware of H100: 96.00.30, where 31 have 96.00.74")
        .has("n3", "incomplete", "gpu-in-use")
        .has("n4", "untrusted", "only part of its suite")
        .has("n5", "missing", "no report");
    delivery.add(Draft::failing("n5"));
    let decision = delivery.decide(&terms, 1);
    let ticket = decision.has("n5", "rejected", "wrong-answer").read("tickets/n5-gpu_0000_3b_00.0.md");
    assert!(
        ["n5-G2", "SN-n5", "Bit 3 flipped.", "sm17", "99994"].iter().all(|words| ticket.contains(words)),
        "{ticket}"
    );

    delivery.add(Draft::of("n6").set("/run/challenge", "order 6"));
    delivery.add(Draft::of("n7").serial(4, "n1.example-G0"));
    fs::write(delivery.add(Draft::failing("n8")).join("report.json"), Draft::of("n8").0.to_string()).unwrap();
    delivery.add(Draft::of("n8"));
    delivery.key = key(2);
    delivery.add(Draft::of("n9"));
    delivery
        .decide(&terms, 4)
        .has("n2", "accepted", "")
        .has("n6", "untrusted", "not the one given")
        .has("n7", "untrusted", "is in n1.example as well")
        .has("n1.example", "untrusted", "is in n7 as well")
        .has("n8", "untrusted", "report.json has changed")
        .has("n9", "untrusted", "not among the signers");
    for (option, value, standing, words) in [
        ("--image", "signers", "untrusted", "another image"),
        ("--profile", "order.toml", "untrusted", "that profile"),
        ("--suite", "burn-in", "incomplete", "not burn-in"),
    ] {
        delivery.decide(&[option, value], 4).has("n2", standing, words);
    }
    delivery.desk.write("list", "n[1-\n");
    delivery.fleet(&terms).exits(2).says("list: line 1");
    delivery.desk.qualify(&["fleet", "tmp"]).exits(2).says("no report in it");
}

#[test]
#[ignore = "needs the image"]
fn a_failure_stands_until_its_part_is_replaced_and_a_run_as_deep_passes() {
    let mut delivery = Delivery::new();
    delivery.add(Draft::failing("a"));
    delivery.add(Draft::of("a"));
    delivery.decide(&[], 1).has("a", "rejected", "no part was replaced");
    delivery.add(Draft::of("a").serial(2, "a-G3").serial(3, "a-G2"));
    delivery.decide(&[], 1).has("a", "rejected", "moved here");
    let repaired = Draft::of("a").serial(2, "spare").set("/parts/1/details/firmware", "96.00.89");
    delivery.add(repaired.clone().set("/run/suite", "quick"));
    delivery.add(repaired.clone().set("/run/partial", true));
    delivery.decide(&[], 1).has("a", "rejected", "the accept suite has yet to pass");
    delivery.add(repaired);
    delivery.decide(&[], 0).has("a", "accepted", "became spare").has("a", "accepted", "96.00.74 became 96.00.89");

    delivery.add(Draft::of("b").serial(7, "a-G2"));
    delivery.decide(&[], 1).has("a", "accepted", "").has("b", "rejected", "was moved here");
    delivery.add(Draft::of("a").serial(2, "another").set("/run/partial", true));
    delivery.decide(&[], 1).has("a", "incomplete", "was fitted after");
}

#[test]
#[ignore = "needs the image"]
fn a_waiver_needs_a_reason_and_a_later_pass() {
    let (mut delivery, options) = (Delivery::new(), ["--waivers", "waivers"]);
    delivery.add(Draft::of("a"));
    delivery.add(Draft::failing("a"));
    delivery.waive(&["run = 'r2'\nreason = 'reseated'"]);
    delivery.decide(&options, 1).has("a", "rejected", "yet to pass");
    delivery.add(Draft::of("a"));
    delivery.decide(&options, 0).has("a", "accepted", "it was waived (reseated), and the run r3 passed");
    delivery.waive(&["run = 'r2'\ncode = 'slow'\nreason = 'reseated'"]);
    delivery.fleet(&options).exits(1).says("matches no failure");
    delivery.waive(&["run = 'r2'"]);
    delivery.fleet(&options).exits(2).says("missing field `reason`");
}

#[test]
#[ignore = "needs the image"]
fn nodes_are_told_apart_by_their_parts_and_not_by_their_names_alone() {
    let mut delivery = Delivery::new();
    for name in ["localhost", "cloned"] {
        delivery.add(Draft::failing(&format!("{name}1")).set("/run/node", name));
        delivery.add(Draft::of(&format!("{name}2")).set("/run/node", name));
    }
    delivery.add(Draft::of("localhost1").set("/run/node", "n1"));
    let decision = delivery.decide(&[], 1);
    assert_eq!(decision.json["counts"], json!({ "accepted": 2, "rejected": 2 }));
    decision.has("n1", "rejected", "no part was replaced");
}

#[test]
#[ignore = "needs the image"]
fn the_fabric_is_owed_until_a_run_across_nodes_clears_the_node() {
    let mut delivery = Delivery::new();
    let nodes = ["a", "b", "c"];
    delivery.add(Draft::of("a").finds("incomplete", "port-uncabled", "nic:mlx5_0/mlx5_0:1"));
    for node in &nodes[1..] {
        delivery.add(Draft::of(node).set("/parts/0/details", json!({ "ports": "ACTIVE 400 Gb/s" })));
    }
    delivery.decide(&[], 3).has("a", "fabric-owed", "no report from").has("b", "fabric-owed", "");
    delivery.decide(&["--no-fabric"], 3).has("a", "fabric-owed", "").has("b", "accepted", "");
    nodes.iter().for_each(|node| _ = delivery.add(Draft::fabric(node)));
    delivery.decide(&[], 0);

    let blame = |node, part| Draft::fabric(node).finds("fail", "fabric-slow", part);
    delivery.add(blame("a", "host:c/mlx5_3:1"));
    delivery.decide(&[], 3).has("a", "accepted", "").has("c", "fabric-owed", "its own report of that is absent");
    delivery.add(blame("c", "host:c/mlx5_3:1"));
    delivery.decide(&[], 1).has("b", "accepted", "").has("c", "rejected", "fabric-slow");
    nodes.iter().for_each(|node| _ = delivery.add(blame(node, "switch:0x12")));
    let decision = delivery.decide(&[], 1);
    decision.has("a", "fabric-owed", "switch:0x12");
    assert_eq!(names_in(&decision.folder.join("tickets")), ["c-host_c.md", "fabric-switch_0x12.md"]);
}

#[test]
#[ignore = "needs the image"]
fn a_real_failure_counts_even_when_only_its_journal_is_left() {
    let (delivery, mut node) = (Delivery::new(), Node::new(2));
    node.plant(1, json!({ "stuck_bit": true }));
    let folder = node.quick(&["--only", "gpu.memory-test"]).exits(1).report().folder;
    fs::rename(&folder, delivery.desk.path("stick")).unwrap();
    let decide = || Decision::of(&delivery, &delivery.desk.qualify(&["fleet", "stick"]).exits(1));
    decide().has("stand-in", "rejected", &gpu(1));
    for name in names_in(&delivery.desk.path("stick")).iter().filter(|name| *name != "journal.jsonl") {
        fs::remove_file(delivery.desk.path("stick").join(name)).unwrap();
    }
    decide().has("stand-in", "rejected", "memory-error");
}
