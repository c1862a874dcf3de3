//! Every parser gets its sample, damaged in seeded ways, and must answer without a panic.
//! `QUALIFY_FUZZ=FIRST:COUNT` chooses other seeds than the usual 0:300.

use std::path::Path;

use crate::check::{Facts, Kind};
use crate::checks::CHECKS;
use crate::facts::{Inventory, Root, logs};
use crate::gpu::abi::random;
use crate::net::fabric::{hosts, schedule, topology};
use crate::profile::Models;
use crate::profile::{Profile, nccl};
use crate::report::search::ReportSearch;
use crate::report::{Report, folder, keys};
use crate::superbench::{self, Baseline, DiagnosisRule, Results, SummaryRule};
use crate::{export, fleet, input};

/// Text that parsers trip over. The first [`NUMBERS`] entries are numbers.
const WORDS: [&str; 22] = [
    "0",
    "-1",
    "4294967296",
    "18446744073709551615",
    "1e308",
    "1e-320",
    "99999",
    "null",
    "\"\"",
    "[]",
    "{}",
    "é",
    "\u{202e}",
    "\n",
    "/",
    ":",
    "-",
    "(",
    "[",
    "\"",
    "<",
    " ",
];
const NUMBERS: usize = 7;

fn damage(sample: &[u8], seed: u64) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    let mut count = 0;
    let mut below = |limit: usize| {
        count += 1;
        random(seed, count) as usize % limit.max(1)
    };
    for _ in 0..1 + below(3) {
        let start = below(bytes.len());
        let other = below(bytes.len());
        let run = |start: usize, is_in: fn(&u8) -> bool| {
            start..start + bytes[start..].iter().take_while(|byte| is_in(byte)).count()
        };
        let word = WORDS[below(WORDS.len())].as_bytes().to_vec();
        let (range, new) = match below(8) {
            0 => (start..bytes.len(), Vec::new()),
            1 => (start..bytes.len().min(start + 1), vec![below(256) as u8]),
            2 => (start..start, word),
            3 => (run(start, |&byte| byte != b'\n'), bytes[run(other, |&byte| byte != b'\n')].to_vec()),
            4 => (run(start, u8::is_ascii_alphanumeric), bytes[run(other, u8::is_ascii_alphanumeric)].to_vec()),
            5 => (run(start, u8::is_ascii_alphanumeric), word),
            // A whole number is replaced by another, so that the code behind the parser is tried too.
            _ => {
                let is_number = |byte: &u8| byte.is_ascii_digit() || *byte == b'.';
                let within = run(start, |byte| !byte.is_ascii_digit()).end;
                let first = within - bytes[..within].iter().rev().take_while(|byte| is_number(byte)).count();
                (run(first, is_number), WORDS[below(NUMBERS)].into())
            }
        };
        bytes.splice(range, new);
    }
    bytes
}

/// Calls `parse` on the sample and on damaged copies. It gets the bytes and a file that holds them, and returns whether
/// it accepted them.
pub(crate) fn withstands(sample: impl AsRef<[u8]>, parse: impl Fn(&[u8], &Path) -> bool) {
    let sample = sample.as_ref();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("input");
    let seeds = std::env::var("QUALIFY_FUZZ").unwrap_or("0:300".into());
    let (first, count) = seeds.split_once(':').unwrap();
    let first: u64 = first.parse().unwrap();
    let count: u64 = count.parse().unwrap();
    let attempt = |bytes: &[u8]| std::fs::write(&path, bytes).map(|()| parse(bytes, &path)).unwrap();
    assert!(attempt(sample), "the sample itself is refused");
    for seed in first..first + count {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| attempt(&damage(sample, seed))));
        assert!(outcome.is_ok(), "QUALIFY_FUZZ={seed}:1 repeats this");
    }
}

fn text(bytes: &[u8]) -> String {
    input::decode(bytes.into()).unwrap_or_default()
}

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(super::ROOT).join("tests/formats/1").join(name)).unwrap()
}

