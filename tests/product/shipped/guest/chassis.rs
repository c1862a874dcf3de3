//! A BMC, NVMe drives and SMBIOS slots through a real kernel's drivers, with ipmitool and nvme-cli as second readers.
//! The BMC is OpenIPMI's simulator, with two real records of a Dell server.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{Guest, report_shown, shown};
use crate::node::tree::corpus;
use crate::outcome::items;
use crate::shipped::node::Node;
use crate::smbios;

const MODULES: &str = "ipmi_si ipmi_devintf crc64_rocksoft_generic crct10dif_generic nvme";
const DRIVE_BYTES: u32 = 16 << 20;
const GOOD_DRIVE: &str = "drive:0000:02:00.0";

/// The sensors, each with its number, its type, its reading type and its limits. A file of its name holds its reading.
const SENSORS: [(&str, u8, u8, u8, &str); 3] = [
    ("inlet", 0x04, 1, 1, "011000 0 0xaf 0xaa 0 0 0"),
    ("fan", 0x32, 4, 1, "000011 0 0 0 0 5 7"),
    ("supply", 0x60, 8, 0x6f, ""),
];
/// The raw readings of 25 °C, of 5280 RPM, and of a supply that is present.
const HEALTHY: [(&str, u8); 3] = [("inlet", 0x99), ("fan", 0x2c), ("supply", 0b0001)];
/// Those of 52 °C, of a fan that stands, and of a supply with no AC.
const FAULTY: [(&str, u8); 3] = [("inlet", 0xb4), ("fan", 0), ("supply", 0b1001)];

