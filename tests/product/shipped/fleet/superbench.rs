//! `qualify result`, on SuperBench's own files and on those that it gets wrong.

use std::fs;

use serde_json::{Value, json};

use super::{HOSTILE, as_saved, sheet};
use crate::node::tree::corpus;
use crate::outcome::{Outcome, run};
use crate::shipped::node::Node;

fn result(desk: &Node, command: &str) -> Outcome {
    run(desk.command(&["result"]).args(command.split(' ')).args(["--output-dir", "out"]))
}

fn read(desk: &Node, path: &str) -> String {
    fs::read_to_string(desk.path(path)).unwrap()
}

/// Numbers agree to SuperBench's ten decimals, and all else exactly.
fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| is_same(a, b))
        }
        _ => a.as_f64().zip(b.as_f64()).map_or(a == b, |(a, b)| (a - b).abs() <= 2e-10 * a.abs().max(1.0)),
    }
}

fn values(text: &str) -> Value {
    serde_json::Deserializer::from_str(text).into_iter::<Value>().map(Result::unwrap).collect()
}

#[test]
#[ignore = "needs the image, the corpus and xlsx2csv"]
fn corpus_readers_get_superbench_s_expected_results() {
    let desk = Node::new(0);
    std::os::unix::fs::symlink(corpus("superbench/analyzer"), desk.path("in")).unwrap();
    let diagnosis =
        "diagnosis -d in/test_results.jsonl -r in/test_rules.yaml -b in/test_baseline.json --output-file-format";
    let summary = "summary -d in/test_results.jsonl -r in/test_summary_rules.yaml --output-file-format";
    let baseline = "generate-baseline -d in/test_generate_baseline_results.jsonl -sr in/test_generate_baseline_summary_rules.yaml \
                    -dr in/test_generate_baseline_diagnosis_rules.yaml";
    for (command, format, exit, made, expected) in [
        (diagnosis, "md", 1, "diagnosis_summary.md", "diagnosis_summary.md"),
        (diagnosis, "html", 1, "diagnosis_summary.html", "diagnosis_summary.html"),
        (diagnosis, "jsonl", 1, "diagnosis_summary.jsonl", "diagnosis_summary.jsonl"),
        (diagnosis, "json", 1, "diagnosis_summary.json", "diagnosis_summary_json.json"),
        (diagnosis, "json --output-all", 1, "diagnosis_summary.json", "diagnosis_summary.json"),
        (diagnosis, "excel", 1, "diagnosis_summary.xlsx", "diagnosis_summary.xlsx"),
        (summary, "md", 0, "results-summary.md", "results_summary.md"),
        (summary, "html", 0, "results-summary.html", "results_summary.html"),
        (summary, "excel", 0, "results-summary.xlsx", "results_summary.xlsx"),
        (baseline, "--decimal-place-value 2", 0, "baseline.json", "generated_baseline.json"),
    ] {
        result(&desk, &format!("{command} {format}")).exits(exit);
        let [made, expected] = [format!("out/{made}"), format!("in/expected/{expected}")];
        if format == "excel" {
            let [made, expected] = [made, expected].map(|path| {
                let text = sheet(&desk.path(path), if command == summary { "Summary" } else { "Not Accept" });
                // SuperBench leaves the first heading out, and merges equal categories.
                let cells = text.lines().flat_map(|line| line.split(',').skip(1));
                Value::from_iter(cells.map(|cell| cell.parse::<f64>().map_or(json!(cell), Value::from)))
            });
            assert!(is_same(&made, &expected), "{made}\n{expected}");
        } else if format.starts_with("json") {
            assert!(is_same(&values(&read(&desk, &made)), &values(&read(&desk, &expected))), "{}", read(&desk, &made));
        } else {
            assert_eq!(read(&desk, &made), read(&desk, &expected));
        }
    }
    result(&desk, "diagnosis -d in/test_results.jsonl -r in/test_rules_without_baseline.yaml").exits(1);
}

#[test]
#[ignore = "needs the image and the corpus"]
fn corpus_ndv4_rules_run_and_their_idle_pattern_accepts_no_node() {
    let desk = Node::new(0);
    std::os::unix::fs::symlink(corpus("superbench/fleet/ndv4-quickscan"), desk.path("in")).unwrap();
    let mut node = json!({ "node": "a" });
    for (key, value) in values(&read(&desk, "in/baseline.json"))[0].as_object().unwrap() {
        (0..8).for_each(|rank| node[format!("{key}:{rank}")] = value.clone());
    }
    node["gemm-flops/fp16_tc_flops:3"] = 1.into();
    desk.write("data", &node.to_string());
    let diagnose = |rules: &str| {
        result(&desk, &format!("diagnosis -d data -r {rules} -b in/baseline.json --output-file-format json"))
    };
    let outcome =
        diagnose("in/rule.yaml").exits(3).says(r"rule tensor_core: the pattern gemm-flops/*_tc_.*:\d* matches nothing");
    assert_eq!(outcome.text.matches("warning").count(), 1, "{}", outcome.text);
    desk.write("mended", &read(&desk, "in/rule.yaml").replace("/*_tc_", "/.*_tc_"));
    diagnose("mended").exits(1);
    let details = &values(&read(&desk, "out/diagnosis_summary.json"))[0][0]["diagnosis/issue_details"];
    assert_eq!(details, "gemm-flops/fp16_tc_flops:3(B/L: 280435.1458 VAL: 1.0000 VAR: -100.00% Rule:lambda x:x<-0.1)");
}

