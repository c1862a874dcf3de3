//! Tells whether a GPU node is fit to accept, names the part to replace if it is not, and signs the report.
//!
//! The interface is the command line and the files that it writes. docs/architecture.md describes the inside.

mod checks;
mod cli;
mod escape;
mod export;
mod fabric;
mod fleet;
mod gpu;
mod image;
mod input;
mod libraries;
mod logs;
mod messages;
mod net;
mod node;
mod output;
mod profile;
mod rdma;
mod report;
mod run;
mod stats;
mod superbench;
#[cfg(test)]
mod tests;

pub use cli::main;
