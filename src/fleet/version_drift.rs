//! Versions that few nodes have.

use std::collections::{BTreeMap, BTreeSet};

use super::summary::ReportSummary;
use super::{History, Node};
use crate::model::{NODE, PartId};

struct Versioned<'s> {
    /// The thing that has the version, like `firmware of MT_0000000838`.
    what: String,
    part: &'s PartId,
    version: String,
}

fn versions(summary: &ReportSummary) -> Vec<Versioned<'_>> {
    let short = |sha512: &str| String::from_iter(sha512.chars().take(12));
    let terms = summary.run.profile_terms.as_ref();
    let profile = summary
        .run
        .profile
        .as_ref()
        .map(|profile| format!("{} {}", profile.name, short(terms.unwrap_or(&profile.sha512))));
    let mut all = vec![
        Versioned { what: "image".into(), part: NODE, version: short(&summary.run.image.sha512) },
        Versioned { what: "profile".into(), part: NODE, version: profile.unwrap_or("none".into()) },
    ];
    for part in &summary.parts {
        let model = part.model.as_deref().unwrap_or_else(|| part.id.report_kind());
        for (name, version) in &part.versions {
            all.push(Versioned { what: format!("{name} of {model}"), part: &part.id, version: version.to_string() });
        }
    }
    all
}

/// Adds a remark to each node for every version of its that is not the commonest.
pub fn remark(histories: &[History], nodes: &mut [Node]) {
    let mut counts = BTreeMap::<String, BTreeMap<String, usize>>::new();
    for Versioned { what, version, .. } in histories.iter().flat_map(|history| versions(history.latest())) {
        *counts.entry(what).or_default().entry(version).or_default() += 1;
    }
    let usual = BTreeMap::from_iter(
        counts.iter().filter_map(|(what, counts)| Some((what, counts.iter().max_by_key(|(_, count)| **count)?))),
    );
    for (history, node) in histories.iter().zip(nodes) {
        let mut odd = BTreeMap::<_, BTreeSet<&str>>::new();
        for Versioned { what, part, version } in versions(history.latest()) {
            let (usual, count) = usual[&what];
            if *usual != version {
                odd.entry(format!("odd {what}: {version}, where {count} have {usual}"))
                    .or_default()
                    .insert(part.as_str());
            }
        }
        let remark = |(text, parts)| format!("{text} ({})", Vec::from_iter(parts).join(", "));
        node.remarks.extend(odd.into_iter().map(remark));
    }
}
