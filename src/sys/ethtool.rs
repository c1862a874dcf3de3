//! The generic netlink family `ethtool`, from `linux/genetlink.h` and `linux/ethtool_netlink.h`.

use super::declare::constants;

constants! {
    pub const NLM_F_REQUEST: u16 = 1;
    pub const NLMSG_ERROR: u16 = 2;
    pub const NLA_F_NESTED: u16 = 0x8000;
    pub const GENL_ID_CTRL: u16 = 0x10;
    pub const CTRL_CMD_GETFAMILY: u8 = 3;
    pub const CTRL_ATTR_FAMILY_ID: u16 = 1;
    pub const CTRL_ATTR_FAMILY_NAME: u16 = 2;

    pub const ETHTOOL_GENL_VERSION: u8 = 1;
    pub const ETHTOOL_MSG_FEC_GET: u8 = 29;
    pub const ETHTOOL_MSG_MODULE_EEPROM_GET: u8 = 31;
    pub const ETHTOOL_A_HEADER_DEV_NAME: u16 = 2;
    pub const ETHTOOL_A_HEADER_FLAGS: u16 = 3;
    pub const ETHTOOL_FLAG_STATS: u32 = 4;

    pub const ETHTOOL_A_FEC_HEADER: u16 = 1;
    pub const ETHTOOL_A_FEC_STATS: u16 = 5;
    pub const ETHTOOL_A_FEC_STAT_UNCORR: u16 = 3;
    pub const ETHTOOL_A_FEC_STAT_CORR_BITS: u16 = 4;

    pub const ETHTOOL_A_MODULE_EEPROM_HEADER: u16 = 1;
    pub const ETHTOOL_A_MODULE_EEPROM_OFFSET: u16 = 2;
    pub const ETHTOOL_A_MODULE_EEPROM_LENGTH: u16 = 3;
    pub const ETHTOOL_A_MODULE_EEPROM_PAGE: u16 = 4;
    pub const ETHTOOL_A_MODULE_EEPROM_I2C_ADDRESS: u16 = 6;
    pub const ETHTOOL_A_MODULE_EEPROM_DATA: u16 = 7;
}

#[cfg(test)]
mod tests {
    use crate::sys::header_check::HeaderCheck;

    #[test]
    #[ignore = "needs the makers' headers"]
    fn headers_agree_with_our_ethtool() {
        let mut check = HeaderCheck::new(&["linux/genetlink.h", "linux/ethtool_netlink.h"]);
        super::check_constants(&mut check);
        check.assert_compiles();
    }
}
