//! One reliable endpoint, and the operations that are in flight on it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use ofi_libfabric_sys::bindgen as fi;

use crate::fabric::{self, Domain, Offer, Owned, Span, call, checked};
use crate::wire::Name;
use crate::{Cause, Result};

const BUSY: isize = -(fi::FI_EAGAIN as isize);
const HAS_ERROR: isize = -(fi::FI_EAVAIL as isize);
const QUEUE_ENTRIES: usize = 16_384;
const BATCH: usize = 16;

/// A peer, as the provider knows it.
pub type Address = fi::fi_addr_t;

pub enum Operation {
    Send { to: Address },
    Receive,
    TaggedSend { to: Address, tag: u64 },
    TaggedReceive { tag: u64, ignore: u64 },
    Read { from: Address, at: u64, key: u64 },
    Write { to: Address, at: u64, key: u64 },
}

/// `Work` says what each operation is for. The fields are in the order in which they must be closed.
pub struct Endpoint<Work> {
    endpoint: Owned<fi::fid_ep>,
    queue: Owned<fi::fid_cq>,
    addresses: Owned<fi::fid_av>,
    _domain: Arc<Domain>,
    /// By the address of the context, which the provider may write to until the operation ends.
    pending: BTreeMap<usize, (Box<[u64; 8]>, Work)>,
}

impl<Work> Endpoint<Work> {
    pub fn open(domain: &Arc<Domain>, offer: &Offer) -> Result<Self> {
        let parent = domain.domain.0;
        let format = fi::fi_cq_format_FI_CQ_FORMAT_MSG;
        let mut wanted = fi::fi_cq_attr { size: QUEUE_ENTRIES, format, ..Default::default() };
        let queue = Owned::open(|out| call!(fi_cq_open(parent, &raw mut wanted, out, null_mut())))?;
        let addresses = Owned::open(|out| call!(fi_av_open(parent, &mut Default::default(), out, null_mut())))?;
        let endpoint = Owned::open(|out| call!(fi_endpoint(parent, offer.info, out, null_mut())))?;
        call!(fi_ep_bind(endpoint.0, queue.fid(), (fi::FI_TRANSMIT | fi::FI_RECV).into()))?;
        call!(fi_ep_bind(endpoint.0, addresses.fid(), 0))?;
        let forbid = |option: u32| {
            let (level, no) = (fi::FI_OPT_ENDPOINT.cast_signed(), std::ptr::from_ref(&false).cast());
            call!(fi_setopt(endpoint.fid(), level, option.cast_signed(), no, 1))
        };
        // Traffic within a node is to cross the NIC too. A provider without the option has no such short cut.
        let _ = forbid(fi::FI_OPT_SHARED_MEMORY_PERMITTED);
        if offer.has_gpu_memory {
            // A copy through CUDA would wait for NCCL's kernel, which waits for the copy.
            forbid(fi::FI_OPT_CUDA_API_PERMITTED)?;
        }
        call!(fi_enable(endpoint.0))?;
        Ok(Self { endpoint, queue, addresses, _domain: domain.clone(), pending: BTreeMap::new() })
    }

    pub fn name(&self) -> Result<Name> {
        let (mut name, mut length) = ([0; size_of::<Name>()], size_of::<Name>());
        call!(fi_getname(self.endpoint.fid(), name.as_mut_ptr().cast(), &raw mut length)).map(|_| name)
    }

    /// The name as text, for errors.
    pub fn describe(&self, name: &Name) -> String {
        let (mut text, mut length) = ([0; 128], 127);
        // SAFETY: a name has room for any provider's address, and the last byte of the text stays 0.
        unsafe {
            fi::fi_av_straddr(self.addresses.0, name.as_ptr().cast(), text.as_mut_ptr(), &raw mut length);
            fabric::text(text.as_ptr())
        }
    }

    pub fn resolve(&mut self, name: &Name) -> Result<Address> {
        let mut address = Address::MAX;
        match call!(fi_av_insert(self.addresses.0, name.as_ptr().cast(), 1, &raw mut address, 0, null_mut()))? {
            1 => Ok(address),
            _ => Err(Cause::Remote.error("its address is not valid on this network")),
        }
    }

    fn accepted(what: &str, status: isize) -> Result<bool> {
        if status == BUSY { Ok(false) } else { checked(what, status).map(|_| true) }
    }

