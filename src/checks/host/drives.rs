//! Reads from every NVMe drive, blank ones too. Its block device is opened for reading only.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::mapping::Mapping;
use super::threads::rate;
use crate::check::causes::LOCKED_DRIVE;
use crate::check::{
    Meta, Overlap, Plan, PlanContext, RateKind, Report, Resource, Settings, Worker, WorkerGroup, Workload, names,
};
use crate::checks::common::unread;
use crate::facts::Card;
use crate::gpu::abi::random;
use crate::model::{Code, Finding, Judgement, Keep, PartId, Result, Shares};
use crate::profile::Readout;

const RATES: [&str; 2] = ["read", "random_read"];
/// Each thread has a stretch of the drive of its own, which keeps that many requests in the drive's queue.
const THREADS: u64 = 8;
const BLOCK_BYTES: usize = 1 << 20;
const SMALL_BYTES: usize = 4096;
/// The blocks that each thread reads before the timing, and again after it.
const SAMPLE_BLOCKS: u64 = 2;
/// Like drives differ far more than GPUs do, with their background work and their place in the server.
const OF_SIBLINGS: Shares = Shares::new(0.5, 0.7);
/// The fields of a block device's `stat` that count sectors written and discarded.
const CHANGE_COUNTERS: [usize; 2] = [6, 13];

pub struct DriveReads;

#[derive(Serialize, Deserialize)]
pub struct Params {
    drive: PartId,
    /// The name of its block device.
    device: String,
    /// What it must share with a drive to be compared with it. `None` if it is compared with none.
    class: Option<String>,
    seconds: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reading {
    gigabytes_per_second: f64,
    random_reads_per_second: f64,
    reads: u64,
    /// The reads whose data was all one byte, as that of a block which was never written is.
    blank_reads: u64,
    failed_reads: u64,
    /// The offset and the error of the first read that failed.
    first_failure: Option<(u64, String)>,
    /// The offset of the first block that gave other data when it was read again.
    changed_at: Option<u64>,
    /// Another program wrote to the drive meanwhile.
    was_written: bool,
}

/// One thread's stretch of the drive.
struct Stretch<'f> {
    file: &'f File,
    buffer: Mapping,
    start: u64,
    blocks: u64,
    seed: u64,
    /// Only its counts and its failure are filled in.
    tally: Reading,
}

impl Stretch<'_> {
    /// Returns the data, unless the read failed.
    fn read(&mut self, offset: u64, bytes: usize) -> Option<&[u8]> {
        let data = &mut self.buffer.items::<u8>()[..bytes];
        self.tally.reads += 1;
        if let Err(error) = self.file.read_exact_at(data, offset) {
            self.tally.failed_reads += 1;
            self.tally.first_failure.get_or_insert((offset, error.to_string()));
            return None;
        }
        self.tally.blank_reads += u64::from(data[1..SMALL_BYTES] == data[..SMALL_BYTES - 1]);
        Some(data)
    }

    /// The offset of a block, counted from a place in the stretch that differs from run to run.
    fn offset(&self, block: u64) -> u64 {
        self.start + (self.seed % self.blocks + block) % self.blocks * BLOCK_BYTES as u64
    }

    fn sample(&mut self) -> Vec<(u64, Option<Vec<u8>>)> {
        let offsets = Vec::from_iter((0..SAMPLE_BLOCKS).map(|block| self.offset(block)));
        offsets
            .into_iter()
            .map(|at| (at, self.read(at, BLOCK_BYTES).map(|data| Sha256::digest(data).to_vec())))
            .collect()
    }

    /// Reads at the offsets that `place` gives until the time is up or a read fails. Returns the number of reads.
    fn read_for(&mut self, seconds: f64, bytes: usize, place: impl Fn(&Self, u64) -> u64) -> f64 {
        let started = Instant::now();
        let mut reads = 0;
        while self.tally.failed_reads == 0 && (reads == 0 || started.elapsed().as_secs_f64() < seconds) {
            self.read(place(self, reads), bytes);
            reads += 1;
        }
        reads as f64
    }
}

