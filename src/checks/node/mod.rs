//! The checks of the node's facts, logs and counters. They start no work.

pub mod bmc;
pub mod counters;
pub mod drives;
pub mod logs;
pub mod nccl_topology;
pub mod parts;
pub mod pcie;
pub mod ports;
pub mod settings;
pub mod transceivers;