#[test]
fn reports() {
    let signer = keys::Signer::generate();
    let request = fleet::Request { needs_fabric: true, ..Default::default() };
    let mut json = sample("report/report.json");
    json = text(&json)
        .replace("\"replayed\": true", "\"replayed\": false")
        .replace("\"partial\": true", "\"partial\": false")
        .replace("\"resized\": true", "\"resized\": false")
        .into();
    withstands(json, |bytes, _| {
        let Ok(report) = folder::parse::<Report>(bytes) else { return false };
        let out = tempfile::tempdir().unwrap();
        for &format in <export::Format as clap::ValueEnum>::value_variants() {
            export::Export::new(format).add(&report);
        }
        crate::profile::describe(&report.inventory, &Default::default());
        folder::seal(out.path(), &report, &[], &signer).unwrap();
        let fleet = fleet::analyse(&ReportSearch::under(&[out.path().into()]).unwrap(), &request);
        fleet::output::write(&fleet, &out.path().join("decision"), None).is_ok()
    });
}

#[test]
fn journals() {
    withstands(sample("report/journal.jsonl"), |bytes, path| {
        std::fs::rename(path, path.with_file_name(folder::JOURNAL)).unwrap();
        // Anyone can seal a journal, so what follows the seals must withstand it too.
        let lines = bytes
            .split(|&byte| byte == b'\n')
            .filter_map(|line| serde_json::from_slice::<serde_json::Value>(line).ok());
        crate::run::ReportBuilder::from_iter(
            lines.filter_map(|line| serde_json::from_value(line.get("record")?.clone()).ok()),
        )
        .report();
        crate::run::journal::read(path.parent().unwrap()).is_ok()
    });
}

#[test]
fn captures() {
    let models = Models::load(&crate::image::Payload::built_in(String::new()).unwrap().topology).unwrap();
    let profile = Profile::default();
    withstands(sample("capture/capture.json"), |_, path| {
        let Ok(root) = Root::open(Some(path)) else { return false };
        let inventory = &Inventory::read(&root);
        let facts = Facts {
            withheld: &Default::default(),
            root: &root,
            inventory,
            profile: &profile,
            models: &models,
            nccl_file: None,
            uncabled: &[],
            allows_no_gpu: false,
            left_out: &Default::default(),
            discovery: None,
            kernel_log: None,
            elapsed_seconds: 0.0,
            is_interrupted: || false,
        };
        for check in CHECKS {
            if let Kind::Observer(new) = check.kind {
                new(&facts).before(&facts);
            }
        }
        let _ = (
            nccl::of_node(inventory),
            crate::profile::describe(inventory, &Default::default()),
            root.counters(inventory),
        );
        true
    });
}

#[test]
fn profiles_and_waivers() {
    for sample in [sample("baseline.toml"), include_bytes!("../../topology/platforms/azure-ndv5.toml").into()] {
        withstands(sample, |_, path| {
            let Ok(profile) = Profile::load(path) else { return false };
            let _ = nccl::of_platform(&profile);
            let request = crate::run::Request { profile: Some(profile), ..Default::default() };
            request.validate().is_ok()
                && CHECKS
                    .iter()
                    .all(|check| request.rate_names(check.meta.id).is_none_or(|names| !names.contains(&String::new())))
        });
    }
    withstands(sample("waivers.toml"), |bytes, _| fleet::Waivers::parse(&text(bytes)).is_ok());
}

#[test]
fn topology_files() {
    let platform = Profile::load(&Path::new(super::ROOT).join("topology/platforms/azure-ndv5.toml")).unwrap();
    let inventory =
        Inventory::read(&Root::open(Some(&Path::new(super::ROOT).join("tests/formats/1/capture"))).unwrap());
    withstands(nccl::of_platform(&platform).unwrap(), |bytes, _| {
        !nccl::check("file", Some(bytes), &inventory).is_empty()
    });
}

