//! The rules in the folder `rules`, and the search for the one that fits a line.

use std::sync::{LazyLock, OnceLock};

use super::fields::{Fields, read_file};
use super::phrase::{AnyOf, Phrase};
use super::prefix::{Line, Writer};
use super::subject::{Address, Subject};
use super::{EventCode, LogMessage};
use crate::model::Severity;

/// The first rule that fits a line counts, in the order of these files.
const FILES: [&str; 8] = [
    include_str!("rules/nvidia.toml"),
    include_str!("rules/fabric.toml"),
    include_str!("rules/pci.toml"),
    include_str!("rules/amdgpu.toml"),
    include_str!("rules/nics.toml"),
    include_str!("rules/drives.toml"),
    include_str!("rules/host.toml"),
    include_str!("rules/kernel.toml"),
];

pub static SETS: LazyLock<Vec<RuleSet>> =
    LazyLock::new(|| FILES.iter().flat_map(|text| read_file(text, |file| file.tables("set", RuleSet::read))).collect());

/// A choice among [`SETS`], with one bit for each index.
pub type SetMask = u64;

/// The messages of one driver or subsystem.
pub struct RuleSet {
    /// Where the messages were taken from.
    #[cfg_attr(not(test), expect(dead_code, reason = "it is for those who read the rules"))]
    pub source: String,
    /// Each of the set's lines holds one of these.
    pub markers: Vec<Phrase>,
    /// The programs that write these messages, besides the kernel.
    programs: Vec<String>,
    kind: String,
    part: Subject,
    /// What to do about a failure.
    on_failure: String,
    /// What to do about anything milder.
    on_warning: String,
    pub rules: Vec<Rule>,
    /// The starts of all phrases. One search for them spares a harmless line the search for each phrase.
    starts: OnceLock<AnyOf>,
}

pub struct Rule {
    /// The rule fits a message that holds one of these, and none of `unless`.
    pub phrases: Vec<Phrase>,
    unless: Vec<Phrase>,
    /// If given, the hexadecimal number after the phrase must have one of these bits set.
    status_bits: Option<u64>,
    pub role: Role,
    code: Option<Code>,
    severity: Severity,
    meaning: String,
    /// What to do, if not what the set says.
    action: Option<String>,
    pub address: Address,
    continues: bool,
    lasting: bool,
    inconclusive: bool,
    #[cfg_attr(not(test), expect(dead_code, reason = "the tests check the rule with it"))]
    pub example: String,
}

enum Code {
    Number(u64),
    Name(String),
}

/// What becomes of a line that fits a rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    /// It is an event, as the rule describes it.
    #[default]
    Event,
    /// It is an event that the number after the phrase describes.
    Xid,
    Sxid,
    /// It is an event that withdraws the GPU's earlier requests for a reset.
    Recovered,
    /// It gives the address for the next lines of the same message.
    Heading,
    LinkDown,
    /// It is an event only if the link has come back too often.
    LinkUp,
    /// It begins a report of the firmware, or a section of one.
    ApeiStart,
    ApeiField,
    /// It begins another boot.
    Boot,
}

/// A line that fits a rule.
pub struct Match<'t> {
    set: &'static RuleSet,
    pub rule: &'static Rule,
    /// The line without its prefix.
    pub message: &'t str,
    /// The message before the rule's phrase, and after it.
    pub before: &'t str,
    pub after: &'t str,
}

impl Match<'_> {
    /// The line's meaning, as far as the rule gives it.
    pub fn notice(&self) -> LogMessage {
        let Self { set, rule, .. } = *self;
        let severity = rule.severity;
        let (pci, part) = set.part.identify(self.message, rule.address);
        LogMessage {
            kind: &set.kind,
            code: match &rule.code {
                Some(Code::Number(number)) => EventCode::Number(*number),
                Some(Code::Name(name)) => EventCode::Name(name),
                None => EventCode::Name(""),
            },
            pci,
            severity,
            meaning: rule.meaning.as_str().into(),
            action: self.action(severity),
            part_kind: set.part.kind(),
            named_part: part,
            may_continue: rule.continues,
            lasting: rule.lasting,
            inconclusive: rule.inconclusive,
            cause: None,
        }
    }

    pub fn action(&self, severity: Severity) -> &'static str {
        let usual = if severity == Severity::Fail { &self.set.on_failure } else { &self.set.on_warning };
        self.rule.action.as_ref().unwrap_or(usual)
    }
}

