//! Making and closing connections. Each carries data one way, to the side that listened.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::transfers::Lane;
use super::{Id, Port, Work, unknown};
use crate::endpoint::Operation;
use crate::wire::{self, Control, Handle, MAGIC, Name, WITHIN_CONNECTION, kind};
use crate::{Cause, Error, Result};

/// A listener cannot watch a peer that it does not know, so it waits this many timeouts for one.
const LISTENING_PATIENCE: u32 = 30;

#[derive(Default)]
pub struct Listener {
    backlog: VecDeque<Id>,
    waiting_since: Option<Instant>,
    pub failure: Option<Error>,
}

#[derive(Default)]
pub struct Connection {
    pub peer: u64,
    pub label: Arc<str>,
    /// The peer's id for it, once that is known.
    pub remote: Option<Id>,
    pub is_sender: bool,
    /// By NCCL's tag.
    pub lanes: BTreeMap<i32, Lane>,
    /// The messages that it has sent, or that have arrived in its receives.
    pub messages: u64,
    /// A receive that is too large for an eager message is among those that the sender has not been told of.
    pub is_holding_up: bool,
    /// Once the peer has closed its end: how many messages it had sent or received.
    pub final_count: Option<u64>,
    /// NCCL has closed it, and the peer has not yet answered.
    pub is_closing: bool,
    /// It counts among its peer's connections.
    is_counted: bool,
    failure: Option<Error>,
}

impl Connection {
    /// For when its peer's record is gone.
    pub fn fail(&mut self, error: Error) {
        self.is_counted = false;
        self.failure.get_or_insert(error);
    }

    /// An error if what is outstanding cannot come to pass. `more` counts the sends that are yet to be made.
    pub fn check(&self, more: u64) -> Result<()> {
        let is_spent = |count: u64| if self.is_sender { count < self.messages + more } else { count <= self.messages };
        let closed =
            self.final_count.is_some_and(is_spent).then(|| Cause::Remote.error("it has closed the connection"));
        closed.or_else(|| self.failure.clone()).map_or(Ok(()), |error| Err(error.within(&self.label)))
    }
}

impl Port {
    pub fn listen(&mut self) -> Result<Handle> {
        let (listener, line) = (self.new_id(), self.open()?);
        let handle = Handle { magic: MAGIC, padding: 0, endpoint: line.id, listener, name: line.name };
        self.listeners.insert(listener, Listener::default());
        Ok(handle)
    }

    fn add_connection(&mut self, peer: u64, name: &Name, remote: Option<Id>) -> Result<Id> {
        let (id, known) = (self.new_connection_id(), self.open()?.meet(peer, name)?);
        (known.connections, known.silence) = (known.connections + 1, Duration::ZERO);
        let (label, is_sender) = (known.label.clone(), remote.is_none());
        self.connections
            .insert(id, Connection { peer, label, remote, is_sender, is_counted: true, ..Default::default() });
        Ok(id)
    }

    /// Stops counting a connection that will carry nothing more.
    fn release(&mut self, id: Id) {
        let Some(connection) = self.connections.get_mut(&id).filter(|connection| connection.is_counted) else { return };
        connection.is_counted = false;
        if let Some(peer) = self.line.as_mut().and_then(|line| line.peers.get_mut(&connection.peer)) {
            peer.connections -= 1;
            if connection.is_sender {
                peer.ahead -= connection.lanes.values().map(Lane::ahead).sum::<u32>();
            }
        }
    }

    fn remove(&mut self, id: Id) -> Option<Connection> {
        self.release(id);
        self.connections.remove(&id)
    }

    pub(super) fn tell(&mut self, peer: u64, control: Control) {
        self.line.iter_mut().for_each(|line| line.queue(peer, control));
    }

    /// `None` until the listener has answered.
    pub fn connect(&mut self, handle: &Handle) -> Result<Option<Id>> {
        if handle.magic != MAGIC {
            return Err(Cause::Remote.error("the peer's handle is damaged, or is from another plugin or version"));
        }
        let dial = (handle.endpoint, handle.listener);
        if !self.dials.contains_key(&dial) {
            let id = self.add_connection(handle.endpoint, &handle.name, None)?;
            let body = bytemuck::cast(self.open()?.name);
            self.tell(handle.endpoint, Control { body, ..Control::new(kind::CONNECT, id, handle.listener) });
            self.dials.insert(dial, id);
        }
        self.progress();
        let id = self.dials[&dial];
        let outcome = match self.connections.get(&id).ok_or_else(|| unknown("connection"))? {
            Connection { remote: Some(_), .. } => Ok(Some(id)),
            Connection { failure: None, .. } => return Ok(None),
            failed => failed.check(0).map(|()| None),
        };
        self.dials.remove(&dial);
        outcome.inspect_err(|_| _ = self.remove(id))
    }

