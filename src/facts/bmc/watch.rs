//! Keeps a reader going. A real BMC is read on a thread of its own, so that a slow or stuck one holds nothing up.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::client::{Client, Transport};
use super::device::Device;
use super::reader::{Out, Reader};
use super::{Error, Mark, NOT_PRESENT, Query, Result, Source, Update};
use crate::facts::Root;

const ROUND_PERIOD: Duration = Duration::from_secs(2);
/// How long `inventory`, `capture` and `recover` go on with a slow BMC.
const SURVEY_TIME: Duration = Duration::from_secs(120);
/// How often a wait asks whether it should go on.
const WAIT_STEP: Duration = Duration::from_millis(50);

/// The replies that a capture or a copied tree holds.
struct Replay<'r>(&'r Root);

impl Source for Replay<'_> {
    fn ask(&mut self, query: Query) -> Result<Vec<u8>> {
        let lacking = if matches!(query, Query::DeviceId) { Error::NoDevice } else { Error::Refused(NOT_PRESENT) };
        self.0.stored_reply(&query.name()).ok_or(lacking)
    }
}

/// A real BMC, whose replies go into the capture that is being made.
struct Recorded<'r>(Client<Device>, &'r Root);

impl Source for Recorded<'_> {
    fn ask(&mut self, query: Query) -> Result<Vec<u8>> {
        self.0.ask(query).inspect(|reply| self.1.keep_reply(&query.name(), reply))
    }
}

/// The updates that some work gives, with its error as the last.
fn collect(work: impl FnOnce(Out) -> Result<()>) -> Vec<Update> {
    let mut updates = Vec::new();
    let outcome = work(&mut |update| updates.push(update));
    updates.extend(outcome.err().map(Update::Trouble));
    updates
}

/// Does the rest of the survey, or after it one round.
fn catch_up(reader: &mut Reader, source: &mut dyn Source, out: Out) -> Result<()> {
    let began = Instant::now();
    reader.advance(source, out)?;
    while !reader.has_surveyed() {
        if began.elapsed() > SURVEY_TIME {
            return Err(Error::Silent);
        }
        reader.advance(source, out)?;
    }
    Ok(())
}

impl Root {
    fn with_bmc(&self, work: impl FnOnce(&mut dyn Source, Out) -> Result<()>) -> Vec<Update> {
        collect(|out| match self.is_live() {
            true => work(&mut Recorded(Client::new(Device::open()?), self), out),
            false => work(&mut Replay(self), out),
        })
    }

    /// Reads all of the BMC once.
    pub fn bmc_survey(&self) -> Vec<Update> {
        self.with_bmc(|source, out| catch_up(&mut Reader::default(), source, out))
    }

    /// Reads the BMC's present states, and the events after `mark`.
    pub fn bmc_since(&self, mark: Mark) -> Vec<Update> {
        self.with_bmc(|source, out| Reader::since(mark).finish(source, out))
    }
}

/// Reads until it is told to finish, or until nobody listens.
fn keep_reading(source: &mut dyn Source, finish: &Receiver<()>, out: Out) -> Result<()> {
    let mut reader = Reader::default();
    loop {
        let outcome = reader.advance(source, out);
        let pause = if outcome.is_ok() && !reader.has_surveyed() { Duration::ZERO } else { ROUND_PERIOD };
        outcome.err().into_iter().for_each(|error| out(Update::Trouble(error)));
        match finish.recv_timeout(pause) {
            Ok(()) => return reader.finish(source, out),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

enum Kind {
    Live { updates: Receiver<Update>, finish: Sender<()> },
    Replay(Reader),
}

pub struct Watch(Kind);

impl Watch {
    pub fn start(root: &Root) -> Self {
        if root.is_live() { Self::through(Device::open) } else { Self(Kind::Replay(Reader::default())) }
    }

    pub(super) fn through<T: Transport>(open: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let (sender, updates) = mpsc::channel();
        let (finish, told_to_finish) = mpsc::channel();
        let read = move || {
            let out = &mut |update| _ = sender.send(update);
            if let Err(error) = open().and_then(|device| keep_reading(&mut Client::new(device), &told_to_finish, out)) {
                out(Update::Trouble(error));
            }
        };
        // Without its thread, the watch gives no update, and the BMC counts as silent.
        let _ = std::thread::Builder::new().spawn(read);
        Self(Kind::Live { updates, finish })
    }

    /// The updates since the last call. It waits up to `patience` for the first.
    pub fn take(&mut self, root: &Root, patience: Duration) -> Vec<Update> {
        match &mut self.0 {
            Kind::Live { updates, .. } => {
                updates.recv_timeout(patience).into_iter().chain(updates.try_iter()).collect()
            }
            Kind::Replay(reader) => collect(|out| catch_up(reader, &mut Replay(root), out)),
        }
    }

    /// Has the BMC read for the last time. It waits for that as long as `is_patient` says, given the time so far.
    pub fn finish(&mut self, root: &Root, is_patient: impl Fn(Duration) -> bool) -> Vec<Update> {
        let (updates, finish) = match &mut self.0 {
            Kind::Live { updates, finish } => (updates, finish),
            Kind::Replay(reader) => return collect(|out| reader.finish(&mut Replay(root), out)),
        };
        let _ = finish.send(());
        let began = Instant::now();
        let mut last = Vec::new();
        while is_patient(began.elapsed()) {
            match updates.recv_timeout(WAIT_STEP) {
                Ok(update) => last.push(update),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        last
    }
}
