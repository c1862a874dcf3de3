//! Builds the OFI NCCL plugin, whose bindings need libfabric's headers and libclang.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::image::{TARGET, old_glibc_flags, target_cargo};
use crate::toolchain::Toolchain;
use crate::{empty_folder, packs, run, target_dir};

/// What NCCL, RCCL and NGC containers look for. The first is the library's own name.
const NAMES: [&str; 7] = [
    "libnccl-net-ofi.so",
    "libnccl-net.so",
    "libnccl-net-aws-ofi.so",
    "librccl-net.so",
    "libnccl-tuner-ofi.so",
    "libnccl-tuner-aws-ofi.so",
    "libnccl-ofi-tuner.so",
];

/// A cargo command for the plugin's package. All of them share one build of the bindings.
pub fn cargo(toolchain: &Toolchain, command: &str) -> Result<Command> {
    let headers = packs::packages("headers")?.pop().context("bundles/packs.txt has no headers")?.folder;
    let (prefix, description) = (headers.display(), headers.join("libfabric.pc"));
    if !description.exists() {
        let flags = format!("Cflags: -I{prefix}/include\nLibs: -L{prefix}/lib -lfabric");
        fs::write(description, format!("Name: libfabric\nDescription:\nVersion: 1\n{flags}\n"))?;
    }
    let ask = |what: &str| -> Result<String> {
        Ok(String::from_utf8(Command::new(toolchain.gnu("gcc")).arg(what).output()?.stdout)?.trim().to_owned())
    };
    let includes = format!("'--sysroot={}' '-isystem{}'", ask("-print-sysroot")?, ask("-print-file-name=include")?);
    let mut cargo = target_cargo(toolchain, command)?;
    cargo
        .args(["--package", "nccl-net-ofi"])
        .env("PKG_CONFIG", toolchain.0.join("bin/pkg-config"))
        .env("PKG_CONFIG_PATH", &headers)
        .env("LIBCLANG_PATH", toolchain.0.join("lib"))
        .env("BINDGEN_EXTRA_CLANG_ARGS", includes);
    Ok(cargo)
}

/// Fills the folder `ofi` under `staging`.
pub fn build(toolchain: &Toolchain, staging: &Path) -> Result<PathBuf> {
    // Its thread may still be running when NCCL unloads it, so it is never unmapped.
    let own = [format!("-Clink-arg=-Wl,-soname,{}", NAMES[0]), "-Clink-arg=-Wl,-z,nodelete".into()];
    run(cargo(toolchain, "rustc")?.args(["--lib", "--"]).args(old_glibc_flags(toolchain, staging)?).args(own))?;
    let folder = staging.join("ofi");
    empty_folder(&folder)?;
    for name in NAMES {
        fs::copy(target_dir().join(TARGET).join("release/libnccl_net_ofi.so"), folder.join(name))?;
    }
    Ok(folder)
}

/// Runs its own tests, over the libfabric that the image carries.
pub fn test(toolchain: &Toolchain, filter: Option<&str>) -> Result<()> {
    let path = format!("LD_LIBRARY_PATH={}", target_dir().join("staging/libfabric").display());
    let runner = format!("target.{TARGET}.runner = ['env', {path:?}]");
    run(cargo(toolchain, "test")?.args(["--lib", "--config", &runner, "--"]).args(filter))
}
