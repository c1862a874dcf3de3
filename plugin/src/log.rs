//! Writes to NCCL's log.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_ulong};
use std::sync::Mutex;

use crate::abi::{LOG_WARN, Logger};
use crate::lock;

const LOG_INFO: c_int = 3;
/// NCCL_INIT and NCCL_NET.
const SUBSYSTEMS: c_ulong = 0x11;

static LOGGER: Mutex<Logger> = Mutex::new(None);

pub fn use_logger(logger: Logger) {
    *lock(&LOGGER) = logger;
}

fn write(level: c_int, text: &str) {
    let (Some(logger), Ok(text)) = (*lock(&LOGGER), CString::new(text)) else { return };
    // SAFETY: the format takes one string.
    unsafe { logger(level, SUBSYSTEMS, c"qualify".as_ptr(), 0, c"NET/OFI %s".as_ptr(), text.as_ptr()) }
}

pub fn warn(text: &str) {
    write(LOG_WARN, text);
}

pub fn info(text: &str) {
    write(LOG_INFO, text);
}
