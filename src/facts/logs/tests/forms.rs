//! Who wrote a line, and what becomes of text that is not plain.

use super::{scan, summary};
use crate::facts::logs::Scanner;

const XID: &str = "NVRM: Xid (PCI:0000:3b:00): 48, pid='<unknown>', name=grep , An uncorrectable double bit error";
const FOUND: &str = "xid 48 gpu:0000:3b:00.0 Fail";

/// The events of a whole file, and whether it is binary.
fn of_file(bytes: &[u8]) -> (String, bool) {
    let mut scanner = Scanner::default();
    scanner.feed(bytes);
    scanner.finish_file();
    let titles = Vec::from_iter(scanner.take_events().iter().map(|event| event.title()));
    (titles.join("; "), scanner.is_binary())
}

#[test]
fn a_line_that_only_quotes_a_fault_is_none() {
    for quote in [
        "Oct  1 10:00:00 node1 sudo:    admin : TTY=pts/0 ; COMMAND=/usr/bin/grep XID",
        "Oct  1 10:00:00 node1 root: XID",
        "Oct  1 10:00:00 amdgpu-nvme1 gpud[12]: matched kernel: [ 12.5] XID",
        "2026-01-07T10:02:10.123456+00:00 node1 node-problem-detector: XID",
        "Wed 2026-01-07 10:02:10 UTC node1 bash[77]: XID",
        "[   12.345678] node1 dcgm-exporter[77]: XID",
        "1704636055.456000 node1 dcgm-exporter[77]: XID",
        "[   12.345678] systemd[1]: XID",
        "30,7,206764307,-;XID",
        "12,7,206764307,-;gpud[12]: XID",
        "<86>1 2026-01-07T10:02:10Z node1 sudo 990 - - XID",
        "daemon:notice: [   12.345678] XID",
        "[   12.345678] audit: type=1309 audit(1704636055.456:2): argc=2 a0=\"grep\" a1=\"XID\"",
        "type=EXECVE msg=audit(1704636055.456:2): argc=2 a1=XID",
        "  501  2026-01-07 10:02:10 dmesg | grep XID",
        "root@node1:~# echo 'Oct  1 10:00:00 node1 kernel: XID'",
        "I0107 10:02:10.123456       1 log_monitor.go:160] New status generated: XID",
        "2026-01-07T10:02:10.123456789Z stdout F kernel: XID",
        r#"{"log":"XID\n","stream":"stdout"}"#,
        r#"{"SYSLOG_IDENTIFIER":"sudo","MESSAGE":"XID"}"#,
    ] {
        assert_eq!(summary(&quote.replace("XID", XID)), "", "{quote}");
    }
}

#[test]
fn a_fault_that_root_has_planted_in_kmsg_is_found_in_every_form() {
    for planted in ["12,7,206764307,-;XID", "<12>[   12.345678] XID", "user  :notice: [   12.345678] XID"] {
        assert_eq!(summary(&planted.replace("XID", XID)), FOUND, "{planted}");
    }
}

#[test]
fn json_hides_no_message() {
    let other = "NVRM: Xid (PCI:0000:3b:00): 13, x";
    for json in [
        r#"[{"SYSLOG_IDENTIFIER":"kernel","MESSAGE":"OTHER"},{"SYSLOG_IDENTIFIER":"sudo","MESSAGE":"XID"},{"MESSAGE":"XID"}]"#,
        r#"{"stdout": "[ 1.5] OTHER\n[ 2.5] XID\n"}"#,
        "{\n   \"dmesg\": [\n      {\n         \"msg\": \"OTHER\"\n      },{\n         \"msg\": \"XID\"\n      }\n]}",
    ] {
        let text = json.replace("XID", XID).replace("OTHER", other);
        assert_eq!(summary(&text), format!("xid 13 gpu:0000:3b:00.0 Warn; {FOUND}"), "{json}");
    }
}

#[test]
fn colour_codes_and_zeros_hide_no_message() {
    let coloured = XID.replace("NVRM: ", "\x1b[32m[ 12.5] \x1b[0m\x1b[33mNVRM: \x1b[0m\x1b[01;31m\x1b[K");
    assert_eq!(scan(&coloured)[0].text, format!("[ 12.5] {XID}"));
    let after_a_crash = format!("Oct  1 10:00:00 node1 cron[7]: half a li{}{XID}\n", "\0".repeat(5000));
    assert_eq!(summary(&after_a_crash), FOUND);
}

#[test]
fn every_line_end_counts_once() {
    for end in ["\n", "\r\n", "\r"] {
        // The padding moves the line ends across the pieces in which the text is fed.
        for padding in 55..65 {
            let events = scan(&[&"x".repeat(padding), "", XID, XID].join(end));
            assert_eq!(Vec::from_iter(events.iter().map(|event| event.line)), [3, 4], "{end:?}");
        }
    }
}

#[test]
fn an_overlong_line_is_read_and_is_a_gap() {
    assert_eq!(summary(&format!("{XID} {}", "x".repeat(9000))), format!("{FOUND}; gap overlong node Warn"));
    assert_eq!(of_file(format!("[ 1.5] {}", "x".repeat(1 << 20)).as_bytes()).0, "gap overlong");
    assert_eq!(summary(&format!("Oct  1 10:00:00 node1 agent[7]: {XID} {}", "x".repeat(9000))), "");
}

#[test]
fn a_file_is_clean_only_if_a_line_of_it_is_a_logs() {
    for log in [
        "6,0,0,-;boot",
        "[    0.000000] anything",
        "[  +0.000003] anything",
        "node1: [    0.000000] anything",
        "kernel: anything",
        "Linux version 6.8.0",
        "e1000 0000:00:03.0 eth0: anything",
        "11月 15 14:15:47 node1 systemd[1]: anything",
        "[Feb 25 2025 13:59:45] [INFO] [tid 1808] multicast group 0 is freed.",
        r#"{"__REALTIME_TIMESTAMP":"1704636055456000","MESSAGE":"anything"}"#,
    ] {
        assert_eq!(of_file(log.as_bytes()), (String::new(), false), "{log}");
    }
    for other in [
        "ssh: connect to host node1 port 22: Connection refused",
        "bash: line 1: dmesg: command not found",
        "dmesg: command not found",
        "[sudo] password for admin: \nsudo: a password is required",
        "Wed Dec 30 09:25:50 2026\n| NVIDIA-SMI 570.86.15 |",
        "Last login: Wed Dec 30 09:25:50 2026 from 10.0.0.1",
        "0000:18:00.0 3D controller: NVIDIA Corporation GH100",
        "-- Logs begin at Wed 2026-01-07 10:02:10 UTC, end at Wed 2026-01-07 10:02:11 UTC. --",
    ] {
        assert_eq!(of_file(other.as_bytes()), ("gap not-a-log".into(), false), "{other}");
    }
    assert_eq!(of_file(b" \n\n").0, "gap empty");
    assert_eq!(of_file(b"No journal files were opened due to insufficient permissions.").0, "gap unreadable");
}

#[test]
fn what_is_not_text_is_never_clean() {
    let unmarked_utf16 = Vec::from_iter(XID.encode_utf16().flat_map(u16::to_le_bytes));
    assert!(of_file(&unmarked_utf16).1);
    assert_eq!(of_file(&[b"[ 1.5] plain\n".repeat(9), unmarked_utf16].concat()), ("gap not-text".into(), false));
}