    pub fn accept(&mut self, id: Id) -> Result<Option<Id>> {
        self.progress();
        let (listener, patience) =
            (self.listeners.get_mut(&id).ok_or_else(|| unknown("listener"))?, LISTENING_PATIENCE * self.terms.timeout);
        if let Some(connection) = listener.backlog.pop_front() {
            listener.waiting_since = None;
            return Ok(Some(connection));
        }
        if listener.waiting_since.get_or_insert_with(Instant::now).elapsed() > patience {
            return Err(Cause::Remote.error(format!("no peer has connected in {} s", patience.as_secs())));
        }
        listener.failure.clone().map_or(Ok(None), Err)
    }

    pub fn close_listener(&mut self, id: Id) -> Result<()> {
        let listener = self.listeners.remove(&id).ok_or_else(|| unknown("listener"))?;
        listener.backlog.into_iter().try_for_each(|connection| self.close(connection))
    }

    /// Frees its requests and its registrations too.
    pub fn close(&mut self, id: Id) -> Result<()> {
        self.connections.get(&id).filter(|connection| !connection.is_closing).ok_or_else(|| unknown("connection"))?;
        self.reclaim(|work| matches!(work, Work::Data { connection, .. } if *connection == id));
        self.requests.retain(|_, request| request.connection != id);
        self.regions.retain(|_, (connection, _)| *connection != id);
        match self.connections.get_mut(&id) {
            Some(open @ &mut Connection { is_counted: true, final_count: None, remote: Some(remote), .. }) => {
                open.is_closing = true;
                let (peer, count) = (open.peer, open.messages);
                self.tell(peer, Control { count, ..Control::new(kind::CLOSE, id, remote) });
                self.dispatch();
            }
            _ => self.finish_closing(id),
        }
        Ok(())
    }

    /// A provider keeps only so many messages that have no receive, so those that were left over are taken from it.
    fn finish_closing(&mut self, id: Id) {
        let Some(connection) = self.remove(id).filter(|connection| !connection.is_sender) else { return };
        let Some(line) = &mut self.line else { return };
        for _ in connection.messages..connection.final_count.unwrap_or(0) {
            let any = Operation::TaggedReceive { tag: wire::tag(id, 0, 0), ignore: WITHIN_CONNECTION };
            let _ = line.sink().and_then(|sink| line.endpoint.post(any, sink, Work::Discard));
        }
    }

    pub(super) fn bury(&mut self, peer: u64, error: &Error) {
        self.connections.retain(|_, connection| connection.peer != peer || !connection.is_closing);
        let of_peer = self.connections.values_mut().filter(|connection| connection.peer == peer);
        of_peer.for_each(|connection| connection.fail(error.clone()));
    }

    fn answer(&mut self, call: &Control) {
        let Ok(id) = self.add_connection(call.from_endpoint, &bytemuck::cast(call.body), Some(call.from)) else {
            return;
        };
        let kind = match self.listeners.get_mut(&call.to) {
            Some(listener) => {
                listener.backlog.push_back(id);
                kind::ACCEPT
            }
            None => {
                self.remove(id);
                kind::REFUSE
            }
        };
        self.tell(call.from_endpoint, Control::new(kind, id, call.from));
    }

    pub(super) fn obey(&mut self, control: &Control) {
        let (id, peer) = (control.to, control.from_endpoint);
        let is_live = |connection: &&mut Connection| connection.peer == peer && connection.is_counted;
        match (control.kind, self.connections.get_mut(&id).filter(is_live)) {
            (kind::CONNECT, _) => self.answer(control),
            (kind::ACCEPT, Some(connection)) => connection.remote = Some(control.from),
            (kind::REFUSE, Some(connection)) => connection.failure = Some(Cause::Remote.error("it no longer listens")),
            (kind::CREDIT, Some(_)) => self.take_credits(id, control.body.iter().take(control.count as usize)),
            (kind::CLOSE | kind::CLOSED, Some(connection)) => {
                // A close can overtake the answer to a call.
                (connection.final_count, connection.remote) = (Some(control.count), Some(control.from));
                let (count, is_closing) = (connection.messages, connection.is_closing);
                if control.kind == kind::CLOSE {
                    self.tell(peer, Control { count, ..Control::new(kind::CLOSED, id, control.from) });
                }
                if is_closing {
                    self.finish_closing(id);
                }
            }
            (kind::CLOSE, None) => self.tell(peer, Control::new(kind::CLOSED, id, control.from)),
            _ => {}
        }
    }
}
