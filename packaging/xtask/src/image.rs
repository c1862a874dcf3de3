//! Links the program twice, and has the static one pack the dynamic one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::toolchain::Toolchain;
use crate::{cargo, run, target_dir, workspace};

const TARGET: &str = "x86_64-unknown-linux-gnu";

/// Builds the program, with `flags` for its last step only.
fn link(toolchain: &Toolchain, profile: &str, flags: &[String], to: &Path) -> Result<()> {
    let cargo_home =
        std::env::var_os("CARGO_HOME").map(PathBuf::from).or(std::env::home_dir().map(|home| home.join(".cargo")));
    // Panic messages would otherwise carry the paths of the machine that built them.
    let remap = format!("--remap-path-prefix={}=cargo", cargo_home.context("CARGO_HOME is unknown")?.display());
    run(cargo()
        .args(["rustc", "--locked", "--profile", profile, "--no-default-features", "--bin", "qualify"])
        .args(["--target", TARGET, "--", "-Cstrip=symbols"])
        .args(flags)
        .env("CARGO_ENCODED_RUSTFLAGS", remap)
        .env(format!("CC_{TARGET}"), toolchain.gnu("gcc"))
        .env(format!("AR_{TARGET}"), toolchain.gnu("ar")))?;
    fs::copy(target_dir().join(TARGET).join(profile).join("qualify"), to)?;
    Ok(())
}

/// Links against glibc 2.17 and nothing else of the node's.
fn worker_flags(toolchain: &Toolchain, staging: &Path) -> Result<Vec<String>> {
    // Rust asks for libgcc_s; this gives it the static unwinder instead.
    fs::write(staging.join("libgcc_s.so"), "INPUT(libgcc_eh.a libgcc.a)")?;
    // conda's own specs add a run path that points into the toolchain; the compiler's built-in ones do not.
    let specs = Command::new(toolchain.gnu("gcc")).arg("-dumpspecs").output()?.stdout;
    fs::write(staging.join("specs"), specs)?;
    let (linker, staging) = (toolchain.gnu("gcc"), staging.display());
    Ok(vec![
        format!("-Clinker={}", linker.display()),
        format!("-L{staging}"),
        format!("-Clink-arg=-specs={staging}/specs"),
    ])
}

pub fn build(toolchain: &Toolchain) -> Result<PathBuf> {
    let (staging, dist) = (target_dir().join("staging"), workspace().join("dist"));
    let (worker, supervisor, unfinished) =
        (staging.join("qualify-worker"), staging.join("supervisor"), dist.join(".qualify"));
    [&staging, &dist].into_iter().try_for_each(fs::create_dir_all)?;
    std::thread::scope(|scope| {
        let other =
            scope.spawn(|| link(toolchain, "supervisor", &["-Ctarget-feature=+crt-static".into()], &supervisor));
        link(toolchain, "release", &worker_flags(toolchain, &staging)?, &worker)?;
        other.join().expect("a build does not panic")
    })?;

    let _ = fs::remove_file(&unfinished);
    let worker = format!("worker={}", worker.display());
    let mut add = Command::new(supervisor);
    add.current_dir(workspace()).args([
        "image",
        "add",
        &worker,
        "kernels=bundles/kernels",
        "topology=topology",
        "--out",
    ]);
    run(add.arg(&unfinished).stdout(std::process::Stdio::null()))?;
    let image = dist.join("qualify");
    fs::rename(unfinished, &image)?;
    println!("built dist/qualify, {:.1} MB", image.metadata()?.len() as f64 / 1e6);
    Ok(image)
}
