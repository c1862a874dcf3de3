//! The part of NCCL that qualify uses. Ranks meet through files, and no network plugin is ever called.

use std::cell::{Cell, RefCell};
use std::ffi::c_char;

use half::{bf16, f16};

use crate::cuda::{NODE, gpu, queue, spend};
use crate::kernels::at;
use crate::{exports, node, put};

const SIZES: [usize; 10] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2];

#[repr(C)]
pub struct Id([u64; 16]);

#[derive(Clone, Copy, Default)]
struct Communicator {
    id: u64,
    rank: usize,
    ranks: usize,
    meetings: u64,
}

thread_local! {
    static OWN: Cell<Communicator> = Cell::default();
    /// The sends and the receives of a group, each with its address and its bytes, in the order of the peers.
    static GROUP: RefCell<[Vec<(u64, usize)>; 2]> = RefCell::default();
}

/// Returns what every rank brought.
fn meet(own: &[u8]) -> Vec<Vec<u8>> {
    let Communicator { id, rank, ranks, meetings } = OWN.get();
    OWN.set(Communicator { meetings: meetings + 1, ..OWN.get() });
    let file = |rank: usize, meeting: u64| node::folder().join(format!("nccl-{id}-{rank}-{meeting}"));
    std::fs::write(file(rank, u64::MAX), own)
        .and_then(|()| std::fs::rename(file(rank, u64::MAX), file(rank, meetings)))
        .unwrap();
    let _ = std::fs::remove_file(file(rank, meetings.wrapping_sub(2)));
    let wait = |rank| loop {
        match std::fs::read(file(rank, meetings)) {
            Ok(bytes) => break bytes,
            Err(_) => std::thread::sleep(std::time::Duration::from_micros(200)),
        }
    };
    spend(10e-6 + own.len() as f64 / 10e9);
    (0..ranks).map(wait).collect()
}

fn sum(all: Vec<Vec<u8>>, kind: usize) -> Vec<u8> {
    let add = |a: u64, b: u64| match kind {
        6 => (f16::from_bits(a as u16) + f16::from_bits(b as u16)).to_bits().into(),
        7 => (f32::from_bits(a as u32) + f32::from_bits(b as u32)).to_bits().into(),
        8 => (f64::from_bits(a) + f64::from_bits(b)).to_bits(),
        9 => (bf16::from_bits(a as u16) + bf16::from_bits(b as u16)).to_bits().into(),
        _ => a.wrapping_add(b),
    };
    let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    let pair = |(a, b): (&[u8], &[u8])| add(word(a), word(b)).to_le_bytes().into_iter().take(SIZES[kind]);
    // Backwards, which must make no difference.
    let add_all = |a: Vec<u8>, b: Vec<u8>| a.chunks(SIZES[kind]).zip(b.chunks(SIZES[kind])).flat_map(pair).collect();
    all.into_iter().rev().reduce(add_all).unwrap()
}

/// `result` makes this rank's output from every rank's `bytes`.
fn collective(from: u64, to: u64, bytes: usize, result: impl Fn(Vec<Vec<u8>>, usize) -> Vec<u8> + 'static) -> u32 {
    queue(move || {
        let result = result(meet(unsafe { at(from, bytes) }), OWN.get().rank);
        unsafe { at(to, result.len()) }.copy_from_slice(&result);
        0
    })
}

exports! {
    fn ncclGetVersion(version: *mut u32) { put(version, NODE.nccl_version.unwrap_or(22_809)) }
    fn ncclGetUniqueId(id: *mut Id) { put(id, Id([std::process::id().into(); 16])) }
    fn ncclCommInitRank(handle: *mut usize, ranks: u32, id: Id, rank: u32) {
        assert!(["=lo", "=fabric0"].contains(&std::env::var("NCCL_SOCKET_IFNAME").unwrap().as_str()));
        OWN.set(Communicator { id: id.0[15], rank: rank as usize, ranks: ranks as usize, meetings: 0 });
        put(handle, 1)
    }
    fn ncclCommGetAsyncError(_: usize, status: *mut u32) { put(status, 0) }
    fn ncclCommDestroy(_: usize) { 0 }

    fn ncclAllReduce(from: u64, to: u64, count: usize, kind: u32) {
        collective(from, to, count * SIZES[kind as usize], move |all, _| sum(all, kind as usize))
    }
    fn ncclReduce(from: u64, to: u64, count: usize, kind: u32, _: u32, root: u32) {
        let result = move |all, rank| if rank == root as usize { sum(all, kind as usize) } else { Vec::new() };
        collective(from, to, count * SIZES[kind as usize], result)
    }
    fn ncclBroadcast(from: u64, to: u64, count: usize, kind: u32, root: u32) {
        collective(from, to, count * SIZES[kind as usize], move |mut all, _| all.swap_remove(root as usize))
    }
    fn ncclAllGather(from: u64, to: u64, count: usize, kind: u32) {
        while gpu().hangs_in.as_deref() == Some("ncclAllGather") {
            std::thread::park();
        }
        collective(from, to, count * SIZES[kind as usize], |all, _| all.concat())
    }
    fn ncclReduceScatter(from: u64, to: u64, count: usize, kind: u32) {
        let share = count * SIZES[kind as usize];
        collective(from, to, share * OWN.get().ranks, move |all, rank| {
            let mut own = sum(all, kind as usize)[rank * share..][..share].to_vec();
            own[0] ^= u8::from(gpu().wrong_in_nccl);
            own
        })
    }

    fn ncclGroupStart() { 0 }
    fn ncclSend(from: u64, count: usize, kind: u32) { GROUP.with_borrow_mut(|group| group[0].push((from, count * SIZES[kind as usize]))); 0 }
    fn ncclRecv(to: u64, count: usize, kind: u32) { GROUP.with_borrow_mut(|group| group[1].push((to, count * SIZES[kind as usize]))); 0 }
    fn ncclGroupEnd() {
        let [sends, receives] = GROUP.take();
        queue(move || {
            let all = meet(&sends.iter().flat_map(|&(from, bytes)| at::<u8>(from, bytes).to_vec()).collect::<Vec<u8>>());
            for (&(to, bytes), sent) in receives.iter().zip(all) {
                at(to, bytes).copy_from_slice(&sent[OWN.get().rank * bytes..][..bytes]);
            }
            0
        })
    }

    // The algorithm is an all-reduce that takes a second longer, so that a test can tell that it ran.
    fn mscclLoadAlgo(file: *const c_char, handle: *mut u32) { put(handle, 77 * u32::from(libc::access(file, libc::R_OK) == 0)) }
    fn mscclRunAlgo(from: u64, _: u64, _: u64, to: u64, _: u64, _: u64, count: usize, kind: u32, _: u32, _: u32, _: u32, handle: u32) {
        assert_eq!(handle, 77);
        spend(1.0) | ncclAllReduce(from, to, count, kind)
    }
}
