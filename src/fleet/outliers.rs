//! Finds the parts that are slow among their like.
//!
//! A value's deviation is its distance from what is usual for its slot, as a share, and negative for slower. Slow parts
//! lie on one side only, so centres and noise are both taken from the fast side: a slow batch of up to two thirds of
//! the fleet moves neither.
//!
//! Only a node's first value in each slot is a yardstick. Its later ones are judged too, and move no limit, so that
//! running one node again changes nothing for the others.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::Serialize;

use super::summary::{ReportSummary, Series};
use super::timeline::is_placed;
use crate::model::{Code, Finding, PartId};
use crate::stats::{MAD_TO_SIGMA, median, quantile, rounded};

/// The least deviation that counts as slow. Healthy parts differ by a few percent, however well they are measured.
pub const LEAST_LIMIT: f64 = 0.045;
/// The half-width of a cluster of values. It is half the distance to a batch that is 7% slow.
const WINDOW: f64 = 0.035;
/// The largest deviation in one metric that is put down to a node's cooling and power, and not to the part.
const MOST_NODE_OFFSET: f64 = 0.02;
/// The chance, under normal noise, that any healthy part of the fleet is blamed by one kind of test.
const RISK: f64 = 0.002;
const LEAST_NODES: usize = 4;
const LEAST_TO_REJECT: usize = 16;
const LEAST_IN_A_SLOT: usize = 8;
const BINS: usize = 40;

/// One bar of a histogram. It is stored as a pair of numbers.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(into = "[u32; 2]")]
pub struct Bin {
    pub all: u32,
    /// The number of values that are of slow parts.
    pub slow: u32,
}

impl From<Bin> for [u32; 2] {
    fn from(bin: Bin) -> Self {
        [bin.all, bin.slow]
    }
}

/// The distribution of one series over the fleet.
#[derive(Serialize)]
pub struct Spread {
    pub check: String,
    pub metric: String,
    pub class: String,
    pub suite: String,
    pub unit: String,
    pub count: usize,
    pub lowest: f64,
    pub usual: f64,
    pub highest: f64,
    /// The value beyond which a part is slow in this metric alone. `None` if there are too few like parts.
    pub limit: Option<f64>,
    /// The histogram, in equal steps from the lowest value to the highest.
    pub bins: Vec<Bin>,
}

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values
}

/// The middle of the fastest large cluster.
fn centre(sorted: &[f64]) -> f64 {
    let mut centre = sorted.get(sorted.len() * 7 / 10).copied().unwrap_or_default();
    for _ in 0..8 {
        let from = sorted.partition_point(|&value| value < centre - WINDOW);
        let to = sorted.partition_point(|&value| value < centre + WINDOW);
        centre = quantile(&sorted[from..to], 0.5).unwrap_or(centre);
    }
    centre
}

/// The standard deviation that the values above `centre` imply.
fn noise(sorted: &[f64], centre: f64) -> f64 {
    let above = &sorted[sorted.partition_point(|&value| value < centre)..];
    // An estimate from few values is uncertain, so it is widened.
    quantile(above, 0.5).map_or(0.0, |middle| MAD_TO_SIGMA * (middle - centre) * (1.0 + 4.0 / above.len() as f64))
}

/// How far below zero a deviation must lie to be slow, where so many `tests` are made in all.
fn limit(deviations: impl IntoIterator<Item = f64>, tests: usize) -> f64 {
    let deviations = sorted(deviations);
    // An approximation of the normal distribution's far quantiles.
    let tail = (2.0 * (tests as f64 / RISK).ln()).sqrt();
    LEAST_LIMIT.max((tail - (tail.ln() + 0.92) / tail) * noise(&deviations, centre(&deviations)))
}

/// One sample among those of the whole fleet. The first four fields are indices.
struct Point {
    summary: u32,
    node: u32,
    series: u32,
    part: u32,
    value: f32,
    deviation: f32,
    is_yardstick: bool,
    is_slow: bool,
}

