//! The Xids that the NVIDIA driver writes to the kernel log while a run goes on.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};

use rustix::fs::{Mode, OFlags};

use super::{PciAddress, Root};

/// A read of /dev/kmsg returns one record, and fails if the buffer is smaller than it.
const RECORD_BYTES: usize = 8192;

pub struct KernelLog {
    file: File,
    partial_line: Vec<u8>,
    /// Records were overwritten before they were read, or could not be read.
    pub has_gap: bool,
}

/// From a line like `NVRM: Xid (PCI:0000:9b:00): 119, pid=...`.
fn xid(line: &str) -> Option<(PciAddress, u64)> {
    let (_, rest) = line.split_once("NVRM: Xid (")?;
    let (address, rest) = rest.split_once("): ")?;
    let number = rest.split(|letter: char| !letter.is_ascii_digit()).next()?;
    Some((address.trim_start_matches("PCI:").split(' ').next()?.parse().ok()?, number.parse().ok()?))
}

impl KernelLog {
    /// Starts at the end of the log. `None` if this user may not read it.
    pub fn follow(root: &Root) -> Option<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::open(root.path("dev/kmsg"), flags, Mode::empty()).ok()?);
        file.seek(SeekFrom::End(0)).ok()?;
        Some(Self { file, partial_line: Vec::new(), has_gap: false })
    }

    pub fn new_xids(&mut self) -> Vec<(PciAddress, u64)> {
        let (mut xids, mut record) = (Vec::new(), [0; RECORD_BYTES]);
        // Bounded, so that a flood of messages cannot hold up the deadlines.
        for _ in 0..10_000 {
            match self.file.read(&mut record) {
                Ok(0) => break,
                Ok(bytes) => self.partial_line.extend(&record[..bytes]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break,
                Err(_) => {
                    self.has_gap = true;
                    break;
                }
            }
            let whole = self.partial_line.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            xids.extend(String::from_utf8_lossy(&self.partial_line[..whole]).lines().filter_map(xid));
            self.partial_line.drain(..whole);
        }
        xids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn xids_in(name: &str) -> Vec<(String, u64)> {
        let corpus = std::env::var("QUALIFY_CORPUS").expect("QUALIFY_CORPUS names the corpus folder");
        let text = std::fs::read_to_string(format!("{corpus}/kernel-logs/{name}")).unwrap();
        text.lines().filter_map(xid).map(|(pci, number)| (pci.to_string(), number)).collect()
    }

    #[test]
    #[ignore = "needs corpus"]
    fn corpus_logs_give_their_xids_and_no_others() {
        assert_eq!(xids_in("dmesg-ctime-xid119.log"), vec![("0000:9b:00.0".to_owned(), 119); 5]);
        assert!(xids_in("sxid-20034-with-xid79.log").contains(&("0000:91:00.0".to_owned(), 79)));
        assert_eq!(xids_in("kmsg-raw.log"), []);
    }
}
