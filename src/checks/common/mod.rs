//! What several checks share. Nothing here is a check itself.

pub mod correctness;
pub mod fallback;
pub mod library;
pub mod links;
pub mod load_clock;
pub mod nccl;
pub mod peer_access;
pub mod products;
pub mod training;
pub mod unread;
