//! libfabric's objects, each closed when it is dropped: descriptions of NICs, domains and registered memory.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use ofi_libfabric_sys::bindgen as fi;

use crate::{Cause, Error, Result};

/// The first with dma-buf.
const API_VERSION: u32 = 1 << 16 | 20;

/// Calls libfabric, and turns a negative status into an error that names the call.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: callers pass objects that libfabric made and has not closed, and pointers to live values of the
        // documented types. A port's lock keeps two threads out of one domain.
        $crate::fabric::checked(stringify!($function), unsafe { fi::$function($($argument),*) } as isize)
    };
}
pub(crate) use call;

pub fn checked(call: &str, status: isize) -> Result<usize> {
    usize::try_from(status).map_err(|_| error(status.unsigned_abs() as c_int).within(call))
}

pub fn error(number: c_int) -> Error {
    // SAFETY: it returns a static string for any number.
    Cause::System.error(unsafe { text(fi::fi_strerror(number)) })
}

pub fn is_cancellation(failure: &Error) -> bool {
    failure.message.starts_with(&error(fi::FI_ECANCELED.cast_signed()).message)
}

/// # Safety
/// It is null, or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: by the contract above.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned() }
}

/// An open object. All of libfabric's start with a `fid`.
pub struct Owned<T>(pub *mut T);

