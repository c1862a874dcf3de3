//! Checks that only observe: the node's facts, its logs, its counters and the GPUs' health.

use serde::{Deserialize, Serialize};

use super::{Meta, Packed, Withheld, WorkerGroup};
use crate::facts::discovery::{DetectedGpu, GpuDiscovery, LeftOut};
use crate::facts::gpu::{Health, Links, Sample};
use crate::facts::logs::{self, EventCode, KernelLog};
use crate::facts::{Inventory, NcclFile, Root};
use crate::model::{Finding, Judgement, Part, PartId, PciAddress, WorkerFailure};
use crate::profile::{Models, Profile};

/// A check that starts no work. `before` and `after` return `None` if the node has nothing that it applies to.
pub trait Observer: 'static {
    const META: Meta;
    /// Whether [`Self::after`] is also called in the middle of a long run, so that the journal has what it saw if the
    /// node dies. That is every two minutes or so, between two stages.
    const RECHECKS: bool = false;

    /// Takes the first look, ahead of all work on the GPUs, so that what that work causes counts as part of the run.
    fn new(facts: &Facts) -> Self;

    /// Judges the node before any load. This is all that `plan` asks of an observer.
    fn before(&mut self, facts: &Facts) -> Option<Judgement>;

    /// Says what it cannot read on this node. These findings do not make the check apply, so one that reads nothing
    /// does not pass. They are asked for after [`Self::before`].
    fn unread(&self) -> Vec<Finding> {
        Vec::new()
    }

    fn during(&mut self, _observation: &Observation, _facts: &Facts) -> Judgement {
        Judgement::default()
    }

    /// Judges the node after the last load. The inventory in `facts` has been read again.
    fn after(&mut self, _facts: &Facts) -> Option<Judgement> {
        None
    }

    /// The latest values that it has for the node's charts, by the names of their series.
    fn node_sensors(&self) -> Vec<(&'static str, f64)> {
        Vec::new()
    }

    /// Judges what a node has kept of a run that died on it. `parts` are those that the run had listed.
    fn after_death(_parts: &[Part], _root: &Root) -> Judgement {
        Judgement::default()
    }
}

/// An [`Observer`] as a trait object.
pub trait AnyObserver {
    fn before(&mut self, facts: &Facts) -> Option<Judgement>;
    fn unread(&self) -> Vec<Finding>;
    fn during(&mut self, observation: &Observation, facts: &Facts) -> Judgement;
    fn after(&mut self, facts: &Facts) -> Option<Judgement>;
    fn node_sensors(&self) -> Vec<(&'static str, f64)>;
}

const RECHECK_SECONDS: f64 = 120.0;

/// An observer, with the time at which it last looked again. See [`Observer::RECHECKS`].
pub(super) struct Rechecking<O> {
    observer: O,
    rechecked_at_seconds: f64,
}

impl<O: Observer> Rechecking<O> {
    pub fn new(facts: &Facts) -> Self {
        Self { observer: O::new(facts), rechecked_at_seconds: 0.0 }
    }
}

impl<O: Observer> AnyObserver for Rechecking<O> {
    fn before(&mut self, facts: &Facts) -> Option<Judgement> {
        self.observer.before(facts)
    }

    fn unread(&self) -> Vec<Finding> {
        self.observer.unread()
    }

    fn during(&mut self, observation: &Observation, facts: &Facts) -> Judgement {
        let mut out = self.observer.during(observation, facts);
        let has_waited = facts.elapsed_seconds - self.rechecked_at_seconds > RECHECK_SECONDS;
        if O::RECHECKS && has_waited && matches!(observation, Observation::StageEnded) {
            self.rechecked_at_seconds = facts.elapsed_seconds;
            out.append(self.observer.after(facts).unwrap_or_default());
        }
        out
    }

    fn after(&mut self, facts: &Facts) -> Option<Judgement> {
        self.observer.after(facts)
    }

    fn node_sensors(&self) -> Vec<(&'static str, f64)> {
        self.observer.node_sensors()
    }
}

/// Something that happened during the run.
pub enum Observation<'o> {
    /// The worker that monitors this GPU sent a report.
    Gpu(&'o PartId, &'o GpuReport),
    /// The worker that monitors this GPU has ended, and did not get to its last report.
    MonitorFailed(&'o PartId, &'o WorkerFailure),
    /// This GPU has given no temperature for so long that it gets no more load.
    TemperatureLost(&'o PartId),
    KernelLog(&'o logs::Event),
    /// This group of workers now has the GPU, or with `None` has left it.
    Load {
        gpu: &'o PartId,
        group: Option<&'o WorkerGroup<Packed>>,
    },
    /// No load is running, so a slow read holds nothing up.
    StageEnded,
    /// This comes about once a second. A load may be running, so nothing may wait.
    SecondPassed,
}

/// What the worker that monitors a GPU sends.
#[derive(Debug, Serialize, Deserialize)]
pub enum GpuReport {
    Began {
        health: Health,
        /// The driver will tell of Xids.
        has_events: bool,
    },
    Sample(Sample),
    /// This comes at the start, every few seconds, and at the end.
    Links(Links),
    Xid(u64),
    /// The driver has stopped telling of Xids.
    EventsLost,
    Ended(Health),
}

/// What is known of the node, and what is expected of it.
#[derive(Clone, Copy)]
pub struct Facts<'f> {
    pub root: &'f Root,
    pub inventory: &'f Inventory,
    /// The user's profile, over that of the node's platform.
    pub profile: &'f Profile,
    pub models: &'f Models,
    pub nccl_file: Option<&'f NcclFile>,
    /// The ports that the user said have no cable.
    pub uncabled: &'f [String],
    /// The user allows a node that has no GPU.
    pub allows_no_gpu: bool,
    pub left_out: &'f LeftOut,
    /// `None` until the GPUs have been discovered, and in a run that does not involve them.
    pub discovery: Option<&'f GpuDiscovery>,
    /// `None` if this user may not read it.
    pub kernel_log: Option<&'f KernelLog>,
    pub withheld: &'f Withheld,
    pub elapsed_seconds: f64,
    /// Whether the user wants the run to end, which a long wait must ask now and then.
    pub is_interrupted: fn() -> bool,
}

impl<'f> Facts<'f> {
    /// Whether the node has no GPU, and need have none.
    pub fn is_host_only(&self) -> bool {
        self.discovery.is_some_and(|discovery| discovery.is_host_only(self.profile.gpus, self.allows_no_gpu))
    }

    pub fn log_is_whole(&self) -> bool {
        self.kernel_log.is_some_and(|log| !log.has_gap)
    }

    /// Whether the GPU's driver answers for it. The monitor then reads its link, under load.
    pub fn driver_has(&self, pci: PciAddress) -> bool {
        self.discovery.and_then(|discovery| discovery.gpu_at(pci)).is_some_and(|gpu| gpu.identity().is_some())
    }

    /// The GPU and the number, if the event is an Xid of a GPU that is monitored. Such an Xid belongs to its health.
    pub fn monitored_xid(&self, event: &logs::Event) -> Option<(&'f DetectedGpu, u64)> {
        let notice = &event.notice;
        let ("xid", EventCode::Number(number)) = (notice.kind, notice.code) else { return None };
        let gpu = self.discovery?.monitored().find(|gpu| Some(gpu.pci) == notice.pci)?;
        Some((gpu, number))
    }
}
