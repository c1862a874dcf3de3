//! All that is open on one NIC. Its connections share one endpoint, since a NIC has few of those.

mod connections;
mod mail;
mod porters;
mod transfers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use transfers::Buffer;

use self::connections::{Connection, Listener};
use self::mail::Line;
use self::transfers::Request;
use crate::abi::Counters;
use crate::fabric::{Domain, Offer, Region};
use crate::wire::CONNECTION_MASK;
use crate::{Cause, Error, Result, log};

/// Names a listener, a connection, a registration or a request. Its top bits are the NIC's number, plus one.
pub type Id = u64;

const NIC_SHIFT: u32 = 48;
/// How long an operation that has begun may take to end, once it has been cancelled.
const RECLAIM_TIME: Duration = Duration::from_millis(900);

pub fn nic_of(id: Id) -> i32 {
    (id >> NIC_SHIFT) as i32 - 1
}

#[derive(Clone, Copy)]
pub struct Terms {
    /// A message up to this size is sent without waiting for its receive.
    pub eager_bytes: usize,
    /// A peer that has been silent this long is dead.
    pub timeout: Duration,
    /// The threads that make large sends. Only tcp can have any.
    pub porters: usize,
}

/// What an operation on the endpoint is for.
#[derive(Clone, Copy)]
enum Work {
    MailIn {
        slot: usize,
    },
    MailOut {
        slot: usize,
        peer: u64,
    },
    /// One buffer of a request.
    Data {
        connection: Id,
        region: Id,
        request: Id,
        index: usize,
        is_receive: bool,
    },
    /// Takes in a message that nobody is left to receive.
    Discard,
}

pub struct Port {
    pub label: String,
    offer: Offer,
    terms: Terms,
    /// Opened on first use. The line is opened anew after it has had to be closed.
    line: Option<Line>,
    domain: Option<Arc<Domain>>,
    listeners: BTreeMap<Id, Listener>,
    connections: BTreeMap<Id, Connection>,
    /// Connections that wait for an answer, by the peer's endpoint and listener.
    dials: BTreeMap<(u64, Id), Id>,
    /// Each with its connection.
    regions: BTreeMap<Id, (Id, Region)>,
    requests: BTreeMap<Id, Request>,
    /// The connections that owe their senders credits, and how many receives those are for.
    owing: BTreeSet<Id>,
    owed: usize,
    last_id: Id,
    last_connection: Id,
    counters: Counters,
}

fn unknown(what: &str) -> Error {
    Cause::Argument.error(format!("this {what} is closed, or was never made"))
}

impl Port {
    pub fn new(offer: Offer, index: u16, terms: Terms) -> Self {
        let first = (Id::from(index) + 1) << NIC_SHIFT;
        Self {
            label: format!("NIC {} ({})", offer.name, offer.provider),
            offer,
            terms,
            line: None,
            domain: None,
            listeners: BTreeMap::new(),
            connections: BTreeMap::new(),
            dials: BTreeMap::new(),
            regions: BTreeMap::new(),
            requests: BTreeMap::new(),
            owing: BTreeSet::new(),
            owed: 0,
            last_id: first + CONNECTION_MASK,
            last_connection: first,
            counters: Counters::default(),
        }
    }

    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Tags have room for few bits of it, so these ids come round again.
    fn new_connection_id(&mut self) -> Id {
        loop {
            self.last_connection =
                self.last_connection & !CONNECTION_MASK | (self.last_connection + 1) & CONNECTION_MASK;
            if !self.connections.contains_key(&self.last_connection) {
                return self.last_connection;
            }
        }
    }

    fn open(&mut self) -> Result<&mut Line> {
        let key = self.new_id();
        let line = match self.line.take() {
            Some(line) => line,
            None => {
                let domain = self.domain.take().map_or_else(|| Domain::open(&self.offer), Ok)?;
                Line::open(self.domain.insert(domain), &self.offer, key)?
            }
        };
        Ok(self.line.insert(line))
    }

