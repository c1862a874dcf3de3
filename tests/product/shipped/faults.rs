//! One fault on one GPU is named, and nothing else is blamed.

use serde_json::{Value, json};

use super::node::{Node, OF_LIBRARIES, gpu, gpus};
use crate::outcome::{Report, items, run};

/// Runs the whole quick suite with a fault on GPU 5 of eight.
fn among_eight(fault: Value) -> Report {
    let mut node = Node::new(8);
    // A hang costs this long, and a busy test machine must not look like one.
    node.profile("gpus = 8\npatience_seconds = 20");
    node.plant(5, fault);
    let report = node.quick(&[]).exits(1).says(&format!("At fault: {}.", gpu(5))).report();
    for check in ["gpu.gemm", "gpu.burn"] {
        assert!(report.measured(check, "fp16_64x64x64").is_superset(&gpus([0, 1, 2, 3, 4, 6, 7])), "{check}");
    }
    report
}

/// Runs one check with a fault on GPU 1 of three.
fn among_three(fault: Value, check: &str, exit: i32, code: &str) -> Report {
    let mut node = Node::new(3);
    node.plant(1, fault);
    let report = node.quick(&["--only", check]).exits(exit).report();
    assert_eq!(report.blames(), [format!("{code} {}", gpu(1))]);
    report
}

#[test]
#[ignore = "needs the image"]
fn eight_healthy_gpus_pass() {
    let node = Node::new(8);
    let outcome = run(node.suite(&["--gpus", "8"]).env("CUDA_VISIBLE_DEVICES", "3"));
    let report = outcome.exits(0).says("PASS: The node and its 8 GPUs passed the accept suite.").report();
    assert_eq!(report.blames(), [""; 0]);
    let not_passed = items(&report.json["checks"]).filter(|check| check["status"] != "pass").map(|check| &check["id"]);
    let lacking = "node.ports node.nccl-topology node.counters node.bmc node.drives node.transceivers host.drives gpu.nccl \
                   gpu.dist-inference net.rdma net.collectives";
    assert_eq!(Vec::from_iter(not_passed), Vec::from_iter(lacking.split(' ').chain(OF_LIBRARIES)));
    for (check, metrics) in [
        ("gpu.gemm", &["fp64_64x64x64", "tf32_64x64x64", "e5m2_64x64x64", "int8_64x64x64"][..]),
        ("gpu.memory-bandwidth", &["read", "write", "copy"]),
        ("gpu.host-copy", &["h2d", "d2h", "duplex", "h2d_kernel", "d2h_kernel", "duplex_kernel"]),
        ("gpu.memory-test", &["share_of_free_memory"]),
        ("gpu.launch-latency", &["round_trip"]),
        ("gpu.burn", &["sms_checked", "power_held"]),
    ] {
        metrics.iter().for_each(|metric| assert_eq!(report.measured(check, metric), gpus(0..8), "{metric}"));
    }
    let serials: Vec<&Value> =
        items(&report.json["parts"]).filter(|part| part["kind"] == "gpu").map(|part| &part["serial"]).collect();
    assert_eq!((serials.len(), serials[7]), (8, &json!("STANDIN8")));
    assert_eq!(node.processes(), [""; 0]);
}

#[test]
#[ignore = "needs the image"]
fn a_slow_gpu_is_named() {
    assert_eq!(among_eight(json!({ "slower": 0.111 })).blames(), [format!("slow {}", gpu(5))]);
}

#[test]
#[ignore = "needs the image"]
fn a_wrong_sm_is_named_with_its_type_and_bit() {
    let report = among_eight(json!({ "wrong_sm": 2 }));
    // Training names the GPU alone.
    assert_eq!(report.blames(), ["", "/sm2"].map(|sm| format!("wrong-answer {}{sm}", gpu(5))));
    let message = report.message("wrong-answer");
    assert!(message.contains("fp16 GEMM") && message.contains("bit 2."), "{message}");
    let sm = items(&report.json["parts"]).find(|part| part["kind"] == "sm").unwrap();
    assert_eq!(sm["parent"], gpu(5));
}

#[test]
#[ignore = "needs the image"]
fn a_missing_gpu_is_named() {
    assert_eq!(among_eight(json!({ "not_in_nvml": true })).blames(), [format!("gpu-missing {}", gpu(5))]);
}

#[test]
#[ignore = "needs the image"]
fn a_hanging_gpu_is_named() {
    // The others wait for it at a barrier there.
    assert_eq!(among_eight(json!({ "hangs_in": "link_copy" })).blames(), [format!("gpu-hung {}", gpu(5))]);
}

#[test]
#[ignore = "needs the image"]
fn a_crashing_gpu_is_named() {
    assert_eq!(among_eight(json!({ "crashes_in": "gemm_wgmma" })).blames(), [format!("gpu-crashed {}", gpu(5))]);
}

#[test]
#[ignore = "needs the image"]
fn a_kernel_that_faults_is_named() {
    let report = among_three(json!({ "faults_in": "exercise" }), "gpu.units", 1, "gpu-crashed");
    assert!(report.message("gpu-crashed").contains("719"));
}

