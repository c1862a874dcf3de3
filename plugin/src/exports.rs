//! The net interface in each of its versions. Arguments at the end of a call that are not used are left undeclared,
//! which the C calling convention allows, so that one function serves several versions.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::abi::{Counters, Function, GPU_MEMORY, HANDLE_BYTES, Logger, MOST_GROUPED, Net, Object, Status};
use crate::fabric::Memory;
use crate::nics::{self, Nic};
use crate::port::{Buffer, Id, Port, nic_of};
use crate::wire::Handle;
use crate::{Cause, Result, keeper, lock, log};

/// The calls of `init` that `finalize` has not yet answered.
static USERS: AtomicUsize = AtomicUsize::new(0);

fn report(call: impl FnOnce() -> Result<()>) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(call));
    let Err(error) = outcome.unwrap_or_else(|_| Err(Cause::Internal.error("the plugin panicked"))) else { return 0 };
    log::warn(&error.message);
    error.cause as Status
}

fn nic(index: c_int) -> Result<&'static Nic> {
    let found = usize::try_from(index).ok().and_then(|index| nics::all().get(index));
    found.ok_or_else(|| Cause::Argument.error("there is no such NIC, or the object is not this plugin's"))
}

fn on_nic(index: c_int, call: impl FnOnce(&mut Port) -> Result<()>) -> Status {
    report(|| {
        let mut port = lock(&nic(index)?.port);
        call(&mut port).map_err(|error| error.within(&port.label))
    })
}

/// NCCL holds numbers, not addresses, so one that is stale gives an error.
fn on_owner(object: Id, call: impl FnOnce(&mut Port) -> Result<()>) -> Status {
    on_nic(nic_of(object), call)
}

/// The type of sizes: `int` up to v8, and `size_t` from v9.
trait Size: Copy + TryInto<usize> {
    fn bytes(self) -> Result<usize> {
        self.try_into().map_err(|_| Cause::Argument.error("a size is negative"))
    }
}

impl Size for c_int {}
impl Size for usize {}

extern "C" fn init(logger: Logger) -> Status {
    log::use_logger(logger);
    report(|| nics::discover().and_then(|()| keeper::start()).map(|()| _ = USERS.fetch_add(1, Ordering::Relaxed)))
}

extern "C" fn init_v11(context: &mut usize, _id: u64, _configuration: Object, logger: Logger) -> Status {
    *context = 1;
    init(logger)
}

extern "C" fn finalize() -> Status {
    report(|| {
        if USERS.fetch_sub(1, Ordering::Relaxed) == 1 {
            nics::all().iter().for_each(|nic| lock(&nic.port).finalize());
        }
        Ok(())
    })
}

extern "C" fn devices(count: &mut c_int) -> Status {
    *count = nics::all().len() as c_int;
    0
}

unsafe extern "C" fn properties<const VERSION: u32>(index: c_int, out: *mut u8) -> Status {
    // SAFETY: NCCL passes the struct of the table's version.
    report(|| nic(index).map(|nic| unsafe { nic.properties().write(VERSION, out) }))
}

extern "C" fn listen(index: c_int, handle: &mut [u8; HANDLE_BYTES], listener: &mut Id) -> Status {
    on_nic(index, |port| {
        let made = port.listen()?;
        handle[..size_of::<Handle>()].copy_from_slice(bytemuck::bytes_of(&made));
        *listener = made.listener;
        Ok(())
    })
}

extern "C" fn listen_v11(_: Object, index: c_int, handle: &mut [u8; HANDLE_BYTES], listener: &mut Id) -> Status {
    listen(index, handle, listener)
}

/// Writes the object, or null if there is none yet.
fn give(out: &mut Id, object: Result<Option<Id>>) -> Result<()> {
    *out = 0;
    object.map(|object| *out = object.unwrap_or(0))
}

extern "C" fn connect(index: c_int, handle: &[u8; HANDLE_BYTES], out: &mut Id) -> Status {
    on_nic(index, |port| give(out, port.connect(&bytemuck::pod_read_unaligned(&handle[..size_of::<Handle>()]))))
}

extern "C" fn connect_v10(index: c_int, _configuration: Object, handle: &[u8; HANDLE_BYTES], out: &mut Id) -> Status {
    connect(index, handle, out)
}

extern "C" fn connect_v11(_: Object, index: c_int, handle: &[u8; HANDLE_BYTES], out: &mut Id) -> Status {
    connect(index, handle, out)
}

extern "C" fn accept(listener: Id, out: &mut Id) -> Status {
    on_owner(listener, |port| give(out, port.accept(listener)))
}

extern "C" fn register<S: Size>(connection: Id, start: usize, size: S, kind: c_int, out: &mut Id) -> Status {
    let memory = if kind == GPU_MEMORY { Memory::Gpu } else { Memory::Host };
    on_owner(connection, |port| give(out, port.register(connection, [start, size.bytes()?], memory).map(Some)))
}

extern "C" fn register_dma_buf(
    connection: Id,
    start: usize,
    bytes: usize,
    kind: c_int,
    offset: u64,
    descriptor: c_int,
    out: &mut Id,
) -> Status {
    if descriptor < 0 {
        return register(connection, start, bytes, kind, out);
    }
    let memory = Memory::DmaBuf { descriptor, offset };
    on_owner(connection, |port| give(out, port.register(connection, [start, bytes], memory).map(Some)))
}

extern "C" fn deregister(connection: Id, region: Id) -> Status {
    on_owner(connection, |port| port.deregister(region))
}

