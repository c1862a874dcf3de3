use std::cell::RefCell;
use std::rc::Rc;

use serde_json::Value;

use super::*;
use crate::check::causes;
use crate::facts::Capture;
use crate::facts::bmc::simulated::{Analog, Simulated};
use crate::facts::bmc::{SENSOR_SPECIFIC, Sensor};
use crate::tests::corpus;

const DEASSERTED: u8 = 0x80 | SENSOR_SPECIFIC;

fn root_of(bmc: &Simulated) -> (Root, Rc<RefCell<Capture>>) {
    let capture = Rc::new(RefCell::default());
    bmc.store(&mut capture.borrow_mut());
    (Root::of_shared(capture.clone()), capture)
}

/// Judges a run in which `change` happens to the BMC.
fn watched(mut bmc: Simulated, change: impl FnOnce(&mut Simulated)) -> Judgement {
    let (root, capture) = root_of(&bmc);
    let mut check = Bmc { watch: Some(Watch::start(&root)), judge: Judge::default(), unread: Vec::new() };
    let mut out = check.take(&root, Duration::ZERO);
    change(&mut bmc);
    bmc.store(&mut capture.borrow_mut());
    out.append(check.take(&root, Duration::ZERO));
    out.append(check.conclude(&root, &Profile::default(), || false).unwrap());
    out
}

/// The findings that a report would hold against a part.
fn blames(judgement: &Judgement) -> String {
    let explained = judgement.findings.iter().filter_map(|finding| causes::explain(finding, &judgement.findings));
    let causes = explained.filter(|finding| finding.effect > Effect::Info && !finding.is(Code::BlockedByEarlierFault));
    let blames = causes.map(|finding| format!("{} {} {:?}", finding.code, finding.part, finding.effect));
    Vec::from_iter(std::collections::BTreeSet::from_iter(blames)).join(", ")
}

fn value(judgement: &Judgement, name: &str) -> f64 {
    judgement.metrics.iter().find(|metric| metric.name == name).expect(name).value
}

fn log(bmc: &mut Simulated, sensor_type: u8, number: u8, offset: u8) {
    bmc.log_event(sensor_type, number, SENSOR_SPECIFIC, [offset, 0xff, 0xff]);
}

#[test]
fn each_fault_that_begins_during_the_run_is_named() {
    type Change = fn(&mut Simulated);
    let faults: [(Change, &str); 15] = [
        (|_| {}, ""),
        (|bmc| bmc.set("Inlet Temp", Some(37.0)), "inlet-hot sensor:Inlet Temp Warn"),
        (|bmc| bmc.set("Inlet Temp", Some(52.0)), "inlet-hot sensor:Inlet Temp Incomplete"),
        (|bmc| bmc.set("CPU1 Temp", Some(90.0)), "bmc-warning sensor:CPU1 Temp Warn"),
        (|bmc| bmc.set("CPU1 Temp", Some(99.0)), "sensor-critical sensor:CPU1 Temp Fail"),
        (|bmc| bmc.set("FAN3", Some(0.0)), "fan-failed fan:FAN3 Fail"),
        (|bmc| bmc.set("FAN3", None), "bmc-warning fan:FAN3 Warn"),
        (|bmc| bmc.set_states(0x62, 0b0011), "psu-failed psu:PSU2 Fail"),
        (|bmc| bmc.set_states(0x62, 0b1011), "psu-no-input psu:PSU2 Incomplete"),
        (|bmc| bmc.set_states(0x62, 0), "part-missing psu:PSU2 Fail"),
        // These are over before any sensor is read, and show only in the log.
        (|bmc| bmc.log_event(Sensor::FAN, 3, THRESHOLD, [0x52, 0, 10]), "fan-failed fan:FAN3 Fail"),
        (|bmc| bmc.log_event(Sensor::FAN, 3, THRESHOLD, [0x53, 90, 10]), ""),
        (|bmc| log(bmc, Sensor::POWER_SUPPLY, 0x61, 3), "psu-no-input psu:PSU1 Incomplete"),
        (|bmc| bmc.log_event(Sensor::POWER_SUPPLY, 0x61, DEASSERTED, [3, 0, 0]), ""),
        (|bmc| log(bmc, 0x0c, 0x53, 1), "bmc-error sensor:#0x53 Fail"),
    ];
    for (change, expected) in faults {
        assert_eq!(blames(&watched(Simulated::healthy(), change)), expected);
    }
}

