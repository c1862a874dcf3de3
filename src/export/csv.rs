//! CSV, with a row for each run, check, metric and finding.

use std::fmt::Write;

use crate::escape;
use crate::model::{NODE, PartId, serde_name};
use crate::report::Report;

pub const HEADER: &str = "node,run,suite,check,kind,name,status,part,serial,peer,value,unit,message,location";

/// The columns that differ between the rows of one report. Those that a row lacks are empty.
#[derive(Default)]
struct Row<'r> {
    check: &'r str,
    kind: &'r str,
    name: &'r str,
    status: &'r str,
    part: Option<&'r PartId>,
    peer: Option<&'r PartId>,
    value: Option<f64>,
    unit: &'r str,
    message: &'r str,
}

fn field(text: &str) -> String {
    let text = escape::spreadsheet(text);
    if text.contains([',', '"', ';']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

pub fn rows(report: &Report) -> String {
    let run = &report.run;
    let mut text = String::new();
    let mut add = |row: Row| {
        let part = row.part.map_or("", PartId::as_str);
        let serial = row.part.and_then(|part| report.serial_of(part)).unwrap_or_default();
        let peer = row.peer.map_or("", PartId::as_str);
        let labels = [&run.node, &run.id, &run.suite, row.check, row.kind, row.name, row.status, part, serial, peer];
        let value = row.value.map(|value| value.to_string()).unwrap_or_default();
        let location = row.part.and_then(|part| report.location_of(part)).unwrap_or_default();
        let texts = [row.unit, row.message, &location];
        let _ = write!(text, "{},{value},{}\r\n", labels.map(field).join(","), texts.map(field).join(","));
    };
    add(Row {
        kind: "run",
        status: &serde_name(report.verdict),
        part: Some(NODE),
        value: Some(run.seconds),
        unit: "s",
        message: &[vec![report.headline.clone()], run.departures.clone()].concat().join(" "),
        ..Row::default()
    });
    for check in &report.checks {
        add(Row {
            check: &check.id,
            kind: "check",
            status: &serde_name(check.status),
            value: Some(check.seconds),
            unit: "s",
            ..Row::default()
        });
        for metric in &check.metrics {
            add(Row {
                check: &check.id,
                kind: "metric",
                name: &metric.name,
                part: Some(&metric.part),
                peer: metric.peer.as_ref(),
                value: Some(metric.value),
                unit: &metric.unit,
                ..Row::default()
            });
        }
        for finding in &check.findings {
            add(Row {
                check: &check.id,
                kind: "finding",
                name: &finding.code,
                status: &serde_name(finding.effect),
                part: Some(&finding.part),
                message: &finding.message,
                ..Row::default()
            });
        }
    }
    text
}
