//! The checks of a node's facts, on copies of its files. They need no GPU driver and no image.

mod files;
mod locations;
mod lspci;
mod order;
mod rails;
mod real;
mod server;
pub mod tree;
