//! From many reports to one decision. docs/fleet.md gives the rules.

mod baseline;
mod cooling;
mod gather;
mod history;
mod nodes;
mod outliers;
pub mod output;
mod repairs;
mod summary;
mod version_drift;
mod waivers;

use std::collections::BTreeMap;

use serde::Serialize;

pub use waivers::Waiver;

use crate::model::PartId;
use crate::profile::Profile;
use crate::report::Verdict;
use crate::report::policy::AcceptancePolicy;
use crate::report::search::ReportSearch;

pub const FORMAT: u32 = 1;

pub struct Request {
    pub policy: AcceptancePolicy,
    /// The nodes that were ordered, each by its name or by its serial number.
    pub expected: Option<Vec<String>>,
    pub waivers: Vec<Waiver>,
    pub needs_fabric: bool,
    /// The profile to which the baseline adds its floors.
    pub profile: Option<Profile>,
}

/// The decision on a node, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    Accepted,
    FabricOwed,
    Incomplete,
    #[default]
    Missing,
    Rejected,
    Untrusted,
}

/// A failure that still stands, and so a part to return.
#[derive(Clone, Serialize)]
pub struct Fault {
    pub code: String,
    pub part: PartId,
    /// The label of the part's socket, slot or bay.
    pub location: Option<String>,
    pub model: Option<String>,
    pub part_number: Option<String>,
    pub serial: Option<String>,
    /// A GPU's index in `nvidia-smi` during that run.
    pub index: Option<u32>,
    pub message: String,
    pub action: String,
    /// The id of the run that shows the failure.
    pub run: String,
    /// The folder of that run's report.
    pub folder: String,
    /// Why the failure still stands, where that is not plain.
    pub note: Option<String>,
}

impl Fault {
    /// The name of the part, with its location first.
    pub fn title(&self) -> String {
        self.part.title(self.location.as_deref(), None)
    }
}

/// One report in the history of a node.
#[derive(Serialize)]
pub struct ReportEntry {
    pub run: String,
    pub folder: String,
    pub started: String,
    pub suite: String,
    pub verdict: Verdict,
    pub signer: String,
    pub image_sha512: String,
    /// Why the report is no evidence of a pass.
    pub flaws: Vec<String>,
    /// What has changed in the node since its previous report.
    pub changes: Vec<String>,
    /// Why the report's failures no longer count.
    pub settled: Vec<String>,
    /// Every way in which the run differs from the plain suite.
    pub departures: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Node {
    pub name: String,
    pub serial: Option<String>,
    pub standing: Standing,
    pub expected: bool,
    /// Whether the node is untrusted because something does not verify, and not just for a departure from the suite.
    #[serde(skip)]
    pub is_suspect: bool,
    /// Why the node is not accepted, apart from its faults.
    pub reasons: Vec<String>,
    pub faults: Vec<Fault>,
    /// Warnings and oddities, which do not change the standing.
    pub remarks: Vec<String>,
    pub reports: Vec<ReportEntry>,
}

impl Node {
    /// The first thing to know about the node, in one line.
    pub fn brief(&self) -> String {
        let faults = self.faults.iter().map(|fault| format!("{} {}", fault.code, fault.title()));
        let mut all = Vec::from_iter(self.reasons.iter().cloned().chain(faults).chain(self.remarks.iter().cloned()));
        all.dedup();
        match &all[..] {
            [] | [_] => all.concat(),
            [first, rest @ ..] => format!("{first} (and {} more)", rest.len()),
        }
    }
}

#[derive(Serialize)]
pub struct Problem {
    pub path: String,
    pub problem: String,
}

#[derive(Serialize)]
pub struct Fleet {
    pub format: u32,
    pub counts: BTreeMap<Standing, usize>,
    /// The nodes, with the worst first.
    pub nodes: Vec<Node>,
    /// The faults of switches, rails and paths, which belong to no one node.
    pub fabric_faults: Vec<Fault>,
    /// Reports that do not verify, and folders that cannot be read.
    pub damaged: Vec<Problem>,
    /// Files that are no reports.
    pub foreign: Vec<String>,
    /// What was not checked, and which waivers matched nothing.
    pub notes: Vec<String>,
    pub spreads: Vec<outliers::Spread>,
    #[serde(skip)]
    pub baseline: Option<String>,
}

impl Fleet {
    pub fn is_accepted(&self) -> bool {
        let mut expected = self.nodes.iter().filter(|node| node.expected);
        expected.all(|node| node.standing == Standing::Accepted)
            && self.damaged.is_empty()
            && self.fabric_faults.is_empty()
    }

    pub fn headline(&self) -> String {
        let counts =
            self.counts.iter().map(|(standing, count)| format!("{count} {}", crate::model::serde_name(standing)));
        let mut headline = format!("Nodes: {}.", Vec::from_iter(counts).join(", "));
        if !self.fabric_faults.is_empty() {
            headline += &format!(" Faults of the fabric: {}.", self.fabric_faults.len());
        }
        if !self.damaged.is_empty() {
            headline += &format!(" Folders that do not verify: {}.", self.damaged.len());
        }
        headline
    }
}

pub fn analyse(found: &ReportSearch, request: &Request) -> Fleet {
    let gather::Gathered { mut summaries, series, damaged } = gather::gather(found, &request.policy);
    // Which node a report belongs to does not depend on its speeds, and the statistics must know it.
    let members = nodes::group(&summaries);
    let spreads = outliers::judge(&mut summaries, &members, &series);
    cooling::judge(&mut summaries, &series);
    let histories =
        Vec::from_iter(members.iter().map(|own| Vec::from_iter(own.iter().map(|&index| &summaries[index]))));

    let resolver = history::StandingResolver::new(&histories, request);
    let mut nodes = Vec::from_iter((0..histories.len()).map(|node| resolver.judge(node)));
    version_drift::remark(&histories, &mut nodes);
    nodes::distrust_damaged(&mut nodes, &damaged);
    let healthy = histories.iter().zip(&nodes).filter(|(_, node)| node.standing <= Standing::FabricOwed);
    let baseline = baseline::write(healthy.map(|(history, _)| &history[..]), &series, request.profile.as_ref());
    nodes::compare_with_order(&mut nodes, request.expected.as_deref());
    nodes.sort_by(|a, b| b.standing.cmp(&a.standing).then_with(|| a.name.cmp(&b.name)));

    let mut notes: Vec<String> = Vec::new();
    if request.expected.is_none() {
        notes.push("No list of nodes was given (--expect), so a missing one goes unseen.".into());
    }
    if request.policy.signers.is_none() {
        notes.push("Who signed the reports was not checked (--signers).".into());
    }
    if request.policy.challenge.is_none() {
        notes.push("The reports may be old ones, since no --challenge was given.".into());
    }
    if spreads.iter().all(|spread| spread.limit.is_none()) {
        notes.push("There are too few like nodes to find slow parts.".into());
    }
    if baseline.is_none() {
        notes.push("There are too few healthy nodes for a baseline.".into());
    }
    notes.extend(waivers::unused(&request.waivers, &summaries));
    let mut counts = BTreeMap::new();
    for node in &nodes {
        *counts.entry(node.standing).or_default() += 1;
    }
    Fleet {
        format: FORMAT,
        counts,
        nodes,
        fabric_faults: resolver.fabric_faults(),
        damaged: damaged.into_iter().map(|damaged| damaged.problem).collect(),
        foreign: found.foreign.iter().map(|path| path.display().to_string()).collect(),
        notes,
        spreads,
        baseline,
    }
}
