//! Boils the monitor's samples down to a bounded number of points, however long the run is.

use std::collections::BTreeMap;

use crate::facts::Activity;
use crate::facts::gpu::SLOWED;
use crate::facts::gpu::Sample;
use crate::model::NODE;
use crate::model::PartId;

/// Values by part and then by name.
pub type Point = BTreeMap<PartId, BTreeMap<String, f32>>;

const MOST_POINTS: f64 = 1500.0;
const SHORTEST_PERIOD_SECONDS: f64 = 0.4;

#[derive(Clone, Copy)]
enum Combined {
    Mean { sum: f64, count: u32 },
    Highest(f64),
    AnyBits(u64),
}

pub struct Telemetry {
    period_seconds: f64,
    started_at: f64,
    activity: Option<Activity>,
    gathered: BTreeMap<PartId, BTreeMap<&'static str, Combined>>,
}

/// The seconds between two points of a run that is planned to take so long.
pub fn telemetry_period(planned_seconds: f64) -> f64 {
    (planned_seconds / MOST_POINTS).max(SHORTEST_PERIOD_SECONDS)
}

impl Telemetry {
    pub fn new(planned_seconds: f64, now: f64, activity: Option<Activity>) -> Self {
        Self { period_seconds: telemetry_period(planned_seconds), started_at: now, activity, gathered: BTreeMap::new() }
    }

    pub fn add(&mut self, part: &PartId, sample: &Sample) {
        let mean = |value: Option<f64>| value.map(|sum| Combined::Mean { sum, count: 1 });
        let highest = |value: Option<f64>| value.map(Combined::Highest);
        let values = [
            ("power_watts", mean(sample.watts)),
            ("celsius", highest(sample.celsius.map(f64::from))),
            ("memory_celsius", highest(sample.memory_celsius.map(f64::from))),
            ("sm_mhz", mean(sample.sm_mhz.map(f64::from))),
            ("memory_mhz", mean(sample.memory_mhz.map(f64::from))),
            ("utilisation_percent", mean(sample.utilisation_percent.map(f64::from))),
            ("throttle_reasons", sample.throttle.map(Combined::AnyBits)),
            ("slowed_percent", mean(sample.throttle.map(|reasons| 100.0 * f64::from(reasons & SLOWED != 0)))),
            ("ecc_corrected", highest(sample.corrected.map(|count| count as f64))),
            ("ecc_uncorrectable", highest(sample.uncorrectable.map(|count| count as f64))),
        ];
        let gathered = self.gathered.entry(part.to_owned()).or_default();
        for (name, value) in values {
            let combined = match (gathered.get(name), value) {
                (_, None) => continue,
                (Some(&Combined::Mean { sum, count }), Some(Combined::Mean { sum: more, .. })) => {
                    Combined::Mean { sum: sum + more, count: count.saturating_add(1) }
                }
                (Some(&Combined::Highest(old)), Some(Combined::Highest(new))) => Combined::Highest(old.max(new)),
                (Some(&Combined::AnyBits(old)), Some(Combined::AnyBits(new))) => Combined::AnyBits(old | new),
                (_, Some(first)) => first,
            };
            gathered.insert(name, combined);
        }
    }

    /// The point for the period that has just ended, if one has.
    pub fn take_point(&mut self, now: f64, activity: impl FnOnce() -> Option<Activity>) -> Option<Point> {
        let seconds = now - self.started_at;
        if seconds < self.period_seconds {
            return None;
        }
        self.started_at = now;
        let rounded = |value: f64| ((10.0 * value).round() / 10.0) as f32;
        let value = |(name, combined): (&str, Combined)| match combined {
            Combined::Mean { sum, count } => (name.to_owned(), rounded(sum / f64::from(count))),
            Combined::Highest(value) => (name.to_owned(), value as f32),
            Combined::AnyBits(bits) => (name.to_owned(), bits as f32),
        };
        let gathered = std::mem::take(&mut self.gathered).into_iter();
        let mut point: Point = gathered.map(|(part, values)| (part, values.into_iter().map(value).collect())).collect();
        if let Some((before, after)) = std::mem::replace(&mut self.activity, activity()).zip(self.activity) {
            let growth = |counter: fn(&Activity) -> u64| counter(&after).saturating_sub(counter(&before)) as f64;
            let cpu = 100.0 * growth(|counters| counters.busy_ticks) / growth(|counters| counters.all_ticks).max(1.0);
            let network = growth(|counters| counters.network_bytes) / 1e6 / seconds;
            point.insert(
                NODE.clone(),
                [("cpu_percent".into(), rounded(cpu)), ("network_mb_per_second".into(), rounded(network))].into(),
            );
        }
        Some(point)
    }
}
