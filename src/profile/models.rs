//! The speed floors of each GPU model, from topology/gpus/.

use serde::Deserialize;

use super::{Error, Floors, parse};
use crate::image::Files;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    #[serde(rename = "format")]
    _format: u32,
    pub name: String,
    /// The one file with no PCI id holds the loose floors of every other model.
    pci_id: Option<String>,
    power_watts: Option<u32>,
    /// Where the floors come from, and how many cards were measured for them.
    pub source: String,
    pub cards: u32,
    /// The speeds of a typical card, and the share of them that every card must reach.
    pub typical: Floors,
    least_share: f64,
}

impl Model {
    pub fn floor(&self, check: &str, metric: &str) -> Option<f64> {
        Some(self.least_share * self.typical.get(check)?.get(metric)?)
    }

    pub fn is_calibrated(&self) -> bool {
        self.pci_id.is_some()
    }
}

pub struct Models {
    calibrated: Vec<Model>,
    other: Model,
}

impl Models {
    pub fn load(topology: &Files) -> Result<Self, Error> {
        let files = topology.iter().filter(|(name, _)| name.starts_with("gpus/"));
        let models = files.map(|(name, bytes)| parse(&format!("topology/{name}"), bytes));
        let (calibrated, mut others): (Vec<Model>, Vec<Model>) =
            models.collect::<Result<Vec<Model>, Error>>()?.into_iter().partition(Model::is_calibrated);
        let missing = || Error { file: "topology/gpus".into(), problem: "no file holds the loose floors".into() };
        Ok(Self { calibrated, other: others.pop().ok_or_else(missing)? })
    }

    #[cfg(test)]
    pub fn all(&self) -> impl Iterator<Item = &Model> {
        self.calibrated.iter().chain([&self.other])
    }

    /// The same chip is sold at several power limits, and sustained speed follows the limit.
    pub fn find(&self, pci_id: &str, power_watts: Option<u32>) -> &Model {
        let matches = |model: &&Model| model.pci_id.as_deref() == Some(pci_id) && model.power_watts == power_watts;
        self.calibrated.iter().find(matches).unwrap_or(&self.other)
    }
}
