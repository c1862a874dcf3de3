//! Holds a GPU's thermal resistance against that of the GPUs like it, in its node or in a fleet.

use crate::model::{Code, Finding, Metric, Part, PartId, THERMAL_RESISTANCE};
use crate::stats::median;

/// A GPU stands out with more than this times the usual resistance. The figure is an estimate: it leaves room for the
/// air that the front GPUs of a server warm for those behind them.
const MOST_OF_USUAL: f64 = 1.35;

/// Warns of a GPU whose resistance, in °C/kW, stands out from the `usual` one of `others`.
pub fn judge(gpu: &PartId, resistance: f64, usual: f64, others: &str) -> Option<Finding> {
    (resistance > MOST_OF_USUAL * usual).then(|| {
        let message = format!("Under load it warms by {resistance:.0} °C for each kW, and {others} by {usual:.0}.");
        Finding::new(Code::PoorCooling, gpu, message)
    })
}

/// Compares the GPUs of one node. Those in `void` were used by another program, or had their clocks locked.
pub fn compare(metrics: &[Metric], parts: &[Part], void: &[PartId]) -> Vec<Finding> {
    let is_compared = |metric: &&Metric| metric.name == THERMAL_RESISTANCE && !void.contains(&metric.part);
    let all = Vec::from_iter(metrics.iter().filter(is_compared));
    let class = |metric: &Metric| parts.iter().find(|part| part.id == metric.part).map(|part| &part.class);
    let among_siblings = |own: &&Metric| {
        let siblings = all.iter().filter(|other| other.part != own.part && class(other) == class(own));
        judge(&own.part, own.value, median(siblings.map(|sibling| sibling.value))?, "its siblings")
    };
    all.iter().filter_map(among_siblings).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Judgement, Keep};

    fn warned(resistances: &[f64]) -> Vec<String> {
        let mut out = Judgement::default();
        for (index, &resistance) in resistances.iter().enumerate() {
            out.metric(&format!("gpu{index}").as_str().into(), THERMAL_RESISTANCE, resistance, "°C/kW", Keep::Highest);
        }
        compare(&out.metrics, &[], &[]).iter().map(|finding| finding.part.to_string()).collect()
    }

    #[test]
    fn a_bad_heat_sink_stands_out_and_a_warmer_row_does_not() {
        assert_eq!(warned(&[30.0, 31.0, 45.0, 29.0]), ["gpu2"]);
        assert_eq!(warned(&[30.0, 30.0, 30.0, 30.0, 39.0, 39.0, 39.0, 39.0]), [""; 0]);
        assert_eq!(warned(&[90.0]), [""; 0]);
    }
}
