//! What two plugins tell each other: handles, control messages and the tags of data.

use bytemuck::{Pod, Zeroable};

use crate::abi::{HANDLE_BYTES, MOST_GROUPED};

/// Its last byte is the version of this protocol.
pub const MAGIC: u32 = u32::from_le_bytes(*b"QOF1");

const SEQUENCE_BITS: u32 = 9;
const CONNECTION_SHIFT: u32 = 32 + SEQUENCE_BITS;
/// The top bit of a tag is some providers' own.
pub const CONNECTION_MASK: u64 = (1 << (63 - CONNECTION_SHIFT)) - 1;
/// The bits of a tag that differ within one connection.
pub const WITHIN_CONNECTION: u64 = (1 << CONNECTION_SHIFT) - 1;

/// An endpoint's address, padded with zeros.
pub type Name = [u8; 64];

/// What `listen` gives NCCL to take to the peer.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Handle {
    pub magic: u32,
    pub padding: u32,
    /// Random, so that an endpoint is told from a later one at the same address.
    pub endpoint: u64,
    pub listener: u64,
    pub name: Name,
}

const _: () = assert!(size_of::<Handle>() <= HANDLE_BYTES);

/// The kinds of control message.
pub mod kind {
    /// To a listener. The body is the sender's name.
    pub const CONNECT: u32 = 1;
    pub const ACCEPT: u32 = 2;
    pub const REFUSE: u32 = 3;
    /// The body is `count` credits.
    pub const CREDIT: u32 = 4;
    pub const HEARTBEAT: u32 = 5;
    /// In this and its answer, `count` is the number of messages that this end has sent or received.
    pub const CLOSE: u32 = 6;
    pub const CLOSED: u32 = 7;
}

/// Says how many receives have ever been posted for a tag, modulo 2^32.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Credit {
    pub tag: i32,
    pub posted: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Control {
    pub magic: u32,
    pub kind: u32,
    pub from_endpoint: u64,
    pub to_endpoint: u64,
    /// A connection or a listener, at each end.
    pub from: u64,
    pub to: u64,
    pub count: u64,
    pub body: [Credit; MOST_GROUPED],
}

impl Control {
    pub fn new(kind: u32, from: u64, to: u64) -> Self {
        Self { magic: MAGIC, kind, from, to, ..Self::zeroed() }
    }
}

/// With the place in the tag's sequence in it, no provider has to keep messages in order.
pub fn tag(receiver: u64, tag: i32, sequence: u32) -> u64 {
    (receiver & CONNECTION_MASK) << CONNECTION_SHIFT
        | u64::from(sequence % (1 << SEQUENCE_BITS)) << 32
        | u64::from(tag.cast_unsigned())
}
