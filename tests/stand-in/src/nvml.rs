//! The part of NVML that qualify uses. A device's handle is its index in node.json, plus one.

use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use nvml_wrapper_sys::bindings::{
    nvmlEccSramErrorStatus_t, nvmlEventData_t, nvmlMemory_v2_t, nvmlPciInfo_t, nvmlProcessInfo_t,
};

use crate::node::{self, Gpu};
use crate::{exports, put, put_text};

const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const TIMEOUT: u32 = 10;
const GPU_IS_LOST: u32 = 15;
const WRONG_VERSION: u32 = 25;

/// The device whose events are wanted, and the Xid that was last delivered for it.
static EVENTS: Mutex<(usize, Option<u64>)> = Mutex::new((0, None));

static CRC_ERRORS: AtomicU64 = AtomicU64::new(0);

fn listed() -> Vec<(usize, Gpu)> {
    (1..).zip(node::read().gpus).filter(|(_, gpu)| !gpu.not_in_nvml).collect()
}

fn with(handle: usize, answer: impl FnOnce(Gpu) -> u32) -> u32 {
    Some(node::read().gpus.swap_remove(handle - 1)).filter(|gpu| !gpu.lost).map_or(GPU_IS_LOST, answer)
}

/// Exports functions that give one number.
macro_rules! numbers {
    ($($name:ident($($selector:ident)?) |$gpu:tt| $value:expr;)*) => {
        exports! {$(
            fn $name(handle: usize, $($selector: u32,)? out: *mut u32) { with(handle, |$gpu| put(out, $value)) }
        )*}
    };
}

numbers! {
    nvmlDeviceGetMaxPcieLinkGeneration() |_| 5;
    nvmlDeviceGetGpuMaxPcieLinkGeneration() |_| 5;
    nvmlDeviceGetCurrPcieLinkGeneration() |_| 5;
    nvmlDeviceGetMaxPcieLinkWidth() |_| 16;
    nvmlDeviceGetCurrPcieLinkWidth() |gpu| gpu.link_width.unwrap_or(16);
    nvmlDeviceGetPcieReplayCounter() |_| 12;
    nvmlDeviceGetPowerManagementDefaultLimit() |_| 700_000;
    nvmlDeviceGetEnforcedPowerLimit() |_| 700_000;
    nvmlDeviceGetPowerUsage() |_| 693_000;
    nvmlDeviceGetTemperatureThreshold(_threshold) |_| 92;
    nvmlDeviceGetTemperature(_sensor) |gpu| gpu.celsius.unwrap_or(61);
    nvmlDeviceGetNvLinkRemoteDeviceType(_link) |_| 2;
    nvmlDeviceGetClockInfo(clock) |_| if clock == 1 { 1410 } else { 2619 };
}

