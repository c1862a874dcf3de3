//! Tells a network link that flaps from one that goes down once, or while it is being set up.

use std::collections::HashMap;

use super::prefix::Time;

/// A link flaps when it has gone down and come back so many times in one boot.
const RETURNS_OF_A_FLAP: f64 = 3.0;
/// Bonding and a change of MTU each take a link down, so a return this soon after the boot counts only half.
const SET_UP_SECONDS: f64 = 300.0;
/// A link that has not come back for so long starts afresh, so that rare work on its switch does not add up.
const QUIET_SECONDS: f64 = DAY_SECONDS;
const DAY_SECONDS: f64 = 24.0 * 3600.0;
const MOST_LINKS: usize = 4096;
const LONGEST_NAME_BYTES: usize = 128;

#[derive(Default)]
struct Link {
    is_down: bool,
    returns: f64,
    last_return_seconds: Option<f64>,
}

/// The links of one boot.
#[derive(Default)]
pub struct Links {
    /// Each link, by the text with which its driver begins its messages.
    by_name: HashMap<String, Link>,
    boot: Option<Time>,
}

/// The last words before "Link is Down" or the like, which are the driver, the address and the interface.
fn name(before: &str) -> &str {
    // A prefix that was not understood may end in a timestamp.
    let name = before.rsplit("] ").next().unwrap_or(before).trim_end_matches([' ', ':']);
    &name[name.ceil_char_boundary(name.len().saturating_sub(LONGEST_NAME_BYTES))..]
}

impl Links {
    pub fn after_boot(boot: Option<Time>) -> Self {
        Self { by_name: HashMap::new(), boot }
    }

    fn is_during_set_up(&self, time: Option<Time>) -> bool {
        match (time, self.boot) {
            (Some(Time::SinceBoot(now)), _) => now < SET_UP_SECONDS,
            (Some(Time::OfDay(now)), Some(Time::OfDay(boot))) => (now - boot).rem_euclid(DAY_SECONDS) < SET_UP_SECONDS,
            _ => false,
        }
    }

    pub fn went_down(&mut self, before: &str) {
        if let Some(link) = self.by_name.get_mut(name(before)) {
            link.is_down = true;
        } else if self.by_name.len() < MOST_LINKS {
            self.by_name.insert(name(before).to_owned(), Link { is_down: true, ..Link::default() });
        }
    }

    /// Returns whether the link flaps.
    pub fn came_up(&mut self, before: &str, time: Option<Time>) -> bool {
        let weight = if self.is_during_set_up(time) { 0.5 } else { 1.0 };
        let uptime_seconds = if let Some(Time::SinceBoot(now)) = time { Some(now) } else { None };
        let Some(link) = self.by_name.get_mut(name(before)).filter(|link| link.is_down) else { return false };
        // A time that runs backwards is that of another boot.
        if let Some((last, now)) = link.last_return_seconds.zip(uptime_seconds)
            && !(last..last + QUIET_SECONDS).contains(&now)
        {
            link.returns = 0.0;
        }
        link.is_down = false;
        link.last_return_seconds = uptime_seconds;
        link.returns += weight;
        link.returns >= RETURNS_OF_A_FLAP
    }
}
