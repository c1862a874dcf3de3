//! The little that is kept of each report, so that ten thousand fit in memory.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;

use crate::check::RateKind;
use crate::checks;
use crate::model::{Code, Effect, Finding, NODE, Part, PartId, PartKind, THERMAL_RESISTANCE};
use crate::report::{Run, Verdict};
use crate::stats::median;

/// A text that many reports have, kept once.
pub type InternedStr = Arc<str>;

/// The fields of report.json that `fleet` needs.
#[derive(Deserialize)]
pub struct ReportExcerpt<'j> {
    pub verdict: Verdict,
    pub run: Run,
    parts: Vec<Part>,
    #[serde(borrow)]
    checks: Vec<Check<'j>>,
}

#[derive(Deserialize)]
struct Check<'j> {
    id: String,
    #[serde(borrow)]
    metrics: Vec<Metric<'j>>,
    findings: Vec<Finding>,
}

#[derive(Deserialize)]
struct Metric<'j> {
    #[serde(borrow)]
    name: Cow<'j, str>,
    value: Option<f64>,
    #[serde(borrow)]
    unit: Cow<'j, str>,
    part: PartId,
    peer: Option<serde::de::IgnoredAny>,
    class: Option<String>,
    least_share: Option<f64>,
}

/// One metric of like parts, in like runs.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Series {
    pub check: InternedStr,
    pub name: InternedStr,
    pub class: InternedStr,
    pub suite: InternedStr,
    pub unit: InternedStr,
    /// Whether the metric was measured between pairs. Each part then has the median over its peers.
    pub is_paired: bool,
    /// Whether a part that is slow in this metric is rejected. That takes a metric that is steady, and due to the part
    /// alone.
    pub rejects: bool,
}

impl Series {
    pub fn is_rate(&self) -> bool {
        self.unit.ends_with("/s")
    }

    pub fn is_thermal_resistance(&self) -> bool {
        *self.name == *THERMAL_RESISTANCE
    }
}

#[derive(Clone, Copy)]
pub struct Sample {
    /// The index of the [`Series`].
    pub series: u32,
    /// The index of the part in [`ReportSummary::measured`].
    pub part: u32,
    pub value: f32,
}

pub struct PartSummary {
    pub id: Arc<PartId>,
    /// The kernel's name for the part, by which a fabric run knows a NIC.
    pub name: Option<InternedStr>,
    pub location: Option<InternedStr>,
    pub model: Option<InternedStr>,
    pub part_number: Option<InternedStr>,
    pub index: Option<u32>,
    pub serial: Option<InternedStr>,
    pub uuid: Option<InternedStr>,
    pub versions: Vec<(InternedStr, InternedStr)>,
    pub has_ports: bool,
}

impl PartSummary {
    /// Whether this is a whole part of that kind, and not a piece of one.
    pub fn is_a(&self, kind: PartKind) -> bool {
        self.id.kind() == kind && self.id.piece_name().is_none()
    }

    pub fn identity(&self) -> Option<&InternedStr> {
        self.serial.as_ref().or(self.uuid.as_ref())
    }

    /// Whether both are the same physical part, or `None` if that cannot be told. A serial number takes root to read,
    /// so one report may have only the UUID.
    pub fn is_same_as(&self, other: &Self) -> Option<bool> {
        let same = |a: &Option<InternedStr>, b: &Option<InternedStr>| Some(a.as_ref()? == b.as_ref()?);
        same(&self.serial, &other.serial).or(same(&self.uuid, &other.uuid))
    }
}

pub struct ReportSummary {
    pub folder: String,
    pub run: Run,
    pub verdict: Verdict,
    /// Why the report may not come from the buyer's request at all.
    pub auth_error: Option<String>,
    /// Why the report, if genuine, is no evidence of a pass.
    pub disqualifiers: Vec<String>,
    pub parts: Vec<PartSummary>,
    /// The parts that are missing, and of which only the location is known.
    pub empty_slots: Vec<PartSummary>,
    /// The findings that are more than notes.
    pub findings: Vec<Finding>,
    /// What the comparison with other nodes found, without rejecting.
    pub remarks: Vec<String>,
    /// The parts that have samples.
    pub measured: Vec<Arc<PartId>>,
    pub samples: Vec<Sample>,
}

impl ReportSummary {
    pub fn is_evidence(&self) -> bool {
        self.auth_error.is_none() && self.disqualifiers.is_empty()
    }

    pub fn is_fabric(&self) -> bool {
        self.run.suite == crate::model::Suite::Fabric.name()
    }

    pub fn part(&self, id: &PartId) -> Option<&PartSummary> {
        self.parts.iter().find(|part| *part.id == *id)
    }

