//! `qualify status`: how a run stands, read from its journal by another process.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::text::{eprint_line, finding, print_line, row, serde_name, table};
use super::{Exit, Failure};
use crate::model::{Code, Finding, PartId, format_duration};
use crate::report::Report;
use crate::run::{ReportBuilder, journal};

#[derive(Args)]
pub struct Options {
    /// The folder of a run, or the --out folder that holds runs
    #[arg(value_name = "DIR", default_value = ".")]
    folder: PathBuf,
    /// Print one line of JSON for each run
    #[arg(long)]
    json: bool,
}

/// The run in `folder`, or every run one level below it.
pub fn runs_in(folder: &Path) -> Result<Vec<PathBuf>, Failure> {
    let is_run = |path: &PathBuf| path.join(journal::FILE).is_file();
    if is_run(&folder.to_owned()) {
        return Ok(vec![folder.to_owned()]);
    }
    let entries = folder.read_dir().map_err(Failure::at(folder))?.flatten();
    let mut runs: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(is_run).collect();
    runs.sort();
    if runs.is_empty() {
        return Err(Failure::usage(format!(
            "{}: there is no {} in it or in a folder of it",
            folder.display(),
            journal::FILE
        )));
    }
    Ok(runs)
}

/// Calls `each` for every run in the folder, and returns the worst status that it gives.
pub fn for_each_run(folder: &Path, each: impl Fn(&PathBuf) -> Result<Exit, Failure>) -> Result<Exit, Failure> {
    let report_failure = |failure: Failure| {
        eprint_line(&format!("error: {}", failure.message));
        failure.exit
    };
    Ok(runs_in(folder)?.iter().map(|run| each(run).unwrap_or_else(report_failure)).fold(Exit::Pass, Exit::worse))
}

fn latest_sensors(report: &Report) -> Vec<Vec<String>> {
    let latest = |part: &PartId, name: &str, unit: &str| {
        let series = report.telemetry.series.iter().find(|series| series.part == part && series.name == name);
        series
            .and_then(|series| series.values.iter().rev().flatten().next())
            .map_or(String::new(), |value| format!("{value:.0} {unit}"))
    };
    report
        .gpus()
        .map(|gpu| {
            row([
                "",
                &gpu.name_among(&report.parts),
                &latest(gpu, "power_watts", "W"),
                &latest(gpu, "celsius", "°C"),
                &latest(gpu, "sm_mhz", "MHz"),
            ])
        })
        .collect()
}

fn show(path: &Path, as_json: bool) -> Result<Exit, Failure> {
    let journal = journal::read(path)?;
    let running = journal.is_being_written;
    let mut builder = ReportBuilder::from_iter(journal.records);
    if builder.ended.is_none() {
        builder.cut_short();
    }
    let report = builder.report();
    let run = &report.run;
    let stage = report.stages.last().map_or("its start", |stage| &stage.name);
    let left = (builder.planned_end - run.seconds).max(0.0);
    let findings: Vec<&Finding> = report.causes().into_iter().filter(|cause| !cause.is(Code::RunDied)).collect();
    let (state, detail) = match (running, &builder.ended) {
        (_, Some(_)) => ("finished", format!("{}: {}", serde_name(report.verdict).to_uppercase(), report.headline)),
        (true, None) => ("running", format!("in {stage}, with about {} left", format_duration(left))),
        (false, None) => ("died", format!("during {stage}; `qualify recover` makes its report")),
    };
    if as_json {
        let verdict = builder.ended.is_some().then_some(report.verdict);
        let folder = path.display().to_string();
        let left = running.then_some(left);
        let line = json!({
            "folder": folder, "node": run.node, "suite": run.suite, "state": state, "stage": stage,
            "seconds": run.seconds, "left_seconds": left, "verdict": verdict, "findings": findings,
        });
        print_line(&line.to_string());
    } else {
        print_line(&format!(
            "{}\n  {} on {}: {state} after {}, {detail}",
            path.display(),
            run.suite,
            run.node,
            format_duration(run.seconds)
        ));
        if builder.ended.is_none() && report.gpus().next().is_some() {
            print_line(&table(&latest_sensors(&report), &[2, 3, 4]));
        }
        for found in findings {
            print_line(&finding(found, &report.describe_part(&found.part)));
        }
    }
    // A run that has not ended is incomplete, unless it has failed already.
    Ok(Exit::of_verdict(report.verdict))
}

pub fn run(options: &Options) -> Result<Exit, Failure> {
    for_each_run(&options.folder, |path| show(path, options.json))
}