fn leading_hex(text: &str) -> Option<u64> {
    let digits = text.trim_start_matches("0x").split(|letter: char| !letter.is_ascii_hexdigit()).next()?;
    u64::from_str_radix(digits, 16).ok()
}

fn phrases(fields: &mut Fields, key: &str) -> Vec<Phrase> {
    fields.texts(key).iter().map(|text| Phrase::new(text)).collect()
}

impl Rule {
    fn read(fields: &mut Fields) -> Self {
        Self {
            phrases: phrases(fields, "phrases"),
            unless: phrases(fields, "unless"),
            status_bits: fields.number("status_bits"),
            role: fields.choice("role").unwrap_or_default(),
            code: fields.value("code").map(|code| match code {
                toml::Value::String(name) => Code::Name(name),
                other => Code::Number(other.as_integer().expect("a code is a name or a number").unsigned_abs()),
            }),
            severity: match fields.text("severity").as_deref() {
                Some("fail") => Severity::Fail,
                Some("warn") => Severity::Warn,
                Some("info") | None => Severity::Info,
                Some(other) => panic!("the log rules have the unknown severity {other}"),
            },
            meaning: fields.text("meaning").unwrap_or_default(),
            action: fields.text("action"),
            address: fields.choice("address").unwrap_or_default(),
            continues: fields.flag("continues"),
            lasting: fields.flag("lasting"),
            inconclusive: fields.flag("inconclusive"),
            example: fields.required_text("example"),
        }
    }

    /// The text before and after the rule's phrase, if the rule fits.
    fn split<'t>(&self, message: &'t str) -> Option<(&'t str, &'t str)> {
        let found = self.phrases.iter().find_map(|phrase| phrase.find(message))?;
        let after = &message[found.end..];
        let has_status = self.status_bits.is_none_or(|bits| leading_hex(after).is_some_and(|word| word & bits != 0));
        let is_excepted = self.unless.iter().any(|phrase| phrase.find(message).is_some());
        (has_status && !is_excepted).then(|| (&message[..found.start], after))
    }
}

impl RuleSet {
    fn read(fields: &mut Fields) -> Self {
        Self {
            source: fields.required_text("source"),
            markers: phrases(fields, "markers"),
            programs: fields.texts("programs"),
            kind: fields.required_text("kind"),
            part: fields.choice("part").unwrap_or_default(),
            on_failure: fields.text("on_failure").unwrap_or_default(),
            on_warning: fields.text("on_warning").unwrap_or_default(),
            rules: fields.tables("rule", Rule::read),
            starts: OnceLock::new(),
        }
    }

    fn find<'t>(&'static self, line: &Line<'t>) -> Option<Match<'t>> {
        let message = line.message;
        if let Writer::Program(name) = line.writer
            && !self.programs.iter().any(|program| program == name)
        {
            return None;
        }
        let all_starts =
            || AnyOf::new(&Vec::from_iter(self.rules.iter().flat_map(|rule| &rule.phrases).map(Phrase::start)));
        if !self.starts.get_or_init(all_starts).is_in(message) {
            return None;
        }
        let (rule, (before, after)) = self.rules.iter().find_map(|rule| Some((rule, rule.split(message)?)))?;
        if !matches!(line.writer, Writer::Program(_)) {
            // The marker that chose this set may have been in the prefix, as a part of the host's name.
            let marker = self.markers.iter().filter_map(|marker| Some(marker.find(message)?.start)).min()?;
            if line.quotes_from(marker.min(before.len())) {
                return None;
            }
        }
        self.part.is_possible(message).then_some(Match { set: self, rule, message, before, after })
    }
}

/// The first rule that fits the line, among the sets whose markers it holds.
pub fn find<'t>(line: &Line<'t>, sets: SetMask) -> Option<Match<'t>> {
    SETS.iter().enumerate().filter(|(index, _)| sets >> index & 1 == 1).find_map(|(_, set)| set.find(line))
}
