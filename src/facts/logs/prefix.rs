//! Takes the prefix off a line, and learns from it who wrote the line.
//!
//! A prefix that is not understood stays a part of the message, so the rules still see the whole of such a line.

use std::sync::LazyLock;

use super::fields::read_file;
use super::phrase::AnyOf;
use super::subject::addresses;

/// The lists of `rules/writers.toml`, which explains them.
struct Signs {
    kernel_tags: Vec<String>,
    kernel_starts: AnyOf,
    log_signs: AnyOf,
    quote_signs: AnyOf,
    json_quote_signs: AnyOf,
}

static SIGNS: LazyLock<Signs> = LazyLock::new(|| {
    read_file(include_str!("rules/writers.toml"), |file| {
        let mut any_of = |key| AnyOf::new(&Vec::from_iter(file.texts(key).iter().map(String::as_bytes)));
        Signs {
            kernel_starts: any_of("kernel_starts"),
            log_signs: any_of("log_signs"),
            quote_signs: any_of("quote_signs"),
            json_quote_signs: any_of("json_quote_signs"),
            kernel_tags: file.texts("kernel_tags"),
        }
    })
});

/// A syslog header's time of day lies within so many bytes of the line's start.
const HEADER_BYTES: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer<'t> {
    /// The line does not say, as in the output of dmesg.
    Unknown,
    Kernel,
    /// A program. Its name is empty if the line shows only that it is not the kernel.
    Program(&'t str),
}

/// When a line was written, in seconds.
#[derive(Clone, Copy)]
pub enum Time {
    SinceBoot(f64),
    OfDay(f64),
}

pub struct Line<'t> {
    /// The whole line, with its prefix.
    pub text: &'t str,
    pub writer: Writer<'t>,
    pub message: &'t str,
    uptime: Uptime<'t>,
    has_timestamp: bool,
}

/// The kernel's timestamp. Few lines need its value, so it is kept as it was found.
#[derive(Clone, Copy)]
enum Uptime<'t> {
    Unknown,
    Microseconds(u64),
    Seconds(&'t str),
}

/// The numbers that begin a line of raw kmsg, like `6,3964,206764307,-;text`.
pub struct KmsgHeader {
    priority: u64,
    pub record: u64,
    microseconds: u64,
}

impl KmsgHeader {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut rest = line;
        let mut number = || {
            let digits = rest.iter().take(19).take_while(|byte| byte.is_ascii_digit()).count();
            let value = rest[..digits].iter().fold(0, |value, digit| 10 * value + u64::from(digit - b'0'));
            rest = rest[digits..].strip_prefix(b",").filter(|_| digits > 0)?;
            Some(value)
        };
        Some(Self { priority: number()?, record: number()?, microseconds: number()? })
    }
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Splits off the first word.
fn first_word(text: &str) -> (&str, &str) {
    let end = text.bytes().position(|byte| byte == b' ').unwrap_or(text.len());
    (&text[..end], text[end..].trim_ascii_start())
}

fn starts_as_kernel(text: &str) -> bool {
    // A driver's name is followed by its device, like 0000:18:00.0.
    let (device, _) = first_word(first_word(text).1);
    SIGNS.kernel_starts.begins(text) || device.as_bytes().get(4) == Some(&b':') && addresses(device).next().is_some()
}

/// The end of the first time of day, like `10:02:00`, near the start of `text`.
fn end_of_time(text: &str) -> Option<usize> {
    let bytes = &text.as_bytes()[..text.len().min(HEADER_BYTES)];
    memchr::memchr_iter(b':', bytes).find_map(|colon| {
        let (before, time) = bytes.split_at(colon.checked_sub(2)?);
        let [b'0'..=b'2', b'0'..=b'9', b':', b'0'..=b'5', b'0'..=b'9', b':', b'0'..=b'6', b'0'..=b'9', next, ..] = time
        else {
            return None;
        };
        // PCI and MAC addresses have such digits inside them.
        (matches!(before.last(), None | Some(b' ' | b'T' | b'[')) && *next != b':').then_some(colon + 6)
    })
}

impl<'t> Writer<'t> {
    pub fn named(name: &'t str) -> Self {
        if SIGNS.kernel_tags.iter().any(|tag| tag == name) { Self::Kernel } else { Self::Program(name) }
    }

