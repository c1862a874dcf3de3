//! The kernel's NVMe device, from `linux/nvme_ioctl.h`.

#![allow(non_camel_case_types)]

use super::declare::constants;

constants! {
    pub const NVME_IOCTL_ADMIN_CMD: u32 = 0xc048_4e41;
}

#[repr(C)]
#[derive(Default)]
pub struct nvme_passthru_cmd {
    pub opcode: u8,
    pub flags: u8,
    pub rsvd1: u16,
    pub nsid: u32,
    pub cdw2: u32,
    pub cdw3: u32,
    pub metadata: u64,
    pub addr: u64,
    pub metadata_len: u32,
    pub data_len: u32,
    pub cdw10: u32,
    pub cdw11: u32,
    pub cdw12: u32,
    pub cdw13: u32,
    pub cdw14: u32,
    pub cdw15: u32,
    pub timeout_ms: u32,
    pub result: u32,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::header_check::{HeaderCheck, check_struct};

    #[test]
    #[ignore = "needs the makers' headers"]
    fn headers_agree_with_our_nvme() {
        let mut check = HeaderCheck::new(&["sys/ioctl.h", "linux/nvme_ioctl.h"]);
        check_constants(&mut check);
        check_struct!(check, nvme_passthru_cmd { opcode, nsid, addr, data_len, cdw10, timeout_ms, result });
        check.assert_compiles();
    }
}
