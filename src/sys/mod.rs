//! Foreign interfaces, under their makers' names: one file for each library, with only what qualify uses.
//!
//! A C enum is declared as an integer, since a newer library may return a value that a Rust enum would lack. The
//! `headers_` tests compile the declarations against the makers' headers; a file says so where no test holds it.

pub mod cublaslt;
pub mod cuda;
pub mod cudnn;
mod declare;
pub mod ethtool;
#[cfg(test)]
pub mod header_check;
pub mod hip;
pub mod hipblaslt;
pub mod ibverbs;
pub mod ipmi;
pub mod nccl;
pub mod nccl_net;
#[cfg(test)]
mod nccl_plugin_tests;
pub mod nccl_tuner;
pub mod nvcuvid;
pub mod nvme;
pub mod ofi_plugin;

pub use declare::{Called, DevicePointer, Handle};

/// The NUL-terminated string that a library has written into `buffer`, or an empty one if there is no NUL.
pub fn string_in(buffer: &[u8]) -> String {
    std::ffi::CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}
