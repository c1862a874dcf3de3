//! RDMA traffic through libibverbs, which is loaded at run time. Only workers call into here.

mod abi;
pub mod traffic;
pub mod verbs;

use serde::{Deserialize, Serialize};

/// What went wrong, in words.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// A library, a permission or a limit is in the way. Nothing is known to be broken.
    #[error("{0}")]
    Environment(String),
    /// The other end never answered.
    #[error("{0}")]
    Unreachable(String),
    /// The NIC reported an error, or did not finish.
    #[error("{0}")]
    Failed(String),
    #[error("{0}")]
    Corrupt(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<crate::gpu::Error> for Error {
    fn from(error: crate::gpu::Error) -> Self {
        Self::Environment(error.message)
    }
}
