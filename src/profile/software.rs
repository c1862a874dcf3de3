//! What is asked of the node's software, and what is known about NCCL's versions.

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
    /// Without these too.
    pub require: Vec<Package>,
    /// In place of CUDA's where it is installed, and else the CPU's.
    pub onnx_providers: Vec<Provider>,
}

/// A library that one check goes through. Its name is also that of its pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Package {
    Blas,
    Cudnn,
    Onnxruntime,
    Nvcuvid,
    Vulkan,
}

impl Package {
    pub fn title(self) -> &'static str {
        ["cuBLASLt or hipBLASLt", "cuDNN", "ONNX Runtime", "NVIDIA's video decoding library", "The Vulkan loader"]
            [self as usize]
    }

    /// How the name of its file starts. `None` if it is for the other maker's GPUs.
    pub fn file(self, is_amd: bool) -> Option<&'static str> {
        match (self, is_amd) {
            (Self::Blas, false) => Some("libcublasLt.so"),
            (Self::Blas, true) => Some("libhipblaslt.so"),
            (Self::Cudnn | Self::Nvcuvid, true) => None,
            (Self::Cudnn, _) => Some("libcudnn.so"),
            (Self::Onnxruntime, _) => Some("libonnxruntime.so"),
            (Self::Nvcuvid, _) => Some("libnvcuvid.so"),
            (Self::Vulkan, _) => Some("libvulkan.so"),
        }
    }
}

/// Of ONNX Runtime.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Cpu,
    Cuda,
    Tensorrt,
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
