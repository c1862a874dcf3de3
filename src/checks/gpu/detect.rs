//! Judges what the PCI bus, the driver and the runtime each say of the GPUs.

use crate::check::{Facts, GpuUse, Meta, Observer, Timing};
use crate::facts::Vendor;
use crate::facts::discovery::{DetectedGpu, GpuDiscovery, LeftOut};
use crate::facts::gpu::{FabricState, UnusableReason};
use crate::model::{Cause, Code, Finding, Judgement, Keep, NODE, WorkerFailure};

/// The causes that concern the whole node, and are said once.
const NODE_WIDE: [Cause; 4] =
    [Cause::DriverMissing, Cause::DriverMismatch, Cause::RuntimeMissing, Cause::FabricManager];

pub struct Detect;

/// Why a GPU was not opened, whatever the state of the others.
fn judge_unusable(gpu: &DetectedGpu) -> Option<Finding> {
    let finding = |code, message: &str| Some(Finding::new(code, &gpu.part(), message));
    let Some(identity) = gpu.identity() else {
        let other = gpu.bus.as_ref()?.driver.as_ref().filter(|&driver| driver != gpu.vendor().driver())?;
        return finding(Code::OtherDriver, &format!("The GPU is bound to {other}."));
    };
    match &identity.unusable {
        Some(UnusableReason::Unsupported(why)) => finding(Code::Unsupported, why),
        Some(UnusableReason::Mig) => finding(Code::Mig, "MIG is on, so no program can use the whole GPU."),
        Some(UnusableReason::ConfidentialComputing) => {
            Some(Finding::new(Code::Confidential, NODE, "Confidential computing is on, so the GPUs were not loaded."))
        }
        Some(UnusableReason::Partitioned(how)) => finding(Code::Partitioned, how),
        Some(UnusableReason::Forbidden(what)) => finding(Code::GpuHidden, what),
        None if gpu.is_busy() => {
            let ids: String = identity.processes.iter().map(|id| format!(" (process {id})")).collect();
            let mib = identity.used_bytes >> 20;
            finding(Code::InUse, &format!("Another program{ids} is using the GPU, and {mib} MiB of its memory."))
        }
        None => None,
    }
}

fn judge_driver(discovery: &GpuDiscovery, failure: &WorkerFailure) -> Finding {
    let mut finding = failure.judge("detection", NODE, false);
    if failure.cause() == Some(Cause::DriverMismatch) {
        let module = discovery.module_version.as_deref().unwrap_or("unknown");
        let library = discovery.library_version.as_deref().unwrap_or("unknown");
        finding.message += &format!(" The kernel module's version is {module}, and the library's is {library}.");
    }
    finding
}

fn judge_gpu(discovery: &GpuDiscovery, gpu: &DetectedGpu) -> Option<Finding> {
    if let Some(finding) = judge_unusable(gpu) {
        return Some(finding);
    }
    if let (Err(failure), Vendor::Nvidia) = (&discovery.driver, gpu.vendor()) {
        return Some(judge_driver(discovery, failure));
    }
    let part = gpu.part();
    let runtime = gpu.vendor().runtime();
    let is_node_wide = |failure: &WorkerFailure| failure.cause().is_some_and(|cause| NODE_WIDE.contains(&cause));
    match (gpu.described.as_ref()?, &gpu.opened) {
        (Err(failure), _) | (_, Some(Err(failure))) if is_node_wide(failure) => Some(judge_driver(discovery, failure)),
        (Err(_), _) if gpu.bus.as_ref().is_some_and(|bus| bus.hidden) => {
            Some(Finding::new(Code::GpuHidden, &part, "The GPU is on the PCI bus, but this process may not use it."))
        }
        (Err(failure), _) => {
            let others_answer = discovery.gpus.iter().any(|other| other.identity().is_some());
            let mut finding = failure.judge("detection", &part, others_answer);
            finding.message.insert_str(0, "The GPU is on the PCI bus, but the driver does not have it. ");
            Some(finding)
        }
        (_, Some(Err(failure))) => {
            let mut finding = failure.judge("detection", &part, discovery.usable().next().is_some());
            finding.message.insert_str(0, &format!("The driver has the GPU, but {runtime} cannot use it. "));
            Some(finding)
        }
        (_, Some(Ok(properties))) if properties.pci != gpu.pci => {
            let message = format!("{runtime} puts the GPU with this UUID at {}.", properties.pci);
            Some(Finding::new(Code::CouldNotRun, &part, message))
        }
        _ => None,
    }
}

