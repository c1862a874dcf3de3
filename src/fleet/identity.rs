//! Which reports are of one node. A node is known by its parts, since names are changed and disks are cloned.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::summary::{InternedStr, PartSummary, ReportSummary};
use crate::model::PartKind;

/// A serial number that more states than this share is a maker's dummy, or that of a node with a very long history.
/// Each state is compared with only so many others that have it.
const MOST_COMPARED: usize = 16;

/// With its name, so many NICs, drives and DIMMs show a node whose every GPU is new. Fewer may be a hypervisor's dummies.
const LEAST_IN_A_BODY: usize = 4;

/// A host's name without its domain.
pub fn short(name: &str) -> &str {
    if name.parse::<std::net::IpAddr>().is_ok() { name } else { name.split('.').next().unwrap_or(name) }
}

/// Whether two names mean one host, with or without a domain.
pub fn is_named(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b) || short(a).eq_ignore_ascii_case(b) || a.eq_ignore_ascii_case(short(b))
}

/// Whether this is the default name of a node that has not been given one.
fn is_generic(name: &str) -> bool {
    ["", "localhost", "(none)", "ubuntu", "ubuntu-server", "debian", "unnamed"].contains(&short(name))
}

/// The name that a node goes by now.
pub fn name<'d>(history: &[&'d ReportSummary]) -> &'d str {
    let names = || history.iter().rev().map(|summary| summary.run.node.as_str());
    names().find(|name| !is_generic(name)).or(names().next()).unwrap_or_default()
}

/// What a node looked like in one report.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct State<'r> {
    name: String,
    chassis: Option<&'r InternedStr>,
    /// The serial numbers and UUIDs of its GPUs.
    gpus: BTreeSet<&'r InternedStr>,
    /// Those of the parts that stay in the chassis when its baseboard is replaced.
    others: BTreeSet<&'r InternedStr>,
}

impl<'r> State<'r> {
    fn of(summary: &'r ReportSummary) -> Self {
        let others =
            [PartKind::Nic, PartKind::Drive, PartKind::Dimm].into_iter().flat_map(|kind| summary.of_kind(kind));
        Self {
            name: short(&summary.run.node).to_lowercase(),
            chassis: summary.chassis_serial(),
            gpus: summary.gpu_identities().collect(),
            others: others.flat_map(PartSummary::identities).collect(),
        }
    }

    fn identities(&self) -> impl Iterator<Item = &'r InternedStr> {
        self.chassis.into_iter().chain(self.gpus.iter().copied()).chain(self.others.iter().copied())
    }

    fn is_one_node_with(&self, other: &Self) -> bool {
        let chassis = self.chassis.zip(other.chassis).map(|(own, others)| own == others);
        let has_name = self.name == other.name && !is_generic(&self.name);
        let shared_others = self.others.intersection(&other.others).count();
        let shared_gpus = self.gpus.intersection(&other.gpus).count();
        let shared_parts = shared_gpus + shared_others;
        // Only the kinds that both reports could read are counted.
        let (comparable_gpus, comparable_others) =
            (self.gpus.len().min(other.gpus.len()), self.others.len().min(other.others.len()));
        let comparable = comparable_gpus + comparable_others;
        // GPUs move from node to node, even all at once on their baseboard. The rest hardly does.
        if comparable_others > 0 && shared_others == 0 {
            return (has_name || chassis == Some(true)) && shared_gpus > 0 && 4 * shared_gpus >= 3 * comparable_gpus;
        }
        let has_body = 2 * shared_others > comparable_others && (shared_gpus > 0 || shared_others >= LEAST_IN_A_BODY);
        match chassis {
            Some(true) if has_name => true,
            Some(true) => shared_parts > 0 && 2 * shared_parts >= comparable,
            // With another chassis and another name, it is another node that has got these parts.
            Some(false) => has_name && 2 * shared_parts > comparable,
            None if has_name => has_body || shared_parts > 0 && 2 * shared_parts >= comparable,
            None => 2 * shared_parts > comparable,
        }
    }
}

/// Whether these two reports by themselves show one node, and not only through a third.
pub fn are_of_one_node(a: &ReportSummary, b: &ReportSummary) -> bool {
    State::of(a).is_one_node_with(&State::of(b))
}

/// Sets of states that are joined one pair at a time.
struct Sets(Vec<usize>);

impl Sets {
    fn root(&mut self, mut member: usize) -> usize {
        while self.0[member] != member {
            self.0[member] = self.0[self.0[member]];
            member = self.0[member];
        }
        member
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.root(a), self.root(b));
        self.0[a.max(b)] = a.min(b);
    }
}

/// Returns the indices of each node's reports, in ascending order. No clock has a say in it.
pub fn group(summaries: &[ReportSummary]) -> Vec<Vec<usize>> {
    let mut reports_in_state = BTreeMap::<State, Vec<usize>>::new();
    for (index, summary) in summaries.iter().enumerate() {
        reports_in_state.entry(State::of(summary)).or_default().push(index);
    }
    let states = Vec::from_iter(reports_in_state.keys());
    let mut nodes = Sets((0..states.len()).collect());
    let mut holders = HashMap::<&InternedStr, Vec<usize>>::new();
    for (index, state) in states.iter().enumerate() {
        let earlier = state.identities().filter_map(|identity| holders.get(identity));
        for &other in BTreeSet::from_iter(earlier.flat_map(|holders| holders.iter().rev().take(MOST_COMPARED))) {
            if state.is_one_node_with(states[other]) {
                nodes.join(index, other);
            }
        }
        state.identities().for_each(|identity| holders.entry(identity).or_default().push(index));
    }

    // A report that has nothing to compare goes by its name, unless several nodes have that.
    let has_identity = |index: usize| states[index].identities().next().is_some();
    let mut named = HashMap::<&str, BTreeSet<usize>>::new();
    for index in (0..states.len()).filter(|&index| has_identity(index)) {
        named.entry(&states[index].name).or_default().insert(nodes.root(index));
    }
    for index in (0..states.len()).filter(|&index| !has_identity(index)) {
        if let Some(only) =
            named.get(states[index].name.as_str()).filter(|roots| roots.len() == 1).and_then(BTreeSet::first)
        {
            nodes.join(index, *only);
        }
    }

    let mut members = BTreeMap::<usize, BTreeSet<usize>>::new();
    for (index, reports) in reports_in_state.values().enumerate() {
        members.entry(nodes.root(index)).or_default().extend(reports);
    }
    members.into_values().map(Vec::from_iter).collect()
}