fn test(mut file: &File, seconds: f64, seed: u64, plant: bool) -> io::Result<Reading> {
    let blocks = file.seek(SeekFrom::End(0))? / BLOCK_BYTES as u64 / THREADS;
    if blocks == 0 {
        return Err(io::Error::other("it is too small to be tested"));
    }
    let stretch = |index: u64| {
        let buffer = Mapping::new(BLOCK_BYTES).map_err(io::Error::other)?;
        let start = index * blocks * BLOCK_BYTES as u64;
        Ok(Stretch { file, buffer, start, blocks, seed: random(seed, index), tally: Reading::default() })
    };
    let mut stretches = (0..THREADS).map(stretch).collect::<io::Result<Vec<_>>>()?;
    // This also wakes a drive that sleeps.
    let mut before = Vec::from_iter(stretches.iter_mut().flat_map(Stretch::sample));
    if let Some(digest) = before[0].1.as_mut().filter(|_| plant) {
        digest[0] ^= 1;
    }
    let in_order = |stretch: &Stretch, read| stretch.offset(SAMPLE_BLOCKS + read);
    let at_random = |stretch: &Stretch, read| stretch.offset(random(stretch.seed, read) % stretch.blocks);
    let blocks_per_second = rate(&mut stretches, |stretch| Ok(stretch.read_for(seconds, BLOCK_BYTES, in_order)))?;
    let random_reads = rate(&mut stretches, |stretch| Ok(stretch.read_for(seconds / 2.0, SMALL_BYTES, at_random)))?;
    let after = Vec::from_iter(stretches.iter_mut().flat_map(Stretch::sample));

    let sum = |count: fn(&Reading) -> u64| stretches.iter().map(|stretch| count(&stretch.tally)).sum();
    let has_changed =
        |(old, new): &(&(u64, Option<_>), &(u64, Option<_>))| old.1.is_some() && new.1.is_some() && old != new;
    Ok(Reading {
        gigabytes_per_second: blocks_per_second * BLOCK_BYTES as f64 / 1e9,
        random_reads_per_second: random_reads,
        reads: sum(|tally| tally.reads),
        blank_reads: sum(|tally| tally.blank_reads),
        failed_reads: sum(|tally| tally.failed_reads),
        first_failure: stretches.iter().find_map(|stretch| stretch.tally.first_failure.clone()),
        changed_at: before.iter().zip(&after).find(has_changed).map(|(old, _)| old.0),
        was_written: false,
    })
}

/// The page cache is bypassed, so that the drive is read and the host's memory is left as it was.
fn open(device: &str) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(format!("/dev/{device}"))
}

/// Counters that move whenever anything changes the device's data. `None` if they cannot be read.
fn changes(device: &str) -> Option<[Option<String>; 2]> {
    let stat = std::fs::read_to_string(format!("/sys/block/{device}/stat")).ok()?;
    Some(CHANGE_COUNTERS.map(|field| stat.split_whitespace().nth(field).map(String::from)))
}

/// A blank block is answered without a look at the flash, so only drives that are blank alike can be compared.
fn contents(reading: &Reading) -> Option<&'static str> {
    match reading.blank_reads as f64 / reading.reads as f64 {
        _ if reading.was_written => None,
        0.95.. => Some("blank"),
        ..0.05 => Some("written"),
        _ => None,
    }
}

impl Workload for DriveReads {
    const META: Meta = Meta {
        overlap: Overlap::UsesIdleHost,
        rates: RateKind::Incidental,
        ..Meta::host(
            "host.drives",
            "reads from every NVMe drive, blank ones too, and compares like drives; it writes nothing",
        )
    };
    /// The time for each drive's sequential reads.
    type Config = f64;
    type Params = Params;
    type Reading = Reading;

    fn config(settings: &Settings) -> f64 {
        settings.seconds(0.08, 0.25)
    }

    fn rate_names(_: &f64) -> Vec<String> {
        names(RATES)
    }

    fn plan(seconds: f64, node: &PlanContext) -> Plan<Params> {
        let device_of = |drive: &Card| match drive.block_devices.first() {
            _ if !node.is_live => Err("this is a copy of the node".to_owned()),
            None => Err("it has no namespace".into()),
            Some(device) => rustix::fs::access(format!("/dev/{device}"), rustix::fs::Access::READ_OK)
                .map(|()| device.clone())
                .map_err(|error| unread::cause(&error.into())),
        };
        let mut plan = Plan::default();
        let mut unread = Vec::new();
        for drive in &node.inventory.drives {
            match device_of(drive) {
                Err(cause) => unread.push((drive.name.clone(), cause)),
                Ok(device) => {
                    let class = format!("{:?} {:?} {:?}", drive.model, drive.bytes, node.inventory.slot_link(drive));
                    // A hypervisor's drives share their speed with other tenants.
                    let class = Some(class).filter(|_| !node.inventory.host.is_virtual);
                    let params = Params { drive: drive.part(), device, class, seconds };
                    // One at a time, since drives share the links of their switches.
                    let group = WorkerGroup::on_all_cpus(params, 1.5 * seconds + 0.05).occupying([Resource::Disks]);
                    plan.groups.push(WorkerGroup { abort_on_failure: false, ..group.delivering(&drive.part(), RATES) });
                }
            }
        }
        plan.known.findings = unread::findings(Readout::Drives, node.profile, "The blocks of", &unread);
        plan
    }

