//! `qualify logs`, and what the kernel's log means for a run.

use std::fs;
use std::process::Command;

use crate::outcome::{Outcome, run};

const XID_48: &str = "[ 12.500000] NVRM: Xid (PCI:0000:3b:00): 48, pid=1, An uncorrectable double bit error\n";
const BOOT: &str = "[  0.000000] Linux version 6.8.0\n";

fn logs(content: impl AsRef<[u8]>, options: &[&str]) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    run(Command::new(env!("CARGO_BIN_EXE_qualify")).arg("logs").arg(file.path()).args(options))
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let plain = format!("{BOOT}{XID_48}");
    let expected = logs(&plain, &["--json"]).exits(1).json();
    assert_eq!(expected[0]["part"], "gpu:0000:3b:00.0");
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    for saved in [
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        windows.into(),
        plain.replace('\n', "\r").into(),
        plain.replace("NVRM: ", "\x1b[33mNVRM: \x1b[0m").into(),
    ] {
        assert_eq!(logs(saved, &["--json"]).exits(1).json(), expected);
    }
}

#[test]
fn a_file_that_is_no_log_is_never_clean() {
    // Compressed data holds scraps of a long log, and the whole of a short one.
    for log in [&XID_48.repeat(100), BOOT] {
        logs(zstd::encode_all(log.as_bytes(), 3).unwrap(), &[]).exits(2).says("not text");
    }
    logs(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", &[]).exits(2).says("not text");
    logs(utf16(XID_48, u16::to_le_bytes), &[]).exits(2).says("UTF-16 without a byte-order mark");
    logs([BOOT.repeat(9).as_bytes(), &utf16(XID_48, u16::to_le_bytes)].concat(), &[]).exits(3).says("not text");
    logs("ssh: connect to host node1 port 22: Connection refused\n", &[]).exits(3).says("not-a-log");
}

#[test]
fn the_verdict_blames_hardware_only_for_what_is_the_hardwares() {
    for (line, exit, verdict) in [
        (XID_48, 1, "there are hardware errors"),
        ("nvidia: probe of 0000:9a:00.0 failed with error -1", 1, "of the hardware or of its set-up"),
        ("INFO: task python3:77 blocked for more than 120 seconds.", 0, "there are warnings"),
        ("Oct  1 10:00:00 node1 sudo[990]: COMMAND=/usr/bin/grep NVRM: GPU has fallen off the bus", 0, "no error"),
    ] {
        logs(format!("{BOOT}{line}"), &[]).exits(exit).says(verdict);
    }
}
