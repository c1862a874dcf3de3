//! A delivery of simulated nodes: signed reports that no run has made.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha512};
use ssh_key::private::Ed25519Keypair;
use ssh_key::{HashAlg, LineEnding, PrivateKey};

use crate::outcome::{Outcome, items};
use crate::shipped::node::{Node, gpu};

pub const SPEEDS: [(&str, &str, &str, f64); 8] = [
    ("gpu.gemm", "fp64_8192x8192x8192", "TFLOP/s", 55.0),
    ("gpu.gemm", "fp16_8192x8192x8192", "TFLOP/s", 668.0),
    ("gpu.gemm", "bf16_8192x8192x8192", "TFLOP/s", 698.0),
    ("gpu.gemm", "e4m3_8192x8192x8192", "TFLOP/s", 1335.0),
    ("gpu.gemm", "int8_8192x8192x8192", "TFLOP/s", 1379.0),
    ("gpu.memory-bandwidth", "read", "GB/s", 3205.0),
    ("gpu.memory-bandwidth", "write", "GB/s", 3301.0),
    ("gpu.memory-bandwidth", "copy", "GB/s", 3030.0),
];

#[derive(Clone)]
pub struct Draft(pub Value);

impl Draft {
    /// `share` scales each speed, by the GPU's slot and the check.
    pub fn with_speeds(node: &str, mut share: impl FnMut(usize, &str) -> f64) -> Self {
        let gpus = (0..8).map(|slot| {
            json!({
                "id": gpu(slot), "kind": "gpu", "serial": format!("{node}-G{slot}"), "model": "H100",
                "details": { "firmware": "96.00.74" },
            })
        });
        let chassis = json!({ "id": "node", "kind": "node", "serial": format!("SN-{node}"), "details": {} });
        let checks = ["gpu.gemm", "gpu.memory-bandwidth"].map(|id| {
            let speeds = SPEEDS.iter().filter(|speed| speed.0 == id).flat_map(|speed| (0..8).map(move |slot| (speed, slot)));
            let metrics = speeds.map(|((_, name, unit, value), slot)| {
                json!({ "name": name, "value": value * share(slot, id), "unit": unit, "part": gpu(slot), "keep": "lowest" })
            });
            json!({ "id": id, "status": "pass", "seconds": 1, "metrics": Vec::from_iter(metrics), "findings": [] })
        });
        Self(json!({
            "format": 1, "verdict": "pass", "headline": "", "checks": checks, "inventory": {}, "stages": [],
            "parts": Vec::from_iter([chassis].into_iter().chain(gpus)), "telemetry": { "seconds": [], "series": [] },
            "run": {
                "id": "", "node": node, "started": "", "seconds": 70, "suite": "accept", "suite_version": 1, "seed": "",
                "challenge": "order 7", "image": { "name": "qualify", "sha512": "ab" }, "libraries": [], "signer": "",
                "one_off_key": false, "checked_load_seconds": 12, "partial": false, "replayed": false,
                "planted_faults": false, "resized": false, "recovered": false, "departures": [],
            },
        }))
    }

    pub fn of(node: &str) -> Self {
        Self::with_speeds(node, |_, _| 1.0)
    }

    pub fn fabric(node: &str) -> Self {
        let check = json!({ "id": "net.fabric", "status": "pass", "seconds": 1, "metrics": [], "findings": [] });
        Self::of(node).set("/run/suite", "fabric").set("/checks", json!([check]))
    }

    pub fn failing(node: &str) -> Self {
        Self::of(node).finds("fail", "wrong-answer", &format!("{}/sm17", gpu(2)))
    }

    /// Sets a field of the run that the reports of the first release lack.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0["run"][field] = value.into();
        self
    }

    pub fn with_parts(mut self, change: impl FnOnce(&mut Vec<Value>)) -> Self {
        change(self.0["parts"].as_array_mut().unwrap());
        self
    }

    pub fn set(mut self, pointer: &str, value: impl Into<Value>) -> Self {
        *self.0.pointer_mut(pointer).expect(pointer) = value.into();
        self
    }

    pub fn serial(self, slot: usize, serial: &str) -> Self {
        self.set(&format!("/parts/{}/serial", slot + 1), serial)
    }

    /// `effect` is `fail` or `incomplete`, and becomes the verdict.
    pub fn finds(self, effect: &str, code: &str, part: &str) -> Self {
        let finding = json!({
            "code": code, "severity": "fail", "effect": effect, "part": part, "message": "Bit 3 flipped.", "action": "Return it.",
        });
        self.set("/verdict", effect).set("/checks/0/status", effect).set("/checks/0/findings", json!([finding]))
    }
}

