mod forms;
mod rules;

use super::*;

fn scan(text: &str) -> Vec<Event> {
    let mut scanner = Scanner::default();
    // The text comes in pieces, so that lines straddle them.
    for piece in text.as_bytes().chunks(61) {
        scanner.feed(piece);
    }
    scanner.finish_line();
    scanner.take_events()
}

fn summary(text: &str) -> String {
    let line = |event: &Event| {
        format!("{} {} {} {:?}", event.notice.kind, event.notice.code, event.part, event.notice.severity)
    };
    scan(text).iter().map(line).collect::<Vec<_>>().join("; ")
}

/// Messages as the drivers' sources format them, each with the summary of its events. A `|` separates their lines.
#[rustfmt::skip]
const MESSAGES: &[(&str, &str)] = &[
    ("NVRM: Xid (PCI:0008:01:00): 48, pid=1, name=x, An uncorrectable double bit error", "xid 48 gpu:0008:01:00.0 Fail"),
    ("NVRM: Xid (0000:03:00): 13, Graphics Exception", "xid 13 gpu:0000:03:00.0 Warn"),
    ("NVRM: Xid (PCI:0000:03:00 GPU-I:05): 94, pid=1, Contained: SM", "xid 94 gpu:0000:03:00.0 Fail"),
    ("NVRM: Xid (PCI:0000:04:00): 145, RLW_CTRL Nonfatal XC0 i0 Link 00", "xid 145 gpu:0000:04:00.0 Warn"),
    ("NVRM: Xid (PCI:0000:04:00): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 00", "xid 149 gpu:0000:04:00.0 Fail"),
    ("NVRM: Xid (PCI:0000:04:00): 154, GPU recovery action changed", "xid 154 gpu:0000:04:00.0 Info"),
    ("NVRM: GPU 0000:29:00.0: GPU has fallen off the bus.", "xid 79 gpu:0000:29:00.0 Fail"),
    ("NVRM: The NVIDIA GPU 0000:18:00.0|NVRM: (PCI ID: 10de:2901) installed in this system has|NVRM: fallen off the bus and is not responding", "xid 79 gpu:0000:18:00.0 Fail"),
    ("NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x23:0x65:1426)", "nvidia init-failed gpu:0000:3b:00.0 Fail"),
    ("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress non-posted PRIV error", "sxid 12028 nvswitch:0000:05:00.0 Warn"),
    ("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 23001, Severity 1 Engine instance 00", "sxid 23001 nvswitch:0000:05:00.0 Fail"),
    ("pcieport 0000:00:01.0: AER: Corrected error received: 0000:01:00.0|nvidia 0000:01:00.0: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)", "aer corrected pci:0000:01:00.0 Warn"),
    ("pcieport 0000:00:01.0: AER: Multiple Correctable error message received from 0000:01:00.0", "aer corrected pci:0000:01:00.0 Warn"),
    ("pcieport 0000:00:1c.5: AER: Corrected error received: id=00e5|pcieport 0000:00:1c.5: PCIe Bus Error: severity=Corrected, type=Physical Layer, id=00e5", "aer corrected pci:0000:00:1c.5 Warn"),
    ("mlx5_core 0000:1a:00.0: AER: PCIe Bus Error: severity=Uncorrectable (Non-Fatal), type=Transaction Layer", "aer nonfatal pci:0000:1a:00.0 Fail"),
    ("pcieport 0000:00:01.0: AER: Uncorrected (Fatal) error received: 0000:01:00.0", "aer fatal pci:0000:01:00.0 Fail"),
    ("pcieport 0000:00:01.0: DPC: containment event, status:0x1f01 source:0x0000", "aer contained pci:0000:00:01.0 Fail"),
    ("pcieport 0000:17:01.0: pciehp: Slot(5): Link Down", "pcie link-down pci:0000:17:01.0 Warn"),
    ("amdgpu 0000:1b:00.0: amdgpu: socket: 1, die: 0, 2 new uncorrectable hardware errors detected in umc block", "amdgpu uncorrectable gpu:0000:1b:00.0 Fail"),
    ("amdgpu 0000:1b:00.0: amdgpu: 10 correctable hardware errors detected in total in gfx block", "amdgpu correctable gpu:0000:1b:00.0 Warn"),
    ("amdgpu 0000:1b:00.0: [Hardware Error]: Accelerator Check Architecture events logged|amdgpu 0000:1b:00.0: [Hardware Error]: ACA[00].STATUS=0xb000000000000000", "amdgpu aca gpu:0000:1b:00.0 Fail"),
    ("mlx5_core 0000:5c:00.0: mlx5_pcie_event:299:(pid 268269): Detected insufficient power on the PCIe slot (27W).", "mlx5 slot-power nic:0000:5c:00.0 Warn"),
    ("mlx5_core 0000:5c:00.0: mlx5_port_module_event:1131:(pid 0): Port module event[error]: module 0, Cable error, High Temperature", "mlx5 high-temperature nic:0000:5c:00.0 Fail"),
    ("mlx5_core 0000:5c:00.0: poll_health:739:(pid 0): device's health compromised - reached miss count|mlx5_core 0000:5c:00.0: print_health_info:401:(pid 0): synd 0x1: firmware internal error", "mlx5 health nic:0000:5c:00.0 Fail"),
    ("mce: [Hardware Error]: Machine check events logged|mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 5: be00000000800400", "mce uncorrected node Fail"),
    ("[Hardware Error]: CPU:0 (17:31:0) MC17_STATUS[Over/CE/MiscV/AddrV]: 0xdc2040000000011b", "mce corrected node Warn"),
    ("EDAC MC2: 1 CE memory read error on CPU_SrcID#1_MC#0_Chan#1_DIMM#0 (channel:1 slot:0 page:0x1)", "edac corrected dimm:CPU_SrcID#1_MC#0_Chan#1_DIMM#0 Warn"),
    ("EDAC MC0: 1 UE on unknown memory (csrow:0 channel:1 page:0x0)", "edac uncorrected node Fail"),
    ("{2}[Hardware Error]: event severity: corrected|{2}[Hardware Error]:   section_type: memory error", "apei corrected node Warn"),
    ("nvme nvme3: I/O tag 12 (100c) opcode 0x2 (Read) QID 3 timeout, aborting req_op:READ(0) size:4096", "nvme timeout drive:nvme3 Warn"),
    ("nvme nvme12: controller is down; will reset: CSTS=0xffffffff, PCI_STATUS=0xffff", "nvme controller-down drive:nvme12 Fail"),
    ("critical medium error, dev nvme1n1, sector 1234 op 0x0:(READ)", "nvme medium-error drive:nvme1 Fail"),
    ("systemd-journald[412]: Missed 23 kernel messages", "gap dropped node Warn"),
    ("NVRM: The NVIDIA GPU 0000:18:00.0\\x0aNVRM: (PCI ID: 10de:2901) installed in this system has\\x0aNVRM: fallen off the bus", "xid 79 gpu:0000:18:00.0 Fail"),
    ("NVRM: GPU at PCI:0000:18:00: GPU-5096|NVRM: GPU has fallen off the bus.", "xid 79 node Fail"),
    ("NVRM: BAR1 is 0M @ 0x0 (PCI:0000:9a:00.0)|nvidia: probe of 0000:9a:00.0 failed with error -1", "nvidia probe-failed gpu:0000:9a:00.0 Fail"),
    ("NVRM: Xid (PCI:0000:04:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", "xid 154 gpu:0000:04:00.0 Fail"),
    ("NVRM: Xid (PCI:0000:04:00): 154, from 0x1 (GPU Reset Required) to 0x3 (Drain P2P)", "xid 154 gpu:0000:04:00.0 Warn"),
    ("NVRM: Xid (PCI:0000:04:00): 154, to 0x1 (GPU Reset Required)|NVRM: Xid (PCI:0000:04:00): 154, to 0x0 (None)", "xid 154 gpu:0000:04:00.0 Warn; xid 154 gpu:0000:04:00.0 Info"),
    ("NVRM: Xid (PCI:0000:04:00): 154, to 0x1 (GPU Reset Required)|NVRM: Xid (PCI:0000:05:00): 154, to 0x0 (None)", "xid 154 gpu:0000:04:00.0 Fail; xid 154 gpu:0000:05:00.0 Info"),
    ("NVRM: Xid (PCI:0000:04:00): 154, to 0x0 (None)|NVRM: Xid (PCI:0000:04:00): 154, to 0x1 (GPU Reset Required)", "xid 154 gpu:0000:04:00.0 Info; xid 154 gpu:0000:04:00.0 Fail"),
    ("NVRM: Xid (PCI:0000:04:00): 45, pid=1, Ch 00000001", "xid 45 gpu:0000:04:00.0 Info"),
    ("NVRM: Xid (PCI:0000:04:00): 45, pid=1, Ch 00000001 caused by previous Xid 145", "xid 45 gpu:0000:04:00.0 Warn"),
    ("NVRM: Xid (PCI:0000:04:00): 45, pid=1, Ch 00000001 caused by previous Xid 95", "xid 45 gpu:0000:04:00.0 Fail"),
    ("pcieport 0000:00:01.0: DPC: containment event, status:0x1f05, ERR_FATAL received from 0000:01:00.0", "aer contained pci:0000:01:00.0 Fail"),
    ("nvme 0000:41:00.0: can't change power state from D3hot to D0 (config space inaccessible)", "pcie unreachable pci:0000:41:00.0 Fail"),
    ("DMAR: [DMA Write NO_PASID] Request device [2c:00.1] fault addr 0x1000 [fault reason 0x05]", "iommu fault pci:0000:2c:00.1 Warn"),
    ("amdgpu 0000:1b:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x000e address=0xfff0 flags=0x0020]", "iommu fault pci:0000:1b:00.0 Warn"),
    ("amdgpu 0000:1b:00.0: amdgpu: WARN: GPU is throttled, expect performance decrease. PPT and HBM.", "amdgpu throttled gpu:0000:1b:00.0 Warn"),
    ("infiniband bnxt_re3: Couldn't start port", "nic rdma-failed nic:bnxt_re3 Warn"),
    ("ice 0000:17:00.0: probe with driver ice failed with error -5", "nic init-failed nic:0000:17:00.0 Fail"),
    ("I/O error, dev nvme0c2n1, sector 8 op 0x0:(READ)", "nvme io-error drive:nvme2 Fail"),
    ("I/O error, dev sdc, sector 8 op 0x1:(WRITE)|I/O error, dev sdd, sector 8 op 0x1:(WRITE)", "block io-error drive:sdc Fail; block io-error drive:sdd Fail"),
    ("md/raid:md0: Disk failure on nvme11n1p2, disabling device.", "block array-member-failed drive:nvme11 Fail"),
    ("general protection fault, probably for non-canonical address 0xdead000000000108: 0000 [#1] SMP NOPTI", "kernel oops node Warn"),
    ("bnxt_en 0000:23:00.0 eth2: PCI I/O error detected", ""),
    ("NMI watchdog: Watchdog detected hard LOCKUP on cpu 7", "kernel lockup node Warn"),
    ("EDAC MC0: 1 CE single-bit ECC on unknown memory (node:0 DIMM location:P0 DIMM_B1 page:0x1 offset:0x0)", "edac corrected dimm:P0 DIMM_B1 Warn"),
];

