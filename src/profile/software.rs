//! What is asked of NCCL and its plugin, and what is known about their versions.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Error, parse};
use crate::image::Files;

const FILE: &str = "nccl.toml";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Software {
    /// Without NCCL the run is incomplete.
    pub require_nccl: bool,
    /// Of the plugin's file.
    pub plugin_sha512: Option<String>,
    pub msccl_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownHang {
    pub versions: Vec<String>,
    pub problem: String,
    pub source: String,
}

impl KnownHang {
    pub fn load(topology: &Files) -> Result<Vec<Self>, Error> {
        #[derive(Deserialize)]
        struct File {
            hangs: Vec<KnownHang>,
        }
        let hangs = |bytes| parse::<File>(&format!("topology/{FILE}"), bytes).map(|file| file.hangs);
        topology.get(FILE).map_or(Ok(Vec::new()), hangs)
    }
}
