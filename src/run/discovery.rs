//! Asks the bus, the driver and the runtime about the GPUs. Each GPU is asked through workers of its own, so that one
//! which hangs, or has MIG on, hides no other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::de::DeserializeOwned;

use super::protocol::{Driver, Listing, Probe, Task};
use super::workers::{Covers, Deadline, Event, EventKind, WorkerId, Workers};
use super::{NodeContext, interrupt};
use crate::check::RankSpec;
use crate::facts::Vendor;
use crate::facts::discovery::{DetectedGpu, GpuDiscovery};
use crate::facts::gpu::{CapturedGpu, Snapshot};
use crate::model::{Cause, Error, PciAddress, WorkerFailure};

#[derive(Clone, Copy, PartialEq)]
enum Until {
    Answered,
    Exited,
}

/// Waits for the one reading of each worker. After an interrupt, those that have not answered count as stopped.
fn answers<T: DeserializeOwned>(
    pool: &mut dyn Workers,
    ids: &[WorkerId],
    until: Until,
) -> Vec<Result<T, WorkerFailure>> {
    let mut answers = BTreeMap::new();
    let mut waiting = BTreeSet::from_iter(ids.iter().copied());
    while !waiting.is_empty() && !interrupt::is_requested() {
        let Some(Event { worker, kind }) = pool.next() else { continue };
        match kind {
            EventKind::Reading(reading) => {
                answers.insert(worker, reading.unpack().map_err(|error| WorkerFailure::Garbled(error.message)));
                if until == Until::Answered {
                    waiting.remove(&worker);
                }
            }
            EventKind::Ended(outcome) => {
                if let Err(failure) = outcome {
                    answers.insert(worker, Err(failure));
                }
                waiting.remove(&worker);
            }
        }
    }
    ids.iter().map(|id| answers.remove(id).unwrap_or(Err(WorkerFailure::Stopped))).collect()
}

impl NodeContext {
    /// Asks NVIDIA's driver for its version and its GPUs. A capture that has its answers gives them in its place.
    fn list_gpus(&mut self, pool: &mut dyn Workers) -> Result<Driver, WorkerFailure> {
        if let Some(capture) = self.root.capture().filter(|capture| !capture.answers.is_empty()) {
            let version = self.inventory.host.versions.get("nvidia").cloned().unwrap_or_default();
            return Ok(Driver { version, gpus: capture.answers.iter().map(|gpu| gpu.pci).collect() });
        }
        let first_reading = Deadline { limit: self.timeout(), covers: Covers::FirstReading };
        let lister = pool.start(self.spawn_spec(Task::List, &RankSpec::on_host(), first_reading));
        let listing = answers::<Listing>(pool, &[lister], Until::Answered).remove(0)?;
        self.driver_libraries.extend(listing.libraries);
        listing.driver.map_err(WorkerFailure::Reported)
    }

    /// Asks the bus and the drivers, and adds what NVML says to the inventory.
    fn identify_gpus(&mut self, pool: &mut dyn Workers) -> GpuDiscovery {
        let on_host = RankSpec::on_host();
        let driver = self.list_gpus(pool);
        let listed = driver.iter().flat_map(|driver| &driver.gpus);
        let mut gpus: BTreeMap<PciAddress, DetectedGpu> = listed.map(|&pci| (pci, DetectedGpu::at(pci))).collect();
        for bus in self.root.bus_gpus(self.inventory.pci_devices.as_deref().unwrap_or_default()) {
            gpus.insert(bus.pci, DetectedGpu { bus: Some(bus.clone()), ..DetectedGpu::at(bus.pci) });
        }
        gpus.retain(|pci, _| !self.left_out.gpus.contains(pci));

        let asked = Vec::from_iter(gpus.values_mut().filter(|gpu| driver.is_ok() || gpu.vendor() == Vendor::Amd));
        let mut start = |pci| pool.start(self.spawn_spec(Task::Describe(pci), &on_host, self.deadline(0.0)));
        let ids: Vec<WorkerId> = asked.iter().map(|gpu| start(gpu.pci)).collect();
        for (gpu, identity) in asked.into_iter().zip(answers(pool, &ids, Until::Exited)) {
            gpu.described = Some(identity);
        }

        let version_in_name =
            |path: &PathBuf| Some(path.file_name()?.to_str()?.strip_prefix("libnvidia-ml.so.")?.to_owned());
        let mut discovery = GpuDiscovery {
            has_bus: self.inventory.pci_devices.is_some(),
            driver: driver.map(|driver| driver.version),
            module_version: self.inventory.host.versions.get("nvidia").cloned(),
            library_version: self.driver_libraries.iter().find_map(version_in_name),
            another_run: false,
            gpus: gpus.into_values().collect(),
        };
        discovery.limit_links_to_slots(&self.inventory);
        self.inventory.add_driver_facts(&discovery.driver_facts());
        self.locate_cards();
        discovery
    }

