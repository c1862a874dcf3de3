//! The order of a node's reports, and how sure that order is.
//!
//! A run records the runs that it found beside it, which is proof of their order. A clock is believed only where there is no
//! such proof, and only if it looks set.

use std::collections::{BTreeSet, HashMap};

use super::summary::ReportSummary;
use crate::report::folder::run_in_name;

/// The years of a clock that looks set. One that has lost its battery starts before them, and garbage is mostly after.
const PLAUSIBLE_YEARS: std::ops::Range<&str> = "2010".."2080";

fn has_set_clock(summary: &ReportSummary) -> bool {
    PLAUSIBLE_YEARS.contains(&summary.run.started.as_str())
}

/// Whether anything says when a report was made: a clock that is set, or a record of the runs before it.
pub fn is_placed(summary: &ReportSummary) -> bool {
    has_set_clock(summary) || summary.run.follows.is_some()
}

/// The ids of the runs that this one found before it.
fn predecessors(summary: &ReportSummary) -> impl Iterator<Item = &str> {
    summary.run.follows.iter().flatten().filter_map(|name| Some(run_in_name(name)?.1))
}

/// Puts a node's reports in order: each after those that it found before it, and otherwise by their clocks.
/// `reports` are indices of `summaries`, in the order of the clocks.
pub fn order(reports: &[usize], summaries: &[ReportSummary]) -> Vec<usize> {
    let by_id =
        HashMap::<_, _>::from_iter(reports.iter().map(|&index| (summaries[index].run.id.to_lowercase(), index)));
    let mut waits_for = HashMap::<usize, usize>::new();
    let mut successors = HashMap::<usize, Vec<usize>>::new();
    for &later in reports {
        for &earlier in predecessors(&summaries[later]).filter_map(|id| by_id.get(&id.to_lowercase())) {
            *waits_for.entry(later).or_default() += 1;
            successors.entry(earlier).or_default().push(later);
        }
    }
    let (mut waiting, mut ready): (BTreeSet<usize>, BTreeSet<usize>) =
        reports.iter().partition(|index| waits_for.contains_key(index));
    let mut ordered = Vec::new();
    // Only forged reports can wait for each other, and the clocks then decide.
    while let Some(next) = ready.pop_first().or_else(|| waiting.pop_first()) {
        ordered.push(next);
        for later in successors.remove(&next).unwrap_or_default() {
            let count = waits_for.entry(later).or_default();
            *count -= 1;
            if *count == 0 && waiting.remove(&later) {
                ready.insert(later);
            }
        }
    }
    ordered
}

/// Whether a report that [`order`] has put after another was really made after it.
pub fn is_surely_after(later: &ReportSummary, earlier: &ReportSummary) -> bool {
    let are_clocks_comparable = match (has_set_clock(later), has_set_clock(earlier)) {
        (true, true) => true,
        // Older releases recorded nothing else, so two of their unset clocks have to do.
        (false, false) => later.run.follows.is_none() && earlier.run.follows.is_none(),
        _ => false,
    };
    are_clocks_comparable && later.run.started > earlier.run.started
        || predecessors(later).any(|id| id.eq_ignore_ascii_case(&earlier.run.id))
}

/// The genuine reports that may be the node's last. That is one, unless their order is in doubt.
pub fn possibly_last<'d>(history: &[&'d ReportSummary]) -> Vec<&'d ReportSummary> {
    let mut genuine = Vec::from_iter(history.iter().copied().filter(|summary| summary.auth_error.is_none()));
    if genuine.is_empty() {
        genuine = history.into();
    }
    let is_outlived = |index: usize| genuine[index + 1..].iter().any(|later| is_surely_after(later, genuine[index]));
    (0..genuine.len()).filter(|&index| !is_outlived(index)).map(|index| genuine[index]).collect()
}

/// The folders that a node's runs found beside them under its own name, and that are not among all the `ids` read.
pub fn absent_runs<'d>(history: &[&'d ReportSummary], ids: &BTreeSet<&str>) -> BTreeSet<&'d str> {
    let of_report = |summary: &&'d ReportSummary| {
        let own = crate::escape::file_name(&summary.run.node);
        let is_absent =
            move |name: &&String| run_in_name(name).is_some_and(|(node, id)| node == own && !ids.contains(id));
        summary.run.follows.iter().flatten().filter(is_absent).map(String::as_str)
    };
    history.iter().flat_map(of_report).collect()
}
