//! A network plugin that passes every call on to a real one, but for the fault that node.json plants in it.

use std::ffi::CString;
use std::sync::LazyLock;

use crate::cuda::NODE;
use crate::net::{DMA_BUF, Function, GPU_MEMORY, Net, Tuner};

type Entry = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize, usize) -> u32;

// Places in the table.
const PROPERTIES: usize = 3;
const CONNECT: usize = 5;
const REGISTER: usize = 7;
const REGISTER_DMA_BUF: usize = 8;
const SEND: usize = 10;
const RECEIVE: usize = 11;
const TEST: usize = 13;
const CLOSE_RECEIVE: usize = 15;

static REAL: LazyLock<usize> = LazyLock::new(|| unsafe {
    let library = libc::dlopen(CString::new(NODE.real_plugin.clone()).unwrap().as_ptr(), libc::RTLD_NOW);
    assert!(!library.is_null(), "the real plugin");
    libc::dlsym(library, c"ncclNetPlugin_v12".as_ptr()) as usize
});

/// No entry has more arguments, and all are integers.
#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn pass<const PLACE: usize>(
    a: usize,
    b: usize,
    c: usize,
    mut d: usize,
    e: usize,
    mut f: usize,
    g: usize,
    h: usize,
) -> u32 {
    let fault = NODE.plugin_fault.as_str();
    unsafe {
        match (fault, PLACE) {
            // A size of the trial of groups, where no other process can notice.
            ("block", SEND) if c == 2501 => loop {
                std::thread::park();
            },
            ("stall", TEST) => return 0,
            ("crash", RECEIVE) => libc::abort(),
            ("crash-on-bad-address", CONNECT) if *(c as *const u64) == 0 => libc::abort(),
            ("leak", CLOSE_RECEIVE) => _ = std::hint::black_box(libc::malloc(16)),
            ("corrupt", SEND) if c == 1 << 20 => *(b as *mut u8).add(777) ^= 2,
            // The stand-in's GPU memory is host memory.
            ("reach-gpu", REGISTER | REGISTER_DMA_BUF) => (d, f) = (1, usize::MAX),
            _ => {}
        }
        let status = (*(*REAL as *const Entry).add(PLACE))(a, b, c, d, e, f, g, h);
        match (fault, PLACE) {
            ("swallow-errors", TEST | CONNECT) => return 0,
            ("reach-gpu", PROPERTIES) => *(b as *mut i32).add(6) |= GPU_MEMORY | DMA_BUF,
            _ => {}
        }
        status
    }
}

macro_rules! passed {
    ($($field:ident $place:literal)*) => {
        Net { name: c"stand-in".as_ptr(), $($field: pass::<$place> as Function,)* optional: [std::ptr::null(); 3], set_attributes: std::ptr::null() }
    };
}

#[unsafe(no_mangle)]
static ncclNetPlugin_v12: Net = passed! {
    init 1 devices 2 properties 3 listen 4 connect 5 accept 6 register 7 register_dma_buf 8 deregister 9 send 10
    receive 11 flush 12 test 13 close_send 14 close_receive 15 close_listen 16 finalize 20
};

extern "C" fn start_tuner() -> u32 {
    assert!(NODE.plugin_fault != "crash-in-tuner");
    0
}

extern "C" fn choose(_: usize, _: u32, _: usize, _: u32, cost: &mut f32) -> u32 {
    *cost *= f32::from(NODE.plugin_fault != "tune-regardless");
    0
}

#[unsafe(no_mangle)]
static ncclTunerPlugin_v3: Tuner = Tuner {
    name: c"stand-in".as_ptr(),
    init: start_tuner as Function,
    choose: choose as Function,
    finalize: start_tuner as Function,
    chunk_size: std::ptr::null(),
};
