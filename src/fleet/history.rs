//! How a node stands, from all its reports. A rerun erases nothing.

use std::collections::{BTreeMap, HashMap};

use super::nodes::{self, is_named};
use super::repairs::{changes, has_part, is_replaced, suspect_parts};
use super::summary::{InternedStr, PartSummary, ReportSummary, latest};
use super::{Fault, Node, ReportEntry, Request, Standing, Waiver};
use crate::model::Suite;
use crate::model::{Code, Effect, Finding, NODE, PartId, PartKind};
use crate::report::Verdict;

/// The reports of one node, from the earliest.
type History<'d> = Vec<&'d ReportSummary>;

/// Whom a finding is about. Every node of a fabric run signs the findings about all of them.
#[derive(PartialEq)]
enum Owner<'f> {
    Itself,
    Host(&'f str),
    Fabric,
}

fn owner<'f>(summary: &ReportSummary, finding: &'f Finding) -> Owner<'f> {
    let place = finding.part.place();
    match finding.part.kind() {
        PartKind::Host if !is_named(place, summary.host()) => Owner::Host(place),
        PartKind::Switch | PartKind::Rail | PartKind::Path | PartKind::Fabric if summary.is_fabric() => Owner::Fabric,
        _ => Owner::Itself,
    }
}

fn fault(summary: &ReportSummary, finding: &Finding, note: Option<String>) -> Fault {
    let part = match suspect_parts(summary, finding)[..] {
        [part] => Some(part),
        _ => None,
    };
    Fault {
        code: finding.code.clone(),
        part: finding.part.clone(),
        location: summary
            .location_of(&finding.part)
            .or(part.and_then(|part| part.location.as_deref()).map(String::from)),
        part_number: part.and_then(|part| part.part_number.as_deref()).map(String::from),
        index: part.and_then(|part| part.index),
        model: part.and_then(|part| part.model.as_deref()).map(String::from),
        serial: part.and_then(PartSummary::identity).map(InternedStr::to_string),
        message: finding.message.clone(),
        action: finding.action.clone(),
        run: summary.run.id.clone(),
        folder: summary.folder.clone(),
        note,
    }
}

/// The findings that keep a run from counting as a pass. Ports that wait for their cables do not, since it is for the
/// fabric run to test them.
fn blocking_findings(summary: &ReportSummary) -> impl Iterator<Item = &Finding> {
    summary.findings.iter().filter(|finding| {
        finding.effect >= Effect::Incomplete
            && !matches!(owner(summary, finding), Owner::Host(_))
            && (summary.is_fabric() || !finding.is(Code::Uncabled))
            && !finding.is(Code::FleetSlow)
    })
}

fn passes(summary: &ReportSummary) -> bool {
    let is_explained =
        summary.verdict == Verdict::Pass || summary.findings.iter().any(|found| found.effect >= Effect::Incomplete);
    summary.is_evidence() && is_explained && blocking_findings(summary).next().is_none()
}

/// The rank of a run's suite, from the shortest. A pass makes up for an unfinished run of the same or a lower rank.
fn suite_rank(summary: &ReportSummary) -> Option<usize> {
    [Suite::Quick, Suite::Accept, Suite::BurnIn].iter().position(|suite| suite.name() == summary.run.suite)
}

fn last_fabric_run<'d>(history: &[&'d ReportSummary]) -> Option<&'d ReportSummary> {
    history.iter().copied().rfind(|summary| summary.is_fabric() && summary.is_evidence())
}

fn not_passed(summary: &ReportSummary) -> String {
    let first = blocking_findings(summary).min_by_key(|found| found.is(Code::BlockedByEarlierFault));
    let cause = first.map_or(String::new(), |found| format!(": {} {}", found.code, summary.title_of(&found.part)));
    format!("its {} run {} did not pass{cause}", summary.run.suite, summary.run.id)
}

