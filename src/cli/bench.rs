//! `qualify bench`: one measurement on one GPU or on the host.

use std::path::PathBuf;

use clap::{Args, Subcommand, value_parser};

use super::run::fresh_seed;
use super::text::{complain, finding, row, say, say_json, table};
use super::{Exit, Failure, shootout};
use crate::checks::detect::Sighting;
use crate::checks::{self, Judgement, Needs, Settings, Subject, failure};
use crate::node::PciAddress;
use crate::report::NODE;
use crate::run::{Request, Site, Task};
use crate::stats::rounded;

#[derive(Subcommand)]
pub enum Command {
    /// Matrix products of any type and shape, beside the node's cuBLASLt
    Gemm(shootout::Options),
    /// Reads, writes and copies in GPU memory, beside the driver's copy
    MemoryBandwidth(Options),
    /// Copies between host and GPU
    HostCopy(Options),
    /// The time to launch a kernel
    LaunchLatency(Options),
    /// The pattern test of GPU memory
    MemoryTest(Options),
    /// Known answers from every unit of every SM
    Units(Options),
    /// Arithmetic on all CPUs
    Cpu(Options),
    /// The triad, and mixes of reads and writes, in host memory
    HostMemory(Options),
    /// Bandwidth and latency between NUMA nodes
    Numa(Options),
    /// The pattern test of host memory
    HostMemoryTest(Options),
    /// A disk, through scratch files
    Disk {
        /// A folder on it [default: /var/tmp]
        #[arg(value_name = "DIR")]
        folders: Vec<PathBuf>,
        #[command(flatten)]
        options: Options,
    },
}

/// Which GPU a command works on, and how it answers.
#[derive(Args)]
pub struct Target {
    /// The GPU's PCI address [default: the first that is free]
    #[arg(long, value_name = "ADDRESS")]
    gpu: Option<PciAddress>,
    /// Load this cubin or PTX file in place of the built-in kernels
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
    /// Read facts about the node from this capture, or this copy of sys/ and proc/
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Options {
    /// The size of each buffer, or of all host memory used
    #[arg(long, value_parser = value_parser!(u32).range(1..=65_536))]
    mib: Option<u32>,
    /// Measure this many times as long as the accept suite does
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = factor)]
    time_scale: f64,
    #[command(flatten)]
    target: Target,
}

fn factor(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|factor| (0.001..=1000.0).contains(factor))
        .ok_or("it must be a number from 0.001 to 1000".into())
}

impl Target {
    fn request(&self) -> Request {
        Request { root: self.root.clone(), seed: fresh_seed(), keeps_environment: true, ..Request::default() }
    }

    /// Surveys the node, and finds the GPU.
    pub fn open(&self) -> Result<(Site, Sighting), Failure> {
        let request = self.request();
        request.validate()?;
        let mut site = Site::open(&request)?;
        site.module = self.module.as_ref().map(|path| std::fs::read(path).map_err(Failure::at(path))).transpose()?;
        let survey = site.survey();
        if let Some(gpu) = survey.usable().find(|gpu| self.gpu.is_none_or(|wanted| wanted == gpu.pci)) {
            return Ok((site, gpu.clone()));
        }
        if let Some(wanted) = self.gpu.filter(|&wanted| survey.gpus.iter().all(|gpu| gpu.pci != wanted)) {
            return Err(Failure::usage(format!("there is no GPU at {wanted}; `qualify plan` lists them")));
        }
        survey.judge(None, false).findings.iter().for_each(|found| complain(&finding(found, &found.part)));
        Err(Failure::new(Exit::Incomplete, "there is no GPU to measure on"))
    }
}

pub fn unfinished(part: &str) -> impl FnOnce(failure::Failure) -> Failure {
    move |failure| {
        let found = failure.judge("the measurement", part, false);
        Failure::new(Exit::of_effect(found.effect), format!("{part}: {}", found.message))
    }
}

pub fn run(command: &Command) -> Result<Exit, Failure> {
    let (id, options) = match command {
        Command::Gemm(options) => return shootout::run(options),
        Command::MemoryBandwidth(options) => ("gpu.memory-bandwidth", options),
        Command::HostCopy(options) => ("gpu.host-copy", options),
        Command::LaunchLatency(options) => ("gpu.launch-latency", options),
        Command::MemoryTest(options) => ("gpu.memory-test", options),
        Command::Units(options) => ("gpu.units", options),
        Command::Cpu(options) => ("host.cpu", options),
        Command::HostMemory(options) => ("host.memory-bandwidth", options),
        Command::Numa(options) => ("host.numa", options),
        Command::HostMemoryTest(options) => ("host.memory-test", options),
        Command::Disk { options, .. } => ("host.disk", options),
    };
    let (check, request) = (checks::find(id).expect("every benchmark is a check"), options.target.request());
    let (mut site, gpu) = match check.needs {
        Needs::EachGpu => options.target.open().map(|(site, gpu)| (site, Some(gpu)))?,
        Needs::Host => (Site::open(&request)?, None),
    };
    let mut settings = Settings { baselines: true, ..request.settings() };
    if let Command::Disk { folders, .. } = command {
        settings.disks.clone_from(folders);
    }
    let sizes = &mut settings.sizes;
    sizes.time_scale = options.time_scale;
    if let Some(mib) = options.mib {
        (sizes.bandwidth_mib, sizes.copy_mib, sizes.host_mib) = (mib, mib, Some(mib));
    }

    let subject = Subject { part: gpu.as_ref().map_or(NODE.to_owned(), Sighting::part), link: None };
    let (seconds, mut readings) = ((check.seconds)(&settings, 1), Vec::new());
    site.measure(Task::Check { id: id.into(), settings }, gpu.as_ref(), seconds, |reading| readings.push(reading))
        .map_err(unfinished(&subject.part))?;
    let mut all = Judgement::default();
    for reading in readings {
        let judgement = (check.judge)(reading, &subject).map_err(|error| Failure::new(Exit::ToolFault, error))?;
        all.metrics.extend(judgement.metrics);
        all.findings.extend(judgement.findings);
    }

    if options.target.json {
        say_json(&serde_json::json!({ "id": id, "metrics": all.metrics, "findings": all.findings }));
    } else {
        let rows: Vec<_> = all
            .metrics
            .iter()
            .map(|metric| {
                row([
                    &metric.name,
                    &rounded(metric.value),
                    &metric.unit,
                    if metric.part == subject.part { "" } else { &metric.part },
                ])
            })
            .collect();
        say(&format!("{id} on {}\n{}", subject.part, table(&rows, &[1])));
        all.findings.iter().for_each(|found| say(&finding(found, &found.part)));
    }
    // No speed is judged, but one that came with wrong answers is worthless.
    Ok(Exit::of_findings(&all.findings))
}
