//! Finds which node is which on the manifest, and holds its parts against those that are listed.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::identity::{self, is_named, short};
use super::manifest::{Entry, Manifest, plain_serial};
use super::repairs::suspect_parts;
use super::summary::{PartSummary, ReportSummary};
use crate::model::{Code, Finding, NODE, PartKind};

const KINDS: [PartKind; 6] =
    [PartKind::Gpu, PartKind::Nic, PartKind::Drive, PartKind::Dimm, PartKind::Psu, PartKind::Transceiver];

/// How the nodes stand to the manifest.
#[derive(Default)]
pub struct Reconciled<'m> {
    /// The entry of each node that has one, and the remarks on that node, by its index.
    pub entries: HashMap<usize, (&'m Entry, Vec<String>)>,
    /// The entries that no node answers for.
    pub missing: Vec<&'m Entry>,
}

/// The nodes, by what a manifest may call them.
#[derive(Default)]
struct Directory<'r> {
    by_serial: HashMap<String, BTreeSet<usize>>,
    /// Each name that a node has had, with whether it still has it, by its short form in lower case.
    by_name: HashMap<String, BTreeSet<(usize, &'r str, bool)>>,
}

fn node_serials(summary: &ReportSummary) -> impl Iterator<Item = String> {
    summary.chassis_serial().into_iter().chain(&summary.other_serials).map(|serial| plain_serial(serial))
}

impl<'r> Directory<'r> {
    fn new(histories: &[Vec<&'r ReportSummary>]) -> Self {
        let mut directory = Self::default();
        for (node, history) in histories.iter().enumerate() {
            let present = identity::name(history);
            for summary in history {
                let name = summary.run.node.as_str();
                directory.by_name.entry(short(name).to_lowercase()).or_default().insert((node, name, name == present));
                node_serials(summary)
                    .for_each(|serial| _ = directory.by_serial.entry(serial).or_default().insert(node));
            }
        }
        directory
    }

    fn with_serial(&self, entry: &Entry) -> Vec<usize> {
        // A plain list has names and serial numbers in one column, and a part of no known kind may be the chassis.
        let of_unknown_parts = entry.parts.iter().filter(|part| part.kind.is_none()).map(|part| &part.serial);
        let mut serials = entry.serials.iter().chain(&entry.host).chain(of_unknown_parts);
        serials.find_map(|serial| self.by_serial.get(&plain_serial(serial))).into_iter().flatten().copied().collect()
    }

    fn with_name(&self, entry: &Entry, must_have_it_now: bool) -> Vec<usize> {
        let Some(host) = &entry.host else { return Vec::new() };
        let named = self.by_name.get(&short(host).to_lowercase()).into_iter().flatten();
        named
            .filter(|(_, name, is_present)| is_named(name, host) && (*is_present || !must_have_it_now))
            .map(|(node, ..)| *node)
            .collect()
    }
}

/// Gives each entry its nodes: by serial number, then by their present names, and then by former ones.
fn assign<'m>(manifest: &'m Manifest, histories: &[Vec<&ReportSummary>]) -> Reconciled<'m> {
    let directory = Directory::new(histories);
    let mut reconciled = Reconciled { missing: manifest.entries.iter().collect(), ..Reconciled::default() };
    let mut named_once = HashSet::new();
    for round in 0..3 {
        reconciled.missing.retain(|&entry| {
            let mut nodes =
                if round == 0 { directory.with_serial(entry) } else { directory.with_name(entry, round == 1) };
            // One node answers for one entry, but a plain list may give both its name and its serial number.
            let is_plain = entry.serials.is_empty() && round > 0;
            nodes.retain(|node| match reconciled.entries.get(node) {
                Some((other, _)) => is_plain && other.serials.is_empty() && named_once.insert(*node),
                None => round == 0 || named_once.insert(*node),
            });
            nodes.iter().for_each(|&node| _ = reconciled.entries.entry(node).or_insert((entry, Vec::new())));
            nodes.is_empty()
        });
    }
    reconciled
}

fn has_serial(part: &PartSummary, plain: &str) -> bool {
    part.identities().any(|identity| plain_serial(identity) == plain)
}

/// What one node's comparison finds: failures, each with the place of the report that first shows it, and remarks.
#[derive(Default)]
struct Differences {
    failures: Vec<(usize, Finding)>,
    remarks: Vec<String>,
}

impl Differences {
    fn compare_chassis(&mut self, entry: &Entry, history: &[&ReportSummary]) {
        let name = identity::name(history);
        if let Some(host) = entry.host.as_ref().filter(|host| !entry.serials.is_empty() && !is_named(host, name)) {
            self.remarks.push(format!("the manifest calls it {host}"));
        }
        let Some(listed) = entry.serials.first() else { return };
        let is_listed = |summary: &ReportSummary| {
            node_serials(summary).any(|own| entry.serials.iter().any(|serial| plain_serial(serial) == own))
        };
        match history.iter().rev().find_map(|summary| Some((summary, summary.chassis_serial()?))) {
            None => self
                .remarks
                .push("its serial number was not read, which takes root, so it was known by its name".into()),
            Some((last, _)) if is_listed(last) => {}
            Some((_, serial)) => {
                let first = history.iter().position(|summary| summary.chassis_serial() == Some(serial)).unwrap_or(0);
                let message = format!("Its serial number is {serial}, and the manifest has {listed}.");
                self.failures.push((first, Finding::new(Code::PartSwapped, NODE, message)));
            }
        }
    }