    /// The location of a part, of the whole that it is a piece of, or of the ends of a link.
    pub fn location_of(&self, id: &PartId) -> Option<String> {
        id.location_by(|id| {
            self.parts.iter().chain(&self.empty_slots).find(|part| *part.id == *id)?.location.as_deref()
        })
    }

    /// A part's name in a remark, with its location first.
    pub fn title_of(&self, id: &PartId) -> String {
        id.title(self.location_of(id).as_deref(), None)
    }

    /// The serial numbers and UUIDs of the GPUs.
    pub fn gpu_identities(&self) -> impl Iterator<Item = &InternedStr> {
        self.parts.iter().filter(|part| part.is_a(PartKind::Gpu)).flat_map(|gpu| [&gpu.serial, &gpu.uuid]).flatten()
    }

    pub fn failures(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.effect == Effect::Fail && !self.run.planted_faults)
    }

    /// The node's name among the hosts of a fabric run.
    pub fn host(&self) -> &str {
        self.run.host.as_ref().unwrap_or(&self.run.node)
    }
}

/// The report that says what a node is made of now.
pub fn latest<'d>(history: &[&'d ReportSummary]) -> &'d ReportSummary {
    let genuine = history.iter().rfind(|summary| summary.auth_error.is_none());
    genuine.or(history.last()).expect("a node has a report")
}

/// Whether a serial number is one of the placeholders that firmware puts into an empty field.
fn is_placeholder(serial: &str) -> bool {
    let plain = serial.replace(|letter: char| !letter.is_ascii_alphanumeric(), "").to_lowercase();
    let words = ["na", "none", "unknown", "notspecified", "notavailable", "defaultstring", "tobefilledbyoem"];
    plain.chars().all(|letter| "0f".contains(letter))
        || "01234567890".contains(&plain) && plain.len() >= 9
        || words.contains(&plain.as_str())
        || plain.contains("serial")
}

/// Summarises reports, and keeps one copy of each text, part id and series that they share.
#[derive(Default)]
pub struct Interner {
    texts: HashSet<InternedStr>,
    part_ids: HashSet<Arc<PartId>>,
    series_indices: HashMap<Series, u32>,
    pub series: Vec<Series>,
}

impl Interner {
    fn intern(&mut self, text: &str) -> InternedStr {
        if let Some(known) = self.texts.get(text) {
            return known.clone();
        }
        let new = InternedStr::from(text);
        self.texts.insert(new.clone());
        new
    }

    fn intern_id(&mut self, id: &PartId) -> Arc<PartId> {
        if let Some(known) = self.part_ids.get(id) {
            return known.clone();
        }
        let new = Arc::new(id.clone());
        self.part_ids.insert(new.clone());
        new
    }

    fn series_index(&mut self, series: Series) -> u32 {
        *self.series_indices.entry(series).or_insert_with_key(|series| {
            self.series.push(series.clone());
            self.series.len() as u32 - 1
        })
    }

    fn summarise_part(&mut self, part: &Part) -> PartSummary {
        let is_version = |name: &str| name == "firmware" || crate::facts::VERSIONS.contains(&name);
        let versions = part.details.iter().filter(|(name, _)| is_version(name));
        let identity =
            |text: &Option<String>| text.as_deref().filter(|text| !is_placeholder(text)).map(InternedStr::from);
        PartSummary {
            id: self.intern_id(&part.id),
            name: part.details.get("name").map(|name| self.intern(name)),
            location: part.location.as_ref().map(|location| self.intern(location)),
            part_number: part.part_number.as_ref().map(|number| self.intern(number)),
            index: part.index,
            model: part.model.as_ref().map(|model| self.intern(model)),
            serial: identity(&part.serial),
            uuid: identity(&part.uuid),
            versions: versions.map(|(name, version)| (self.intern(name), self.intern(version))).collect(),
            has_ports: part.details.contains_key("ports"),
        }
    }

    /// What a part must share with another to be compared with it. A part that the report does not list, such as a
    /// NUMA node, takes the class of the whole node.
    fn class(&mut self, id: &PartId, of_metric: Option<&str>, parts: &[Part]) -> InternedStr {
        let of = |part: &Part| part.class.clone().or(part.model.clone()).unwrap_or_default();
        let whole = id.whole();
        if whole != NODE
            && let Some(card) = parts.iter().find(|part| part.id == whole)
        {
            return self.intern(format!("{} {}", of(card), of_metric.unwrap_or_default()).trim());
        }
        let mut facts = Vec::new();
        for node in parts.iter().filter(|part| part.id == NODE) {
            facts.extend(node.model.clone());
            facts.extend(node.details.get("processor").cloned());
        }
        let gpus = Vec::from_iter(parts.iter().filter(|part| part.is_a(PartKind::Gpu)));
        if let Some(first) = gpus.first() {
            facts.push(format!("{} × {}", gpus.len(), of(first)));
        }
        self.intern(&facts.join(", "))
    }

