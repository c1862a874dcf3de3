//! The view of a rack: one row for each node, the totals, and the nodes that should be there and are silent.

use std::collections::{BTreeMap, HashSet};

use serde_json::json;

use super::snapshot::{Condition, Snapshot};
use crate::cli::text::{row, serde_name, table};
use crate::escape::line;
use crate::fleet::{Manifest, is_placeholder, plain_serial, short_name};
use crate::model::format_duration;

const MOST_SILENT_NAMED: usize = 16;

pub struct Rack<'r> {
    /// The newest run of each node, with the number of its earlier runs that failed. The worst come last.
    nodes: Vec<(&'r Snapshot, usize)>,
    pub silent: Vec<&'r str>,
}

fn real_serial(run: &Snapshot) -> Option<String> {
    run.serial.as_deref().filter(|serial| !is_placeholder(serial)).map(plain_serial)
}

fn node_row(&(run, earlier_failures): &(&Snapshot, usize)) -> Vec<String> {
    let is_over = run.condition() <= Condition::Incomplete && !run.is_going();
    let hottest = run.gpus.iter().filter_map(|gpu| gpu.celsius).reduce(f32::max).filter(|_| run.is_going());
    let earlier = (earlier_failures > 0).then(|| format!("in {earlier_failures} of its earlier runs"));
    row([
        &run.node,
        run.serial.as_deref().unwrap_or("-"),
        &serde_name(run.condition()),
        if is_over { &run.suite } else { &run.stage },
        &if run.is_going() { format_duration(run.left_seconds()) } else { "-".into() },
        &hottest.map_or("-".into(), |celsius| format!("{celsius:.0} °C")),
        &format_duration(run.age_seconds()),
        &run.first_failure.clone().or(earlier).unwrap_or_default(),
    ])
}

impl<'r> Rack<'r> {
    pub fn new(runs: &[&'r Snapshot], expected: Option<&'r Manifest>) -> Self {
        // Nodes that boot from one image share a name, so the serial number goes first.
        let mut of_nodes = BTreeMap::<_, Vec<&Snapshot>>::new();
        runs.iter().for_each(|&run| of_nodes.entry(real_serial(run).ok_or(&run.node)).or_default().push(run));
        let mut nodes = Vec::new();
        for mut own in of_nodes.into_values() {
            // A recovered report is a copy of a journal that may lie beside it, and is newer than the runs since.
            own.sort_by_key(|run| (&run.run, run.has_report));
            own.dedup_by_key(|run| &run.run);
            own.sort_by_key(|run| (run.is_going(), run.written));
            // Runs that go on at once, under one name and with no serial number, are of several nodes.
            let newest = own.split_off(own.iter().position(|run| run.is_going()).unwrap_or(own.len() - 1));
            let earlier_failures = own.iter().filter(|run| run.first_failure.is_some()).count();
            nodes.extend(newest.into_iter().map(|run| (run, earlier_failures)));
        }
        nodes.sort_by_cached_key(|(run, _)| (run.condition(), &run.node));

        let names = HashSet::<_>::from_iter(runs.iter().map(|run| short_name(&run.node).to_lowercase()));
        let serials = HashSet::<_>::from_iter(runs.iter().filter_map(|run| real_serial(run)));
        let silent = expected.iter().flat_map(|manifest| &manifest.entries).filter_map(|entry| {
            let mut known_as = entry.host.iter().chain(&entry.serials);
            let has_name = entry.host.as_ref().is_some_and(|host| names.contains(&short_name(host).to_lowercase()));
            let is_heard = has_name || known_as.clone().any(|serial| serials.contains(&plain_serial(serial)));
            known_as.next().filter(|_| !is_heard).map(String::as_str)
        });
        Self { nodes, silent: silent.collect() }
    }

    pub fn has_ended(&self) -> bool {
        !self.nodes.is_empty() && self.silent.is_empty() && self.nodes.iter().all(|(run, _)| !run.is_going())
    }

    pub fn silent_as_json(&self) -> impl Iterator<Item = serde_json::Value> {
        self.silent.iter().map(|node| json!({ "node": node, "condition": Condition::Silent }))
    }

    pub fn view(&self) -> String {
        let header = row(["NODE", "SERIAL", "STATE", "PHASE", "LEFT", "HOTTEST", "AGE", "FIRST FAILURE"]);
        let mut lines =
            vec![table(&Vec::from_iter([header].into_iter().chain(self.nodes.iter().map(node_row))), &[4, 5, 6])];
        if !self.silent.is_empty() {
            let (named, others) = self.silent.split_at(self.silent.len().min(MOST_SILENT_NAMED));
            let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            lines.push(line(&format!("Expected and silent: {}{more}.", named.join(", "))));
        }
        let mut counts = BTreeMap::<Condition, usize>::new();
        let conditions =
            self.nodes.iter().map(|(run, _)| run.condition()).chain(self.silent.iter().map(|_| Condition::Silent));
        conditions.for_each(|condition| *counts.entry(condition).or_default() += 1);
        let totals =
            Vec::from_iter(counts.iter().map(|(condition, count)| format!("{count} {}", serde_name(condition))));
        lines.push(if totals.is_empty() {
            "No run has begun.".into()
        } else {
            format!("Nodes: {}.", totals.join(", "))
        });
        lines.join("\n")
    }
}
