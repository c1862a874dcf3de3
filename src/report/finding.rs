//! Every finding that a run can make: its stable code, its effect on the verdict and what to do about it.

use serde::{Deserialize, Serialize};

/// From harmless to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    Info,
    Warn,
    Incomplete,
    /// Incomplete, through a fault in qualify.
    ToolFault,
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Info,
    Warn,
    Fail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Finding {
    pub code: String,
    pub severity: Severity,
    pub effect: Effect,
    pub part: String,
    pub message: String,
    pub action: String,
    /// Tells apart the findings of one code on one part: a data type, a unit, an Xid.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub about: String,
    /// The stage in which it was first made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
}

impl Finding {
    pub fn new(code: Code, part: &str, message: impl Into<String>) -> Self {
        let (name, effect, action) = code.entry();
        let (code, part, message, action) = (name.into(), part.into(), message.into(), action.into());
        Self { code, severity: Severity::Info, effect, part, message, action, about: String::new(), stage: None }
            .with_effect(effect)
    }

    pub fn with_effect(self, effect: Effect) -> Self {
        let severity = match effect {
            Effect::Info => Severity::Info,
            Effect::Warn | Effect::Incomplete | Effect::ToolFault => Severity::Warn,
            Effect::Fail => Severity::Fail,
        };
        Self { effect, severity, ..self }
    }

    pub fn about(self, about: impl ToString) -> Self {
        Self { about: about.to_string(), ..self }
    }

    /// Whether the two are about the same matter.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.code, &self.part, &self.about) == (&other.code, &other.part, &other.about)
    }

    pub fn is(&self, code: Code) -> bool {
        self.code == code.entry().0
    }
}

macro_rules! codes {
    ($($variant:ident $name:literal $effect:ident $action:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code { $($variant),* }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The code's name, effect and action.
            pub fn entry(self) -> (&'static str, Effect, &'static str) {
                match self { $(Self::$variant => ($name, Effect::$effect, $action)),* }
            }
        }
    };
}

const RETURN_GPU: &str = "Return this GPU, with this report.";
const REWRITE: &str = "Correct the file, or replace it with what `qualify topology xml` writes.";
const RESEAT_LINK: &str = "Have the GPUs at its ends, and any bridge between them, reseated. If it happens again, have the baseboard or the bridge replaced.";
const OTHER_PLUGIN: &str = "Run `qualify bench plugin --own-plugin`. If that passes, replace the plugin or its libfabric; if not, have the NIC checked.";
const FABRIC: &str =
    "Run the accept suite on the nodes named. If their NICs pass, have the cables and the switch ports checked.";
const POWER_CYCLE: &str = "Power-cycle the node and run again. If it happens again, return this GPU.";

