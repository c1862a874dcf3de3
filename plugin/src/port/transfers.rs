//! Moving data. A small message is sent at once, and the provider keeps it until its receive is posted. A large one
//! waits for a credit, which says that the receive is there, so that it never holds up the messages behind it.

use super::porters::{self, Parcel, Porters};
use super::{Id, Port, Work, unknown};
use crate::abi::MOST_GROUPED;
use crate::endpoint::Operation;
use crate::fabric::{Memory, Reach, Region, Span};
use crate::wire::{self, Control, Credit, kind};
use crate::{Cause, Error, Result};

/// Of eager messages to one peer that have no receive yet. The tcp provider keeps 64, and then stops reading.
const MOST_AHEAD: u32 = 48;
/// Credits for small receives wait until there are this many, or until the next tick.
const MOST_OWED: usize = 32;

#[derive(Clone, Copy)]
pub struct Buffer {
    pub start: usize,
    pub bytes: usize,
    pub tag: i32,
    pub region: Id,
}

/// The messages of one tag on one connection. The counts wrap.
#[derive(Default)]
pub struct Lane {
    /// The receives that were posted; the sender knows of those that it has been told of.
    posted: u32,
    sent: u32,
    told: u32,
}

impl Lane {
    /// Of messages that have been sent, those beyond the credits.
    pub fn ahead(&self) -> u32 {
        self.sent.wrapping_sub(self.posted).cast_signed().max(0).cast_unsigned()
    }

    fn has_credit(&self) -> bool {
        self.posted.wrapping_sub(self.sent).cast_signed() > 0
    }
}

pub struct Request {
    pub connection: Id,
    /// Of each buffer.
    bytes: Vec<usize>,
    outstanding: usize,
    failure: Option<Error>,
}

impl Port {
    pub fn register(&mut self, connection: Id, place: [usize; 2], memory: Memory) -> Result<Id> {
        self.register_as(
            connection,
            place,
            memory,
            if memory == Memory::Host { Reach::Nothing } else { Reach::Readable },
        )
    }

    pub fn register_as(&mut self, connection: Id, place: [usize; 2], memory: Memory, reach: Reach) -> Result<Id> {
        let id = self.new_id();
        let domain =
            self.connections.get(&connection).and(self.domain.as_ref()).ok_or_else(|| unknown("connection"))?;
        if memory != Memory::Host && !self.offer.has_gpu_memory {
            return Err(Cause::Argument.error("it cannot reach GPU memory, which must be staged through the host"));
        }
        self.regions.insert(id, (connection, Region::new(domain, place, memory, id, reach)?));
        Ok(id)
    }

    /// A request that still uses the memory ends in an error.
    pub fn deregister(&mut self, id: Id) -> Result<()> {
        self.reclaim(|work| matches!(work, Work::Data { region, .. } if *region == id));
        self.regions.remove(&id).map(drop).ok_or_else(|| unknown("registration"))
    }

    fn region(&self, buffer: &Buffer) -> Result<&Region> {
        self.regions.get(&buffer.region).map(|(_, region)| region).ok_or_else(|| unknown("registration"))
    }

    fn add_request(&mut self, id: Id, connection: Id, bytes: Vec<usize>, outstanding: usize) -> Option<Id> {
        self.requests.insert(id, Request { connection, bytes, outstanding, failure: None });
        Some(id)
    }

    /// `None` if it has to wait.
    pub fn send(&mut self, id: Id, buffer: Buffer) -> Result<Option<Id>> {
        if let Some(request) = self.try_send(id, buffer)? {
            return Ok(Some(request));
        }
        // The caller may be doing nothing but this, and the credit must still arrive.
        self.progress();
        self.try_send(id, buffer)
    }

