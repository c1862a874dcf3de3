//! The report: its contents, its page, and the signed folder that holds them. docs/report.md gives the format.

mod codes;
mod finding;
pub mod folder;
mod heat;
mod html;
pub mod keys;
mod plot;
pub mod search;
pub mod terms;

use serde::{Deserialize, Serialize};

pub use crate::node::NODE;
pub use codes::Code;
pub use finding::{Effect, Finding, Severity};

pub const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Incomplete,
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    NotApplicable,
    Pass,
    Warn,
    Incomplete,
    Fail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Report {
    pub format: u32,
    pub verdict: Verdict,
    pub headline: String,
    pub run: Run,
    pub parts: Vec<Part>,
    pub checks: Vec<CheckResult>,
    pub inventory: crate::node::Inventory,
    pub stages: Vec<StageSpan>,
    pub telemetry: Telemetry,
}

/// What was run, on what terms, and by which program.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Run {
    pub id: String,
    pub node: String,
    /// In a run across nodes, its name in the list of hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// By the node's clock, which may be wrong.
    pub started: String,
    pub seconds: f64,
    pub suite: String,
    pub suite_version: u32,
    /// In hexadecimal. All the run's random data comes from it.
    pub seed: String,
    pub challenge: Option<String>,
    pub profile: Option<Named>,
    pub image: Named,
    pub libraries: Vec<Named>,
    pub signer: String,
    pub one_off_key: bool,
    /// The least time that any part spent under the checked load of the burn.
    pub checked_load_seconds: f64,
    pub partial: bool,
    pub replayed: bool,
    pub planted_faults: bool,
    pub resized: bool,
    pub recovered: bool,
    /// Every way in which the run differs from the plain suite.
    pub departures: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Named {
    pub name: String,
    pub sha512: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Part {
    pub id: String,
    pub kind: String,
    pub parent: Option<String>,
    pub pci: Option<String>,
    pub serial: Option<String>,
    pub uuid: Option<String>,
    pub model: Option<String>,
    /// Parts are compared only with those of the same class.
    pub class: Option<String>,
    pub details: std::collections::BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct CheckResult {
    pub id: String,
    pub status: Status,
    pub seconds: f64,
    pub metrics: Vec<Metric>,
    pub findings: Vec<Finding>,
}

/// Which value stands when a metric is measured more than once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    Lowest,
    Highest,
    Sum,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Metric {
    pub name: String,
    pub value: f64,
    pub unit: String,
    pub part: String,
    /// The other end, for a measurement between two parts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
    /// In place of the class of its part.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    pub keep: Keep,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub floor: Option<f64>,
    /// The least share of its siblings' median that the value must reach.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub least_share: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub samples: Vec<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct StageSpan {
    pub name: String,
    pub start_seconds: f64,
}

/// Every series has one value, or a null, for each of `seconds`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Telemetry {
    pub seconds: Vec<f32>,
    pub series: Vec<Series>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Series {
    pub part: String,
    pub name: String,
    pub values: Vec<Option<f32>>,
}

impl Metric {
    /// Where the same thing was measured before, one value stands.
    pub fn add_to(&self, metrics: &mut Vec<Self>) {
        match metrics.iter_mut().find(|old| (&old.name, &old.part, &old.peer) == (&self.name, &self.part, &self.peer)) {
            None => metrics.push(self.clone()),
            Some(old) if self.keep == Keep::Sum => old.value += self.value,
            Some(old) if (self.value < old.value) == (self.keep == Keep::Lowest) => *old = self.clone(),
            Some(_) => {}
        }
    }
}

impl Report {
    /// What a reader has to act on, worst first. A finding that only follows from another is left out, as is one
    /// that several checks repeat.
    pub fn causes(&self) -> Vec<&Finding> {
        let mut causes: Vec<&Finding> = Vec::new();
        for finding in self.checks.iter().flat_map(|check| &check.findings) {
            let repeated = causes.iter().any(|cause| cause.part == finding.part && cause.message == finding.message);
            if finding.effect > Effect::Info && !finding.is(Code::NotTested) && !repeated {
                causes.push(finding);
            }
        }
        if causes.iter().all(|cause| cause.effect < Effect::Incomplete) {
            causes.extend(
                self.checks.iter().flat_map(|check| &check.findings).filter(|finding| finding.is(Code::NotTested)),
            );
        }
        causes.sort_by_key(|finding| std::cmp::Reverse(finding.effect));
        causes
    }

    /// That of the part that can be replaced.
    pub fn serial_of(&self, id: &str) -> Option<&str> {
        self.parts.iter().find(|part| part.id == whole_part(id))?.serial.as_deref()
    }

    /// Like `gpu:0000:18:00.0/sm17 (serial 1234)`.
    pub fn describe_part(&self, id: &str) -> String {
        self.serial_of(id).map_or(id.to_owned(), |serial| format!("{id} (serial {serial})"))
    }
}

/// How serde spells a unit variant.
pub fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(String::from)).unwrap_or_default()
}

/// The GPU of an SM and the NIC of a port; any other part itself.
pub fn whole_part(id: &str) -> &str {
    id.split_once('/').map_or(id, |(whole, _)| whole)
}

/// Like `1h 5m 3s`.
pub fn span(seconds: f64) -> String {
    humantime::format_duration(std::time::Duration::from_secs(seconds.round() as u64)).to_string()
}