codes! {
    GpuCount "gpu-count" Fail "Check the order. If a GPU is missing, have it and its power cables reseated, or replaced.";
    GpuMissing "gpu-missing" Fail POWER_CYCLE;
    GpuLost "gpu-lost" Fail "Have this GPU's power and seating checked. If it drops out again, return it.";
    GpuHung "gpu-hung" Fail POWER_CYCLE;
    GpuCrashed "gpu-crashed" Fail POWER_CYCLE;
    WrongAnswer "wrong-answer" Fail "This part computes wrongly. Return it, with this report, and do not use it meanwhile.";
    Disagreement "answers-differ" Fail "One of these GPUs computes wrongly. Compare each with a GPU that is known to be good.";
    MemoryError "memory-error" Fail RETURN_GPU;
    CopyError "copy-error" Fail "Have this GPU's PCIe path reseated, and check the host's memory. If it happens again, return the GPU.";
    HostMemoryError "host-memory-error" Fail "Find the DIMM in the BMC's log or with the vendor's memory test, and have it replaced.";
    Slow "slow" Fail "Check this GPU's cooling, power and PCIe link in this report. If they are sound, return it.";
    FleetSlow "fleet-slow" Fail "Check this part's cooling, power and PCIe link in its report. If they are sound, return it.";
    AllSlow "all-slow" Fail "Check the node's cooling, power supply, clock settings and BIOS before blaming any one part.";
    SlowWhenHot "slow-when-hot" Fail "Have this GPU's heat sink and airflow checked.";
    EccUncorrectable "ecc-uncorrectable" Fail RETURN_GPU;
    RemapFailed "remap-failed" Fail RETURN_GPU;
    SramThreshold "sram-threshold" Fail RETURN_GPU;
    ThermalStop "thermal-stop" Fail "Have this GPU's heat sink, fans and airflow checked before it is loaded again.";
    HardwareSlowdown "hardware-slowdown" Fail "Have this GPU's cooling and power delivery checked.";
    PowerBrake "power-brake" Fail "Have the power supplies and their feeds checked.";
    PowerLimit "power-limit" Fail "Restore the power limit, or agree on a lower one in the profile.";
    PcieDegraded "pcie-degraded" Fail "Have this card, its riser and its cables reseated. If the link is narrow by design, say so in the profile.";
    PcieErrors "pcie-errors" Fail "Have this card, its riser and its retimer reseated or replaced.";
    Xid "xid" Fail "Look the number up in NVIDIA's Xid catalogue, and send this report to the vendor.";
    LogError "log-error" Fail "Do what the event says, and send this report to the vendor.";
    PartMissing "part-missing" Fail "Check the order. If the part is fitted, have it and its cables reseated, or replaced.";
    WrongPart "wrong-part" Fail "Have the part that was ordered fitted.";
    WrongVersion "wrong-version" Fail "Have the agreed version installed.";
    Misplaced "misplaced" Fail "Have the card moved to its slot, and check the BIOS's NUMA settings.";
    PeerLinksDown "peer-links-down" Fail "Where there are NVSwitches, make sure that Fabric Manager runs. Then power-cycle the node. If links stay down, have the GPU or the baseboard replaced.";
    SlowLink "slow-link" Fail RESEAT_LINK;
    PeerCopyError "peer-copy-error" Fail RESEAT_LINK;
    PeerLinkErrors "peer-link-errors" Fail RESEAT_LINK;
    CollectiveError "collective-error" Fail "If gpu.peers or net.plugin names a part, start there. If not, try another version of NCCL before blaming the links.";
    LibraryWrong "library-wrong" Fail "If gpu.gemm or gpu.memory-test names this GPU, or its siblings pass, return it. If not, try another version of the library first.";
    PluginHung "plugin-hung" Fail OTHER_PLUGIN;
    PluginCrashed "plugin-crashed" Fail OTHER_PLUGIN;
    PluginCorrupts "plugin-corrupts" Fail OTHER_PLUGIN;
    PortDown "port-down" Fail "Have the cable, the transceivers and the switch port checked. If it is not cabled yet, pass --uncabled; if it never will be, list required_ports in a profile.";
    PortSlow "port-slow" Fail "Have the cable and the transceivers replaced, and check the switch port's speed.";
    PortErrors "port-errors" Fail "Have the fibre cleaned, and the cable and the transceivers reseated or replaced.";
    NicSlow "nic-slow" Fail "Check this NIC's PCIe link, ACS and firmware in this report. If only its speeds on the wire are low, have its cable replaced.";
    NicError "nic-error" Fail "Reload the NIC's driver and run again. If it happens again, have the NIC replaced.";
    NicCorrupts "nic-corrupts" Fail "If the memory tests pass, have this NIC replaced.";
    FabricSlow "fabric-slow" Fail FABRIC;
    FabricUnreachable "fabric-unreachable" Fail FABRIC;
    FabricCorrupts "fabric-corrupts" Fail FABRIC;
    SlowCore "slow-core" Fail "Have this processor's cooling checked. If it is sound, return the processor.";
    SlowMemory "slow-memory" Fail "Have this socket's DIMMs counted and reseated, and check their speed in the BIOS.";
    DiskError "disk-error" Fail "Have the drive that holds this folder replaced.";
    NcclRejected "nccl-rejected" Fail REWRITE;
    NcclIgnored "nccl-ignored" Fail REWRITE;
    NcclNuma "nccl-numa" Fail REWRITE;
    NcclAffinity "nccl-affinity" Fail REWRITE;
    NcclAbsent "nccl-absent" Fail "If the device should be there, have it reseated. If not, the file is for another machine.";

    ToolFault "tool-fault" ToolFault "This is a fault in qualify, not in the node. Please report it, with this report.";

    NoGpu "no-gpu" Incomplete "If the node should have GPUs, check the baseboard and its power. If not, pass --allow-no-gpu.";
    BusUnreadable "bus-unreadable" Incomplete "Run on the host itself, or mount /sys in the container.";
    DriverMissing "driver-missing" Incomplete "Install and load NVIDIA's driver, 525 or later, or amdgpu. If the libraries lie in an unusual folder, set LD_LIBRARY_PATH.";
    DriverMismatch "driver-mismatch" Incomplete "Reboot, so that the kernel module matches the libraries, or reinstall the driver (525 or later).";
    RuntimeMissing "runtime-missing" Incomplete "Install the HIP runtime of ROCm 5.7 or later (7 for MI350), or carry one in with `qualify image add hip=DIR`. If it lies in an unusual folder, set LD_LIBRARY_PATH.";
    OtherDriver "other-driver" Incomplete "Bind this GPU to its maker's driver, or run inside the virtual machine that has it.";
    GpuHidden "gpu-hidden" Incomplete "Give the container or the job all of the node's GPUs. For AMD's, the user must be in the group render.";
    Unsupported "gpu-unsupported" Incomplete "Test this GPU with another tool.";
    Mig "mig-enabled" Incomplete "Turn MIG off on this GPU and run again.";
    Partitioned "gpu-partitioned" Incomplete "Set this GPU's compute partition to SPX, as with `amd-smi set --compute-partition SPX`, and run again.";
    FabricManager "fabric-manager" Incomplete "Start nvidia-fabricmanager, in the version of the driver, and run again.";
    InUse "gpu-in-use" Incomplete "Wait for the other work to end, and run again.";
    CouldNotRun "could-not-run" Incomplete "Remove the cause and run again.";
    Unexplained "unexplained-failure" Incomplete "With no sibling to compare, the cause may be the part, the driver or qualify. Run again after a power cycle, and on a node known to be good.";
    Unreadable "unreadable" Incomplete "Check the driver and this user's permissions, and run again.";
    TooLittleTested "too-little-tested" Incomplete "Free the GPU of other work, and of MPS or other limits, and run again.";
    RemapPending "remap-pending" Incomplete "Reset this GPU or reboot, so that the row is remapped, and run again.";
    XidUnexplained "xid-application" Incomplete "Programs cause this Xid as well as hardware. Make sure nothing else uses the GPU, and run again; if only this GPU repeats it, return it.";
    NcclHung "nccl-hung" Incomplete "If gpu.peers names a part, start there. If not, try another version of NCCL, and check ACS and Fabric Manager.";
    NcclFailed "nccl-failed" Incomplete "Check that this NCCL suits the driver, and that /dev/shm has room. `qualify bench nccl` honours NCCL_DEBUG and NCCL_DEBUG_FILE.";
    PluginError "plugin-error" Incomplete OTHER_PLUGIN;
    PluginBypassed "plugin-bypassed" Incomplete "Look in /etc/nccl.conf for settings that choose another network.";
    Uncabled "port-uncabled" Incomplete "Run again once the port is cabled.";
    PortUnreachable "port-unreachable" Incomplete "Have its cable and its switch port checked. If it is on a fabric of its own, leave it out with --uncabled.";
    NodeAbsent "node-absent" Incomplete "Read that node's own report or the launcher's log, and run again with it.";
    NodeLost "node-lost" Incomplete "Find out from that node's journal and logs why it stopped, and run again with it.";
    NodeCutOff "node-cut-off" Incomplete "Check this node's network and firewall, and that all nodes have the same token, hosts and patterns.";
    NoSubnetManager "no-subnet-manager" Incomplete "Start a subnet manager, and run again. If other ports on the fabric are active, have the switch port checked.";
    Interrupted "interrupted" Incomplete "Run again, to the end.";
    RunDied "run-died" Incomplete "Find out from the BMC's and the kernel's logs why the node or the run stopped. A node that dies under load has a power or cooling fault.";
    NotTested "not-tested" Incomplete "Deal with the finding that kept it from being tested, and run again.";

    EccDisabled "ecc-disabled" Warn "Turn ECC on and run again.";
    EccCorrected "ecc-corrected" Warn "Run the burn-in, and return this part if the count keeps rising.";
    EccHistory "ecc-history" Warn "Ask the vendor about these earlier errors.";
    ThermalSlowdown "thermal-slowdown" Warn "Check the airflow and the inlet temperature.";
    PcieSlot "pcie-slot" Warn "Check the slot and its BIOS setting. If this is by design, give the link in the profile.";
    PcieReplays "pcie-replays" Warn "Run the burn-in, and have this card reseated if the count keeps rising.";
    XidWarning "xid-warning" Warn "Look the number up in NVIDIA's Xid catalogue, and run the burn-in.";
    LogWarning "log-warning" Warn "Run the burn-in, and have the part replaced if it recurs.";
    LogHistory "log-history" Warn "Ask the vendor about this earlier event.";
    LogUnread "log-unread" Warn "Run as root, or check the system's journal with `qualify logs`.";
    CounterHistory "counter-history" Warn "Ask the vendor about these earlier errors.";
    PortIdle "port-idle" Warn "If the port should be in use, have its cable checked, and list it in the profile's required_ports.";
    PortWarning "port-warning" Warn "Run the burn-in, and have the cable checked if the count keeps rising.";
    Unpaired "gpu-unpaired" Warn "Check the order for a NIC that is missing or in the wrong slot.";
    FirmwareDiffers "firmware-differs" Warn "Have like parts brought to one version.";
    DimmsDiffer "dimms-differ" Warn "Check the DIMMs against the order.";
    Acs "acs-redirect" Warn "Turn ACS off on this port, unless the node hosts virtual machines: it slows traffic between GPUs and NICs, or hangs it.";
    Iommu "iommu-translating" Warn "Boot with iommu=pt, unless the node hosts virtual machines.";
    NoGpuDirect "no-gpu-direct" Warn "Load nvidia-peermem, or use NVIDIA's open kernel modules or amdgpu on Linux 5.12 or later.";
    LockedMemory "locked-memory" Warn "Set memlock to unlimited for the users who run jobs.";
    Governor "cpu-governor" Warn "Set the governor to performance.";
    UnevenHost "uneven-host" Warn "Run again on a quiet node. In a virtual machine or under a quota, other tenants can cause this.";
    NcclUnlisted "nccl-unlisted" Warn "Add the device to the file.";
    PeerLinkReplays "peer-link-replays" Warn "Run again, and have this GPU reseated if the count keeps rising.";
    NcclKnownHang "nccl-known-hang" Warn "Install another version of NCCL.";
    LibraryFailed "library-failed" Warn "Check that this library suits the driver and the GPU. The run is incomplete if it hung or crashed, or if the profile requires it.";
    ProviderFallback "provider-fallback" Warn "Install a build of ONNX Runtime that has this provider, and the libraries that it needs. The run is incomplete if the profile requires it.";
    PluginFragile "plugin-fragile" Warn "Update the plugin. Until then, give jobs a timeout of their own.";
    PluginLeaks "plugin-leaks" Warn "Update the plugin. Long jobs that make many communicators may run out of memory.";
    PluginUnusable "plugin-unusable" Warn "If jobs are meant to use this plugin, check its libfabric and CUDA runtime. NCCL falls back to sockets in silence.";
    FabricCongested "fabric-congested" Warn "Expect this of a fabric that is oversubscribed or in use. Otherwise check its routing, and the links between its switches.";
    HidingSetting "hiding-setting" Warn "Remove or correct the setting.";
    Unproven "not-run-on-hardware" Warn "Confirm a failure with AMD's own tools before returning a part.";
    JournalAtRisk "journal-at-risk" Warn "Give --out a folder on a disk with free space.";

    NotCalibrated "not-calibrated" Info "For a tight limit, put floors from a known-good node into a profile.";
    Untested "untested" Info "None.";
    Software "software" Info "None.";
    LogNote "log-note" Info "None.";
    XidNote "xid-note" Info "See the Xids before it.";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_every_finding() {
        let row = |code: &Code| {
            let (name, effect, action) = code.entry();
            format!("| `{name}` | {} | {action} |", serde_json::to_value(effect).unwrap().as_str().unwrap())
        };
        let wanted = Vec::from_iter(Code::ALL.iter().map(row)).join("\n");
        let rows = include_str!("../../docs/findings.md").lines().filter(|line| line.starts_with("| `"));
        assert!(Vec::from_iter(rows).join("\n") == wanted, "docs/findings.md should have these rows:\n{wanted}");
    }
}
