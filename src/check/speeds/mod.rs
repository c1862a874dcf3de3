//! Holds speeds against their floors, their siblings and their own cold values.

use std::collections::BTreeMap;

use crate::model::{Code, Finding, Metric, NODE, Part, PartId, PartKind};
use crate::stats::{median, rounded};

/// The suffix of a speed that was measured again after the burn.
pub const HOT: &str = "_hot";
/// A hot chip leaks more, so it has less of its power limit to compute with, but by well under this.
const LEAST_SHARE_WHEN_HOT: f64 = 0.85;
/// A speed that reaches this share of the limit that it missed is a near miss.
pub const NEAR_MISS: f64 = 0.9;
/// The most metrics that one finding spells out.
const MOST_LISTED: usize = 3;

/// What is known of the parts whose speeds are compared.
#[derive(Clone, Copy, Default)]
pub struct Comparison<'c> {
    pub parts: &'c [Part],
    /// The GPUs whose speeds say nothing, because another program used them or their clocks were locked.
    pub void: &'c [PartId],
    /// The parts that gave wrong answers. Work that is done wrongly may be done faster, so they are no yardstick.
    pub wrong: &'c [PartId],
}

/// One metric that is too low.
struct Shortfall<'m> {
    code: Code,
    blamed: &'m PartId,
    metric: &'m Metric,
    /// The limit that it missed.
    limit: f64,
    text: String,
}

/// One speed, among the others that it is compared with.
struct Subject<'m> {
    metric: &'m Metric,
    /// The same speed of like parts that gave right answers.
    siblings: Vec<&'m Metric>,
    /// Every speed of the check.
    all: &'m [Metric],
}

fn noun(kind: PartKind) -> &'static str {
    match kind {
        PartKind::Gpu => "GPU",
        PartKind::Nic | PartKind::Plugin => "port",
        PartKind::Disk => "disk",
        PartKind::Drive => "drive",
        _ => "part",
    }
}

/// What to do about a slow part, where the advice of the finding's code, which is for GPUs and NICs, does not fit.
fn action(kind: PartKind) -> Option<&'static str> {
    match kind {
        PartKind::Gpu | PartKind::Nic => None,
        PartKind::Disk => Some(
            "Rule out other load on the disk, and check that the folder lies on the drive that was meant. If it is still slow, have the drive replaced.",
        ),
        PartKind::Drive => Some(
            "Rule out other load on the drive, and check its PCIe link and temperature in this report. If it is still slow, have it replaced.",
        ),
        PartKind::Plugin => Some("Rule out other load on the host, and check the plugin, its libfabric and the NIC."),
        _ => Some(
            "This speed is of the node as a whole. Rule out other load, and check the BIOS's settings and any part that another finding names.",
        ),
    }
}

/// The value that a speed measured after the burn had before it.
fn cold_value(metric: &Metric, all: &[Metric]) -> Option<f64> {
    let cold_name = metric.name.strip_suffix(HOT).filter(|_| metric.least_share.is_some())?;
    Some(all.iter().find(|cold| cold.name == cold_name && cold.part == metric.part)?.value)
}

impl<'m> Subject<'m> {
    /// The median of the siblings that keep up with the fastest. A slow majority therefore sets no norm.
    fn usual(&self) -> Option<f64> {
        let values = || self.siblings.iter().map(|sibling| sibling.value);
        let least = values().reduce(f64::max)? * self.metric.least_share.unwrap_or(0.0);
        median(values().filter(|&value| value >= least))
    }

    fn shortfall(&self, code: Code, limit: f64, reason: &str) -> Shortfall<'m> {
        let Metric { name, value, unit, part, .. } = self.metric;
        let text = format!("{name} is {} {unit}, {reason}", rounded(*value));
        Shortfall { code, blamed: part, metric: self.metric, limit, text }
    }

    /// Turns a shortfall that all like parts share into one of the node.
    fn of_all(&self, code: Code, own: Shortfall<'m>) -> Shortfall<'m> {
        let text = format!("on every {}, {}", noun(self.metric.part.kind()), own.text);
        Shortfall { code, blamed: NODE, text, ..own }
    }

    fn behind_siblings(&self, share: Option<f64>, code: Code) -> Option<Shortfall<'m>> {
        let usual = self.usual()?;
        let share = share.filter(|share| self.metric.value < share * usual)?;
        let percent = 100.0 * self.metric.value / usual;
        let reason =
            format!("{percent:.0}% of its siblings' {} where {:.0}% is the least", rounded(usual), 100.0 * share);
        Some(self.shortfall(code, share * usual, &reason))
    }

    /// `if_all` is the code for a node whose other parts are no better than a warning.
    fn under(&self, floor: Option<f64>, code: Code, if_all: Code) -> Option<Shortfall<'m>> {
        let metric = self.metric;
        let floor = floor.filter(|&floor| metric.value < floor)?;
        let reason = match (code, &metric.floor_source) {
            (Code::SlowWarning, _) => format!("where a healthy part should reach {}", rounded(floor)),
            (_, Some(source)) => format!("under the floor of {} ({source})", rounded(floor)),
            (_, None) => format!("under the floor of {}", rounded(floor)),
        };
        let own = self.shortfall(code, floor, &reason);
        let are_all_low = self.usual().is_some_and(|usual| usual < metric.warn_floor.unwrap_or(floor));
        Some(if are_all_low { self.of_all(if_all, own) } else { own })
    }

    fn behind_cold_speed(&self) -> Option<Shortfall<'m>> {
        let lost_from =
            |metric: &Metric| cold_value(metric, self.all).filter(|cold| metric.value < LEAST_SHARE_WHEN_HOT * cold);
        let cold = lost_from(self.metric)?;
        let reason = format!("and was {} cold; it should keep {:.0}%", rounded(cold), 100.0 * LEAST_SHARE_WHEN_HOT);
        let own = self.shortfall(Code::SlowWhenHot, LEAST_SHARE_WHEN_HOT * cold, &reason);
        // This part keeps up with its siblings, so they have lost about as much.
        Some(if self.siblings.is_empty() { own } else { self.of_all(Code::SlowWhenHot, own) })
    }

    /// The gravest way in which the speed falls short.
    fn judge(&self) -> Option<Shortfall<'m>> {
        let metric = self.metric;
        let slow = if metric.part.kind() == PartKind::Nic { Code::NicSlow } else { Code::Slow };
        self.behind_siblings(metric.least_share, slow)
            .or_else(|| self.under(metric.floor, slow, Code::AllSlow))
            .or_else(|| self.behind_cold_speed())
            .or_else(|| self.behind_siblings(metric.warn_share, Code::SlowWarning))
            .or_else(|| self.under(metric.warn_floor, Code::SlowWarning, Code::SlowWarning))
    }
}