/// The indices of the points, by key. A point without a key is left out.
fn groups<K: Ord>(points: &[Point], key: impl Fn(&Point) -> Option<K>) -> BTreeMap<K, Vec<u32>> {
    let mut groups = BTreeMap::<K, Vec<u32>>::new();
    for (index, point) in (0..).zip(points) {
        if let Some(key) = key(point) {
            groups.entry(key).or_default().push(index);
        }
    }
    groups
}

fn yardsticks<'p>(points: &'p [Point], own: &'p [u32]) -> impl Iterator<Item = &'p Point> {
    own.iter().map(|&index| &points[index as usize]).filter(|point| point.is_yardstick)
}

/// The logarithm of a rate, or of the inverse of a time. On this scale more is better, and a share is a difference.
fn speed(series: &Series, value: f32) -> f64 {
    let logarithm = f64::from(value).max(1e-9).ln();
    if series.is_rate() { logarithm } else { -logarithm }
}

/// The inverse of [`speed`].
fn value(series: &Series, speed: f64) -> f64 {
    if series.is_rate() { speed } else { -speed }.exp()
}

/// Sets the deviations of one series, and returns its usual speed.
fn compare(points: &mut [Point], own: &[u32], series: &Series, summaries: &[ReportSummary]) -> f64 {
    let speeds = |own: &[u32]| sorted(yardsticks(points, own).map(|point| speed(series, point.value)));
    let mut slots = HashMap::<&PartId, Vec<u32>>::new();
    for &index in own {
        let point = &points[index as usize];
        slots.entry(&summaries[point.summary as usize].measured[point.part as usize]).or_default().push(index);
    }
    let of_all = centre(&speeds(own));
    let of_slot = |own: Vec<u32>| {
        let speeds = speeds(&own);
        (if speeds.len() < LEAST_IN_A_SLOT { of_all } else { centre(&speeds) }, own)
    };
    for (usual, own) in Vec::from_iter(slots.into_values().map(of_slot)) {
        for index in own {
            let point = &mut points[index as usize];
            point.deviation = (speed(series, point.value) - usual) as f32;
        }
    }
    of_all
}

/// Takes the median deviation of each group, and returns the groups where it is beyond the limit of their cohort.
fn slow_groups<C: Ord, K: Ord>(points: &[Point], key: impl Fn(&Point) -> Option<(C, K)>) -> Vec<Vec<u32>> {
    let groups = groups(points, key);
    let is_yardstick = |own: &[u32]| yardsticks(points, own).next().is_some();
    let tests = groups.values().filter(|own| is_yardstick(own)).count();
    let mut cohorts = BTreeMap::<C, Vec<_>>::new();
    for ((cohort, _), own) in groups {
        let middle = median(own.iter().map(|&index| points[index as usize].deviation.into())).unwrap_or_default();
        cohorts.entry(cohort).or_default().push((middle, own));
    }
    let slow = cohorts.into_values().flat_map(|groups| {
        let limit = limit(groups.iter().filter(|(_, own)| is_yardstick(own)).map(|(middle, _)| *middle), tests);
        groups.into_iter().filter(move |(middle, _)| *middle < -limit)
    });
    slow.map(|(_, own)| own).collect()
}

fn spread(series: &Series, points: &[&Point], usual: f64, limit: Option<f64>) -> Spread {
    let values = || points.iter().map(|point| f64::from(point.value));
    let lowest = values().fold(f64::MAX, f64::min);
    let highest = values().fold(0.0, f64::max);
    let mut bins = vec![Bin::default(); BINS];
    for (value, point) in values().zip(points) {
        let share = (value - lowest) / (highest - lowest);
        let bin = &mut bins[((share * BINS as f64) as usize).min(BINS - 1)];
        bin.all += 1;
        bin.slow += u32::from(point.is_slow);
    }
    Spread {
        check: series.check.to_string(),
        metric: series.name.to_string(),
        class: series.class.to_string(),
        suite: series.suite.to_string(),
        unit: series.unit.to_string(),
        count: points.len(),
        lowest,
        usual: value(series, usual),
        highest,
        limit: limit.map(|limit| value(series, usual - limit)),
        bins,
    }
}

