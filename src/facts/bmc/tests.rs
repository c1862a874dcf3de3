use super::client::{Client, Command, Transport};
use super::reader::Reader;
use super::sdr::Repository;
use super::simulated::Simulated;
use super::*;
use crate::gpu::abi::random;
use crate::tests::{corpus, withstands};

/// A board area with a maker, no name, a serial number in packed ASCII and a part number in BCD.
const FRU: &[u8] = b"\x01\0\0\x01\0\0\0\xfe\x01\x03\0\0\0\0\xc4ACME\xc0\x83\x29\xdc\xa6\x42\x12\xb3\xc1\0\0\0\0";

fn new_ids(bmc: &Simulated, mark: &mut Mark) -> Vec<u8> {
    mark.advance(&mut Client::new(bmc.clone())).unwrap().iter().map(|record| record[13]).collect()
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_dell_records_read_as_their_source_says() {
    let sensors = Repository::parse(&std::fs::read(corpus("server/ipmi/dell-r630.sdr")).unwrap()).sensors;
    let [fan, inlet] = sensors.as_slice() else { panic!("{sensors:?}") };
    assert_eq!(
        (fan.name.as_str(), fan.key.number, fan.value(0x2c), fan.unit.into()),
        ("Fan2A", 0x32, Some(5280.0), "RPM")
    );
    assert_eq!((inlet.name.as_str(), inlet.key.number, inlet.value(0x99)), ("Inlet Temp", 0x04, Some(25.0)));
    assert_eq!(inlet.thresholds[3..], [Some(42.0), Some(47.0), None]);
    assert!(inlet.may_be_inlet() && !fan.may_be_inlet());
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_frus_read_as_their_source_says() {
    let read = |name: &str| {
        let mut bmc = Simulated::default();
        bmc.frus.insert(0, std::fs::read(corpus(&format!("server/ipmi/{name}.bin"))).unwrap());
        Client::new(bmc).ask(Query::Fru(0)).unwrap()
    };
    let data = read("fru-basic-all");
    let fru = Fru::parse(&data).unwrap();
    assert_eq!(
        [fru.chassis_serial, fru.board_serial, fru.serial, fru.part_number, fru.asset_tag].map(Option::unwrap),
        ["chassis-serial", "board-serial", "product-serial", "product-part", "product-asset"]
    );
    assert_eq!(data.len(), 0x178, "the unused end is not read");
    assert_eq!(Fru::parse(&read("fru-checksum-zero")), Some(Fru::default()));
}

#[test]
fn every_encoding_of_a_fru_s_text_is_read() {
    let fru = Fru::parse(FRU).unwrap();
    assert_eq!([fru.maker, fru.serial, fru.part_number].map(Option::unwrap), ["ACME", "IPMI", "12-3"]);
    assert_eq!((fru.model, Fru::parse(&[0xff; 64])), (None, None));
}

#[test]
fn signs_and_exponents_of_a_conversion_are_those_of_the_specification() {
    // The sign format, M, the top bits of M, and the exponents.
    for (bytes, raw, value) in [
        ([0x40, 1, 0, 0], 25, 25.0),
        ([0x40, 1, 0, 0], 0xfe, -1.0),
        ([0x80, 1, 0, 0], 0xfe, -2.0),
        ([0x00, 0xfe, 0xc0, 0], 3, -6.0),
        ([0x00, 63, 0, 0xd0], 192, 12.096),
    ] {
        let mut bmc = Simulated::default();
        bmc.add_record(1, &Vec::from_iter([20, 24, 25, 29].into_iter().zip(bytes)), 47, "x");
        assert_eq!(Repository::parse(&bmc.records[0]).sensors[0].value(raw), Some(value), "{bytes:?}");
    }
}

#[test]
fn supplies_are_labelled_by_their_names_or_by_another_record_of_their_entity() {
    let mut bmc = Simulated::default();
    for instance in [1, 2] {
        bmc.add_record(2, &[(7, instance), (8, 10), (9, instance), (12, 8), (13, SENSOR_SPECIFIC)], 31, "Status");
    }
    bmc.add_record(0x11, &[(6, 3), (7, 0x80), (12, 10), (13, 2)], 15, "PS2");
    for name in ["SPD_FAN_PSU3_R", "Caps1", "PS Redundancy"] {
        bmc.add_record(2, &[(12, 4)], 31, name);
    }
    let Repository { sensors, frus } = Repository::parse(&bmc.records.concat());
    let labels = sensors.iter().map(|sensor| sensor.power_supply.as_deref().unwrap_or("-"));
    assert_eq!(Vec::from_iter(labels), ["Status 1", "PSU2", "PSU3", "-", "-"]);
    assert_eq!(frus[0].power_supply.as_deref(), Some("PSU2"));
}

#[test]
fn records_are_read_whole_in_small_pieces_and_under_reservations_that_get_cancelled() {
    let mut bmc = Simulated::healthy();
    bmc.longest_piece = Some(10);
    bmc.reads_in_a_reservation = Some(3);
    bmc.frus.insert(0, FRU.into());
    let mut client = Client::new(bmc.clone());
    assert_eq!(client.ask(Query::SdrRepository), Ok(bmc.records.concat()));
    assert_eq!(client.ask(Query::Fru(0)), Ok(FRU.into()));
}

#[test]
fn new_events_are_found_by_their_place_though_the_log_is_cleared_or_numbered_anew() {
    let mut bmc = Simulated::default();
    let log = |bmc: &mut Simulated, tag| bmc.log_event(0x12, 0, SENSOR_SPECIFIC, [tag, 0, 0]);
    let mut mark: Mark = "none".parse().unwrap();
    assert_eq!(new_ids(&bmc, &mut mark), [0; 0]);
    (1..=3).for_each(|tag| log(&mut bmc, tag));
    assert_eq!([new_ids(&bmc, &mut mark), new_ids(&bmc, &mut mark)], [vec![1, 2, 3], vec![]]);
    assert_eq!(mark.to_string().parse(), Ok(mark));

    log(&mut bmc, 4);
    bmc.log.remove(0);
    bmc.log.iter_mut().for_each(|record| record[0] -= 1);
    assert_eq!(new_ids(&bmc, &mut mark), [4]);

    bmc.log.clear();
    (5..=8).for_each(|tag| log(&mut bmc, tag));
    assert_eq!(new_ids(&bmc, &mut mark), [5, 6, 7, 8]);
}

#[test]
fn damaged_records_are_withstood() {
    let mut bmc = Simulated::healthy();
    bmc.add_record(2, &[(23, 4), (24, 0xff)], 31, "DIMM");
    bmc.add_record(0x11, &[(7, 0x80)], 15, "PSU1");
    withstands(bmc.records.concat(), |bytes, _| {
        let sensors = Repository::parse(bytes).sensors;
        let events = bytes.as_chunks().0.iter().filter_map(|record| Event::parse(record, &sensors));
        events.for_each(|event| drop(event.time()));
        sensors.iter().filter_map(|sensor| sensor.reading(&[0x80, 0xc0])).count() == 9
    });
    withstands(FRU, |bytes, _| fru::needed_bytes(bytes) <= 4096 && Fru::parse(bytes).is_some());
}

/// Damages one reply in four of a healthy BMC.
struct Garbling {
    bmc: Simulated,
    seed: u64,
    replies: u64,
}

impl Transport for Garbling {
    fn exchange(&mut self, command: Command, lun: u8, data: &[u8]) -> Result<Vec<u8>> {
        self.replies += 1;
        assert!(self.replies < 100_000, "the reader does not end with the seed {}", self.seed);
        let mut reply = self.bmc.exchange(command, lun, data)?;
        let [choice, place, byte, ..] = random(self.seed, self.replies).to_le_bytes();
        let place = usize::from(place) % reply.len();
        match choice % 16 {
            0 => reply.truncate(place),
            1 => reply.extend([byte; 40]),
            2 | 3 => reply[place] = byte,
            _ => {}
        }
        Ok(reply)
    }
}

#[test]
fn a_bmc_that_garbles_its_replies_is_read_to_an_end() {
    let mut bmc = Simulated::healthy();
    bmc.frus.insert(0, FRU.into());
    (0..5).for_each(|offset| bmc.log_event(8, 0x61, SENSOR_SPECIFIC, [offset, 0, 0]));
    let finishes = |&seed: &u64| {
        let mut client = Client::new(Garbling { bmc: bmc.clone(), seed, replies: 0 });
        let mut reader = Reader::default();
        (0..10).for_each(|_| _ = reader.advance(&mut client, &mut |_| {}));
        reader.finish(&mut client, &mut |_| {}).is_ok()
    };
    assert!((0..300).filter(finishes).count() > 100);
}
