//! A tuner that makes runs across nodes comparable. It does nothing where NCCL_ALGO or NCCL_PROTO is set, and needs
//! no network.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null;

use crate::abi::{Function, Object, PROTOCOLS, Status, Tuner};

const RING: usize = 1;
const LL128: usize = 1;
const SIMPLE: usize = 2;
/// The cost of what NCCL must not choose.
const RULED_OUT: f32 = -1.0;
/// From here on, a ring loads every link alike and latency no longer counts.
const LARGE_BYTES: usize = 64 << 20;

/// The context is this flag.
fn is_wanted(nodes: usize) -> bool {
    nodes > 1 && ["NCCL_ALGO", "NCCL_PROTO"].iter().all(|name| std::env::var_os(name).is_none())
}

pub fn adjust(costs: &mut [[f32; PROTOCOLS]], bytes: usize) {
    // LL128 reads a line as soon as its last word has landed, and no provider here promises that order.
    costs.iter_mut().for_each(|row| row[LL128] = RULED_OUT);
    if let Some(ring) = costs.get_mut(RING).filter(|ring| bytes >= LARGE_BYTES && ring[SIMPLE] != RULED_OUT) {
        ring[SIMPLE] = 0.0;
    }
}

extern "C" fn init_v2(_ranks: usize, nodes: usize, _logger: Object, context: &mut usize) -> Status {
    *context = is_wanted(nodes).into();
    0
}

extern "C" fn init_v5(context: &mut usize, _id: u64, ranks: usize, nodes: usize, logger: Object) -> Status {
    init_v2(ranks, nodes, logger, context)
}

/// This version has no table, so it can only choose.
extern "C" fn choose_v2(
    wanted: usize,
    _collective: c_int,
    bytes: usize,
    _: c_int,
    _: c_int,
    _: c_int,
    algorithm: &mut c_int,
    protocol: &mut c_int,
) -> Status {
    if wanted != 0 && bytes >= LARGE_BYTES {
        (*algorithm, *protocol) = (RING as c_int, SIMPLE as c_int);
    }
    0
}

/// Later versions only add arguments.
unsafe extern "C" fn choose_v3(
    wanted: usize,
    _collective: c_int,
    bytes: usize,
    _: c_int,
    costs: *mut [f32; PROTOCOLS],
    algorithms: c_int,
    protocols: c_int,
) -> Status {
    if wanted != 0 && protocols == PROTOCOLS as c_int {
        // SAFETY: NCCL passes a table of these dimensions.
        adjust(unsafe { std::slice::from_raw_parts_mut(costs, algorithms as usize) }, bytes);
    }
    0
}

extern "C" fn finalize() -> Status {
    0
}

const fn table(init: Function, choose: Function) -> Tuner {
    Tuner { name: c"qualify".as_ptr(), init, choose, finalize: finalize as Function, chunk_size: null() }
}

crate::exports::tables! { Tuner:
    ncclTunerPlugin_v2 = table(init_v2 as Function, choose_v2 as Function);
    ncclTunerPlugin_v3 = table(init_v2 as Function, choose_v3 as Function);
    ncclTunerPlugin_v4 = table(init_v2 as Function, choose_v3 as Function);
    ncclTunerPlugin_v5 = table(init_v5 as Function, choose_v3 as Function);
    ncclTunerPlugin_v6 = table(init_v5 as Function, choose_v3 as Function);
}
