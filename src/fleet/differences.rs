//! Remarks on the nodes that are made of other parts than most, which needs no profile.

use std::collections::BTreeMap;

use super::{History, Node};
use crate::model::{NODE, Part, PartKind};

/// The kinds that are compared, each with whether every run lists them. The others take root.
const KINDS: [(&str, PartKind, bool); 5] = [
    ("GPUs", PartKind::Gpu, true),
    ("NICs", PartKind::Nic, true),
    ("drives", PartKind::Drive, true),
    ("DIMMs", PartKind::Dimm, false),
    ("power supplies", PartKind::Psu, false),
];
/// The kernel's share of the memory changes a little from boot to boot.
const MEMORY_STEP_GIB: f64 = 16.0;

fn sort_of(part: &Part) -> String {
    let detail = |name: &str| part.details.get(name).cloned();
    // DIMMs of one size come from several makers.
    let model = part.model.clone().or(detail("id")).filter(|_| !part.is_a(PartKind::Dimm));
    let facts = [model, detail("size"), detail("MT/s").map(|speed| format!("{speed} MT/s"))];
    Vec::from_iter(facts.into_iter().flatten()).join(" ")
}

/// What a node with these parts is made of, like `drives` and `8 × MZQL23T8HCLS 3577.0 GiB`.
pub fn make_up<'p>(parts: impl Iterator<Item = &'p Part> + Clone) -> Vec<(&'static str, String)> {
    let mut all = Vec::new();
    for node in parts.clone().filter(|part| part.id == NODE) {
        let gib = node.details.get("memory").and_then(|text| text.trim_end_matches(" GiB").parse::<f64>().ok());
        let memory = gib.map(|gib| format!("about {} GiB", (gib / MEMORY_STEP_GIB).ceil() * MEMORY_STEP_GIB));
        let facts = [
            ("product", node.model.clone()),
            ("processors", node.details.get("processor").cloned()),
            ("memory", memory),
        ];
        all.extend(facts.into_iter().filter_map(|(what, text)| Some((what, text?))));
    }
    for (what, kind, is_always_listed) in KINDS {
        let mut counts = BTreeMap::<String, usize>::new();
        parts.clone().filter(|part| part.is_a(kind)).for_each(|part| *counts.entry(sort_of(part)).or_default() += 1);
        let sorts = Vec::from_iter(
            counts.iter().map(|(sort, count)| format!("{count} × {sort}").trim_end_matches(" × ").to_owned()),
        );
        if !sorts.is_empty() {
            all.push((what, sorts.join(" and ")));
        } else if is_always_listed {
            all.push((what, "none".into()));
        }
    }
    all
}

pub fn remark(histories: &[History], nodes: &mut [Node]) {
    let make_up = |history: &'_ History<'_>| {
        let whole_run = history.reports.iter().rfind(|summary| summary.is_evidence() && !summary.is_fabric());
        whole_run.map(|summary| summary.make_up.clone()).unwrap_or_default()
    };
    let mut counts = BTreeMap::<_, BTreeMap<_, usize>>::new();
    for (what, text) in histories.iter().flat_map(make_up) {
        *counts.entry(what).or_default().entry(text).or_default() += 1;
    }
    let usual = BTreeMap::from_iter(
        counts.iter().filter_map(|(what, counts)| Some((*what, counts.iter().max_by_key(|(_, count)| **count)?))),
    );
    for (history, node) in histories.iter().zip(nodes) {
        let odd = make_up(history).into_iter().filter(|(what, text)| usual[what].0 != text);
        let remarks =
            odd.map(|(what, text)| format!("odd {what}: {text}, where {} nodes have {}", usual[what].1, usual[what].0));
        node.remarks.splice(..0, remarks);
    }
}
