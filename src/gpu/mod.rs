//! Driving a GPU: one narrow device interface, and the measured loads built on it. Only workers call into here;
//! the supervisor uses the data types.

pub mod abi;
pub mod amdgpu;
pub mod audit;
pub mod choice;
pub mod cuda;
mod device;
pub mod gemm;
pub mod hip;
pub mod management;
pub mod memory;
pub mod nccl;
pub mod nvml;
pub mod tally;
pub mod terms;
pub mod timing;
pub mod train;
pub mod units;

pub use device::{
    Buffer, Cause, Device, Error, Graph, Kernel, Mark, Place, Properties, Result, Stream, architecture_name,
};
