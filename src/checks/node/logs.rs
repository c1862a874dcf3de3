//! What the kernel log's events mean for a run. Those from before it are history, and most only warn.

use crate::check::{Facts, Meta, Observation, Observer, Timing};
use crate::facts::Inventory;
use crate::facts::logs::{Event, EventCode, GAP, KernelLog};
use crate::model::PartId;
use crate::model::{Code, Effect, Finding, Judgement, NODE, Severity};

fn part(event: &Event, inventory: &Inventory) -> PartId {
    let named = || inventory.cards().find(|card| card.kind.part(&card.name) == event.part);
    event
        .notice
        .pci
        .map_or_else(named, |pci| inventory.card_at(pci))
        .map_or_else(|| event.part.clone(), |card| card.part())
}

fn judge(event: &Event, is_history: bool, inventory: &Inventory) -> Finding {
    let notice = &event.notice;
    let code = match (notice.severity, is_history) {
        _ if notice.kind == GAP => Code::LogUnread,
        _ if notice.lasting => Code::LogError,
        (Severity::Info, _) => Code::LogNote,
        (_, true) => Code::LogHistory,
        (Severity::Warn, false) => Code::LogWarning,
        (Severity::Fail, false) if notice.inconclusive => Code::LogWarning,
        (Severity::Fail, false) => Code::LogError,
    };
    let when = if is_history { "Before" } else { "During" };
    let quoted = if event.text.is_empty() { String::new() } else { format!(" It reads: {}", event.text) };
    let message = format!("{when} the run the kernel log had {}: {}.{quoted}", event.title(), notice.meaning);
    let finding = Finding::new(code, &part(event, inventory), message).about(event.title());
    if code == Code::LogHistory && !notice.inconclusive {
        return finding;
    }
    let finding = Finding { action: notice.action.into(), ..finding };
    // A failure that need not be the hardware's is no pass, and blames no part.
    let is_unexplained = code == Code::LogWarning && notice.severity == Severity::Fail;
    if is_unexplained { finding.with_effect(Effect::Incomplete) } else { finding }
}

/// Whether an event of this boot leaves a GPU unfit until it is reset, with no later word that it has recovered.
fn awaits_reset(event: &Event, history: &[Event]) -> bool {
    let xid = |event: &Event| match (event.notice.kind, event.notice.code) {
        ("xid", EventCode::Number(number)) => event.notice.cause.or(Some(number)),
        _ => None,
    };
    // Xid 154 tells of each change in the recovery action, like "from 0x1 (GPU Reset Required) to 0x0 (None)".
    let tells_of_recovery = |event: &Event| xid(event) == Some(154) && event.text.contains("to 0x0 (None)");
    let has_recovered =
        |later: &Event| later.part == event.part && later.line >= event.line && tells_of_recovery(later);
    // The others are memory errors that the GPU could neither correct nor contain.
    matches!(xid(event), Some(48 | 95 | 140 | 154)) && !history.iter().any(has_recovered)
}

fn judge_history(log: Option<&KernelLog>, inventory: &Inventory) -> Judgement {
    let Some(log) = log else {
        return Finding::new(
            Code::LogUnread,
            NODE,
            "The kernel log could not be read, so it is not known to be clean.",
        )
        .into();
    };
    let mut out = Judgement::default();
    for event in log.history.iter().filter(|event| awaits_reset(event, &log.history)) {
        let finding = Finding { code: Code::LogHistory.entry().name.into(), ..judge(event, true, inventory) };
        let action = "Reboot, and run again. If the same event comes back, return this GPU.".into();
        out.find_once(Finding { action, ..finding.with_effect(Effect::Incomplete) });
    }
    for finding in log.history.iter().map(|event| judge(event, true, inventory)) {
        out.find_once(finding);
    }
    if log.has_wrapped() {
        out.find(
            Code::LogUnread,
            NODE,
            "The kernel has overwritten the start of its log, so earlier events are not known.",
        );
    }
    out
}

pub struct Logs;

impl Observer for Logs {
    const META: Meta = Meta::observer(
        "node.logs",
        "the kernel log: Xid, SXid, AER, amdgpu, mlx5, machine checks, EDAC and NVMe",
        Timing::Throughout,
    );

    fn new(_: &Facts) -> Self {
        Self
    }

    fn before(&mut self, facts: &Facts) -> Option<Judgement> {
        Some(judge_history(facts.kernel_log, facts.inventory))
    }

    fn during(&mut self, observation: &Observation, facts: &Facts) -> Judgement {
        match observation {
            Observation::KernelLog(event) if facts.monitored_xid(event).is_none() => {
                judge(event, false, facts.inventory).into()
            }
            _ => Judgement::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::facts::logs::Scanner;

    fn event(line: &str) -> Event {
        let mut scanner = Scanner::default();
        scanner.feed(line.as_bytes());
        scanner.finish_line();
        scanner.take_events().remove(0)
    }

    #[test]
    fn only_a_fault_that_is_surely_the_hardwares_fails_a_run() {
        for (line, effect) in [
            ("amdgpu 0000:65:00.0: amdgpu: device lost from bus!", Effect::Fail),
            ("amdgpu 0000:65:00.0: amdgpu: GPU reset(2) failed", Effect::Incomplete),
            ("INFO: task python3:77 blocked for more than 120 seconds.", Effect::Warn),
        ] {
            assert_eq!(judge(&event(line), false, &Inventory::default()).effect, effect, "{line}");
            assert_eq!(judge(&event(line), true, &Inventory::default()).effect, Effect::Warn, "{line}");
        }
    }

    #[test]
    fn an_xid_that_is_known_only_by_its_consequence_still_awaits_a_reset() {
        assert!(awaits_reset(&event("NVRM: Xid (PCI:0000:3b:00): 45, Ch 00000001 caused by previous Xid 95"), &[]));
        assert!(!awaits_reset(&event("NVRM: Xid (PCI:0000:3b:00): 45, Ch 00000001 caused by previous Xid 31"), &[]));
    }
}