    /// False if the provider is busy. The span's region must last until the operation ends or the endpoint is closed.
    pub fn post(&mut self, operation: Operation, span: Span, work: Work) -> Result<bool> {
        let (Span { start, bytes, descriptor }, endpoint, anyone) = (span, self.endpoint.0, Address::MAX);
        let mut scratch = Box::new([0; 8]);
        let context = scratch.as_mut_ptr().cast::<c_void>();
        // SAFETY: the span lies in a registration, and the context is kept until the operation ends.
        let (what, status) = unsafe {
            match operation {
                Operation::Send { to } => ("fi_send", fi::fi_send(endpoint, start, bytes, descriptor, to, context)),
                Operation::Receive => ("fi_recv", fi::fi_recv(endpoint, start, bytes, descriptor, anyone, context)),
                Operation::TaggedSend { to, tag } => {
                    ("fi_tsend", fi::fi_tsend(endpoint, start, bytes, descriptor, to, tag, context))
                }
                Operation::TaggedReceive { tag, ignore } => {
                    ("fi_trecv", fi::fi_trecv(endpoint, start, bytes, descriptor, anyone, tag, ignore, context))
                }
                Operation::Read { from, at, key } => {
                    ("fi_read", fi::fi_read(endpoint, start, bytes, descriptor, from, at, key, context))
                }
                Operation::Write { to, at, key } => {
                    ("fi_write", fi::fi_write(endpoint, start, bytes, descriptor, to, at, key, context))
                }
            }
        };
        let accepted = Self::accepted(what, status)?;
        if accepted {
            self.pending.insert(context as usize, (scratch, work));
        }
        Ok(accepted)
    }

    /// Sends a few bytes of host memory, with no completion to wait for.
    pub fn inject(&mut self, span: Span, to: Address, tag: u64) -> Result<bool> {
        // SAFETY: the span lies in a registration, and is copied before the call returns.
        Self::accepted("fi_tinject", unsafe { fi::fi_tinject(self.endpoint.0, span.start, span.bytes, to, tag) })
    }

    pub fn pending(&self) -> impl ExactSizeIterator<Item = &Work> {
        self.pending.values().map(|(_, work)| work)
    }

    /// Those that have not begun end in an error. The others go on.
    pub fn cancel(&mut self, which: impl Fn(&Work) -> bool) {
        for (&context, _) in self.pending.iter().filter(|(_, (_, work))| which(work)) {
            let _ = call!(fi_cancel(self.endpoint.fid(), context as *mut c_void));
        }
    }

    /// Drives the provider, and adds the operations that have ended, with the bytes received, to `ended`.
    pub fn poll(&mut self, ended: &mut Vec<(Work, Result<usize>)>) -> Result<()> {
        let mut end = |context: *mut c_void, outcome| {
            ended.extend(self.pending.remove(&(context as usize)).map(|(_, work)| (work, outcome)));
        };
        let mut entries = [MaybeUninit::<fi::fi_cq_msg_entry>::uninit(); BATCH];
        // SAFETY: there is room for that many entries of the queue's format.
        match unsafe { fi::fi_cq_read(self.queue.0, entries.as_mut_ptr().cast(), BATCH) } {
            BUSY => {}
            HAS_ERROR => {
                let mut entry = fi::fi_cq_err_entry::default();
                call!(fi_cq_readerr(self.queue.0, &raw mut entry, 0))?;
                // SAFETY: the queue has just given this entry, and returns text of its own.
                let detail = unsafe {
                    fabric::text(fi::fi_cq_strerror(self.queue.0, entry.prov_errno, entry.err_data, null_mut(), 0))
                };
                let mut error = fabric::error(entry.err);
                if entry.prov_errno != 0 && detail != error.message {
                    error.message += &format!(" ({detail})");
                }
                if entry.op_context.is_null() {
                    crate::log::warn(&error.message);
                }
                end(entry.op_context, Err(error));
            }
            status => {
                for entry in &entries[..checked("fi_cq_read", status)?] {
                    // SAFETY: the queue has filled this many.
                    let entry = unsafe { entry.assume_init_ref() };
                    end(entry.op_context, Ok(entry.len));
                }
            }
        }
        Ok(())
    }
}