const SCRIPT: &str = r#"
    cd /tmp; chmod 777 .; printf 'format = 1\nmust_read = ["bmc", "drives"]\n' > strict.toml
    ALL=node.bmc,node.drives,host.drives
    check() { name=$1; shift; $AS qualify --suite quick --out $name "$@" > $name.txt 2>&1; cat $name.txt; cat $name/*/report.json | show $name; }
    burn() { rm -rf $1; qualify --suite burn-in --duration 1h --only $2,host.burn --profile /order.toml --out $1 > $1.txt 2>&1 &
      until grep -qs inlet_celsius $1/*/journal.jsonl && grep -qs 'power pulses' $1/*/journal.jsonl; do sleep 0.3; done; }
    until [ -e /dev/nvme0n1 ] && [ -e /dev/nvme1n1 ]; do sleep 0.2; done
    BAD=/dev/$(ls /sys/bus/pci/devices/0000:01:00.0/nvme)
    qualify inventory --json | show INVENTORY
    nvme smart-log $BAD -o json | show SMART
    ipmitool sdr elist; ipmitool mc info | grep 'Firmware Rev'; ipmitool fru print 1 | grep 'Product Serial'
    qualify capture saved

    echo 1 > /sys/bus/pci/devices/0000:01:00.0/remove
    check HEALTHY --only $ALL --profile strict.toml
    AS='/bin/setpriv --reuid 1000 --regid 1000 --clear-groups' check USER --only $ALL
    echo 1 > /sys/bus/pci/rescan

    burn FAULTS $ALL; echo PLANT THE FAULTS
    for code in inlet-hot fan-failed psu-no-input; do until grep -qs $code FAULTS/*/journal.jsonl; do sleep 0.3; done; done
    kill -TERM $!; wait; cat FAULTS.txt; cat FAULTS/*/report.json | show FAULTS
    ipmitool sdr elist; ipmitool sel elist
    check REPLAY --only node.bmc,node.drives --root saved

    echo MEND THE FAULTS; until ipmitool sdr elist | grep -q '5280 RPM'; do sleep 0.3; done; sleep 1
    burn DIED node.bmc; kill -KILL $!; wait
    ipmitool raw 0x0a 0x44 0 0 2 0 0 0 0 0x20 0 4 7 0x70 0x6f 1 0xff 0xff
    qualify recover DIED; cat DIED/*-recovered-*/report.json | show RECOVERED

    echo STOP THE BMC; sleep 1; check STUCK --only node.bmc"#;

/// A simulator that ends with the test.
struct Simulator(Child);

impl Drop for Simulator {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn set_readings(node: &Node, readings: [(&str, u8); 3]) {
    readings.into_iter().for_each(|(name, raw)| node.write(name, &raw.to_string()));
}

/// A sensor data record that has these bytes at these offsets, and ends in a name.
fn record(kind: u8, bytes: &[(usize, u8)], name_at: usize, name: &str) -> Vec<u8> {
    let mut record = vec![0; name_at];
    for &(at, byte) in [(2, 0x51), (3, kind), (4, (name_at + name.len() - 4) as u8), (5, 0x20)].iter().chain(bytes) {
        record[at] = byte;
    }
    [&record, &[0xc0 | name.len() as u8][..], name.as_bytes()].concat()
}

fn start_bmc(node: &Node, port: u16) -> Simulator {
    let dell = fs::read(corpus("server/ipmi/dell-r630.sdr")).unwrap();
    let (fan, inlet) = dell.split_at(5 + usize::from(dell[4]));
    let supply = record(2, &[(7, 0x60), (8, 10), (9, 2), (12, 8), (13, 0x6f), (20, 0xc0)], 31, "Status");
    let supply_fru = record(0x11, &[(6, 1), (7, 0x80), (10, 0x10), (12, 10), (13, 2)], 15, "PS2");
    let spelled = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!(" {byte:#x}")));
    let fru = fs::read(corpus("server/ipmi/fru-basic-all.bin")).unwrap();

    let mut commands =
        "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 1 7 0x10 0x9f 0x0002a2 0x0100\nsel_enable 0x20 1000 0x0a\n"
            .to_owned();
    commands.extend([fan, inlet, &supply, &supply_fru].map(|record| format!("main_sdr_add 0x20{}\n", spelled(record))));
    commands += &format!("mc_add_fru_data 0x20 1 384 data{}\n", spelled(&fru[..384]));
    for (name, number, sensor_type, reading_type, limits) in SENSORS {
        commands += &format!("sensor_add 0x20 0 {number} {sensor_type} {reading_type} poll 100 file \"{name}\"\n");
        if !limits.is_empty() {
            commands += &format!("sensor_set_threshold 0x20 0 {number} readable {limits}\n");
        }
        let masks = " 000111111111111".repeat(4);
        commands += &format!("sensor_set_event_support 0x20 0 {number} enable scanning per-state{masks}\n");
    }
    // An old failure of the supply.
    commands += "sel_add 0x20 2 0 0 0 0 0x20 0 4 8 0x60 0x6f 1 0xff 0xff\nmc_enable 0x20\n";
    node.write("bmc.emu", &commands);
    node.write("bmc.conf", &format!("name \"bmc\"\nset_working_mc 0x20\nserial 15 127.0.0.1 {port} codec VM\n"));
    set_readings(node, HEALTHY);
    let mut simulator = Command::new("ipmi_sim");
    simulator.args(["-c", "bmc.conf", "-f", "bmc.emu", "-s", "bmc-state", "-n"]).current_dir(node.path(""));
    Simulator(simulator.stdin(Stdio::null()).spawn().unwrap())
}

