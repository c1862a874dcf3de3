//! How long a large delivery takes.

use std::fs;
use std::process::Command;

use super::delivery::Delivery;
use crate::outcome::{items, run};
use crate::shipped::node::{IMAGE, Node};

#[test]
#[ignore = "a benchmark; needs the image and 4 GB of disk"]
fn benchmark_fleet_of_ten_thousand_full_reports() {
    let (delivery, node, mut noise) = (Delivery::new(), Node::new(8), super::outliers::noise(1));
    node.install("libnccl.so.2");
    let real = run(&mut node.suite(&[])).report();
    let sums = fs::read_to_string(real.folder.join("SHA512SUMS")).unwrap();
    let (sums, mut json) = (sums.split_once('\n').unwrap().1, real.json.clone());
    let metrics: usize = items(&json["checks"]).map(|check| items(&check["metrics"]).count()).sum();
    (json["run"]["replayed"], json["run"]["resized"], json["verdict"]) = (false.into(), false.into(), "pass".into());
    for index in 0..10_000 {
        (json["run"]["node"], json["run"]["id"]) = (format!("n{index}").into(), index.to_string().into());
        for (place, part) in json["parts"].as_array_mut().unwrap().iter_mut().enumerate() {
            (part["serial"], part["uuid"]) = (format!("S{index}-{place}").into(), ().into());
        }
        for check in json["checks"].as_array_mut().unwrap() {
            check["findings"] = serde_json::json!([]);
            check["metrics"]
                .as_array_mut()
                .unwrap()
                .iter_mut()
                .for_each(|metric| metric["value"] = (100.0 + noise()).into());
        }
        let folder = delivery.desk.path(format!("stick/{}/{index}", index / 1000));
        delivery.seal(&folder, &serde_json::to_string_pretty(&json).unwrap(), sums);
        for (_, name) in sums.lines().filter_map(|line| line.split_once("  ")) {
            fs::hard_link(real.folder.join(name), folder.join(name)).unwrap();
        }
    }
    let bytes: u64 = real.folder.read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    // Another build that is named here runs in turn with ours, on the same reports.
    let baseline = std::env::var("QUALIFY_BASELINE").ok();
    for (folder, count) in [("stick/0", 1000), ("stick", 10_000), ("stick", 10_000)] {
        for image in baseline.as_deref().into_iter().chain([IMAGE]) {
            let mut timed = Command::new("/usr/bin/time");
            timed.args(["--format", "%e s, %U s of user time, %M KB", image, "fleet", folder]);
            let outcome =
                run(timed.current_dir(delivery.desk.path(""))).exits(0).says(&format!("Nodes: {count} accepted."));
            let figures = outcome.text.lines().next().unwrap();
            println!("{image}, {count} reports of {bytes} bytes and {metrics} metrics: {figures}");
        }
    }
}
