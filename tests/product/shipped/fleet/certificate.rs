//! The signed folder of a decision.

use std::fs;
use std::process::Command;

use super::delivery::{Delivery, Draft, sha512};
use crate::outcome::run;

#[test]
#[ignore = "needs the image"]
fn a_decision_verifies_until_any_of_its_files_changes() {
    let mut delivery = Delivery::new();
    let report = fs::read(delivery.add(Draft::of("a")).join("report.json")).unwrap();
    delivery.desk.qualify(&["keygen", "site"]).exits(0);
    let verify = |delivery: &Delivery, folder: &std::path::Path, terms: &[&str]| {
        run(delivery.desk.command(&["verify"]).arg(folder).args(terms))
    };
    verify(&delivery, &delivery.decide(&[], 0).folder, &[]).exits(4).says("is not signed");

    let options = ["--key", "site", "--signers", "signers", "--challenge", "order 7", "--suite", "accept"];
    let decision = delivery.decide(&options, 0);
    let certificate = decision.read("certificate.html");
    for words in [
        "ACCEPTED",
        "order 7",
        "the accept suite",
        "SN-a",
        &sha512(&report)[..16],
        &decision.json["date"].as_str().unwrap()[..10],
    ] {
        assert!(certificate.contains(words), "{words}: {certificate}");
    }
    verify(&delivery, &decision.folder, &["--signers", "site.pub", "--challenge", "order 7", "--suite", "accept"])
        .exits(0);
    verify(&delivery, &decision.folder, &["--signers", "signers"]).exits(4).says("not among the signers");
    verify(&delivery, &decision.folder, &["--suite", "burn-in"]).exits(3).says("not decided with that suite");

    delivery.add(Draft::failing("b"));
    let folder = delivery.decide(&options, 1).folder;
    verify(&delivery, &folder, &[]).exits(1).says("NOT ACCEPTED");
    run(Command::new("sha512sum").args(["-c", "SHA512SUMS"]).current_dir(&folder)).exits(0);
    for name in ["certificate.html", "fleet.json", "assets.csv", "returns/b-gpu_0000_3b_00.0.zip", "tickets/added.md"] {
        let before = fs::read(folder.join(name));
        fs::write(folder.join(name), "ACCEPTED").unwrap();
        verify(&delivery, &folder, &[]).exits(4).says(name);
        before
            .map_or_else(|_| fs::remove_file(folder.join(name)), |bytes| fs::write(folder.join(name), bytes))
            .unwrap();
    }
}
