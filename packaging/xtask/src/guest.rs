//! Fetches the kernel that the tests boot in QEMU. Debian's has soft RoCE.

use std::process::Command;

use anyhow::Result;

use crate::{empty_folder, run, target_dir};

/// The programs that the guest and its tests need, each with its Debian package.
pub const PROGRAMS: [(&str, &str); 6] = [
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("busybox", "busybox-static"),
    ("rdma", "iproute2"),
    ("modprobe", "kmod"),
    ("mkfs.ext4", "e2fsprogs"),
    ("cpio", "cpio"),
];

/// Unpacks it under target/guest, and installs nothing.
pub fn fetch_kernel() -> Result<()> {
    let (folder, unfinished) = (target_dir().join("guest"), target_dir().join(".guest"));
    if folder.is_dir() {
        return Ok(());
    }
    empty_folder(&unfinished)?;
    let script = r#"apt-get download "$(apt-cache depends linux-image-amd64 | sed -n 's/ *Depends: //p')"
        dpkg-deb --fsys-tarfile ./*.deb | tar -x --exclude='*/drivers/gpu' --exclude='*/drivers/media' --exclude='*/sound'
        rm ./*.deb && mv boot/vmlinuz-* kernel && depmod --basedir . "$(ls lib/modules)""#;
    run(Command::new("sh").args(["-ec", script]).current_dir(&unfinished))?;
    Ok(std::fs::rename(unfinished, folder)?)
}
