//! What judging a reading yields.

use serde::{Deserialize, Serialize};

use super::{Code, Effect, Finding, Keep, Metric, Part, PartId, Rate, Shares};

/// The digest of a result that must be the same, to the bit, on every GPU that gives one under this name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutputDigest {
    pub name: String,
    pub part: PartId,
    pub digest: String,
}

/// A metric that a check must deliver.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Evidence {
    /// The part that must have the metric. With `None`, any part will do.
    pub part: Option<PartId>,
    pub metric: String,
}

/// The journal stores these, so the names of the fields are fixed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Judgement {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub metrics: Vec<Metric>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub answers: Vec<OutputDigest>,
    /// Parts that the survey of the node does not list, such as power supplies. Each replaces any earlier one of its id.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Part>,
    /// Its speeds were measured again after a near miss, so their samples are pooled with the earlier ones.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_repeat: bool,
    /// Metrics that cannot exist, because the hardware or the node's library lacks what they measure.
    #[serde(skip)]
    pub excused: Vec<Evidence>,
}

impl From<Finding> for Judgement {
    fn from(finding: Finding) -> Self {
        Self::from_iter([finding])
    }
}

impl FromIterator<Finding> for Judgement {
    fn from_iter<I: IntoIterator<Item = Finding>>(findings: I) -> Self {
        Self { findings: findings.into_iter().collect(), ..Self::default() }
    }
}

impl Judgement {
    /// Whether it has nothing for the journal.
    pub fn is_empty(&self) -> bool {
        self.metrics.is_empty() && self.findings.is_empty() && self.answers.is_empty() && self.parts.is_empty()
    }

    /// Whether one of its findings is enough to keep the run from passing.
    pub fn prevents_pass(&self) -> bool {
        self.findings.iter().any(|finding| finding.effect >= Effect::Incomplete)
    }

    pub fn append(&mut self, other: Self) {
        self.metrics.extend(other.metrics);
        self.findings.extend(other.findings);
        self.answers.extend(other.answers);
        self.parts.extend(other.parts);
        self.excused.extend(other.excused);
    }

    pub fn find(&mut self, code: Code, part: &PartId, message: impl Into<String>) {
        self.findings.push(Finding::new(code, part, message));
    }

    /// Adds a finding, unless there is one about the same matter.
    pub fn find_once(&mut self, finding: Finding) {
        if !self.findings.iter().any(|earlier| earlier.is_like(&finding)) {
            self.findings.push(finding);
        }
    }

    /// Says that `part` cannot have these metrics. The caller adds the finding that lists them as untested.
    pub fn excuse(&mut self, part: &PartId, metrics: impl IntoIterator<Item = String>) {
        self.excused.extend(metrics.into_iter().map(|metric| Evidence { part: Some(part.clone()), metric }));
    }

    pub fn metric(&mut self, part: &PartId, name: &str, value: f64, unit: &str, keep: Keep) -> &mut Metric {
        self.metrics.push_mut(Metric {
            name: name.into(),
            value,
            unit: unit.into(),
            part: part.clone(),
            peer: None,
            class: None,
            kernel: None,
            keep,
            floor: None,
            warn_floor: None,
            floor_source: None,
            least_share: None,
            warn_share: None,
            samples: Vec::new(),
        })
    }

    /// Adds a speed, which is held against floors and against the part's siblings.
    pub fn rate(&mut self, part: &PartId, name: &str, rate: &Rate, unit: &str) -> &mut Metric {
        let metric = self.metric(part, name, rate.value, unit, Keep::Lowest);
        metric.samples.clone_from(&rate.samples);
        metric.compare_by(Shares::STEADY_OF_SIBLINGS)
    }
}