const RULES: &str = "superbench:
  var:
    slower: &slower
      function: variance
      criteria: lambda x:x<-0.05
    copies: &copies ['mem-bw/h2d_bw:\\d+']
  rules:
    slow: {<<: *slower, categories: Mem, metrics: *copies}
    values: {store: true, categories: Mem, metrics: *copies}
    spread:
      function: multi_rules
      categories: Spread
      criteria: 'lambda label: min(label[\"values\"].values())/max(label[\"values\"].values())<0.95'
";

fn node(name: &str, speeds: &[Value]) -> String {
    let speeds = speeds.iter().enumerate().map(|(rank, speed)| (format!("mem-bw/h2d_bw:{rank}"), speed.clone()));
    Value::from_iter(speeds.chain([("node".into(), name.into())])).to_string() + "\n"
}

fn desk() -> Node {
    let desk = Node::new(0);
    desk.write("rules", RULES);
    desk.write("baseline", r#"{"mem-bw/h2d_bw": "2.6e+01"}"#);
    desk
}

const DIAGNOSE: &str = "diagnosis -d data -r rules -b baseline --output-file-format";

#[test]
#[ignore = "needs the image"]
fn no_node_is_accepted_in_the_ways_that_superbench_accepts_it() {
    let (desk, good) = (desk(), vec![json!(26); 8]);
    let with = |speed: Value| [&good[1..], &[speed]].concat();
    for (data, exit, words) in [
        (node("a", &good), 0, ""),
        (node("a", &good) + &node("b", &with(Value::Null)).replace("null", "NaN"), 3, "h2d_bw:7_miss"),
        (node("a", &good[..7]), 3, "h2d_bw:7_miss"),
        (node("a", &good).replace("h2d", "H2D"), 3, r"h2d_bw:\d+_miss"),
        (node("a", &with(json!(260))), 1, "| Spread |"),
    ] {
        desk.write("data", &data);
        result(&desk, &format!("{DIAGNOSE} md")).exits(exit);
        assert!(read(&desk, "out/diagnosis_summary.md").contains(words), "{data}");
    }
    for (ranks, gpus, exit) in [(6, 6, 0), (4, 8, 3)] {
        desk.write("data", &node("a", &good[..ranks]));
        result(&desk, &format!("{DIAGNOSE} md --gpus {gpus}")).exits(exit);
    }

    desk.write(
        "data",
        &String::from_iter(
            [100, 100, 100, 100, 200].iter().enumerate().map(|(name, speed)| node(&name.to_string(), &[json!(speed)])),
        ),
    );
    desk.write(
        "pools",
        "superbench: {rules: {all: {statistics: mean, categories: All, aggregate: yes, metrics: mem-bw/.*}}}",
    );
    for (option, expected) in [(" -dr rules", 100.0), ("", 120.0), (" -b baseline", 26.0)] {
        result(&desk, &format!("generate-baseline -d data -sr pools{option}")).exits(0);
        assert_eq!(values(&read(&desk, "out/baseline.json"))[0], json!({ "mem-bw/h2d_bw": expected }));
    }
}

#[test]
#[ignore = "needs the image"]
fn files_as_people_save_them_give_the_clean_result_or_the_cause() {
    let desk = desk();
    desk.write("data", &(node("a", &[json!(26), json!(" 20.5")]) + &node("b", &[json!(26), json!(26)])));
    let diagnose = || result(&desk, &format!("{DIAGNOSE} jsonl"));
    diagnose().exits(1).says("1 accepted, 1 defective");
    let clean = read(&desk, "out/diagnosis_summary.jsonl");
    for name in ["data", "rules", "baseline"] {
        let good = read(&desk, name);
        for saved in as_saved(&good) {
            desk.write(name, &saved);
            diagnose().exits(1);
            assert_eq!(read(&desk, "out/diagnosis_summary.jsonl"), clean, "{name}");
        }
        desk.write(name, &good);
    }
    for (name, from, to, cause) in [
        ("data", "\"b\"}", "\"b", "line 3"),
        ("data", "\"b\"", "\"a\"", "line 2: the node \"a\" appears for a second time"),
        ("baseline", "2.6e+01", "fast", "which is not a number"),
        ("baseline", "h2d", "d2h", "rule slow: it needs a baseline for mem-bw/h2d_bw:0"),
        ("rules", "metrics", "metircs", "rule slow: it has no metrics; it has [categories, metircs"),
        ("rules", "x<-0.05", "open('planted','w')", "it uses open"),
        ("rules", "*slower", "*slow", "unknown anchor"),
    ] {
        let good = read(&desk, name);
        desk.write(name, &good.replace(from, to));
        diagnose().exits(2).says(cause);
        desk.write(name, &good);
    }
}

#[test]
#[ignore = "needs the image and xlsx2csv"]
fn readers_see_a_node_s_name_as_text() {
    let desk = desk();
    desk.write("data", &node(HOSTILE, &[json!(1)]));
    ["md", "html", "excel"].iter().for_each(|format| _ = result(&desk, &format!("{DIAGNOSE} {format}")).exits(1));
    let markdown = read(&desk, "out/diagnosis_summary.md");
    assert_eq!(Vec::from_iter(markdown.lines().map(|line| line.matches('|').count())), [5; 3], "{markdown}");
    assert!(![markdown, read(&desk, "out/diagnosis_summary.html")].concat().contains("<img"));
    // Of a formula, the reader would give the value.
    assert!(sheet(&desk.path("out/diagnosis_summary.xlsx"), "Not Accept").contains("\"=1+1,\"\"<img"));
}
