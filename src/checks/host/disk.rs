//! The speed and the integrity of a disk, through scratch files that have no name. No device is ever opened.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use rustix::fs::{Advice, OFlags};
use serde::{Deserialize, Serialize};

use super::mapping::Mapping;
use super::threads::rate;
use crate::check::{
    Meta, Overlap, Plan, PlanContext, RateKind, Report, Resource, Settings, Worker, WorkerGroup, Workload, names,
};
use crate::facts::is_in_memory;
use crate::gpu::abi::random;
use crate::model::{Code, Judgement, Keep, NODE, PartId, Result};

const RATES: [&str; 3] = ["write", "read", "random_read"];
/// Where a disk is looked for if the user names no folder.
const USUAL_FOLDERS: [&str; 2] = ["/var/tmp", "/tmp"];
/// Each thread has its own file, which keeps that many requests in the drive's queue.
const THREADS: u64 = 8;
const BLOCK_BYTES: usize = 1 << 20;
const SMALL_BYTES: usize = 4096;
const MOST_BYTES: u64 = 8 << 30;

pub struct Disk;

#[derive(Serialize, Deserialize)]
pub struct Config {
    /// The folders that the user named, each of which must be tested. With none, the first usual one on a disk is.
    folders: Vec<PathBuf>,
    /// The time for writing.
    seconds: f64,
}

#[derive(Serialize, Deserialize)]
struct Speeds {
    write_gigabytes: f64,
    read_gigabytes: f64,
    random_reads: f64,
    tested_bytes: u64,
    /// The offset of the first block that read wrong.
    wrong_offset: Option<u64>,
}

#[derive(Serialize, Deserialize)]
enum Outcome {
    Tested(Speeds),
    /// The device gave an I/O error.
    DeviceFailed(String),
    /// The folder is missing, full, read-only or not on a disk.
    Unusable(String),
}

#[derive(Serialize, Deserialize)]
pub struct Reading {
    folder: PathBuf,
    outcome: Outcome,
}

struct Scratch {
    file: File,
    buffer: Mapping,
    seed: u64,
    bytes: u64,
    wrong: Option<u64>,
}