/// What holds back some of the work on a GPU that can be opened.
fn judge_settings(gpu: &DetectedGpu, out: &mut Judgement) {
    let Some(identity) = gpu.identity().filter(|identity| identity.unusable.is_none()) else { return };
    let part = gpu.part();
    let fabric_trouble = match identity.links.fabric.as_ref().map(|fabric| &fabric.state) {
        Some(FabricState::Waiting) => Some(format!("Fabric Manager has not taken {part} into the fabric.")),
        Some(FabricState::Refused(reason)) => Some(format!("Fabric Manager could not set {part} up: {reason}.")),
        Some(FabricState::Ready) | None => None,
    };
    if let Some(message) = fabric_trouble {
        out.find_once(Finding::new(Code::FabricManager, NODE, message));
    }
    if identity.draws {
        let mib = identity.used_bytes >> 20;
        out.find(
            Code::Display,
            &part,
            format!("It draws for a desktop, whose {mib} MiB of its memory are not tested."),
        );
    }
    if identity.is_exclusive {
        let message = "It admits one process at a time, so work that needs two on one GPU does not use it.";
        out.findings.push(Finding::new(Code::OptionalSkipped, &part, message).about("compute mode"));
    }
}

fn judge_count(discovery: &GpuDiscovery, facts: &Facts, out: &mut Judgement) {
    let found = discovery.gpus.len();
    let on_bus = discovery.gpus.iter().filter(|gpu| gpu.bus.is_some()).count();
    let in_driver = discovery.gpus.iter().filter(|gpu| gpu.identity().is_some()).count();
    for (name, count) in [("on_pci_bus", on_bus), ("in_driver", in_driver), ("in_runtime", discovery.usable().count())]
    {
        out.metric(NODE, name, count as f64, "GPUs", Keep::Lowest);
    }
    // A machine with no PCI bus at all can still be qualified as a host.
    if facts.is_host_only() {
        return;
    }
    // An order may or may not count a display card.
    let LeftOut { gpus: left_out, has_working_gpu } = facts.left_out;
    let is_right_count = |expected: usize| expected == found + left_out.len() || expected == found && !has_working_gpu;
    if !discovery.has_bus {
        out.find(Code::BusUnreadable, NODE, "The PCI bus could not be read.");
    } else if on_bus < found {
        out.find(
            Code::BusUnreadable,
            NODE,
            format!("NVML has {} GPUs that the PCI bus does not show.", found - on_bus),
        );
    } else if let Some(expected) = facts.profile.gpus.filter(|&expected| !is_right_count(expected as usize)) {
        let found = found + left_out.len();
        let addresses: String =
            discovery.gpus.iter().map(|gpu| &gpu.pci).chain(left_out).map(|pci| format!(" {pci}")).collect();
        let listed = if found > 0 { format!(":{addresses}") } else { addresses };
        let mut message = format!("The node should have {expected} GPUs, and the PCI bus has {found}{listed}.");
        if !facts.inventory.empty_sockets.is_empty() {
            message += &format!(" No GPU answers in {}.", facts.inventory.empty_sockets.join(" and "));
        }
        out.find(Code::GpuCount, NODE, message);
    } else if found == 0 {
        out.find(Code::NoGpu, NODE, "There is no GPU on the PCI bus. A dead baseboard looks the same.");
    }
}

fn judge_calibration(gpu: &DetectedGpu, facts: &Facts) -> Option<Finding> {
    let model = facts.models.of(gpu);
    let message = match gpu.identity()?.power_limit_watts {
        _ if facts.profile.sizes.is_resized() => {
            "The floors are not calibrated for this profile's sizes, and do not apply.".to_owned()
        }
        watts if model.is_calibrated_at(watts) => return None,
        Some(watts) if model.cards > 0 => {
            format!("This model is not calibrated at {watts} W. Its floors are scaled down from those at full power.")
        }
        _ => "This model is not calibrated. It is judged on its answers, its siblings, and floors that are derived \
              from its SMs, its clocks and its memory bus."
            .to_owned(),
    };
    Some(Finding::new(Code::NotCalibrated, &gpu.part(), message))
}

impl Observer for Detect {
    const META: Meta = Meta {
        gpus: GpuUse::Guards,
        ..Meta::observer(
            "gpu.detect",
            "GPUs on the PCI bus, in the driver and in CUDA or HIP, joined by address",
            Timing::Once,
        )
    };

    fn new(_: &Facts) -> Self {
        Self
    }

    fn before(&mut self, facts: &Facts) -> Option<Judgement> {
        let discovery = facts.discovery?;
        let mut out = Judgement::default();
        judge_count(discovery, facts, &mut out);
        if discovery.another_run {
            out.find(Code::InUse, NODE, "The GPUs are in use by another run of qualify, so nothing was loaded.");
            return Some(out);
        }
        for finding in discovery.gpus.iter().filter_map(|gpu| judge_gpu(discovery, gpu)) {
            out.find_once(finding);
        }
        discovery.gpus.iter().for_each(|gpu| judge_settings(gpu, &mut out));
        out.findings.extend(discovery.usable().filter_map(|gpu| judge_calibration(gpu, facts)));
        Some(out)
    }
}
