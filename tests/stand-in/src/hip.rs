//! The part of HIP that qualify uses. Memory, events and graphs are the stand-in CUDA's, and kernels are interpreted.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;

use crate::cdna::{Kernel, Launch, Program, UNITS};
use crate::cuda::{self, ALLOCATIONS, GPU, Graph, NODE, gpu, queue, spend};
use crate::peers::{self, MAPPED, Token};
use crate::{exports, put, put_text};

const INVALID_VALUE: u32 = 1;
const NO_BINARY: u32 = 209;
const ILLEGAL_ADDRESS: u32 = 700;
const FINE_GRAINED: u32 = 1;
/// About what the interpreter takes, so that a batch of launches is sized for it.
const INSTRUCTION_SECONDS: f64 = 300e-9;

static ON_HOST: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());
static FOR_PEERS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

thread_local! {
    /// What the interpreter found, which stands in for the name of the error.
    static COMPLAINT: RefCell<CString> = RefCell::new(c"hipErrorOfTheStandIn".into());
}

fn complain(complaint: String) -> u32 {
    COMPLAINT.set(CString::new(complaint).unwrap());
    ILLEGAL_ADDRESS
}

fn allocations() -> Vec<std::ops::Range<u64>> {
    let mapped = MAPPED.lock().unwrap().iter().map(|(&start, &(bytes, _))| (start, bytes)).collect();
    let all = [ALLOCATIONS.lock().unwrap().clone(), ON_HOST.lock().unwrap().clone(), mapped];
    all.into_iter().flatten().map(|(start, bytes)| start..start + bytes).collect()
}

/// Not in the order of their addresses.
fn numbered(number: u32) -> &'static crate::node::Gpu {
    &NODE.gpus[NODE.gpus.len() - 1 - number as usize]
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(_: u32) -> *const c_char {
    COMPLAINT.with_borrow(|complaint| complaint.as_ptr())
}

