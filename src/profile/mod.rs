//! What the node should be: a profile that buyer and vendor agree on, and the limits of each GPU model.

mod models;

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use models::{Model, Models};

use crate::image::sha512;

const FORMAT: u32 = 1;

/// Lowest acceptable values, by check id and then by metric name.
pub type Floors = BTreeMap<String, BTreeMap<String, f64>>;

#[derive(Debug, thiserror::Error)]
#[error("{file}: {problem}")]
pub struct Error {
    pub file: String,
    pub problem: String,
}

/// How large the work is. Changing any of it is a departure from the suite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sizes {
    /// The side of the square GEMMs.
    pub gemm: u32,
    /// K of each skinny FP8 GEMM, whose output is 512 x 1024.
    pub skinny_depths: Vec<u32>,
    pub bandwidth_mib: u32,
    pub copy_mib: u32,
    /// All host memory that a host check may use. By default it follows the size of the machine.
    pub host_mib: Option<u32>,
    /// Multiplies the time that each measurement takes.
    pub time_scale: f64,
}

impl Default for Sizes {
    fn default() -> Self {
        let skinny_depths = vec![19_712, 171_712];
        Self { gemm: 8192, skinny_depths, bandwidth_mib: 4096, copy_mib: 256, host_mib: None, time_scale: 1.0 }
    }
}

/// What every GPU should have. Whatever is left out is taken from the GPU's own defaults.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Expected {
    pub pcie_generation: Option<u32>,
    pub pcie_width: Option<u32>,
    pub power_watts: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    #[serde(rename = "format")]
    _format: u32,
    pub name: String,
    pub gpus: Option<u32>,
    pub gpu: Expected,
    pub floors: Floors,
    /// Codes of warnings that fail the node.
    pub promote: Vec<String>,
    pub sizes: Sizes,
    /// How long past its planned time a worker may take before it counts as hung.
    pub patience_seconds: Option<u32>,
    #[serde(skip)]
    pub file: String,
    #[serde(skip)]
    pub sha512: String,
}

/// Reads a versioned TOML file, with or without a byte-order mark.
fn parse<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Version {
        format: Option<u32>,
    }
    let error = |problem: String| Error { file: file.to_owned(), problem };
    let text = str::from_utf8(bytes).map_err(|cause| error(format!("it is not UTF-8 text: {cause}")))?;
    let text = text.trim_start_matches('\u{feff}');
    let explain = |cause: toml::de::Error| error(cause.to_string().trim_end().to_owned());
    match toml::from_str::<Version>(text).map_err(explain)?.format {
        Some(FORMAT) => toml::from_str(text).map_err(explain),
        Some(other) => Err(error(format!("it has format {other}, and this version of qualify reads format {FORMAT}"))),
        None => Err(error(format!("it needs the line `format = {FORMAT}` at its top"))),
    }
}

impl Profile {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let file = path.display().to_string();
        match std::fs::read(path) {
            Ok(bytes) => Self::parse(&file, &bytes),
            Err(cause) => Err(Error { file, problem: format!("the profile cannot be read: {cause}") }),
        }
    }

    fn parse(file: &str, bytes: &[u8]) -> Result<Self, Error> {
        let mut profile = Self { file: file.to_owned(), sha512: sha512(bytes), ..parse(file, bytes)? };
        if profile.name.is_empty() {
            profile.name = Path::new(file).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        }
        let sizes = &profile.sizes;
        let mut ranges: Vec<(String, f64, f64, f64)> = vec![
            ("sizes.gemm".into(), sizes.gemm.into(), 1.0, 65_536.0),
            ("sizes.bandwidth_mib".into(), sizes.bandwidth_mib.into(), 1.0, 65_536.0),
            ("sizes.copy_mib".into(), sizes.copy_mib.into(), 1.0, 16_384.0),
            ("sizes.host_mib".into(), sizes.host_mib.unwrap_or(1).into(), 1.0, 1e8),
            ("sizes.time_scale".into(), sizes.time_scale, 0.001, 1000.0),
            ("patience_seconds".into(), profile.patience_seconds.unwrap_or(1).into(), 1.0, 86_400.0),
            ("gpu.pcie_generation".into(), profile.gpu.pcie_generation.unwrap_or(1).into(), 1.0, 8.0),
            ("gpu.pcie_width".into(), profile.gpu.pcie_width.unwrap_or(1).into(), 1.0, 32.0),
        ];
        ranges.extend(sizes.skinny_depths.iter().map(|&depth| ("sizes.skinny_depths".into(), depth.into(), 1.0, 1e6)));
        for (check, floors) in &profile.floors {
            ranges.extend(floors.iter().map(|(name, &floor)| (format!("floors.{check:?}.{name}"), floor, 0.0, 1e9)));
        }
        match ranges.into_iter().find(|&(_, value, least, most)| !(least..=most).contains(&value)) {
            Some((key, value, least, most)) => {
                Err(profile.error(format!("{key} is {value}, and must be from {least} to {most}")))
            }
            None => Ok(profile),
        }
    }

    pub fn error(&self, problem: String) -> Error {
        Error { file: self.file.clone(), problem }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        Profile::parse("order.toml", text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        let profile = Profile::parse("a/order.toml", "\u{feff}format = 1\r\ngpus = 8\r\n".as_bytes()).unwrap();
        assert_eq!((profile.name.as_str(), profile.gpus, profile.sizes), ("order", Some(8), Sizes::default()));
    }

    #[test]
    fn mistakes_are_refused_with_their_place() {
        let unknown = refusal("format = 1\n[gpu]\npcie_widht = 16\n");
        assert!(["order.toml", "line 3", "pcie_widht"].iter().all(|part| unknown.contains(part)), "{unknown}");
        assert!(refusal("").contains("needs the line `format = 1`"));
        assert!(refusal("format = 2\nnew_key = 1").contains("has format 2"));
        assert!(refusal("format = 1\nsizes.gemm = 0").contains("sizes.gemm is 0"));
        assert!(refusal("format = 1\nfloors.\"gpu.gemm\".x = nan").contains("x is NaN"));
    }
}