fn describe(mut slow: Vec<&Point>, series: &[Series], counts: &[usize]) -> String {
    const MOST_LISTED: usize = 3;
    slow.sort_by(|a, b| a.deviation.total_cmp(&b.deviation));
    let mut texts = Vec::new();
    for point in slow.iter().take(MOST_LISTED) {
        let series = &series[point.series as usize];
        let count = counts[point.series as usize];
        let usual = rounded(value(series, speed(series, point.value) - f64::from(point.deviation)));
        let own = rounded(point.value.into());
        let behind = match series.is_rate() {
            true => format!("{:.1}% slower", -100.0 * point.deviation.exp_m1()),
            false => format!("{:.0}% longer", 100.0 * (-point.deviation).exp_m1()),
        };
        let Series { check, name, unit, .. } = series;
        texts.push(format!(
            "{check} {name} is {own} {unit}, {behind} than the {usual} that is usual among {count} like parts"
        ));
    }
    if slow.len() > MOST_LISTED {
        texts.push(format!("and {} more", slow.len() - MOST_LISTED));
    }
    texts.join("; ")
}

fn points(summaries: &[ReportSummary], nodes: &[Vec<usize>]) -> Vec<Point> {
    let mut points = Vec::new();
    for (node, reports) in (0..).zip(nodes) {
        let mut measured = HashSet::new();
        // A report with an unset clock sorts first, though it is as likely to be the rerun.
        let (dated, undated): (Vec<usize>, Vec<usize>) =
            reports.iter().partition(|&&index| is_placed(&summaries[index]));
        for summary in dated.into_iter().chain(undated) {
            let parts = &summaries[summary].measured;
            points.extend(summaries[summary].samples.iter().map(|sample| Point {
                is_yardstick: reports.len() == 1 || measured.insert((sample.series, &parts[sample.part as usize])),
                summary: summary as u32,
                node,
                series: sample.series,
                part: sample.part,
                value: sample.value,
                deviation: 0.0,
                is_slow: false,
            }));
        }
    }
    points
}

/// Numbers the cohort of each series. The metrics of one check on like parts form a cohort, and are tested together.
/// A series that too few nodes have is in none, and is not judged. Nor is a thermal resistance, which has its own limit.
fn cohorts(points: &[Point], by_series: &[Vec<u32>], series: &[Series]) -> Vec<Option<u32>> {
    let mut numbers = HashMap::new();
    let cohort = |(series, own): (&'_ Series, &Vec<u32>)| {
        let nodes = BTreeSet::from_iter(own.iter().map(|&index| points[index as usize].node));
        if nodes.len() < LEAST_NODES || series.is_thermal_resistance() {
            return None;
        }
        let key = (series.check.clone(), series.class.clone(), series.suite.clone(), series.rejects);
        let next = numbers.len() as u32;
        Some(*numbers.entry(key).or_insert(next))
    };
    series.iter().zip(by_series).map(cohort).collect()
}

/// Marks the points of the parts, and of the whole nodes, that are slow in the metrics of a cohort taken together.
fn mark_slow_in_cohort(points: &mut [Point], cohorts: &[Option<u32>]) {
    let cohort = |point: &Point| cohorts[point.series as usize];
    let mut slow = slow_groups(points, |point| Some((cohort(point)?, (point.summary, point.part))));
    slow.extend(slow_groups(points, |point| Some((cohort(point)?, point.summary))));
    for index in slow.into_iter().flatten() {
        let point = &mut points[index as usize];
        point.is_slow |= f64::from(point.deviation) < -LEAST_LIMIT / 2.0;
    }
}

