//! Signing and verifying.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::node::{IMAGE, Node};
use crate::outcome::{Outcome, Report, names_in, run};

/// A whole run on the test machine itself, whose report `verify` accepts.
fn signed(node: &Node) -> Report {
    let arguments = ["--allow-no-gpu", "--suite", "quick", "--key", "key", "--challenge", "<b>order 7</b>", "--out"];
    run(node.command(&arguments).arg(node.path("out"))).exits(0).report()
}

/// A run of one check, which takes no time. `verify` exits 3 for it while it is intact.
fn signed_part(node: &Node) -> Report {
    node.quick(&["--allow-no-gpu", "--only", "node.parts", "--key", "key"]).exits(0).report()
}

fn node_with_key() -> Node {
    let node = Node::new(0);
    node.qualify(&["keygen", "key"]).exits(0);
    node
}

fn verify(node: &Node, report: &Report, options: &[&str]) -> Outcome {
    run(node.command(&["verify"]).arg(&report.folder).args(options))
}

#[test]
#[ignore = "needs the image"]
fn verify_holds_a_report_to_the_terms_given() {
    let node = node_with_key();
    node.qualify(&["keygen", "other"]).exits(0);
    let report = signed(&node);
    let terms = ["--signers", "key.pub", "--challenge", "<b>order 7</b>", "--suite", "quick", "--image", IMAGE];
    verify(&node, &report, &terms).exits(0).says("among the signers");
    for (options, exit, words) in [
        (["--signers", "other.pub"], 4, "not among the signers"),
        (["--challenge", "order 8"], 4, "not the one given"),
        (["--suite", "accept"], 3, "it ran the quick suite"),
        (["--min-duration", "1s"], 3, "checked load"),
        (["--profile", "order.toml"], 3, "did not have that profile"),
        (["--image", "order.toml"], 3, "another image"),
        (["--signers", "order.toml"], 2, "order.toml: line 1"),
    ] {
        verify(&node, &report, &options).exits(exit).says(words);
    }

    let replayed = node.quick(&["--only", "host.cpu"]).exits(0).report();
    verify(&node, &replayed, &[]).exits(3).says("only part").says("--root").says("integrity, not identity");
    run(node.command(&["verify"]).arg(&report.folder).arg(&replayed.folder)).exits(3);

    let page = fs::read_to_string(report.folder.join("report.html")).unwrap();
    assert!(page.contains("&lt;b&gt;order 7") && !page.contains("<script") && !page.contains("http:"));
}

#[test]
#[ignore = "needs the image"]
fn any_change_to_a_report_is_named() {
    let node = node_with_key();
    let report = signed_part(&node);
    let names = names_in(&report.folder);
    assert_eq!(
        names,
        ["SHA512SUMS", "SHA512SUMS.sig", "allowed_signers", "journal.jsonl", "report.html", "report.json"]
    );
    for name in &names {
        let path = report.folder.join(name);
        let good = fs::read(&path).unwrap();
        for place in [0, good.len() / 2, good.len() - 1] {
            let mut bad = good.clone();
            bad[place] ^= 1;
            fs::write(&path, bad).unwrap();
            verify(&node, &report, &[]).exits(4).says(name).says("has changed");
        }
        fs::remove_file(&path).unwrap();
        verify(&node, &report, &[]).exits(4).says(&format!("{name} is missing"));
        fs::write(&path, good).unwrap();
    }
    verify(&node, &report, &[]).exits(3).says("unchanged since it was signed");
    fs::write(report.folder.join(".note"), "").unwrap();
    verify(&node, &report, &[]).exits(4).says(".note was added");
}

#[test]
#[ignore = "needs the image"]
fn keygen_overwrites_nothing() {
    let node = node_with_key();
    let key = fs::read(node.path("key")).unwrap();
    node.qualify(&["keygen", "key"]).exits(2).says("never overwritten");
    assert_eq!(fs::read(node.path("key")).unwrap(), key);
    assert_eq!(node.path("key").metadata().unwrap().permissions().mode() & 0o077, 0);
}

#[test]
#[ignore = "needs the image"]
fn openssh_and_sha512sum_accept_a_report_with_either_ones_key() {
    let (ours, theirs) = (node_with_key(), Node::new(0));
    run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(theirs.path("key"))).exits(0);
    for node in [ours, theirs] {
        let folder = signed_part(&node).folder;
        run(Command::new("sha512sum").args(["--strict", "-c", "SHA512SUMS"]).current_dir(&folder)).exits(0);
        let public = run(Command::new("ssh-keygen").args(["-y", "-f"]).arg(node.path("key"))).exits(0).stdout;
        node.write("signers", &format!("qualify {public}"));
        for signers in [node.path("signers"), folder.join("allowed_signers")] {
            let mut check = Command::new("ssh-keygen");
            check
                .args(["-Y", "verify", "-I", "qualify", "-n", "qualify-report", "-s", "SHA512SUMS.sig", "-f"])
                .arg(signers);
            run(check.current_dir(&folder).stdin(File::open(folder.join("SHA512SUMS")).unwrap())).exits(0).says("Good");
        }
    }
}

#[test]
#[ignore = "needs the image"]
fn namespace_verify_runs_in_an_empty_chroot() {
    let node = node_with_key();
    fs::rename(signed_part(&node).folder, node.path("tmp/report")).unwrap();
    run(Command::new("cp").arg(IMAGE).arg(node.path("tmp"))).exits(0);
    let in_chroot = |arguments: &[&str]| {
        run(Command::new("unshare")
            .arg("--map-root-user")
            .arg("--root")
            .arg(node.path("tmp"))
            .arg("/qualify")
            .args(arguments))
    };
    in_chroot(&["verify", "/report"]).exits(3).says("unchanged since it was signed").says("PASS");
    in_chroot(&["image", "verify"]).exits(0);
    // With no glibc for the workers there is still a report, and it blames no hardware.
    in_chroot(&["--allow-no-gpu", "--out", "/"]).exits(3).says("no glibc");
}
