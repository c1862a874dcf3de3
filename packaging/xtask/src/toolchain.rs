//! Installs the pinned compilers under target/.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{run, target_dir, workspace};

pub struct Toolchain(pub PathBuf);

impl Toolchain {
    /// One of the GNU tools that target glibc 2.17.
    pub fn gnu(&self, tool: &str) -> PathBuf {
        self.0.join(format!("bin/x86_64-conda-linux-gnu-{tool}"))
    }
}

pub fn fetch() -> Result<Toolchain> {
    let (prefix, pins) =
        (target_dir().join("toolchain"), fs::read_to_string(workspace().join("bundles/toolchain.txt"))?);
    let stamp = prefix.join("installed.txt");
    if fs::read_to_string(&stamp).is_ok_and(|installed| installed == pins) {
        return Ok(Toolchain(prefix));
    }
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    let packages = pins.lines().filter(|line| !line.starts_with('#'));
    run(Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
        .arg(&prefix)
        .args(packages))
    .context("the toolchain could not be installed; it comes from conda-forge, through micromamba on the PATH")?;
    // nvcc looks for its code generator here.
    std::os::unix::fs::symlink("../../nvvm", prefix.join("targets/x86_64-linux/nvvm"))?;
    fs::write(stamp, pins)?;
    Ok(Toolchain(prefix))
}
