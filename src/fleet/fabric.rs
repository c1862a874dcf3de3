//! The failures that a fabric run finds outside the node that signs them: in the network, and in other nodes.
//!
//! Every node of a run has its own report, with its own id and the same findings. A switch or a cable has no serial number
//! in any of them, so only a waiver and a later pass clear its failure.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::failures::Resolution;
use super::identity::short;
use super::runs::{Owner, not_passed, owner, passes};
use super::summary::ReportSummary;
use super::waivers::Waivers;
use super::{Fault, History};
use crate::model::{Code, Finding, PartId, PartKind};

/// What the copies of one failure have in common. The number tells apart the runs that found the very same thing.
type Occurrence<'r> = (&'r PartId, &'r str, &'r str, usize);

/// One node's copy of a failure.
struct ReportedCopy<'r> {
    node: usize,
    summary: &'r ReportSummary,
    finding: &'r Finding,
    /// Whether that node has passed a fabric run since.
    has_passed_since: bool,
}

pub struct FabricFailures<'r> {
    of_network: Vec<Vec<ReportedCopy<'r>>>,
    /// The failures of nodes, by the short form of the name that the run knew them by.
    of_hosts: HashMap<String, Vec<Vec<ReportedCopy<'r>>>>,
    has_runs: bool,
}

/// A waiver for any one copy is for all of them. `has_passed` says whether all that is in doubt has passed since.
fn resolve(copies: &[ReportedCopy], has_passed: bool, waivers: &Waivers) -> Resolution {
    let waived = copies
        .iter()
        .find_map(|copy| Some(waivers.covering(copy.summary, copy.finding)?.applied_to(copy.summary, copy.finding)));
    let fault = Fault::of(copies[0].summary, copies[0].finding);
    Resolution::Stands(Box::new(match (waived, has_passed) {
        (Some(waived), true) => return Resolution::Settled(String::new(), Some(waived)),
        (Some(waived), false) => {
            fault.noting(format!("it was waived ({}), and the fabric has yet to pass", waived.reason), false)
        }
        (None, true) => fault.noting("a later run passed, but there is no waiver", true),
        (None, false) => fault,
    }))
}

fn last_fabric_run<'d>(history: &History<'d>) -> Option<&'d ReportSummary> {
    history.reports.iter().copied().rfind(|summary| summary.is_fabric() && summary.is_evidence())
}

impl<'r> FabricFailures<'r> {
    pub fn new(histories: &[History<'r>]) -> Self {
        let mut all = BTreeMap::<Occurrence, Vec<ReportedCopy>>::new();
        for (node, history) in histories.iter().enumerate() {
            let last_pass = history.reports.iter().rposition(|summary| summary.is_fabric() && passes(summary));
            let mut counts = HashMap::new();
            for (index, &summary) in history.reports.iter().enumerate() {
                let is_shared = |finding: &&Finding| {
                    finding.part.kind() == PartKind::Host || owner(summary, finding) == Owner::Fabric
                };
                for finding in summary.failures().filter(is_shared) {
                    let (part, code, message) = (&finding.part, finding.code.as_str(), finding.message.as_str());
                    let count: &mut usize = counts.entry((part, code, message)).or_default();
                    *count += 1;
                    let copy = ReportedCopy { node, summary, finding, has_passed_since: last_pass > Some(index) };
                    all.entry((part, code, message, *count)).or_default().push(copy);
                }
            }
        }
        let has_runs = histories.iter().flat_map(|history| &history.reports).any(|summary| summary.is_fabric());
        let mut failures = Self { of_network: Vec::new(), of_hosts: HashMap::new(), has_runs };
        for ((part, ..), copies) in all {
            match part.kind() {
                PartKind::Host => failures.of_hosts.entry(short(part.place()).to_lowercase()).or_default().push(copies),
                _ => failures.of_network.push(copies),
            }
        }
        failures
    }

    /// Resolves the failures of switches, rails and paths.
    pub fn of_network(&self, waivers: &Waivers) -> Vec<Resolution> {
        let resolve =
            |copies: &Vec<ReportedCopy>| resolve(copies, copies.iter().all(|copy| copy.has_passed_since), waivers);
        self.of_network.iter().map(resolve).collect()
    }

    /// Resolves the failures of a node that only other nodes have reported, since its own report of that run is absent.
    pub fn reported_by_peers(&self, node: usize, history: &History, waivers: &Waivers) -> Vec<Resolution> {
        let names = BTreeSet::from_iter(history.reports.iter().map(|summary| short(summary.host()).to_lowercase()));
        let has_passed = last_fabric_run(history).is_some_and(passes);
        let lacks_own_copy = |copies: &&Vec<ReportedCopy>| {
            copies.iter().all(|copy| copy.node != node && owner(copy.summary, copy.finding) != Owner::Itself)
        };
        let blames = names.iter().filter_map(|name| self.of_hosts.get(name)).flatten().filter(lacks_own_copy);
        blames
            .map(|copies| resolve(copies, has_passed && copies.iter().all(|copy| copy.has_passed_since), waivers))
            .collect()
    }

    /// Why a node still needs a fabric run that passes. `is_required` says whether the buyer asks for such runs.
    pub fn owed(&self, history: &History, is_required: bool, is_alone: bool) -> Option<String> {
        if let Some(last) = last_fabric_run(history) {
            return (!passes(last)).then(|| not_passed(last));
        }
        let latest = history.latest();
        let is_uncabled = latest.findings.iter().any(|finding| finding.is(Code::Uncabled));
        let has_ports = !is_alone && latest.parts.iter().any(|part| part.has_ports);
        (is_uncabled || is_required && (has_ports || self.has_runs)).then(|| {
            match history.reports.iter().rfind(|summary| summary.is_fabric()) {
                Some(void) => {
                    let flaws = Vec::from_iter(void.auth_error.iter().chain(&void.disqualifiers).cloned());
                    format!("its fabric run does not count: {}", flaws.join("; "))
                }
                None => "it passed alone, and has no report from `qualify fabric`".into(),
            }
        })
    }
}
