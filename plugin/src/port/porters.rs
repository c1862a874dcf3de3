//! Threads that make large sends over tcp, each through an endpoint of its own. A sender spends about twice as long in
//! the kernel as its receiver, so one thread cannot keep a receiver busy. The receiver need not know of them, since a
//! tag says where a message belongs.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::null_mut;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{Id, Work};
use crate::endpoint::{Address, Endpoint, Operation};
use crate::fabric::{Domain, Offer, Span};
use crate::wire::Name;
use crate::{Cause, Result};

/// A smaller message is sent sooner than a thread wakes.
pub const LEAST_BYTES: usize = 128 << 10;

/// Host memory, which tcp sends with no registration.
pub struct Parcel {
    pub request: Id,
    pub to: Name,
    pub tag: u64,
    pub start: usize,
    pub bytes: usize,
}

type Receipt = (Id, Result<usize>);

struct Porter {
    endpoint: Endpoint<Id>,
    addresses: BTreeMap<Name, Address>,
    /// Each with the time at which it was handed over.
    waiting: VecDeque<(Parcel, Instant)>,
    timeout: Duration,
}

impl Porter {
    /// False while the provider is connecting.
    fn post(&mut self, parcel: &Parcel) -> Result<bool> {
        let to = self.addresses.get(&parcel.to).copied().map_or_else(|| self.endpoint.resolve(&parcel.to), Ok)?;
        self.addresses.insert(parcel.to, to);
        let span = Span { start: parcel.start as *mut _, bytes: parcel.bytes, descriptor: null_mut() };
        self.endpoint.post(Operation::TaggedSend { to, tag: parcel.tag }, span, parcel.request)
    }

    /// Works until `parcels` is closed. It sleeps when it has nothing to send.
    fn work(mut self, parcels: &Receiver<Parcel>, receipts: &Sender<Receipt>) {
        let mut ended = Vec::new();
        loop {
            let is_idle = self.waiting.is_empty() && self.endpoint.pending().len() == 0;
            match if is_idle { parcels.recv().map_err(Into::into) } else { parcels.try_recv() } {
                Ok(parcel) => self.waiting.push_back((parcel, Instant::now())),
                Err(TryRecvError::Empty) => std::thread::yield_now(),
                Err(TryRecvError::Disconnected) => return,
            }
            if let Some((parcel, since)) = self.waiting.pop_front() {
                match self.post(&parcel) {
                    Ok(true) => {}
                    Ok(false) if since.elapsed() < self.timeout => self.waiting.push_back((parcel, since)),
                    Ok(false) => ended.push((parcel.request, Err(Cause::Remote.error("it takes no connection")))),
                    Err(error) => ended.push((parcel.request, Err(error))),
                }
            }
            if let Err(error) = self.endpoint.poll(&mut ended) {
                crate::log::warn(&error.message);
                return;
            }
            ended.drain(..).for_each(|receipt| _ = receipts.send(receipt));
        }
    }
}

/// Once this is dropped, none of its threads touches a parcel's memory.
pub struct Porters {
    threads: VecDeque<(Sender<Parcel>, JoinHandle<()>)>,
    receipts: Receiver<Receipt>,
    pub pending: BTreeMap<Id, Work>,
}

impl Porters {
    pub fn start(offer: &Offer, count: usize, timeout: Duration) -> Result<Self> {
        let (receipt, receipts) = channel();
        let mut porters = Self { threads: VecDeque::new(), receipts, pending: BTreeMap::new() };
        for _ in 0..count {
            let domain = Domain::open(offer)?;
            let (endpoint, (parcel, parcels), receipt) = (Endpoint::open(&domain, offer)?, channel(), receipt.clone());
            let porter = Porter { endpoint, addresses: BTreeMap::new(), waiting: VecDeque::new(), timeout };
            let thread = std::thread::Builder::new().name("ofi-porter".into());
            let thread = thread.spawn(move || porter.work(&parcels, &receipt));
            let thread = thread.map_err(|error| Cause::System.error(format!("no thread could be started: {error}")))?;
            porters.threads.push_back((parcel, thread));
        }
        Ok(porters)
    }

    /// Gives it to the thread whose turn it is.
    pub fn hand(&mut self, parcel: Parcel, work: Work) {
        self.pending.insert(parcel.request, work);
        self.threads.rotate_left(1);
        // A thread that has ended is found by `collect`.
        let _ = self.threads[0].0.send(parcel);
    }

    /// Adds the sends that have ended to `ended`.
    pub fn collect(&mut self, ended: &mut Vec<(Work, Result<usize>)>) -> Result<()> {
        let known = |(request, outcome)| Some((self.pending.remove(&request)?, outcome));
        ended.extend(self.receipts.try_iter().filter_map(known));
        match self.threads.iter().any(|(_, thread)| thread.is_finished()) {
            true => Err(Cause::System.error("a sending thread's endpoint has failed")),
            false => Ok(()),
        }
    }
}

impl Drop for Porters {
    fn drop(&mut self) {
        for (parcels, thread) in self.threads.drain(..) {
            drop(parcels);
            let _ = thread.join();
        }
    }
}
