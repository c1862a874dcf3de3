//! Two questions to a network driver, through the netlink family `ethtool`: a module's memory, and FEC's counters.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::Root;
use crate::sys::ethtool::*;

/// Netlink's header, and then that of generic netlink.
const HEADER_BYTES: usize = 16 + 4;
const LONGEST_REPLY_BYTES: usize = 16 << 10;
const MODULE_I2C_ADDRESS: u8 = 0x50;

/// What forward error correction has counted on a link. A driver may lack either count.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FecCounts {
    pub corrected_bits: Option<u64>,
    pub uncorrectable_blocks: Option<u64>,
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The value of the first attribute of this kind.
fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[length_0, length_1, kind_0, kind_1] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([length_0, length_1]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([kind_0, kind_1]) & !NLA_F_NESTED == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

fn garbled() -> io::Error {
    io::Error::other("the kernel's answer makes no sense")
}

/// Sends one request to the kernel, and returns the attributes of its reply.
fn exchange(socket: &OwnedFd, family: u16, command: u8, attributes: &[u8]) -> io::Result<Vec<u8>> {
    let mut request = ((HEADER_BYTES + attributes.len()) as u32).to_ne_bytes().to_vec();
    request.extend([family, NLM_F_REQUEST].iter().flat_map(|field| field.to_ne_bytes()));
    // The sequence number and the port, which one request at a time does not need.
    request.extend([0; 8]);
    request.extend([command, ETHTOOL_GENL_VERSION, 0, 0]);
    request.extend(attributes);
    rustix::net::send(socket, &request, SendFlags::empty())?;

    let mut reply = vec![0; LONGEST_REPLY_BYTES];
    let (length, _) = rustix::net::recv(socket, &mut reply[..], RecvFlags::empty())?;
    let (header, attributes) = reply[..length].split_first_chunk::<HEADER_BYTES>().ok_or_else(garbled)?;
    if header[4..6] == NLMSG_ERROR.to_ne_bytes() {
        let error = i32::from_ne_bytes([header[16], header[17], header[18], header[19]]);
        return Err(io::Error::from_raw_os_error(error.saturating_neg()));
    }
    Ok(attributes.into())
}

/// Asks ethtool, and returns one attribute of its reply.
fn ask(command: u8, attributes: &[Vec<u8>], wanted: u16) -> io::Result<Vec<u8>> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::GENERIC),
    )?;
    let family = exchange(&socket, GENL_ID_CTRL, CTRL_CMD_GETFAMILY, &attribute(CTRL_ATTR_FAMILY_NAME, b"ethtool\0"))?;
    let id = find(&family, CTRL_ATTR_FAMILY_ID).and_then(<[u8]>::first_chunk).ok_or_else(garbled)?;
    let reply = exchange(&socket, u16::from_ne_bytes(*id), command, &attributes.concat())?;
    find(&reply, wanted).map(Vec::from).ok_or(io::ErrorKind::Unsupported.into())
}

fn header(kind: u16, interface: &str, flags: u32) -> Vec<u8> {
    let name = attribute(ETHTOOL_A_HEADER_DEV_NAME, format!("{interface}\0").as_bytes());
    attribute(kind | NLA_F_NESTED, &[name, attribute(ETHTOOL_A_HEADER_FLAGS, &flags.to_ne_bytes())].concat())
}

impl FecCounts {
    /// Each count is an array, with the total ahead of the lanes.
    fn parse(attributes: &[u8]) -> Self {
        let total = |kind| Some(u64::from_ne_bytes(*find(attributes, kind)?.first_chunk()?));
        Self {
            corrected_bits: total(ETHTOOL_A_FEC_STAT_CORR_BITS),
            uncorrectable_blocks: total(ETHTOOL_A_FEC_STAT_UNCORR),
        }
    }
}

impl Root {
    /// Reads from the module in an interface's cage. Offsets under 128 are the same on every page.
    pub(super) fn module_memory(&self, interface: &str, page: u8, offset: u32, length: u32) -> io::Result<Vec<u8>> {
        let attributes = [
            header(ETHTOOL_A_MODULE_EEPROM_HEADER, interface, 0),
            attribute(ETHTOOL_A_MODULE_EEPROM_OFFSET, &offset.to_ne_bytes()),
            attribute(ETHTOOL_A_MODULE_EEPROM_LENGTH, &length.to_ne_bytes()),
            attribute(ETHTOOL_A_MODULE_EEPROM_PAGE, &[page]),
            attribute(ETHTOOL_A_MODULE_EEPROM_I2C_ADDRESS, &[MODULE_I2C_ADDRESS]),
        ];
        let name = format!("{interface}/module/{page:02x}-{offset}");
        self.reply(&name, move || ask(ETHTOOL_MSG_MODULE_EEPROM_GET, &attributes, ETHTOOL_A_MODULE_EEPROM_DATA))
    }

    pub fn fec_counts(&self, interface: &str) -> io::Result<FecCounts> {
        let attributes = [header(ETHTOOL_A_FEC_HEADER, interface, ETHTOOL_FLAG_STATS)];
        let counts = move || ask(ETHTOOL_MSG_FEC_GET, &attributes, ETHTOOL_A_FEC_STATS);
        Ok(FecCounts::parse(&self.reply(&format!("{interface}/fec"), counts)?))
    }
}

/// What the kernel would answer for these counts.
#[cfg(test)]
pub fn fec_reply(corrected_bits: u64, uncorrectable_blocks: u64) -> Vec<u8> {
    let counts = [(ETHTOOL_A_FEC_STAT_UNCORR, uncorrectable_blocks), (ETHTOOL_A_FEC_STAT_CORR_BITS, corrected_bits)];
    counts.iter().flat_map(|(kind, total)| attribute(*kind, &[total.to_ne_bytes(), [9; 8]].concat())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_understands_both_requests() {
        // It refuses a malformed request with EINVAL, before it finds that loopback has neither a module nor FEC.
        let root = Root::live();
        for error in [root.module_memory("lo", 0x11, 154, 16).unwrap_err(), root.fec_counts("lo").unwrap_err()] {
            assert!([io::ErrorKind::Unsupported, io::ErrorKind::PermissionDenied].contains(&error.kind()), "{error}");
        }
        assert_eq!(root.fec_counts("no-such-port").unwrap_err().raw_os_error(), Some(libc::ENODEV));
    }

    #[test]
    fn totals_are_taken_from_their_arrays_and_damage_is_withstood() {
        let counts = FecCounts::parse(&fec_reply(700, 2));
        assert_eq!(counts, FecCounts { corrected_bits: Some(700), uncorrectable_blocks: Some(2) });
        crate::tests::withstands(fec_reply(700, 2), |bytes, _| FecCounts::parse(bytes) == counts);
    }
}
