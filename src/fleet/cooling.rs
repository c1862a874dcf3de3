//! Finds the GPUs that warm far more than their like. That shows a node whose GPUs are all cooled poorly, too.

use std::collections::{BTreeMap, HashSet};

use super::summary::{ReportSummary, Series};
use crate::check::cooling;
use crate::model::Code;
use crate::stats::median;

/// With fewer like GPUs than this, the fleet knows no more than a node does.
const LEAST_GPUS: usize = 16;

/// Adds a warning to the report of each such GPU, unless it has one.
pub fn judge(summaries: &mut [ReportSummary], nodes: &[Vec<usize>], series: &[Series]) {
    let mut values = BTreeMap::<u32, Vec<f64>>::new();
    for reports in nodes {
        // Each GPU counts once, however often it ran.
        let mut counted = HashSet::new();
        for ReportSummary { samples, measured, .. } in reports.iter().map(|&index| &summaries[index]) {
            let resistances = samples.iter().filter(|sample| series[sample.series as usize].is_thermal_resistance());
            for sample in resistances.filter(|sample| counted.insert((sample.series, &measured[sample.part as usize])))
            {
                values.entry(sample.series).or_default().push(sample.value.into());
            }
        }
    }
    values.retain(|_, values| values.len() >= LEAST_GPUS);
    let usual = BTreeMap::from_iter(values.into_iter().filter_map(|(series, values)| Some((series, median(values)?))));
    for ReportSummary { samples, measured, findings, .. } in summaries {
        for sample in samples {
            let gpu = &*measured[sample.part as usize];
            let is_known = || findings.iter().any(|finding| finding.is(Code::PoorCooling) && finding.part == *gpu);
            if let Some(&usual) = usual.get(&sample.series).filter(|_| !is_known()) {
                findings.extend(cooling::judge(gpu, sample.value.into(), usual, "the fleet's GPUs of its kind"));
            }
        }
    }
}