/// What comes before the kernel's message in each form of log.
const FORMS: [&str; 19] = [
    "",
    "3,7,206764307,-;",
    "[ 6781.548768] ",
    "[ 6781.548768][ T1234] ",
    "<3>[Sun Feb 23 16:24:18 2025] ",
    "kern  :err   : 2026-01-07T10:02:00,123456-06:00 ",
    "Feb 23 10:02:00 node-0a1b kernel: [   12.345678] ",
    "2026-01-07T10:02:10.123456+00:00 node kernel: ",
    "kernel: ",
    "[ 6781.548768] node kernel: ",
    "Wed 2026-01-07 10:02:10 UTC echo kernel: ",
    "Feb 23 10:02:00 node kern.err kernel: ",
    "<3>1 2026-01-07T10:02:10Z node kernel - - - ",
    "/var/log/syslog.1:77:Feb 23 10:02:00 amdgpu-1 kernel: ",
    // The prefixes of pdsh, of a serial console's logger, of netconsole and of Talos.
    "node1: [Sun Feb 23 16:24:18 2025] ",
    "2026-01-07 10:02:10 ",
    "Feb 23 10:02:00 10.0.0.1 [ 6781.548768] ",
    "10.0.0.1: kern: warning: [2026-01-07T10:02:10.123456789Z]: ",
    "\u{feff}[ 6781.548768] ",
];