    /// The report's speeds and thermal resistances, and the parts that they are of. Parts that another program used have none.
    fn samples(&mut self, excerpt: &ReportExcerpt, in_use: &[&PartId]) -> (Vec<Arc<PartId>>, Vec<Sample>) {
        let ReportExcerpt { run, parts, checks, .. } = excerpt;
        let suite = self.intern(&format!("{} {}", run.suite, run.suite_version));
        let mut measured = Vec::<Arc<PartId>>::new();
        let mut classes = HashMap::new();
        let mut values = BTreeMap::<(u32, u32), Vec<f64>>::new();
        for (check, metric) in checks.iter().flat_map(|check| check.metrics.iter().map(move |metric| (check, metric))) {
            let is_speed = metric.unit.ends_with("/s") || ["ns", "us", "µs", "ms"].contains(&&*metric.unit);
            if !is_speed && metric.name != THERMAL_RESISTANCE || in_use.contains(&&metric.part) {
                continue;
            }
            // A sample is an f32, and a value beyond its range would spoil the statistics of its whole series.
            let Some(value) = metric.value.filter(|value| (0.0..=f32::MAX.into()).contains(value)) else { continue };
            let (part, kind, class) = classes.entry((&metric.part, &metric.class)).or_insert_with(|| {
                let index = measured.iter().position(|known| **known == metric.part).unwrap_or_else(|| {
                    measured.push(self.intern_id(&metric.part));
                    measured.len() - 1
                });
                (index as u32, metric.part.kind(), self.class(&metric.part, metric.class.as_deref(), parts))
            });
            let is_own = *kind == PartKind::Gpu || *kind == PartKind::Nic && metric.least_share.is_some();
            let series = Series {
                check: self.intern(&check.id),
                name: self.intern(&metric.name),
                class: class.clone(),
                suite: suite.clone(),
                unit: self.intern(&metric.unit),
                is_paired: metric.peer.is_some(),
                rejects: is_own && metric.unit.ends_with("/s") && checks::rate_kind(&check.id) != RateKind::Library,
            };
            values.entry((self.series_index(series), *part)).or_default().push(value);
        }
        let sample = |((series, part), values)| Some(Sample { series, part, value: median(values)? as f32 });
        (measured, values.into_iter().filter_map(sample).collect())
    }

    pub fn summarise(
        &mut self,
        excerpt: ReportExcerpt,
        folder: String,
        auth_error: Option<String>,
        disqualifiers: Vec<String>,
    ) -> ReportSummary {
        let mut findings: Vec<Finding> = Vec::new();
        for finding in excerpt.checks.iter().flat_map(|check| &check.findings) {
            let is_repeat = |old: &Finding| old.part == finding.part && old.message == finding.message;
            if finding.effect > Effect::Info && !findings.iter().any(is_repeat) {
                findings.push(finding.clone());
            }
        }
        let in_use = Vec::from_iter(findings.iter().filter(|found| found.is(Code::InUse)).map(|found| &found.part));
        let is_evidence = auth_error.is_none() && disqualifiers.is_empty();
        let (measured, samples) = if is_evidence { self.samples(&excerpt, &in_use) } else { Default::default() };
        let is_described = |part: &&Part| {
            part.id == NODE
                || part.serial.is_some()
                || part.uuid.is_some()
                || part.model.is_some()
                || !part.details.is_empty()
        };
        let parts = excerpt.parts.iter().filter(is_described).map(|part| self.summarise_part(part)).collect();
        let is_empty_slot = |part: &&Part| !is_described(part) && part.location.is_some();
        let empty_slots = excerpt.parts.iter().filter(is_empty_slot).map(|part| self.summarise_part(part)).collect();
        let run = Run { libraries: Vec::new(), ..excerpt.run };
        ReportSummary {
            folder,
            run,
            verdict: excerpt.verdict,
            auth_error,
            disqualifiers,
            parts,
            empty_slots,
            findings,
            remarks: Vec::new(),
            measured,
            samples,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_empty_field_is_no_serial_number() {
        let empty =
            ["", "0", "N/A", "00000000", "FFFFFFFF", "To Be Filled By O.E.M.", "0123456789", "System Serial Number"];
        assert_eq!(empty.map(super::is_placeholder), [true; 8]);
        assert_eq!(["1654923001234", "1234", "F0A1"].map(super::is_placeholder), [false; 3]);
    }
}
