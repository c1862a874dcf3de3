//! The checks of the host's processors, memory and disks.

pub mod burn;
pub mod cpu;
pub mod disk;
pub mod drives;
mod mapping;
pub mod memory_bandwidth;
pub mod memory_test;
pub mod numa;
mod threads;
