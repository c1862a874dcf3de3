//! One command and its reply, through the kernel's IPMI device.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::client::{Command, Transport};
use super::{Error, Result};
use crate::sys::ipmi::*;

const PATH: &str = "/dev/ipmi0";
/// The kernel gives a BMC about as long before it answers in its place.
const REPLY_TIME: Duration = Duration::from_secs(5);

pub(super) struct Device {
    file: File,
    /// The id of the last request. It tells that request's reply from a late one to an earlier request.
    last_id: libc::c_long,
}

fn failed(cause: impl Into<io::Error>) -> Error {
    Error::Device(cause.into().to_string())
}

impl Device {
    pub fn open() -> Result<Self> {
        match File::options().read(true).write(true).open(PATH) {
            Ok(file) => Ok(Self { file, last_id: 0 }),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Err(Error::NoDevice),
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Err(Error::Forbidden),
            Err(cause) => Err(failed(cause)),
        }
    }

    #[allow(unsafe_code)]
    fn send(&mut self, command: Command, lun: u8, data: &[u8]) -> Result<()> {
        self.last_id += 1;
        let mut address =
            ipmi_system_interface_addr { addr_type: IPMI_SYSTEM_INTERFACE_ADDR_TYPE, channel: IPMI_BMC_CHANNEL, lun };
        let mut data = data.to_vec();
        let (netfn, cmd) = command.code();
        let request = ipmi_req {
            addr: (&raw mut address).cast(),
            addr_len: size_of_val(&address) as u32,
            msgid: self.last_id,
            msg: ipmi_msg { netfn, cmd, data_len: data.len() as u16, data: data.as_mut_ptr() },
        };
        // SAFETY: the request points at two locals of the lengths that it states, which the kernel only copies.
        let status = unsafe { libc::ioctl(self.file.as_raw_fd(), IPMICTL_SEND_COMMAND as _, &request) };
        if status < 0 { Err(failed(io::Error::last_os_error())) } else { Ok(()) }
    }

    /// Takes the next message off the queue. Returns `None` unless it is the reply to the last request.
    #[allow(unsafe_code)]
    fn receive(&self) -> Result<Option<Vec<u8>>> {
        let mut address = ipmi_addr::default();
        let mut data = vec![0; IPMI_MAX_MSG_LENGTH.into()];
        let mut message = ipmi_recv {
            recv_type: 0,
            addr: (&raw mut address).cast(),
            addr_len: size_of_val(&address) as u32,
            msgid: 0,
            msg: ipmi_msg { netfn: 0, cmd: 0, data_len: IPMI_MAX_MSG_LENGTH, data: data.as_mut_ptr() },
        };
        // SAFETY: the message points at two locals of the lengths that it states, and the kernel writes no further.
        if unsafe { libc::ioctl(self.file.as_raw_fd(), IPMICTL_RECEIVE_MSG_TRUNC as _, &mut message) } < 0 {
            let cause = io::Error::last_os_error();
            return if cause.kind() == ErrorKind::WouldBlock { Ok(None) } else { Err(failed(cause)) };
        }
        data.truncate(message.msg.data_len.into());
        Ok((message.recv_type == IPMI_RESPONSE_RECV_TYPE && message.msgid == self.last_id).then_some(data))
    }
}

impl Transport for Device {
    fn exchange(&mut self, command: Command, lun: u8, data: &[u8]) -> Result<Vec<u8>> {
        self.send(command, lun, data)?;
        let sent_at = Instant::now();
        loop {
            let left = REPLY_TIME.saturating_sub(sent_at.elapsed());
            let left_for_poll = Timespec::try_from(left).expect("it is a few seconds");
            match rustix::event::poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&left_for_poll)) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(failed(cause)),
            }
            match self.receive()? {
                Some(reply) => return Ok(reply),
                None if left.is_zero() => return Err(Error::Silent),
                None => {}
            }
        }
    }
}