extern "C" fn send<S: Size>(connection: Id, start: usize, size: S, tag: c_int, region: Id, out: &mut Id) -> Status {
    on_owner(connection, |port| give(out, port.send(connection, Buffer { start, bytes: size.bytes()?, tag, region })))
}

extern "C" fn send_v10(
    connection: Id,
    start: usize,
    size: usize,
    tag: c_int,
    region: Id,
    _: Object,
    out: &mut Id,
) -> Status {
    send(connection, start, size, tag, region, out)
}

/// # Safety
/// Each array that is not null has `count` elements.
unsafe fn buffers<S: Size>(
    count: c_int,
    starts: *const usize,
    sizes: *const S,
    tags: *const c_int,
    regions: *const Id,
) -> Result<Vec<Buffer>> {
    if !(1..=MOST_GROUPED as c_int).contains(&count) {
        return Err(Cause::Argument.error(format!("a group has 1 to {MOST_GROUPED} buffers, not {count}")));
    }
    // SAFETY: by the contract above.
    let buffer = |index| unsafe {
        let tag = if tags.is_null() { 0 } else { *tags.add(index) };
        Ok(Buffer { start: *starts.add(index), bytes: (*sizes.add(index)).bytes()?, tag, region: *regions.add(index) })
    };
    (0..count as usize).map(buffer).collect()
}

unsafe extern "C" fn receive<S: Size>(
    connection: Id,
    count: c_int,
    starts: *const usize,
    sizes: *const S,
    tags: *const c_int,
    regions: *const Id,
    out: &mut Id,
) -> Status {
    // SAFETY: NCCL passes arrays of that length.
    let buffers = unsafe { buffers(count, starts, sizes, tags, regions) };
    on_owner(connection, |port| give(out, port.receive(connection, &buffers?)))
}

unsafe extern "C" fn receive_v10(
    connection: Id,
    count: c_int,
    starts: *const usize,
    sizes: *const usize,
    tags: *const c_int,
    regions: *const Id,
    _: Object,
    out: &mut Id,
) -> Status {
    // SAFETY: it has the same contract.
    unsafe { receive(connection, count, starts, sizes, tags, regions, out) }
}

unsafe extern "C" fn flush(
    connection: Id,
    count: c_int,
    starts: *const usize,
    sizes: *const c_int,
    regions: *const Id,
    out: &mut Id,
) -> Status {
    // SAFETY: NCCL passes arrays of that length.
    let buffers = unsafe { buffers(count, starts, sizes, null(), regions) };
    on_owner(connection, |port| give(out, port.flush(connection, &buffers?)))
}

unsafe extern "C" fn test(request: Id, done: &mut c_int, sizes: *mut c_int) -> Status {
    *done = 0;
    on_owner(request, |port| {
        let Some(moved) = port.test(request)? else { return Ok(()) };
        *done = 1;
        for (index, &bytes) in moved.iter().enumerate().filter(|_| !sizes.is_null()) {
            // SAFETY: NCCL has room for a size for each buffer of the request.
            unsafe { *sizes.add(index) = bytes as c_int };
        }
        Ok(())
    })
}

extern "C" fn close(connection: Id) -> Status {
    on_owner(connection, |port| port.close(connection))
}

extern "C" fn close_listen(listener: Id) -> Status {
    on_owner(listener, |port| port.close_listener(listener))
}

#[unsafe(no_mangle)]
extern "C" fn qualify_ofi_counters() -> Counters {
    nics::all().iter().map(|nic| lock(&nic.port).counters()).fold(Counters::default(), |sum, each| Counters {
        sent_bytes: sum.sent_bytes + each.sent_bytes,
        received_bytes: sum.received_bytes + each.received_bytes,
        eager_sends: sum.eager_sends + each.eager_sends,
        open_objects: sum.open_objects + each.open_objects,
    })
}

const fn table<const VERSION: u32>() -> Net {
    Net {
        name: c"qualify".as_ptr(),
        init: if VERSION < 11 { init as Function } else { init_v11 as Function },
        devices: devices as Function,
        properties: properties::<VERSION> as Function,
        listen: if VERSION < 11 { listen as Function } else { listen_v11 as Function },
        connect: match VERSION {
            ..10 => connect as Function,
            10 => connect_v10 as Function,
            _ => connect_v11 as Function,
        },
        accept: accept as Function,
        register: if VERSION < 8 { register::<c_int> as Function } else { register::<usize> as Function },
        register_dma_buf: register_dma_buf as Function,
        deregister: deregister as Function,
        send: match VERSION {
            ..9 => send::<c_int> as Function,
            9 => send::<usize> as Function,
            _ => send_v10 as Function,
        },
        receive: match VERSION {
            ..9 => receive::<c_int> as Function,
            9 => receive::<usize> as Function,
            _ => receive_v10 as Function,
        },
        flush: flush as Function,
        test: test as Function,
        close_send: close as Function,
        close_receive: close as Function,
        close_listen: close_listen as Function,
        optional: [null(); 3],
        finalize: finalize as Function,
        set_attributes: null(),
    }
}

macro_rules! tables {
    ($type:ty: $($name:ident = $table:expr;)*) => {$(
        #[unsafe(no_mangle)]
        static $name: $type = $table;
    )*};
}
pub(crate) use tables;

tables! { Net:
    ncclNetPlugin_v6 = table::<6>();
    ncclNetPlugin_v7 = table::<7>();
    ncclNetPlugin_v8 = table::<8>();
    ncclNetPlugin_v9 = table::<9>();
    ncclNetPlugin_v10 = table::<10>();
    ncclNetPlugin_v11 = table::<11>();
    ncclNetPlugin_v12 = table::<12>();
}