pub struct Delivery {
    pub desk: Node,
    pub key: PrivateKey,
    count: u64,
}

pub fn key(seed: u8) -> PrivateKey {
    Ed25519Keypair::from_seed(&[seed; 32]).into()
}

pub fn sha512(bytes: &[u8]) -> String {
    hex::encode(Sha512::digest(bytes))
}

impl Delivery {
    pub fn new() -> Self {
        let delivery = Self { desk: Node::new(0), key: key(1), count: 0 };
        delivery.desk.write("signers", &delivery.key.public_key().to_openssh().unwrap());
        delivery
    }

    /// Signs report.json together with the files that `sums` lists.
    pub fn seal(&self, folder: &Path, json: &str, sums: &str) {
        let sums = format!("{}  report.json\n{sums}", sha512(json.as_bytes()));
        let signature = self.key.sign("qualify-report", HashAlg::Sha512, sums.as_bytes()).unwrap();
        fs::create_dir_all(folder).unwrap();
        for (name, text) in [
            ("report.json", json),
            ("SHA512SUMS", &sums),
            ("SHA512SUMS.sig", &signature.to_pem(LineEnding::LF).unwrap()),
        ] {
            fs::write(folder.join(name), text).unwrap();
        }
    }

    /// Each is later than the last, unless it has a time of its own. The first has the id `r1`, unless it has one too.
    pub fn add(&mut self, mut draft: Draft) -> PathBuf {
        self.count += 1;
        let started = humantime::format_rfc3339(std::time::UNIX_EPOCH + std::time::Duration::from_secs(self.count));
        for (field, value) in [("id", format!("r{}", self.count)), ("started", started.to_string())] {
            if draft.0["run"][field] == "" {
                draft = draft.with(field, value);
            }
        }
        // The later, the earlier by name.
        let folder = self.desk.path(format!("stick/rack{}/{}", self.count % 3, 99_999 - self.count));
        self.seal(&folder, &draft.0.to_string(), "");
        folder
    }

    pub fn fleet(&self, options: &[&str]) -> Outcome {
        self.desk.qualify(&[&["fleet", "stick", "--out", "stick"], options].concat())
    }

    #[track_caller]
    pub fn decide(&self, options: &[&str], exit: i32) -> Decision {
        Decision::of(self, &self.fleet(options).exits(exit))
    }

    /// Writes the file `waivers`, with one waiver for each of these texts.
    pub fn waive(&self, waivers: &[&str]) {
        let tables = waivers.iter().map(|lines| format!("[[waiver]]\n{lines}\n"));
        self.desk.write("waivers", &format!("format = 1\n{}", String::from_iter(tables)));
    }
}

pub struct Decision {
    pub folder: PathBuf,
    pub json: Value,
}

impl Decision {
    #[track_caller]
    pub fn of(delivery: &Delivery, outcome: &Outcome) -> Self {
        let page = outcome.text.lines().find_map(|line| line.strip_prefix("Page: ")).expect(&outcome.text);
        let folder = delivery.desk.path(page).parent().unwrap().to_owned();
        Self { json: serde_json::from_slice(&fs::read(folder.join("fleet.json")).unwrap()).unwrap(), folder }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Value> {
        items(&self.json["nodes"])
    }

    /// Asserts the standing of a node, and that these words are somewhere in its entry.
    #[track_caller]
    pub fn has(&self, name: &str, standing: &str, words: &str) -> &Self {
        let node = self.nodes().find(|node| node["name"] == name).expect(name);
        assert!(node["standing"] == standing && node.to_string().contains(words), "{standing}, {words}: {node:#}");
        self
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.join(name)).expect(name)
    }
}