    fn compare_parts(&mut self, entry: &Entry, history: &[&ReportSummary], kind: PartKind) {
        let listed = Vec::from_iter(
            entry
                .parts
                .iter()
                .filter(|part| part.kind == Some(kind))
                .map(|part| (plain_serial(&part.serial), &part.serial)),
        );
        if listed.is_empty() {
            return;
        }
        let noun = kind.noun();
        // Every run lists the GPUs and the drives, so one with none of them says that there are none.
        let has_read = |summary: &&&ReportSummary| {
            let mut parts = summary.of_kind(kind).peekable();
            if parts.peek().is_none() {
                [PartKind::Gpu, PartKind::Drive].contains(&kind) && summary.is_evidence()
            } else {
                parts.any(|part| part.serial.is_some())
            }
        };
        let Some(last) = history.iter().filter(|summary| summary.auth_error.is_none()).rfind(has_read) else {
            return self
                .remarks
                .push(format!("no {noun}'s serial number was read, so none was held against the manifest"));
        };
        let present = HashSet::<_>::from_iter(
            last.of_kind(kind).flat_map(PartSummary::identities).map(|identity| plain_serial(identity)),
        );
        let mut seen = HashSet::new();
        let absent = Vec::from_iter(listed.iter().filter(|(plain, _)| !present.contains(plain) && seen.insert(plain)));
        let mut seen = HashSet::new();
        let is_unlisted =
            |part: &&PartSummary| part.serial.is_some() && listed.iter().all(|(plain, _)| !has_serial(part, plain));
        let mut unlisted =
            Vec::from_iter(last.of_kind(kind).filter(is_unlisted).filter(|part| seen.insert(&part.serial)));

        for (plain, serial) in absent {
            let own = |summary: &'_ ReportSummary| {
                summary.of_kind(kind).find(|part| has_serial(part, plain)).map(|part| part.id.clone())
            };
            let last_seen = history.iter().enumerate().rev().find_map(|(place, summary)| Some((place, own(summary)?)));
            let in_its_slot =
                unlisted.iter().position(|part| last_seen.as_ref().is_some_and(|(_, slot)| part.id == *slot));
            let Some(new) = in_its_slot.or((!unlisted.is_empty()).then_some(0)).map(|index| unlisted.remove(index))
            else {
                let place = last_seen.as_ref().map_or(0, |(place, _)| (place + 1).min(history.len() - 1));
                let message = format!("The manifest has the {noun} {serial}, and the node lacks it.");
                self.failures.push((
                    place,
                    Finding::new(Code::PartLost, last_seen.as_ref().map_or(NODE, |(_, slot)| slot), message),
                ));
                continue;
            };
            let own_serial = new.serial.as_deref().unwrap_or_default();
            let had_failed = |summary: &&ReportSummary| {
                summary
                    .failures()
                    .flat_map(|failure| suspect_parts(summary, failure))
                    .any(|part| has_serial(part, plain))
            };
            if history.iter().any(had_failed) {
                self.remarks
                    .push(format!("the manifest's {noun} {serial} failed, and {own_serial} has taken its place"));
            } else {
                let first = history
                    .iter()
                    .position(|summary| summary.part(&new.id).is_some_and(|part| part.serial == new.serial));
                let message = format!(
                    "This {noun} has the serial number {own_serial}, which is not on the manifest. That has {serial}, which the node lacks."
                );
                self.failures.push((first.unwrap_or(0), Finding::new(Code::PartSwapped, &new.id, message)));
            }
        }
        let extra = |part: &PartSummary| {
            format!("{} is not on the manifest", part.id.title(part.location.as_deref(), part.serial.as_deref()))
        };
        self.remarks.extend(unlisted.into_iter().map(extra));
    }
}

/// Adds a failure to the report that first shows each part to be missing or swapped. `nodes` has the indices of each
/// node's reports, in order.
pub fn judge<'m>(manifest: &'m Manifest, summaries: &mut [ReportSummary], nodes: &[Vec<usize>]) -> Reconciled<'m> {
    let histories =
        Vec::from_iter(nodes.iter().map(|reports| Vec::from_iter(reports.iter().map(|&index| &summaries[index]))));
    let mut reconciled = assign(manifest, &histories);
    let mut failures = Vec::new();
    for (&node, (entry, remarks)) in &mut reconciled.entries {
        let mut differences = Differences::default();
        differences.compare_chassis(entry, &histories[node]);
        KINDS.into_iter().for_each(|kind| differences.compare_parts(entry, &histories[node], kind));
        *remarks = differences.remarks;
        failures.extend(differences.failures.into_iter().map(|(place, finding)| (nodes[node][place], finding)));
    }
    for (index, finding) in failures {
        summaries[index].findings.push(finding);
    }
    reconciled
}
