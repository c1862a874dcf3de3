//! Runs the tests, after fetching and building what they need.
//!
//! A test that needs more than Rust is marked `#[ignore]`, and has the need as a word of its name. So a plain
//! `cargo test` shows it as not run, and here it is run unless the need cannot be met.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::JoinHandle;

use anyhow::{Context, Result, bail, ensure};

use crate::{cargo, guest, image, plugin, run, target_dir, toolchain};

fn works(program: &str, arguments: &[&str]) -> bool {
    Command::new(program)
        .args(arguments)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|status| status.success())
}

fn is_installed(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

/// Installs a Debian package if its program is missing and that takes no password.
fn install(program: &str, package: &str) -> Result<()> {
    let script = format!(
        "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends {package}"
    );
    let installed =
        is_installed(program) || works("sh", &["-c", &script]) || works("sudo", &["-n", "sh", "-c", &script]);
    ensure!(installed, "{program} is missing, and the Debian package {package} could not be installed");
    Ok(())
}

fn corpus() -> Result<()> {
    let found =
        std::env::var_os("QUALIFY_CORPUS").is_some_and(|folder| Path::new(&folder).join("kernel-logs").is_dir());
    ensure!(found, "QUALIFY_CORPUS does not name the corpus folder");
    install("bzip2", "bzip2")
}

fn namespaces() -> Result<()> {
    install("unshare", "util-linux")?;
    install("busybox", "busybox-static")?;
    ensure!(
        works("unshare", &["--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "/tmp"]),
        "user namespaces are not allowed"
    );
    Ok(())
}

fn qemu() -> Result<()> {
    guest::PROGRAMS.iter().try_for_each(|(program, package)| install(program, package))?;
    guest::fetch_kernel()
}

/// Other people's readers of the formats that qualify writes.
fn readers() -> Result<()> {
    let programs = [
        ("chromium", "chromium"),
        ("/usr/bin/jsonschema", "python3-jsonschema"),
        ("xlsx2csv", "xlsx2csv"),
        ("xmllint", "libxml2-utils"),
    ];
    programs.iter().try_for_each(|(program, package)| install(program, package))
}

const ONNX_RUNTIME: &str = "1.32.0";

/// Its makers' build for the CPU, which comes in a wheel.
fn onnx_runtime_library() -> PathBuf {
    target_dir().join(format!("wheels/onnxruntime/capi/libonnxruntime.so.{ONNX_RUNTIME}"))
}

fn onnx_runtime() -> Result<()> {
    if onnx_runtime_library().exists() {
        return Ok(());
    }
    let mut pip = Command::new("python3");
    pip.args(
        "-m pip install --quiet --no-deps --no-compile --upgrade --only-binary=:all: --python-version 3.11 --target"
            .split(' '),
    );
    run(pip.arg(target_dir().join("wheels")).arg(format!("onnxruntime=={ONNX_RUNTIME}")))
}

fn launchers() -> Result<()> {
    let programs = [
        ("slurmctld", "slurmctld"),
        ("slurmd", "slurmd"),
        ("srun", "slurm-client"),
        ("munged", "munge"),
        ("mpirun", "openmpi-bin"),
        ("tc", "iproute2"),
    ];
    programs.iter().try_for_each(|(program, package)| install(program, package))?;
    ensure!(works("unshare", &["--net", "--pid", "--fork", "true"]), "making network namespaces takes root");
    Ok(())
}

/// Runs another task on the CPU time that building and testing leave idle, so that it slows no test.
fn in_idle_time(task: &'static [&str]) -> JoinHandle<Result<()>> {
    std::thread::spawn(move || {
        run(Command::new("nice").args(["-n", "19"]).arg(std::env::current_exe()?).args(task))
            .with_context(|| format!("`cargo xtask {}` failed", task.join(" ")))
    })
}

pub fn run_all(filter: Option<&str>, lint: bool) -> Result<()> {
    let mut beside = Vec::new();
    let tested = build_and_test(filter, lint, &mut beside);
    beside.into_iter().map(|task| task.join().expect("a task does not panic")).fold(tested, Result::and)
}

fn build_and_test(filter: Option<&str>, lint: bool, beside: &mut Vec<JoinHandle<Result<()>>>) -> Result<()> {
    // Installing mostly waits, so it goes on beside the build.
    let others = std::thread::spawn(|| {
        [
            ("corpus_", corpus()),
            ("openssh_", install("ssh-keygen", "openssh-client")),
            ("rack_", launchers()),
            ("guest::", qemu()),
            ("readers_", readers()),
            ("onnx_", onnx_runtime()),
            ("mesa_", install("/usr/share/vulkan/icd.d/lvp_icd.x86_64.json", "mesa-vulkan-drivers libvulkan1")),
            ("namespace_", namespaces()),
        ]
    });
    let toolchain = toolchain::fetch();
    if let Ok(toolchain) = &toolchain {
        toolchain::fetch_for_hip()?;
        toolchain::fetch_tools()?;
        beside.extend(filter.is_none().then(|| in_idle_time(&["kernels", "--check"])));
        image::build(toolchain, &[])?;
        plugin::test(toolchain, filter)?;
        run(cargo().args(["build", "--locked", "--release", "--package", "stand-in"]))?;
    }
    // Before the lints, which would keep this waiting for the lock on target/.
    run(cargo().args(["test", "--locked", "--no-run", "--package", "qualify"]))?;
    beside.extend(lint.then(|| in_idle_time(&["lint"])));
    let tests = || {
        let mut tests = cargo();
        tests.args(["test", "--locked", "--no-fail-fast", "--package", "qualify", "--", "--include-ignored"]);
        tests.env("QUALIFY_STAND_IN", target_dir().join("release/libstand_in.so"));
        tests.env("QUALIFY_GUEST", target_dir().join("guest"));
        tests.env("QUALIFY_TOOLCHAIN", target_dir().join("toolchain"));
        tests.env("QUALIFY_HIP_TOOLCHAIN", target_dir().join("hip-toolchain"));
        tests.env("QUALIFY_TOOLS", target_dir().join("tools"));
        tests.env("QUALIFY_ONNX_RUNTIME", onnx_runtime_library());
        tests
    };

    let mut needs = vec![("shipped::", toolchain.map(drop))];
    needs.extend(others.join().expect("installing does not panic"));
    let unmet: Vec<_> = needs.iter().filter_map(|(word, met)| Some((*word, met.as_ref().err()?))).collect();
    let is_benchmark = filter.is_some_and(|filter| filter.contains("benchmark_"));
    if is_benchmark {
        install("ib_write_bw", "perftest ibverbs-providers")?;
        install("/usr/bin/time", "time")?;
    }
    let mode: &[&str] = if is_benchmark { &["--nocapture", "--test-threads=1"] } else { &["--skip", "benchmark_"] };
    run(tests().args(filter).args(mode).args(unmet.iter().flat_map(|(word, _)| ["--skip", word])))?;
    for (word, reason) in &unmet {
        let listing = tests().args(["--list", word]).stderr(Stdio::null()).output()?.stdout;
        println!("\nThese tests were left out, because {reason:#}:");
        String::from_utf8_lossy(&listing)
            .lines()
            .filter_map(|line| line.strip_suffix(": test"))
            .for_each(|name| println!("  {name}"));
    }
    if !unmet.is_empty() && std::env::var_os("CI").is_some() {
        bail!("in CI, no test may be left out");
    }
    Ok(())
}