/// A failure, with the report that shows it.
#[derive(Clone, Copy)]
struct ReportedFailure<'r> {
    /// The index of the node whose report it is.
    node: usize,
    summary: &'r ReportSummary,
    finding: &'r Finding,
}

/// What has become of a failure.
enum Resolution {
    /// The failure no longer counts, for this reason.
    Settled(String),
    /// The failure still counts. The note says why, where that is not plain.
    Stands { note: Option<String> },
}

/// Decides each node's standing, from its own reports and from what those of other nodes say of it and of its parts.
pub struct StandingResolver<'r> {
    histories: &'r [History<'r>],
    request: &'r Request,
    /// The nodes that have each GPU now, by its serial number and by its UUID.
    nodes_with_gpu: HashMap<&'r InternedStr, Vec<usize>>,
    /// The failures of each part, by its serial number or UUID, whichever node it was in at the time.
    part_failures: HashMap<&'r InternedStr, Vec<ReportedFailure<'r>>>,
    /// The latest failure of each host that another node has reported, by the host's name.
    reported_by_peers: BTreeMap<&'r str, ReportedFailure<'r>>,
    has_fabric_runs: bool,
}

impl<'r> StandingResolver<'r> {
    pub fn new(histories: &'r [History<'r>], request: &'r Request) -> Self {
        let mut resolver = Self {
            histories,
            request,
            nodes_with_gpu: HashMap::new(),
            part_failures: HashMap::new(),
            reported_by_peers: BTreeMap::new(),
            has_fabric_runs: histories.iter().flatten().any(|summary| summary.is_fabric()),
        };
        for (node, history) in histories.iter().enumerate() {
            for identity in latest(history).gpu_identities() {
                resolver.nodes_with_gpu.entry(identity).or_default().push(node);
            }
            for &summary in history {
                for finding in summary.failures() {
                    resolver.index_failure(ReportedFailure { node, summary, finding });
                }
            }
        }
        resolver
    }

    fn index_failure(&mut self, failure: ReportedFailure<'r>) {
        match owner(failure.summary, failure.finding) {
            Owner::Itself => {
                if let [part] = suspect_parts(failure.summary, failure.finding)[..]
                    && !part.is_a(PartKind::Node)
                    && let Some(identity) = part.identity()
                {
                    self.part_failures.entry(identity).or_default().push(failure);
                }
            }
            Owner::Host(host) => {
                let earlier = self.reported_by_peers.get(host);
                if earlier.is_none_or(|earlier| earlier.summary.run.started < failure.summary.run.started) {
                    self.reported_by_peers.insert(host, failure);
                }
            }
            Owner::Fabric => {}
        }
    }

    fn waiver(&self, summary: &ReportSummary, failure: &Finding) -> Option<&Waiver> {
        self.request.waivers.iter().find(|waiver| waiver.covers(summary, failure))
    }

    /// `since` holds the node's reports from the one with the failure on.
    fn resolve(&self, summary: &ReportSummary, failure: &Finding, since: &[&ReportSummary]) -> Resolution {
        let waiver = self.waiver(summary, failure);
        let suspects = suspect_parts(summary, failure);
        let is_cured = |later: &ReportSummary| waiver.is_some() || suspects.iter().any(|part| is_replaced(part, later));
        let passed = || since.iter().filter(|later| later.run.suite == summary.run.suite && passes(later));
        let cure =
            waiver.map_or("its part was replaced".to_owned(), |waiver| format!("it was waived ({})", waiver.reason));
        if !since.last().is_some_and(|last| is_cured(last)) {
            let is_rerun = passed().any(|later| later.run.id != summary.run.id);
            let note = is_rerun.then(|| "a later run passed, but no part was replaced and there is no waiver".into());
            return Resolution::Stands { note };
        }
        match passed().find(|later| is_cured(later)) {
            Some(pass) => Resolution::Settled(format!(
                "{} {}: {cure}, and the run {} passed",
                failure.code,
                summary.title_of(&failure.part),
                pass.run.id
            )),
            None => Resolution::Stands {
                note: Some(format!("{cure}, and the {} suite has yet to pass", summary.run.suite)),
            },
        }
    }

    /// The failures that a node's parts had in other nodes, before they were moved.
    fn inherited_faults(&self, node: usize) -> Vec<Fault> {
        let history = &self.histories[node];
        let mut faults = Vec::new();
        for part in &latest(history).parts {
            let Some(failures) = part.identity().and_then(|identity| self.part_failures.get(identity)) else {
                continue;
            };
            for &ReportedFailure { node: origin, summary, finding } in failures {
                if origin == node || !has_part(summary, part) {
                    continue;
                }
                let is_later_pass =
                    |own: &&ReportSummary| own.run.suite == summary.run.suite && passes(own) && has_part(own, part);
                if self.waiver(summary, finding).is_some() && history.iter().any(is_later_pass) {
                    continue;
                }
                let origin = nodes::name(&self.histories[origin]);
                let note = format!("it failed as {} of {origin}, and was moved here", finding.part);
                let location = part.location.as_deref().map(String::from);
                faults.push(Fault {
                    part: PartId::clone(&part.id),
                    location,
                    index: part.index,
                    ..fault(summary, finding, Some(note))
                });
            }
        }
        faults
    }

    /// Says so if another node claims to have one of this node's GPUs.
    fn duplicate_gpu(&self, node: usize) -> Option<String> {
        latest(&self.histories[node]).gpu_identities().find_map(|identity| {
            let other = self.nodes_with_gpu[identity].iter().find(|&&other| other != node)?;
            Some(format!("its GPU {identity} is in {} as well", nodes::name(&self.histories[*other])))
        })
    }

    /// Why the node's own tests do not yet add up to a pass.
    fn unproven(&self, history: &[&ReportSummary]) -> Option<String> {
        let own =
            Vec::from_iter(history.iter().copied().filter(|summary| !summary.is_fabric() && summary.is_evidence()));
        let is_made_good = |(index, summary): &(usize, &&ReportSummary)| {
            own[*index..].iter().any(|later| passes(later) && suite_rank(later) >= suite_rank(summary))
        };
        if let Some((_, open)) = own.iter().enumerate().rfind(|run| !is_made_good(run)) {
            return Some(not_passed(open));
        }
        let unmet = |summary: &ReportSummary| self.request.policy.unmet(&summary.run, summary.verdict);
        let Some(pass) = own.iter().rfind(|summary| passes(summary) && unmet(summary).is_empty()) else {
            return Some(own.last().map_or("it has only a fabric run".into(), |last| unmet(last).join("; ")));
        };
        let is_new = |part: &&PartSummary| match pass.part(&part.id) {
            Some(old) => old.is_same_as(part) == Some(false),
            None => part.is_a(PartKind::Gpu),
        };
        let new = latest(history).parts.iter().find(is_new);
        new.map(|part| format!("{} was fitted after its {} run {} passed", part.id, pass.run.suite, pass.run.id))
    }

    /// Why the node still needs a fabric run that passes.
    fn fabric_owed(&self, history: &[&ReportSummary]) -> Option<String> {
        let Some(last) = last_fabric_run(history) else {
            let is_uncabled = latest(history).findings.iter().any(|finding| finding.is(Code::Uncabled));
            let has_ports = self.histories.len() > 1 && latest(history).parts.iter().any(|part| part.has_ports);
            let is_owed = is_uncabled || self.request.needs_fabric && (has_ports || self.has_fabric_runs);
            return is_owed.then(|| "it passed alone, and has no report from `qualify fabric`".into());
        };
        if !passes(last) {
            return Some(not_passed(last));
        }
        let blame =
            self.reported_by_peers.get(last.host()).filter(|blame| blame.summary.run.started > last.run.started)?;
        Some(format!(
            "a later fabric run of {} blames it ({}), and its own report of that is absent",
            blame.summary.run.node, blame.finding.code
        ))
    }

    pub fn judge(&self, node: usize) -> Node {
        let history = &self.histories[node];
        let mut faults = Vec::new();
        let mut reports = Vec::new();
        for (index, summary) in history.iter().enumerate() {
            let mut settled = Vec::new();
            for failure in summary.failures().filter(|failure| owner(summary, failure) == Owner::Itself) {
                match self.resolve(summary, failure, &history[index..]) {
                    Resolution::Settled(how) => settled.push(how),
                    Resolution::Stands { note } => faults.push(fault(summary, failure, note)),
                }
            }
            reports.push(ReportEntry {
                run: summary.run.id.clone(),
                folder: summary.folder.clone(),
                started: summary.run.started.clone(),
                suite: summary.run.suite.clone(),
                verdict: summary.verdict,
                signer: summary.run.signer.clone(),
                image_sha512: summary.run.image.sha512.clone(),
                flaws: summary.auth_error.iter().chain(&summary.disqualifiers).cloned().collect(),
                changes: history[..index].last().map(|before| changes(before, summary)).unwrap_or_default(),
                settled,
                departures: summary.run.departures.clone(),
            });
        }
        faults.extend(self.inherited_faults(node));

        let last = latest(history);
        let suspicion = last.auth_error.clone().or_else(|| self.duplicate_gpu(node));
        let (standing, reason) = if suspicion.is_some() {
            (Standing::Untrusted, suspicion.clone())
        } else if !faults.is_empty() {
            (Standing::Rejected, None)
        } else if !history.iter().any(|summary| summary.is_evidence()) {
            (Standing::Untrusted, Some(last.disqualifiers.join("; ")))
        } else if let Some(reason) = self.unproven(history) {
            (Standing::Incomplete, Some(reason))
        } else if let Some(reason) = self.fabric_owed(history) {
            (Standing::FabricOwed, Some(reason))
        } else {
            (Standing::Accepted, None)
        };
        let own = history.iter().rfind(|summary| !summary.is_fabric() && summary.is_evidence()).unwrap_or(&last);
        let warnings = own.findings.iter().filter(|finding| finding.effect == Effect::Warn);
        let warnings =
            warnings.map(|finding| format!("{} {}: {}", finding.code, last.title_of(&finding.part), finding.message));
        let departures = own.run.departures.iter().map(|departure| format!("departure: {departure}"));
        Node {
            name: nodes::name(history).into(),
            serial: history.iter().rev().find_map(|summary| summary.part(NODE)?.serial.as_deref()).map(String::from),
            standing,
            expected: false,
            is_suspect: suspicion.is_some(),
            reasons: Vec::from_iter(reason),
            faults,
            remarks: departures.chain(own.remarks.iter().cloned()).chain(warnings).collect(),
            reports,
        }
    }

    /// A switch or a cable has no serial number in any report, so only a waiver and a later pass clear its failure.
    pub fn fabric_faults(&self) -> Vec<Fault> {
        struct State {
            fault: Fault,
            is_waived: bool,
            /// Whether every node that reported the failure has passed its last fabric run.
            has_passed_since: bool,
        }
        let mut all = BTreeMap::new();
        for history in self.histories {
            let has_passed_since = last_fabric_run(history).is_some_and(passes);
            for summary in history {
                for failure in summary.failures().filter(|failure| owner(summary, failure) == Owner::Fabric) {
                    let state = all.entry((&failure.part, &failure.code)).or_insert_with(|| State {
                        fault: fault(summary, failure, None),
                        is_waived: false,
                        has_passed_since: true,
                    });
                    state.is_waived |= self.waiver(summary, failure).is_some();
                    state.has_passed_since &= has_passed_since;
                }
            }
        }
        all.into_values()
            .filter(|state| !(state.is_waived && state.has_passed_since))
            .map(|state| state.fault)
            .collect()
    }
}