    /// The writer in a tag that can be nothing else: `kernel:`, or one with a process id, like `sudo[990]:`.
    fn of_certain_tag(word: &'t str) -> Option<Self> {
        let tag = word.strip_suffix(':')?;
        match tag.strip_suffix(']').and_then(|tag| tag.rsplit_once('[')) {
            Some((name, pid)) => (is_number(pid) && !name.is_empty()).then(|| Self::named(name)),
            None => (tag == "kernel").then_some(Self::Kernel),
        }
    }

    /// The writer of a JSON record, which the journal names.
    pub fn of_json(record: &'t str) -> Self {
        let field = |name| record.split_once(name)?.1.split('"').nth(1);
        match field("\"SYSLOG_IDENTIFIER\"").or_else(|| field("\"_COMM\"")) {
            Some(name) => Self::named(name),
            None if SIGNS.json_quote_signs.is_in(record) => Self::Program(""),
            None => Self::Unknown,
        }
    }
}

impl<'t> Line<'t> {
    pub fn parse(text: &'t str) -> Self {
        let message = text.trim_ascii_start();
        let mut line = Self { text, writer: Writer::Unknown, message, uptime: Uptime::Unknown, has_timestamp: false };
        line.take_priority();
        line.take_bracketed_time();
        if !line.has_timestamp {
            line.take_syslog_header();
        }
        if !matches!(line.writer, Writer::Program(name) if !name.is_empty()) {
            line.take_bracketed_time();
            // dmesg shows what programs wrote to kmsg. Before the tag, journalctl puts the host, and may put a Unix time.
            line.take_certain_tag(if line.has_timestamp || line.writer == Writer::Kernel { 2 } else { 3 });
            line.take_bracketed_time();
        }
        line
    }

    /// Takes the syslog priority, as raw kmsg, `dmesg -r` and `dmesg -x` give it.
    fn take_priority(&mut self) {
        // A priority is 8 times the facility, plus the level. No program can write to kmsg as facility 0.
        // What root writes there to plant a fault has facility 1, and must read as it does in plain dmesg.
        let writer = |priority: u64| match priority / 8 {
            0 => Writer::Kernel,
            1 => Writer::Unknown,
            _ => Writer::Program(""),
        };
        let text = self.message;
        if let Some(header) = KmsgHeader::parse(text.as_bytes())
            && let Some((_, message)) = text.split_once(';')
        {
            let uptime = Uptime::Microseconds(header.microseconds);
            *self = Self { writer: writer(header.priority), message, uptime, has_timestamp: true, ..*self };
        } else if let Some((priority, rest)) = text.strip_prefix('<').and_then(|rest| rest.split_once('>'))
            && let Ok(priority) = priority.parse::<u8>()
        {
            // RFC 5424 goes on with its version, the time, the host and the program.
            let program = rest.strip_prefix("1 ").and_then(|header| header.split(' ').nth(2));
            self.writer = program.map_or(writer(priority.into()), Writer::named);
            self.message = rest;
        } else if let [_, _, _, _, _, _, b':', b'a'..=b'z', _, _, _, _, _, b':', b' ', ..] = text.as_bytes()
            && let facility @ ("kern  " | "user  " | "daemon" | "syslog" | "auth  ") = &text[..6]
        {
            self.writer = writer(match facility {
                "kern  " => 0,
                "user  " => 8,
                _ => 24,
            });
            self.message = &text[15..];
        }
    }

    /// Takes a timestamp like `[ 12.345678]`, `[Sun Feb 23 16:24:18 2025]` or `[  +0.000003]`.
    fn take_bracketed_time(&mut self) {
        let Some((time, rest)) = self.message.strip_prefix('[').and_then(|rest| rest.split_once(']')) else { return };
        let has_fraction_or_minutes = |three: &[u8]| matches!(three, [b'0'..=b'9', b'.' | b':', b'0'..=b'9']);
        if time.len() < 48 && !rest.is_empty() && time.as_bytes().windows(3).any(has_fraction_or_minutes) {
            self.message = rest.trim_ascii_start();
            self.uptime = Uptime::Seconds(time);
            self.has_timestamp = true;
        }
    }