    fn measure(params: &Params, worker: &Worker, report: Report<Reading>) -> Result<()> {
        let Params { device, seconds, .. } = params;
        let changes_before = changes(device);
        let tested = open(device).and_then(|file| test(&file, *seconds, worker.seed, worker.plant));
        let reading = tested.map_err(|error| crate::model::Error::environment(format!("/dev/{device}: {error}")))?;
        report(Reading { was_written: changes_before.is_none() || changes(device) != changes_before, ..reading })
    }

    fn judge(reading: &Reading, Params { drive, device, class, .. }: &Params, _: &PartId) -> Judgement {
        let mut out = Judgement::default();
        match &reading.first_failure {
            Some((_, error)) if reading.failed_reads == reading.reads => {
                let message = format!("No block of {device} could be read: {error}. It may be locked, or dead.");
                return Finding::new(Code::CouldNotRun, drive, message).about(LOCKED_DRIVE).into();
            }
            Some((offset, error)) => {
                return Finding::new(
                    Code::DriveError,
                    drive,
                    format!("A read of {device} at byte {offset} failed: {error}."),
                )
                .into();
            }
            None => {}
        }
        if let Some(offset) = reading.changed_at.filter(|_| !reading.was_written) {
            let message = format!("The block of {device} at byte {offset} gave other data when it was read again.");
            out.find(Code::DriveError, drive, message);
        }
        let class = class.as_ref().zip(contents(reading)).map(|(class, contents)| format!("{class} {contents}"));
        for (name, value, unit) in
            [("read", reading.gigabytes_per_second, "GB/s"), ("random_read", reading.random_reads_per_second, "IOPS")]
        {
            let metric = out.metric(drive, name, value, unit, Keep::Lowest);
            if class.is_some() {
                metric.compare_by(OF_SIBLINGS).class.clone_from(&class);
            }
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::speeds::Comparison;

    fn judged(index: usize, reading: &Reading) -> Judgement {
        let drive = format!("drive:{index}").as_str().into();
        DriveReads::judge(
            reading,
            &Params { drive, device: "nvme0n1".into(), class: Some("a".into()), seconds: 0.0 },
            &"node".into(),
        )
    }

    fn codes(reading: &Reading) -> String {
        judged(0, reading).findings.into_iter().map(|finding| finding.code).collect()
    }

    #[test]
    fn data_that_changes_is_an_error_unless_somebody_wrote_it() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(THREADS * BLOCK_BYTES as u64).unwrap();
        let healthy = test(&file, 0.0, 1, false).unwrap();
        assert_eq!((codes(&healthy).as_str(), contents(&healthy)), ("", Some("blank")));
        let planted = test(&file, 0.0, 1, true).unwrap();
        assert_eq!(codes(&planted), "drive-error");
        assert_eq!(codes(&Reading { was_written: true, ..planted }), "");
    }

    #[test]
    fn a_drive_that_refuses_every_read_may_only_be_locked() {
        let failing = |failed_reads| Reading {
            reads: 32,
            failed_reads,
            first_failure: Some((0, String::new())),
            ..Reading::default()
        };
        assert_eq!([1, 32].map(|failed| codes(&failing(failed))), ["drive-error", "could-not-run"]);
    }

    #[test]
    fn a_slow_drive_is_held_only_against_drives_with_like_contents() {
        let slow_ones = |drives: &[(f64, u64)]| {
            let reading = |&(gigabytes_per_second, blank_reads): &(f64, u64)| Reading {
                gigabytes_per_second,
                random_reads_per_second: 1e5,
                reads: 100,
                blank_reads,
                ..Reading::default()
            };
            let metrics =
                drives.iter().map(reading).enumerate().flat_map(|(index, reading)| judged(index, &reading).metrics);
            let findings = Comparison::default().findings(&Vec::from_iter(metrics));
            String::from_iter(findings.iter().map(|finding| format!("{} {}", finding.code, finding.part)))
        };
        assert_eq!(slow_ones(&[(6.8, 100), (6.1, 100), (2.9, 100)]), "slow drive:2");
        assert_eq!(slow_ones(&[(6.8, 100), (6.1, 100), (2.9, 0), (2.0, 50)]), "");
    }
}
