//! Compiles the kernels, once for each architecture.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use crate::toolchain::Toolchain;
use crate::{run, target_dir, workspace};

/// The PTX is for GPUs newer than any cubin; their driver compiles it.
const MODULES: [&str; 8] = [
    "sm_80.cubin",
    "sm_86.cubin",
    "sm_89.cubin",
    "sm_90a.cubin",
    "sm_100.cubin",
    "sm_103.cubin",
    "sm_120.cubin",
    "compute_80.ptx",
];

fn compile(toolchain: &Toolchain, module: &str, folder: &Path) -> Result<()> {
    let (code, kind) = module.split_once('.').context("a module's name has an extension")?;
    let architecture = code.replace("sm_", "compute_");
    run(Command::new(toolchain.0.join("bin/nvcc"))
        .current_dir(workspace().join("kernels"))
        .env("PATH", std::env::join_paths([toolchain.0.join("bin"), "/usr/bin".into(), "/bin".into()])?)
        .arg("-ccbin")
        .arg(toolchain.gnu("g++"))
        .args(["-std=c++20", "-O3", "--Werror=all-warnings", &format!("--{kind}")])
        .args(["-gencode", &format!("arch={architecture},code={code}"), "module.cu", "-o"])
        .arg(folder.join(module)))
}

pub fn build(toolchain: &Toolchain, check: bool) -> Result<()> {
    let (fresh, committed) = (target_dir().join("kernels"), workspace().join("bundles/kernels/cuda"));
    fs::create_dir_all(&fresh)?;
    let queue = Mutex::new(MODULES.iter());
    let next = || queue.lock().ok()?.next();
    std::thread::scope(|scope| {
        let work = || std::iter::from_fn(next).try_for_each(|module| compile(toolchain, module, &fresh));
        let threads: Vec<_> = (0..std::thread::available_parallelism()?.get()).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("compiling does not panic"))
    })?;
    for module in MODULES {
        let bytes = fs::read(fresh.join(module))?;
        if fs::read(committed.join(module)).ok().as_ref() != Some(&bytes) {
            ensure!(
                !check,
                "bundles/kernels/cuda/{module} is not what kernels/ compiles to; run `cargo xtask kernels`"
            );
            fs::write(committed.join(module), bytes)?;
            println!("updated bundles/kernels/cuda/{module}");
        }
    }
    Ok(())
}