    fn try_send(&mut self, id: Id, buffer: Buffer) -> Result<Option<Id>> {
        let (request, region) = (self.new_id(), self.region(&buffer)?);
        let span = region.span(buffer.start, buffer.bytes)?;
        let is_tiny = !region.is_on_gpu && buffer.bytes <= self.offer.inject_bytes;
        let is_parcel = !region.is_on_gpu && self.terms.porters > 0 && buffer.bytes >= porters::LEAST_BYTES;
        let is_open = |connection: &&mut super::Connection| connection.is_sender && !connection.is_closing;
        let connection = self.connections.get_mut(&id).filter(is_open).ok_or_else(|| unknown("connection"))?;
        connection.check(1)?;
        let Some((line, remote)) = self.line.as_mut().zip(connection.remote) else { return Ok(None) };
        let Some(peer) = line.peers.get_mut(&connection.peer) else { return Ok(None) };

        let lane = connection.lanes.entry(buffer.tag).or_default();
        let is_eager = !lane.has_credit();
        let may_be_eager = self.terms.eager_bytes > 0 && buffer.bytes <= self.terms.eager_bytes;
        if is_eager && !(may_be_eager && peer.ahead < MOST_AHEAD) {
            return Ok(None);
        }
        let (to, tag) = (peer.address, wire::tag(remote, buffer.tag, lane.sent));
        let work = Work::Data { connection: id, region: buffer.region, request, index: 0, is_receive: false };
        let posted = if is_tiny {
            line.endpoint.inject(span, to, tag)
        } else if is_parcel {
            let start = || Porters::start(&self.offer, self.terms.porters, self.terms.timeout);
            let parcel = Parcel { request, to: peer.name, tag, start: buffer.start, bytes: buffer.bytes };
            let porters = line.porters.take().map_or_else(start, Ok)?;
            line.porters.insert(porters).hand(parcel, work);
            Ok(true)
        } else {
            line.endpoint.post(Operation::TaggedSend { to, tag }, span, work)
        };
        if !posted.map_err(|error| error.within(&connection.label))? {
            return Ok(None);
        }
        lane.sent = lane.sent.wrapping_add(1);
        connection.messages += 1;
        peer.ahead += u32::from(is_eager);
        self.counters.eager_sends += u64::from(is_eager);
        self.counters.sent_bytes += buffer.bytes as u64;
        Ok(self.add_request(request, id, vec![buffer.bytes], usize::from(!is_tiny)))
    }

    /// For an operation that cannot be left for the caller to try again.
    fn post_surely(&mut self, operation: impl Fn() -> Operation, span: Span, work: Work) -> Result<()> {
        let mut posted = Ok(false);
        self.wait(self.terms.timeout / 2, |port| {
            let closed = || Cause::System.error("the endpoint has been closed");
            posted = port.line.as_mut().ok_or_else(closed).and_then(|line| line.endpoint.post(operation(), span, work));
            !matches!(posted, Ok(false))
        });
        if posted? { Ok(()) } else { Err(Cause::System.error("the provider stays busy")) }
    }

    /// Each buffer takes the next message with its tag, in whatever order those are sent. `None` if it has to wait.
    pub fn receive(&mut self, id: Id, buffers: &[Buffer]) -> Result<Option<Id>> {
        let is_open = |connection: &&super::Connection| !connection.is_sender && !connection.is_closing;
        let connection = self.connections.get(&id).filter(is_open).ok_or_else(|| unknown("connection"))?;
        let Some(line) = &self.line else { return connection.check(0).map(|()| None) };
        if line.endpoint.pending().len() + buffers.len() > self.offer.most_receives {
            connection.check(0)?;
            self.progress();
            return Ok(None);
        }
        let span = |buffer: &Buffer| self.region(buffer)?.span(buffer.start, buffer.bytes);
        let (spans, request) = (buffers.iter().map(span).collect::<Result<Vec<Span>>>()?, self.new_id());
        self.add_request(request, id, vec![0; buffers.len()], buffers.len());
        for (index, (buffer, span)) in buffers.iter().zip(spans).enumerate() {
            let connection = self.connections.get_mut(&id).ok_or_else(|| unknown("connection"))?;
            let lane = connection.lanes.entry(buffer.tag).or_default();
            let tag = wire::tag(id, buffer.tag, lane.posted);
            lane.posted = lane.posted.wrapping_add(1);
            let work = Work::Data { connection: id, region: buffer.region, request, index, is_receive: true };
            self.post_surely(|| Operation::TaggedReceive { tag, ignore: 0 }, span, work)?;
        }
        self.owing.insert(id);
        if self.terms.eager_bytes == 0 || buffers.iter().any(|buffer| buffer.bytes > self.terms.eager_bytes) {
            self.connections.entry(id).and_modify(|connection| connection.is_holding_up = true);
            self.give_credits_if_needed(id);
        } else {
            self.owed += buffers.len();
            if self.owed >= MOST_OWED {
                self.give_all_credits();
            }
        }
        self.dispatch();
        Ok(Some(request))
    }

    /// A credit costs the sender a call into the kernel, so those of one tag wait until half of the last are used.
    fn give_credits_if_needed(&mut self, id: Id) {
        let Some(connection) = self.connections.get(&id).filter(|connection| connection.is_holding_up) else { return };
        let unused = |lane: &Lane| lane.told.wrapping_sub(connection.messages as u32).cast_signed();
        let is_low = |lane: &Lane| unused(lane) <= lane.posted.wrapping_sub(lane.told).cast_signed();
        if connection.lanes.len() > 1 || connection.lanes.values().any(is_low) {
            self.give_credits(id);
        }
    }

