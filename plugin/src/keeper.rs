//! The thread that drives every port while NCCL is not calling. So a silent peer is a dead one, and not a busy one.
#![allow(unsafe_code)]

use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use crate::{Cause, Result, lock, nics};

const TICK: Duration = Duration::from_millis(50);
/// A longer gap means that this process was stopped, which is not held against its peers.
const LONGEST_TICK: Duration = Duration::from_millis(250);

/// Held during each tick.
static HAS_ENDED: Mutex<bool> = Mutex::new(false);

fn keep() {
    let mut last = Instant::now();
    loop {
        std::thread::sleep(TICK);
        let (has_ended, passed) = (lock(&HAS_ENDED), std::mem::replace(&mut last, Instant::now()).elapsed());
        if *has_ended {
            return;
        }
        nics::all().iter().for_each(|nic| lock(&nic.port).tick(passed.min(LONGEST_TICK)));
    }
}

/// Runs before libfabric's own destructor.
extern "C" fn at_exit() {
    // A child of a fork has no keeper, and its locks may be held for ever.
    if OWNER.get() == Some(&std::process::id()) {
        *lock(&HAS_ENDED) = true;
        for mut port in nics::all().iter().map(|nic| lock(&nic.port)) {
            port.linger();
            port.dismiss_porters();
        }
    }
}

static OWNER: std::sync::OnceLock<u32> = std::sync::OnceLock::new();

pub fn start() -> Result<()> {
    static STARTED: Once = Once::new();
    let mut outcome = Ok(());
    STARTED.call_once(|| {
        OWNER.get_or_init(std::process::id);
        // SAFETY: the library is never unmapped.
        unsafe { libc::atexit(at_exit) };
        outcome = std::thread::Builder::new().name("ofi-keeper".into()).spawn(keep).map(drop);
    });
    outcome.map_err(|error| Cause::System.error(format!("its thread could not be started: {error}")))
}
