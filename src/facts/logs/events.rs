//! The list of a log's events, in memory that does not grow with the log's length.

use std::collections::{HashMap, VecDeque};

use super::{Event, EventCode, LogMessage};
use crate::model::{PartId, PciAddress};

const TEXT_KEPT_BYTES: usize = 400;
/// A continuation of an event comes within so many lines of the event's last.
pub const CONTINUATION_LINES: u64 = 24;
/// The number of recent events that a line may continue.
const OPEN_EVENTS: usize = 8;
/// Past so many events of one group, a further one only adds to the count of the last.
const MOST_IN_A_GROUP: u32 = 1000;
/// Past so many events in all, only the first of a new group is listed. Past twice as many, new groups no longer tell
/// codes and parts apart.
const MOST_EVENTS: usize = 20_000;

/// What the events of one group have in common.
#[derive(PartialEq, Eq, Hash)]
struct GroupKey {
    kind: &'static str,
    severity: u8,
    code: Option<EventCode>,
    pci: Option<PciAddress>,
    named_part: Option<PartId>,
}

#[derive(Default)]
struct Group {
    listed: u32,
    /// The index of the group's last listed event.
    last_event: usize,
}

/// An event that further lines may continue.
struct OpenEvent {
    index: usize,
    last_line: u64,
}

impl OpenEvent {
    fn reaches(&self, line: u64) -> bool {
        self.last_line + CONTINUATION_LINES >= line
    }
}

/// The start of a line, as an event quotes it.
pub fn excerpt(line: &str) -> &str {
    &line[..line.floor_char_boundary(TEXT_KEPT_BYTES)]
}

#[derive(Default)]
pub struct EventList {
    events: Vec<Event>,
    groups: HashMap<GroupKey, Group>,
    open: VecDeque<OpenEvent>,
}

impl EventList {
    /// The events, in the order of their first lines.
    pub fn into_events(mut self) -> Vec<Event> {
        self.events.sort_by_key(|event| event.line);
        self.events
    }

    /// Adds the notice to the open event that it continues. Returns false if there is none.
    fn continue_event(&mut self, notice: &LogMessage, line: u64) -> bool {
        let is_continued = |open: &&mut OpenEvent| {
            let earlier = &self.events[open.index].notice;
            let same_part = earlier.pci == notice.pci && earlier.named_part == notice.named_part;
            // The first line of a machine check does not yet say whether it was corrected.
            let same_matter = earlier.code == notice.code || notice.kind == "mce";
            open.reaches(line) && same_part && earlier.kind == notice.kind && same_matter
        };
        let Some(open) = self.open.iter_mut().rev().find(is_continued) else { return false };
        open.last_line = line;
        let event = &mut self.events[open.index];
        if notice.weight() > event.notice.weight() {
            event.notice = notice.clone();
        }
        true
    }

    pub fn add(&mut self, notice: LogMessage, line: u64, text: &str) {
        if notice.may_continue && self.continue_event(&notice, line) {
            return;
        }
        let mut key = GroupKey {
            kind: notice.kind,
            severity: notice.severity as u8,
            code: Some(notice.code),
            pci: notice.pci,
            named_part: notice.named_part.clone(),
        };
        let is_full = self.events.len() >= MOST_EVENTS;
        if self.events.len() >= 2 * MOST_EVENTS && !self.groups.contains_key(&key) {
            key = GroupKey { code: None, pci: None, named_part: None, ..key };
        }
        let group = self.groups.entry(key).or_default();
        if group.listed >= MOST_IN_A_GROUP || is_full && group.listed > 0 {
            self.events[group.last_event].count += 1;
        } else {
            group.listed += 1;
            group.last_event = self.events.len();
            let text = excerpt(text).to_owned();
            self.events.push(Event { part: notice.part(), notice, line, text, count: 1 });
        }
        self.open.push_back(OpenEvent { index: group.last_event, last_line: line });
        if self.open.len() > OPEN_EVENTS {
            self.open.pop_front();
        }
    }
}