/// One finding from all the shortfalls of one code on one part.
fn finding(shortfalls: &[Shortfall]) -> Finding {
    let first = &shortfalls[0];
    let mut texts: Vec<String> = shortfalls.iter().take(MOST_LISTED).map(|each| each.text.clone()).collect();
    if shortfalls.len() > MOST_LISTED {
        texts.push(format!("and {} more", shortfalls.len() - MOST_LISTED));
    }
    let names: Vec<&str> = shortfalls.iter().map(|each| each.metric.name.as_str()).collect();
    let opening = if first.code == Code::SlowWarning { "On the slow side" } else { "Too slow" };
    let mut finding = Finding::new(first.code, first.blamed, format!("{opening}: {}.", texts.join("; ")));
    if let Some(action) = action(first.metric.part.kind()) {
        finding.action = action.into();
    } else if first.code == Code::SlowWhenHot && first.blamed == NODE {
        finding.action = Code::AllSlow.entry().action.into();
    }
    finding.about(names.join(" "))
}

impl Comparison<'_> {
    fn shortfalls<'m>(&self, all: &'m [Metric]) -> Vec<Shortfall<'m>> {
        let has_limit = |metric: &&Metric| metric.floor.or(metric.least_share).is_some();
        let judged: Vec<&Metric> =
            all.iter().filter(has_limit).filter(|each| !self.void.contains(&each.part)).collect();
        let class_of_part = |id: &PartId| self.parts.iter().find(|part| part.id == *id)?.class.as_deref();
        let key = |metric: &'m Metric| {
            (&metric.name, &metric.kernel, metric.class.as_deref().or_else(|| class_of_part(&metric.part)))
        };
        let mut yardsticks = BTreeMap::<_, Vec<&Metric>>::new();
        for &metric in judged.iter().filter(|metric| !self.wrong.contains(&metric.part)) {
            yardsticks.entry(key(metric)).or_default().push(metric);
        }
        let judge = |metric: &'m Metric| {
            let alike = yardsticks.get(&key(metric)).into_iter().flatten().copied();
            Subject { metric, siblings: alike.filter(|other| other.part != metric.part).collect(), all }.judge()
        };
        judged.into_iter().filter_map(judge).collect()
    }

    /// Returns one finding for each part that is slow in the metrics of one check.
    pub fn findings(&self, metrics: &[Metric]) -> Vec<Finding> {
        let mut groups: Vec<Vec<Shortfall>> = Vec::new();
        for new in self.shortfalls(metrics) {
            match groups.iter_mut().find(|group| group[0].code == new.code && group[0].blamed == new.blamed) {
                Some(group) if group.iter().any(|old| old.metric.name == new.metric.name) => {}
                Some(group) => group.push(new),
                None => groups.push(vec![new]),
            }
        }
        groups.iter().map(|group| finding(group)).collect()
    }

    /// Whether a second measurement could change what is said of some part: all that it misses, it misses narrowly.
    /// `is_hot` picks the speeds from after the burn, or else those from before.
    pub fn has_near_miss(&self, metrics: &[Metric], is_hot: bool) -> bool {
        let mut shortfalls = self.shortfalls(metrics);
        shortfalls.retain(|each| each.metric.name.ends_with(HOT) == is_hot && each.metric.can_be_pooled());
        let is_near = |each: &Shortfall| each.metric.value >= NEAR_MISS * each.limit;
        let has_only_near = |part| shortfalls.iter().filter(|each| each.blamed == part).all(is_near);
        shortfalls.iter().any(|each| has_only_near(each.blamed))
    }
}

#[cfg(test)]
mod tests;