#[test]
#[ignore = "needs the image, QEMU and the corpus"]
fn corpus_inlet_fan_supply_and_drive_are_named_by_their_labels() {
    let mut guest = Guest::with_modules(Node::new(0), SCRIPT, "ipmitool nvme setpriv", "", MODULES);
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let bmc = start_bmc(&guest.node, port);
    let contents = Vec::from_iter((0..DRIVE_BYTES / 4).flat_map(u32::to_le_bytes));
    guest.node.write("bad", &vec![0; DRIVE_BYTES as usize]);
    guest.node.write("good", &contents);
    guest.node.write("slots", &smbios::slots("supermicro-4124gs"));
    // The table has a slot for the first drive's address. The second gets its slot from the kernel.
    guest.devices = format!(
        "-machine q35 -cpu Nehalem,-hypervisor -global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off -smbios file=slots
         -chardev socket,id=bmc,host=127.0.0.1,port={port},reconnect=1
         -device ipmi-bmc-extern,id=ipmi,chardev=bmc -device isa-ipmi-kcs,bmc=ipmi
         -device pcie-root-port,id=a,slot=6 -drive file=bad,format=raw,if=none,id=bad
         -device nvme,bus=a,drive=bad,serial=BAD1,smart_critical_warning=4
         -device pcie-root-port,id=b,slot=7 -drive file=good,format=raw,if=none,id=good
         -device nvme,bus=b,drive=good,serial=GOOD1"
    );
    let console = guest.boot_and_watch("Power down", &mut |line| match line {
        "PLANT THE FAULTS" => set_readings(&guest.node, FAULTY),
        "MEND THE FAULTS" => set_readings(&guest.node, HEALTHY),
        "STOP THE BMC" => kill_process(Pid::from_child(&bmc.0), Signal::STOP).unwrap(),
        _ => {}
    });
    let report = |name| report_shown(&console, name);
    let text = Vec::from_iter(console.lines().filter(|line| line.len() < 400)).join("\n");
    let has_line = |words: &[&str]| text.lines().any(|line| words.iter().all(|word| line.contains(word)));

    // The second readers agree with the inventory.
    let inventory = shown(&console, "INVENTORY");
    let values = Vec::from_iter(items(&inventory["bmc"]["sensors"]).filter_map(|sensor| sensor["value"].as_f64()));
    assert_eq!(values, [5280.0, 25.0], "{text}");
    assert!(has_line(&["Fan2A", "5280 RPM"]) && has_line(&["Inlet Temp", "25 degrees"]), "{text}");
    assert!(has_line(&["Firmware Revision", inventory["bmc"]["firmware"].as_str().unwrap()]), "{text}");
    assert!(has_line(&["Product Serial", inventory["bmc"]["frus"][0]["serial"].as_str().unwrap()]), "{text}");
    let smart = shown(&console, "SMART");
    let health = &inventory["drive_health"][inventory["drives"][0]["name"].as_str().unwrap()];
    assert_eq!([&health["warnings"], &smart["critical_warning"]], [4, 4]);
    assert_eq!(health["celsius"].as_i64().map(|celsius| celsius + 273), smart["temperature"].as_i64());

    let healthy = report("HEALTHY");
    assert!(healthy.json["verdict"] == "pass" && healthy.blames().is_empty(), "{text}");
    assert_eq!(healthy.measured("host.drives", "read"), [GOOD_DRIVE.to_owned()].into());
    assert_eq!(items(&healthy.json["parts"]).find(|part| part["id"] == GOOD_DRIVE).unwrap()["location"], "PCI slot 7");
    assert!(
        report("USER").json["verdict"] == "pass" && has_line(&["PASS", "Not read in full: BMC, drives."]),
        "{text}"
    );

    let faults = report("FAULTS");
    let mut blames = faults.blames();
    blames.retain(|blame| !["interrupted node", "journal-at-risk node"].contains(&blame.as_str()));
    let bad_drive = "drive-failing drive:0000:01:00.0";
    assert_eq!(
        blames,
        [bad_drive, "fan-failed fan:Fan2A", "inlet-hot sensor:Inlet Temp", "psu-no-input psu:PSU2"],
        "{text}"
    );
    for words in [
        &["FAIL drive SLOT9 PCI-E 4.0 X16 (0000:01:00.0, serial BAD1): drive-failing"][..],
        &["FAIL fan Fan2A: fan-failed"],
        &["INCOMPLETE sensor Inlet Temp: inlet-hot"],
        &["INCOMPLETE power supply PSU2 (serial product-serial): psu-no-input"],
        &["Inlet Temp", "ucr", "52 degrees"],
        &["Fan2A", "lcr", "0 RPM"],
        &["Power Supply AC lost", "Asserted"],
    ] {
        assert!(has_line(words), "{words:?} in {text}");
    }
    assert_eq!(report("REPLAY").blames(), [bad_drive], "{text}");

    let recovered = report("RECOVERED");
    assert_eq!(recovered.failures(), ["bmc-error sensor:#0x70"], "{text}");
    assert!(has_line(&["Since the run began, the BMC has logged", "thermal trip"]), "{text}");
    let stuck = report("STUCK");
    assert!(stuck.json["verdict"] == "pass" && stuck.blames() == ["bmc-unread node"], "{text}");

    let drive = |name: &str| fs::read(guest.node.path(name)).unwrap();
    assert!(drive("good") == contents && drive("bad").iter().all(|&byte| byte == 0), "a drive was written to");
}
