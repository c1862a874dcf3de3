//! What judging a reading yields, and whom it is about.

use serde::{Deserialize, Serialize};

use crate::gpu::timing::Rate;
use crate::node::Link;
use crate::report::{Code, Finding, Keep, Metric};

/// Healthy GPUs of one model differ by a few percent under a power limit.
pub const LIKE_SIBLINGS: f64 = 0.92;

#[derive(Clone, Debug, Default)]
pub struct Subject {
    pub part: String,
    /// The PCIe link that a GPU should have.
    pub link: Option<Link>,
}

/// A result that must be the same, to the bit, on every GPU that gives one under this name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub name: String,
    pub part: String,
    pub digest: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Judgement {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub metrics: Vec<Metric>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub answers: Vec<Answer>,
}

impl From<Finding> for Judgement {
    fn from(finding: Finding) -> Self {
        Self { findings: vec![finding], ..Self::default() }
    }
}

impl Judgement {
    pub fn is_empty(&self) -> bool {
        self.metrics.is_empty() && self.findings.is_empty() && self.answers.is_empty()
    }

    pub fn find(&mut self, code: Code, part: &str, message: impl Into<String>) {
        self.findings.push(Finding::new(code, part, message));
    }

    pub fn metric(&mut self, part: &str, name: &str, value: f64, unit: &str, keep: Keep) -> &mut Metric {
        let (name, unit, part) = (name.into(), unit.into(), part.into());
        self.metrics.push_mut(Metric {
            name,
            value,
            unit,
            part,
            peer: None,
            class: None,
            keep,
            floor: None,
            least_share: None,
            samples: Vec::new(),
        })
    }

    /// A speed, which is held against floors and against the part's siblings.
    pub fn rate(&mut self, part: &str, name: &str, rate: Rate, unit: &str) -> &mut Metric {
        let metric = self.metric(part, name, rate.value, unit, Keep::Lowest);
        (metric.samples, metric.least_share) = (rate.samples, Some(LIKE_SIBLINGS));
        metric
    }
}
