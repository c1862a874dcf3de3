//! Finds the nodes that have lost a part. With no count in a profile, each of their runs passes by itself.

use super::summary::ReportSummary;
use super::timeline::possibly_last;
use crate::model::{Code, Finding, NODE, PartKind};

/// The kinds that are counted, each with whether every run lists them. The others take root.
const KINDS: [(PartKind, bool); 6] = [
    (PartKind::Gpu, true),
    (PartKind::Nvswitch, true),
    (PartKind::Nic, true),
    (PartKind::Drive, true),
    (PartKind::Dimm, false),
    (PartKind::Psu, false),
];

/// The finding for one kind of part, with the place in `history` of the report that first shows the loss.
fn loss(history: &[&ReportSummary], kind: PartKind, is_always_listed: bool) -> Option<(usize, Finding)> {
    let count = |summary: &ReportSummary| {
        // A run that died at once has listed nothing, and one that was cut short may not have got to the BMC.
        let can_tell = summary.auth_error.is_none() && !summary.run.replayed && summary.part(NODE).is_some();
        Some(summary.of_kind(kind).count())
            .filter(|&count| can_tell && (is_always_listed || count > 0 && !summary.run.recovered))
    };
    let counted = Vec::from_iter(history.iter().copied().filter(|summary| count(summary).is_some()));
    let fullest = *counted.iter().max_by_key(|summary| count(summary))?;
    let last = possibly_last(&counted).into_iter().find(|last| count(last) < count(fullest))?;
    // The first of the series of reports that lack it, so that a waiver for the loss outlasts reruns.
    let end = history.iter().position(|summary| std::ptr::eq(*summary, last))?;
    let start = history[..end].iter().rposition(|summary| count(summary) == count(fullest)).map_or(0, |full| full + 1);
    let place = (start..=end).find(|&place| count(history[place]).is_some())?;
    let lacking = history[place];
    if lacking.failures().any(|failure| failure.is(Code::PartMissing) || failure.is(Code::GpuCount)) {
        return None;
    }
    let gone = Vec::from_iter(fullest.of_kind(kind).filter(|part| lacking.part(&part.id).is_none()));
    let names =
        gone.iter().map(|part| part.id.title(part.location.as_deref(), part.identity().map(|identity| &**identity)));
    let message = format!(
        "It had {} of the kind {} in the run {}, and has {}. Gone: {}.",
        count(fullest)?,
        kind.noun(),
        fullest.run.id,
        count(lacking)?,
        Vec::from_iter(names).join(", ")
    );
    let part = if let [only] = gone[..] { &only.id } else { NODE };
    Some((place, Finding::new(Code::PartLost, part, message).about(kind.noun())))
}

/// Adds a failure to the report that first shows each loss. `nodes` has the indices of each node's reports, in order.
pub fn judge(summaries: &mut [ReportSummary], nodes: &[Vec<usize>]) {
    for reports in nodes.iter().filter(|reports| reports.len() > 1) {
        let history = Vec::from_iter(reports.iter().map(|&index| &summaries[index]));
        let losses = Vec::from_iter(
            KINDS.into_iter().filter_map(|(kind, is_always_listed)| loss(&history, kind, is_always_listed)),
        );
        for (place, finding) in losses {
            summaries[reports[place]].findings.push(finding);
        }
    }
}
