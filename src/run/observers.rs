//! The observers of a run, which are all told of everything that happens.

use std::time::Instant;

use super::Sink;
use crate::check::{AnyObserver, Check, Facts, GpuUse, Kind, Meta, Observation, Timing};
use crate::model::{Finding, Judgement, PartId};

struct Running {
    meta: Meta,
    observer: Box<dyn AnyObserver>,
    /// What it has found during the run. A storm of one event must not fill the disk, so each is passed on once.
    found: Vec<Finding>,
}

pub struct Observers {
    all: Vec<Running>,
    started: Instant,
}

/// Drops what is said of the GPUs that the user has left out.
fn of_chosen_parts(mut judgement: Judgement, facts: &Facts) -> Judgement {
    for &pci in &facts.left_out.gpus {
        judgement.findings.retain(|finding| finding.part.whole() != PartId::gpu(pci));
    }
    judgement
}

impl Observers {
    pub fn new(checks: &[&Check], facts: &Facts) -> Self {
        let start = |check: &&Check| match check.kind {
            Kind::Observer(new) => Some(Running { meta: check.meta, observer: new(facts), found: Vec::new() }),
            Kind::Workload(_) => None,
        };
        Self { all: checks.iter().filter_map(start).collect(), started: Instant::now() }
    }

    pub fn before(&mut self, facts: &Facts, sink: &mut dyn Sink) {
        for Running { meta, observer, .. } in &mut self.all {
            let judgement = observer.before(facts);
            let is_applicable = judgement.is_some();
            sink.judged(meta, of_chosen_parts(judgement.unwrap_or_default(), facts));
            sink.judged(meta, Judgement::from_iter(observer.unread()));
            sink.ran(meta, 0.0, is_applicable, meta.timing == Timing::Once);
        }
    }

    /// Returns the parts that must get no more load.
    pub fn during(&mut self, observation: &Observation, facts: &Facts, sink: &mut dyn Sink) -> Vec<PartId> {
        let mut endangered = Vec::new();
        for Running { meta, observer, found } in self.watching() {
            let mut judgement = of_chosen_parts(observer.during(observation, facts), facts);
            judgement.findings.retain(|finding| !found.iter().any(|old| old.is_like(finding)));
            found.extend(judgement.findings.iter().cloned());
            endangered.extend(judgement.findings.iter().filter(|new| new.stops_load()).map(|new| new.part.clone()));
            sink.judged(meta, judgement);
        }
        endangered
    }

    pub fn after(&mut self, facts: &Facts, sink: &mut dyn Sink) {
        let seconds = self.started.elapsed().as_secs_f64();
        for Running { meta, observer, .. } in self.watching() {
            let judgement: Option<Judgement> = observer.after(facts);
            let is_applicable = judgement.is_some();
            sink.judged(meta, of_chosen_parts(judgement.unwrap_or_default(), facts));
            // Only the check that guards the GPUs has had workers all this time.
            sink.ran(meta, if meta.gpus == GpuUse::Guards { seconds } else { 0.0 }, is_applicable, true);
        }
    }

    /// The latest values for the node's charts.
    pub fn node_sensors(&self) -> Vec<(&'static str, f64)> {
        self.all.iter().flat_map(|running| running.observer.node_sensors()).collect()
    }

    fn watching(&mut self) -> impl Iterator<Item = &mut Running> {
        self.all.iter_mut().filter(|running| running.meta.timing == Timing::Throughout)
    }
}