fn in_form(form: &str, lines: &str, end: &str) -> String {
    Vec::from_iter(lines.split('|').map(|line| format!("{form}{line}"))).join(end)
}

#[test]
fn each_message_reads_the_same_in_every_form_of_log() {
    for (form, end) in FORMS.into_iter().zip(["\n", "\r\n", "\r"].into_iter().cycle()) {
        for (lines, expected) in MESSAGES {
            let text = in_form(form, lines, end);
            assert_eq!(summary(&text), *expected, "{text}");
            assert!(scan(&text).iter().all(|event| !event.notice.action.is_empty()), "{text}");
        }
    }
}

#[test]
fn a_firmware_report_names_its_dimm_in_each_layout() {
    let start = "event severity: corrected| Error 0, type: corrected";
    let memory = "  section_type: memory error";
    for (fields, expected) in [
        (
            format!(" fru_text: A1|{memory}|  DIMM location: P0_Node0 DIMM_A1 "),
            "apei corrected dimm:P0_Node0 DIMM_A1 Warn",
        ),
        (
            format!(" fru_text: B7|{memory}|  DIMM location: not present. DMI handle: 0x0000"),
            "apei corrected dimm:B7 Warn",
        ),
        (
            format!(" fru_text: CorrectedErr|{memory}|  node:1 card:4 module:0 rank:0"),
            "apei corrected dimm:node 1 card 4 module 0 Warn",
        ),
        (format!(" fru_text: CorrectedErr|{memory}|  node: 1 device: 2"), "apei corrected node Warn"),
        (" fru_text: CPU1|  section_type: general processor error".into(), "apei corrected node Warn"),
        (
            format!("{memory}|  DIMM location: A1| Error 1, type: fatal|{memory}|  DIMM location: A2"),
            "apei corrected dimm:A1 Warn; apei fatal dimm:A2 Fail",
        ),
    ] {
        assert_eq!(summary(&in_form("{3}[Hardware Error]: ", &format!("{start}|{fields}"), "\n")), expected);
    }
}

