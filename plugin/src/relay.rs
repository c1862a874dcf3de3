//! One endpoint with one peer, through which `net.rdma` writes, reads and sends where verbs cannot connect, as on EFA.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int};
use std::sync::{Arc, Mutex};

use crate::endpoint::{Address, Endpoint, Operation};
use crate::fabric::{Domain, Memory, Offer, Purpose, Reach, Region, text};
use crate::relay_abi::{Action, Ended, Name, Post, Registration, Relay};
use crate::{Cause, Result, lock};

/// The operations of one direction, which may end in any order.
#[derive(Default)]
struct Sequence {
    posted: u64,
    /// All before this one have ended.
    ended: u64,
    ended_early: BTreeSet<u64>,
}

impl Sequence {
    fn end(&mut self, number: u64) {
        self.ended_early.insert(number);
        while self.ended_early.remove(&self.ended) {
            self.ended += 1;
        }
    }
}

struct Open {
    /// An operation is known by whether it is a receive, and its number.
    endpoint: Endpoint<(bool, u64)>,
    regions: Vec<Region>,
    domain: Arc<Domain>,
    offer: Offer,
    peer: Option<Address>,
    /// What is transmitted, and what is received.
    sequences: [Sequence; 2],
    sends: u64,
}

static OPEN: Mutex<Option<Open>> = Mutex::new(None);
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

fn status(outcome: Result<()>) -> c_int {
    let Err(error) = outcome else { return 0 };
    *lock(&LAST_ERROR) = error.message;
    error.cause as c_int
}

fn when_open(call: impl FnOnce(&mut Open) -> Result<()>) -> c_int {
    status(lock(&OPEN).as_mut().ok_or_else(|| Cause::Argument.error("no endpoint is open")).and_then(call))
}

impl Open {
    fn new(provider: &str, device: &str, with_gpu_memory: bool) -> Result<Self> {
        let names = ["", "-rdm", "-dgram"].map(|ending| format!("{device}{ending}"));
        let is_wanted = |offer: &Offer| offer.provider == provider && names.contains(&offer.name);
        let offers = Offer::all(Purpose::Relay, with_gpu_memory).into_iter().filter(is_wanted);
        let none = || Cause::System.error(format!("libfabric's provider {provider} does not offer {device}"));
        let offer = offers.min_by_key(|offer| offer.is_ipv6).ok_or_else(none)?;
        let domain = Domain::open(&offer)?;
        let (endpoint, sequences) = (Endpoint::open(&domain, &offer)?, Default::default());
        Ok(Self { endpoint, regions: Vec::new(), domain, offer, peer: None, sequences, sends: 0 })
    }
}

unsafe extern "C" fn open(provider: *const c_char, device: *const c_char, name: &mut Name) -> c_int {
    // SAFETY: both are C strings.
    let (provider, device) = unsafe { (text(provider), text(device)) };
    let opened = Open::new(&provider, &device, true).or_else(|_| Open::new(&provider, &device, false));
    status(opened.and_then(|opened| lock(&OPEN).insert(opened).endpoint.name()).map(|own| *name = own))
}

extern "C" fn connect(peer: &Name) -> c_int {
    when_open(|open| open.endpoint.resolve(peer).map(|address| open.peer = Some(address)))
}

unsafe extern "C" fn register(start: u64, bytes: usize, on_gpu: bool, dma_buf: c_int, out: &mut Registration) -> c_int {
    when_open(|open| {
        let memory = match (on_gpu, dma_buf) {
            (false, _) => Memory::Host,
            _ if !open.offer.has_gpu_memory => return Err(Cause::Argument.error("this libfabric has no GPU support")),
            (true, ..0) => Memory::Gpu,
            (true, descriptor) => Memory::DmaBuf { descriptor, offset: 0 },
        };
        let index = open.regions.len() as u32;
        let region = Region::new(&open.domain, [start as usize, bytes], memory, index.into(), Reach::Writable)?;
        let remote_address = if open.offer.addresses_are_virtual { start } else { 0 };
        *out = Registration { index, remote_address, remote_key: region.key() };
        open.regions.push(region);
        Ok(())
    })
}

extern "C" fn post(post: &Post, is_posted: &mut bool) -> c_int {
    when_open(|open| {
        let known = open.peer.zip(open.regions.get(post.registration as usize));
        let (peer, region) = known.ok_or_else(|| Cause::Argument.error("there is no peer, or no such registration"))?;
        let (is_receive, at, key) = (post.action == Action::Receive, post.remote_address, post.remote_key);
        let sequence = &mut open.sequences[usize::from(is_receive)];
        let operation = match post.action {
            Action::Write => Operation::Write { to: peer, at, key },
            Action::Read => Operation::Read { from: peer, at, key },
            Action::Send => Operation::TaggedSend { to: peer, tag: open.sends },
            Action::Receive => Operation::TaggedReceive { tag: sequence.posted, ignore: 0 },
        };
        let span = region.span(post.address as usize, post.bytes)?;
        *is_posted = open.endpoint.post(operation, span, (is_receive, sequence.posted))?;
        sequence.posted += u64::from(*is_posted);
        open.sends += u64::from(*is_posted && post.action == Action::Send);
        Ok(())
    })
}

extern "C" fn poll(out: &mut Ended) -> c_int {
    when_open(|open| {
        let mut ended = Vec::new();
        open.endpoint.poll(&mut ended)?;
        for ((is_receive, number), outcome) in ended {
            outcome?;
            open.sequences[usize::from(is_receive)].end(number);
        }
        *out = Ended { transmitted: open.sequences[0].ended, received: open.sequences[1].ended };
        Ok(())
    })
}

extern "C" fn last_error(out: &mut [u8; 256]) -> usize {
    out.iter_mut().zip(lock(&LAST_ERROR).bytes()).map(|(place, byte)| *place = byte).count()
}

crate::exports::tables! { Relay:
    qualify_ofi_relay = Relay { open, connect, register, post, poll, last_error };
}