#[test]
fn kernel_logs() {
    let log = "[12.5] NVRM: Xid (PCI:0000:18:00): 79, pid=1, GPU has fallen off the bus.\n\
        nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress non-posted PRIV error (First)\n\
        pcieport 0000:00:03.1: AER: Uncorrected (Fatal) error received: 0000:1a:00.0\n\
        amdgpu 0000:05:00.0: amdgpu: 2 uncorrectable hardware errors detected in umc block\n\
        mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 7: be00000000800400\n\
        EDAC MC0: 1 CE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0 (channel:1 slot:0)\n\
        mlx5_core 0000:1a:00.0: print_health_info:423:(pid 0): synd 0x8: unrecoverable hardware error\n\
        3,7,206764307,-;NVRM: Xid (PCI:0000:18:00): 45, Ch 00000001 caused by previous Xid 149\r\n\
        kern  :err   : 2026-01-07T10:02:00,123456-06:00 md/raid1:md0: Disk failure on nvme0c3n1p1, disabling device.\r\
        <4>1 2026-01-07T10:02:10Z node kernel - - - DMAR: [DMA Read] Request device [1b:00.0] fault addr 0x1000\n\
        May  9 14:02:03 node1 kernel: [86120.120001] ice 0000:0c:00.0 eth0: NIC Link is Down\n\
        node1: [Sun Feb 23 16:24:18 2025] ice 0000:0c:00.0 eth0: NIC Link is up\n\
        \x1b[32m[ 1.5] \x1b[0m{1}[Hardware Error]: event severity: corrected\n\
        \0\0{1}[Hardware Error]: node: 1 card: 4 module: 0\n\
        Oct  1 10:00:00 node1 sudo[990]: COMMAND=/usr/bin/grep \"Kernel panic\"\n\
        {\"SYSLOG_IDENTIFIER\":\"kernel\",\"MESSAGE\":\"infiniband mlx5_0: Couldn't start port\"}\n";
    withstands(log, |bytes, _| {
        let mut scanner = logs::Scanner::default();
        for chunk in bytes.chunks(97) {
            scanner.feed(chunk);
        }
        scanner.finish_file();
        scanner.take_events().iter().map(logs::Event::title).count() > 0
    });
}

#[test]
fn lists_of_hosts_pairs_and_keys() {
    withstands("# rack\nn[01-04,9] slots=8\nr[1-2]n[1-3]:8, 10.0.0.1\n", |bytes, _| hosts::parse(&text(bytes)).is_ok());
    withstands("0,1;2,3\n1,2\n", |bytes, _| schedule::parse(&text(bytes), 4).is_ok());
    withstands(sample("report/allowed_signers"), |_, path| keys::trusted_keys(path).is_ok());
    let cabling = "Switch 36 \"S-01\" # \"leaf\" base port 0 lid 1\n[1] \"H-0a\"[1](a) # \"a mlx5_0\" lid 2 4xNDR\n\
        [2] \"H-0b\"[1](b) # \"b mlx5_0\" lid 3 4xNDR\n\nCa 1 \"H-0a\" # \"a mlx5_0\"\n[1](a) \"S-01\"[1] # lid 2\n\n\
        Ca 1 \"H-0b\" # \"b mlx5_0\"\n[1](b) \"S-01\"[2] # lid 3\n";
    withstands(cabling, |bytes, _| {
        let parsed = topology::Topology::parse(&text(bytes), None, &["a".into(), "b".into()]);
        parsed.map(|topology| (topology.leaves(), topology.rounds(2..=16))).is_ok()
    });
}

#[test]
fn superbench_s_files() {
    let rules = "superbench:\n  rules:\n    a: &a {function: variance, criteria: 'lambda x: -1 < x < -0.05 or abs(x) ** 2 > 9', \
        categories: A, metrics: ['b/c:\\d+'], statistics: [mean, p90, std], aggregate: 'b/(c):(.)'}\n    \
        b: {store: true, categories: B, metrics: b/c, statistics: min}\n    \
        c: {<<: *a, function: multi_rules, criteria: 'lambda l: True if min(l[\"b\"].values()) / l[\"b\"][\"b/c:0\"] < 1 else False'}\n";
    let data = "{\"node\": \"x\", \"b/c:0\": 1.5, \"b/c:1\": \"2\"}\n{\"node\": 7, \"b/c:0\": NaN, \"b/c:1\": 3}";
    withstands(format!("{rules}\x1e{data}\x1e{{\"b/c\": 2.5}}"), |bytes, _| {
        let analyse = |text: &str| {
            let [rules, data, baseline] = Vec::from_iter(text.split('\x1e'))[..] else { return None };
            let results = Results::parse(data).ok()?;
            let baseline = Baseline::parse(baseline).ok()?;
            let summary = SummaryRule::parse_all(rules).ok()?;
            let rules = DiagnosisRule::parse_all(rules).ok()?;
            superbench::table::markdown_sections(&superbench::summary::summarise(
                &results,
                &summary,
                2,
                &mut Vec::new(),
            ));
            let table = superbench::diagnosis::Diagnosis::new(&results, &rules, &baseline, None).ok()?.defective();
            table.json();
            table.html(2);
            superbench::baseline::generate(&results, &summary, Some(&rules), baseline, 2, &mut Vec::new()).ok()
        };
        analyse(&text(bytes)).is_some()
    });
}