    /// Adds what NVML says to the inventory. No GPU is opened.
    pub fn ask_driver(&mut self) {
        self.identify_gpus(&mut self.new_pool());
    }

    /// Asks the driver and the runtime all that they say of each GPU, for a capture.
    pub fn capture_gpus(&mut self) -> Vec<CapturedGpu> {
        let pool = &mut self.new_pool();
        self.discover_gpus(pool);
        let as_error =
            |failure: &WorkerFailure| Error::new(failure.cause().unwrap_or(Cause::Fault), failure.to_string());
        let capture = |gpu: &DetectedGpu| {
            let identity = match (&gpu.described, &self.discovery.as_ref()?.driver) {
                (Some(Ok(identity)), _) => Ok(identity.clone()),
                (Some(Err(failure)), _) | (None, Err(failure)) => Err(as_error(failure)),
                (None, Ok(_)) => return None,
            };
            let mut state = Snapshot::default();
            if identity.is_ok() {
                let worker =
                    pool.start(self.spawn_spec(Task::Snapshot(gpu.pci), &RankSpec::on_host(), self.deadline(0.0)));
                state = answers(pool, &[worker], Until::Exited).remove(0).unwrap_or_default();
            }
            let opened = gpu.opened.as_ref().map(|opened| opened.as_ref().cloned().map_err(as_error));
            Some(CapturedGpu { pci: gpu.pci, identity, opened, state })
        };
        self.gpus().iter().filter_map(capture).collect()
    }

    /// Identifies the GPUs, and opens each in CUDA or HIP. They are claimed for as long as this context lasts.
    pub(super) fn discover_gpus(&mut self, pool: &mut dyn Workers) {
        let claims = self.root.claim(
            self.inventory.gpus.iter().filter_map(|gpu| gpu.pci).filter(|pci| !self.left_out.gpus.contains(pci)),
        );
        let discovery = GpuDiscovery { another_run: claims.is_none(), ..self.identify_gpus(pool) };
        let free: Vec<PciAddress> =
            discovery.monitored().filter(|gpu| gpu.may_be_opened()).map(|gpu| gpu.pci).collect();
        self.claims = claims.unwrap_or_default();
        self.discovery = Some(discovery);

        let mut start = |pci| pool.start(self.spawn_spec(Task::Probe, &RankSpec::on(pci), self.deadline(0.0)));
        let ids: Vec<WorkerId> = free.iter().map(|&pci| start(pci)).collect();
        let mut probes = BTreeMap::from_iter(free.into_iter().zip(answers::<Probe>(pool, &ids, Until::Exited)));
        for gpu in self.discovery.iter_mut().flat_map(|discovery| &mut discovery.gpus) {
            let Some(probe) = probes.remove(&gpu.pci) else { continue };
            gpu.opened = Some(probe.map(|probe| {
                self.driver_libraries.extend(probe.libraries);
                probe.properties
            }));
        }
    }
}
