//! Compiles the kernels, once for each architecture.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use crate::toolchain::Toolchain;
use crate::{run, target_dir, workspace};

/// The PTX is for GPUs newer than any cubin; their driver compiles it.
const MODULES: [&str; 15] = [
    "vulkan/plates.vert.spv",
    "vulkan/plates.frag.spv",
    "vulkan/light.vert.spv",
    "vulkan/light.frag.spv",
    "hip/gfx90a.hsaco",
    "hip/gfx942.hsaco",
    "hip/gfx950.hsaco",
    "cuda/sm_80.cubin",
    "cuda/sm_86.cubin",
    "cuda/sm_89.cubin",
    "cuda/sm_90a.cubin",
    "cuda/sm_100.cubin",
    "cuda/sm_103.cubin",
    "cuda/sm_120.cubin",
    "cuda/compute_80.ptx",
];

fn compile((toolchain, for_hip, tools): (&Toolchain, &Path, &Path), module: &str, folder: &Path) -> Result<()> {
    let name = module.split_once('/').and_then(|(_, name)| name.rsplit_once('.'));
    let (code, kind) = name.context("a module's name has a folder and an extension")?;
    if kind == "spv" {
        let mut glslang = Command::new(tools.join("bin/glslang"));
        glslang.current_dir(workspace().join("kernels/render")).args([
            "--quiet",
            "--target-env",
            "vulkan1.1",
            "-g0",
            code,
            "-o",
        ]);
        return run(glslang.arg(folder.join(module)));
    }
    if kind == "hsaco" {
        return run(Command::new(for_hip.join("bin/clang-22"))
            .current_dir(workspace().join("kernels"))
            .args(["@hip-flags.txt", &format!("--offload-arch={code}"), "module.hip", "-o"])
            .arg(folder.join(module)));
    }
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
    let (fresh, committed) = (target_dir().join("kernels"), workspace().join("bundles/kernels"));
    ["cuda", "hip", "vulkan"].iter().try_for_each(|vendor| fs::create_dir_all(fresh.join(vendor)))?;
    let (for_hip, tools) = (crate::toolchain::fetch_for_hip()?, crate::toolchain::fetch_tools()?);
    let queue = Mutex::new(MODULES.iter());
    let next = || queue.lock().ok()?.next();
    std::thread::scope(|scope| {
        let work =
            || std::iter::from_fn(next).try_for_each(|module| compile((toolchain, &for_hip, &tools), module, &fresh));
        let threads: Vec<_> = (0..std::thread::available_parallelism()?.get()).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("compiling does not panic"))
    })?;
    for module in MODULES {
        let bytes = fs::read(fresh.join(module))?;
        if fs::read(committed.join(module)).ok().as_ref() != Some(&bytes) {
            ensure!(!check, "bundles/kernels/{module} is not what kernels/ compiles to; run `cargo xtask kernels`");
            fs::write(committed.join(module), bytes)?;
            println!("updated bundles/kernels/{module}");
        }
    }
    Ok(())
}
