//! The node's own kernel log: what it held when a run began, and what it gains.

use std::io::{ErrorKind, Read};

use super::scanner::Gap;
use super::{Event, GAP, Scanner};
use crate::facts::Root;

const PATH: &str = "dev/kmsg";
/// A read of /dev/kmsg returns one record, and fails if the buffer is smaller than it.
const RECORD_BYTES: usize = 8192;
/// The most records that are read when the log is opened.
const HISTORY_READS: usize = 1_000_000;
/// The most records that a later call reads, so that a flood of messages cannot hold up the deadlines.
const READS_AT_ONCE: usize = 10_000;

pub struct KernelLog {
    stream: Box<dyn Read>,
    scanner: Scanner,
    pub history: Vec<Event>,
    /// Whether messages were lost after the log was opened.
    pub has_gap: bool,
}

impl KernelLog {
    /// Returns `None` if this user may not read the log.
    pub fn open(root: &Root) -> Option<Self> {
        let mut log =
            Self { stream: root.stream(PATH)?, scanner: Scanner::default(), history: Vec::new(), has_gap: false };
        let mut bytes = Vec::new();
        log.read(HISTORY_READS, |read| bytes.extend(read));
        root.keep(PATH, &bytes);
        if !root.is_live() {
            log.scanner.finish_line();
        }
        log.history = log.scanner.take_events();
        // A container may have an empty file in its place, which says nothing about the kernel.
        (!bytes.is_empty() || !root.is_live()).then_some(log)
    }

    /// Whether the start of this boot has been overwritten.
    pub fn has_wrapped(&self) -> bool {
        self.scanner.first_record.is_some_and(|first| first > 0)
    }

    fn read(&mut self, most_reads: usize, mut keep: impl FnMut(&[u8])) {
        let mut record = [0; RECORD_BYTES];
        for _ in 0..most_reads {
            match self.stream.read(&mut record) {
                Ok(0) => return,
                Ok(bytes) => {
                    keep(&record[..bytes]);
                    self.scanner.feed(&record[..bytes]);
                }
                // Records were overwritten. The numbers of those that follow will show it.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return,
                Err(_) => return self.scanner.note_gap(Gap::Unreadable),
            }
        }
    }

    pub fn new_events(&mut self) -> Vec<Event> {
        self.read(READS_AT_ONCE, |_| {});
        let events = self.scanner.take_events();
        self.has_gap |= events.iter().any(|event| event.notice.kind == GAP);
        events
    }
}