#[test]
fn a_link_flaps_only_if_it_keeps_coming_back_in_one_boot() {
    let bounce = |seconds: u32, port: u32| {
        let link = format!("[{seconds}.000000] ice 0000:17:00.{port} eth{port}: NIC Link is");
        format!("{link} Down\n{link} up 100 Gbps Full Duplex\n")
    };
    let flap = "link flapping nic:0000:17:00.1 Warn";
    let at = |times: &[u32]| summary(&String::from_iter(times.iter().map(|&seconds| bounce(seconds, 1))));
    assert_eq!(at(&[1000, 1100, 1200]), flap);
    assert_eq!(at(&[10, 20, 30, 40, 50, 60]), flap);
    assert_eq!(at(&[1000, 1100]), "");
    let by_the_clock = |time: &str| {
        let bounces = bounce(0, 1).repeat(3).replace("[0.000000]", &format!("Feb 24 {time} node kernel:"));
        summary(&format!("Feb 23 23:59:30 node kernel: Linux version 6.8.0\n{bounces}"))
    };
    assert_eq!(by_the_clock("00:01:00"), "", "it was being set up");
    assert_eq!(by_the_clock("00:10:00"), flap);
    assert_eq!(at(&[10, 20, 30, 9000]), "", "it was being set up");
    assert_eq!(at(&[1000, 200_000, 400_000]), "", "the returns are days apart");
    assert_eq!(summary(&[0, 1, 2].map(|port| bounce(1000, port)).concat()), "", "each port went down once");
    assert_eq!(summary(&format!("Linux version 6.8.0\n{}", bounce(1000, 1)).repeat(3)), "", "it went down once a boot");
}

#[test]
fn a_jump_in_the_record_numbers_is_a_gap() {
    assert_eq!(summary("6,10,1,-;a\n SUBSYSTEM=pci\n6,11,2,-;b\n"), "");
    assert_eq!(summary("6,10,1,-;a\n6,12,2,-;b\n"), "gap overwritten node Warn");
}

#[test]
fn a_storm_is_counted_and_hides_nothing_after_it() {
    let storm: String = (0..50_000).map(|index| format!("NVRM: Xid (PCI:{index:04x}:01:00): 31, x\n")).collect();
    let same = "NVRM: Xid (PCI:0000:01:00): 13, x\n".repeat(5000);
    let events = scan(&format!("{same}{storm}{}NVRM: Xid (PCI:0000:02:00): 79, x\n", "\0".repeat(100_000)));
    assert!(events.len() < 41_000);
    assert_eq!(events.iter().map(|event| event.count).sum::<u64>(), 55_001);
    assert_eq!(events.last().unwrap().title(), "Xid 79");
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_logs_read_as_their_sources_say() {
    let folder = format!("{}/kernel-logs", std::env::var("QUALIFY_CORPUS").unwrap());
    let of = |name: &str| summary(&std::fs::read_to_string(format!("{folder}/{name}")).unwrap());
    assert_eq!(of("dmesg-ctime-xid119.log"), ["xid 119 gpu:0000:9b:00.0 Fail"; 5].join("; "));
    let switches = ["06", "05", "07"].map(|bus| format!("sxid 20034 nvswitch:0000:{bus}:00.0 Fail")).join("; ");
    assert_eq!(of("sxid-20034-with-xid79.log"), format!("xid 79 gpu:0000:91:00.0 Fail; {switches}"));
    assert_eq!(of("kmsg-raw.log"), "");
    assert_eq!(of("kmsg-raw-peermem.log"), ["peermem error node Warn"; 7].join("; "));
    assert_eq!(of("fabricmanager.log"), "sxid 12028 nvswitch:0000:86:00.0 Warn");
    let amd = [
        "iommu fault pci:0000:00:14.0 Warn",
        "amdgpu poison-consumed gpu:0000:01:00.0 Fail",
        "amdgpu poison-created gpu:0000:01:00.0 Warn",
        "amdgpu bad-page-threshold gpu:0000:02:00.0 Fail",
        "aer recoverable pci:0000:11:01.0 Fail",
        "amdgpu bad-page gpu:0000:02:00.0 Warn",
        "amdgpu aca gpu:0000:03:00.0 Warn",
    ];
    assert_eq!(of("amd-sample.log"), amd.join("; "));
}