#[test]
#[ignore = "needs the image"]
fn a_crash_with_no_sibling_blames_no_hardware() {
    let mut node = Node::new(1);
    node.plant(0, json!({ "crashes_in": "exercise" }));
    let report = node.quick(&["--only", "gpu.units"]).exits(3).report();
    assert_eq!(report.blames(), [format!("unexplained-failure {}", gpu(0))]);
}

#[test]
#[ignore = "needs the image"]
fn an_error_within_rounding_shows_beside_other_gpus() {
    let report = among_three(json!({ "subtly_wrong": true }), "gpu.gemm", 1, "wrong-answer");
    assert!(report.message("wrong-answer").contains("2 other GPUs agree"));
}

#[test]
#[ignore = "needs the image"]
fn a_stuck_bit_is_located() {
    let report = among_three(json!({ "stuck_bit": true }), "gpu.memory-test", 1, "memory-error");
    let message = report.message("memory-error");
    assert!(
        ["bit 17.", "Address 0x", "stored value is wrong"].iter().all(|words| message.contains(words)),
        "{message}"
    );
}

#[test]
#[ignore = "needs the image"]
fn a_corrupted_copy_is_caught() {
    among_three(json!({ "bad_copies": true }), "gpu.host-copy", 1, "copy-error");
}

#[test]
#[ignore = "needs the image"]
fn memory_that_cannot_be_tested_is_incomplete() {
    among_three(json!({ "withheld": 0.5 }), "gpu.memory-test", 3, "too-little-tested");
}

#[test]
#[ignore = "needs the image"]
fn a_kernel_that_does_nothing_is_no_pass() {
    for (kernel, check) in [
        ("gemm_staged_fp64", "gpu.gemm"),
        ("reference_fp16", "gpu.gemm"),
        ("memory_check", "gpu.memory-test"),
        ("count", "gpu.launch-latency"),
    ] {
        let mut node = Node::new(1);
        node.plant(0, json!({ "skips": kernel }));
        let report = node.quick(&["--only", check]).exits(1).report();
        assert_eq!(report.blames(), [format!("wrong-answer {}", gpu(0))], "{kernel}");
    }
}

#[test]
#[ignore = "needs the image"]
fn a_narrow_link_is_named() {
    let mut node = Node::new(2);
    node.plant(1, json!({ "link_width": 8 }));
    let report = node.quick(&["--only", "gpu.burn", "--duration", "3s"]).exits(1).report();
    assert_eq!(report.blames(), [format!("pcie-degraded {}", gpu(1))]);
}

#[test]
#[ignore = "needs the image"]
fn what_happens_during_a_burn_is_named() {
    let mut node = Node::new(6);
    node.profile("gpus = 6");
    node.plant(0, json!({ "corrected": 1 }));
    let running = node.start_burning("6s");
    node.plant(1, json!({ "uncorrectable": 1 }));
    node.plant(2, json!({ "xid": 48 }));
    node.plant(3, json!({ "celsius": 91 }));
    node.plant(4, json!({ "lost": true }));
    node.plant(5, json!({ "corrected": 3 }));
    let report = running.wait().exits(1).report();
    let expected = [("ecc-corrected", 5), ("ecc-uncorrectable", 1), ("gpu-lost", 4), ("thermal-stop", 3), ("xid", 2)];
    assert_eq!(report.blames(), expected.map(|(code, index)| format!("{code} {}", gpu(index))));
    assert_eq!(
        report.measured("gpu.burn", "checked_load"),
        gpus([0, 1, 2, 5]),
        "the load stops on the hot and the lost"
    );
}

#[test]
#[ignore = "needs the image"]
fn a_profile_can_promote_a_warning() {
    for (profile, exit) in [("", 0), ("promote = [\"ecc-history\"]", 1)] {
        let mut node = Node::new(1);
        node.profile(profile);
        node.plant(0, json!({ "earlier_uncorrectable": 2 }));
        let report = node.quick(&["--only", "gpu.health"]).exits(exit).report();
        assert_eq!(report.blames(), [format!("ecc-history {}", gpu(0))]);
    }
}

#[test]
#[ignore = "needs the image"]
fn planted_faults_are_found_on_gpu_and_host() {
    let node = Node::new(2);
    let report = node.quick(&["--plant-faults"]).exits(1).report();
    let blames = report.blames();
    assert!(blames[0].starts_with("disk-error disk:") && blames[3].starts_with("wrong-answer cpu:"), "{blames:?}");
    let expected = [
        blames[0].clone(),
        "host-memory-error node".to_owned(),
        format!("memory-error {}", gpu(0)),
        blames[3].clone(),
        // L2 and atomics belong to no SM.
        format!("wrong-answer {}", gpu(0)),
        format!("wrong-answer {}/sm1", gpu(0)),
    ];
    assert_eq!(blames, expected);
    node.qualify(&["verify", report.folder.to_str().unwrap()]).exits(3).says("planted faults");
}

#[test]
#[ignore = "needs the image"]
fn a_burn_that_leaves_a_gpu_half_idle_is_no_pass() {
    let report = among_three(json!({ "read_delay": 0.02 }), "gpu.burn", 3, "too-little-tested");
    assert!(report.message("too-little-tested").contains("had work for only"));
}
