use rust_xlsxwriter::Workbook;

use super::*;
use crate::tests::parsers::withstands;

const TABLE: &str = "\
Host,Rack,U,Chassis S/N,GPU0 SN,GPU1 SN,NVMe serials,Weight
gpu01,R7,12,S901234X,1654923001234,1654923001235,\"S64H001, S64H002\",130
gpu02,R7,20,S901235X,1654923001236,1654923001237,S64H003,130
";
const EXPECTED: &str = "gpu01 R7 12 S901234X gpu=1654923001234 gpu=1654923001235 drive=S64H001 drive=S64H002; \
                        gpu02 R7 20 S901235X gpu=1654923001236 gpu=1654923001237 drive=S64H003";

fn read(bytes: impl Into<Vec<u8>>) -> Result<String, String> {
    let spelt = |entry: &Entry| {
        let texts = [&entry.host, &entry.rack, &entry.position].into_iter().flatten().chain(&entry.serials).cloned();
        let parts = entry.parts.iter().map(|part| {
            format!("{}={}", part.kind.map_or("other".into(), |kind| kind.noun().to_lowercase()), part.serial)
        });
        Vec::from_iter(texts.chain(parts)).join(" ")
    };
    Ok(Vec::from_iter(Manifest::parse(bytes.into())?.entries.iter().map(spelt)).join("; "))
}

/// A workbook with a cover sheet, and the table below a title. What looks like a number is stored as one.
fn workbook(table: &str) -> Vec<u8> {
    let mut workbook = Workbook::new();
    workbook.add_worksheet().write(0, 0, "Packing list for order 4471").unwrap();
    let sheet = workbook.add_worksheet();
    sheet.merge_range(0, 1, 0, 5, "Shipment of servers", &Default::default()).unwrap();
    let mut rows = csv::ReaderBuilder::new().has_headers(false).from_reader(table.as_bytes());
    for (row, record) in (3..).zip(rows.records()) {
        for (column, text) in (1..).zip(&record.unwrap()) {
            match text.parse::<f64>() {
                Ok(number) => sheet.write(row, column, number),
                Err(_) => sheet.write(row, column, text),
            }
            .unwrap();
        }
    }
    workbook.save_to_buffer().unwrap()
}

#[test]
fn a_table_reads_alike_however_it_was_saved() {
    let wide =
        Vec::from_iter(format!("\u{feff}{}", TABLE.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes));
    for (index, saved) in [
        TABLE.into(),
        TABLE.replace(',', ";").replace('\n', "\r\n;;;\r\n").into(),
        format!("sep=,\nPacking list, order 4471\nShipped to:,Hall 2\n\n{TABLE}Total,2\n").into(),
        TABLE.replace("Host", " HOST NAME ").replace("Chassis S/N", "systemSerialNumber").replace(" SN", "").into(),
        TABLE
            .replace("1654923001234", "\"=\"\"1654923001234\"\"\"")
            .replace("1654923001236", "\"1,654,923,001,236\"")
            .into(),
        TABLE.replace("gpu02", &format!("{}\ngpu02", TABLE.lines().next().unwrap())).into(),
        format!("```\n{}```\n", TABLE.replace("gpu01", "---,---\ngpu01")).into(),
        wide,
        workbook(TABLE),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(read(saved).as_deref(), Ok(EXPECTED), "form {index}");
    }
    assert_eq!(
        Manifest::parse(TABLE.into()).unwrap().notes,
        ["These columns of the manifest were not compared: \"Weight\"."]
    );
}

#[test]
fn a_table_may_have_a_row_for_each_part_and_name_its_node_only_once() {
    let table = "Server,Component,Serial number\nn1,Chassis,C1\n,GPU,G1\n,System memory,M1\n,CPU,P1\nn2,Chassis,C2\nn2,PSU,N/A\n";
    assert_eq!(read(table).unwrap(), "n1 C1 gpu=G1 dimm=M1 other=P1; n2 C2");
}

#[test]
fn a_plain_list_may_have_a_header_slurm_s_form_and_serial_numbers_with_a_slash() {
    for (list, expected) in [
        ("Hostname\nn[1-2]\n", "n1; n2"),
        ("node\nn1\n", "n1"),
        ("NodeName=n1 CPUs=8\nCN/0123/A\n", "n1; CN/0123/A"),
        ("node1\nnode2 # the server on top\n", "node1; node2"),
    ] {
        assert_eq!(read(list).as_deref(), Ok(expected), "{list}");
    }
}

#[test]
fn what_is_ambiguous_or_damaged_is_refused_with_its_cause() {
    for (table, cause) in [
        (TABLE.replace("Weight", "Serial"), "the column \"Serial\" is ambiguous beside \"Chassis S/N\""),
        (TABLE.replace("Weight", "FQDN"), "the columns \"Host\" and \"FQDN\" are ambiguous"),
        ("Host,Serial\nn1,A1\nn1,B2\n".into(), "row 3: the column \"Serial\" is ambiguous"),
        (TABLE.replace("1654923001236", "1.65492E+12"), "row 3: in the column \"GPU0 SN\""),
        (TABLE.replace("S901235X", "S901234X"), "gpu01 and gpu02 have the same serial number"),
        (TABLE.replace("\"S64H001, S64H002\"", "S64H001,S64H002"), "row 2: it has more cells than the header"),
        (TABLE.lines().next().unwrap().into(), "it names no node"),
        (format!("Host,Rack\n{},R1\n", "n".repeat(300)), "longer than 255 bytes"),
        ("Host,Rack\n".to_owned() + &"n[1-16000],R1\n".repeat(1000), "more than"),
    ] {
        assert!(read(table.clone()).unwrap_err().contains(cause), "{cause}: {:?}", read(table));
    }
    // A spreadsheet keeps only 15 digits of a number.
    assert!(read(workbook(&TABLE.replace("1654923001236", "16549230012361234"))).unwrap_err().contains("\"GPU0 SN\""));
    assert!(read(&workbook(TABLE)[..2000]).unwrap_err().contains("cannot be read as an .xlsx workbook"));
    assert!(read(b"\xd0\xcf\x11\xe0").unwrap_err().contains("old .xls"));
}

#[test]
fn damage_causes_no_panic() {
    for sample in [TABLE.into(), workbook(TABLE)] {
        withstands(sample, |bytes, _| Manifest::parse(bytes.into()).is_ok());
    }
}
