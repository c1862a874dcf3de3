//! `plan`, `bench` and `selftest`.

use serde_json::json;

use super::node::{Node, gpu, pci};
use crate::outcome::{items, names_in};

#[test]
#[ignore = "needs the image"]
fn plan_lists_the_work_and_writes_nothing() {
    let node = Node::new(2);
    node.quick(&["plan", "--skip", "gpu.burn"]).exits(0).says(&gpu(1)).says("gpu.gemm").says("left out gpu.burn");
    node.qualify(&["plan", "--root", "root", "--suite", "burn-in", "--duration", "24h"]).exits(0).says("about 1day");
    assert_eq!(names_in(&node.path("out")), [""; 0]);
}

#[test]
#[ignore = "needs the image"]
fn bench_gemm_takes_odd_shapes_ranges_and_batches() {
    let node = Node::new(2);
    let options = "--type tf32,fp32 --shape 3x70x17:34 --batch 2 --duration 20ms --rest 1ms --root root --json --gpu";
    let arguments: Vec<&str> = ["bench", "gemm"].into_iter().chain(options.split(' ')).collect();
    let answer = node.qualify(&[&arguments[..], &[&pci(1)]].concat()).exits(0).json();
    assert_eq!(answer["part"], gpu(1));
    let names: Vec<&str> = items(&answer["products"]).map(|product| product["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["tf32_3x70x17_batch2", "fp32_3x70x17_batch2", "tf32_3x70x34_batch2", "fp32_3x70x34_batch2"]);
    assert!(
        items(&answer["products"]).all(|product| product["right"] == true && product["burst"].as_f64() > Some(0.0))
    );
    assert_eq!(items(&answer["tf32_against_fp32"]).count(), 2);
    node.qualify(&[&arguments[..], &[&pci(2)]].concat()).exits(2).says("there is no GPU at");
}

#[test]
#[ignore = "needs the image"]
fn bench_gives_no_speed_without_a_right_answer() {
    let mut node = Node::new(1);
    let gemm =
        ["bench", "gemm", "--type", "bf16", "--shape", "32", "--duration", "20ms", "--rest", "1ms", "--root", "root"];
    let copy = ["bench", "host-copy", "--mib", "1", "--root", "root"];
    node.qualify(&copy).exits(0).says("h2d");
    node.qualify(&[&gemm[..], &["--cublaslt=nowhere.so"]].concat()).exits(3).says("could not load nowhere.so");
    node.plant(0, json!({ "wrong_sm": 1, "bad_copies": true }));
    node.qualify(&gemm).exits(1).says("WRONG");
    node.qualify(&copy).exits(1).says("copy-error");
}

#[test]
#[ignore = "needs the image"]
fn selftest_catches_all_that_it_plants_and_cannot_pass_on_a_blind_checker() {
    let mut node = Node::new(1);
    node.set(json!({ "memory_kib": 51_200 }));
    let selftest = ["selftest", "--side", "256", "--flips", "1", "--root", "root", "--json"];
    let answer = node.qualify(&selftest).exits(0).json();
    assert!(answer["planted"].as_u64() > Some(700) && answer["caught"] == answer["planted"]);
    node.plant(0, json!({ "skips": "memory_check" }));
    node.qualify(&selftest).exits(5);
}