exports! {
    fn hipInit(_: u32) { if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() { 100 } else { NODE.cuda_status } }
    fn hipRuntimeGetVersion(version: *mut u32) { put(version, NODE.hip_version.unwrap_or(60_342_134)) }
    fn hipGetLastError() { 0 }
    fn hipGetDeviceCount(count: *mut u32) { put(count, NODE.gpus.len() as u32) }
    fn hipDeviceGetPCIBusId(address: *mut u8, _: i32, number: u32) { put_text(address, &numbered(number).pci) }
    fn hipSetDevice(number: u32) { u32::from(GPU.get_or_init(|| numbered(number)).pci != numbered(number).pci) }
    fn hipDeviceGetName(name: *mut u8, _: i32, _: i32) { put_text(name, "Stand-in Instinct") }
    fn hipDeviceGetAttribute(value: *mut u32, attribute: u32, _: i32) { assert_eq!(attribute, 63); put(value, UNITS.len() as u32) }
    fn hipDeviceCanAccessPeer(can: *mut u32, _: u32, _: u32) { put(can, 1) }

    fn hipMemGetInfo(free: *mut u64, total: *mut u64) { cuda::cuMemGetInfo_v2(free, total) }
    fn hipMalloc(address: *mut u64, bytes: u64) { cuda::cuMemAlloc_v2(address, bytes) }
    fn hipExtMallocWithFlags(address: *mut u64, bytes: u64, kind: u32) {
        if kind != FINE_GRAINED && NODE.architecture == "gfx90a" {
            return INVALID_VALUE;
        }
        let status = hipMalloc(address, bytes);
        FOR_PEERS.lock().unwrap().push(*address);
        status
    }
    fn hipHostMalloc(address: *mut u64, bytes: u64, _: u32) {
        cuda::cuMemHostAlloc(address, bytes, 0);
        ON_HOST.lock().unwrap().insert(*address, bytes);
        0
    }
    fn hipFree(address: u64) { cuda::cuMemFree_v2(address) }
    fn hipHostFree(address: u64) { ON_HOST.lock().unwrap().remove(&address); cuda::cuMemFreeHost(address) }
    fn hipMemcpy(to: *mut u8, from: *const u8, bytes: usize, _: u32) { cuda::cuMemcpyDtoH_v2(to, from, bytes) }
    fn hipMemcpyAsync(to: *mut u8, from: *const u8, bytes: usize, _: u32, _: usize) { cuda::cuMemcpyAsync(to, from, bytes, 0) }
    fn hipMemsetD8Async(address: *mut u8, value: u8, bytes: usize, _: usize) { cuda::cuMemsetD8Async(address, value, bytes, 0) }
    fn hipIpcGetMemHandle(token: *mut Token, address: u64) {
        assert!(FOR_PEERS.lock().unwrap().contains(&address), "a peer would see stale data in ordinary memory");
        peers::cuIpcGetMemHandle(token, address)
    }
    fn hipIpcOpenMemHandle(address: *mut u64, token: Token, _: u32) { peers::cuIpcOpenMemHandle_v2(address, token, 0) }
    fn hipIpcCloseMemHandle(address: u64) { peers::cuIpcCloseMemHandle(address) }
    fn hsa_amd_portable_export_dmabuf(_: u64, _: usize, descriptor: *mut i32, offset: *mut u64) {
        peers::cuMemGetHandleForAddressRange(descriptor) | put(offset, 0)
    }

    fn hipModuleLoadData(module: *mut *const Program, image: *const u8) {
        let program = Box::leak(Box::new(Program::at(image)));
        if program.architecture == NODE.architecture { put(module, program) } else { NO_BINARY }
    }
    fn hipModuleGetFunction(function: *mut *const Kernel, program: &Program, name: *const c_char) {
        program.kernel(CStr::from_ptr(name).to_str().unwrap()).map_or_else(complain, |kernel| put(function, Box::leak(kernel.into())))
    }
    fn hipModuleLaunchKernel(
        kernel: &'static Kernel, blocks: u32, _: u32, _: u32, threads: u32, _: u32, _: u32, shared_bytes: u32, _: usize,
        parameters: *const *const u8
    ) {
        let arguments = std::slice::from_raw_parts(*parameters, kernel.argument_bytes).to_vec();
        queue(move || {
            let (arguments, allocations, faulty_unit) = (&arguments, allocations(), gpu().wrong_sm);
            let outcome = kernel.run(Launch { blocks, threads, shared_bytes, arguments, allocations, faulty_unit });
            outcome.map_or_else(complain, |instructions| spend(instructions as f64 * INSTRUCTION_SECONDS))
        })
    }

    fn hipStreamCreateWithFlags(stream: *mut usize, _: u32) { put(stream, 1) }
    fn hipStreamSynchronize(_: usize) { 0 }
    fn hipStreamQuery(_: usize) { 0 }
    fn hipEventCreateWithFlags(event: *mut *mut f64, _: u32) { cuda::cuEventCreate(event, 0) }
    fn hipEventRecord(event: *mut f64, _: usize) { cuda::cuEventRecord(event, 0) }
    fn hipEventSynchronize(_: usize) { 0 }
    fn hipEventElapsedTime(milliseconds: *mut f32, start: &f64, end: &f64) { cuda::cuEventElapsedTime(milliseconds, start, end) }
    fn hipEventDestroy(event: *mut f64) { cuda::cuEventDestroy_v2(event) }
    fn hipStreamBeginCapture(_: usize, _: u32) { cuda::cuStreamBeginCapture_v2(0, 0) }
    fn hipStreamEndCapture(_: usize, graph: *mut *mut Graph) { cuda::cuStreamEndCapture(0, graph) }
    fn hipGraphInstantiateWithFlags(ready: *mut usize, graph: usize, _: u64) { put(ready, graph) }
    fn hipGraphDestroy(_: usize) { 0 }
    fn hipGraphLaunch(graph: &Graph, _: usize) { cuda::cuGraphLaunch(graph, 0) }
    fn hipGraphExecDestroy(graph: *mut Graph) { cuda::cuGraphExecDestroy(graph) }
}
