//! The growth of error counters over the run. What they held before is history, and kept apart.

use crate::check::{Facts, Meta, Observer, Timing};
use crate::checks::gpu::health::allowed_replays;
use crate::facts::{Card, Counter, Inventory, Role};
use crate::model::{Code, Finding, Judgement, Keep, NODE, PartId};

/// InfiniBand allows one bit in 10^12 to be wrong, which on the fastest links is about this many a second.
const PORT_ERRORS_PER_SECOND: f64 = 0.8;

/// Trying a peer that cannot answer, as on a rail that is kept apart, makes retries too. One more is allowed each
/// second.
const HARMLESS_RETRIES: f64 = 200.0;

fn code_for(name: &str, growth: u64, seconds: f64) -> Option<Code> {
    let graded = |allowed: f64, some, many| {
        (growth as f64 > allowed).then_some(if growth as f64 > 10.0 * allowed { many } else { some })
    };
    match name {
        _ if growth == 0 => None,
        "link_downed" | "link_error_recovery" | "local_link_integrity_errors" | "carrier_down_count" => {
            Some(Code::PortErrors)
        }
        "symbol_error" | "port_rcv_errors" | "rx_crc_errors"
            if growth as f64 > 10.0 + PORT_ERRORS_PER_SECOND * seconds =>
        {
            Some(Code::PortErrors)
        }
        "local_ack_timeout_err" | "packet_seq_err" | "to_retransmits" | "seq_err_naks_rcvd"
            if growth as f64 <= HARMLESS_RETRIES + seconds =>
        {
            None
        }
        "aer_corrected" => graded(allowed_replays(None, seconds), Code::PcieReplays, Code::PcieErrors),
        "aer_nonfatal" | "aer_fatal" => Some(Code::PcieErrors),
        "edac_corrected" => Some(Code::EccCorrected),
        "edac_uncorrected" => Some(Code::HostMemoryError),
        _ => Some(Code::PortWarning),
    }
}

/// The NICs and ports that are no rails. Their errors only warn.
fn beside_the_rails(inventory: &Inventory) -> Vec<PartId> {
    let ports = inventory.ports().filter(|(_, port)| !port.is_rail()).map(|(nic, port)| nic.port_part(port));
    ports.chain(inventory.nics.iter().filter(|nic| nic.role != Some(Role::Compute)).map(Card::part)).collect()
}

fn judge(before: &[Counter], after: &[Counter], seconds: f64, no_rails: &[PartId]) -> Option<Judgement> {
    let mut out = Judgement::default();
    out.metric(NODE, "counters_read", before.first().and(Some(before.len() as f64))?, "counters", Keep::Lowest);
    for Counter { part, name, value } in before {
        let mut find = |code, message: String| out.findings.push(Finding::new(code, part, message).about(name));
        if *value > 0 && ["edac_uncorrected", "aer_fatal"].contains(name) {
            find(Code::CounterHistory, format!("Before this run, {name} stood at {value}."));
        }
        let Some(later) = after.iter().find(|later| later.part == *part && later.name == *name) else {
            find(Code::Unreadable, format!("After the run, {name} could no longer be read."));
            continue;
        };
        // One that has fallen was cleared, and has counted its whole value since.
        let growth = later.value.checked_sub(*value).unwrap_or(later.value);
        let only_warns = no_rails.contains(part);
        if growth == 0 && later.is_saturated() {
            let code = if only_warns { Code::CounterHistory } else { Code::CounterSaturated };
            find(code, format!("{name} stands at {value}, and can count no further."));
        }
        if let Some(code) = code_for(name, growth, seconds) {
            // What has run into its maximum has grown by more than it shows.
            let is_failure = code == Code::PortErrors || later.is_saturated();
            let code = if !is_failure {
                code
            } else if only_warns {
                Code::PortWarning
            } else {
                Code::PortErrors
            };
            find(code, format!("{name} grew by {growth} in {seconds:.0} s, to {}.", later.value));
        }
        for (name, value) in [(format!("{name}_before"), *value), ((*name).to_owned(), growth)]
            .into_iter()
            .filter(|(_, value)| *value > 0)
        {
            out.metric(part, &name, value as f64, "errors", Keep::Highest);
        }
    }
    Some(out)
}

pub struct Counters {
    /// The node as it was at the start, which says whose counters are read.
    inventory: Inventory,
    at_start: Vec<Counter>,
}

impl Observer for Counters {
    const META: Meta = Meta::observer(
        "node.counters",
        "errors of RDMA ports, PCIe links and host memory, before and after",
        Timing::Throughout,
    );
    const RECHECKS: bool = true;

    fn new(facts: &Facts) -> Self {
        Self { inventory: facts.inventory.clone(), at_start: facts.root.counters(facts.inventory) }
    }

    fn before(&mut self, _: &Facts) -> Option<Judgement> {
        (!self.at_start.is_empty()).then(Judgement::default)
    }

    fn after(&mut self, facts: &Facts) -> Option<Judgement> {
        judge(
            &self.at_start,
            &facts.root.counters(&self.inventory),
            facts.elapsed_seconds,
            &beside_the_rails(&self.inventory),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_is_judged_and_history_is_not() {
        for (name, before, after, expected) in [
            ("symbol_error", 65_000, 65_000, ""),
            ("symbol_error", 0, 3, "port-warning"),
            ("symbol_error", 0, 500, "port-errors"),
            ("link_downed", 9, 10, "port-errors"),
            ("link_downed", 9, 1, "port-errors"),
            ("link_downed", 255, 255, "counter-saturated"),
            ("symbol_error", 65_534, 65_535, "port-errors"),
            ("carrier_down_count", 255, 255, ""),
            ("carrier_down_count", 1, 2, "port-errors"),
            ("rx_crc_errors", 0, 500, "port-errors"),
            ("local_ack_timeout_err", 0, 64, ""),
            ("packet_seq_err", 0, 500, "port-warning"),
            ("aer_corrected", 900, 905, ""),
            ("aer_corrected", 0, 200, "pcie-replays"),
            ("aer_corrected", 0, 9000, "pcie-errors"),
            ("aer_nonfatal", 0, 1, "pcie-errors"),
            ("edac_corrected", 4, 5, "ecc-corrected"),
            ("edac_uncorrected", 0, 1, "host-memory-error"),
            ("edac_uncorrected", 1, 1, "counter-history"),
        ] {
            let [before, after] = [before, after].map(|value| [Counter { part: "part".into(), name, value }]);
            let codes: String =
                judge(&before, &after, 60.0, &[]).unwrap().findings.into_iter().map(|found| found.code).collect();
            assert_eq!(codes, expected, "{name}");
        }
    }

    #[test]
    fn a_port_that_is_no_rail_only_warns() {
        for (before, after, expected) in [(0, 3, Code::PortWarning), (255, 255, Code::CounterHistory)] {
            let [before, after] =
                [before, after].map(|value| [Counter { part: "port".into(), name: "link_downed", value }]);
            assert!(judge(&before, &after, 60.0, &["port".into()]).unwrap().findings[0].is(expected));
        }
    }
}