#[test]
fn a_hot_room_or_a_dead_fan_is_blamed_in_place_of_what_it_heats() {
    for (sensor, value, expected) in
        [("Inlet Temp", 48.0, "inlet-hot sensor:Inlet Temp Incomplete"), ("FAN3", 0.0, "fan-failed fan:FAN3 Fail")]
    {
        let mut bmc = Simulated::healthy();
        bmc.set("CPU1 Temp", Some(99.0));
        bmc.set(sensor, Some(value));
        assert_eq!(blames(&watched(bmc, |_| {})), expected);
    }
}

#[test]
fn a_state_that_was_latched_before_the_run_is_history_and_a_dead_supply_is_not() {
    let mut bmc = Simulated::healthy();
    bmc.add_discrete("CPU1 Status", 0x70, 0x07, 0b1000_0001);
    bmc.add_discrete("PS3 Status", 0x63, Sensor::POWER_SUPPLY, 0);
    let healthy = watched(bmc.clone(), |_| {});
    assert_eq!((blames(&healthy).as_str(), value(&healthy, "power_supplies")), ("", 2.0));
    assert_eq!([value(&healthy, "inlet"), value(&healthy, "node_power")], [22.0, 2400.0]);
    assert_eq!(blames(&watched(bmc.clone(), |bmc| bmc.set_states(0x70, 0b11))), "bmc-error sensor:CPU1 Status Fail");
    bmc.set_states(0x61, 0b11);
    assert_eq!(blames(&watched(bmc, |_| {})), "psu-failed psu:PSU1 Fail");
}

#[test]
fn a_bmc_that_falls_silent_costs_only_its_own_evidence() {
    let root = Root::live();
    for (must_read, effect) in [(vec![], Effect::Warn), (vec![Readout::Bmc], Effect::Incomplete)] {
        let mut bmc = Simulated::healthy();
        bmc.answers_left = Some(6);
        let mut check = Bmc { watch: Some(Watch::of_simulated(bmc)), judge: Judge::default(), unread: Vec::new() };
        let mut profile = Profile::default();
        profile.must_read = must_read;
        assert_eq!(blames(&check.conclude(&root, &profile, || false).unwrap()), format!("bmc-unread node {effect:?}"));
    }
}

#[test]
fn the_supplies_and_the_firmware_are_held_against_the_order() {
    let mut parts = watched(Simulated::healthy(), |_| {}).parts;
    parts.iter_mut().for_each(|part| part.model = Some("PWS-2K08A-1R".into()));
    for (order, found, without_bmc) in [
        ("power_supplies = 2\npower_supply.models = 'PWS-2K08A'\nversions.bmc = '>=7.2'", "", "unreadable unreadable"),
        ("power_supplies = 3", "part-missing", "unreadable"),
        ("power_supply.models = 'PWS-3K06G'", "wrong-part wrong-part", "unreadable"),
        ("versions.bmc = '>=7.11'", "wrong-version", "unreadable"),
        ("", "", ""),
    ] {
        let profile = Profile::parse("order.toml", format!("format = 1\n{order}").as_bytes()).unwrap();
        let codes =
            |parts| Vec::from_iter(order::judge(parts, &profile).into_iter().map(|finding| finding.code)).join(" ");
        assert_eq!([codes(&parts), codes(&[])], [found, without_bmc], "{order}");
    }
}

#[test]
fn the_events_since_a_run_began_say_why_the_node_died() {
    let mut bmc = Simulated::healthy();
    log(&mut bmc, 0x07, 0x70, 0);
    let parts = watched(bmc.clone(), |_| {}).parts;
    let after_death = |bmc: &Simulated| Bmc::after_death(&parts, &root_of(bmc).0);
    assert!(after_death(&bmc).findings[0].message.contains("nothing that tells why"));

    let mut tripped = bmc.clone();
    log(&mut tripped, 0x07, 0x70, 1);
    assert_eq!(blames(&after_death(&tripped)), "bmc-error sensor:#0x70 Fail, run-died node Incomplete");

    bmc.log_event(Sensor::FAN, 3, THRESHOLD, [0x52, 0, 10]);
    [1, 3].into_iter().for_each(|offset| log(&mut bmc, Sensor::POWER_SUPPLY, 0x61, offset));
    let outage = after_death(&bmc);
    assert_eq!(blames(&outage), "psu-no-input psu:PSU1 Incomplete, run-died node Incomplete");
    assert!(
        outage.findings[0].message.contains("2023-11-14 22:13:24, PS1 Status: the power supply has lost its AC input")
    );
}

fn redfish(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(corpus(&format!("server/redfish/{name}.json"))).unwrap()).unwrap()
}

fn byte(value: &Value) -> u8 {
    value.as_u64().map_or_else(|| u8::from_str_radix(&value.as_str().unwrap()[2..], 16).unwrap(), |number| number as u8)
}