    /// Closes the endpoint, which ends all its operations, and fails everything that used it.
    fn break_line(&mut self, error: Error) {
        log::warn(&error.clone().within(&self.label).message);
        self.line = None;
        self.connections.retain(|_, connection| !connection.is_closing);
        self.connections.values_mut().for_each(|connection| connection.fail(error.clone()));
        self.listeners.values_mut().for_each(|listener| listener.failure = Some(error.clone()));
    }

    /// Drives the provider, which with manual progress does nothing otherwise, and acts on all that has ended.
    fn progress(&mut self) {
        let (Some(line), mut ended) = (&mut self.line, Vec::new()) else { return };
        if let Err(error) = line.poll(&mut ended) {
            return self.break_line(error);
        }
        for (work, outcome) in ended {
            match work {
                Work::Data { connection, request, index, is_receive, .. } => {
                    self.transferred(connection, request, index, is_receive, outcome);
                }
                Work::MailIn { slot } => {
                    let control = self.line.as_mut().and_then(|line| line.take_in(slot, outcome));
                    control.into_iter().for_each(|control| self.obey(&control));
                }
                Work::MailOut { slot, peer } => {
                    self.line.iter_mut().for_each(|line| line.sent(slot, peer, outcome.as_ref().err()));
                }
                Work::Discard => {}
            }
        }
        self.dispatch();
    }

    /// Sends what control messages can be sent, and fails the connections of peers that are found dead.
    fn dispatch(&mut self) {
        match self.line.as_mut().map(Line::dispatch) {
            Some(Ok(dead)) => dead.into_iter().for_each(|(peer, error)| self.bury(peer, &error)),
            Some(Err(error)) => self.break_line(error),
            None => {}
        }
    }

    /// Polls until `is_done`, for no longer than `patience`.
    fn wait(&mut self, patience: Duration, mut is_done: impl FnMut(&mut Self) -> bool) -> bool {
        let started = Instant::now();
        while !is_done(self) {
            if started.elapsed() > patience {
                return false;
            }
            self.progress();
            std::thread::yield_now();
        }
        true
    }

    /// Makes sure that the provider has let go of these operations' memory.
    fn reclaim(&mut self, which: impl Fn(&Work) -> bool) {
        self.line.iter_mut().for_each(|line| line.endpoint.cancel(&which));
        let is_free = |port: &mut Self| !port.line.iter().flat_map(Line::pending).any(&which);
        if !self.wait(RECLAIM_TIME, is_free) {
            self.break_line(Cause::System.error("the endpoint was closed, to end an operation that was cancelled"));
        }
    }

    /// `passed` is the time since the last tick.
    pub fn tick(&mut self, passed: Duration) {
        // Each turn takes in a batch, and a crowd of peers needs several.
        let peers = self.line.as_ref().map_or(0, |line| line.peers.len());
        (0..8 + peers / 8).for_each(|_| self.progress());
        self.give_all_credits();
        self.line.iter_mut().for_each(|line| line.age(passed, self.terms.timeout));
        self.dispatch();
    }

    /// Waits until peers have answered each close, and so have all that was sent. A socket that is closed sooner
    /// can lose it.
    pub fn linger(&mut self) {
        self.wait(RECLAIM_TIME, |port| port.connections.values().all(|connection| !connection.is_closing));
    }

    /// No thread may be inside libfabric when the process unloads it.
    pub fn dismiss_porters(&mut self) {
        self.line.iter_mut().for_each(|line| line.porters = None);
    }

    /// Frees everything.
    pub fn finalize(&mut self) {
        self.linger();
        (self.line, self.domain) = (None, None);
        (self.listeners, self.connections, self.dials, self.regions, self.requests) = Default::default();
    }

    pub fn counters(&self) -> Counters {
        let open = self.connections.values().filter(|connection| !connection.is_closing).count();
        let open_objects = (open + self.listeners.len() + self.regions.len() + self.requests.len()) as u64;
        Counters { open_objects, ..self.counters }
    }
}
