//! Reports as they lie on a stick that has been through several hands and systems.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::delivery::{Delivery, Draft};
use crate::outcome::{names_in, run};
use crate::shipped::node::Node;

/// A failure in a folder of the usual name, and a passing rerun of its node.
fn failure_and_rerun() -> (Delivery, PathBuf) {
    let mut delivery = Delivery::new();
    let failed = delivery.desk.path("stick/day1/qualify-a-accept-bad0");
    delivery.seal(&failed, &Draft::failing("a").with("id", "bad0").with("started", "1970").0.to_string(), "");
    delivery.add(Draft::of("a"));
    (delivery, failed)
}

fn shell(folder: &Path, code: &str) {
    run(Command::new("sh").args(["-ec", code]).current_dir(folder)).exits(0);
}

#[test]
#[ignore = "needs the image"]
fn a_failure_is_found_wherever_it_lies_or_what_may_hide_it_blocks_acceptance() {
    for (change, exit, words) in [
        ("touch fleet.html fleet.json", 1, "wrong-answer"),
        ("mkdir -p .Trashes/501; mv qualify-* .Trashes/501", 1, "wrong-answer"),
        ("cd qualify-*; for name in *; do mv $name x; mv x $(echo $name | tr a-z A-Z); done", 1, "wrong-answer"),
        ("python3 -m zipfile -c qualify-a-accept-bad0.zip qualify-*; rm -r qualify-*0", 4, "it is an archive"),
        ("tar cf old qualify-*; rm -r qualify-*", 4, "it is an archive"),
        ("cd qualify-*; rm *; touch report.html", 4, "SHA512SUMS is missing"),
        ("rm qualify-*/*", 4, "SHA512SUMS is missing"),
        (
            "printf '{\"verdict\": \"fail\", \"headline\": \"\"}' > a.json; rm -r qualify-*",
            4,
            "outside a report's folder",
        ),
        ("rm -r qualify-*; mkfifo journal.jsonl", 4, "not a plain file"),
    ] {
        let (delivery, failed) = failure_and_rerun();
        shell(failed.parent().unwrap(), change);
        delivery.fleet(&[]).exits(exit).says(words).says("NOT ACCEPTED");
    }
}

#[test]
#[ignore = "needs the image"]
fn what_a_desktop_adds_or_renames_changes_no_report_and_any_other_file_does() {
    let mut delivery = Delivery::new();
    let folder = delivery.add(Draft::of("a"));
    let both = |exit: i32| {
        [delivery.fleet(&[]), delivery.desk.qualify(&["verify", "stick"])].map(|outcome| outcome.exits(exit))
    };
    for name in [".DS_Store", "._report.json", "Thumbs.db", "desktop.ini", "report.json:Zone.Identifier"] {
        fs::write(folder.join(name), "").unwrap();
    }
    both(0);
    for name in names_in(&folder) {
        fs::rename(folder.join(&name), folder.join(name.to_lowercase())).unwrap();
    }
    both(0);
    for name in ["notes.txt", "._other", "REPORT.JSON"] {
        fs::write(folder.join(name), "").unwrap();
        both(4);
        fs::remove_file(folder.join(name)).unwrap();
    }
}

#[test]
#[ignore = "needs the image"]
fn a_comment_that_is_added_to_the_profile_changes_no_report_and_a_value_does() {
    let node = Node::new(1);
    node.quick(&["--only", "node.parts"]);
    let order = fs::read_to_string(node.path("order.toml")).unwrap();
    for (added, is_other) in [("# Paid on 4 March\n", false), ("gpus = 1\n", true)] {
        node.write("order.toml", &format!("{added}{}", order.replace("gemm = 64", "gemm = 64 # small")));
        let verified = node.qualify(&["verify", "out", "--profile", "order.toml"]).exits(3);
        assert_eq!(verified.text.contains("did not have that profile"), is_other, "{}", verified.text);
    }
}

#[test]
#[ignore = "needs the image"]
fn a_profile_is_derived_from_reports_at_any_depth() {
    let node = Node::new(2);
    node.quick(&["--only", "node.parts"]);
    shell(&node.path(""), "mkdir -p stick/hall/rack; mv out stick/hall/rack");
    node.qualify(&["profile", "--from", "stick"]).exits(0).says("gpus = 2");
}