/// Packs a decoded entry again, from the bytes that it quotes.
fn log_entry(bmc: &mut Simulated, entry: &Value) {
    let raw = &entry["Oem"]["Supermicro"]["RawEventData"];
    let (sensor_type, direction_and_type) = match entry["SensorType"].as_str() {
        _ if raw.is_object() => (byte(&raw["SensorType"]), byte(&raw["EventDirAndType"])),
        name => {
            let sensor_type = if name == Some("Drive Slot/Bay") { 0x0d } else { 0x10 };
            (sensor_type, if entry["EntryCode"] == "Assert" { SENSOR_SPECIFIC } else { DEASSERTED })
        }
    };
    let data = hex::FromHex::from_hex(&entry["MessageId"].as_str().unwrap()[2..]).unwrap();
    bmc.log_event(sensor_type, byte(&entry["SensorNumber"]), direction_and_type, data);
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_event_logs_raise_no_alarm_as_history_and_name_their_supplies_when_new() {
    let entries = |name| redfish(name)["Members"].as_array().unwrap().clone();
    let [dgx, supermicro] = ["dgx-h100-sel", "supermicro-sel"].map(entries);
    let mut server = Simulated::default();
    (1..=8)
        .for_each(|supply| server.add_discrete(&format!("PS{supply} Status"), 191 + supply, Sensor::POWER_SUPPLY, 1));
    let log_all = |bmc: &mut Simulated, entries: &[Value]| entries.iter().for_each(|entry| log_entry(bmc, entry));
    let as_history = |entries: &[Value]| {
        let mut bmc = server.clone();
        log_all(&mut bmc, entries);
        watched(bmc, |_| {})
    };
    let as_new = |entries: &[Value]| watched(server.clone(), |bmc| log_all(bmc, entries));

    assert!(as_history(&dgx).findings.is_empty());
    assert_eq!((blames(&as_new(&dgx)).as_str(), value(&as_new(&dgx), "events_added")), ("", 75.0));
    let history = as_history(&supermicro);
    assert_eq!(blames(&history), "");
    assert!(
        history.findings[0].message.contains("82 entries") && history.findings[0].message.contains("10 tell of faults")
    );
    let expected = [1, 2, 3, 5].map(|supply| format!("psu-no-input psu:PSU{supply} Incomplete"));
    assert_eq!(blames(&as_new(&supermicro)), expected.join(", "));
    assert_eq!(blames(&as_new(&supermicro[26..30])), expected[0]);
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_dgx_sensors_raise_no_alarm_and_its_margins_and_inlet_are_understood() {
    let thermal = redfish("dgx-h100-thermal");
    let mut dgx = Simulated::default();
    for (group, reading, is_fan) in [("Temperatures", "ReadingCelsius", false), ("Fans", "Reading", true)] {
        for sensor in thermal[group].as_array().unwrap() {
            let limits = ["LowerThreshold", "UpperThreshold"].map(|side| {
                ["NonCritical", "Critical", "Fatal"].map(|level| sensor[format!("{side}{level}")].as_f64())
            });
            // The tests' temperatures have eight bits with a sign.
            let limits =
                std::array::from_fn(|index| limits.as_flattened()[index].filter(|&limit| is_fan || limit < 128.0));
            let lun = byte(&sensor["Oem"]["Ami"]["OwnerLUN"]);
            let analog = Analog { lun, number: byte(&sensor["SensorNumber"]), is_fan, limits };
            dgx.add_analog(sensor["Name"].as_str().unwrap(), analog, sensor[reading].as_f64());
        }
    }
    let healthy = watched(dgx.clone(), |_| {});
    assert_eq!(blames(&healthy), "");
    assert_eq!([value(&healthy, "sensors_read"), value(&healthy, "inlet")], [156.0 - 13.0, 22.0]);
    for (sensor, reading, expected) in [
        ("TEMP_MB_INLET", 45.0, ""),
        ("TEMP_AMBIENT", 41.0, "inlet-hot sensor:TEMP_AMBIENT Incomplete"),
        ("TLIMIT_GB_SXM5", -4.0, "sensor-critical sensor:TLIMIT_GB_SXM5 Fail"),
        ("SPD_FAN_SYS10_F", 0.0, "fan-failed fan:SPD_FAN_SYS10_F Fail"),
        ("SPD_FAN_PSU3_R", 0.0, "fan-failed psu:PSU3 Fail"),
    ] {
        assert_eq!(blames(&watched(dgx.clone(), |bmc| bmc.set(sensor, Some(reading)))), expected);
    }
}
