//! Reports in the formats of other tools. docs/exports.md describes each.

mod csv;
mod junit;
mod ocp;
mod prometheus;
mod superbench;

use std::collections::HashSet;

use crate::report::policy::AcceptancePolicy;
use crate::report::{Report, Run};

pub const SCHEMA: &str = include_str!("../../docs/report.schema.json");

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    /// OCP Test & Validation 2.0
    Ocp,
    /// JUnit XML
    Junit,
    /// SuperBench's results-summary.jsonl
    Superbench,
    /// One row for each check, metric and finding
    Csv,
    /// Prometheus's text format
    Prometheus,
}

pub struct Export {
    format: Format,
    /// The output so far, in any format but Prometheus's.
    text: String,
    gauges: prometheus::Gauges,
    runs: HashSet<RunKey>,
    /// The nodes that SuperBench's results have a line for.
    nodes: HashSet<String>,
}

/// What the copies of one report have in common.
#[derive(PartialEq, Eq, Hash)]
struct RunKey {
    id: String,
    node: String,
    recovered: bool,
}

/// Why a run that passed must not show as a pass in a tool that knows nothing of departures.
fn disqualifiers(report: &Report) -> Vec<String> {
    // A profile's own sizes are for whoever agreed on it to judge.
    let run = Run { resized: report.run.resized && report.run.profile.is_none(), ..report.run.clone() };
    AcceptancePolicy::default().disqualifiers(&run)
}

/// A JSON line in which nothing can steer a terminal. JSON itself escapes only the oldest control characters.
fn json_line(value: &serde_json::Value) -> String {
    crate::escape::line(&value.to_string()) + "\n"
}

impl Export {
    pub fn new(format: Format) -> Self {
        Self { format, text: String::new(), gauges: Default::default(), runs: HashSet::new(), nodes: HashSet::new() }
    }

    /// Adds a report, unless a copy of it was added before.
    pub fn add(&mut self, report: &Report) {
        let run = &report.run;
        if !self.runs.insert(RunKey { id: run.id.clone(), node: run.node.clone(), recovered: run.recovered }) {
            return;
        }
        match self.format {
            Format::Ocp => self.text += &ocp::stream(report),
            Format::Junit => self.text += &junit::suite(report),
            Format::Csv => self.text += &csv::rows(report),
            Format::Prometheus => self.gauges.add(report),
            // SuperBench's analyzer would take a fabric run for a node without results.
            Format::Superbench if run.suite == crate::model::Suite::Fabric.name() => {}
            Format::Superbench => {
                let is_first = self.nodes.insert(run.node.clone());
                let name = if is_first { run.node.clone() } else { format!("{}-{}", run.node, run.id) };
                self.text += &superbench::line(report, name);
            }
        }
    }

    pub fn finish(self) -> String {
        match self.format {
            Format::Ocp | Format::Superbench => self.text,
            Format::Junit => junit::document(&self.text),
            Format::Csv => format!("{}\r\n{}", csv::HEADER, self.text),
            Format::Prometheus => self.gauges.finish(),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_schema_is_that_of_the_code() {
        let schema = serde_json::to_string_pretty(&schemars::schema_for!(crate::report::Report)).unwrap() + "\n";
        crate::tests::assert_generated("report.schema.json", &schema);
    }
}
