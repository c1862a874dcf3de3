//! An open endpoint with its peers: carries control messages, and finds out which peers are dead.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;

use super::Work;
use super::porters::Porters;
use crate::endpoint::{Address, Endpoint, Operation};
use crate::fabric::{Domain, Memory, Offer, Reach, Region, Span};
use crate::wire::{Control, MAGIC, Name, kind};
use crate::{Cause, Error, Result};

const SLOTS_IN: usize = 64;
const SLOTS_OUT: usize = 2048;
/// So that a peer that has stalled holds few slots.
const MOST_SENDING: usize = 8;
/// Room for the largest eager message, after the other slots.
const SINK_SLOTS: usize = 80;
const HEARTBEATS_IN_TIMEOUT: u32 = 8;

pub struct Peer {
    pub name: Name,
    pub address: Address,
    pub label: Arc<str>,
    /// Only a peer with connections is watched.
    pub connections: usize,
    /// Eager messages for which it is not known to have posted a receive.
    pub ahead: u32,
    pub silence: Duration,
    outbox: VecDeque<Control>,
    sending: usize,
    /// When the provider first and last refused a message. While it connects, each try may be a new call.
    refused: Option<[Instant; 2]>,
}

/// The fields are in the order in which they must be closed.
pub struct Line {
    /// Started for the first large send.
    pub porters: Option<Porters>,
    pub endpoint: Endpoint<Work>,
    region: Region,
    slots: Box<[UnsafeCell<Control>]>,
    pub id: u64,
    pub name: Name,
    /// By the id of their endpoints.
    pub peers: BTreeMap<u64, Peer>,
    idle_in: Vec<usize>,
    idle_out: Vec<usize>,
    with_mail: BTreeSet<u64>,
    dead: Vec<(u64, Error)>,
    since_heartbeat: Duration,
}

impl Line {
    pub fn open(domain: &Arc<Domain>, offer: &Offer, key: u64) -> Result<Self> {
        let slots: Box<[_]> = (0..SLOTS_IN + SLOTS_OUT + SINK_SLOTS).map(|_| Control::zeroed().into()).collect();
        let region =
            Region::new(domain, [slots.as_ptr() as usize, size_of_val(&*slots)], Memory::Host, key, Reach::Nothing)?;
        let endpoint = Endpoint::open(domain, offer)?;
        let mut line = Self {
            id: RandomState::new().hash_one((std::process::id(), key)),
            name: endpoint.name()?,
            porters: None,
            endpoint,
            region,
            slots,
            peers: BTreeMap::new(),
            idle_in: (0..SLOTS_IN).collect(),
            idle_out: (SLOTS_IN..SLOTS_IN + SLOTS_OUT).collect(),
            with_mail: BTreeSet::new(),
            dead: Vec::new(),
            since_heartbeat: Duration::ZERO,
        };
        line.dispatch().map(|_| line)
    }

    /// Adds the operations that have ended to `ended`.
    pub fn poll(&mut self, ended: &mut Vec<(Work, Result<usize>)>) -> Result<()> {
        self.porters.iter_mut().try_for_each(|porters| porters.collect(ended))?;
        self.endpoint.poll(ended)
    }

    pub fn pending(&self) -> impl Iterator<Item = &Work> {
        self.endpoint.pending().chain(self.porters.iter().flat_map(|porters| porters.pending.values()))
    }

    fn span(&self, slot: usize, count: usize) -> Result<Span> {
        self.region.span(self.slots[slot].get() as usize, count * size_of::<Control>())
    }

    /// Memory for data that nobody reads.
    pub fn sink(&self) -> Result<Span> {
        self.span(SLOTS_IN + SLOTS_OUT, SINK_SLOTS)
    }