    /// Takes a time of day with whatever is before it, and the host and the tag after it.
    fn take_syslog_header(&mut self) {
        let Some(end) = end_of_time(self.message) else { return };
        let (date, rest) = self.message.split_at(end);
        // The time is in the middle of a message, or in one that is quoted.
        if starts_as_kernel(date) || SIGNS.quote_signs.is_in(date) || date.contains("]: ") {
            return;
        }
        let (fraction, mut rest) = first_word(rest);
        // Only dmesg writes a comma before six digits, and no host's name follows it.
        if fraction.strip_prefix(',').is_some_and(|digits| digits.get(..6).is_some_and(is_number)) {
            self.message = rest;
            self.has_timestamp = true;
            return;
        }
        // The output of `dmesg -T`, behind a prefix such as the name that pdsh adds.
        if date.contains('[') {
            let after_time = self.message[end..].split_once(']');
            self.message = after_time.map_or(self.message, |(_, message)| message.trim_start_matches([':', ' ']));
            self.has_timestamp = true;
            return;
        }
        let is_zone =
            |word: &str| word.len() <= 5 && word.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'+' | b'0'..=b'9'));
        if is_zone(first_word(rest).0) && !starts_as_kernel(rest) {
            rest = first_word(rest).1;
        }
        let whole = std::mem::replace(&mut self.message, rest);
        if !self.take_certain_tag(3) && !self.take_host_and_tag() && !starts_as_kernel(rest) {
            self.message = whole;
        }
    }

    /// Takes a tag that can be nothing else, if it is among the first words. Returns whether there is one.
    fn take_certain_tag(&mut self, words: usize) -> bool {
        let mut rest = self.message;
        for _ in 0..words {
            let (word, after) = first_word(rest);
            if let Some(writer) = Writer::of_certain_tag(word) {
                let skipped = &self.message[..self.message.len() - rest.len()];
                let is_container_output = skipped.contains("stdout ") || skipped.contains("stderr ");
                if is_container_output || word.starts_with(['"', '\'']) || starts_as_kernel(skipped) {
                    return false;
                }
                self.writer = writer;
                self.message = after;
                return true;
            }
            if word.ends_with(':') {
                break;
            }
            rest = after;
        }
        false
    }

    /// Takes a host's name and a tag without a process id, like `node1 sudo:`. Returns whether there are such.
    fn take_host_and_tag(&mut self) -> bool {
        let (host, from_tag) = first_word(self.message);
        let (tag, message) = first_word(from_tag);
        let is_name =
            |name: &&str| name.starts_with(|letter: char| letter.is_ascii_alphabetic() || "/-(".contains(letter));
        let Some(name) = tag.strip_suffix(':').filter(is_name) else { return false };
        if host.ends_with(':')
            || host.contains(['[', ']'])
            || starts_as_kernel(self.message)
            || starts_as_kernel(from_tag)
        {
            return false;
        }
        self.writer = Writer::named(name);
        self.message = message;
        true
    }

    pub fn time(&self) -> Option<Time> {
        let since_boot = match self.uptime {
            Uptime::Unknown => None,
            Uptime::Microseconds(microseconds) => Some(microseconds as f64 / 1e6),
            // A plus sign marks the time since the line before.
            Uptime::Seconds(text) => text.trim().parse().ok().filter(|_| !text.contains('+')),
        };
        let of_day = || {
            let end = end_of_time(self.text)?;
            let mut fields = self.text[end - "10:02:00".len()..end].split(':');
            fields.try_fold(0.0, |seconds, field| Some(60.0 * seconds + field.parse::<f64>().ok()?))
        };
        since_boot.map(Time::SinceBoot).or_else(|| of_day().map(Time::OfDay))
    }

    /// Whether the message's text from `offset` on is only a quotation.
    pub fn quotes_from(&self, offset: usize) -> bool {
        SIGNS.quote_signs.is_in(&self.message[..offset])
    }

    /// Whether the line has the form of a log's.
    pub fn is_of_a_log(&self) -> bool {
        // grep puts a file's name before each line, and pdsh a host's.
        let is_stamped_after_label =
            || self.message.split_once(':').is_some_and(|(_, rest)| Line::parse(rest).has_timestamp);
        self.has_timestamp
            || self.writer != Writer::Unknown
            || starts_as_kernel(self.message)
            || SIGNS.log_signs.is_in(self.message)
            || is_stamped_after_label()
    }
}