    fn give_credits(&mut self, id: Id) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.is_holding_up = false;
        let (peer, Some(remote)) = (connection.peer, connection.remote) else { return };
        let untold = connection.lanes.iter_mut().filter(|(_, lane)| lane.told != lane.posted);
        let credits = Vec::from_iter(untold.map(|(&tag, lane)| {
            lane.told = lane.posted;
            Credit { tag, posted: lane.posted }
        }));
        for credits in credits.chunks(MOST_GROUPED) {
            let mut control = Control { count: credits.len() as u64, ..Control::new(kind::CREDIT, id, remote) };
            control.body[..credits.len()].copy_from_slice(credits);
            self.tell(peer, control);
        }
    }

    pub(super) fn give_all_credits(&mut self) {
        self.owed = 0;
        std::mem::take(&mut self.owing).into_iter().for_each(|id| self.give_credits(id));
    }

    pub(super) fn take_credits<'c>(&mut self, id: Id, credits: impl Iterator<Item = &'c Credit>) {
        let Some((connection, line)) = self.connections.get_mut(&id).zip(self.line.as_mut()) else { return };
        let Some(peer) = line.peers.get_mut(&connection.peer) else { return };
        for credit in credits {
            let lane = connection.lanes.entry(credit.tag).or_default();
            // Credits may overtake each other.
            if credit.posted.wrapping_sub(lane.posted).cast_signed() > 0 {
                peer.ahead -= lane.ahead();
                lane.posted = credit.posted;
                peer.ahead += lane.ahead();
            }
        }
    }

    /// Makes what has arrived in GPU memory visible to the GPU, by reading it back through the NIC.
    /// `None` if there is nothing to do.
    pub fn flush(&mut self, id: Id, buffers: &[Buffer]) -> Result<Option<Id>> {
        let is_on_gpu = |buffer: &&Buffer| buffer.bytes > 0 && self.region(buffer).is_ok_and(|region| region.is_on_gpu);
        // One read pushes every earlier write ahead of it.
        buffers.iter().rfind(is_on_gpu).map_or(Ok(None), |&buffer| self.read_back(id, buffer))
    }

    pub fn read_back(&mut self, connection: Id, buffer: Buffer) -> Result<Option<Id>> {
        let (request, region) = (self.new_id(), self.region(&buffer)?);
        let origin = if self.offer.addresses_are_virtual { 0 } else { region.start };
        let (at, key) = ((region.span(buffer.start, 1)?.start as usize - origin) as u64, region.key());
        let line = self.open()?;
        let (own, name, sink) = (line.id, line.name, Span { bytes: 1, ..line.sink()? });
        let from = line.meet(own, &name)?.address;
        let work = Work::Data { connection, region: buffer.region, request, index: 0, is_receive: false };
        self.post_surely(|| Operation::Read { from, at, key }, sink, work)?;
        Ok(self.add_request(request, connection, Vec::new(), 1))
    }

    pub(super) fn transferred(&mut self, id: Id, request: Id, index: usize, is_receive: bool, outcome: Result<usize>) {
        let Some((connection, request)) = self.connections.get_mut(&id).zip(self.requests.get_mut(&request)) else {
            return;
        };
        request.outstanding -= 1;
        let was_cancelled = outcome.as_ref().is_err_and(crate::fabric::is_cancellation);
        connection.messages += u64::from(is_receive && !was_cancelled);
        match outcome {
            Ok(bytes) if is_receive => {
                request.bytes[index] = bytes;
                self.counters.received_bytes += bytes as u64;
                self.line.iter_mut().for_each(|line| line.heard_from(connection.peer));
                self.give_credits_if_needed(id);
            }
            Ok(_) => {}
            Err(error) => _ = request.failure.get_or_insert(error.within(&connection.label)),
        }
    }

    /// The bytes moved for each buffer, once all have been. The request is then gone.
    pub fn test(&mut self, id: Id) -> Result<Option<Vec<usize>>> {
        // A peer may have died after its message arrived, so what has arrived is taken in before any error is given.
        for turn in 0.. {
            let request = self.requests.get(&id).ok_or_else(|| unknown("request"))?;
            request.failure.clone().map_or(Ok(()), Err)?;
            if request.outstanding == 0 {
                return Ok(self.requests.remove(&id).map(|request| request.bytes));
            }
            match self.connections.get(&request.connection).ok_or_else(|| unknown("connection"))?.check(0) {
                Ok(()) if turn > 0 => break,
                Err(error) if turn > MOST_AHEAD => return Err(error),
                _ => self.progress(),
            }
        }
        Ok(None)
    }
}
