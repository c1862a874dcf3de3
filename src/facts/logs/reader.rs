//! Turns lines into events, and remembers what one line means for those after it.

use std::collections::HashSet;

use super::apei::Section;
use super::events::{CONTINUATION_LINES, EventList, excerpt};
use super::flaps::Links;
use super::prefix::Line;
use super::rules::{Match, Role};
use super::subject::Address;
use super::{Event, EventCode, LogMessage, xid};
use crate::model::{PciAddress, Severity};

/// The Xid that tells of each change in what a GPU needs in order to recover.
const RECOVERY_ACTION: EventCode = EventCode::Number(154);
/// A heading gives its address to so many lines after it.
const HEADING_LINES: u64 = 8;
const MOST_GPUS: usize = 4096;

#[derive(Default)]
pub struct Reader {
    events: EventList,
    /// The number of the last heading's line, and its address.
    heading: Option<(u64, PciAddress)>,
    apei: Option<Section>,
    links: Links,
    /// The GPUs whose latest recovery action is "None".
    recovered: HashSet<PciAddress>,
}

impl Reader {
    /// Acts on the rule that fits line `number`.
    pub fn read(&mut self, found: &Match, line: &Line, number: u64) {
        let notice = match found.rule.role {
            Role::Event | Role::Recovered => Some(self.plain_event(found, number)),
            Role::Xid => xid::xid(found),
            Role::Sxid => xid::sxid(found),
            Role::LinkUp => self.links.came_up(found.before, line.time()).then(|| found.notice()),
            Role::LinkDown => return self.links.went_down(found.before),
            Role::Boot => return self.links = Links::after_boot(line.time()),
            Role::Heading => return self.heading = found.notice().pci.map(|pci| (number, pci)),
            Role::ApeiStart => return self.start_apei(found, number, line.text),
            Role::ApeiField => return self.read_apei_field(found.after, number),
        };
        if let Some(notice) = notice {
            self.add(notice, number, line.text);
        }
    }

    pub fn add(&mut self, notice: LogMessage, number: u64, text: &str) {
        self.events.add(notice, number, text);
    }

    fn plain_event(&mut self, found: &Match, number: u64) -> LogMessage {
        let mut notice = found.notice();
        if found.rule.address == Address::Heading && notice.pci.is_none() {
            notice.pci = self.heading.filter(|(line, _)| line + HEADING_LINES >= number).map(|(_, pci)| pci);
        }
        if let (RECOVERY_ACTION, Some(gpu)) = (notice.code, notice.pci) {
            self.recovered.remove(&gpu);
            if found.rule.role == Role::Recovered && self.recovered.len() < MOST_GPUS {
                self.recovered.insert(gpu);
            }
        }
        notice
    }

    fn start_apei(&mut self, found: &Match, number: u64, text: &str) {
        let notice = found.notice();
        if !self.apei.as_ref().is_some_and(|section| section.is_repeated_by(&notice, found.message)) {
            self.finish_apei();
            self.apei = Some(Section::new(notice, number, excerpt(text)));
        }
    }

    fn read_apei_field(&mut self, field: &str, number: u64) {
        let Some(section) = &mut self.apei else { return };
        // A heading that no rule has taken begins a section that only informs.
        if field.contains(", type: ") || section.last_line + CONTINUATION_LINES < number {
            return self.finish_apei();
        }
        section.last_line = number;
        section.read_field(field);
    }

    fn finish_apei(&mut self) {
        if let Some(section) = self.apei.take() {
            self.events.add(section.notice(), section.line, &section.text);
        }
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        self.finish_apei();
        let mut events = std::mem::take(&mut self.events).into_events();
        for Event { notice, .. } in &mut events {
            let has_recovered = notice.pci.is_some_and(|gpu| self.recovered.contains(&gpu));
            if notice.code == RECOVERY_ACTION && notice.severity == Severity::Fail && has_recovered {
                notice.severity = Severity::Warn;
                notice.meaning = "the driver asked for a reset, and the GPU has recovered since".into();
                notice.action = "See the Xids before it.";
            }
        }
        events
    }
}