/// Marks the points that are slow in one metric alone, and returns the limit of each series that is judged.
fn mark_slow_alone(points: &mut [Point], by_series: &[Vec<u32>], cohorts: &[Option<u32>]) -> Vec<Option<f64>> {
    // A residual is a deviation without the offset that the whole node shows in that cohort.
    let mut residuals = vec![0.0; points.len()];
    for own in groups(points, |point| Some((point.summary, cohorts[point.series as usize]?))).into_values() {
        let deviation = |index: u32| f64::from(points[index as usize].deviation);
        let offset = if own.len() >= 4 { median(own.iter().copied().map(deviation)).unwrap_or(0.0) } else { 0.0 };
        for index in own {
            residuals[index as usize] = deviation(index) - offset.clamp(-MOST_NODE_OFFSET, 0.0);
        }
    }
    let tests = points.iter().filter(|point| point.is_yardstick).count();
    let limit_of = |own: &[u32]| {
        limit(
            own.iter().filter(|&&index| points[index as usize].is_yardstick).map(|&index| residuals[index as usize]),
            tests,
        )
    };
    let limits = Vec::from_iter(by_series.iter().zip(cohorts).map(|(own, cohort)| cohort.map(|_| limit_of(own))));
    for (point, residual) in points.iter_mut().zip(residuals) {
        point.is_slow |= limits[point.series as usize].is_some_and(|limit| residual < -limit);
    }
    limits
}

/// Adds findings and remarks on the slow parts to their reports, and returns the spread of each series.
pub fn judge(summaries: &mut [ReportSummary], nodes: &[Vec<usize>], series: &[Series]) -> Vec<Spread> {
    let mut points = points(summaries, nodes);
    // A series has no points if only a discarded copy of a report had it.
    let mut by_series = vec![Vec::new(); series.len()];
    for (index, point) in (0..).zip(&points) {
        by_series[point.series as usize].push(index);
    }
    let usual =
        Vec::from_iter(by_series.iter().zip(series).map(|(own, series)| compare(&mut points, own, series, summaries)));
    let counts = Vec::from_iter(by_series.iter().map(|own| yardsticks(&points, own).count()));
    let cohorts = cohorts(&points, &by_series, series);
    mark_slow_in_cohort(&mut points, &cohorts);
    let limits = mark_slow_alone(&mut points, &by_series, &cohorts);

    let at = |own: &[u32]| Vec::from_iter(own.iter().map(|&index| &points[index as usize]));
    let rejects =
        |point: &Point| series[point.series as usize].rejects && counts[point.series as usize] >= LEAST_TO_REJECT;
    for ((summary, part, rejects), own) in
        groups(&points, |point| point.is_slow.then(|| (point.summary, point.part, rejects(point))))
    {
        let text = describe(at(&own), series, &counts);
        let summary = &mut summaries[summary as usize];
        let part = &summary.measured[part as usize];
        let title = summary.title_of(part);
        if rejects {
            summary.findings.push(Finding::new(Code::FleetSlow, part, format!("{text}.")));
        } else {
            summary.remarks.push(format!("slow {title}: {text}"));
        }
    }
    let mut order = Vec::from_iter((0..series.len()).filter(|&index| counts[index] > 0));
    order.sort_by_key(|&index| &series[index]);
    order.into_iter().map(|index| spread(&series[index], &at(&by_series[index]), usual[index], limits[index])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_that_only_a_discarded_report_had_gets_no_spread() {
        let series = Series {
            check: "gpu.gemm".into(),
            name: "bf16".into(),
            class: "H100".into(),
            suite: "quick 1".into(),
            unit: "TFLOP/s".into(),
            is_paired: false,
            rejects: true,
        };
        assert!(judge(&mut [], &[], &[series]).is_empty());
    }
}
