//! What has become of each failure of a node's own parts. A rerun erases nothing.

use std::collections::HashMap;

use super::identity::{self, are_of_one_node};
use super::repairs::{has_part, is_replaced, suspect_parts};
use super::runs::{Owner, is_as_thorough, needed_rerun, owner, passes};
use super::summary::{InternedStr, PartSummary, ReportSummary};
use super::timeline::is_surely_after;
use super::waivers::{Waived, Waivers};
use super::{Fault, History};
use crate::model::{Code, Finding, PartId, PartKind};

/// What has become of a failure.
pub enum Resolution {
    /// The failure no longer counts. The text says why.
    Settled(String, Option<Waived>),
    Stands(Box<Fault>),
}

impl Fault {
    pub(super) fn of(summary: &ReportSummary, finding: &Finding) -> Self {
        let part = match suspect_parts(summary, finding)[..] {
            [part] => Some(part),
            _ => None,
        };
        let text = |field: fn(&PartSummary) -> Option<&InternedStr>| part.and_then(field).map(InternedStr::to_string);
        Self {
            code: finding.code.clone(),
            part: finding.part.clone(),
            location: summary.location_of(&finding.part).or(text(|part| part.location.as_ref())),
            model: text(|part| part.model.as_ref()),
            part_number: text(|part| part.part_number.as_ref()),
            serial: text(PartSummary::identity),
            firmware: text(|part| {
                part.versions.iter().find(|(name, _)| &**name == "firmware").map(|(_, version)| version)
            }),
            index: part.and_then(|part| part.index),
            message: finding.message.clone(),
            action: finding.action.clone(),
            run: summary.run.id.clone(),
            folder: summary.folder.display().to_string(),
            path: summary.folder.clone(),
            note: None,
            awaits_waiver: false,
        }
    }

    pub(super) fn noting(self, note: impl Into<String>, awaits_waiver: bool) -> Self {
        Self { note: Some(note.into()), awaits_waiver, ..self }
    }
}

/// Resolves a failure of the report at `index` in a node's history.
pub fn resolve(history: &History, index: usize, failure: &Finding, waivers: &Waivers) -> Resolution {
    let summary = history.reports[index];
    // A finding that `fleet` has added leaves its own report a pass, so that is among these.
    let since = &history.reports[index..];
    let thorough_passes =
        || since.iter().enumerate().filter(|(_, later)| passes(later) && is_as_thorough(later, summary));
    let settled = |cure: &str, pass: &ReportSummary| {
        format!("{} {}: {cure}, and the run {} passed", failure.code, summary.title_of(&failure.part), pass.run.id)
    };
    let stands = |note: String, awaits_waiver| {
        Resolution::Stands(Fault::of(summary, failure).noting(note, awaits_waiver).into())
    };
    let yet_to_pass = |cure: &str| stands(format!("{cure}, and {} has yet to pass", needed_rerun(summary)), false);

    let suspects = suspect_parts(summary, failure);
    let is_back = |part: &PartSummary, later: &[&ReportSummary]| {
        later.iter().chain(&history.possibly_last).any(|each| has_part(each, part))
    };
    let shows_repair = |&(offset, later): &(usize, &&ReportSummary)| {
        suspects.iter().any(|part| is_replaced(part, later) && !is_back(part, &since[offset..]))
            && is_surely_after(later, summary)
            && are_of_one_node(summary, later)
    };
    if let Some((_, pass)) = thorough_passes().find(shows_repair) {
        return Resolution::Settled(settled("its part was replaced", pass), None);
    }
    if let Some(waiver) = waivers.covering(summary, failure) {
        let cure = format!("it was waived ({})", waiver.reason);
        return match thorough_passes().next() {
            Some((_, pass)) => Resolution::Settled(settled(&cure, pass), Some(waiver.applied_to(summary, failure))),
            None => yet_to_pass(&cure),
        };
    }
    if since.iter().enumerate().any(|later| shows_repair(&later)) {
        return yet_to_pass("its part was replaced");
    }
    match thorough_passes().next_back() {
        Some((0, _)) => Resolution::Stands(Fault { awaits_waiver: true, ..Fault::of(summary, failure) }.into()),
        Some((_, pass)) if is_surely_after(pass, summary) => {
            stands("a later run passed, but no part was replaced and there is no waiver".into(), true)
        }
        Some((_, pass)) => {
            stands(format!("the run {} passed, but the clocks do not show that it came later", pass.run.id), true)
        }
        None => Resolution::Stands(Fault::of(summary, failure).into()),
    }
}

/// The failures of each part by its serial number or UUID, each with the index of the node that it was in at the time.
pub struct PartFailures<'r>(HashMap<&'r InternedStr, Vec<(usize, &'r ReportSummary, &'r Finding)>>);

impl<'r> PartFailures<'r> {
    pub fn new(histories: &[History<'r>]) -> Self {
        let mut all = HashMap::<_, Vec<_>>::new();
        for (node, history) in histories.iter().enumerate() {
            for (summary, failure) in history.failures() {
                // That a part is not on one node's manifest says nothing against it in another.
                if owner(summary, failure) == Owner::Itself
                    && !failure.is(Code::PartSwapped)
                    && let [part] = suspect_parts(summary, failure)[..]
                    && !part.is_a(PartKind::Node)
                {
                    part.identities()
                        .for_each(|identity| all.entry(identity).or_default().push((node, summary, failure)));
                }
            }
        }
        Self(all)
    }

    /// Resolves the failures that a node's parts had in other nodes.
    pub fn inherited(&self, histories: &[History], node: usize, waivers: &Waivers) -> Vec<Resolution> {
        let history = &histories[node];
        let mut seen = Vec::new();
        let mut resolutions = Vec::new();
        for part in history.possibly_last.iter().flat_map(|last| &last.parts) {
            for &(origin, summary, failure) in part.identities().filter_map(|identity| self.0.get(identity)).flatten() {
                if origin == node || !has_part(summary, part) || seen.iter().any(|&other| std::ptr::eq(other, failure))
                {
                    continue;
                }
                seen.push(failure);
                let has_passed = history
                    .reports
                    .iter()
                    .any(|own| passes(own) && is_as_thorough(own, summary) && has_part(own, part));
                let note = format!(
                    "it failed as {} of {}, and was moved here",
                    failure.part,
                    identity::name(&histories[origin].reports)
                );
                resolutions.push(match waivers.covering(summary, failure) {
                    Some(waiver) if has_passed => Resolution::Settled(note, Some(waiver.applied_to(summary, failure))),
                    _ => {
                        let location = part.location.as_deref().map(String::from);
                        let fault = Fault { location, index: part.index, ..Fault::of(summary, failure) };
                        let fault = fault.noting(note, false);
                        Resolution::Stands(Fault { part: PartId::clone(&part.id), ..fault }.into())
                    }
                });
            }
        }
        resolutions
    }
}
