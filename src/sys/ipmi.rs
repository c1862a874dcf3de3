//! The kernel's IPMI device, from `linux/ipmi.h`.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_long, c_short, c_uint};

use super::declare::constants;

constants! {
    pub const IPMICTL_SEND_COMMAND: u32 = 0x8028_690d;
    pub const IPMICTL_RECEIVE_MSG_TRUNC: u32 = 0xc030_690b;
    pub const IPMI_SYSTEM_INTERFACE_ADDR_TYPE: c_int = 0x0c;
    pub const IPMI_BMC_CHANNEL: c_short = 0x0f;
    pub const IPMI_RESPONSE_RECV_TYPE: c_int = 1;
    pub const IPMI_MAX_MSG_LENGTH: u16 = 272;
}

#[repr(C)]
pub struct ipmi_system_interface_addr {
    pub addr_type: c_int,
    pub channel: c_short,
    pub lun: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct ipmi_addr {
    pub addr_type: c_int,
    pub channel: c_short,
    pub data: [u8; 32],
}

#[repr(C)]
pub struct ipmi_msg {
    pub netfn: u8,
    pub cmd: u8,
    pub data_len: u16,
    pub data: *mut u8,
}

#[repr(C)]
pub struct ipmi_req {
    pub addr: *mut u8,
    pub addr_len: c_uint,
    pub msgid: c_long,
    pub msg: ipmi_msg,
}

#[repr(C)]
pub struct ipmi_recv {
    pub recv_type: c_int,
    pub addr: *mut u8,
    pub addr_len: c_uint,
    pub msgid: c_long,
    pub msg: ipmi_msg,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::header_check::{HeaderCheck, check_struct};

    #[test]
    #[ignore = "needs the makers' headers"]
    fn headers_agree_with_our_ipmi() {
        let mut check = HeaderCheck::new(&["sys/ioctl.h", "linux/ipmi.h"]);
        check_constants(&mut check);
        check_struct!(check, ipmi_system_interface_addr { addr_type, channel, lun });
        check_struct!(check, ipmi_addr { addr_type, channel, data });
        check_struct!(check, ipmi_msg { netfn, cmd, data_len, data });
        check_struct!(check, ipmi_req { addr, addr_len, msgid, msg });
        check_struct!(check, ipmi_recv { recv_type, addr, addr_len, msgid, msg });
        check.assert_compiles();
    }
}
