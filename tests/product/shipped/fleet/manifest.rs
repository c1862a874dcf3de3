//! A delivery held against the vendor's manifest, and the asset list that comes out.

use rust_xlsxwriter::Workbook;
use serde_json::json;

use super::delivery::{Delivery, Draft};
use super::{HOSTILE, sheet};

const EXPECT: [&str; 2] = ["--expect", "manifest"];

fn row(node: &str) -> String {
    format!("{node},R7,SN-{node},{}\n", Vec::from_iter((0..8).map(|slot| format!("{node}-g{slot}"))).join(" "))
}

#[test]
#[ignore = "needs the image"]
fn a_part_that_is_missing_extra_or_swapped_is_named() {
    let mut delivery = Delivery::new();
    let rows = String::from_iter(
        ["right", "renamed", "swapped", "lacking", "extra", "repaired", "chassis", "absent"].map(row),
    );
    delivery
        .desk
        .write("manifest", &format!("Order 4471\n\nHost,Rack,Server S/N,GPU S/N\n{}", rows.replace(" extra-g7", "")));
    for draft in [
        Draft::of("right"),
        Draft::of("renamed").with("node", "gpu62"),
        Draft::of("swapped").serial(3, "used"),
        Draft::of("lacking").with_parts(|parts| _ = parts.pop()),
        Draft::of("extra"),
        Draft::failing("repaired"),
        Draft::of("repaired").serial(2, "spare"),
        Draft::of("chassis").set("/parts/0/serial", "SN-other"),
        Draft::failing("stranger"),
    ] {
        delivery.add(draft);
    }
    let decision = delivery.decide(&EXPECT, 1);
    decision
        .has("right", "accepted", "\"rack\":\"R7\"")
        .has("gpu62", "accepted", "the manifest calls it renamed")
        .has("swapped", "rejected", "serial number used, which is not on the manifest. That has swapped-g3")
        .has("lacking", "rejected", "lacking-g7, and the node lacks it")
        .has("extra", "accepted", "extra-G7) is not on the manifest")
        .has("repaired", "accepted", "repaired-g2 failed, and spare has taken its place")
        .has("chassis", "rejected", "the manifest has SN-chassis")
        .has("absent", "missing", "SN-absent");
    assert_eq!(decision.json["headline"], "Nodes: 4 accepted, 1 missing, 3 rejected. Not on the list: 1 rejected.");

    delivery.waive(&["run = 'r3'\ncode = 'part-swapped'\nreason = 'Agreed with the vendor'\nauthor = 'Purchasing'"]);
    delivery.decide(&["--expect", "manifest", "--waivers", "waivers"], 1).has("swapped", "accepted", "Purchasing");
}

#[test]
#[ignore = "needs the image"]
fn a_part_that_was_swapped_since_the_vendor_s_burn_in_is_named_and_the_asset_list_is_a_manifest() {
    let mut delivery = Delivery::new();
    delivery.add(Draft::of("a").with("suite", "burn-in"));
    delivery.desk.write("manifest", &delivery.decide(&[], 0).read("assets.csv"));
    assert_eq!(delivery.decide(&EXPECT, 0).nodes().next().unwrap()["remarks"], json!([]));
    delivery.add(Draft::of("a").serial(5, "used"));
    delivery.fleet(&[]).exits(0).says("since its burn-in run r1").says("a-G5");
    delivery.decide(&EXPECT, 1).has("a", "rejected", "part-swapped");
}

#[test]
#[ignore = "needs the image and the readers"]
fn readers_see_the_text_of_a_manifest_as_text() {
    let mut delivery = Delivery::new();
    delivery.add(Draft::failing("a"));
    let cells = [
        ["Host", "Rack", "Chassis serial", HOSTILE],
        ["a", HOSTILE, "SN-a", ""],
        [&HOSTILE.replace('[', ""), "", "SN-b", ""],
    ];
    let mut workbook = Workbook::new();
    workbook.add_worksheet().write_row_matrix(0, 0, cells).unwrap();
    let quoted = |row: [&str; 4]| row.map(|cell| format!("\"{}\"", cell.replace('"', "\"\""))).join(",") + "\n";
    for (manifest, assets) in
        [(workbook.save_to_buffer().unwrap(), "assets.xlsx"), (cells.map(quoted).concat().into(), "assets.csv")]
    {
        delivery.desk.write("manifest", &manifest);
        assert!(!delivery.fleet(&EXPECT).exits(1).says("id=planted").text.contains('\x1b'));
        let decision = delivery.decide(&EXPECT, 1);
        for name in ["fleet.html", "certificate.html", "tickets/a-gpu_0000_3b_00.0.md"] {
            let text = decision.read(name).replace("\\<img", "");
            assert!(text.contains("planted") && !text.contains("<img") && !text.contains('\x1b'), "{name}: {text}");
        }
        // A formula would show as its value.
        let (text, start) = match assets {
            "assets.csv" => (decision.read(assets), "a,\"'=1+1,"),
            _ => (sheet(&decision.folder.join(assets), "Sheet1"), "a,\"=1+1,"),
        };
        assert!(text.contains(start) && !text.contains('\x1b'), "{text}");
    }
}