// SAFETY: libfabric's objects belong to no thread, and each is used only under its port's lock.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    pub fn open(make: impl FnOnce(*mut *mut T) -> Result<usize>) -> Result<Self> {
        let mut object = null_mut();
        make(&raw mut object).map(|_| Self(object))
    }

    pub fn fid(&self) -> *mut fi::fid {
        self.0.cast()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Err(error) = call!(fi_close(self.fid())) {
            crate::log::warn(&error.message);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Nccl,
    /// It also writes, and an operation ends only once its data is in the peer's memory.
    Relay,
}

/// One way to use one NIC, with the facts that are needed of it.
pub struct Offer {
    pub info: *mut fi::fi_info,
    pub provider: String,
    pub name: String,
    pub pci: Option<String>,
    pub bits_per_second: usize,
    pub is_ipv6: bool,
    pub has_gpu_memory: bool,
    /// It keeps a message that arrives before its receive is posted.
    pub keeps_early_messages: bool,
    pub addresses_are_virtual: bool,
    pub inject_bytes: usize,
    pub most_bytes: usize,
    pub most_receives: usize,
}

// SAFETY: the description is never changed.
unsafe impl Send for Offer {}
// SAFETY: as above.
unsafe impl Sync for Offer {}

impl Offer {
    /// Every reliable endpoint with tagged messages, in libfabric's order of preference.
    pub fn all(purpose: Purpose, with_gpu_memory: bool) -> Vec<Self> {
        let (mut list, mut offers) = (null_mut(), Vec::new());
        // SAFETY: `fi_allocinfo` and `fi_getinfo` fill in every attribute pointer, and each list is freed once.
        unsafe {
            let Some(hints) = fi::fi_allocinfo().as_mut() else { return offers };
            hints.caps = u64::from(fi::FI_MSG | fi::FI_TAGGED | fi::FI_RMA | fi::FI_READ | fi::FI_REMOTE_READ)
                | if with_gpu_memory { fi::FI_HMEM } else { 0 };
            if purpose == Purpose::Relay {
                hints.caps |= u64::from(fi::FI_WRITE | fi::FI_REMOTE_WRITE);
                (*hints.tx_attr).op_flags = fi::FI_DELIVERY_COMPLETE.into();
            }
            hints.mode = fi::FI_CONTEXT | fi::FI_CONTEXT2;
            (*hints.ep_attr).type_ = fi::fi_ep_type_FI_EP_RDM;
            (*hints.domain_attr).threading = fi::fi_threading_FI_THREAD_DOMAIN;
            (*hints.domain_attr).mr_mode =
                (fi::FI_MR_LOCAL | fi::FI_MR_VIRT_ADDR | fi::FI_MR_ALLOCATED | fi::FI_MR_PROV_KEY | fi::FI_MR_HMEM)
                    as c_int;
            if fi::fi_getinfo(API_VERSION, null(), null(), 0, hints, &raw mut list) == 0 {
                let each = std::iter::successors(list.as_ref(), |info| info.next.as_ref());
                offers.extend(each.filter_map(|info| Self::of(fi::fi_dupinfo(info))));
                fi::fi_freeinfo(list);
            }
            fi::fi_freeinfo(hints);
        }
        offers
    }

    /// # Safety
    /// It is null, or a description from libfabric that nothing else frees.
    unsafe fn of(info: *mut fi::fi_info) -> Option<Self> {
        // SAFETY: by the contract above; only the pointers to the NIC's attributes may be null.
        unsafe {
            let all = info.as_ref()?;
            let (domain, nic) = (&*all.domain_attr, all.nic.as_ref());
            let bus = nic.and_then(|nic| nic.bus_attr.as_ref());
            let pci = bus.filter(|bus| bus.bus_type == fi::fi_bus_type_FI_BUS_PCI).map(|bus| bus.attr.pci);
            Some(Self {
                info,
                provider: text((*all.fabric_attr).prov_name),
                name: text(domain.name),
                pci: pci.map(|at| {
                    format!("{:04x}:{:02x}:{:02x}.{:x}", at.domain_id, at.bus_id, at.device_id, at.function_id)
                }),
                bits_per_second: nic.and_then(|nic| nic.link_attr.as_ref()).map_or(0, |link| link.speed),
                is_ipv6: all.addr_format == fi::FI_SOCKADDR_IN6,
                has_gpu_memory: all.caps & fi::FI_HMEM != 0,
                keeps_early_messages: domain.resource_mgmt == fi::fi_resource_mgmt_FI_RM_ENABLED,
                addresses_are_virtual: domain.mr_mode & fi::FI_MR_VIRT_ADDR as c_int != 0,
                inject_bytes: (*all.tx_attr).inject_size,
                most_bytes: (*all.ep_attr).max_msg_size,
                most_receives: (*all.rx_attr).size,
            })
        }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: it is this offer's own copy.
        unsafe { fi::fi_freeinfo(self.info) }
    }
}

pub struct Domain {
    pub domain: Owned<fi::fid_domain>,
    _fabric: Owned<fi::fid_fabric>,
}

impl Domain {
    pub fn open(offer: &Offer) -> Result<Arc<Self>> {
        let fabric = Owned::open(|out| call!(fi_fabric((*offer.info).fabric_attr, out, null_mut())))?;
        let domain = Owned::open(|out| call!(fi_domain(fabric.0, offer.info, out, null_mut())))?;
        Ok(Arc::new(Self { domain, _fabric: fabric }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Host,
    Gpu,
    DmaBuf { descriptor: c_int, offset: u64 },
}

/// The kind and the number of the GPU that holds `address`, from whichever runtime NCCL has loaded.
fn gpu_holding(address: usize) -> Result<(fi::fi_hmem_iface, c_int)> {
    const DEVICE_ORDINAL: c_int = 9;
    // SAFETY: NOLOAD runs no code, and the function has this signature in every driver.
    unsafe {
        let cuda = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if cuda.is_null() {
            return Ok((fi::fi_hmem_iface_FI_HMEM_ROCR, 0));
        }
        let ask: Option<unsafe extern "C" fn(*mut c_int, c_int, usize) -> c_int> =
            std::mem::transmute(libc::dlsym(cuda, c"cuPointerGetAttribute".as_ptr()));
        let mut ordinal = 0;
        let status = ask.map(|ask| ask(&raw mut ordinal, DEVICE_ORDINAL, address));
        libc::dlclose(cuda);
        match status {
            Some(0) => Ok((fi::fi_hmem_iface_FI_HMEM_CUDA, ordinal)),
            _ => Err(Cause::Argument.error(format!("CUDA does not know the address {address:#x}"))),
        }
    }
}

/// What peers may do to a region by its key.
#[derive(Clone, Copy)]
pub enum Reach {
    Nothing,
    /// As a flush needs.
    Readable,
    Writable,
}

/// Registered memory. Whoever registers it keeps it mapped until this is dropped.
pub struct Region {
    registration: Owned<fi::fid_mr>,
    _domain: Arc<Domain>,
    pub start: usize,
    pub bytes: usize,
    pub is_on_gpu: bool,
}

/// A part of a region.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: *mut c_void,
    pub bytes: usize,
    pub descriptor: *mut c_void,
}

impl Region {
    /// `key` is unique in the domain.
    pub fn new(
        domain: &Arc<Domain>,
        [start, bytes]: [usize; 2],
        memory: Memory,
        key: u64,
        reach: Reach,
    ) -> Result<Self> {
        let remote = match reach {
            Reach::Nothing => 0,
            Reach::Readable => fi::FI_REMOTE_READ,
            Reach::Writable => fi::FI_REMOTE_READ | fi::FI_WRITE | fi::FI_REMOTE_WRITE,
        };
        let access = fi::FI_SEND | fi::FI_RECV | fi::FI_READ | remote;
        let mut wanted =
            fi::fi_mr_attr { iov_count: 1, access: access.into(), requested_key: key, ..Default::default() };
        if memory != Memory::Host {
            (wanted.iface, wanted.device.cuda) = gpu_holding(start)?;
        }
        let (plain, exported) = (libc::iovec { iov_base: start as *mut c_void, iov_len: bytes }, &mut None);
        let flags = if let Memory::DmaBuf { descriptor: fd, offset } = memory {
            let base_addr = start.wrapping_sub(offset as usize) as *mut c_void;
            wanted.__bindgen_anon_1.dmabuf = exported.insert(fi::fi_mr_dmabuf { fd, offset, len: bytes, base_addr });
            fi::FI_MR_DMABUF
        } else {
            wanted.__bindgen_anon_1.mr_iov = &raw const plain;
            0
        };
        let registration = Owned::open(|out| call!(fi_mr_regattr(domain.domain.0, &raw const wanted, flags, out)))?;
        Ok(Self { registration, _domain: domain.clone(), start, bytes, is_on_gpu: memory != Memory::Host })
    }

    pub fn key(&self) -> u64 {
        // SAFETY: the registration is open.
        unsafe { fi::fi_mr_key(self.registration.0) }
    }

    /// Some providers would not notice memory that was never registered, and others fail far from the cause.
    pub fn span(&self, start: usize, bytes: usize) -> Result<Span> {
        let end = start.checked_sub(self.start).and_then(|offset| offset.checked_add(bytes));
        if bytes > 0 && end.is_none_or(|end| end > self.bytes) {
            return Err(Cause::Argument.error(format!("{bytes} bytes at {start:#x} lie outside their registration")));
        }
        let start = if bytes > 0 { start } else { self.start } as *mut c_void;
        // SAFETY: the registration is open.
        Ok(Span { start, bytes, descriptor: unsafe { fi::fi_mr_desc(self.registration.0) } })
    }
}