    /// Finds or adds a peer.
    pub fn meet(&mut self, id: u64, name: &Name) -> Result<&mut Peer> {
        Ok(match self.peers.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let label: Arc<str> = format!("peer {}", self.endpoint.describe(name)).into();
                let address = self.endpoint.resolve(name).map_err(|error| error.within(&label))?;
                let (silence, outbox) = Default::default();
                new.insert(Peer {
                    name: *name,
                    address,
                    label,
                    connections: 0,
                    ahead: 0,
                    silence,
                    outbox,
                    sending: 0,
                    refused: None,
                })
            }
        })
    }

    pub fn heard_from(&mut self, peer: u64) {
        self.peers.get_mut(&peer).into_iter().for_each(|peer| peer.silence = Duration::ZERO);
    }

    fn declare_dead(&mut self, peer: u64, reason: &str) {
        self.dead.extend(self.peers.remove(&peer).map(|_| (peer, Cause::Remote.error(reason))));
    }

    /// It goes out with the next [`Self::dispatch`].
    pub fn queue(&mut self, to_endpoint: u64, control: Control) {
        if let Some(peer) = self.peers.get_mut(&to_endpoint) {
            peer.outbox.push_back(Control { from_endpoint: self.id, to_endpoint, ..control });
            self.with_mail.insert(to_endpoint);
        }
    }

    /// `None` for what was not meant for this endpoint.
    pub fn take_in(&mut self, slot: usize, outcome: Result<usize>) -> Option<Control> {
        self.idle_in.push(slot);
        // SAFETY: the slot's receive has ended, so the provider no longer writes to it.
        let control = unsafe { *self.slots[slot].get() };
        let is_ours = outcome.ok()? == size_of::<Control>() && (control.magic, control.to_endpoint) == (MAGIC, self.id);
        is_ours.then(|| self.heard_from(control.from_endpoint)).map(|()| control)
    }

    pub fn sent(&mut self, slot: usize, peer: u64, error: Option<&Error>) {
        self.idle_out.push(slot);
        self.peers.get_mut(&peer).into_iter().for_each(|peer| peer.sending = peer.sending.saturating_sub(1));
        if let Some(error) = error {
            self.declare_dead(peer, &format!("it cannot be reached: {}", error.message));
        }
    }

    /// Returns whether mail is left.
    fn dispatch_to(&mut self, id: u64) -> Result<bool> {
        while let Some(peer) = self.peers.get(&id)
            && let Some(&control) = peer.outbox.front()
        {
            let is_resting = peer.refused.is_some_and(|[first, last]| last.elapsed() < (last - first) / 4);
            let Some(&slot) = self.idle_out.last().filter(|_| peer.sending < MOST_SENDING && !is_resting) else {
                return Ok(true);
            };
            // SAFETY: the slot is idle, so the provider does not read it.
            unsafe { *self.slots[slot].get() = control };
            let (send, span) = (Operation::Send { to: peer.address }, self.span(slot, 1)?);
            let posted = self.endpoint.post(send, span, Work::MailOut { slot, peer: id })?;
            let Some(peer) = self.peers.get_mut(&id) else { break };
            if !posted {
                peer.refused = Some([peer.refused.map_or_else(Instant::now, |[first, _]| first), Instant::now()]);
                return Ok(true);
            }
            (peer.sending, peer.refused) = (peer.sending + 1, None);
            peer.outbox.pop_front();
            self.idle_out.pop();
        }
        Ok(false)
    }

    /// Posts all that can be posted, and returns the peers that have been found dead since the last call.
    pub fn dispatch(&mut self) -> Result<Vec<(u64, Error)>> {
        while let Some(&slot) = self.idle_in.last()
            && self.endpoint.post(Operation::Receive, self.span(slot, 1)?, Work::MailIn { slot })?
        {
            self.idle_in.pop();
        }
        for peer in std::mem::take(&mut self.with_mail) {
            match self.dispatch_to(peer) {
                Ok(is_left) => self.with_mail.extend(is_left.then_some(peer)),
                Err(error) => self.declare_dead(peer, &format!("it cannot be reached: {}", error.message)),
            }
        }
        Ok(std::mem::take(&mut self.dead))
    }

    /// Sends heartbeats when they are due, and gives up on peers that have been silent for `timeout`.
    pub fn age(&mut self, passed: Duration, timeout: Duration) {
        self.since_heartbeat += passed;
        let is_due = self.since_heartbeat >= timeout / HEARTBEATS_IN_TIMEOUT;
        if is_due {
            self.since_heartbeat = Duration::ZERO;
        }
        for id in Vec::from_iter(self.peers.keys().copied()) {
            let is_watched = |peer: &&mut Peer| peer.connections > 0 || !peer.outbox.is_empty();
            let Some(peer) = self.peers.get_mut(&id).filter(is_watched) else { continue };
            peer.silence += passed;
            if peer.silence > timeout {
                self.declare_dead(id, &format!("it has not answered for {} s", timeout.as_secs()));
            } else if is_due && peer.outbox.is_empty() {
                self.queue(id, Control::new(kind::HEARTBEAT, 0, 0));
            }
        }
    }
}
