//! Turns telemetry into the coordinates of line charts.

use std::fmt::Write;

use serde::Serialize;

use super::{Report, Series};
use crate::model::{PartId, format_duration};
use crate::stats::rounded;

const WIDTH: f32 = 400.0;
const HEIGHT: f32 = 110.0;
/// More than one point for each unit of width would not show.
const MOST_POINTS: usize = 400;

/// The series that are drawn, with their titles.
const CHARTS: [(&str, &str); 12] = [
    ("power_watts", "GPU power, W"),
    ("celsius", "GPU temperature, °C"),
    ("memory_celsius", "Memory temperature, °C"),
    ("sm_mhz", "SM clock, MHz"),
    ("memory_mhz", "Memory clock, MHz"),
    ("utilisation_percent", "GPU utilisation, %"),
    ("slowed_percent", "Slowed by heat or power brake, % of time"),
    ("ecc_corrected", "Corrected ECC errors"),
    ("inlet_celsius", "Inlet temperature, °C"),
    ("node_watts", "The node's power, W"),
    ("cpu_percent", "CPU use, %"),
    ("network_mb_per_second", "Network, MB/s"),
];

#[derive(Serialize)]
pub struct Chart {
    title: &'static str,
    top: String,
    middle: String,
    end: String,
    /// Where each stage starts.
    stages: Vec<u32>,
    curves: Vec<Curve>,
}

#[derive(Serialize)]
struct Curve {
    part: PartId,
    /// The SVG path.
    path: String,
}

/// The least of 1, 2, 4, 6, 8 or 10 times a power of ten that reaches `value`.
fn round_up(value: f32) -> f32 {
    let power = 10_f32.powf(value.max(1.0).log10().floor());
    [1.0, 2.0, 4.0, 6.0, 8.0].into_iter().map(|step| step * power).find(|&top| top >= value).unwrap_or(10.0 * power)
}

/// A long series is drawn as the lowest and highest value of each stretch, so that no spike is lost.
fn path(seconds: &[f32], series: &Series, end: f32, top: f32) -> String {
    let stride = seconds.len().div_ceil(MOST_POINTS).max(1);
    let mut path = String::new();
    let mut command = 'M';
    for (times, values) in seconds.chunks(stride).zip(series.values.chunks(stride)) {
        let mut extremes = [f32::min, f32::max].map(|pick| values.iter().flatten().copied().reduce(pick)).to_vec();
        extremes.dedup();
        for value in extremes.into_iter().flatten() {
            let _ = write!(path, "{command}{:.1} {:.1}", times[0] / end * WIDTH, HEIGHT - value / top * HEIGHT);
            command = 'L';
        }
    }
    path
}

pub fn charts(report: &Report) -> Vec<Chart> {
    let telemetry = &report.telemetry;
    let end = (report.run.seconds as f32).max(1.0);
    let mut stages: Vec<u32> =
        report.stages.iter().map(|stage| (stage.start_seconds as f32 / end * WIDTH) as u32).collect();
    stages.dedup_by(|later, earlier| later.abs_diff(*earlier) < 4);
    let chart = |&(name, title): &(&str, &'static str)| {
        let series: Vec<&Series> = telemetry.series.iter().filter(|series| series.name == name).collect();
        let top = round_up(series.iter().flat_map(|series| series.values.iter().flatten().copied()).reduce(f32::max)?);
        let curve =
            |series: &&Series| Curve { part: series.part.clone(), path: path(&telemetry.seconds, series, end, top) };
        Some(Chart {
            title,
            top: top.to_string(),
            middle: if top > 1.0 { rounded((top / 2.0).into()) } else { String::new() },
            end: format_duration(end.into()),
            stages: stages.clone(),
            curves: series.iter().map(curve).collect(),
        })
    };
    CHARTS.iter().filter_map(chart).collect()
}
