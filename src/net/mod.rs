//! The communication software: where NCCL and its network plugin come from, and driving a plugin with no NCCL.

pub mod abi;
pub mod channel;
pub mod footprint;
mod library;
pub mod plugin;
mod stack;

pub use library::Library;
pub use stack::{Origin, Stack};