impl Scratch {
    fn new(folder: &Path, seed: u64) -> io::Result<Self> {
        let file = tempfile::tempfile_in(folder)?;
        // Where the page cache cannot be bypassed, it is emptied after the writes.
        let _ = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT);
        Ok(Self { file, buffer: Mapping::new(BLOCK_BYTES).map_err(io::Error::other)?, seed, bytes: 0, wrong: None })
    }

    /// Returns the gigabytes written.
    fn write(&mut self, seconds: f64, most_bytes: u64, plant: bool) -> io::Result<f64> {
        let started = Instant::now();
        while self.bytes == 0 || self.bytes < most_bytes && started.elapsed().as_secs_f64() < seconds {
            self.buffer
                .items()
                .iter_mut()
                .zip(self.bytes / 8..)
                .for_each(|(word, index)| *word = random(self.seed, index));
            self.buffer.items::<u8>()[0] ^= u8::from(plant);
            self.file.write_all_at(self.buffer.items(), self.bytes)?;
            self.bytes += BLOCK_BYTES as u64;
        }
        self.file.sync_data()?;
        let _ = rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed);
        Ok(self.bytes as f64 / 1e9)
    }

    fn check(&mut self, offset: u64, bytes: usize) -> io::Result<()> {
        self.file.read_exact_at(&mut self.buffer.items()[..bytes], offset)?;
        let words = self.buffer.items::<u64>()[..bytes / 8].iter().zip(offset / 8..);
        if words.fold(0, |difference, (word, index)| difference | word ^ random(self.seed, index)) != 0 {
            self.wrong.get_or_insert(offset);
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<f64> {
        (0..self.bytes).step_by(BLOCK_BYTES).try_for_each(|offset| self.check(offset, BLOCK_BYTES))?;
        Ok(self.bytes as f64 / 1e9)
    }

    /// Returns how many reads it made.
    fn read_at_random(&mut self, seconds: f64) -> io::Result<f64> {
        let started = Instant::now();
        let mut reads = 0;
        while reads == 0 || started.elapsed().as_secs_f64() < seconds {
            self.check(random(!self.seed, reads) % self.bytes / SMALL_BYTES as u64 * SMALL_BYTES as u64, SMALL_BYTES)?;
            reads += 1;
        }
        Ok(reads as f64)
    }
}

fn test(folder: &Path, seconds: f64, &Worker { seed, plant, .. }: &Worker) -> io::Result<Speeds> {
    let space = rustix::fs::statvfs(folder)?;
    let most_bytes = (space.f_bavail.saturating_mul(space.f_frsize) / 10).min(MOST_BYTES) / THREADS;
    if is_in_memory(folder) {
        return Err(io::Error::other("it lies in memory, and not on a disk"));
    } else if most_bytes < BLOCK_BYTES as u64 {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let mut files =
        (0..THREADS).map(|index| Scratch::new(folder, random(seed, index))).collect::<io::Result<Vec<_>>>()?;
    Ok(Speeds {
        write_gigabytes: rate(&mut files, |file| file.write(seconds, most_bytes, plant))?,
        read_gigabytes: rate(&mut files, Scratch::read)?,
        random_reads: rate(&mut files, |file| file.read_at_random(seconds / 2.0))?,
        tested_bytes: files.iter().map(|file| file.bytes).sum(),
        wrong_offset: files.iter().find_map(|file| file.wrong),
    })
}

impl Workload for Disk {
    const META: Meta = Meta {
        overlap: Overlap::UsesIdleHost,
        rates: RateKind::Incidental,
        ..Meta::host("host.disk", "sequential and random speed of a disk on scratch files, with every byte checked")
    };
    type Config = Config;
    type Params = Config;
    type Reading = Reading;

    fn config(settings: &Settings) -> Config {
        let folders =
            if settings.disks.is_empty() { Vec::from_iter(settings.work_dir.clone()) } else { settings.disks.clone() };
        Config { folders, seconds: settings.seconds(0.15, 0.8) }
    }

    fn rate_names(_: &Config) -> Vec<String> {
        names(RATES)
    }

    fn plan(config: Config, _: &PlanContext) -> Plan<Config> {
        let seconds = 2.5 * config.seconds * config.folders.len().max(1) as f64;
        let disks: Vec<PartId> = config.folders.iter().map(|folder| PartId::disk(folder)).collect();
        // Its threads must not wait for a CPU.
        let group = WorkerGroup::on_all_cpus(config, seconds);
        disks.iter().fold(group.occupying([Resource::Disks]), |group, disk| group.delivering(disk, RATES)).into()
    }

    fn measure(params: &Config, worker: &Worker, report: Report<Reading>) -> Result<()> {
        let read = |folder: &Path| {
            let outcome = match test(folder, params.seconds, worker) {
                Ok(speeds) => Outcome::Tested(speeds),
                Err(error) if error.raw_os_error() == Some(libc::EIO) => Outcome::DeviceFailed(error.to_string()),
                Err(error) => Outcome::Unusable(error.to_string()),
            };
            Reading { folder: folder.into(), outcome }
        };
        if !params.folders.is_empty() {
            return params.folders.iter().map(|folder| read(folder)).try_for_each(report);
        }
        let [first, second] = USUAL_FOLDERS.map(Path::new);
        let reading = read(first);
        report(if matches!(reading.outcome, Outcome::Unusable(_)) { read(second) } else { reading })
    }

    fn judge(Reading { folder, outcome }: &Reading, params: &Config, _: &PartId) -> Judgement {
        let mut out = Judgement::default();
        let disk = PartId::disk(folder);
        let folder = folder.display();
        match outcome {
            Outcome::Tested(speeds) => {
                out.metric(&disk, "write", speeds.write_gigabytes, "GB/s", Keep::Lowest);
                out.metric(&disk, "read", speeds.read_gigabytes, "GB/s", Keep::Lowest);
                out.metric(&disk, "random_read", speeds.random_reads, "IOPS", Keep::Lowest);
                out.metric(&disk, "tested", speeds.tested_bytes as f64 / 1e9, "GB", Keep::Lowest);
                if let Some(offset) = speeds.wrong_offset {
                    let message =
                        format!("A file in {folder} did not read as it was written, in the block at byte {offset}.");
                    out.find(Code::DiskError, &disk, message);
                }
            }
            Outcome::DeviceFailed(error) => {
                out.find(Code::DiskError, &disk, format!("The disk under {folder} failed: {error}."));
            }
            // A node may have no disk. The check then has no metric, and so is not applicable.
            Outcome::Unusable(error) if params.folders.is_empty() => {
                let message = format!("No disk was tested; of {folder}: {error}. Name a folder with --work-dir.");
                out.find(Code::OptionalSkipped, NODE, message);
            }
            Outcome::Unusable(error) => {
                out.find(Code::CouldNotRun, &disk, format!("The disk under {folder} could not be tested: {error}."));
            }
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_device_s_own_errors_are_held_against_it() {
        let code = |outcome: fn(String) -> Outcome, folders: &[&str]| {
            let reading = Reading { folder: "/raid".into(), outcome: outcome(String::new()) };
            let config = Config { folders: folders.iter().map(PathBuf::from).collect(), seconds: 1.0 };
            Disk::judge(&reading, &config, NODE).findings.remove(0).code
        };
        assert_eq!(
            [code(Outcome::DeviceFailed, &[]), code(Outcome::Unusable, &["/raid"]), code(Outcome::Unusable, &[])],
            ["disk-error", "could-not-run", "untested"]
        );
    }
}
