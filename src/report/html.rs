//! The report as one page with no script and no outside file, laid out to print.

use std::collections::BTreeMap;

use minijinja::value::Serde;
use minijinja::{Environment, context};
use serde::Serialize;

use super::{CheckResult, Report, heatmap, plot};
use crate::model::{Metric, PartId, PartKind, format_duration};
use crate::stats::rounded;

/// No more columns fit across a printed page.
const MOST_COLUMNS: usize = 8;

/// The measurements of one check: a row for each metric and a column for each part.
#[derive(Serialize)]
struct Table<'r> {
    check: &'r str,
    headings: Vec<String>,
    rows: Vec<Row<'r>>,
}

#[derive(Serialize)]
struct Row<'r> {
    name: &'r str,
    unit: &'r str,
    floor: String,
    cells: Vec<Cell>,
}

#[derive(Default, Serialize)]
struct Cell {
    text: String,
    /// Whether the value is below its floor, or too far below its siblings.
    low: bool,
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}

fn tables<'r>(check: &'r CheckResult, report: &Report) -> Vec<Table<'r>> {
    // A BMC's hundreds of sensors would fill pages, and are left to report.json.
    let is_shown = |metric: &&Metric| metric.peer.is_none() && metric.part.kind() != PartKind::Bmc;
    let mut parts = distinct(check.metrics.iter().filter(is_shown).map(|metric| &metric.part));
    parts.sort_unstable();
    parts.chunks(MOST_COLUMNS).map(|parts| table(check, parts, report)).collect()
}

/// A column is narrow, so that of a GPU or a NIC leaves out the kind, and has the location above the address.
fn heading(part: &PartId, report: &Report) -> String {
    let id = match (part.kind(), part.piece_name()) {
        (PartKind::Gpu | PartKind::Nic, None) => part.place().into(),
        (PartKind::Gpu | PartKind::Nic, Some(piece)) => format!("{}/{piece}", part.place()),
        _ => part.to_string(),
    };
    report.location_of(part).filter(|_| part.pci().is_some()).map_or(id.clone(), |location| format!("{location}\n{id}"))
}

fn table<'r>(check: &'r CheckResult, parts: &[&PartId], report: &Report) -> Table<'r> {
    let shown = || check.metrics.iter().filter(|metric| metric.peer.is_none() && parts.contains(&&metric.part));
    let cell = |metric: &Metric| {
        let blamed = check
            .findings
            .iter()
            .any(|finding| finding.part == metric.part && finding.about.split(' ').any(|name| name == metric.name));
        Cell { text: rounded(metric.value), low: blamed || metric.floor.is_some_and(|floor| metric.value < floor) }
    };
    let row = |name| {
        let metrics: Vec<&Metric> = shown().filter(|metric| metric.name == name).collect();
        let of_part = |part: &PartId| metrics.iter().find(|metric| metric.part == part).map(|metric| cell(metric));
        Row {
            name,
            unit: &metrics[0].unit,
            floor: distinct(metrics.iter().filter_map(|metric| metric.floor.map(rounded))).join(", "),
            cells: parts.iter().map(|part| of_part(part).unwrap_or_default()).collect(),
        }
    };
    let rows = distinct(shown().map(|metric| metric.name.as_str())).into_iter().map(row).collect();
    Table { check: &check.id, headings: parts.iter().map(|part| heading(part, report)).collect(), rows }
}

pub fn render(report: &Report) -> Result<String, minijinja::Error> {
    let causes: Vec<_> =
        report.causes().into_iter().map(|finding| (report.describe_part(&finding.part), finding)).collect();
    let tables: Vec<Table> = report.checks.iter().flat_map(|check| tables(check, report)).collect();
    let gpus: Vec<&PartId> = report.gpus().collect();
    let heatmap_sets: Vec<_> = report.checks.iter().filter_map(|check| heatmap::of_check(check, &gpus)).collect();
    let names = BTreeMap::from_iter(report.parts.iter().map(|part| (&part.id, part.id.name_among(&report.parts))));
    let mut environment = Environment::new();
    environment.add_filter("duration", format_duration);
    let page = context! {
        verdict => Serde(report.verdict),
        headline => report.headline.as_str(),
        run => Serde(&report.run),
        parts => Serde(&report.parts),
        checks => Serde(&report.checks),
        stages => Serde(&report.stages),
        causes => Serde(causes),
        tables => Serde(tables),
        heatmap_sets => Serde(heatmap_sets),
        gpus => Serde(gpus),
        names => Serde(names),
        charts => Serde(plot::charts(report)),
    };
    // The name's ending turns escaping on.
    environment.render_named_str("page.html", include_str!("page.html"), page).map(|html| crate::escape::lines(&html))
}
