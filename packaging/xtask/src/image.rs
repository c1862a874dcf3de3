//! Links the program twice, and has the static one pack the dynamic one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::toolchain::Toolchain;
use crate::{cargo, packs, plugin, run, supply, target_dir, workspace};

pub const TARGET: &str = "x86_64-unknown-linux-gnu";

/// A cargo command for code that goes into the image.
pub fn target_cargo(toolchain: &Toolchain, command: &str) -> Result<Command> {
    let cargo_home =
        std::env::var_os("CARGO_HOME").map(PathBuf::from).or(std::env::home_dir().map(|home| home.join(".cargo")));
    // Panic messages would otherwise carry the paths of the machine that built them.
    let remap = format!("--remap-path-prefix={}=cargo", cargo_home.context("CARGO_HOME is unknown")?.display());
    let mut cargo = cargo();
    cargo
        .args([command, "--locked", "--release", "--target", TARGET])
        .env("CARGO_ENCODED_RUSTFLAGS", remap)
        .env(format!("CC_{TARGET}"), toolchain.gnu("gcc"))
        .env(format!("AR_{TARGET}"), toolchain.gnu("ar"));
    Ok(cargo)
}

/// Builds the program, with `flags` for its last step only.
fn link(toolchain: &Toolchain, flags: &[String], to: &Path) -> Result<()> {
    run(target_cargo(toolchain, "rustc")?.args(["--no-default-features", "--bin", "qualify", "--"]).args(flags))?;
    fs::copy(target_dir().join(TARGET).join("release/qualify"), to)?;
    Ok(())
}

/// Links against glibc 2.17 and nothing else of the node's.
pub fn old_glibc_flags(toolchain: &Toolchain, staging: &Path) -> Result<Vec<String>> {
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

/// `with` names the optional packs, which give the image a longer name.
pub fn build(toolchain: &Toolchain, with: &[String]) -> Result<PathBuf> {
    let (staging, dist) = (target_dir().join("staging"), workspace().join("dist"));
    let (worker, supervisor, unfinished) =
        (staging.join("qualify-worker"), staging.join("supervisor"), dist.join(".qualify"));
    [&staging, &dist].into_iter().try_for_each(fs::create_dir_all)?;
    link(toolchain, &["-Ctarget-feature=+crt-static", "-Clink-arg=-Wl,--icf=all"].map(String::from), &supervisor)?;
    link(toolchain, &old_glibc_flags(toolchain, &staging)?, &worker)?;
    let plugin = plugin::build(toolchain, &staging)?;

    let _ = fs::remove_file(&unfinished);
    let mut add = Command::new(supervisor);
    add.current_dir(workspace()).args(["image", "add", "kernels=bundles/kernels", "topology=topology"]);
    add.arg(format!("worker={}", worker.display())).arg(format!("ofi={}", plugin.display()));
    let others = Vec::from_iter(with.iter().map(String::as_str).chain(["libfabric"]));
    add.arg(format!("about={}", supply::describe(&others, &staging)?.display()));
    for pack in others {
        add.arg(format!("{pack}={}", packs::gather(pack, &staging)?.display()));
    }
    run(add.arg("--out").arg(&unfinished).stdout(std::process::Stdio::null()))?;
    let name = with.iter().fold("qualify".to_owned(), |name, pack| format!("{name}-{pack}"));
    let image = dist.join(&name);
    fs::rename(unfinished, &image)?;
    println!("built dist/{name}, {:.1} MB", image.metadata()?.len() as f64 / 1e6);
    Ok(image)
}