exports! {
    fn nvmlInit_v2() { node::read().nvml_status }
    fn nvmlInitWithFlags(_: u32) { nvmlInit_v2() }
    fn nvmlShutdown() { 0 }
    fn nvmlSystemGetDriverVersion(version: *mut u8, _: u32) { put_text(version, "580.1") }
    fn nvmlDeviceGetCount_v2(count: *mut u32) { put(count, listed().len() as u32) }
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: *mut usize) { put(handle, listed()[index as usize].0) }
    fn nvmlDeviceGetHandleByPciBusId_v2(address: *const c_char, handle: *mut usize) {
        let address = CStr::from_ptr(address).to_str().unwrap();
        listed().iter().find(|(_, gpu)| gpu.pci == address).map_or(NOT_FOUND, |&(found, _)| put(handle, found))
    }
    fn nvmlDeviceGetPciInfo_v3(handle: usize, info: &mut nvmlPciInfo_t) {
        with(handle, |gpu| put_text(info.busId.as_mut_ptr().cast(), &format!("0000{}", gpu.pci.to_uppercase())))
    }

    fn nvmlDeviceGetName(handle: usize, out: *mut u8, _: u32) { with(handle, |_| put_text(out, "Stand-in GPU")) }
    fn nvmlDeviceGetUUID(handle: usize, out: *mut u8, _: u32) { with(handle, |gpu| put_text(out, &gpu.uuid())) }
    fn nvmlDeviceGetSerial(handle: usize, out: *mut u8, _: u32) { with(handle, |_| put_text(out, &format!("STANDIN{handle}"))) }
    fn nvmlDeviceGetVbiosVersion(handle: usize, out: *mut u8, _: u32) { with(handle, |_| put_text(out, "96.00.00.00.01")) }
    fn nvmlDeviceGetCudaComputeCapability(handle: usize, major: *mut i32, minor: *mut i32) {
        with(handle, |_| put(major, 9) | put(minor, 0))
    }
    fn nvmlDeviceGetMigMode(handle: usize, current: *mut u32, pending: *mut u32) {
        with(handle, |gpu| put(current, gpu.mig.into()) | put(pending, gpu.mig.into()))
    }
    fn nvmlDeviceGetMemoryInfo_v2(handle: usize, memory: &mut nvmlMemory_v2_t) {
        with(handle, |_| put(&mut memory.total, node::read().memory_kib << 10))
    }
    fn nvmlDeviceGetComputeRunningProcesses_v3(handle: usize, count: *mut u32, processes: *mut nvmlProcessInfo_t) {
        with(handle, |gpu| match gpu.process {
            None => put(count, 0),
            Some(_) if *count == 0 => put(count, 1) | INSUFFICIENT_SIZE,
            Some(id) => put(count, 1) | put(&raw mut (*processes).pid, id),
        })
    }

    fn nvmlDeviceGetNvLinkState(handle: usize, link: u32, out: *mut u32) {
        if link < 18 { with(handle, |gpu| put(out, (link + gpu.nvlinks_down < 18).into())) } else { NOT_SUPPORTED }
    }
    fn nvmlDeviceGetNvLinkErrorCounter(handle: usize, link: u32, counter: u32, count: *mut u64) {
        let growth = |gpu: Gpu| if gpu.noisy_link == Some(link) && counter == 2 { CRC_ERRORS.fetch_add(500, Ordering::Relaxed) } else { 0 };
        with(handle, |gpu| put(count, 3 + growth(gpu)))
    }

    fn nvmlDeviceGetEccMode(handle: usize, current: *mut u32, pending: *mut u32) { with(handle, |_| put(current, 1) | put(pending, 1)) }
    fn nvmlDeviceGetTotalEccErrors(handle: usize, kind: u32, _: u32, count: *mut u64) {
        with(handle, |gpu| put(count, if kind == 0 { gpu.corrected } else { gpu.uncorrectable }))
    }
    fn nvmlDeviceGetRemappedRows(handle: usize, corrected: *mut u32, uncorrectable: *mut u32, pending: *mut u32, failed: *mut u32) {
        with(handle, |gpu| if gpu.mig { NOT_SUPPORTED } else { put(corrected, 0) | put(uncorrectable, 0) | put(pending, 0) | put(failed, 0) })
    }
    fn nvmlDeviceGetSramEccErrorStatus(handle: usize, status: &mut nvmlEccSramErrorStatus_t) {
        let is_known = status.version == size_of_val(status) as u32 | 1 << 24;
        with(handle, |_| if is_known { put(&mut status.aggregateCor, 1) } else { WRONG_VERSION })
    }
    fn nvmlDeviceGetUtilizationRates(handle: usize, rates: *mut [u32; 2]) { with(handle, |_| put(rates, [100, 40])) }
    fn nvmlDeviceGetCurrentClocksThrottleReasons(handle: usize, reasons: *mut u64) { with(handle, |_| put(reasons, 0x04)) }

    fn nvmlEventSetCreate(set: *mut usize) { put(set, 1) }
    fn nvmlEventSetFree(_: usize) { 0 }
    fn nvmlDeviceRegisterEvents(handle: usize, _: u64, _: usize) {
        EVENTS.lock().unwrap().0 = handle;
        if node::read().no_events { NOT_SUPPORTED } else { 0 }
    }
    fn nvmlEventSetWait_v2(_: usize, event: &mut nvmlEventData_t, _: u32) {
        let (handle, delivered) = &mut *EVENTS.lock().unwrap();
        match node::read().gpus[*handle - 1].xid {
            Some(xid) if delivered.replace(xid) != Some(xid) => put(&mut event.eventType, 8) | put(&mut event.eventData, xid),
            _ => TIMEOUT,
        }
    }
}
